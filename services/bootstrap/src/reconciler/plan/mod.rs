//! Decides what to register, deregister and write for one `proxy`. It does no I/O.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use pillion_envoy::relay::State;
use pillion_runtime::Plan;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{ProxyResult, ProxySpec, Registration, Service};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, SecretName, Warning};
use pillion_sys::sha256;

use super::seen::{Assignments, Removal, Removals, Seen, SeenRelay};
use crate::registration::desired::{DesiredService, RESOURCE_MARK, is_owned_by, secret_of};
use crate::registration::drift::{drift, maintenance};

pub(crate) enum Step {
    /// The `cause` says what differs, if the service is registered already.
    Register {
        service: Box<Service>,
        tenancy: Tenancy,
        cause: Option<String>,
    },
    /// Registering ends a service's maintenance, and a repair must not put the service back into rotation.
    KeepInMaintenance(ServiceRef, String),
    /// Consul keeps a sidecar's port for as long as it is registered, so a sidecar is deregistered to get another.
    GiveUpPort(ServiceRef),
    /// The removals are stored before they are made, so that what the agent brings back is removed after a crash too.
    StoreRemovals(Removals),
    /// The deregistration guard must let go of these identities before they are registered again.
    CancelRemovals(BTreeSet<String>),
    Deregister(ServiceRef, Option<SecretName>),
    /// A deletion is not reported until the removed proxies have stayed away.
    ConfirmRemovals(Removals),
    StoreAssignments(Assignments),
    /// The text holds the token, and so must stay out of the log.
    WriteFile(String),
    RemoveFile,
    StartRelay(Arc<ProxySpec>),
    /// The credentials with this digest have been seen to work.
    RenewRelay(String),
    StopRelay,
}

pub(crate) struct ServiceRef {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) tenancy: Tenancy,
}

impl ServiceRef {
    fn new(identity: &str, found: &Registration) -> Self {
        Self { id: found.id.clone(), name: found.name.clone(), tenancy: Tenancy::split(identity).0 }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |service: &ServiceRef| format!("{}{}", quote(&service.id), service.tenancy);
        match self {
            Self::Register { service, tenancy, cause } => {
                let cause = cause.as_ref().map_or(String::new(), |cause| format!(", for {cause}"));
                write!(f, "register {}{tenancy}{cause}", quote(service.id()))
            }
            Self::KeepInMaintenance(service, _) => write!(f, "keep {} in maintenance", named(service)),
            Self::GiveUpPort(service) => write!(f, "take {} off a port that it shares", named(service)),
            Self::Deregister(service, _) => write!(f, "deregister {}", named(service)),
            Self::StoreRemovals(_) => f.write_str("note what is to be removed"),
            Self::CancelRemovals(_) => f.write_str("note that what was removed is wanted again"),
            Self::ConfirmRemovals(_) => f.write_str("see that what was removed stays away"),
            Self::StoreAssignments(_) => f.write_str("store what Consul has assigned"),
            Self::WriteFile(_) => f.write_str("write the bootstrap"),
            Self::StartRelay(_) => f.write_str("set up the relay"),
            Self::RenewRelay(_) => f.write_str("give the relay the current token and certificates"),
            Self::StopRelay => f.write_str("stop the relay"),
            Self::RemoveFile => f.write_str("remove the bootstrap"),
        }
    }
}

/// Plans the first stage that has work left. `spec` is `None` for a resource that is being deleted.
pub(super) fn plan(spec: Option<&ProxySpec>, seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    if let Some(step) = local_step(spec, seen) {
        return Ok(Plan::Do(vec![step]));
    }
    let steps = registrations(seen)?;
    if !steps.is_empty() {
        return Ok(Plan::Do(store_maintenance(seen, &steps).into_iter().chain(steps).collect()));
    }
    let assignments = seen.current_assignments();
    if spec.is_some() && assignments != seen.assignments {
        return Ok(Plan::Do(vec![Step::StoreAssignments(assignments)]));
    }

    let is_relayed = spec.is_some_and(|spec| spec.relay);
    if !is_relayed && seen.relay.is_some() {
        return Ok(Plan::Do(vec![Step::StopRelay]));
    }
    let (mut result, mut warnings) = Default::default();
    if spec.is_some_and(|spec| spec.bootstrapped().is_some()) {
        let untried = || Fault::passing(Reason::GrpcUnreachable, "the gRPC port has not been tried yet");
        let bootstrap = seen.bootstrap.as_ref().ok_or_else(untried)?;
        let mut steps = Vec::new();
        if seen.relay.as_ref().is_some_and(|relay| relay.renewed_for.as_ref() != Some(&bootstrap.credentials)) {
            steps.push(Step::RenewRelay(bootstrap.credentials.clone()));
        }
        if seen.file.as_deref() != Some(bootstrap.text.as_bytes()) {
            steps.push(Step::WriteFile(bootstrap.text.clone()));
        }
        if !steps.is_empty() {
            return Ok(Plan::Do(steps));
        }
        let (path, sha256) = (Some(seen.path.display().to_string()), Some(sha256(bootstrap.text.as_bytes())));
        result = ProxyResult { path, sha256, ..bootstrap.result.clone() };
        warnings = bootstrap.warnings.clone();
    } else if seen.file.is_some() {
        return Ok(Plan::Do(vec![Step::RemoveFile]));
    }

    // Removals come last, so that a renamed service is never missing from the catalog, or without its bootstrap.
    let steps = removals(seen);
    if !steps.is_empty() {
        return Ok(Plan::Do(steps));
    }
    if spec.is_none() {
        // The assignments go only now, since they name the secret that the removals may need.
        return Ok(if seen.assignments.is_empty() {
            Plan::Gone
        } else {
            Plan::Do(vec![Step::StoreAssignments(assignments)])
        });
    }
    for usage in seen.ports.values() {
        warnings.extend(usage.check()?);
    }
    warnings.extend(seen.listener_check.clone().transpose()?.unwrap_or_default());
    warnings.extend(seen.traffic_warnings.clone());
    if seen.relay.as_ref().is_some_and(|relay| relay.has_lost_its_envoy) {
        warnings.push(Warning::new(Reason::EnvoyNotConnected, "its Envoy has gone; start one from the bootstrap"));
    }
    Ok(Plan::Ready(with_relay(result, seen)?, warnings))
}

/// Adds how a relayed Envoy stands. With none connected the proxy is still ready, since Envoy starts from its status.
fn with_relay(result: ProxyResult, seen: &Seen) -> Result<ProxyResult, Fault> {
    let Some(SeenRelay { state, is_envoy_outdated, .. }) = &seen.relay else { return Ok(result) };
    match state {
        // The new bootstrap may be the cure, and Envoy is restarted from it only once the proxy is ready.
        State::Rejected(_) if *is_envoy_outdated => {}
        State::Silent(_) if seen.bootstrap.as_ref().is_some_and(|bootstrap| bootstrap.may_be_silent) => {}
        State::Failing(fault) | State::Silent(fault) | State::Rejected(fault) => return Err(fault.clone()),
        State::NoEnvoy | State::Loading | State::Accepted => {}
    }
    let (connected, accepted) = (Some(state.is_connected()), Some(*state == State::Accepted));
    Ok(ProxyResult { socket: Some(seen.socket().display().to_string()), connected, accepted, ..result })
}

/// Plans a step that must not wait on Consul, and so needs nothing of it to have been read. A running Envoy needs its
/// relay, whatever else is wrong.
pub(super) fn local_step(spec: Option<&ProxySpec>, seen: &Seen) -> Option<Step> {
    let relayed = seen.relay.as_ref().and_then(|relay| relay.spec.as_deref());
    if let Some(spec) = spec.filter(|spec| spec.relay && relayed != Some(spec)) {
        return Some(Step::StartRelay(spec.clone().into()));
    }
    if !seen.removals_to_cancel.is_empty() {
        return Some(Step::CancelRemovals(seen.removals_to_cancel.clone()));
    }
    seen.are_assignments_damaged.then(|| Step::StoreAssignments(Assignments::new()))
}

/// Tells whether the agent holds the desired services just as they are desired.
pub(super) fn is_registered(seen: &Seen) -> bool {
    registrations(seen).is_ok_and(|steps| steps.is_empty())
}

fn registrations(seen: &Seen) -> Result<Vec<Step>, Fault> {
    let mut steps = Vec::new();
    for desired in &seen.desired {
        steps.extend(register(desired, seen)?);
    }
    Ok(steps)
}

/// Plans one service with its sidecar, since the agent registers the two in one call.
fn register(desired: &DesiredService, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let mut service = desired.definition.clone();
    let (mut steps, mut maintenance_to_keep, mut maintenance_to_restore) = (Vec::new(), Vec::new(), Vec::new());
    let (mut is_missing, mut cause, mut obstacle) = (false, None, None);
    for (identity, expected) in desired.by_identity() {
        let found = seen.registered.get(&identity);
        match found {
            None => is_missing = true,
            Some(found) if is_owned_by(&seen.resource, found) => {
                cause = cause.or_else(|| difference(&identity, expected, found, seen))
            }
            // Taking over another program's service would end, at deletion, in removing it.
            Some(foreign) => return Err(not_ours(foreign)),
        }

        let keep = |reason: &str| Step::KeepInMaintenance(ServiceRef::new(&identity, expected), reason.into());
        if let Some(reason) = found.and_then(maintenance) {
            maintenance_to_keep.push(keep(reason));
        } else if let Some(reason) = seen.assignments.get(&identity).and_then(|one| one.maintenance.as_deref()) {
            maintenance_to_restore.push(keep(reason));
        }

        let Some(usage) = seen.ports.get(&identity) else { continue };
        let (names_its_port, is_shared) = (expected.port != 0, !usage.occupants.is_empty());
        match found.filter(|found| found.port == usage.address.port) {
            Some(found) if !names_its_port && is_shared => {
                steps.push(Step::GiveUpPort(ServiceRef::new(&identity, found)))
            }
            Some(_) => {}
            None if names_its_port => obstacle = obstacle.or_else(|| usage.obstacle()),
            None if is_shared || seen.may_miss_occupants => {}
            // The sidecar asks for the port that it had, since others, such as a firewall, may have copied it.
            None => {
                service.sidecar_mut().into_iter().for_each(|sidecar| sidecar.port = usage.address.port.try_into().ok())
            }
        }
    }
    if is_missing || cause.is_some() || !steps.is_empty() {
        if let Some(fault) = obstacle {
            return Err(fault);
        }
        steps.push(Step::Register { service: service.into(), tenancy: desired.tenancy.clone(), cause });
        steps.extend(maintenance_to_keep);
    }
    steps.extend(maintenance_to_restore);
    Ok(steps)
}

/// Says why a registered service has to be registered again, if it has to.
fn difference(identity: &str, expected: &Registration, found: &Registration, seen: &Seen) -> Option<String> {
    let drift = drift(expected, found);
    if let Some(field) = drift.changed {
        return Some(format!("its {field}"));
    }
    let added_by_consul = match seen.assignments.get(identity) {
        _ if seen.just_registered.contains(identity) => true,
        Some(stored) => stored.additions == drift.additions,
        // With nothing stored, as after an upgrade, a repair would only be a guess that costs a write.
        None => drift.may_be_defaults,
    };
    (drift.additions.is_some() && !added_by_consul).then(|| "fields that were added to it".into())
}

fn not_ours(found: &Registration) -> Fault {
    let whose = found.meta(RESOURCE_MARK).map_or("another program".into(), |name| format!("the proxy {}", quote(name)));
    Fault::stalled(Reason::Conflict, format!("the service id {} is already registered, by {whose}", quote(&found.id)))
        .with_hint("Deregister it, choose another `id`, or give only `proxy_id` to write a bootstrap for it as it is")
}

/// Stores the reason of each maintenance that `steps` will end and put back, so that a crash between them loses none.
fn store_maintenance(seen: &Seen, steps: &[Step]) -> Option<Step> {
    let mut assignments = seen.assignments.clone();
    for step in steps {
        if let Step::KeepInMaintenance(ServiceRef { id, tenancy, .. }, reason) = step {
            assignments.entry(tenancy.qualify(id)).or_default().maintenance = Some(reason.clone());
        }
    }
    (assignments != seen.assignments).then_some(Step::StoreAssignments(assignments))
}

fn removals(seen: &Seen) -> Vec<Step> {
    let mut left_over = seen.left_over();
    // Proxies go first. Should the agent bring a sidecar back, its service's removal comes later and takes it along.
    left_over.sort_by_key(|(_, found)| found.kind.is_empty());
    let (mut removals, mut steps) = (Removals::new(), Vec::new());
    for (identity, found) in left_over {
        let removal = Removal { name: found.name.clone(), secret: secret_of(found), is_proxy: !found.kind.is_empty() };
        removals.insert(identity.clone(), removal);
        steps.push(Step::Deregister(ServiceRef::new(identity, found), secret_of(found)));
    }
    if !removals.is_empty() {
        steps.insert(0, Step::StoreRemovals(removals));
    } else if !seen.unconfirmed_removals.is_empty() {
        steps.push(Step::ConfirmRemovals(seen.unconfirmed_removals.clone()));
    }
    steps
}

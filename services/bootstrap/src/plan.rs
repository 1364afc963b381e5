//! What to register, deregister and write. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use pillion_consul::GrpcEndpoint;
use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{ProxyResult, ProxySpec, Registration, Service, XdsAddress};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, SecretName, Warning};
use pillion_sys::sha256;
use serde::{Deserialize, Serialize};

use crate::aftermath::{Removal, Removals};
use crate::ports::{Neighbour, Place, check_alone};
use crate::registration::drift::{drift, maintenance};
use crate::wanted::{RESOURCE, Wanted, secret_of};

/// What is kept in the state directory of one registration, beside its spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Assigned {
    /// What Consul chose for a sidecar that names none.
    port: Option<u16>,
    /// The [digest](crate::registration::drift::Drift::additions) of what it merged in.
    additions: Option<String>,
    /// The one that registered it, for a deletion after the resource's record is lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) secret: Option<SecretName>,
    /// The operator's reason, from before a registration ends the maintenance until that is back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    maintenance: Option<String>,
}

/// By identity.
pub(crate) type Assignments = BTreeMap<String, Assigned>;

/// Registrations go by their identities, which are their ids with any namespace and partition.
#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) wanted: Vec<Wanted>,
    /// Of the identities that matter to this resource, those that the agent has.
    pub(crate) registered: BTreeMap<String, Registration>,
    pub(crate) assigned: Assignments,
    /// Proxies that were removed, and that the agent may be about to bring back.
    pub(crate) in_doubt: Removals,
    /// Those that the round before this one registered.
    pub(crate) just_registered: BTreeSet<String>,
    /// Where each wanted proxy is or would be, and who else is there.
    pub(crate) places: BTreeMap<String, (Place, Vec<Neighbour>)>,
    /// The verdict on the other listeners of the proxy that gets the bootstrap, once it is registered.
    pub(crate) listeners: Option<Result<Vec<Warning>, Fault>>,
    /// Whether a service could be in one of those places without being listed.
    pub(crate) may_miss_neighbours: bool,
    /// To be [carried](crate::patrol::Carried) past a step.
    pub(crate) route: Option<(Option<XdsAddress>, GrpcEndpoint)>,
    pub(crate) path: PathBuf,
    pub(crate) file: Option<Vec<u8>>,
    /// Made only once the registrations are right.
    pub(crate) bootstrap: Option<Bootstrap>,
}

pub(crate) struct Bootstrap {
    pub(crate) text: String,
    /// But for the file's path and hash.
    pub(crate) result: ProxyResult,
    pub(crate) warnings: Vec<Warning>,
}

pub(crate) enum Step {
    Register {
        service: Box<Service>,
        tenancy: Tenancy,
        /// What differs, if it is registered already.
        cause: Option<String>,
    },
    /// Registering ends a service's maintenance, and a repair must not put it back into rotation.
    KeepInMaintenance(Target, String),
    /// Consul keeps a sidecar's port for as long as it is registered.
    GiveUpPort(Target),
    NoteRemovals(Removals),
    Deregister(Target, Option<SecretName>),
    Outlast(Removals),
    Remember(Assignments),
    /// It holds the token.
    WriteFile(String),
    RemoveFile,
}

/// A registration that the agent has.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) tenancy: Tenancy,
}

impl Target {
    fn new(identity: &str, found: &Registration) -> Self {
        Self { id: found.id.clone(), name: found.name.clone(), tenancy: Tenancy::split(identity).0 }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", quote(&self.id), self.tenancy)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register { service, tenancy, cause } => {
                let cause = cause.as_ref().map_or(String::new(), |cause| format!(", for {cause}"));
                write!(f, "register {}{tenancy}{cause}", quote(service.id()))
            }
            Self::KeepInMaintenance(target, _) => write!(f, "keep {target} in maintenance"),
            Self::GiveUpPort(target) => write!(f, "take {target} off a port that it shares"),
            Self::Deregister(target, _) => write!(f, "deregister {target}"),
            Self::NoteRemovals(_) => f.write_str("note what is to be removed"),
            Self::Outlast(_) => f.write_str("see that what was removed stays away"),
            Self::Remember(_) => f.write_str("store what Consul has assigned"),
            Self::WriteFile(_) => f.write_str("write the bootstrap"),
            Self::RemoveFile => f.write_str("remove the bootstrap"),
        }
    }
}

pub(crate) fn plan(goal: &Goal<ProxySpec>, seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    let (steps, assigned) = (registrations(&goal.key, seen)?, assignments(seen));
    if !steps.is_empty() {
        return Ok(Plan::Do(note_maintenance(seen, &steps).into_iter().chain(steps).collect()));
    }
    if assigned != seen.assigned && goal.wanted().is_some() {
        return Ok(Plan::Do(vec![Step::Remember(assigned)]));
    }
    let reached = match goal.wanted().map(ProxySpec::bootstrapped) {
        Some(Some(_)) => bootstrap(seen)?,
        _ if seen.file.is_some() => Plan::Do(vec![Step::RemoveFile]),
        Some(None) => Plan::Ready(ProxyResult::default(), Vec::new()),
        None => Plan::Gone,
    };
    // These come last, so that a renamed service is never missing from the catalog, or without its bootstrap.
    let steps = removals(&goal.key, seen);
    match reached {
        Plan::Ready(..) | Plan::Gone if !steps.is_empty() => Ok(Plan::Do(steps)),
        // Only now, since it names the secret that the removals may need.
        Plan::Gone if !seen.assigned.is_empty() => Ok(Plan::Do(vec![Step::Remember(assigned)])),
        Plan::Ready(result, warnings) => {
            let shared =
                seen.places.values().flat_map(|(place, others)| others.iter().map(move |other| (place, other)));
            Ok(Plan::Ready(
                result,
                [warnings, check_alone(shared)?, seen.listeners.clone().transpose()?.unwrap_or_default()].concat(),
            ))
        }
        other => Ok(other),
    }
}

fn note_maintenance(seen: &Seen, steps: &[Step]) -> Option<Step> {
    let mut noted = seen.assigned.clone();
    for step in steps {
        if let Step::KeepInMaintenance(Target { id, tenancy, .. }, reason) = step {
            noted.entry(tenancy.qualify(id)).or_default().maintenance = Some(reason.clone());
        }
    }
    (noted != seen.assigned).then_some(Step::Remember(noted))
}

fn removals(key: &Key, seen: &Seen) -> Vec<Step> {
    let mut all = Vec::from_iter(left_over(key, seen));
    if all.is_empty() {
        return Vec::from_iter((!seen.in_doubt.is_empty()).then(|| Step::Outlast(seen.in_doubt.clone())));
    }
    // Proxies first. Should the agent bring a sidecar back, its service's removal comes after that, and takes it along.
    all.sort_by_key(|(_, found)| found.kind.is_empty());
    let noted = all.iter().map(|(identity, found)| {
        let removal = Removal { name: found.name.clone(), secret: secret_of(found), is_proxy: !found.kind.is_empty() };
        ((*identity).clone(), removal)
    });
    let each = all.iter().map(|(identity, found)| Step::Deregister(Target::new(identity, found), secret_of(found)));
    [Step::NoteRemovals(noted.collect())].into_iter().chain(each).collect()
}

/// A namespace that is not set and one that is may be the same, so only Consul's answers tell what is still wanted.
pub(crate) fn left_over<'a>(key: &'a Key, seen: &'a Seen) -> impl Iterator<Item = (&'a String, &'a Registration)> {
    let kept = seen.wanted.iter().flat_map(Wanted::parts).filter_map(|(identity, _)| seen.registered.get(&identity));
    let kept = Vec::from_iter(kept);
    seen.registered
        .iter()
        .filter(move |(_, found)| is_ours(key, found) && !kept.iter().any(|one| one.is_same_as(found)))
}

pub(crate) fn is_ours(key: &Key, found: &Registration) -> bool {
    found.meta(RESOURCE) == Some(key.name.as_str())
}

/// Whether the agent holds the wanted services just as they are wanted.
pub(crate) fn is_registered(key: &Key, seen: &Seen) -> bool {
    registrations(key, seen).is_ok_and(|steps| steps.is_empty())
}

fn registrations(key: &Key, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let each = seen.wanted.iter().map(|wanted| register(key, wanted, seen)).collect::<Result<Vec<_>, _>>()?;
    Ok(each.into_iter().flatten().collect())
}

fn register(key: &Key, wanted: &Wanted, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let (mut steps, mut after, mut owed) = (Vec::new(), Vec::new(), Vec::new());
    let (mut service, mut is_needed, mut cause) = (wanted.marked.clone(), false, None);
    let mut obstacle = None;
    for (identity, expected) in wanted.parts() {
        let found = seen.registered.get(&identity);
        // Taking over another program's service would end, at deletion, in removing it.
        if let Some(foreign) = found.filter(|found| !is_ours(key, found)) {
            return Err(not_ours(foreign));
        }
        let difference = found.and_then(|found| difference(&identity, expected, found, seen));
        is_needed |= found.is_none() || difference.is_some();
        cause = cause.or(difference);
        let keep = |reason: &str| Step::KeepInMaintenance(Target::new(&identity, expected), reason.into());
        match found.and_then(maintenance) {
            Some(reason) => after.push(keep(reason)),
            None => owed.extend(seen.assigned.get(&identity).and_then(|one| one.maintenance.as_deref()).map(keep)),
        }

        let Some((place, neighbours)) = seen.places.get(&identity) else { continue };
        let is_there = found.is_some_and(|found| found.port == place.port);
        if expected.port != 0 {
            let rival = neighbours.iter().find(|other| !other.is_leaving && !other.is_twin_of(place));
            obstacle = obstacle.or(rival.filter(|_| !is_there).map(|rival| rival.fault(place)));
        } else if let Some(found) = found.filter(|_| is_there && !neighbours.is_empty()) {
            steps.push(Step::GiveUpPort(Target::new(&identity, found)));
            is_needed = true;
        } else if !is_there && neighbours.is_empty() && !seen.may_miss_neighbours {
            // Whoever has copied the port, such as a firewall, finds the sidecar where it was.
            service.sidecar_mut().into_iter().for_each(|sidecar| sidecar.port = place.port.try_into().ok());
        }
    }
    if !is_needed {
        return Ok(owed);
    }
    obstacle.map_or(Ok(()), Err)?;
    steps.push(Step::Register { service: service.into(), tenancy: wanted.tenancy.clone(), cause });
    Ok(steps.into_iter().chain(after).chain(owed).collect())
}

/// Why a service that is registered has to be registered again, if it has.
fn difference(identity: &str, expected: &Registration, found: &Registration, seen: &Seen) -> Option<String> {
    let drift = drift(expected, found);
    let is_consuls_own = drift.additions.is_none()
        || seen.just_registered.contains(identity)
        // With nothing on record, as after an upgrade, a repair would only be a guess that costs a write.
        || seen.assigned.get(identity).map_or(drift.may_be_defaults, |assigned| assigned.additions == drift.additions);
    let changed = drift.changed.map(|field| format!("its {field}"));
    changed.or_else(|| (!is_consuls_own).then(|| "fields that were added to it".into()))
}

pub(crate) fn assignments(seen: &Seen) -> Assignments {
    let assigned = |(identity, expected): (String, &Registration)| {
        let found = seen.registered.get(&identity)?;
        let port = Place::of_proxy(found, found.port).filter(|_| expected.port == 0);
        let port = port.and_then(|place| place.port.try_into().ok());
        let assigned =
            Assigned { port, additions: drift(expected, found).additions, secret: secret_of(found), maintenance: None };
        (assigned != Assigned::default() || !found.kind.is_empty()).then_some((identity, assigned))
    };
    seen.wanted.iter().flat_map(Wanted::parts).filter_map(assigned).collect()
}

/// The port that a wanted proxy has, or else the one that it had.
pub(crate) fn port_of(identity: &str, expected: &Registration, seen: &Seen) -> i64 {
    let held = seen.registered.get(identity).map(|found| found.port);
    let earlier = seen.assigned.get(identity).and_then(|assigned| assigned.port).map(i64::from);
    Some(expected.port).filter(|port| *port != 0).or(held).or(earlier).unwrap_or(0)
}

fn not_ours(found: &Registration) -> Fault {
    let whose = found.meta(RESOURCE).map_or("another program".into(), |name| format!("the proxy {}", quote(name)));
    Fault::stalled(Reason::Conflict, format!("the service id {} is already registered, by {whose}", quote(&found.id)))
        .with_hint("Deregister it, choose another `id`, or give only `proxy_id` to write a bootstrap for it as it is")
}

fn bootstrap(seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    let untried = || Fault::passing(Reason::GrpcUnreachable, "the gRPC port has not been tried yet");
    let Bootstrap { text, result, warnings } = seen.bootstrap.as_ref().ok_or_else(untried)?;
    if seen.file.as_deref() != Some(text.as_bytes()) {
        return Ok(Plan::Do(vec![Step::WriteFile(text.clone())]));
    }
    let (path, sha256) = (Some(seen.path.display().to_string()), Some(sha256(text.as_bytes())));
    Ok(Plan::Ready(ProxyResult { path, sha256, ..result.clone() }, warnings.clone()))
}

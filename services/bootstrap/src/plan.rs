//! What to register, deregister and write. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use pillion_consul::Registration;
use pillion_runtime::{Goal, Plan, sha256};
use pillion_schemas::kinds::proxy::{ProxyResult, ProxySpec, Service};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, SecretName, Warning};
use secrecy::{ExposeSecret, SecretString};

use crate::envoy::{self, Environment};
use crate::link::{Link, as_proxy};

pub(crate) const RESOURCE: &str = "pillion-resource";
/// The hash of the definition. Consul reads a service back in another shape, so it cannot be compared whole.
const DEFINITION: &str = "pillion-definition";
/// The name of the secret that registered it. The token of a later spec may have no right to remove it.
const SECRET: &str = "pillion-secret";

pub(crate) struct Seen {
    pub(crate) token: Option<SecretString>,
    /// Of the ids that matter to this resource, those that the agent has.
    pub(crate) registered: BTreeMap<String, Registration>,
    pub(crate) path: PathBuf,
    pub(crate) file: Option<Vec<u8>>,
    /// Tried only once the registrations are right.
    pub(crate) link: Option<(Link, Vec<Warning>)>,
    pub(crate) environment: Arc<Environment>,
}

pub(crate) enum Step {
    Register(Box<Service>),
    Deregister {
        key: Key,
        id: String,
        name: String,
        secret: Option<SecretName>,
    },
    /// It holds the token.
    WriteFile(String),
    RemoveFile,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register(service) => write!(f, "register {}", quote(service.id())),
            Self::Deregister { id, .. } => write!(f, "deregister {}", quote(id)),
            Self::WriteFile(_) => f.write_str("write the bootstrap"),
            Self::RemoveFile => f.write_str("remove the bootstrap"),
        }
    }
}

pub(crate) fn plan(goal: &Goal<ProxySpec>, seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    let steps = registrations(goal, seen)?;
    if !steps.is_empty() {
        return Ok(Plan::Do(steps));
    }
    let reached = match goal.wanted().map(|spec| (spec, spec.bootstrapped())) {
        Some((spec, Some(id))) => bootstrap(spec, id, seen)?,
        _ if seen.file.is_some() => Plan::Do(vec![Step::RemoveFile]),
        Some(_) => Plan::Ready(ProxyResult::default(), Vec::new()),
        None => Plan::Gone,
    };
    // These come last, so that a renamed service is never missing from the catalog, or without its bootstrap.
    let deregister = |found: &Registration| Step::Deregister {
        key: goal.key.clone(),
        id: found.id.clone(),
        name: found.name.clone(),
        secret: found.meta(SECRET).and_then(|name| name.parse().ok()),
    };
    let steps: Vec<_> = left_over(goal, seen).map(deregister).collect();
    Ok(if steps.is_empty() || matches!(reached, Plan::Do(_)) { reached } else { Plan::Do(steps) })
}

pub(crate) fn left_over<'a>(goal: &'a Goal<ProxySpec>, seen: &'a Seen) -> impl Iterator<Item = &'a Registration> {
    let wanted: Vec<_> = goal.wanted().iter().flat_map(|spec| &spec.services).flat_map(Service::ids).collect();
    seen.registered.values().filter(move |found| is_ours(goal, found) && !wanted.contains(&found.id))
}

fn is_ours(goal: &Goal<ProxySpec>, found: &Registration) -> bool {
    found.meta(RESOURCE) == Some(goal.key.name.as_str())
}

/// An orphan's services that still have our marks. Registering them as they were declared takes those off.
pub(crate) fn handed_back<'a>(
    goal: &'a Goal<ProxySpec>,
    registered: &'a BTreeMap<String, Registration>,
) -> impl Iterator<Item = &'a Service> {
    let is_marked = |id: String| registered.get(&id).is_some_and(|found| is_ours(goal, found));
    goal.last_spec()
        .into_iter()
        .flat_map(|spec| &spec.services)
        .filter(move |service| service.ids().into_iter().any(is_marked))
}

pub(crate) fn registrations(goal: &Goal<ProxySpec>, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let services = goal.wanted().map_or(&[][..], |spec| &spec.services);
    let mut steps = Vec::new();
    for service in services {
        let marked = marked(goal, service, seen.token.as_ref());
        let found = seen.registered.get(service.id());
        let sidecar = service.sidecar_id().map(|id| seen.registered.get(&id));
        // Taking over another program's service would end, at deletion, in removing it.
        if let Some(foreign) = found.into_iter().chain(sidecar.flatten()).find(|found| !is_ours(goal, found)) {
            return Err(not_ours(foreign));
        }
        let sidecar_is_right = sidecar
            .zip(marked.sidecar())
            .is_none_or(|(found, wanted)| found.is_some_and(|found| matches(found, wanted)));
        if !(found.is_some_and(|found| matches(found, &marked)) && sidecar_is_right) {
            steps.push(Step::Register(marked.into()));
        }
    }
    Ok(steps)
}

/// The definition as it is sent, with our marks on the service and on its sidecar.
fn marked(goal: &Goal<ProxySpec>, service: &Service, token: Option<&SecretString>) -> Service {
    // The agent keeps the catalog current with the token that registered the service, so a new one registers again.
    let token = token.map_or("", ExposeSecret::expose_secret);
    let definition = sha256(format!("{}{token}", serde_json::json!(service)).as_bytes());
    let secret = goal.wanted().and_then(|spec| Some((SECRET, spec.token.as_ref()?.as_str())));
    let marks = [(RESOURCE, goal.key.name.as_str()), (DEFINITION, &definition[..32])].into_iter().chain(secret);
    let marks = marks.map(|(key, value)| (key.to_owned(), value.to_owned()));
    let mut marked = service.clone();
    marked.meta.extend(marks.clone());
    if let Some(sidecar) = marked.connect.as_mut().and_then(|connect| connect.sidecar_service.as_mut()) {
        // As in Consul, a sidecar with no Meta of its own takes the service's.
        if sidecar.meta.is_empty() {
            sidecar.meta.clone_from(&service.meta);
        }
        sidecar.meta.extend(marks);
    }
    marked
}

fn matches(found: &Registration, wanted: &Service) -> bool {
    wanted.meta.iter().all(|(key, value)| found.meta(key) == Some(value))
        && wanted.name.as_ref().is_none_or(|name| found.name == name.as_str())
        && wanted.address.as_ref().is_none_or(|address| address.is_empty() || found.address == *address)
        && wanted.port.is_none_or(|port| port == 0 || found.port == i64::from(port))
        && wanted.fixed_tags().is_none_or(|tags| tags.is_empty() || tags.iter().eq(found.tags.iter().flatten()))
}

fn not_ours(found: &Registration) -> Fault {
    let whose = found.meta(RESOURCE).map_or("another program".into(), |name| format!("the proxy {}", quote(name)));
    Fault::stalled(Reason::Conflict, format!("the service id {} is already registered, by {whose}", quote(&found.id)))
        .with_hint("Deregister it, choose another `id`, or give only `proxy_id` to write a bootstrap for it as it is")
}

fn bootstrap(spec: &ProxySpec, id: String, seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    let proxy = as_proxy(&id, seen.registered.get(&id))?;
    let untried = || Fault::passing(Reason::GrpcUnreachable, "the gRPC port has not been tried yet");
    let (link, warnings) = seen.link.as_ref().ok_or_else(untried)?;
    let text = envoy::render(proxy, link, seen.token.as_ref(), &spec.into(), &seen.environment)?;
    if seen.file.as_deref() != Some(text.as_bytes()) {
        return Ok(Plan::Do(vec![Step::WriteFile(text)]));
    }
    let result = ProxyResult {
        proxy_id: Some(id),
        path: Some(seen.path.display().to_string()),
        sha256: Some(sha256(text.as_bytes())),
        xds: Some(link.xds),
        consul_version: link.route.agent.as_ref().map(|agent| agent.version.clone()),
    };
    Ok(Plan::Ready(result, warnings.clone()))
}

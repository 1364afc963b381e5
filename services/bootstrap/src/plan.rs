//! What to register, deregister and write. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use pillion_consul::{Agent, Registration, is_older};
use pillion_runtime::{Goal, Plan, sha256};
use pillion_schemas::kinds::proxy::{ProxyResult, ProxySpec, Service, Xds, XdsAddress};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, Warning};
use secrecy::{ExposeSecret, SecretString};

use crate::envoy::Bootstrap;

const RESOURCE: &str = "pillion-resource";
/// The hash of the definition. Consul reads a service back in another shape, so it cannot be compared whole.
const DEFINITION: &str = "pillion-definition";

pub(crate) struct Seen {
    pub(crate) token: Option<SecretString>,
    /// Of the ids that matter to this resource, those that the agent has.
    pub(crate) registered: BTreeMap<String, Registration>,
    pub(crate) path: PathBuf,
    pub(crate) file: Option<Vec<u8>>,
    /// The service's own setting.
    pub(crate) grpc_addr: Option<XdsAddress>,
    /// Only if the bootstrap needs it.
    pub(crate) agent: Option<Agent>,
    pub(crate) grpc_ca: Option<String>,
}

pub(crate) enum Step {
    Register(Box<Service>),
    Deregister(String),
    /// It holds the token.
    WriteFile(String),
    RemoveFile,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register(service) => write!(f, "register {}", quote(service.id())),
            Self::Deregister(id) => write!(f, "deregister {}", quote(id)),
            Self::WriteFile(_) => f.write_str("write the bootstrap"),
            Self::RemoveFile => f.write_str("remove the bootstrap"),
        }
    }
}

pub(crate) fn plan(goal: &Goal<ProxySpec>, seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    let mut steps = registrations(goal, seen)?;
    let proxy = goal.wanted().and_then(|spec| Some((spec, spec.bootstrapped()?)));
    if proxy.is_none() && seen.file.is_some() {
        steps.push(Step::RemoveFile);
    }
    if !steps.is_empty() {
        return Ok(Plan::Do(steps));
    }
    match (goal.wanted(), proxy) {
        (None, _) => Ok(Plan::Gone),
        (Some(_), None) => Ok(Plan::Ready(ProxyResult::default(), Vec::new())),
        (Some(_), Some((spec, id))) => bootstrap(spec, id, seen),
    }
}

fn registrations(goal: &Goal<ProxySpec>, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let ours = |found: &Registration| found.meta(RESOURCE) == Some(goal.key.name.as_str());
    let services = goal.wanted().map_or(&[][..], |spec| &spec.services);
    let wanted: Vec<_> = services.iter().flat_map(Service::ids).collect();
    let mut steps = Vec::new();
    for service in services {
        let marked = marked(&goal.key, service);
        let found = seen.registered.get(service.id());
        let sidecar = service.sidecar_id().map(|id| seen.registered.get(&id));
        // Taking over another program's service would end, at deletion, in removing it.
        if let Some(foreign) = found.into_iter().chain(sidecar.flatten()).find(|found| !ours(found)) {
            return Err(not_ours(foreign));
        }
        let sidecar_is_right = sidecar
            .zip(marked.sidecar())
            .is_none_or(|(found, wanted)| found.is_some_and(|found| matches(found, wanted)));
        if !(found.is_some_and(|found| matches(found, &marked)) && sidecar_is_right) {
            steps.push(Step::Register(marked.into()));
        }
    }
    // These come last, so that a renamed service is never missing from the catalog.
    let left_over = seen.registered.iter().filter(|(id, found)| ours(found) && !wanted.contains(id));
    steps.extend(left_over.map(|(id, _)| Step::Deregister(id.clone())));
    Ok(steps)
}

/// The definition as it is sent, with our marks on the service and on its sidecar.
fn marked(key: &Key, service: &Service) -> Service {
    let definition = sha256(serde_json::json!(service).to_string().as_bytes());
    let marks = [(RESOURCE.to_owned(), key.name.to_string()), (DEFINITION.to_owned(), definition[..32].to_owned())];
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
}

fn not_ours(found: &Registration) -> Fault {
    let whose = found.meta(RESOURCE).map_or("another program".into(), |name| format!("the proxy {}", quote(name)));
    Fault::stalled(Reason::Conflict, format!("the service id {} is already registered, by {whose}", quote(&found.id)))
        .with_hint("Deregister it, choose another `id`, or give only `proxy_id` to write a bootstrap for it as it is")
}

pub(crate) fn xds_address(spec: &ProxySpec, seen: &Seen) -> Option<XdsAddress> {
    let of_agent =
        || seen.agent.as_ref()?.grpc.first().map(|port| XdsAddress::Tcp { address: port.address, tls: port.tls });
    spec.xds_address.clone().or_else(|| seen.grpc_addr.clone()).or_else(of_agent)
}

fn bootstrap(spec: &ProxySpec, id: String, seen: &Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
    let Some(proxy) = seen.registered.get(&id) else {
        return Err(Fault::awaited(
            Reason::ProxyNotRegistered,
            format!("the agent has no service with the id {}", quote(&id)),
        ));
    };
    let Some(details) = &proxy.proxy else {
        return Err(Fault::stalled(
            Reason::ProxyNotRegistered,
            format!("the service {} is neither a proxy nor a gateway", quote(&id)),
        ));
    };
    let agent =
        xds_address(spec, seen).ok_or_else(|| Fault::stalled(Reason::GrpcDisabled, "the agent's gRPC port is off"))?;
    if matches!(agent, XdsAddress::Tcp { tls: true, .. })
        && seen.grpc_ca.as_ref().is_none_or(|pem| pem.trim().is_empty())
    {
        return Err(Fault::stalled(
            Reason::CertificateUntrusted,
            "the agent's gRPC port speaks TLS, and Envoy has no CA to check it with",
        )
        .with_hint("Set `CONSUL_GRPC_CACERT` or `CONSUL_CACERT` for the service"));
    }
    let speaks_v2 = seen.agent.as_ref().is_some_and(|agent| is_older(&agent.version, [1, 10, 0]));
    let xds = spec.xds.unwrap_or(if speaks_v2 { Xds::V2 } else { Xds::V3 });
    let text = Bootstrap {
        xds,
        proxy,
        service: Some(details.destination_service_name.as_str()).filter(|name| !name.is_empty()).unwrap_or(&proxy.name),
        admin: spec.admin_bind.map_or(SocketAddr::from(([127, 0, 0, 1], 19000)), |bind| bind.0),
        agent: &agent,
        agent_ca: seen.grpc_ca.as_deref(),
        token: seen.token.as_ref().map_or("", ExposeSecret::expose_secret),
        envoy_version: seen.agent.as_ref().and_then(|agent| agent.envoy_versions.first()).map(String::as_str),
    }
    .render();
    if seen.file.as_deref() != Some(text.as_bytes()) {
        return Ok(Plan::Do(vec![Step::WriteFile(text)]));
    }

    let settings = details.config.iter().flatten().map(|(key, _)| key.as_str());
    let ignored: Vec<_> = settings.filter(|key| crate::envoy::is_bootstrap_setting(key)).collect();
    let warning = (!ignored.is_empty())
        .then(|| Warning::new(Reason::Unsupported, format!("the bootstrap ignores {}", ignored.join(", "))));
    let result = ProxyResult {
        proxy_id: Some(id),
        path: Some(seen.path.display().to_string()),
        sha256: Some(sha256(text.as_bytes())),
        xds: Some(xds),
        consul_version: seen.agent.as_ref().map(|agent| agent.version.clone()),
    };
    Ok(Plan::Ready(result, warning.into_iter().collect()))
}

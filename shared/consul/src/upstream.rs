//! Finds out whether the requests to an upstream have anywhere to go, and would be let in.

use pillion_schemas::kinds::Tenancy;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::branches::Branch;
use crate::{Consul, Instances, Target};

pub struct UpstreamHealth {
    name: String,
    ends: Vec<End>,
}

/// Each way that an upstream's requests take ends at a service that can answer them, or in a fault.
#[derive(PartialEq)]
enum End {
    Service(String),
    Down(Fault),
}

enum TargetHealth {
    /// Its instances are not in the catalog, so nothing speaks against them.
    Unlisted,
    UnknownDatacenter,
    Listed(Instances),
}

impl TargetHealth {
    fn problem(&self, target: &Target) -> Option<String> {
        let datacenter = &target.datacenter;
        match self {
            Self::UnknownDatacenter => {
                Some(format!("is in the datacenter {}, which Consul does not know", quote(datacenter)))
            }
            Self::Listed(Instances { healthy: 0, .. }) => {
                Some(format!("has no healthy instance in the mesh of {datacenter}"))
            }
            // Consul finds the instances all the same, but its newer versions have Envoy refuse their certificates.
            Self::Listed(Instances { differs_in_case: true, .. }) => {
                Some("differs in upper and lower case from the name of its instances".into())
            }
            _ => None,
        }
    }
}

/// Names the upstream, and where a config entry sends its requests if that is elsewhere.
fn described(upstream: &str, target: &Target) -> String {
    let (name, service) = (quote(upstream), quote(&target.service));
    match target.service_subset.as_str() {
        "" if target.service == upstream => format!("its upstream {name}"),
        "" => format!("its upstream {name} leads to {service}, which"),
        subset => format!("its upstream {name} leads to the subset {} of {service}, which", quote(subset)),
    }
}

/// Says where one way ends, from its target and those that it fails over to. It is `None` if no request goes that way.
fn end_of(upstream: &str, tried: &[(&Target, TargetHealth)], is_default_route: bool) -> Option<End> {
    if let Some((target, _)) = tried.iter().find(|(target, health)| health.problem(target).is_none()) {
        return Some(End::Service(target.service.clone()));
    }
    // A service may be only a name for its routes.
    let is_empty =
        |(_, health): &(_, TargetHealth)| matches!(health, TargetHealth::Listed(Instances { visible: 0, .. }));
    let (target, health) = tried.first().filter(|_| !(is_default_route && tried.iter().all(is_empty)))?;
    let message = format!("{} {}", described(upstream, target), health.problem(target)?);
    Some(End::Down(Fault::stalled(Reason::UpstreamDown, message)))
}

impl Consul {
    /// An empty `datacenter` is the agent's own.
    pub async fn upstream_health(&self, name: &str, datacenter: &str) -> Result<UpstreamHealth, Fault> {
        let (chain, mut ends) = (self.discovery_chain(name, datacenter).await?, Vec::new());
        for branch in chain.branches() {
            let end = end_of(name, &self.tried(&branch).await?, branch.is_default_route);
            // Two subsets of one service have the same intentions.
            ends.extend(end.filter(|end| !ends.contains(end)));
        }
        Ok(UpstreamHealth { name: name.into(), ends })
    }

    /// Asks about each target in turn, up to the first that can answer.
    async fn tried<'a>(&self, branch: &Branch<'a>) -> Result<Vec<(&'a Target, TargetHealth)>, Fault> {
        let mut tried = Vec::new();
        for &target in &branch.targets {
            let health = self.target_health(target).await?;
            let can_answer = health.problem(target).is_none();
            tried.push((target, health));
            if can_answer {
                break;
            }
        }
        Ok(tried)
    }

    async fn target_health(&self, target: &Target) -> Result<TargetHealth, Fault> {
        if target.external || !target.peer.is_empty() {
            return Ok(TargetHealth::Unlisted);
        }
        let namespace = Some(target.namespace.as_str()).filter(|name| !matches!(*name, "" | "default"));
        match self.within(&Tenancy::new(None, namespace).or(self.tenancy())).instances_of(target).await {
            Err(_) if !self.datacenters().await?.contains(&target.datacenter) => Ok(TargetHealth::UnknownDatacenter),
            instances => instances.map(TargetHealth::Listed),
        }
    }

    /// Says why requests from the service `caller` do not get through to the upstream, on any one of their ways.
    pub async fn obstacle(&self, caller: &str, upstream: &UpstreamHealth) -> Result<Option<Fault>, Fault> {
        for end in &upstream.ends {
            let service = match end {
                End::Service(service) => service,
                End::Down(fault) => return Ok(Some(fault.clone())),
            };
            if !self.may_connect(caller, service).await? {
                let (caller, name, end) = (quote(caller), quote(&upstream.name), quote(service));
                let onward = if *service == upstream.name { String::new() } else { format!(", which leads to {end}") };
                let message = format!("the intentions deny {caller} its upstream {name}{onward}");
                let hint = format!("Allow {caller} in the intentions of {end}, or remove the upstream");
                return Ok(Some(Fault::stalled(Reason::UpstreamDenied, message).with_hint(hint)));
            }
        }
        Ok(None)
    }
}

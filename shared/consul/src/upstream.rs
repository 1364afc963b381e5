//! Finds out whether the requests to an upstream have anywhere to go, and would be let in.

use pillion_schemas::kinds::Tenancy;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::branches::Branch;
use crate::{Consul, Instances, Target};

/// Each way that an upstream's requests take ends at a service that can answer them, or in a fault.
pub struct UpstreamHealth {
    name: String,
    ends: Vec<Result<String, Fault>>,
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

impl Consul {
    /// An empty `datacenter` is the agent's own.
    pub async fn upstream_health(&self, name: &str, datacenter: &str) -> Result<UpstreamHealth, Fault> {
        let (chain, mut ends) = (self.discovery_chain(name, datacenter).await?, Vec::new());
        for branch in chain.branches() {
            ends.extend(self.end_of(name, &branch).await?);
        }
        Ok(UpstreamHealth { name: name.into(), ends })
    }

    async fn end_of(&self, upstream: &str, branch: &Branch<'_>) -> Result<Option<Result<String, Fault>>, Fault> {
        let (mut first_fault, mut is_empty) = (None, true);
        for target in &branch.targets {
            let health = self.target_health(target).await?;
            let Some(problem) = health.problem(target) else { return Ok(Some(Ok(target.service.clone()))) };
            let message = format!("{} {problem}", described(upstream, target));
            first_fault.get_or_insert(Fault::stalled(Reason::UpstreamDown, message));
            is_empty &= matches!(health, TargetHealth::Listed(Instances { visible: 0, .. }));
        }
        // A service may be only a name for its routes.
        Ok(first_fault.filter(|_| !(branch.is_default_route && is_empty)).map(Err))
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
                Ok(service) => service,
                Err(fault) => return Ok(Some(fault.clone())),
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

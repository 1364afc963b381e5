//! Finds out whether a request to an upstream has anywhere to go, and would be let in.

use pillion_schemas::kinds::Tenancy;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::{Consul, Target};

/// An upstream, with those of its targets that have a healthy instance. One is enough, since others may be failovers.
pub struct LiveTargets {
    name: String,
    datacenter: String,
    services: Vec<String>,
}

impl Consul {
    /// An empty `datacenter` is the agent's own.
    pub async fn live_targets(&self, name: &str, datacenter: &str) -> Result<LiveTargets, Fault> {
        let (chain, mut services) = (self.discovery_chain(name, datacenter).await?, Vec::new());
        for target in chain.targets.into_values() {
            if self.is_alive(&target).await? {
                services.push(target.service);
            }
        }
        Ok(LiveTargets { name: name.into(), datacenter: chain.datacenter, services })
    }

    async fn is_alive(&self, target: &Target) -> Result<bool, Fault> {
        if target.external || !target.peer.is_empty() {
            return Ok(true);
        }
        let namespace = Some(target.namespace.as_str()).filter(|name| !matches!(*name, "" | "default"));
        Ok(self.within(&Tenancy::new(None, namespace).or(self.tenancy())).instances_of(target).await?.healthy > 0)
    }

    /// Says why no request from the service `caller` gets through to the upstream, if none does.
    pub async fn obstacle(&self, caller: &str, upstream: &LiveTargets) -> Result<Option<Fault>, Fault> {
        let LiveTargets { name, datacenter, services } = upstream;
        let Some(first) = services.first() else {
            let message = format!("its upstream {} has no healthy instance in the mesh of {datacenter}", quote(name));
            return Ok(Some(Fault::stalled(Reason::UpstreamDown, message)));
        };
        for service in services {
            if self.may_connect(caller, service).await? {
                return Ok(None);
            }
        }
        let message = format!("the intentions deny {} its upstream {}", quote(caller), quote(first));
        let hint = format!("Allow {} in the intentions of {}, or remove the upstream", quote(caller), quote(first));
        Ok(Some(Fault::stalled(Reason::UpstreamDenied, message).with_hint(hint)))
    }
}

//! Removes the services of an allocation that has ended or is gone.

use pillion_consul::{CatalogInstance, Consul};
use pillion_schemas::Fault;
use pillion_schemas::text::quote;
use pillion_sys::failpoint;

use super::{Backup, Plan, Prepared, Refusal, spare};
use crate::words::shell_word;

pub(crate) struct Leftover {
    pub(crate) region: usize,
    pub(crate) node_id: String,
    pub(crate) allocation: String,
    pub(crate) instances: Vec<CatalogInstance>,
}

pub(super) struct Change {
    /// There is none if the node's agent is dead.
    agent: Option<Consul>,
    datacenter: String,
    instances: Vec<CatalogInstance>,
}

pub(super) async fn prepare(plan: &Plan<'_>, leftover: &Leftover) -> Result<Prepared<'static>, Refusal> {
    let (consul, nomad) = (&plan.audit.consul, &plan.inventory.regions[leftover.region].nomad);
    let Some(node) = nomad.node(&leftover.node_id).await? else { return spare("Nomad has forgotten the node") };
    let datacenter = node.consul_node().map_or("", |(datacenter, _)| datacenter).to_owned();
    let mut instances = Vec::new();
    for audited in &leftover.instances {
        let all = consul.within(&audited.tenancy()).catalog_instances(audited.name(), &datacenter).await?;
        let now = all.into_iter().find(|now| (now.id(), now.node_name()) == (audited.id(), audited.node_name()));
        if now.as_ref().is_some_and(|now| now.service["ModifyIndex"] != audited.service["ModifyIndex"]) {
            return spare("it has been registered again since the audit");
        }
        instances.extend(now);
    }
    let Some(first) = instances.first() else { return spare("they are gone already") };
    let by_hand = format!("on {}, run `consul services deregister -id {}`", node.name, shell_word(first.id()));
    match plan.inventory.find_allocation(&leftover.allocation).await? {
        Some(allocation) if !allocation.has_ended() => {
            return spare(format!("the allocation is {}", allocation.client_status));
        }
        Some(allocation) if allocation.client_status != "lost" => {}
        // A node that is cut off from Nomad's servers goes on running what it has.
        _ if !node.is_ready() && first.has_live_agent() => {
            return spare(format!(
                "its node does not answer Nomad, and may still run it. If it does not, then {by_hand}"
            ));
        }
        _ => {}
    }
    let agent = if first.has_live_agent() { plan.audit.versions.agent_of(&node).await } else { None };
    if first.has_live_agent() && agent.is_none() {
        return spare(format!("its Consul agent would register it again. Give `--node-consul-addr`, or {by_hand}"));
    }
    let backup = |instance: &CatalogInstance| {
        let (body, url) = match &agent {
            Some(agent) => (instance.for_agent(), format!("{}/v1/agent/service/register", agent.address())),
            None => (instance.for_catalog(), format!("{}/v1/catalog/register", consul.address())),
        };
        let command = format!(r#"curl -H "X-Consul-Token: $CONSUL_HTTP_TOKEN" {} -T"#, shell_word(&url));
        Backup { name: format!("service-{}", instance.name()), body, command }
    };
    let names = Vec::from_iter(instances.iter().map(|instance| quote(instance.name()))).join(", ");
    let (action, backups) = (format!("deregister {names}"), instances.iter().map(backup).collect());
    Ok(Prepared { action, backups, change: super::Change::Registrations(Change { agent, datacenter, instances }) })
}

impl Change {
    pub(super) async fn make(&self, consul: &Consul) -> Result<(), Fault> {
        for instance in &self.instances {
            if let Some(agent) = &self.agent {
                agent.within(&instance.tenancy()).deregister(instance.id(), instance.name()).await?;
                failpoint("after a deregistration");
            }
            // An agent tells the catalog with the token that registered the service, and that is often gone.
            consul.within(&instance.tenancy()).remove_from_catalog(instance, &self.datacenter).await?;
        }
        Ok(())
    }
}

//! Reading what Nomad has registered in Consul once, for all the checks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pillion_consul::{CatalogInstance, Consul, Permission, empty_if_enterprise_only};
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_nomad_api::Node;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Reason};

use crate::inventory::{Inventory, read_each};
use crate::words::leading_id;

/// The key is the name of a datacenter that one of Nomad's nodes is in.
#[derive(Default)]
pub(crate) struct Catalog(pub(crate) BTreeMap<String, Result<Datacenter, Fault>>);

#[derive(Default)]
pub(crate) struct Datacenter {
    pub(crate) nodes: BTreeSet<String>,
    /// The key is the id of the allocation that the instances belong to.
    pub(crate) instances: HashMap<String, Vec<CatalogInstance>>,
}

impl Catalog {
    pub(crate) async fn read(consul: &Consul, inventory: &Inventory) -> Self {
        let groups = inventory.regions.iter().flat_map(|region| &region.jobs).flat_map(|job| &job.task_groups);
        let namespaces = BTreeSet::from_iter(groups.map(|group| group.consul_namespace()).chain([None]));
        let mut catalog = Self::default();
        for name in inventory.consul_datacenters() {
            catalog.0.insert(name.into(), Datacenter::read(consul, name, &namespaces).await);
        }
        catalog
    }

    /// Tells whether Nomad has registered a service of this name anywhere.
    pub(crate) fn has_service(&self, name: &str) -> bool {
        let mut instances = self.0.values().flatten().flat_map(|datacenter| datacenter.instances.values().flatten());
        instances.any(|instance| instance.name().eq_ignore_ascii_case(name))
    }

    /// Returns the datacenter that holds the node's services.
    pub(crate) fn of(&self, node: &Node) -> Result<&Datacenter, Fault> {
        let read = node.consul_node().and_then(|(datacenter, _)| self.0.get(datacenter));
        read.ok_or_else(out_of_reach)?.as_ref().map_err(Clone::clone)
    }
}

pub(crate) fn out_of_reach() -> Fault {
    Fault::stalled(
        Reason::Unsupported,
        "its services are not in the default Consul cluster, which is the one that is read",
    )
    .with_hint("Check them in their own cluster, and add `--allow-unchecked`")
}

impl Datacenter {
    async fn read(consul: &Consul, name: &str, namespaces: &BTreeSet<Option<&str>>) -> Result<Self, Fault> {
        let mut read = Self { nodes: consul.node_names(name).await?.into_iter().collect(), ..Self::default() };
        let lacks = [
            (hides_services(consul, name).await?, Permission::ReadServices),
            (read.nodes.is_empty(), Permission::ReadNodes),
        ];
        let rules = Vec::from_iter(lacks.iter().filter(|(is_lacking, _)| *is_lacking).map(|(_, need)| need.rule()));
        if !rules.is_empty() {
            return Err(Fault::stalled(Reason::TokenDenied, "Consul hides services or nodes from its token")
                .with_hint(format!("Set `CONSUL_HTTP_TOKEN` to one whose policy has: `{}`", rules.join(" "))));
        }
        for namespace in namespaces {
            let consul = consul.within(&Tenancy::new(None, *namespace));
            let services = empty_if_enterprise_only(consul.registered_names(name).await)?;
            for instances in read_each(&services, |service| consul.catalog_instances(service, name)).await {
                instances?.into_iter().for_each(|instance| read.add(instance));
            }
        }
        Ok(read)
    }

    fn add(&mut self, instance: CatalogInstance) {
        let Some(allocation) = instance.id().strip_prefix("_nomad-task-").and_then(leading_id) else { return };
        let others = self.instances.entry(allocation.into()).or_default();
        // A job may name the namespace that is read anyway.
        if !others.iter().any(|other| (other.id(), other.node_name()) == (instance.id(), instance.node_name())) {
            others.push(instance);
        }
    }
}

/// A listing leaves out what the token may not read, and before 1.11 does not say so. Only a rule for all services
/// allows any name.
pub(crate) async fn hides_services(consul: &Consul, datacenter: &str) -> Result<bool, Fault> {
    match consul.config_entry(datacenter, SERVICE_DEFAULTS, "any-service-at-all").await {
        Ok(_) => Ok(false),
        Err(fault) if fault.is_denial() => Ok(true),
        Err(fault) => Err(fault),
    }
}

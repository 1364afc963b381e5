//! Services that Consul still has for allocations that have ended or are gone.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use pillion_consul::CatalogInstance;
use pillion_nomad_api::Allocation;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::is_within;
use crate::catalog::Catalog;
use crate::inventory::{Inventory, read_each};
use crate::repairs::{Candidate, Leftover};
use crate::report::AuditReport;
use crate::report::Check::Registrations;
use crate::words::short_id;

pub(crate) async fn check(inventory: &Inventory, catalog: &Catalog, grace: Duration, report: &mut AuditReport) {
    let is_settled = |allocation: &Allocation| allocation.has_ended() && !is_within(grace, allocation.changed_at());
    let all = inventory.regions.iter().flat_map(|region| region.allocations());
    let in_use = HashSet::<&String>::from_iter(all.filter(|one| !is_settled(one)).map(|one| &one.id));
    // Another Nomad may use the same Consul, so only this one's own nodes count. A node may have had several ids.
    let mut own_nodes = BTreeMap::new();
    for is_down in [true, false] {
        for (index, region) in inventory.regions.iter().enumerate() {
            let nodes = region.nodes.values().filter(|node| node.is_down() == is_down);
            own_nodes.extend(nodes.filter_map(|node| Some((node.consul_node()?, (index, node)))));
        }
    }
    let mut suspects = Vec::new();
    for (name, read) in &catalog.0 {
        let read = read.as_ref().map_err(Clone::clone);
        let Some(datacenter) = report.or_unchecked(&[Registrations], &format!("datacenter {name}"), read) else {
            continue;
        };
        for (id, instances) in datacenter.instances.iter().filter(|(id, _)| !in_use.contains(id)) {
            for agent in BTreeSet::from_iter(instances.iter().map(CatalogInstance::node_name)) {
                let Some((region, node)) = own_nodes.get(&(name.as_str(), agent)) else { continue };
                let instances = instances.iter().filter(|instance| instance.node_name() == agent).cloned().collect();
                let leftover =
                    Leftover { region: *region, node_id: node.id.clone(), allocation: id.clone(), instances };
                suspects.push((
                    inventory.regions[*region].subject("allocation", format_args!("{} on {}", short_id(id), node.name)),
                    leftover,
                ));
            }
        }
    }
    // An allocation may have been placed since the list was read.
    let reads = read_each(&suspects, |(_, leftover)| inventory.find_allocation(&leftover.allocation)).await;
    for ((subject, leftover), read) in suspects.into_iter().zip(reads) {
        let state = match report.or_unchecked(&[Registrations], &subject, read) {
            Some(None) => "is gone".into(),
            Some(Some(allocation)) if is_settled(&allocation) => format!("is {}", allocation.client_status),
            _ => continue,
        };
        let names = Vec::from_iter(leftover.instances.iter().map(|instance| quote(instance.name()))).join(", ");
        let fault = Fault::stalled(Reason::RegistrationLeftOver, format!("it {state}, and Consul still has {names}"));
        report.found(Registrations, &subject, &fault);
        report.propose(Registrations, &subject, Candidate::Registrations(leftover));
    }
}

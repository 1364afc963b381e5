//! Whether a request that a running sidecar passes on would be let in, and has anywhere to go.

use std::collections::{BTreeMap, BTreeSet};

use pillion_consul::{CatalogInstance, Consul};
use pillion_schemas::Fault;
use serde::Deserialize;

use crate::catalog::{Catalog, out_of_reach};
use crate::inventory::{Inventory, read_each};
use crate::report::AuditReport;
use crate::report::Check::Upstreams;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Upstream {
    destination_name: String,
    destination_namespace: String,
    destination_partition: String,
    destination_peer: String,
    destination_type: String,
    datacenter: String,
}

/// This is a service that sidecars send requests to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Destination {
    name: String,
    datacenter: String,
}

/// The key is the name of a calling service, and the value its jobs.
type Callers<'a> = BTreeMap<&'a str, BTreeSet<String>>;

/// Lists each calling service and its destinations as they are registered, where the job's variables are filled in.
fn calls<'a>(sidecars: &'a [CatalogInstance], home: &str) -> impl Iterator<Item = (&'a str, Destination)> {
    let of_sidecar = |sidecar: &'a CatalogInstance| {
        let upstreams = Vec::<Upstream>::deserialize(&sidecar.service["Proxy"]["Upstreams"]).unwrap_or_default();
        upstreams.into_iter().filter(is_plain).filter_map(|upstream| Some((sidecar.sidecar_of()?, upstream)))
    };
    sidecars.iter().flat_map(of_sidecar).map(move |(caller, Upstream { destination_name: name, datacenter, .. })| {
        (caller, Destination { name, datacenter: if datacenter.is_empty() { home.into() } else { datacenter } })
    })
}

pub(crate) async fn check(inventory: &Inventory, catalog: &Catalog, consul: &Consul, report: &mut AuditReport) {
    let mut destinations = BTreeMap::<_, Callers<'_>>::new();
    for region in &inventory.regions {
        for (job, group) in region.mesh_groups().filter(|(_, group)| group.consul_namespace().is_none()) {
            let subject = region.job_subject(job);
            let is_in_reach = group.services.iter().all(|service| service.is_in_default_cluster());
            for allocation in region.allocations_of(job, group).into_iter().filter(|allocation| allocation.is_running())
            {
                let Some(node) = region.nodes.get(&allocation.node_id) else { continue };
                let seen = if is_in_reach { catalog.of(node) } else { Err(out_of_reach()) };
                let datacenter = report.or_unchecked(&[Upstreams], &subject, seen);
                let Some(instances) = datacenter.and_then(|datacenter| datacenter.instances.get(&allocation.id)) else {
                    continue;
                };
                for (caller, destination) in calls(instances, node.consul_node().map_or("", |(home, _)| home)) {
                    destinations.entry(destination).or_default().entry(caller).or_default().insert(subject.clone());
                }
            }
        }
    }
    let verdicts = read_each(&destinations, |(destination, callers)| judge(consul, destination, callers)).await;
    for (callers, verdict) in destinations.values().zip(verdicts) {
        match verdict {
            Ok(faults) => {
                for (caller, fault) in faults {
                    callers[caller].iter().for_each(|subject| report.found(Upstreams, subject, &fault));
                }
            }
            Err(fault) => {
                callers.values().flatten().for_each(|subject| report.unchecked(&[Upstreams], subject, &fault))
            }
        }
    }
}

/// Prepared queries, peers and Enterprise's other scopes are not followed.
fn is_plain(upstream: &Upstream) -> bool {
    let scopes = [&upstream.destination_namespace, &upstream.destination_partition];
    matches!(upstream.destination_type.as_str(), "" | "service")
        && scopes.iter().all(|name| matches!(name.as_str(), "" | "default"))
        && upstream.destination_peer.is_empty()
}

/// Returns the callers whose requests do not get through.
async fn judge<'a>(
    consul: &Consul,
    Destination { name, datacenter }: &Destination,
    callers: &Callers<'a>,
) -> Result<Vec<(&'a str, Fault)>, Fault> {
    let (upstream, mut faults) = (consul.upstream_health(name, datacenter).await?, Vec::new());
    for caller in callers.keys() {
        faults.extend(consul.obstacle(caller, &upstream).await?.map(|fault| (*caller, fault)));
    }
    Ok(faults)
}

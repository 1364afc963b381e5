//! Whether a request that a running sidecar passes on would be let in, and has anywhere to go.

use std::collections::{BTreeMap, BTreeSet};

use pillion_consul::{Consul, Target};
use pillion_nomad_api::Upstream;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::catalog::{Catalog, out_of_reach};
use crate::inventory::{Inventory, read_each};
use crate::report::AuditReport;
use crate::report::Check::Upstreams;
use crate::words::shell_word;

/// This is a service that sidecars send requests to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Destination<'a> {
    name: &'a str,
    datacenter: &'a str,
}

/// The key is the name of a calling service, and the value its jobs.
type Callers<'a> = BTreeMap<&'a str, BTreeSet<String>>;

pub(crate) async fn check(inventory: &Inventory, catalog: &Catalog, consul: &Consul, report: &mut AuditReport) {
    let mut destinations = BTreeMap::<_, Callers<'_>>::new();
    for region in &inventory.regions {
        for (job, group) in region.mesh_groups() {
            let running = region.allocations_of(job, group).into_iter().filter(|allocation| allocation.is_running());
            let nodes = running.filter_map(|allocation| region.nodes.get(&allocation.node_id));
            let places =
                BTreeMap::from_iter(nodes.map(|node| (node.consul_node().map_or("", |(place, _)| place), node)));
            let pairs =
                group.services.iter().flat_map(|service| service.upstreams().iter().map(move |one| (service, one)));
            for (service, upstream) in
                pairs.filter(|(_, upstream)| is_plain(upstream) && group.consul_namespace().is_none())
            {
                for (home, node) in &places {
                    let subject = region.job_subject(job);
                    // What the token cannot see would look as if it were down.
                    let seen = if service.is_in_default_cluster() { catalog.of(node) } else { Err(out_of_reach()) };
                    if report.or_unchecked(&[Upstreams], &subject, seen).is_some() {
                        let datacenter = if upstream.datacenter.is_empty() { *home } else { &upstream.datacenter };
                        let callers = destinations.entry(Destination { name: &upstream.destination_name, datacenter });
                        callers.or_default().entry(&service.name).or_default().insert(subject);
                    }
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

/// Prepared queries, peers, Enterprise's scopes and names that the node fills in are not followed.
fn is_plain(upstream: &Upstream) -> bool {
    let scopes = [&upstream.destination_namespace, &upstream.destination_partition, &upstream.destination_peer];
    matches!(upstream.destination_type.as_str(), "" | "service")
        && scopes.iter().all(|name| name.is_empty())
        && ![&upstream.destination_name, &upstream.datacenter].iter().any(|name| name.contains("${"))
}

/// Returns the callers that get no request through. One target that works is enough, since the others may be failovers.
async fn judge<'a>(
    consul: &Consul,
    Destination { name, datacenter }: &Destination<'_>,
    callers: &Callers<'a>,
) -> Result<Vec<(&'a str, Fault)>, Fault> {
    let chain = consul.discovery_chain(name, datacenter).await?;
    let mut alive = Vec::new();
    for target in chain.targets.values() {
        if is_alive(consul, target).await? {
            alive.push(target.service.as_str());
        }
    }
    let mut faults = Vec::new();
    for caller in callers.keys() {
        let Some(first) = alive.first() else {
            let message = format!("its upstream {} has no healthy instance in the mesh of {datacenter}", quote(name));
            faults.push((*caller, Fault::stalled(Reason::UpstreamDown, message)));
            continue;
        };
        let mut is_allowed = caller.contains("${");
        for target in &alive {
            is_allowed = is_allowed || consul.may_connect(caller, target).await?;
        }
        if !is_allowed {
            let message = format!("the intentions deny {} its upstream {}", quote(caller), quote(first));
            let hint = format!(
                "Run `consul intention create -replace {} {}`, or remove the upstream",
                shell_word(caller),
                shell_word(first)
            );
            faults.push((*caller, Fault::stalled(Reason::UpstreamDenied, message).with_hint(hint)));
        }
    }
    Ok(faults)
}

async fn is_alive(consul: &Consul, target: &Target) -> Result<bool, Fault> {
    if target.external || !target.peer.is_empty() {
        return Ok(true);
    }
    let namespace = Some(target.namespace.as_str()).filter(|name| !matches!(*name, "" | "default"));
    Ok(consul.within(&Tenancy::new(None, namespace)).instances(&target.service, &target.datacenter).await?.healthy > 0)
}

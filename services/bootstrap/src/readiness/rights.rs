//! Whether a token may see where one destination leads.
//!
//! Consul refuses a proxy none of this. Without read on a service, the proxy gets no listener for it. Without read on
//! an instance's sidecar or node, it gets no endpoint for that instance.

use futures::future::try_join_all;
use pillion_consul::{Consul, DiscoveryChain, Instances, Need, Permission, Target};
use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;

use super::destinations::Destination;

/// What a token lacks, of one destination.
#[derive(Debug, Default)]
pub(super) struct Reach {
    /// Without these, requests fail.
    pub(super) lacking: Vec<Need>,
    /// Without these, some instances are or may be hidden.
    pub(super) doubtful: Vec<Need>,
    pub(super) is_chain_hidden: bool,
    /// If all its requests go to one service's instances in this datacenter.
    pub(super) sole_target: Option<SoleTarget>,
}

#[derive(Debug)]
pub(super) struct SoleTarget {
    pub(super) service: String,
    pub(super) tenancy: Tenancy,
    pub(super) cluster: String,
}

/// The rights that reach a service wherever it runs, if its sidecars have their usual name.
pub(super) fn usual_needs(service: &str, tenancy: &Tenancy) -> [Need; 3] {
    let sidecar = format!("{service}-sidecar-proxy");
    [Permission::ReadService(service.into()), Permission::ReadService(sidecar), Permission::ReadNodes]
        .map(|permission| permission.within(tenancy))
}

/// The rights that reach a service whose name is not known, such as a mesh gateway.
pub(super) fn widest_needs(tenancy: &Tenancy) -> [Need; 2] {
    [Permission::ReadServices, Permission::ReadNodes].map(|permission| permission.within(tenancy))
}

fn uses_a_gateway(mode: &str) -> bool {
    matches!(mode, "local" | "remote")
}

pub(super) async fn reach(consul: &Consul, destination: &Destination) -> Result<Reach, Fault> {
    let Destination { name, tenancy, datacenter, .. } = destination;
    if destination.is_query {
        return reach_query(consul, destination).await;
    }
    let chain = match consul.within(tenancy).discovery_chain(name, datacenter).await {
        Err(fault) if fault.is_denial() => {
            let mut needs = Vec::from(usual_needs(name, tenancy));
            if !datacenter.is_empty() && uses_a_gateway(&destination.gateway_mode) {
                needs.extend(widest_needs(&Tenancy::default()));
            }
            let lacking = consul.lacking(&needs).await?.unwrap_or_default();
            return Ok(Reach { lacking, is_chain_hidden: true, ..Reach::default() });
        }
        chain => chain?,
    };
    let home = match datacenter.as_str() {
        "" => chain.datacenter.clone(),
        _ => consul.within(tenancy).discovery_chain(name, "").await?.datacenter,
    };
    let in_catalog = chain.targets.values().filter(|target| !target.external && target.peer.is_empty());
    let mut reach = Reach::default();
    for one in try_join_all(in_catalog.map(|target| reach_target(consul, destination, &chain, target, &home))).await? {
        reach.lacking.extend(one.lacking);
        reach.doubtful.extend(one.doubtful);
        reach.sole_target = one.sole_target.filter(|_| chain.targets.len() == 1 && !destination.has_custom_cluster);
    }
    Ok(reach)
}

/// A query with no token of its own runs with the proxy's.
async fn reach_query(consul: &Consul, query: &Destination) -> Result<Reach, Fault> {
    if consul.lacking(&widest_needs(&Tenancy::default())).await?.unwrap_or_default().is_empty() {
        return Ok(Reach::default());
    }
    let found = consul.query_instances(&query.name, &query.datacenter).await;
    // A query that is absent or fails is not this proxy's fault.
    let Ok(Some((service, Instances { visible: 0, is_filtered, .. }))) = found else { return Ok(Reach::default()) };
    let denied = consul.lacking(&usual_needs(&service, &query.tenancy)).await?.unwrap_or_default();
    Ok(if is_filtered {
        Reach { lacking: denied, ..Reach::default() }
    } else {
        Reach { doubtful: denied, ..Reach::default() }
    })
}

/// The endpoints of such a target are the mesh gateways in `datacenter`, or if that is empty, in the proxy's own.
async fn reach_gateways(consul: &Consul, datacenter: &str) -> Result<Reach, Fault> {
    let denied = consul.lacking(&widest_needs(&Tenancy::default())).await?.unwrap_or_default();
    if denied.is_empty() {
        return Ok(Reach::default());
    }
    Ok(match consul.within(&Tenancy::default()).sees_a_mesh_gateway(datacenter).await {
        Ok(true) => Reach::default(),
        Ok(false) => Reach { lacking: denied, ..Reach::default() },
        // Another datacenter's trouble is not this proxy's, and an agent may block the call.
        Err(_) => Reach { doubtful: denied, ..Reach::default() },
    })
}

/// `home` is the proxy's own datacenter.
async fn reach_target(
    consul: &Consul,
    destination: &Destination,
    chain: &DiscoveryChain,
    target: &Target,
    home: &str,
) -> Result<Reach, Fault> {
    let [partition, namespace] = [(&target.partition, &chain.partition), (&target.namespace, &chain.namespace)]
        .map(|(of_target, of_chain)| (of_target != of_chain).then_some(of_target.as_str()));
    let tenancy = Tenancy::new(partition, namespace).or(&destination.tenancy);
    let is_remote = target.datacenter != home;
    let mode = if destination.gateway_mode.is_empty() { &target.mesh_gateway.mode } else { &destination.gateway_mode };
    // Consul gives a gateway's endpoint the health of the instances behind it, so the token must see those too.
    let mut reach = match is_remote && uses_a_gateway(mode) {
        true => reach_gateways(consul, if mode == "remote" { &target.datacenter } else { "" }).await?,
        false => Reach::default(),
    };

    let [service, sidecar, nodes] = usual_needs(&target.service, &tenancy);
    let asked = [service, sidecar, nodes, Permission::ReadServices.within(&tenancy)];
    let denied = consul.lacking(&asked).await?.unwrap_or_default();
    // A token that reads everything, as a service identity does, costs the servers no list of instances.
    let sight = if denied.is_empty() || denied.contains(&asked[0]) {
        None
    } else {
        let datacenter = if is_remote { target.datacenter.as_str() } else { "" };
        match look(&consul.within(&tenancy), &target.service, datacenter).await {
            // Another datacenter's trouble is not this proxy's.
            Err(_) if is_remote => Some(Sight { sees_a_node: true, ..Sight::default() }),
            sight => Some(sight?),
        }
    };
    let sole_target = (!is_remote && target.service_subset.is_empty()).then(|| SoleTarget {
        service: target.service.clone(),
        tenancy,
        cluster: target.name.clone(),
    });
    let of_instances = judge(&asked, denied, sight);
    reach.lacking.extend(of_instances.lacking);
    reach.doubtful.extend(of_instances.doubtful);
    Ok(Reach { sole_target, ..reach })
}

/// What a token sees of a service that it may read.
#[derive(Clone, Copy, Default)]
struct Sight {
    instances: Instances,
    /// With no instance in sight: whether the catalog has the service even so.
    is_registered: bool,
    /// With no instance in sight: whether the token may read any node at all.
    sees_a_node: bool,
}

async fn look(consul: &Consul, service: &str, datacenter: &str) -> Result<Sight, Fault> {
    let instances = consul.instances(service, datacenter).await?;
    if instances.visible > 0 || instances.is_filtered {
        return Ok(Sight { instances, ..Sight::default() });
    }
    // Before 1.11, a hidden instance looks just like none.
    let (names, sees_a_node) = futures::try_join!(consul.service_names(datacenter), consul.sees_any_node(datacenter))?;
    Ok(Sight { instances, is_registered: names.iter().any(|name| name == service), sees_a_node })
}

/// `asked` is read on the service, on its usual sidecar, on all nodes and on all services. No I/O.
fn judge(asked: &[Need; 4], mut denied: Vec<Need>, sight: Option<Sight>) -> Reach {
    let [_, sidecar, _, all_services] = asked;
    // Read on every service is asked for only if nothing narrower can be the cause, as for a sidecar with another name.
    if denied.iter().any(|need| need != all_services) {
        denied.retain(|need| need != all_services);
    }
    let Some(Sight { instances, is_registered, sees_a_node }) = sight else {
        return Reach { lacking: denied, ..Reach::default() };
    };
    let fails = match instances {
        Instances { healthy: 1.., .. } => false,
        Instances { is_filtered: true, .. } => true,
        Instances { visible: 1.., .. } => false,
        // A service that is absent is no fault, unless it could not be seen when it comes.
        _ => is_registered || !sees_a_node || denied.contains(sidecar),
    };
    match (fails, instances.is_filtered) {
        (true, _) => Reach { lacking: denied, ..Reach::default() },
        (false, true) => Reach { doubtful: denied, ..Reach::default() },
        (false, false) => Reach::default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many needs are lacking and doubtful, for a token that is denied those at these places of `asked`.
    fn verdict(denied: &[usize], sight: Sight) -> [usize; 2] {
        let [service, sidecar, nodes] = usual_needs("api", &Tenancy::default());
        let asked = [service, sidecar, nodes, Permission::ReadServices.within(&Tenancy::default())];
        let reach = judge(&asked, denied.iter().map(|at| asked[*at].clone()).collect(), Some(sight));
        [reach.lacking.len(), reach.doubtful.len()]
    }

    fn seeing(visible: usize, healthy: usize, is_filtered: bool) -> Sight {
        Sight { instances: Instances { visible, healthy, is_filtered }, ..Sight::default() }
    }

    #[test]
    fn a_narrow_token_will_do_while_it_sees_what_there_is() {
        assert_eq!(verdict(&[2, 3], seeing(1, 1, false)), [0, 0]);
        assert_eq!(verdict(&[2, 3], seeing(1, 0, false)), [0, 0]);
        assert_eq!(verdict(&[2, 3], Sight { sees_a_node: true, ..Sight::default() }), [0, 0]);
    }

    #[test]
    fn hidden_instances_are_a_fault_unless_a_healthy_one_is_in_sight() {
        assert_eq!(verdict(&[2, 3], seeing(1, 1, true)), [0, 1]);
        assert_eq!(verdict(&[2, 3], seeing(1, 0, true)), [1, 0]);
        assert_eq!(verdict(&[3], Sight { is_registered: true, sees_a_node: true, ..Sight::default() }), [1, 0]);
    }

    #[test]
    fn a_token_that_could_never_see_an_instance_is_a_fault_before_there_is_one() {
        assert_eq!(verdict(&[2, 3], Sight::default()), [1, 0]);
        assert_eq!(verdict(&[1, 3], Sight { sees_a_node: true, ..Sight::default() }), [1, 0]);
    }
}

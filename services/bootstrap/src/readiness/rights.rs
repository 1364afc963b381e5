//! Checks whether a token may see the instances that one destination leads to.
//!
//! Consul refuses a proxy none of this. Without read on a service, the proxy gets no listener for it. Without read on
//! an instance's sidecar or node, it gets no endpoint for that instance.

use futures::future::try_join_all;
use pillion_consul::{Consul, DiscoveryChain, Instances, Permission, ScopedPermission, Target};
use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;

use super::destinations::Destination;

#[derive(Debug, Default)]
pub(super) struct DestinationAccess {
    /// Without these rights, requests fail.
    pub(super) lacking: Vec<ScopedPermission>,
    /// Without these rights, some instances are or may be hidden.
    pub(super) doubtful: Vec<ScopedPermission>,
    pub(super) is_chain_hidden: bool,
    /// A destination has a sole target if all its requests go to one service's instances in this datacenter.
    pub(super) sole_target: Option<SoleTarget>,
}

impl DestinationAccess {
    fn lacking(lacking: Vec<ScopedPermission>) -> Self {
        Self { lacking, ..Self::default() }
    }

    fn doubtful(doubtful: Vec<ScopedPermission>) -> Self {
        Self { doubtful, ..Self::default() }
    }
}

#[derive(Debug)]
pub(super) struct SoleTarget {
    pub(super) service: String,
    pub(super) tenancy: Tenancy,
    pub(super) cluster: String,
}

/// Lists the rights that reach a service wherever it runs, if its sidecars have their usual name.
pub(super) fn usual_needs(service: &str, tenancy: &Tenancy) -> [ScopedPermission; 3] {
    let sidecar = format!("{service}-sidecar-proxy");
    [Permission::ReadService(service.into()), Permission::ReadService(sidecar), Permission::ReadNodes]
        .map(|permission| permission.within(tenancy))
}

/// Lists the rights that reach a service whose name is not known, such as a mesh gateway.
pub(super) fn widest_needs(tenancy: &Tenancy) -> [ScopedPermission; 2] {
    [Permission::ReadServices, Permission::ReadNodes].map(|permission| permission.within(tenancy))
}

fn uses_a_gateway(mode: &str) -> bool {
    matches!(mode, "local" | "remote")
}

pub(super) async fn check(consul: &Consul, destination: &Destination) -> Result<DestinationAccess, Fault> {
    let Destination { name, tenancy, datacenter, .. } = destination;
    if destination.is_query {
        return check_query(consul, destination).await;
    }
    let chain = match consul.within(tenancy).discovery_chain(name, datacenter).await {
        Err(fault) if fault.is_denial() => {
            let mut needs = Vec::from(usual_needs(name, tenancy));
            if !datacenter.is_empty() && uses_a_gateway(&destination.gateway_mode) {
                needs.extend(widest_needs(&Tenancy::default()));
            }
            let lacking = consul.lacking(&needs).await?.unwrap_or_default();
            return Ok(DestinationAccess { is_chain_hidden: true, ..DestinationAccess::lacking(lacking) });
        }
        chain => chain?,
    };
    let home = match datacenter.as_str() {
        "" => chain.datacenter.clone(),
        _ => consul.within(tenancy).discovery_chain(name, "").await?.datacenter,
    };
    let in_catalog = chain.targets.values().filter(|target| !target.external && target.peer.is_empty());
    let mut access = DestinationAccess::default();
    for one in try_join_all(in_catalog.map(|target| check_target(consul, destination, &chain, target, &home))).await? {
        access.lacking.extend(one.lacking);
        access.doubtful.extend(one.doubtful);
        access.sole_target = one.sole_target.filter(|_| chain.targets.len() == 1 && !destination.has_custom_cluster);
    }
    Ok(access)
}

/// Checks a prepared query, which runs with the proxy's token unless it has one of its own.
async fn check_query(consul: &Consul, query: &Destination) -> Result<DestinationAccess, Fault> {
    if consul.lacking(&widest_needs(&Tenancy::default())).await?.unwrap_or_default().is_empty() {
        return Ok(DestinationAccess::default());
    }
    let found = consul.query_instances(&query.name, &query.datacenter).await;
    // A query that is absent or fails is not this proxy's fault.
    let Ok(Some((service, Instances { visible: 0, is_filtered, .. }))) = found else {
        return Ok(DestinationAccess::default());
    };
    let denied = consul.lacking(&usual_needs(&service, &query.tenancy)).await?.unwrap_or_default();
    Ok(if is_filtered { DestinationAccess::lacking(denied) } else { DestinationAccess::doubtful(denied) })
}

/// Checks that the token sees a mesh gateway in `datacenter`, or if that is empty, in the proxy's own.
async fn check_gateways(consul: &Consul, datacenter: &str) -> Result<DestinationAccess, Fault> {
    let denied = consul.lacking(&widest_needs(&Tenancy::default())).await?.unwrap_or_default();
    if denied.is_empty() {
        return Ok(DestinationAccess::default());
    }
    Ok(match consul.within(&Tenancy::default()).sees_a_mesh_gateway(datacenter).await {
        Ok(true) => DestinationAccess::default(),
        Ok(false) => DestinationAccess::lacking(denied),
        // Another datacenter's trouble is not this proxy's, and an agent may block the call.
        Err(_) => DestinationAccess::doubtful(denied),
    })
}

/// Checks one target of a discovery chain. `home` is the proxy's own datacenter.
async fn check_target(
    consul: &Consul,
    destination: &Destination,
    chain: &DiscoveryChain,
    target: &Target,
    home: &str,
) -> Result<DestinationAccess, Fault> {
    let [partition, namespace] = [(&target.partition, &chain.partition), (&target.namespace, &chain.namespace)]
        .map(|(of_target, of_chain)| (of_target != of_chain).then_some(of_target.as_str()));
    let tenancy = Tenancy::new(partition, namespace).or(&destination.tenancy);
    let is_remote = target.datacenter != home;
    let mode = if destination.gateway_mode.is_empty() { &target.mesh_gateway.mode } else { &destination.gateway_mode };
    // Consul gives a gateway's endpoint the health of the instances behind it, so the token must see those too.
    let mut access = match is_remote && uses_a_gateway(mode) {
        true => check_gateways(consul, if mode == "remote" { &target.datacenter } else { "" }).await?,
        false => DestinationAccess::default(),
    };

    let [service, sidecar, nodes] = usual_needs(&target.service, &tenancy);
    let asked = [service, sidecar, nodes, Permission::ReadServices.within(&tenancy)];
    let denied = consul.lacking(&asked).await?.unwrap_or_default();
    // A token that reads everything, as a service identity does, costs the servers no list of instances.
    let visibility = if denied.is_empty() || denied.contains(&asked[0]) {
        None
    } else {
        let datacenter = if is_remote { target.datacenter.as_str() } else { "" };
        match visibility_of(&consul.within(&tenancy), &target.service, datacenter).await {
            // Another datacenter's trouble is not this proxy's.
            Err(_) if is_remote => Some(Visibility { sees_a_node: true, ..Visibility::default() }),
            visibility => Some(visibility?),
        }
    };
    let sole_target = (!is_remote && target.service_subset.is_empty()).then(|| SoleTarget {
        service: target.service.clone(),
        tenancy,
        cluster: target.name.clone(),
    });
    let of_instances = judge(&asked, denied, visibility);
    access.lacking.extend(of_instances.lacking);
    access.doubtful.extend(of_instances.doubtful);
    Ok(DestinationAccess { sole_target, ..access })
}

/// What a token sees of a service that it may read.
#[derive(Clone, Copy, Default)]
struct Visibility {
    instances: Instances,
    /// The catalog has the service. This is asked only if no instance is visible.
    is_registered: bool,
    /// The token may read at least one node. This too is asked only if no instance is visible.
    sees_a_node: bool,
}

async fn visibility_of(consul: &Consul, service: &str, datacenter: &str) -> Result<Visibility, Fault> {
    let instances = consul.instances(service, datacenter).await?;
    if instances.visible > 0 || instances.is_filtered {
        return Ok(Visibility { instances, ..Visibility::default() });
    }
    // Before 1.11, a hidden instance looks just like none.
    let (names, sees_a_node) = futures::try_join!(consul.service_names(datacenter), consul.sees_any_node(datacenter))?;
    Ok(Visibility { instances, is_registered: names.iter().any(|name| name == service), sees_a_node })
}

/// Decides which `denied` rights matter. `asked` is read on the service, its usual sidecar, all nodes and all services.
fn judge(
    asked: &[ScopedPermission; 4],
    mut denied: Vec<ScopedPermission>,
    visibility: Option<Visibility>,
) -> DestinationAccess {
    let [_, sidecar, _, all_services] = asked;
    // Read on every service is asked for only if nothing narrower can be the cause, as for a sidecar with another name.
    if denied.iter().any(|need| need != all_services) {
        denied.retain(|need| need != all_services);
    }
    let Some(Visibility { instances, is_registered, sees_a_node }) = visibility else {
        return DestinationAccess::lacking(denied);
    };
    let fails = match instances {
        Instances { healthy: 1.., .. } => false,
        Instances { is_filtered: true, .. } => true,
        Instances { visible: 1.., .. } => false,
        // A service that is absent is no fault, unless it could not be seen when it comes.
        _ => is_registered || !sees_a_node || denied.contains(sidecar),
    };
    match (fails, instances.is_filtered) {
        (true, _) => DestinationAccess::lacking(denied),
        (false, true) => DestinationAccess::doubtful(denied),
        (false, false) => DestinationAccess::default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the lacking and the doubtful rights of a token that is denied those at these indexes of `asked`.
    fn verdict(denied: &[usize], visibility: Visibility) -> [usize; 2] {
        let [service, sidecar, nodes] = usual_needs("api", &Tenancy::default());
        let asked = [service, sidecar, nodes, Permission::ReadServices.within(&Tenancy::default())];
        let access = judge(&asked, denied.iter().map(|at| asked[*at].clone()).collect(), Some(visibility));
        [access.lacking.len(), access.doubtful.len()]
    }

    fn seeing(visible: usize, healthy: usize, is_filtered: bool) -> Visibility {
        Visibility {
            instances: Instances { visible, healthy, is_filtered, ..Instances::default() },
            ..Visibility::default()
        }
    }

    #[test]
    fn a_narrow_token_will_do_while_it_sees_what_there_is() {
        assert_eq!(verdict(&[2, 3], seeing(1, 1, false)), [0, 0]);
        assert_eq!(verdict(&[2, 3], seeing(1, 0, false)), [0, 0]);
        assert_eq!(verdict(&[2, 3], Visibility { sees_a_node: true, ..Visibility::default() }), [0, 0]);
    }

    #[test]
    fn hidden_instances_are_a_fault_unless_a_healthy_one_is_visible() {
        assert_eq!(verdict(&[2, 3], seeing(1, 1, true)), [0, 1]);
        assert_eq!(verdict(&[2, 3], seeing(1, 0, true)), [1, 0]);
        assert_eq!(
            verdict(&[3], Visibility { is_registered: true, sees_a_node: true, ..Visibility::default() }),
            [1, 0]
        );
    }

    #[test]
    fn a_token_that_could_never_see_an_instance_is_a_fault_before_there_is_one() {
        assert_eq!(verdict(&[2, 3], Visibility::default()), [1, 0]);
        assert_eq!(verdict(&[1, 3], Visibility { sees_a_node: true, ..Visibility::default() }), [1, 0]);
    }
}

//! Reads what only the agent's lists show: each check's kind and times, and who else is on a proxy's port.
//!
//! The agent goes through all that it holds for each list, so proxies with nothing to repair take turns at them.
//! After a start they share one [inventory](super::inventory).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pillion_consul::Consul;
use pillion_runtime::Waker;
use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::Registration;

use super::ProxyReconciler;
use super::inventory::Inventory;
use super::plan::is_registered;
use super::seen::Seen;
use crate::ports::{HostListeners, PortUsage, ServiceAddress, sees_every_service};
use crate::registration::desired::is_owned_by;

impl ProxyReconciler {
    /// `bootstrapped` is the identity of the proxy that gets the bootstrap, and `listeners` are its Envoy's.
    pub(super) async fn read_lists(
        &self,
        waker: &Waker,
        consul: &Consul,
        bootstrapped: Option<&str>,
        listeners: &HostListeners,
        seen: &mut Seen,
    ) -> Result<(), Fault> {
        let is_registered = is_registered(seen);
        let may_list = !is_registered || self.poller.take_listing_turn(&seen.resource);
        // A proxy that another program has just registered may be newer than any inventory, but it has no bootstrap yet.
        let is_from_before = is_registered && (bootstrapped.is_none() || seen.file.is_some());
        if is_registered && may_list {
            self.read_checks(consul, is_from_before, seen).await?;
        }

        let mut desired = Vec::from_iter(seen.expected().map(|(id, proxy)| (seen.port_of(&id, proxy), id, proxy)));
        desired.retain(|(port, _, proxy)| ServiceAddress::of_proxy(proxy, *port).is_some());
        let bootstrapped = bootstrapped.and_then(|identity| seen.registered.get_key_value(identity));
        let mut ports = BTreeSet::from_iter(desired.iter().map(|(port, ..)| *port).chain(listeners.ports()));
        ports.extend(bootstrapped.and_then(|(_, proxy)| ServiceAddress::of_proxy(proxy, proxy.port)).map(|at| at.port));
        let own = self.tokens.own_if_other(consul).await;
        let mut listed = Vec::new();
        if may_list && !ports.is_empty() {
            let inventory = self.inventory(consul, is_from_before, seen).await;
            listed = match inventory.and_then(|all| all.services_on(&ports, &Vec::from_iter(seen.registered.values())))
            {
                Some(only_ours) => only_ours,
                None => list(consul, own.as_ref(), ports).await?,
            };
        }
        self.inventories.note_looked_at(&seen.resource);

        let mut usages = BTreeMap::new();
        for (port, identity, expected) in &desired {
            usages.extend(PortUsage::among(&listed, expected, *port).map(|usage| (identity.clone(), usage)));
        }
        let owned = seen.registered.values().filter(|found| is_owned_by(&seen.resource, found));
        let held = owned.filter_map(|found| ServiceAddress::of_proxy(found, found.port)).collect();
        self.reservations.reserve(&seen.resource, waker, usages.values_mut(), held);
        if desired.iter().any(|(_, identity, expected)| expected.port == 0 && !seen.registered.contains_key(identity)) {
            seen.may_miss_occupants = !sees_every_service(consul).await;
            if let Some(own) = own.filter(|_| seen.may_miss_occupants) {
                seen.may_miss_occupants = !sees_every_service(&own).await;
            }
        }

        if let Some((identity, proxy)) = bootstrapped {
            // A proxy that another program registers reserves nothing, but it must be alone on its port just the same.
            if let Some(usage) = PortUsage::among(&listed, proxy, proxy.port) {
                usages.entry(identity.clone()).or_insert(usage);
            }
            if is_registered {
                let reserved = self.reservations.reserve_listeners(&seen.resource, proxy.service(), listeners);
                seen.listener_check = Some(reserved.and_then(|()| listeners.check(proxy, &listed)));
            }
        }
        seen.ports = usages;
        Ok(())
    }

    async fn inventory(&self, consul: &Consul, is_from_before: bool, seen: &Seen) -> Option<Arc<Inventory>> {
        if is_from_before { self.inventories.get(&seen.resource, consul, &self.tokens).await } else { None }
    }

    async fn read_checks(&self, consul: &Consul, is_from_before: bool, seen: &mut Seen) -> Result<(), Fault> {
        for desired in seen.desired.iter().filter(|desired| desired.expected.iter().any(|one| !one.checks.is_empty())) {
            let consul = consul.within(&desired.tenancy);
            let inventory = self.inventory(&consul, is_from_before, seen).await;
            let found = desired.by_identity().filter_map(|(identity, _)| seen.registered.get(&identity));
            let checks = match inventory.and_then(|all| all.checks_of(found)) {
                Some(checks) => checks,
                None => consul.checks_of(Vec::from_iter(desired.expected.iter().map(|one| one.id.as_str()))).await?,
            };
            for (identity, _) in desired.by_identity() {
                if let Some(found) = seen.registered.get_mut(&identity) {
                    found.checks = checks.iter().filter(|check| check.service_id == found.id).cloned().collect();
                }
            }
        }
        Ok(())
    }
}

async fn list(consul: &Consul, own: Option<&Consul>, ports: BTreeSet<i64>) -> Result<Vec<Registration>, Fault> {
    let mut listed = consul.services_on(ports.clone()).await?;
    // The service's own token only adds to what the proxy's shows, so its failure is no fault of the proxy's.
    if let Some(own) = own {
        let more = own.services_on(ports).await.unwrap_or_default();
        listed.retain(|known| !more.iter().any(|other| other.is_same_as(known)));
        listed.extend(more);
    }
    Ok(listed)
}

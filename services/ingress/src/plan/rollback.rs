//! Putting services back on a gateway, when the change that they were taken off for cannot go on.

use std::collections::{BTreeMap, BTreeSet};

use pillion_consul::ConfigEntry;
use pillion_consul_config::fields::{items, pruned};
use pillion_consul_config::{Address, entry_id, qualified};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{Listener, Protocol, Route};
use pillion_schemas::{Fault, decode};
use serde_json::json;

use super::{Operation, Seen};
use crate::gateway::{self, Service, routes, routes_to};
use crate::store::RollbackState;

/// Adds `gateways` to the stored state. One that is there already may lack a service by now, so its first copy stays.
pub(super) fn state_with(gateways: &[&ConfigEntry], seen: &Seen) -> RollbackState {
    let mut state = seen.stored.rollback.clone();
    for &gateway in gateways {
        if state.entries.iter().all(|kept| entry_id(kept) != entry_id(gateway)) {
            state.entries.push(gateway.clone());
        }
    }
    state.services.extend(seen.services.keys().cloned());
    state
}

/// Gives the operations that put services back. With none left, it is time to report why the change stopped.
pub(super) fn put_back_or(fault: Fault, seen: &Seen) -> Result<Vec<Operation>, Fault> {
    let operations = Vec::from_iter(restored(seen).into_iter().map(Operation::PutBack));
    if operations.is_empty() { Err(fault) } else { Ok(operations) }
}

/// Gives services that are off their old protocols again, since a listener takes only one. A service that another
/// resource has too keeps the new one.
pub(super) fn revert_protocols(seen: &Seen) -> Vec<Operation> {
    let before = BTreeMap::from_iter(seen.stored.rollback.entries.iter().flat_map(routes));
    let changed = before.into_iter().filter(|(service, protocol)| {
        seen.stored.rollback.services.contains(service)
            && seen.protocol(service) != *protocol
            && !seen.entries().any(|entry| routes_to(entry, service))
            && seen.peers_on(service).is_empty()
    });
    let revert = |(service, protocol): (String, &str)| {
        let current = seen.defaults.get(&service)?;
        let service = Service { address: Address::of(current), protocol: decode::typed(&json!(protocol)).ok()? };
        Some(Operation::SetProtocol(gateway::service_defaults(&service, &seen.marks.owner, Some(current))))
    };
    changed.filter_map(revert).collect()
}

/// Gives each gateway that lacks a service which can go back, with those services on it.
pub(crate) fn restored(seen: &Seen) -> Vec<ConfigEntry> {
    seen.stored.rollback.entries.iter().filter_map(|before| restore(before, seen)).collect()
}

fn restore(before: &ConfigEntry, seen: &Seen) -> Option<ConfigEntry> {
    let now = seen.entries().find(|entry| entry_id(entry) == entry_id(before));
    let still_on = BTreeSet::from_iter(now.into_iter().flat_map(routes).map(|(service, _)| service));
    let is_managed = |service: &str| seen.stored.rollback.services.contains(service);
    let can_return = |service: &str, old: Protocol| is_managed(service) && seen.protocol(service) == old.to_string();
    let missing = listeners(before, |service, protocol| can_return(service, protocol) && !still_on.contains(service));
    if missing.is_empty() || now.is_some_and(|now| !seen.is_ours(now)) {
        return None;
    }
    // The gateway as it is now is the better base, since it has the services whose protocols have changed.
    let (base, listeners) = match now.map(|now| (now, merged(listeners(now, |_, _| true), missing))) {
        Some((now, Some(merged))) => (now, merged),
        _ => (before, listeners(before, |service, protocol| can_return(service, protocol) || !is_managed(service))),
    };
    let mut entry = seen.marks.put_on(base);
    entry.fields.insert("Listeners".into(), json!(listeners));
    entry.modify_index = now.map_or(0, |now| now.modify_index);
    Some(entry)
}

/// Parses the gateway's listeners, with only the services that it `keeps`.
fn listeners(gateway: &ConfigEntry, keeps: impl Fn(&str, Protocol) -> bool) -> Vec<Listener> {
    let tenancy = Tenancy::of(&gateway.fields);
    let id = |route: &Route| qualified(&Tenancy::of(&route.rest).or(&tenancy), route.name.as_str());
    let fields = pruned(&gateway.fields);
    let mut all: Vec<Listener> = items(fields.get("Listeners")).filter_map(|item| decode::typed(item).ok()).collect();
    for Listener { services, protocol, .. } in &mut all {
        services.retain(|route| keeps(&id(route), *protocol));
    }
    all.retain(|listener| !listener.services.is_empty());
    all
}

/// Returns `None` if a port has been given to something else.
fn merged(mut all: Vec<Listener>, missing: Vec<Listener>) -> Option<Vec<Listener>> {
    for old in missing {
        match all.iter_mut().find(|listener| listener.port == old.port) {
            None => all.push(old),
            Some(listener) if listener.protocol == old.protocol && old.protocol != Protocol::Tcp => {
                listener.services.extend(old.services)
            }
            Some(_) => return None,
        }
    }
    Some(all)
}

//! Putting services back on a gateway, when the change that they were taken off for cannot go on. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{Listener, Protocol, Route};
use pillion_schemas::{Fault, Key, decode};
use serde_json::json;

use crate::address::{Address, id, qualified};
use crate::compare::pruned;
use crate::entries::{self, items};
use crate::plan::{Seen, Step};

/// What is stored before a service is taken off.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Undo {
    /// The resource's entries as they were.
    pub(crate) entries: Vec<ConfigEntry>,
    /// The ids of the services whose protocols it manages. Others are not put back.
    pub(crate) services: BTreeSet<String>,
}

impl Undo {
    /// An entry that is already here may lack a service by now, so the first copy stays.
    pub(crate) fn with<'a>(
        mut self,
        entries: impl Iterator<Item = &'a ConfigEntry>,
        services: impl Iterator<Item = String>,
    ) -> Self {
        for entry in entries {
            if self.entries.iter().all(|kept| id(kept) != id(entry)) {
                self.entries.push(entry.clone());
            }
        }
        self.services.extend(services);
        self
    }
}

/// The steps that put services back. With none left, it is time to report why the change stopped.
pub(crate) fn put_back_or(fault: Fault, key: &Key, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let steps = Vec::from_iter(restored(key, seen).into_iter().map(Step::PutBack));
    if steps.is_empty() { Err(fault) } else { Ok(steps) }
}

/// The steps that give services which are off their old protocols again, since a listener takes only one. A service
/// that another resource has too keeps the new one.
pub(crate) fn old_protocols(seen: &Seen) -> Vec<Step> {
    let is_off = |service: &str| seen.entries().all(|entry| entries::protocols_for(entry, service).next().is_none());
    let before = BTreeMap::from_iter(seen.undo.entries.iter().flat_map(entries::routes));
    let changed = before.into_iter().filter(|(service, protocol)| {
        seen.undo.services.contains(service)
            && seen.protocol(service) != *protocol
            && is_off(service)
            && seen.siblings_on(service).is_empty()
    });
    let revert = |(service, protocol): (String, &str)| {
        let current = seen.defaults.get(&service)?;
        let protocol = decode::typed(&json!(protocol)).ok()?;
        Some(Step::SetProtocol(entries::defaults(&Address::of(current), protocol, &seen.owner, Some(current))))
    };
    changed.filter_map(revert).collect()
}

/// The entries that lack a service which can go back, each with those services.
pub(crate) fn restored(key: &Key, seen: &Seen) -> Vec<ConfigEntry> {
    let restore = |before: &ConfigEntry| {
        let now = seen.entries().find(|entry| id(entry) == id(before));
        let still_on = BTreeSet::from_iter(now.into_iter().flat_map(entries::routes).map(|(service, _)| service));
        let can_return = |service: &str, protocol: Protocol| {
            seen.undo.services.contains(service) && seen.protocol(service) == protocol.to_string()
        };
        let missing =
            listeners(before, |service, protocol| can_return(service, protocol) && !still_on.contains(service));
        if missing.is_empty() || now.is_some_and(|now| !seen.is_ours(key, now)) {
            return None;
        }
        // The entry as it is now comes first, since it has the services whose protocols have changed.
        let added = now.and_then(|now| Some((now, merged(listeners(now, |_, _| true), missing)?)));
        let (base, listeners) = added.unwrap_or_else(|| {
            let stays =
                |service: &str, protocol| can_return(service, protocol) || !seen.undo.services.contains(service);
            (before, listeners(before, stays))
        });
        let mut entry = seen.marked(key, base);
        entry.fields.insert("Listeners".into(), json!(listeners));
        entry.modify_index = now.map_or(0, |now| now.modify_index);
        Some(entry)
    };
    seen.undo.entries.iter().filter_map(restore).collect()
}

/// The gateway's listeners, with only the services that it `keeps`.
fn listeners(gateway: &ConfigEntry, keeps: impl Fn(&str, Protocol) -> bool) -> Vec<Listener> {
    let service =
        |route: &Route| qualified(&Tenancy::of(&route.rest).or(&Tenancy::of(&gateway.fields)), route.name.as_str());
    let fields = pruned(&gateway.fields);
    let mut all =
        Vec::from_iter(items(fields.get("Listeners")).filter_map(|item| decode::typed::<Listener>(item).ok()));
    for Listener { services, protocol, .. } in &mut all {
        services.retain(|route| keeps(&service(route), *protocol));
    }
    all.retain(|listener| !listener.services.is_empty());
    all
}

/// `None` if a port has been given to something else.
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

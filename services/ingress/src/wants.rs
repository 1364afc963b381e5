//! Which protocol each resource wants for each service, so that those which share one act together.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use parking_lot::Mutex;
use pillion_schemas::Key;
use pillion_schemas::kinds::ingress::{IngressSpec, Protocol};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Want {
    pub(crate) resource: Key,
    pub(crate) protocol: Protocol,
    pub(crate) manages: bool,
    /// Nothing but the other gateways keeps it from changing its protocols.
    pub(crate) is_poised: bool,
}

/// By the service's name in lower case, as Consul compares them, with the name as it was written.
pub(crate) fn protocols(spec: &IngressSpec) -> BTreeMap<String, (&str, Protocol)> {
    let routes = spec.entry.routes().map(|(listener, route)| (route.name.as_str(), listener.protocol));
    routes.map(|(name, protocol)| (name.to_lowercase(), (name, protocol))).collect()
}

#[derive(Default)]
pub(crate) struct Wants(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    by_service: HashMap<String, BTreeMap<Key, Want>>,
    by_resource: HashMap<Key, Vec<(String, Want)>>,
    /// The services whose protocols each poised resource is about to change.
    moving: HashMap<Key, Vec<String>>,
}

impl Wants {
    pub(crate) fn clear(&self) {
        *self.0.lock() = Tables::default();
    }

    /// Returns the other resources that this may be news to.
    pub(crate) fn set(&self, key: &Key, spec: Option<&IngressSpec>, is_poised: Option<bool>) -> Vec<Key> {
        let Tables { by_service, by_resource, .. } = &mut *self.0.lock();
        let old = by_resource.remove(key).unwrap_or_default();
        let wants = |is_poised| -> Vec<_> {
            let of = |spec: &IngressSpec| {
                let want =
                    |protocol| Want { resource: key.clone(), protocol, manages: spec.manage_protocols, is_poised };
                protocols(spec).into_iter().map(|(service, (_, protocol))| (service, want(protocol))).collect()
            };
            spec.map_or(Vec::new(), of)
        };
        // Unless it is said, it stays poised for as long as it wants the same.
        let new = wants(is_poised.unwrap_or_else(|| !old.is_empty() && wants(true) == old));
        let mut concerned = Vec::new();
        if new != old {
            for (service, _) in &old {
                by_service.entry(service.clone()).or_default().remove(key);
            }
            for (service, want) in old.iter().chain(&new) {
                let others = by_service.get(service).into_iter().flat_map(BTreeMap::values);
                // Those that agree care only while they wait to move together.
                let cares = |other: &&Want| {
                    (other.manages || want.manages) && (other.protocol != want.protocol || other.is_poised)
                };
                concerned.extend(others.filter(cares).map(|other| other.resource.clone()));
            }
            for (service, want) in &new {
                by_service.entry(service.clone()).or_default().insert(key.clone(), want.clone());
            }
            for (service, _) in &old {
                if by_service.get(service).is_some_and(BTreeMap::is_empty) {
                    by_service.remove(service);
                }
            }
        }
        if !new.is_empty() {
            by_resource.insert(key.clone(), new);
        }
        concerned
    }

    /// Returns the other resources that this may be news to.
    pub(crate) fn set_moving(&self, key: &Key, services: Vec<String>) -> Vec<Key> {
        let moving = &mut self.0.lock().moving;
        let is_news = moving.remove(key).unwrap_or_default() != services;
        let concerned = if is_news { moving.keys().cloned().collect() } else { Vec::new() };
        moving.extend((!services.is_empty()).then(|| (key.clone(), services)));
        concerned
    }

    /// Whether those who share these services wait, through other services of theirs, for one that is not poised.
    pub(crate) fn is_held_up(&self, services: &[String]) -> bool {
        let tables = self.0.lock();
        let (mut reached, mut open): (BTreeSet<_>, Vec<_>) = (services.iter().collect(), services.iter().collect());
        while let Some(service) = open.pop() {
            for want in
                tables.by_service.get(service).into_iter().flat_map(BTreeMap::values).filter(|want| want.manages)
            {
                if !want.is_poised && !services.contains(service) {
                    return true;
                }
                open.extend(
                    tables.moving.get(&want.resource).into_iter().flatten().filter(|next| reached.insert(*next)),
                );
            }
        }
        false
    }

    /// Those of other resources than `key`'s that `matter`.
    pub(crate) fn of_others(&self, key: &Key, service: &str, matter: impl Fn(&Want) -> bool) -> Vec<Want> {
        let tables = self.0.lock();
        let all = tables.by_service.get(service).into_iter().flat_map(BTreeMap::values);
        all.filter(|want| want.resource != *key && matter(want)).cloned().collect()
    }
}

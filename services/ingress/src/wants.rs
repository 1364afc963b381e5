//! Which protocol each resource wants for each service, so that those which share one act together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::Key;
use pillion_schemas::kinds::ingress::{IngressSpec, Protocol};

use crate::address::{Address, Fallback};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Want {
    pub(crate) resource: Arc<Key>,
    pub(crate) protocol: Protocol,
    pub(crate) manages: bool,
    /// Nothing but the other gateways keeps it from changing its protocols.
    pub(crate) is_poised: bool,
}

/// By the service's id.
pub(crate) fn protocols(spec: &IngressSpec, fallback: &Fallback) -> BTreeMap<String, (Address, Protocol)> {
    let routes = spec.entry.routes().map(|(listener, route)| (fallback.service(spec, route), listener.protocol));
    routes.map(|(address, protocol)| (fallback.id(&address), (address, protocol))).collect()
}

#[derive(Default)]
pub(crate) struct Wants(Mutex<Tables>);

/// One resource's wants, each with its service.
type Stated = [(Arc<str>, Want)];

#[derive(Default)]
struct Tables {
    /// In the order of their resources. Nearly always there is one, for which a tree would take a whole node.
    by_service: HashMap<Arc<str>, Vec<Want>>,
    by_resource: HashMap<Arc<Key>, Box<Stated>>,
    /// The services whose protocols each poised resource is about to change.
    moving: HashMap<Key, Vec<String>>,
}

impl Wants {
    pub(crate) fn clear(&self) {
        *self.0.lock() = Tables::default();
    }

    /// Returns the other resources that this may be news to.
    pub(crate) fn set(
        &self,
        key: &Key,
        spec: Option<&IngressSpec>,
        fallback: &Fallback,
        is_poised: Option<bool>,
    ) -> Vec<Key> {
        let Tables { by_service, by_resource, .. } = &mut *self.0.lock();
        let (key, old) = by_resource.remove_entry(key).unwrap_or_else(|| (key.clone().into(), Box::default()));
        let wants = |is_poised| -> Box<Stated> {
            let of = |spec: &IngressSpec| {
                let want =
                    |protocol| Want { resource: key.clone(), protocol, manages: spec.manage_protocols, is_poised };
                protocols(spec, fallback)
                    .into_iter()
                    .map(|(service, (_, protocol))| (service.into(), want(protocol)))
                    .collect()
            };
            spec.map(of).unwrap_or_default()
        };
        // Unless it is said, it stays poised for as long as it wants the same.
        let new = wants(is_poised.unwrap_or_else(|| !old.is_empty() && wants(true) == old));
        let mut concerned = Vec::new();
        let is_news = new != old;
        if is_news {
            for (service, _) in &old {
                by_service.entry(service.clone()).or_default().retain(|want| want.resource != key);
            }
            for (service, want) in old.iter().chain(&new) {
                let others = by_service.get(service).into_iter().flatten();
                // Those that agree care only while they wait to move together.
                let cares = |other: &&Want| {
                    (other.manages || want.manages) && (other.protocol != want.protocol || other.is_poised)
                };
                concerned.extend(others.filter(cares).map(|other| Key::clone(&other.resource)));
            }
            for (service, want) in &new {
                let all = by_service.entry(service.clone()).or_insert_with(|| Vec::with_capacity(1));
                all.insert(all.partition_point(|other| other.resource < key), want.clone());
            }
            for (service, _) in &old {
                if by_service.get(service).is_some_and(Vec::is_empty) {
                    by_service.remove(service);
                }
            }
        }
        if !new.is_empty() {
            // The old names are the ones that the other table shares.
            by_resource.insert(key, if is_news { new } else { old });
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
            for want in tables.by_service.get(service.as_str()).into_iter().flatten().filter(|want| want.manages) {
                if !want.is_poised && !services.contains(service) {
                    return true;
                }
                open.extend(
                    tables.moving.get(&*want.resource).into_iter().flatten().filter(|next| reached.insert(*next)),
                );
            }
        }
        false
    }

    /// Those of other resources than `key`'s that `matter`.
    pub(crate) fn of_others(&self, key: &Key, service: &str, matter: impl Fn(&Want) -> bool) -> Vec<Want> {
        let tables = self.0.lock();
        let all = tables.by_service.get(service).into_iter().flatten();
        all.filter(|want| *want.resource != *key && matter(want)).cloned().collect()
    }
}

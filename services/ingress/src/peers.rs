//! Which protocol each resource wants for each service, so that those which share a service change it together.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_consul_config::ImpliedTenancy;
use pillion_schemas::Key;
use pillion_schemas::kinds::ingress::{IngressSpec, Protocol};

use crate::gateway;

/// One resource's use of a service.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Peer {
    pub(crate) resource: Arc<Key>,
    pub(crate) protocol: Protocol,
    pub(crate) manages_protocols: bool,
    /// Whether nothing but other resources' gateways keeps this one from changing its protocols.
    pub(crate) is_prepared: bool,
}

#[derive(Default)]
pub(crate) struct PeerIndex(Mutex<Tables>);

/// The ids of one resource's services, each with its use of that service.
type Uses = Box<[(Arc<str>, Peer)]>;

#[derive(Default)]
struct Tables {
    /// Each list is sorted by resource. Nearly always it has one item, for which a tree would take a whole node.
    by_service: HashMap<Arc<str>, Vec<Peer>>,
    by_resource: HashMap<Arc<Key>, Uses>,
    /// The services whose protocols each prepared resource is about to change.
    changing: HashMap<Key, Vec<String>>,
}

impl PeerIndex {
    pub(crate) fn clear(&self) {
        *self.0.lock() = Tables::default();
    }

    /// Returns the other resources to wake. With no `is_prepared`, a resource stays prepared while it wants the same.
    pub(crate) fn set(
        &self,
        key: &Key,
        spec: Option<&IngressSpec>,
        implied: &ImpliedTenancy,
        is_prepared: Option<bool>,
    ) -> Vec<Key> {
        let Tables { by_service, by_resource, .. } = &mut *self.0.lock();
        let (key, old) = by_resource.remove_entry(key).unwrap_or_else(|| (key.clone().into(), Box::default()));
        let (services, manages_protocols) =
            (gateway::services(spec, implied), spec.is_some_and(|s| s.manage_protocols));
        let uses = |is_prepared| -> Uses {
            let peer = |protocol| Peer { resource: key.clone(), protocol, manages_protocols, is_prepared };
            services.iter().map(|(id, service)| (id.as_str().into(), peer(service.protocol))).collect()
        };
        let new = uses(is_prepared.unwrap_or_else(|| uses(true) == old));
        if new == old {
            // The old ids go back, since `by_service` shares their memory.
            by_resource.extend((!old.is_empty()).then_some((key, old)));
            return Vec::new();
        }
        for (service, _) in &old {
            let peers = by_service.entry(service.clone()).or_default();
            peers.retain(|peer| peer.resource != key);
            if peers.is_empty() {
                by_service.remove(service);
            }
        }
        let mut to_wake = Vec::new();
        for (service, own) in old.iter().chain(&new) {
            // Those that agree on the protocol care only while they wait to change it together.
            let cares = |other: &&Peer| {
                (other.manages_protocols || own.manages_protocols)
                    && (other.protocol != own.protocol || other.is_prepared)
            };
            let others = by_service.get(service).into_iter().flatten();
            to_wake.extend(others.filter(cares).map(|other| Key::clone(&other.resource)));
        }
        for (service, own) in &new {
            let peers = by_service.entry(service.clone()).or_insert_with(|| Vec::with_capacity(1));
            peers.insert(peers.partition_point(|other| other.resource < key), own.clone());
        }
        by_resource.extend((!new.is_empty()).then_some((key, new)));
        to_wake
    }

    /// Returns the other resources to wake.
    pub(crate) fn set_changing(&self, key: &Key, services: Vec<String>) -> Vec<Key> {
        let changing = &mut self.0.lock().changing;
        let is_news = changing.remove(key).unwrap_or_default() != services;
        let to_wake = if is_news { changing.keys().cloned().collect() } else { Vec::new() };
        if !services.is_empty() {
            changing.insert(key.clone(), services);
        }
        to_wake
    }

    /// Tells whether those who share these services wait, through other services of theirs, for an unprepared one.
    pub(crate) fn waits_indirectly(&self, services: &[String]) -> bool {
        let tables = self.0.lock();
        let (mut reached, mut open) = (BTreeSet::from_iter(services), Vec::from_iter(services));
        while let Some(service) = open.pop() {
            let peers = tables.by_service.get(service.as_str()).into_iter().flatten();
            for peer in peers.filter(|peer| peer.manages_protocols) {
                if !peer.is_prepared && !services.contains(service) {
                    return true;
                }
                let theirs = tables.changing.get(&*peer.resource).into_iter().flatten();
                open.extend(theirs.filter(|next| reached.insert(*next)));
            }
        }
        false
    }

    /// Lists the other resources that use the service, if they `matter`.
    pub(crate) fn others(&self, key: &Key, service: &str, matter: impl Fn(&Peer) -> bool) -> Vec<Peer> {
        let tables = self.0.lock();
        let all = tables.by_service.get(service).into_iter().flatten();
        all.filter(|peer| *peer.resource != *key && matter(peer)).cloned().collect()
    }
}

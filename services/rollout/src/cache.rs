//! What the bus says of the nodes and of the rollouts' children. Other resources are not kept.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::Stored;
use pillion_client::{Fleet, StoredResource, StoredStatus};
use pillion_runtime::{Waiters, WatchEvent};
use pillion_schemas::kinds::node::{NodeResult, NodeState};
use pillion_schemas::kinds::rollout::MADE_BY;
use pillion_schemas::{Key, Name, Segment};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::child::Child;
use crate::pings::Pings;

/// For this long after a snapshot, services may still be writing back what NATS has lost.
pub(crate) const RECOVERY: Duration = Duration::from_secs(10);
/// Every rollout waits on this topic, for changes of the nodes.
pub(crate) const NODES: &str = "nodes";

/// The children of one kind and name wake their rollouts on this topic.
pub(crate) fn topic(child: &Key) -> String {
    format!("{}.{}", child.kind, child.name)
}

pub(crate) struct NodeFacts {
    pub(crate) meta: BTreeMap<String, String>,
    pub(crate) is_draining: bool,
    /// The node's agent last published a status then.
    pub(crate) heard_at: Instant,
}

#[derive(Default)]
pub(crate) struct Known {
    /// A node is forgotten only once a read finds no status. One that a snapshot lacks, as after a loss of NATS, stays.
    pub(crate) nodes: BTreeMap<Segment, NodeFacts>,
    /// These are by kind and name, and then by node. Among them are the resources that stand in a child's way.
    pub(crate) children: HashMap<(Segment, Name), BTreeMap<Segment, Child>>,
    /// These children were known before the last snapshot. Their services may be about to write their statuses back.
    pub(crate) former: Fleet,
    pub(crate) pings: Pings,
    /// Since the last snapshot, the children's services vouched for their statuses at this time, or were given up on.
    pub(crate) confirmed_at: Option<Instant>,
}

impl Known {
    pub(crate) fn is_recovering(&self) -> bool {
        self.confirmed_at.is_none_or(|at| at.elapsed() < RECOVERY)
    }

    pub(crate) fn child(&self, key: &Key) -> Option<&Child> {
        self.children.get(&(key.kind.clone(), key.name.clone()))?.get(&key.scope)
    }

    pub(crate) fn all_children(&self) -> impl Iterator<Item = &Child> {
        self.children.values().flat_map(BTreeMap::values)
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    pub(crate) known: Mutex<Known>,
    pub(crate) rollouts: Waiters,
    pub(crate) changed: Notify,
}

impl Cache {
    pub(crate) fn take_node(&self, name: &str, facts: Option<NodeResult>) {
        let Ok(name) = name.parse() else { return };
        let nodes = &mut self.known.lock().nodes;
        match facts {
            Some(NodeResult { meta, status, .. }) => {
                let is_draining = status == NodeState::Draining;
                nodes.insert(name, NodeFacts { meta, is_draining, heard_at: Instant::now() })
            }
            None => nodes.remove(&name),
        };
        self.rollouts.wake(NODES);
    }

    pub(crate) fn take_message(&self, event: WatchEvent) {
        match event {
            WatchEvent::Begun(_) => self.start_over(),
            WatchEvent::Message(stored) => {
                let Some(key) = self.key_of_child(&stored) else { return };
                // The rollout's own write is in the cache before the watch has delivered the ones that it replaced.
                self.update(&key, |child| {
                    if stored.revision >= child.generation() {
                        child.set_message(stored);
                    }
                });
            }
            WatchEvent::CaughtUp | WatchEvent::Broken => {}
        }
    }

    pub(crate) fn take_status(&self, event: WatchEvent) {
        let WatchEvent::Message(stored) = event else { return };
        let Some(key) = self.key_of_child(&stored) else { return };
        if let Ok(status) = StoredStatus::read(&stored) {
            self.update(&key, |child| child.stored_status = status);
        }
    }

    fn start_over(&self) {
        let known = &mut *self.known.lock();
        let children = std::mem::take(&mut known.children).into_values().flat_map(BTreeMap::into_values);
        known.former.0.extend(children.map(|child| (child.stored.key.clone(), child.stored)));
        known.confirmed_at = None;
        known.pings.clear();
    }

    /// Most of what the watches deliver concerns no rollout, so it is only searched for the label, and not decoded.
    fn key_of_child(&self, stored: &Stored) -> Option<Key> {
        let key = stored.key.parse().ok()?;
        let body = stored.body.as_deref().unwrap_or_default();
        let has_label = || body.windows(MADE_BY.len()).any(|window| window == MADE_BY.as_bytes());
        (self.known.lock().child(&key).is_some() || has_label()).then_some(key)
    }

    pub(crate) fn update(&self, key: &Key, change: impl FnOnce(&mut StoredResource)) {
        let (children, group) = (&mut self.known.lock().children, (key.kind.clone(), key.name.clone()));
        let on_nodes = children.entry(group.clone()).or_default();
        let child = on_nodes.entry(key.scope.clone()).or_insert_with(|| Child::new(key.to_string()));
        child.update(change);
        let is_empty = child.stored.message.is_none() && child.stored.status().is_none();
        if is_empty || child.stored.is_gone() {
            on_nodes.remove(&key.scope);
        }
        if on_nodes.is_empty() {
            children.remove(&group);
        }
        self.rollouts.wake(&topic(key));
        self.changed.notify_waiters();
    }

    /// Waits until `holds`, which is asked again at each change.
    pub(crate) async fn until(&self, mut holds: impl FnMut(&Known) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&self.known.lock()) {
                return;
            }
            changed.await;
        }
    }
}

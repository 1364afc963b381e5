//! Caches the facts that each node's agent has reported.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_runtime::{Waiters, Waker};
use pillion_schemas::kinds::node::NodeResult;

/// A node is forgotten only when its status is deleted. One that is merely missing, as after a loss of NATS, stays.
#[derive(Default)]
pub(crate) struct NodeCache {
    facts: Mutex<HashMap<String, Arc<NodeResult>>>,
    images: Waiters,
}

impl NodeCache {
    pub(crate) fn update(&self, name: &str, facts: Option<NodeResult>) {
        let (mut all, facts) = (self.facts.lock(), facts.map(Arc::new));
        let before = match &facts {
            Some(facts) => all.insert(name.into(), facts.clone()),
            None => all.remove(name),
        };
        if before != facts {
            self.images.wake(name);
        }
    }

    /// Returns the node's facts, and wakes the image when they change.
    pub(crate) fn follow(&self, name: &str, image: &Waker) -> Option<Arc<NodeResult>> {
        self.images.add(name, image);
        self.facts.lock().get(name).cloned()
    }

    pub(crate) fn unfollow(&self, name: &str, image: &Waker) {
        self.images.remove(name, image);
    }
}

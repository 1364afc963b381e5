//! Waking a resource as soon as what it waits for has changed, ahead of its backoff.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::Agenda;

/// Asks for another pass over one resource.
#[derive(Clone)]
pub struct Waker {
    pub(crate) id: Arc<str>,
    pub(crate) agenda: Arc<Agenda>,
}

impl Waker {
    pub fn wake(&self) {
        self.agenda.wake(&self.id);
    }

    /// From within a pass: even if it ends `ready`, the next comes after a backoff and not a whole resync.
    pub fn look_again_soon(&self) {
        self.agenda.hurry(&self.id);
    }
}

/// Resources, by the topic that they wait on.
#[derive(Default)]
pub struct Waiters(Mutex<HashMap<String, HashMap<Arc<str>, Waker>>>);

impl Waiters {
    /// Call this before looking at the thing, or a change in between is missed.
    pub fn add(&self, topic: &str, waker: &Waker) {
        self.0.lock().entry(topic.into()).or_default().insert(waker.id.clone(), waker.clone());
    }

    pub fn remove(&self, topic: &str, waker: &Waker) {
        let mut topics = self.0.lock();
        if let Some(waiting) = topics.get_mut(topic) {
            waiting.remove(&waker.id);
            if waiting.is_empty() {
                topics.remove(topic);
            }
        }
    }

    pub(crate) fn any(&self, topic: &str) -> bool {
        self.0.lock().contains_key(topic)
    }

    /// Wakes all who wait on `topic`, and forgets them.
    pub fn wake(&self, topic: &str) {
        let waiting = self.0.lock().remove(topic);
        waiting.iter().flat_map(HashMap::values).for_each(Waker::wake);
    }
}

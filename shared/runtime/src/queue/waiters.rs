//! Waking a resource as soon as what it waits for has changed, ahead of its backoff.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::WorkQueue;

/// A waker asks for another pass over one resource.
#[derive(Clone)]
pub struct Waker {
    pub(crate) id: Arc<str>,
    pub(crate) queue: Arc<WorkQueue>,
}

impl Waker {
    pub fn wake(&self) {
        self.queue.wake(&self.id);
    }

    /// Call this during a pass. Even if that ends `ready`, the next then comes after a backoff and not a whole resync.
    pub fn look_again_soon(&self) {
        self.queue.force_backoff(&self.id);
    }
}

/// The resources that wait, by the topic that they wait on.
#[derive(Default)]
pub struct Waiters(Mutex<HashMap<Box<str>, Waiting>>);

/// Most topics concern one resource, and a map for each would take several times the room.
enum Waiting {
    One(Waker),
    Many(Box<ById>),
}

type ById = BTreeMap<Arc<str>, Arc<WorkQueue>>;

impl Waiters {
    /// Call this before looking at the thing, or a change in between is missed.
    pub fn add(&self, topic: &str, waker: &Waker) {
        let mut topics = self.0.lock();
        let Some(waiting) = topics.get_mut(topic) else {
            topics.insert(topic.into(), Waiting::One(waker.clone()));
            return;
        };
        match waiting {
            Waiting::One(first) if first.id == waker.id => {}
            Waiting::One(first) => {
                let both = [first.clone(), waker.clone()].map(|Waker { id, queue }| (id, queue));
                *waiting = Waiting::Many(Box::new(both.into()));
            }
            Waiting::Many(all) => drop(all.insert(waker.id.clone(), waker.queue.clone())),
        }
    }

    pub fn remove(&self, topic: &str, waker: &Waker) {
        let mut topics = self.0.lock();
        let was_last = topics.get_mut(topic).is_some_and(|waiting| match waiting {
            Waiting::One(only) => only.id == waker.id,
            Waiting::Many(all) => all.remove(&waker.id).is_some() && all.is_empty(),
        });
        if was_last {
            topics.remove(topic);
        }
    }

    pub(crate) fn any(&self, topic: &str) -> bool {
        self.0.lock().contains_key(topic)
    }

    /// Wakes all who wait on `topic`, and forgets them.
    pub fn wake(&self, topic: &str) {
        let waiting = self.0.lock().remove(topic);
        match waiting {
            Some(Waiting::One(only)) => only.wake(),
            Some(Waiting::Many(all)) => all.iter().for_each(|(id, queue)| queue.wake(id)),
            None => {}
        }
    }
}

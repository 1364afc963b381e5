//! One lock for each name, for work that several resources share.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Clone, Default)]
pub struct Locks(Arc<DashMap<String, Arc<Mutex<()>>>>);

pub struct LockGuard {
    guard: Option<OwnedMutexGuard<()>>,
    locks: Locks,
    name: String,
}

impl Locks {
    pub fn is_locked(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Waiters get the lock in the order in which they came.
    pub async fn lock(&self, name: &str) -> LockGuard {
        let lock = self.0.entry(name.into()).or_default().clone();
        let mut held = LockGuard { guard: None, locks: self.clone(), name: name.into() };
        held.guard = Some(lock.lock_owned().await);
        held
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        self.guard = None;
        self.locks.0.remove_if(&self.name, |_, lock| Arc::strong_count(lock) == 1);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_name_is_locked_once_and_forgotten_when_free() {
        let locks = Locks::default();
        let held = locks.lock("a").await;
        assert!(locks.lock("a").now_or_never().is_none());
        assert!(locks.lock("b").now_or_never().is_some());
        assert!(locks.lock("a").now_or_never().is_none());
        drop(held);
        assert!(locks.0.is_empty());
    }
}

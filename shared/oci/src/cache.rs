//! Keeps recent values by digest, up to a total size. The oldest are dropped first.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::kinds::Digest;

#[derive(Default)]
pub(crate) struct DigestCache<T> {
    entries: Mutex<VecDeque<(Digest, Arc<T>, usize)>>,
    limit: usize,
}

impl<T> DigestCache<T> {
    pub(crate) fn new(limit: usize) -> Self {
        Self { entries: Mutex::default(), limit }
    }

    pub(crate) fn get(&self, digest: &Digest) -> Option<Arc<T>> {
        self.entries.lock().iter().find(|(known, ..)| known == digest).map(|(_, value, _)| value.clone())
    }

    /// Returns the value, since one that is over the limit is not kept.
    pub(crate) fn insert(&self, digest: &Digest, size: usize, value: T) -> Arc<T> {
        let (mut entries, value) = (self.entries.lock(), Arc::new(value));
        entries.push_back((digest.clone(), value.clone(), size));
        while entries.iter().map(|(.., size)| size).sum::<usize>() > self.limit {
            entries.pop_front();
        }
        value
    }
}

//! Which resource holds each outside identity.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::{Waiters, Waker};

#[derive(Default)]
pub(super) struct Owners {
    by_identity: Mutex<HashMap<String, Arc<str>>>,
    waiters: Waiters,
    /// Each resource in conflict waits for this identity, and stops when its spec changes.
    awaited: Mutex<HashMap<Arc<str>, String>>,
}

impl Owners {
    pub(super) fn rebuild(&self, records: impl Iterator<Item = (BTreeSet<String>, Arc<str>)>) {
        let pairs = records.flat_map(|(held, id)| held.into_iter().map(move |identity| (identity, id.clone())));
        *self.by_identity.lock() = pairs.collect();
    }

    /// Adds all of `wanted` to `held`, or none of it.
    pub(super) fn take(
        &self,
        waker: &Waker,
        held: &mut BTreeSet<String>,
        wanted: &BTreeSet<String>,
    ) -> Result<(), Fault> {
        if let Some(awaited) = self.awaited.lock().remove(&waker.id) {
            self.waiters.remove(&awaited, waker);
        }
        let mut owners = self.by_identity.lock();
        // A write that timed out, and landed later, can leave two records that name one identity.
        held.retain(|identity| *owners.entry(identity.clone()).or_insert_with(|| waker.id.clone()) == waker.id);
        for identity in wanted {
            if let Some(owner) = owners.get(identity).filter(|owner| **owner != waker.id) {
                self.waiters.add(identity, waker);
                self.awaited.lock().insert(waker.id.clone(), identity.clone());
                let message = format!("{} already belongs to {}", quote(identity), owner.replacen('.', " ", 2));
                return Err(Fault::stalled(Reason::Conflict, message));
            }
        }
        for identity in wanted {
            if held.insert(identity.clone()) {
                owners.insert(identity.clone(), waker.id.clone());
            }
        }
        Ok(())
    }

    pub(super) fn of(&self, identity: &str) -> Option<Arc<str>> {
        self.by_identity.lock().get(identity).cloned()
    }

    pub(super) fn is_awaited(&self, identity: &str) -> bool {
        self.waiters.any(identity)
    }

    pub(super) fn release<'a>(&self, id: &str, identities: impl IntoIterator<Item = &'a String>) {
        for identity in identities {
            let mut owners = self.by_identity.lock();
            if owners.get(identity).is_some_and(|owner| &**owner == id) {
                owners.remove(identity);
                self.waiters.wake(identity);
            }
        }
    }
}

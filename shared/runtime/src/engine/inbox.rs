//! Messages between their arrival and the pass that puts them on record.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::{Change, Desired, Stamp};

use super::record::{MessageId, Pending, Rejection};

pub(super) struct Inbox<Spec>(Mutex<HashMap<Arc<str>, Box<Pending<Spec>>>>);

impl<Spec> Default for Inbox<Spec> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Spec: Clone> Inbox<Spec> {
    pub(super) fn peek(&self, id: &str) -> Pending<Spec> {
        self.0.lock().get(id).map(|pending| (**pending).clone()).unwrap_or_default()
    }

    pub(super) fn latest(&self, id: &str) -> Option<MessageId> {
        self.0.lock().get(id)?.latest()
    }

    /// Finds the oldest valid message among those that `counts`.
    pub(super) fn oldest(&self, counts: impl Fn(&str, &Change<Spec>) -> bool) -> Option<Stamp> {
        let all = self.0.lock();
        let valid =
            all.iter().filter_map(|(id, pending)| pending.valid.as_ref().filter(|(_, it)| counts(id, &it.change)));
        valid.map(|(message, _)| message.stamp()).min_by_key(|stamp| stamp.generation)
    }

    pub(super) fn keys(&self) -> Vec<Arc<str>> {
        let mut keys = Vec::from_iter(self.0.lock().keys().cloned());
        keys.sort_unstable();
        keys
    }

    pub(super) fn clear(&self) {
        *self.0.lock() = HashMap::new();
    }

    /// Drops what is now on record, unless more has come since.
    pub(super) fn settle(&self, id: &str, recorded: MessageId) {
        let mut all = self.0.lock();
        if all.get(id).is_some_and(|pending| pending.latest() == Some(recorded)) {
            all.remove(id);
            // After a bulk apply, give the room back.
            if all.is_empty() {
                all.shrink_to(64);
            }
        }
    }

    pub(super) fn add(
        &self,
        id: &Arc<str>,
        sent: MessageId,
        author: Option<String>,
        message: Result<Desired<Spec>, String>,
    ) {
        let mut all = self.0.lock();
        let pending = all.entry(id.clone()).or_default();
        match message {
            Ok(desired) => (pending.valid, pending.author, pending.rejected) = (Some((sent, desired)), author, None),
            Err(problem) => pending.rejected = Some(Rejection::new(sent, problem).by(author)),
        }
    }

    /// Puts back a rejection whose record is gone, unless more has come since.
    pub(super) fn keep(&self, id: &Arc<str>, rejection: Rejection) {
        self.0
            .lock()
            .entry(id.clone())
            .or_insert_with(|| Pending { rejected: Some(rejection), ..Pending::default() }.into());
    }

    pub(super) fn ends_rewind(&self, id: &str) -> Option<u64> {
        self.0.lock().get(id)?.ends_rewind
    }

    pub(super) fn set_ends_rewind(&self, id: &str, ends_rewind: Option<u64>) {
        if let Some(pending) = self.0.lock().get_mut(id) {
            pending.ends_rewind = ends_rewind;
        }
    }
}

//! Messages between their arrival and the pass that puts them on record.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_bus::Stored;
use pillion_schemas::text::quote;
use pillion_schemas::{Desired, Key, Kind};

use super::Resources;
use super::record::{News, Rejection};

pub(super) struct Inbox<Spec>(Mutex<HashMap<Arc<str>, Box<News<Spec>>>>);

impl<Spec> Default for Inbox<Spec> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Spec: Clone> Inbox<Spec> {
    pub(super) fn peek(&self, id: &str) -> News<Spec> {
        self.0.lock().get(id).map(|news| (**news).clone()).unwrap_or_default()
    }

    pub(super) fn keys(&self) -> Vec<Arc<str>> {
        self.0.lock().keys().cloned().collect()
    }

    pub(super) fn clear(&self) {
        *self.0.lock() = HashMap::new();
    }

    /// Drops what is now on record, unless more has come since.
    pub(super) fn settle(&self, id: &str, recorded: u64) {
        let mut all = self.0.lock();
        if all.get(id).is_some_and(|news| news.generation() <= recorded) {
            all.remove(id);
            // After a bulk apply, give the room back.
            if all.is_empty() {
                all.shrink_to(64);
            }
        }
    }

    pub(super) fn add(&self, id: &Arc<str>, generation: u64, message: Result<Desired<Spec>, String>) {
        let mut all = self.0.lock();
        let news = all.entry(id.clone()).or_default();
        if generation > news.generation() {
            match message {
                Ok(desired) => **news = News { valid: Some((generation, desired)), rejected: None },
                Err(message) => news.rejected = Some(Rejection { generation, message }),
            }
        }
    }
}

impl<K: Kind> Resources<K> {
    /// Takes a message from the stream. Returns whether it is valid, unless it was dealt with before.
    pub(super) fn receive(&self, Stored { key: id, revision: generation, body, .. }: Stored) -> Option<bool> {
        if !can_have_status(&id) {
            tracing::warn!(subject = quote(&id), "ignoring a message whose name cannot be a status's key");
            return Some(false);
        }
        let dealt_with = self.summary(&id).map(|record| record.latest()).or_else(|| self.deleted_at(&id));
        if dealt_with.is_some_and(|last| generation <= last) {
            return None;
        }
        let message = id.parse::<Key>().and_then(|key| Desired::decode::<K>(&key, &body.unwrap_or_default()));
        let (id, valid) = (Arc::from(id), message.is_ok());
        self.inbox.add(&id, generation, message.map_err(|invalid| invalid.to_string()));
        self.agenda.announce(&id);
        Some(valid)
    }
}

/// A bad name still gets its `rejected`, unless writing that would act as a wildcard or overflow
/// NATS's control line, which closes the connection.
fn can_have_status(id: &str) -> bool {
    id.len() <= 1024
        && !id.contains(|c: char| c.is_whitespace() || c.is_control() || c == char::REPLACEMENT_CHARACTER)
        && id.split('.').all(|token| !matches!(token, "" | "*" | ">"))
}

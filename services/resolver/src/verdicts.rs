//! Caches verdicts on the bus, so that restarts and replicas download nothing again.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_oci::{Finding, VerdictCache};
use pillion_runtime::Store;
use tokio::sync::Notify;

/// A pass fills this cache in memory only, and a background task writes it to the store.
pub(crate) struct StoredVerdicts {
    store: Store<Finding>,
    unsaved: Mutex<HashMap<String, Option<Finding>>>,
    changed: Notify,
}

impl StoredVerdicts {
    pub(crate) fn new(store: Store<Finding>) -> Self {
        Self { store, unsaved: Mutex::default(), changed: Notify::new() }
    }

    /// A verdict that cannot be written is tried again after the next recheck of any tag.
    pub(crate) async fn save_forever(self: Arc<Self>) -> Infallible {
        loop {
            let unsaved = self.unsaved.lock().clone();
            let save = async |(name, finding): (String, Option<Finding>)| {
                let saved = self.store.put(&name, finding.as_ref()).await;
                match saved {
                    Ok(()) => self.unsaved.lock().retain(|other, newest| *other != name || *newest != finding),
                    Err(fault) => tracing::warn!(%fault, "cannot keep a verdict"),
                }
            };
            futures::future::join_all(unsaved.into_iter().map(save)).await;
            self.changed.notified().await;
        }
    }
}

impl VerdictCache for StoredVerdicts {
    fn get(&self, name: &str) -> Option<Finding> {
        let unsaved = self.unsaved.lock().get(name).cloned();
        unsaved.unwrap_or_else(|| self.store.get(name).ok().flatten())
    }

    fn put(&self, name: &str, finding: Option<Finding>) {
        self.unsaved.lock().insert(name.into(), finding);
        self.changed.notify_one();
    }
}

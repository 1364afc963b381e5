//! What the controller knows beside the holds: how far back its records reach, and which nodes there are.
//!
//! It is lost, and written back, along with the other records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use pillion_runtime::Store;
use pillion_schemas::{Fault, Reason};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

const NAME: &str = "controller";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// The revision at which the records began.
    since: u64,
    /// Whether the nodes have been asked, since then, what they hold.
    is_complete: bool,
    /// For each volume id that a node has reported, the name that its holds are kept under.
    pub(super) adopted: BTreeMap<String, String>,
    /// What is added to a revision to make a fence. It grows when NATS goes back, so that fences never do.
    #[serde(default)]
    pub(super) fence_offset: u64,
    /// The nodes that have answered of late, each with the plugin's id for it, if it has one.
    #[serde(default)]
    pub(super) roster: BTreeMap<String, String>,
    /// Those that have not answered since the records were seen to have gone back. They may hold anything.
    #[serde(default)]
    pub(super) awaited: BTreeSet<String>,
}

pub(super) struct Memory {
    ledger: Store<Record>,
    /// As of a revision. Every pass reads it, and it grows with the fleet.
    decoded: parking_lot::Mutex<(u64, Arc<Record>)>,
    writing: Mutex<()>,
    completed: Notify,
}

impl Memory {
    pub(super) fn new(manager: &mut pillion_runtime::Manager) -> anyhow::Result<Self> {
        let (decoded, writing, completed) = Default::default();
        Ok(Self { ledger: manager.cache("memory")?, decoded, writing, completed })
    }

    /// Call this whenever the records have been loaded.
    pub(super) fn reload(&self) {
        *self.decoded.lock() = Default::default();
    }

    pub(super) fn revision(&self) -> u64 {
        self.ledger.revision(NAME)
    }

    pub(super) fn record(&self) -> Result<Arc<Record>, Fault> {
        let (mut decoded, revision) = (self.decoded.lock(), self.revision());
        if decoded.0 != revision {
            *decoded = (revision, self.ledger.get(NAME)?.unwrap_or_default().into());
        }
        Ok(decoded.1.clone())
    }

    pub(super) async fn change(&self, change: impl FnOnce(&mut Record)) -> Result<(), Fault> {
        let _alone = self.writing.lock().await;
        let mut record = self.ledger.settled(NAME).await?.unwrap_or_default();
        change(&mut record);
        self.ledger.put(NAME, Some(&record)).await
    }

    /// An order with a lower fence is from before the records.
    pub(super) async fn since(&self) -> Result<u64, Fault> {
        if self.record()?.since == 0 {
            self.change(|_| {}).await?;
            self.change(|record| {
                record.since = Some(record.since).filter(|since| *since > 0).unwrap_or(self.revision())
            })
            .await?;
        }
        Ok(self.record()?.since)
    }

    pub(super) async fn complete(&self) -> Result<(), Fault> {
        self.change(|record| record.is_complete = true).await?;
        self.completed.notify_waiters();
        Ok(())
    }

    /// Waits for the first roll call. Until then, a volume with no holds may well be held.
    pub(super) async fn is_complete(&self) -> Result<(), Fault> {
        let completed = self.completed.notified();
        if self.record()?.is_complete || tokio::time::timeout(Duration::from_secs(15), completed).await.is_ok() {
            return Ok(());
        }
        Err(Fault::passing(Reason::StateUnavailable, "the controller is still asking the nodes what they hold"))
    }

    pub(super) async fn adopt(&self, volume_id: &str, name: &str) -> Result<(), Fault> {
        self.change(|record| drop(record.adopted.insert(volume_id.into(), name.into()))).await
    }

    /// Forgets the names that `needs_finding` says no more of, so that the record stays small.
    pub(super) async fn prune(&self, needs_finding: impl Fn(&str, &str) -> bool) -> Result<(), Fault> {
        self.change(|record| record.adopted.retain(|id, name| needs_finding(id, name))).await
    }
}

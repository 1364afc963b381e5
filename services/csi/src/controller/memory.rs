//! How far back the controller's records reach.
//!
//! A node may report a volume that the records do not have. Either the controller gave it up, and
//! the node must clean up; or the records were lost, and the node's word is all there is. This
//! record tells the two apart, since it is lost, and written back, along with the others.

use std::collections::BTreeMap;
use std::time::Duration;

use pillion_runtime::Ledger;
use pillion_schemas::{Fault, Reason};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

const NAME: &str = "controller";

#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The revision at which the records began.
    since: u64,
    /// Whether the nodes have been asked, since then, what they hold.
    is_complete: bool,
    /// For each volume id that a node has reported, the name that its holds are kept under.
    adopted: BTreeMap<String, String>,
}

pub(super) struct Memory {
    ledger: Ledger<Record>,
    writing: Mutex<()>,
    completed: Notify,
}

impl Memory {
    pub(super) fn new(unit: &mut pillion_runtime::Unit) -> anyhow::Result<Self> {
        Ok(Self { ledger: unit.ledger("memory")?, writing: Mutex::default(), completed: Notify::new() })
    }

    fn record(&self) -> Result<Record, Fault> {
        Ok(self.ledger.get(NAME)?.unwrap_or_default())
    }

    async fn change(&self, change: impl FnOnce(&mut Record)) -> Result<Record, Fault> {
        let _alone = self.writing.lock().await;
        let mut record = self.ledger.settled(NAME).await?.unwrap_or_default();
        change(&mut record);
        self.ledger.put(NAME, Some(&record)).await.map(|()| record)
    }

    /// An order with a lower fence is from before the records.
    pub(super) async fn since(&self) -> Result<u64, Fault> {
        match self.change(|_| {}).await?.since {
            0 => self
                .change(|record| record.since = record.since.max(self.ledger.revision(NAME)))
                .await
                .map(|record| record.since),
            since => Ok(since),
        }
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
        self.change(|record| drop(record.adopted.insert(volume_id.into(), name.into()))).await.map(drop)
    }

    /// Forgets the names that `needs_finding` says no more of, so that the record stays small.
    pub(super) async fn prune(&self, needs_finding: impl Fn(&str, &str) -> bool) -> Result<(), Fault> {
        self.change(|record| record.adopted.retain(|id, name| needs_finding(id, name))).await.map(drop)
    }

    pub(super) fn adopted_name(&self, volume_id: &str) -> Result<Option<String>, Fault> {
        Ok(self.record()?.adopted.remove(volume_id))
    }

    pub(super) fn adopted_names(&self) -> Result<Vec<String>, Fault> {
        Ok(self.record()?.adopted.into_values().collect())
    }
}

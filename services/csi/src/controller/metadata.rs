//! Stores what the controller knows beside the volumes' records: how far back those reach, and which nodes there are.
//! It is lost, and written back, along with them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use pillion_runtime::Store;
use pillion_schemas::{Fault, Reason};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

use crate::machine::{Doubts, UnfinishedGrowth, is_default};

const NAME: &str = "controller";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Metadata {
    /// The records began at this revision.
    since: u64,
    /// The nodes have been asked what they hold since the records began.
    is_complete: bool,
    /// The map gives the record's name for each volume id that was adopted from a node's report.
    pub(super) adopted: BTreeMap<String, String>,
    /// A fence is a revision plus this offset. It grows when NATS goes back, so that fences never do.
    #[serde(default)]
    pub(super) fence_offset: u64,
    /// These nodes have answered of late. Each has the plugin's id for it, if there is one.
    #[serde(default)]
    pub(super) roster: BTreeMap<String, String>,
    /// These nodes have not answered since a rewind was noticed, so they may hold anything.
    #[serde(default)]
    pub(super) awaited: BTreeSet<String>,
    /// The plugin's names for new volumes start with this, unless a flag gives another. Each node keeps a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) volume_prefix: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) doubts: Doubts,
    /// Each of these volume ids was kept in the middle of an expansion, and has had no resource with `create` since.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) unfinished: BTreeMap<String, UnfinishedGrowth>,
}

pub(super) struct MetadataStore {
    records: Store<Metadata>,
    /// The value is decoded once for each revision, since every pass reads it and it grows with the fleet.
    decoded: parking_lot::Mutex<(u64, Arc<Metadata>)>,
    writing: Mutex<()>,
    completed: Notify,
}

impl MetadataStore {
    pub(super) fn new(manager: &mut pillion_runtime::Manager) -> anyhow::Result<Self> {
        let (decoded, writing, completed) = Default::default();
        Ok(Self { records: manager.cache("memory")?, decoded, writing, completed })
    }

    /// Call this whenever the records have been loaded.
    pub(super) fn reload(&self) {
        *self.decoded.lock() = Default::default();
    }

    pub(super) fn revision(&self) -> u64 {
        self.records.revision(NAME)
    }

    pub(super) fn get(&self) -> Result<Arc<Metadata>, Fault> {
        let (mut decoded, revision) = (self.decoded.lock(), self.revision());
        if decoded.0 != revision {
            *decoded = (revision, self.records.get(NAME)?.unwrap_or_default().into());
        }
        Ok(decoded.1.clone())
    }

    pub(super) async fn change(&self, change: impl FnOnce(&mut Metadata)) -> Result<(), Fault> {
        let _lock = self.writing.lock().await;
        let mut metadata = self.records.settled(NAME).await?.unwrap_or_default();
        change(&mut metadata);
        self.records.put(NAME, Some(&metadata)).await
    }

    /// A request with a lower fence than this is from before the records.
    pub(super) async fn since(&self) -> Result<u64, Fault> {
        if self.get()?.since == 0 {
            self.change(|_| {}).await?;
            // Another sweep may have set it meanwhile.
            self.change(|it| it.since = if it.since == 0 { self.revision() } else { it.since }).await?;
        }
        Ok(self.get()?.since)
    }

    pub(super) async fn complete(&self) -> Result<(), Fault> {
        self.change(|metadata| metadata.is_complete = true).await?;
        self.completed.notify_waiters();
        Ok(())
    }

    /// Waits for the first roll call. Until then, a volume with no holds may well be held.
    pub(super) async fn until_complete(&self) -> Result<(), Fault> {
        let completed = self.completed.notified();
        if self.get()?.is_complete { Ok(()) } else { wait_for_roll_call(completed).await }
    }
}

pub(super) async fn wait_for_roll_call(ended: impl Future) -> Result<(), Fault> {
    let late = |_| Fault::passing(Reason::StateUnavailable, "the controller is still asking the nodes what they hold");
    tokio::time::timeout(Duration::from_secs(15), ended).await.map(drop).map_err(late)
}

//! All that is known of one kind's resources: records, statuses and waiting messages.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_schemas::{Change, Fault, Key, Kind, Stamp, State};

use super::horizon;
use super::inbox::Inbox;
use super::intake::WatchState;
use super::owners::Owners;
use super::record::{Lifecycle, Record, Summary};
use crate::Want;
use crate::queue::WorkQueue;
use crate::store::{StoreError, Table, decode};

/// The accepted resources of one kind, for a reconciler of another kind to consult.
pub struct Resources<K: Kind> {
    pub(super) records: Arc<Table>,
    pub(super) statuses: Arc<Table>,
    /// The desired messages whose keys match this filter are served.
    pub(crate) filter: String,
    pub(super) watch: Mutex<WatchState>,
    pub(super) horizon_key: Arc<str>,
    pub(super) horizon_lock: tokio::sync::Mutex<()>,
    pub(super) inbox: Inbox<K::Spec>,
    pub(super) owners: Owners,
    pub(super) queue: Arc<WorkQueue>,
}

pub struct Live<Spec> {
    pub spec: Spec,
    /// The identities that the resource holds. One that it wants and lacks is another's.
    pub held: BTreeSet<String>,
}

impl<K: Kind> Resources<K> {
    pub(crate) fn new(records: Arc<Table>, statuses: Arc<Table>, filter: String) -> Self {
        let (horizon_key, (watch, horizon_lock, inbox, owners, queue)) = (horizon::key(&filter), Default::default());
        Self { records, statuses, filter, watch, horizon_key, horizon_lock, inbox, owners, queue }
    }

    /// Returns what is in force, unless the resource is unknown or being deleted.
    pub fn live(&self, key: &Key) -> Result<Option<Live<K::Spec>>, Fault> {
        let record = self.record(&key.to_string())?.filter(|record| record.lifecycle == Lifecycle::Live);
        Ok(record.and_then(|record| Some(Live { spec: record.spec?, held: record.held })))
    }

    /// Returns what the newest valid message asks for, even if it is not yet on record. It is `None` for a resource that
    /// is unknown, orphaned, or left alone after a rewind.
    pub fn intent(&self, key: &Key) -> Option<Want<K::Spec>> {
        let id = key.to_string();
        if self.is_on_hold(&id) {
            return None;
        }
        let record = || self.record(&id).ok().flatten();
        match self.inbox.peek(&id).valid.map(|(_, desired)| desired.change) {
            Some(Change::Apply(spec)) => Some(Want::Present(spec)),
            Some(Change::Delete) => Some(Want::Gone(record().and_then(|record| record.spec))),
            Some(Change::Orphan) => None,
            None => match record()? {
                Record { lifecycle: Lifecycle::Orphaned, next: None, .. } => None,
                Record { lifecycle: Lifecycle::Deleted, next: None, spec, .. } => Some(Want::Gone(spec)),
                live => live.newest_spec().map(|(_, spec)| Want::Present(spec)),
            },
        }
    }

    /// Says whether every stored message has been read. Until then, a resource that is unknown may well be wanted.
    pub fn is_caught_up(&self) -> bool {
        self.watch.lock().is_caught_up
    }

    /// Lists the resources that have a message which is not yet on record.
    pub fn waiting_keys(&self) -> Vec<Key> {
        self.inbox.keys().iter().filter_map(|id| id.parse().ok()).collect()
    }

    /// Returns the last accepted spec, even one that waits for a tombstone to finish. The number rises with each spec,
    /// whatever NATS does, and is 0 if a tombstone has come since.
    pub fn newest(&self, key: &Key) -> Result<Option<(u64, K::Spec)>, Fault> {
        Ok(self.record(&key.to_string())?.and_then(Record::newest_spec))
    }

    /// Names the last accepted message, for a mark in the world that [`Self::world_shows`] is later told of.
    pub fn stamp(&self, key: &Key) -> Option<Stamp> {
        self.summary(&key.to_string()).map(|record| record.stamp())
    }

    /// Names the message that passes act on. While a spec waits for a deletion, that is the tombstone.
    pub fn stamp_in_force(&self, key: &Key) -> Option<Stamp> {
        let record = self.summary(&key.to_string())?;
        Some(if record.next.is_some() { record.in_force().stamp() } else { record.stamp() })
    }

    /// Names the resource that holds this [identity](crate::Reconciler::identities).
    pub fn owner_of(&self, identity: &str) -> Option<Key> {
        self.owners.of(identity)?.parse().ok()
    }

    /// Lists every resource that is on record.
    pub fn keys(&self) -> Vec<Key> {
        self.records.keys().iter().filter_map(|id| id.parse().ok()).collect()
    }

    /// Returns the result in the resource's status, unless that is of an earlier life.
    pub fn last_result(&self, key: &Key) -> Option<K::Result>
    where
        K::Result: serde::de::DeserializeOwned,
    {
        let status = self.status(&key.to_string()).filter(|status| status.state != State::Deleted)?;
        serde_json::from_value(status.result.into()).ok()
    }

    /// Says whether the resource is reported as deleted, and nothing has come for it since.
    pub fn is_deleted(&self, key: &Key) -> bool {
        let id = key.to_string();
        let is_unknown = self.records.get(&id).is_none() && self.inbox.latest(&id).is_none();
        is_unknown && self.status(&id).is_some_and(|status| status.state == State::Deleted)
    }

    /// Says whether the last message has been reported as `ready`.
    pub fn is_ready(&self, key: &Key) -> bool {
        let id = key.to_string();
        let (Some(status), Some(record)) = (self.status(&id), self.summary(&id)) else { return false };
        status.state == State::Ready && status.stamp().is_same(record.latest().stamp())
    }

    pub fn wake(&self, key: &Key) {
        self.queue.wake(&key.to_string().into());
    }

    /// Asks for a pass over every resource, behind any new messages.
    pub fn wake_all(&self) {
        let on_record = self.records.keys().into_iter().filter(|id| *id != self.horizon_key);
        self.queue.resync(on_record.chain(self.inbox.keys()));
    }

    pub(super) fn record(&self, id: &str) -> Result<Option<Record<K::Spec>>, StoreError> {
        self.records.intact(id)?.map(|bytes| decode(&bytes)).transpose()
    }

    /// Reads as much of a record as can be read even when its spec is from another version.
    pub(super) fn summary(&self, id: &str) -> Option<Summary> {
        decode(&self.records.intact(id).ok()??).ok()
    }

    pub(super) fn is_damaged(&self, id: &str) -> bool {
        matches!(self.record(id), Err(StoreError::Damaged))
    }
}

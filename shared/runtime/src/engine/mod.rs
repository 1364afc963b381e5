//! Reconciling one kind: messages in, passes over the world, statuses out.

mod agenda;
mod feed;
mod horizon;
mod inbox;
mod owners;
mod pass;
mod publish;
mod record;
mod report;
mod schedule;
mod verdict;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use pillion_schemas::{Fault, Key, Kind, Stamp};

pub(crate) use agenda::Agenda;
pub(crate) use feed::Delivery;
use feed::Feed;
use inbox::Inbox;
use owners::Owners;
use record::{Fate, Record, Summary};
pub(crate) use schedule::backoff;

use crate::store::{StoreError, Table, decode};
use crate::{Reconciler, Runtime, Tenure};

/// The accepted resources of one kind, for a reconciler of another kind to consult.
pub struct Resources<K: Kind> {
    records: Arc<Table>,
    statuses: Arc<Table>,
    /// The desired-state keys that it serves.
    pub(crate) filter: String,
    feed: Mutex<Feed>,
    horizon_key: Arc<str>,
    horizon_lock: tokio::sync::Mutex<()>,
    inbox: Inbox<K::Spec>,
    owners: Owners,
    agenda: Arc<Agenda>,
}

pub struct Live<Spec> {
    pub spec: Spec,
    /// The identities that the resource holds. One that it wants and lacks is another's.
    pub held: BTreeSet<String>,
}

impl<K: Kind> Resources<K> {
    pub(crate) fn new(records: Arc<Table>, statuses: Arc<Table>, filter: String) -> Self {
        let (horizon_key, (feed, horizon_lock, inbox, owners, agenda)) = (horizon::key(&filter), Default::default());
        Self { records, statuses, filter, feed, horizon_key, horizon_lock, inbox, owners, agenda }
    }

    /// What is in force, unless the resource is unknown or being deleted.
    pub fn live(&self, key: &Key) -> Result<Option<Live<K::Spec>>, Fault> {
        let record = self.record(&key.to_string())?.filter(|record| record.fate == Fate::Live);
        Ok(record.and_then(|record| Some(Live { spec: record.spec?, held: record.held })))
    }

    /// The last accepted spec, even one that waits for a tombstone to finish. The number rises with each spec, whatever
    /// NATS does, and is 0 if a tombstone has come since.
    pub fn newest(&self, key: &Key) -> Result<Option<(u64, K::Spec)>, Fault> {
        Ok(self.record(&key.to_string())?.and_then(Record::newest_spec))
    }

    /// Names the last accepted message, for a mark in the world that [`Self::world_shows`] is later told of.
    pub fn stamp(&self, key: &Key) -> Option<Stamp> {
        self.summary(&key.to_string()).map(|record| record.stamp())
    }

    /// Every resource that is on record.
    pub fn keys(&self) -> Vec<Key> {
        self.records.keys().iter().filter_map(|id| id.parse().ok()).collect()
    }

    /// The result in the resource's status, unless that is of an earlier life.
    pub fn last_result(&self, key: &Key) -> Option<K::Result>
    where
        K::Result: serde::de::DeserializeOwned,
    {
        let status = self.status(&key.to_string()).filter(|status| status.state != pillion_schemas::State::Deleted)?;
        serde_json::from_value(status.result.into()).ok()
    }

    /// Whether the resource is reported as deleted, and nothing has come for it since.
    pub fn is_deleted(&self, key: &Key) -> bool {
        let id = key.to_string();
        let is_unknown = self.records.get(&id).is_none() && self.inbox.latest(&id).is_none();
        is_unknown && self.status(&id).is_some_and(|status| status.state == pillion_schemas::State::Deleted)
    }

    /// Whether the last message has been reported as `ready`.
    pub fn is_ready(&self, key: &Key) -> bool {
        let id = key.to_string();
        self.status(&id).zip(self.summary(&id)).is_some_and(|(status, record)| {
            status.state == pillion_schemas::State::Ready && status.stamp().is_same(record.latest().stamp())
        })
    }

    pub fn wake(&self, key: &Key) {
        self.agenda.wake(&key.to_string().into());
    }

    /// Asks for a pass over every resource, behind any new messages.
    pub fn wake_all(&self) {
        let on_record = self.records.keys().into_iter().filter(|id| *id != self.horizon_key);
        self.agenda.resync(on_record.chain(self.inbox.keys()));
    }

    fn record(&self, id: &str) -> Result<Option<Record<K::Spec>>, StoreError> {
        self.records.whole(id)?.map(|bytes| decode(&bytes)).transpose()
    }

    /// What can be read of a record even when its spec is from another version.
    fn summary(&self, id: &str) -> Option<Summary> {
        decode(&self.records.whole(id).ok()??).ok()
    }

    fn is_damaged(&self, id: &str) -> bool {
        matches!(self.record(id), Err(StoreError::Damaged))
    }
}

pub(crate) struct Engine<R: Reconciler> {
    pub(crate) reconciler: R,
    pub(crate) resources: Arc<Resources<R::Kind>>,
    pub(crate) host: Runtime,
    pub(crate) tenure: Tenure,
}

impl<R: Reconciler> Engine<R> {
    pub(crate) fn take(&self, delivery: Delivery) {
        if let Some(valid) = self.resources.take(delivery) {
            self.host.metrics.message(R::Kind::NAME, valid);
        }
    }
}

/// An engine, whatever its kind.
pub(crate) trait AnyEngine: Send + Sync {
    fn wake_all(&self);
    /// Whether every pass that [`Self::wake_all`] has asked for is over.
    fn has_looked_at_all(&self) -> bool;
    /// Drops the messages that another replica will now deal with.
    fn forget(&self);
    /// Runs passes until dropped. The records must be loaded.
    fn drive(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

impl<R: Reconciler> AnyEngine for Engine<R> {
    fn wake_all(&self) {
        self.resources.wake_all();
    }

    fn has_looked_at_all(&self) -> bool {
        !self.resources.agenda.is_resyncing()
    }

    fn forget(&self) {
        self.resources.inbox.clear();
        *self.resources.feed.lock() = Feed::default();
    }

    fn drive(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let resources = &self.resources;
            let held = resources.records.keys().into_iter().filter_map(|id| Some((resources.summary(&id)?.held, id)));
            resources.owners.rebuild(held);
            resources.wake_all();
            if let Some((key, _)) = self.reconciler.implicit() {
                resources.wake(&key);
            }
            let gauge = |state| self.host.metrics.resources(R::Kind::NAME, state);
            resources.agenda.drive(self.host.resync, gauge, |turn| self.clone().pass(turn)).await;
        })
    }
}

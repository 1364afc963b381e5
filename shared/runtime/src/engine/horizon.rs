//! How far the stream had been read when a resource was last deleted.
//!
//! A deleted resource leaves no record. If NATS then goes back to before its tombstone, this one value is how its old
//! spec is told from a new resource's.

use std::sync::Arc;

use pillion_schemas::{Change, Kind, Stamp};
use serde::{Deserialize, Serialize};

use super::Resources;
use super::record::{Lifecycle, Record};
use crate::store::{StoreError, decode, encode};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Horizon {
    #[serde(flatten)]
    pub(super) read: Stamp,
    /// No record that is gone had a higher rank. A new one begins above it, so that a name's rank rises across a deletion.
    #[serde(default)]
    rank: u64,
}

impl Horizon {
    /// An earlier message only makes a damaged record anew, and must not come to outrank the marks of later ones.
    pub(super) fn floor_for(&self, message: Stamp) -> u64 {
        if message.stored_at >= self.read.stored_at { self.rank } else { 0 }
    }
}

/// The horizon lies among the records, where permissions already allow it, under a name that no resource can have.
pub(super) fn key(filter: &str) -> Arc<str> {
    filter.replace('*', "all").replace('>', "=horizon").into()
}

impl<K: Kind> Resources<K> {
    pub(super) fn horizon(&self) -> Horizon {
        let stored = self.records.intact(&self.horizon_key).ok().flatten();
        stored.and_then(|bytes| decode(&bytes).ok()).unwrap_or_default()
    }

    /// Call this before the record of a finished tombstone is removed.
    pub(super) async fn advance_horizon(&self, tombstone: &Record<K::Spec>) -> Result<(), StoreError> {
        let _alone = self.horizon_lock.lock().await;
        let (horizon, rank) = (self.horizon(), tombstone.rank.unwrap_or_default());
        let is_covered = tombstone.in_force().stamp().precedes(horizon.read.successor()) && rank <= horizon.rank;
        if is_covered { Ok(()) } else { self.move_horizon(rank.max(horizon.rank)).await }
    }

    /// Moves the horizon back to a stream that is behind it. Under a clock that has gone back too, new resources would
    /// pass for old.
    pub(super) async fn pull_horizon_back(&self) -> Result<(), StoreError> {
        let _alone = self.horizon_lock.lock().await;
        self.move_horizon(self.horizon().rank).await
    }

    async fn move_horizon(&self, rank: u64) -> Result<(), StoreError> {
        if !self.watch.lock().is_caught_up {
            return Err(StoreError::Unloaded);
        }
        // The horizon covers all that has been read, so that a thousand deletions take few writes. But a new resource
        // that is still waiting for its record must not pass for a deleted one after a crash.
        // Nor must one that waits behind a tombstone, whose record is about to go.
        let is_leaving = |id: &str| self.summary(id).is_some_and(|record| record.lifecycle != Lifecycle::Live);
        let waiting = self.inbox.oldest(|id, change| {
            self.records.get(id).is_none() || (matches!(change, Change::Apply(_)) && is_leaving(id))
        });
        let before = |first: Stamp| Stamp { generation: first.generation - 1, ..first };
        let read = waiting.map(before).or(self.watch.lock().read).unwrap_or_default();
        self.records.put(&self.horizon_key, Some(&encode(&Horizon { read, rank })?)).await
    }
}

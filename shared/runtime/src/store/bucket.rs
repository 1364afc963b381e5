//! Keeping a table's rows and its NATS bucket the same, also when the bucket is lost or goes back in time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pillion_bus::{Bus, Consumer, Error, Stored, Stream, Write};
use tokio::sync::{Notify, RwLock, RwLockReadGuard};

use super::StoreError;
use super::rows::{ByKey, Row, Rows};
use crate::leadership::Leadership;

const WRITES_IN_FLIGHT: usize = 64;

pub(crate) struct Bucket {
    bus: Bus,
    pub(super) stream: Stream,
    /// This precedes each key in the bucket, and is no part of a row's key.
    prefix: &'static str,
    leadership: Leadership,
    /// This is notified when a write suggests that the bucket is gone, new or older.
    recheck: Arc<Notify>,
    /// The rows came from this incarnation of the bucket. Writers share the lock; loading takes it alone.
    loaded_from: RwLock<Option<u64>>,
    is_suspect: AtomicBool,
}

impl Bucket {
    pub(crate) fn new(
        bus: Bus,
        stream: Stream,
        prefix: &'static str,
        leadership: Leadership,
        recheck: Arc<Notify>,
    ) -> Self {
        Self { bus, stream, prefix, leadership, recheck, loaded_from: RwLock::default(), is_suspect: false.into() }
    }

    /// Keeps a load from starting while the guard lives. Fails if one is under way, or there has been none.
    pub(super) fn keep_loaded(&self) -> Result<RwLockReadGuard<'_, Option<u64>>, StoreError> {
        match self.loaded_from.try_read() {
            Ok(loaded_from) if loaded_from.is_some() => Ok(loaded_from),
            _ => Err(StoreError::Unloaded),
        }
    }

    /// Writes on condition that the key is as `known`. If it is not, the row catches up and the write fails.
    pub(super) async fn write(
        &self,
        rows: &Mutex<Rows>,
        key: &Arc<str>,
        mut known: Option<Row>,
        value: Option<&[u8]>,
    ) -> Result<(), StoreError> {
        loop {
            if !self.leadership.is_leader().await {
                return Err(StoreError::NotLeader);
            }
            rows.lock().begin_write(key);
            let expected = known.as_ref().map_or(0, |row| row.revision);
            match self.send(rows, key, value, expected).await {
                Ok(()) => return Ok(()),
                Err(Error::Conflict) => {}
                Err(error) => {
                    self.recheck.notify_one();
                    return Err(error.into());
                }
            }
            let Some(stored) = self.bus.read(self.stream, &self.stored_key(key)).await? else {
                if self.stream != Stream::Status {
                    return Err(self.suspect());
                }
                // A status with no trace may have been tidied away. Its value is still ours to keep.
                self.recheck.notify_one();
                let mut row = Row::unstored(known.and_then(|row| row.value));
                row.in_doubt = true;
                rows.lock().set(key, row);
                return Err(StoreError::Changed);
            };
            let mut found = self.row(&stored);
            if found.revision < expected || found.is_damaged {
                return Err(self.suspect());
            }
            let was_evicted = expected == 0 && rows.lock().is_evicted(&found);
            if was_evicted && !found.is_finished() {
                // This is from before the name was finished. To take it up could bring a deleted resource back.
                return Err(self.suspect());
            }
            if was_evicted && found.value.is_none() && known.as_ref().is_none_or(|row| row.value.is_none()) {
                // The name is used again, and the plan was right to take it for free.
                rows.lock().set(key, found.clone());
                known = Some(found);
                continue;
            }
            // Either an earlier write of ours has landed after all, or another replica is writing.
            if !was_evicted {
                self.leadership.doubt();
            }
            // Another replica's record may be an older one, written back after a rewind. Only the stream can tell.
            let may_be_ours = known.is_some_and(|row| row.in_doubt) && !self.is_suspect();
            if self.stream == Stream::State && !was_evicted && !may_be_ours {
                return Err(self.suspect());
            }
            // A read that has not moved on is stale, and settles nothing.
            found.in_doubt = found.revision <= expected;
            rows.lock().set(key, found);
            return Err(StoreError::Changed);
        }
    }

    /// Only a new listing can tell a stale read from a loss, so this asks for one.
    fn suspect(&self) -> StoreError {
        self.is_suspect.store(true, Ordering::Relaxed);
        self.recheck.notify_one();
        StoreError::Changed
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.is_suspect.load(Ordering::Relaxed)
    }

    pub(super) async fn load(
        &self,
        rows: &Mutex<Rows>,
        filter: &str,
        consumer: &str,
        inspect: impl FnOnce(&ByKey),
    ) -> Result<(), Error> {
        let mut loaded_from = self.loaded_from.write().await;
        let incarnation = self.bus.ensure(self.stream).await?.id;
        let listing = self.list(rows, filter, consumer).await?;
        // A listing of the bucket's next life must not pass for this one's, where absent means removed.
        if self.bus.incarnation(self.stream).await?.id != incarnation {
            return Err(Error::WatchBroken("the bucket was made anew"));
        }
        inspect(&listing);
        self.is_suspect.store(false, Ordering::Relaxed);

        let is_same_bucket = *loaded_from == Some(incarnation);
        *loaded_from = Some(incarnation);
        let known = std::mem::replace(&mut *rows.lock(), Rows::new(listing));
        let may_repeat_sequences = is_same_bucket || known.last_revision >= incarnation;
        if self.stream == Stream::Status && may_repeat_sequences {
            // These statuses are written back by their passes, which know what the stream has.
            for (key, row) in known.by_key {
                let is_unstored = row.revision == 0 || !is_same_bucket;
                if is_unstored && row.value.is_some() {
                    rows.lock().by_key.entry(key).or_insert_with(|| Row::unstored(row.value));
                }
            }
            return Ok(());
        }

        let lost = known.lost_from(&rows.lock().by_key, is_same_bucket);
        if !lost.is_empty() {
            tracing::warn!(count = lost.len(), bucket = self.stream.name(), "NATS has lost records; writing them back");
        }
        rows.lock().by_key.extend(lost.iter().cloned());
        let write_back =
            async |(key, row): (Arc<str>, Row)| self.send(rows, &key, row.value.as_deref(), row.revision).await;
        futures::stream::iter(lost).map(Ok).try_for_each_concurrent(WRITES_IN_FLIGHT, write_back).await
    }

    /// Lists the bucket. Values that `rows` already has are shared, so two copies are never held.
    async fn list(&self, rows: &Mutex<Rows>, filter: &str, consumer: &str) -> Result<ByKey, Error> {
        let mut listing = ByKey::default();
        let add = |stored: Stored| {
            let is_same = |row: &Row| {
                row.revision == stored.revision
                    && row.value.as_deref() == stored.body.as_deref()
                    && !row.needs_write_back
            };
            let key = stored.key.strip_prefix(self.prefix).unwrap_or(&stored.key);
            match rows.lock().by_key.get_key_value(key) {
                Some((key, row)) if is_same(row) => listing.insert(key.clone(), row.clone()),
                _ => listing.insert(key.into(), self.row(&stored)),
            };
        };
        self.bus.replay(self.stream, filter, Consumer::Named(consumer), add).await?;
        Ok(listing)
    }

    pub(super) async fn is_behind(&self, rows: &Mutex<Rows>) -> Result<bool, Error> {
        let Some(loaded_from) = *self.loaded_from.read().await else { return Ok(false) };
        let last_revision = rows.lock().last_revision;
        match self.bus.incarnation(self.stream).await {
            Ok(bucket) => Ok(bucket.id != loaded_from || bucket.last_sequence < last_revision),
            Err(Error::NoStream) => Ok(true),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn unload(&self) {
        *self.loaded_from.write().await = None;
    }

    async fn send(&self, rows: &Mutex<Rows>, key: &Arc<str>, value: Option<&[u8]>, expected: u64) -> Result<(), Error> {
        let (stored_key, bytes) = (self.stored_key(key), value.map(Bytes::copy_from_slice));
        let write = Write { body: bytes, expected: Some(expected), author: None };
        let revision = self.bus.put(self.stream, &stored_key, write).await?;
        rows.lock().set(key, Row::stored(self.stream, revision, value));
        Ok(())
    }

    fn stored_key(&self, key: &str) -> String {
        [self.prefix, key].concat()
    }

    /// Statuses are plain JSON, and have no checksum.
    fn row(&self, stored: &Stored) -> Row {
        let row = Row::stored(self.stream, stored.revision, stored.body.as_deref());
        if self.stream == Stream::Status { row } else { row.checked() }
    }
}

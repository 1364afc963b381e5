//! A service's own keys in one bucket or directory, mirrored in memory.
//!
//! The mirror is why a converged pass needs no read, and what is written back when NATS comes
//! back empty or older. Values stay encoded, which is several times smaller than decoded.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pillion_bus::{Bus, Consumer, Error, Stored, Stream};
use pillion_sys::failpoint;
use tokio::sync::{Notify, RwLock};

use super::rows::{ByKey, Row, Rows};
use super::{StateDir, StoreError};
use crate::Tenure;
use crate::metrics::Metrics;

const WRITES_IN_FLIGHT: usize = 64;

#[derive(Clone)]
pub(crate) enum Home {
    Bucket {
        bus: Bus,
        stream: Stream,
        /// Rung when a write suggests that the bucket is gone, new or older.
        doubt: Arc<Notify>,
    },
    Directory(Arc<StateDir>),
}

pub(crate) struct Table {
    home: Home,
    pub(crate) filter: String,
    tenure: Tenure,
    metrics: Arc<Metrics>,
    rows: Mutex<Rows>,
    /// The life of the bucket that the rows came from. Writers share it; loading takes it alone.
    loaded_from: RwLock<Option<u64>>,
    /// A write has found the bucket older than the rows.
    is_suspect: AtomicBool,
}

impl Table {
    pub(crate) fn open(home: Home, filter: String, tenure: Tenure, metrics: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        let files = match &home {
            Home::Directory(directory) => directory.load(filter.trim_end_matches('>'))?,
            Home::Bucket { .. } => Vec::new(),
        };
        let rows = files.into_iter().map(|(key, value)| (key.into(), Row::unstored(Some(value.into())).checked()));
        let table = Arc::new(Self {
            home,
            filter,
            tenure,
            metrics,
            rows: Mutex::new(Rows::new(rows.collect())),
            loaded_from: RwLock::default(),
            is_suspect: AtomicBool::default(),
        });
        table.name_damage(&table.rows.lock().by_key);
        Ok(table)
    }

    fn name_damage(&self, rows: &ByKey) {
        for (key, _) in rows.iter().filter(|(_, row)| row.is_damaged) {
            tracing::warn!(record = &**key, "RecordDamaged: the record fails its checksum, and is not used");
            self.metrics.damage();
        }
    }

    /// Like [`Self::get`], for a value that is to be decoded.
    pub(crate) fn whole(&self, key: &str) -> Result<Option<Arc<[u8]>>, StoreError> {
        match self.rows.lock().by_key.get(key) {
            Some(row) if row.is_damaged => Err(StoreError::Damaged),
            row => Ok(row.and_then(|row| row.value.clone())),
        }
    }

    pub(super) fn last_revision(&self) -> u64 {
        self.rows.lock().last_revision
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        self.rows.lock().by_key.get(key)?.value.clone()
    }

    pub(super) fn in_doubt(&self, key: &str) -> bool {
        self.rows.lock().by_key.get(key).is_some_and(|row| row.in_doubt)
    }

    pub(crate) fn revision(&self, key: &str) -> u64 {
        self.rows.lock().by_key.get(key).map_or(0, |row| row.revision)
    }

    /// In the order of their writes, which is also their order in memory, so going through them all is quicker.
    pub(crate) fn keys(&self) -> Vec<Arc<str>> {
        let rows = self.rows.lock();
        let present = rows.by_key.iter().filter(|(_, row)| row.value.is_some());
        let mut keys = Vec::from_iter(present.map(|(key, row)| (row.revision, key)));
        keys.sort_unstable_by_key(|(revision, _)| *revision);
        keys.into_iter().map(|(_, key)| key.clone()).collect()
    }

    /// Forgets the names that were over at the last call already, and returns how many. NATS keeps them.
    pub(crate) fn retire(&self, is_needed: impl Fn(&str) -> bool) -> usize {
        self.rows.lock().retire(is_needed)
    }

    /// Writes or removes a value, if the row is as this table last saw it. An unchanged value costs nothing.
    pub(crate) async fn put(&self, key: &Arc<str>, value: Option<&[u8]>) -> Result<(), StoreError> {
        let known = self.rows.lock().by_key.get(key).cloned();
        let row = known.clone().unwrap_or_default();
        let unchanged = row.value.as_deref() == value && !row.in_doubt;
        let store = match &self.home {
            Home::Directory(_) if unchanged => return Ok(()),
            Home::Directory(directory) => {
                self.begin(key);
                directory.store(key, value).await?;
                self.set(key, value.map(|value| Row::unstored(Some(value.into()))));
                "state"
            }
            Home::Bucket { bus, stream, doubt } => {
                let _loaded =
                    self.loaded_from.try_read().ok().filter(|from| from.is_some()).ok_or(StoreError::Unloaded)?;
                if unchanged && (row.revision != 0 || value.is_none()) {
                    return Ok(());
                }
                // Boxed, since most passes write nothing and should not carry its state.
                Box::pin(self.write((bus, *stream, doubt), key, known, value)).await?;
                if *stream == Stream::Status { "status" } else { "state" }
            }
        };
        self.metrics.write(store);
        failpoint(store);
        Ok(())
    }

    /// Called before a write, since the pass may be dropped during it. An answer replaces the row.
    fn begin(&self, key: &Arc<str>) {
        self.rows.lock().by_key.entry(key.clone()).or_default().in_doubt = true;
    }

    fn set(&self, key: &Arc<str>, row: Option<Row>) {
        let mut rows = self.rows.lock();
        rows.last_revision = rows.last_revision.max(row.as_ref().map_or(0, |row| row.revision));
        match row {
            Some(row) => rows.by_key.insert(key.clone(), row),
            None => rows.by_key.remove(key),
        };
    }

    async fn write(
        &self,
        (bus, stream, doubt): (&Bus, Stream, &Notify),
        key: &Arc<str>,
        mut known: Option<Row>,
        value: Option<&[u8]>,
    ) -> Result<(), StoreError> {
        loop {
            if !self.tenure.holds() {
                return Err(StoreError::Deposed);
            }
            self.begin(key);
            let expected = known.as_ref().map_or(0, |row| row.revision);
            let found = match send(bus, stream, key, value, expected).await {
                Ok(revision) => {
                    self.set(key, Some(Row::stored(stream, revision, value)));
                    return Ok(());
                }
                Err(Error::Conflict) => bus.read(stream, key).await?,
                Err(error) => {
                    doubt.notify_one();
                    return Err(error.into());
                }
            };
            let found = found.map(|found| found_row(stream, &found));
            // A status with no trace may have been tidied away. Only a new listing can tell a stale read from a loss.
            if found.as_ref().map_or(stream != Stream::Status, |found| found.revision < expected || found.is_damaged) {
                self.is_suspect.store(true, Ordering::Relaxed);
                doubt.notify_one();
                return Err(StoreError::Changed);
            }
            let is_retired = known.is_none() && found.as_ref().is_some_and(|found| self.rows.lock().is_old_news(found));
            let row = match found {
                // The name is used again, and the plan was right to take it for free.
                Some(marker) if is_retired && marker.value.is_none() => {
                    self.set(key, Some(marker.clone()));
                    known = Some(marker);
                    continue;
                }
                // One that is not spent is a stale read, or was missing from the listing. The next write tells which.
                Some(mut found) if is_retired => {
                    found.in_doubt = !found.is_spent();
                    found
                }
                found => {
                    // With not even a delete marker, the bucket has lost the key; the value is still ours to keep.
                    let mut row = found.unwrap_or_else(|| {
                        doubt.notify_one();
                        Row::unstored(known.and_then(|row| row.value))
                    });
                    // A read that has not moved on is stale, and settles nothing.
                    row.in_doubt = row.revision <= expected;
                    row
                }
            };
            self.set(key, Some(row));
            return Err(StoreError::Changed);
        }
    }

    /// Reads the bucket anew, through the consumer `name`, and writes back what it has lost.
    pub(crate) async fn load(&self, name: &str) -> Result<(), Error> {
        let Home::Bucket { bus, stream, .. } = &self.home else { return Ok(()) };
        let mut loaded_from = self.loaded_from.write().await;
        let incarnation = bus.ensure(*stream).await?.id;

        // Only a whole listing replaces the rows. Equal values are shared, so two copies are never held.
        let mut fresh = ByKey::default();
        bus.replay(*stream, &self.filter, Consumer::Named(name), |stored| {
            let is_same = |row: &Row| {
                (row.revision, row.value.as_deref(), row.is_owed) == (stored.revision, stored.body.as_deref(), false)
            };
            match self.rows.lock().by_key.get_key_value(stored.key.as_str()).filter(|(_, row)| is_same(row)) {
                Some((key, row)) => fresh.insert(key.clone(), row.clone()),
                None => fresh.insert(stored.key.as_str().into(), found_row(*stream, &stored)),
            };
        })
        .await?;
        // A listing of the bucket's next life must not pass for this one's, where absent means removed.
        if bus.incarnation(*stream).await?.id != incarnation {
            return Err(Error::WatchBroken("the bucket was made anew"));
        }

        self.name_damage(&fresh);
        self.is_suspect.store(false, Ordering::Relaxed);

        let is_same_bucket = loaded_from.replace(incarnation) == Some(incarnation);
        let known = std::mem::replace(&mut *self.rows.lock(), Rows::new(fresh));
        if *stream == Stream::Status && (is_same_bucket || known.last_revision >= incarnation) {
            // Sequences may come again, so these wait for their passes, which know what the stream has.
            for (key, row) in known.by_key.into_iter().filter(|(_, row)| row.revision == 0 || !is_same_bucket) {
                if row.value.is_some() {
                    self.rows.lock().by_key.entry(key).or_insert_with(|| Row::unstored(row.value));
                }
            }
            return Ok(());
        }
        let lost = known.lost_from(&self.rows.lock().by_key, is_same_bucket);
        if !lost.is_empty() {
            tracing::warn!(count = lost.len(), bucket = stream.name(), "NATS has lost records; writing them back");
        }
        self.rows.lock().by_key.extend(lost.iter().cloned());
        let write_back = |(key, row): (Arc<str>, Row)| async move {
            let revision = send(bus, *stream, &key, row.value.as_deref(), row.revision).await?;
            self.set(&key, Some(Row::stored(*stream, revision, row.value.as_deref())));
            Ok(())
        };
        futures::stream::iter(lost).map(Ok).try_for_each_concurrent(WRITES_IN_FLIGHT, write_back).await
    }

    pub(crate) fn is_suspect(&self) -> bool {
        self.is_suspect.load(Ordering::Relaxed)
    }

    /// Whether the rows came from a bucket that no longer exists, or that has gone back since.
    pub(crate) async fn outlived_its_bucket(&self) -> Result<bool, Error> {
        let Home::Bucket { bus, stream, .. } = &self.home else { return Ok(false) };
        let Some(loaded_from) = *self.loaded_from.read().await else { return Ok(false) };
        let last_revision = self.last_revision();
        match bus.incarnation(*stream).await {
            Err(Error::NoStream) => Ok(true),
            found => found.map(|bucket| bucket.id != loaded_from || bucket.last_sequence < last_revision),
        }
    }

    /// Drops rows that another replica is now changing.
    pub(crate) async fn forget(&self) {
        *self.loaded_from.write().await = None;
        *self.rows.lock() = Rows::default();
    }
}

async fn send(bus: &Bus, stream: Stream, key: &str, value: Option<&[u8]>, expected: u64) -> Result<u64, Error> {
    match value {
        Some(value) => bus.write(stream, key, Bytes::copy_from_slice(value), Some(expected)).await,
        None => bus.erase(stream, key, expected).await,
    }
}

fn found_row(stream: Stream, found: &Stored) -> Row {
    let row = Row::stored(stream, found.revision, found.body.as_deref());
    if stream == Stream::Status { row } else { row.checked() }
}

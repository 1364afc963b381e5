//! A service's own keys in one bucket or directory, cached in memory.
//!
//! The cache is why a converged pass needs no read, and what is written back when NATS comes back empty or older.
//! Values stay encoded, which is several times smaller than decoded.

use std::sync::Arc;

use parking_lot::Mutex;
use pillion_bus::{Error, Stream};
use pillion_sys::failpoint;

use super::rows::{ByKey, Row, Rows};
use super::{Bucket, StateDir, StoreError};
use crate::metrics::Metrics;

pub(crate) enum Backend {
    Bucket(Bucket),
    Directory(Arc<StateDir>),
}

pub(crate) struct Table {
    backend: Backend,
    pub(crate) filter: String,
    metrics: Arc<Metrics>,
    rows: Mutex<Rows>,
}

impl Table {
    /// A directory is read at once. A bucket is read by [`Self::load`].
    pub(crate) fn open(backend: Backend, filter: String, metrics: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        let mut rows = ByKey::default();
        if let Backend::Directory(directory) = &backend {
            for (key, value) in directory.load(filter.trim_end_matches('>'))? {
                rows.insert(key.into(), Row::unstored(Some(value.into())).checked());
            }
        }
        let table = Self { backend, filter, metrics, rows: Mutex::new(Rows::new(rows)) };
        table.report_damage(&table.rows.lock().by_key);
        Ok(Arc::new(table))
    }

    fn report_damage(&self, rows: &ByKey) {
        for (key, _) in rows.iter().filter(|(_, row)| row.is_damaged) {
            tracing::warn!(record = &**key, "RecordDamaged: the record fails its checksum, and is not used");
            self.metrics.damage();
        }
    }

    /// Gets a value that is to be decoded, and fails if it is damaged.
    pub(crate) fn intact(&self, key: &str) -> Result<Option<Arc<[u8]>>, StoreError> {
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

    /// Lists the keys in the order of their writes. That is their order in memory, so going through them is quicker.
    pub(crate) fn keys(&self) -> Vec<Arc<str>> {
        self.keys_where(|_| true)
    }

    pub(crate) fn keys_where(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<Arc<str>> {
        let rows = self.rows.lock();
        let present = rows.by_key.iter().filter(|(_, row)| row.value.as_deref().is_some_and(&is_wanted));
        let mut keys = Vec::from_iter(present.map(|(key, row)| (row.revision, key)));
        keys.sort_unstable();
        keys.into_iter().map(|(_, key)| key.clone()).collect()
    }

    /// Forgets the names that were finished at the last call already, and returns how many. NATS keeps them.
    pub(crate) fn evict(&self, is_needed: impl Fn(&str) -> bool) -> usize {
        self.rows.lock().evict(is_needed)
    }

    /// Writes or removes a value, if the row is as this table last saw it. An unchanged value costs nothing.
    pub(crate) async fn put(&self, key: &Arc<str>, value: Option<&[u8]>) -> Result<(), StoreError> {
        let known = self.rows.lock().by_key.get(key).cloned();
        let row = known.clone().unwrap_or_default();
        let is_unchanged = row.value.as_deref() == value && !row.in_doubt;
        let store = match &self.backend {
            Backend::Directory(_) if is_unchanged => return Ok(()),
            Backend::Directory(directory) => {
                self.rows.lock().begin_write(key);
                directory.store(key, value).await?;
                match value {
                    Some(value) => self.rows.lock().set(key, Row::unstored(Some(value.into()))),
                    None => drop(self.rows.lock().by_key.remove(key)),
                }
                "state"
            }
            Backend::Bucket(bucket) => {
                let _loaded = bucket.keep_loaded()?;
                let is_in_bucket = row.revision != 0 || value.is_none();
                if is_unchanged && is_in_bucket {
                    return Ok(());
                }
                // The write is boxed, since most passes write nothing and should not carry its state.
                Box::pin(bucket.write(&self.rows, key, known, value)).await?;
                if bucket.stream == Stream::Status { "status" } else { "state" }
            }
        };
        self.metrics.write(store);
        failpoint(store);
        Ok(())
    }

    /// Reads the bucket anew, through the named consumer, and writes back what it has lost.
    pub(crate) async fn load(&self, consumer: &str) -> Result<(), Error> {
        let Backend::Bucket(bucket) = &self.backend else { return Ok(()) };
        bucket.load(&self.rows, &self.filter, consumer, |listing| self.report_damage(listing)).await
    }

    /// Says whether a write has found the bucket older than the rows.
    pub(crate) fn is_suspect(&self) -> bool {
        matches!(&self.backend, Backend::Bucket(bucket) if bucket.is_suspect())
    }

    /// Says whether the rows came from a bucket that no longer exists, or that has gone back since.
    pub(crate) async fn outlived_its_bucket(&self) -> Result<bool, Error> {
        let Backend::Bucket(bucket) = &self.backend else { return Ok(false) };
        bucket.is_behind(&self.rows).await
    }

    /// Drops rows that another replica is now changing.
    pub(crate) async fn forget(&self) {
        if let Backend::Bucket(bucket) = &self.backend {
            bucket.unload().await;
        }
        *self.rows.lock() = Rows::default();
    }
}

//! Stored values that belong to no single resource, such as who holds a volume.

use std::marker::PhantomData;
use std::sync::Arc;

use pillion_schemas::Fault;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{StoreError, Table, decode, encode};

/// Named values that are kept, and written back, like accepted specs.
///
/// Two passes must not change one name at once: take its lock in a [`pillion_sys::Locks`] first.
pub struct Store<T> {
    table: Arc<Table>,
    prefix: String,
    /// All that a cache holds can be found out again, so a damaged value counts as none.
    is_cache: bool,
    value: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned> Store<T> {
    pub(crate) fn new(table: Arc<Table>, prefix: String, is_cache: bool) -> Self {
        Self { table, prefix, is_cache, value: PhantomData }
    }

    /// Returns the value to plan from. If the last write got no answer, the known value is written again
    /// first: that either shuts the lost write out, or fails and shows that it landed.
    pub async fn settled(&self, name: &str) -> Result<Option<T>, Fault> {
        if self.in_doubt(name) {
            let key = self.key(name).into();
            self.table.put(&key, self.table.get(&key).as_deref()).await?;
        }
        self.get(name)
    }

    /// Says whether a write is under way, or got no answer.
    pub fn in_doubt(&self, name: &str) -> bool {
        self.table.in_doubt(&self.key(name))
    }

    /// Returns the last value known to be stored. It will do for a report.
    pub fn get(&self, name: &str) -> Result<Option<T>, Fault> {
        match self.read(name) {
            Err(StoreError::Damaged) if self.is_cache => Ok(None),
            read => Ok(read?),
        }
    }

    /// A damaged value is an error to read, until it is replaced or removed.
    pub fn is_damaged(&self, name: &str) -> bool {
        matches!(self.read(name), Err(StoreError::Damaged))
    }

    fn read(&self, name: &str) -> Result<Option<T>, StoreError> {
        self.table.intact(&self.key(name))?.map(|bytes| decode(&bytes)).transpose()
    }

    /// In a cluster, the revision rises with each write, unless NATS goes back in time.
    pub fn revision(&self, name: &str) -> u64 {
        self.table.revision(&self.key(name))
    }

    /// Returns the highest [revision](Self::revision) of any name, removed ones too.
    pub fn last_revision(&self) -> u64 {
        self.table.last_revision()
    }

    pub fn names(&self) -> Vec<String> {
        self.table.keys().iter().filter_map(|key| key.strip_prefix(&self.prefix)).map(Into::into).collect()
    }

    /// Stores or removes a value. After an error, it is not known which value is stored.
    pub async fn put(&self, name: &str, value: Option<&T>) -> Result<(), Fault> {
        let bytes = value.map(encode).transpose()?;
        Ok(self.table.put(&self.key(name).into(), bytes.as_deref()).await?)
    }

    fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }
}

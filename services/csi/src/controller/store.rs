//! Stores every volume's record, with an index that finds a node's volumes without reading them all.

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;

use parking_lot::Mutex;
use pillion_runtime::Store;
use pillion_schemas::{Fault, Key};

use crate::machine::VolumeRecord;

/// A record has the name of its `volume` resource. Whatever needs no index goes straight to the [`Store`].
pub(super) struct VolumeStore {
    records: Store<VolumeRecord>,
    /// The index names the records that may have each node. A name goes in before the write, which may land unanswered.
    by_node: Mutex<HashMap<String, BTreeMap<Box<str>, SeenAt>>>,
}

/// The record is known to have the node at this revision, so it need not be decoded again.
type SeenAt = Option<u64>;

impl Deref for VolumeStore {
    type Target = Store<VolumeRecord>;

    fn deref(&self) -> &Self::Target {
        &self.records
    }
}

impl VolumeStore {
    pub(super) fn new(records: Store<VolumeRecord>) -> Self {
        Self { records, by_node: Mutex::default() }
    }

    /// Call this whenever the records have been loaded.
    pub(super) fn reindex(&self) {
        self.by_node.lock().clear();
        self.all().for_each(|(name, record)| self.index(&name, &record, Some(self.revision(&name))));
    }

    fn index(&self, name: &str, record: &VolumeRecord, seen_at: SeenAt) {
        let mut by_node = self.by_node.lock();
        for node in record.nodes.keys() {
            by_node.entry(node.clone()).or_default().insert(name.into(), seen_at);
        }
    }

    /// Decodes the readable records one at a time, since they then take many times the room.
    pub(super) fn all(&self) -> impl Iterator<Item = (String, VolumeRecord)> {
        self.records.names().into_iter().filter_map(|name| self.get(&name).ok()?.map(|record| (name, record)))
    }

    /// Returns the names of the records that have the node, with their revisions.
    pub(super) fn on_node(&self, node: &str) -> BTreeMap<String, u64> {
        let (mut by_node, mut found) = (self.by_node.lock(), BTreeMap::new());
        let Some(names) = by_node.get_mut(node) else { return found };
        names.retain(|name, seen_at| {
            let revision = self.revision(name);
            let has_it = (revision != 0 && *seen_at == Some(revision))
                || self.get(name).is_ok_and(|record| record.is_some_and(|record| record.nodes.contains_key(node)));
            *seen_at = has_it.then_some(revision);
            if has_it {
                found.insert(name.to_string(), revision);
            }
            has_it || self.in_doubt(name)
        });
        if names.is_empty() {
            by_node.remove(node);
        }
        found
    }

    pub(super) fn has_hold(&self, name: &str, claim: &Key) -> Result<bool, Fault> {
        Ok(self.get(name)?.is_some_and(|record| record.of(claim).is_some()))
    }

    /// [`Store::settled`] may turn up another replica's write, which has to be indexed.
    pub(super) async fn settled(&self, name: &str) -> Result<Option<VolumeRecord>, Fault> {
        Ok(self.records.settled(name).await?.inspect(|record| self.index(name, record, Some(self.revision(name)))))
    }

    pub(super) async fn put(&self, name: &str, record: Option<&VolumeRecord>) -> Result<(), Fault> {
        record.inspect(|record| self.index(name, record, None));
        self.records.put(name, record).await
    }
}

//! Every volume's record of holds, which can also be found by node without reading them all.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use pillion_runtime::Store;
use pillion_schemas::Fault;

use crate::machine::Holds;

/// Records go by the `volume` resource's name.
pub(super) struct Book {
    ledger: Store<Holds>,
    /// For each node, the records that may have it. A name goes in before the write, which may land unanswered.
    by_node: Mutex<HashMap<String, BTreeMap<Box<str>, SeenAt>>>,
}

/// A revision of the record that is known to have the node, so that it need not be decoded again.
type SeenAt = Option<u64>;

impl Book {
    pub(super) fn new(ledger: Store<Holds>) -> Self {
        Self { ledger, by_node: Mutex::default() }
    }

    /// Call this whenever the records have been loaded.
    pub(super) fn reindex(&self) {
        self.by_node.lock().clear();
        self.all().for_each(|(name, holds)| self.index(&name, &holds, Some(self.revision(&name))));
    }

    fn index(&self, name: &str, holds: &Holds, seen_at: SeenAt) {
        let mut by_node = self.by_node.lock();
        for node in holds.nodes.keys() {
            match by_node.get_mut(node).and_then(|names| names.get_mut(name)) {
                Some(known) => *known = seen_at,
                None => drop(by_node.entry(node.clone()).or_default().insert(name.into(), seen_at)),
            }
        }
    }

    /// Every record that can be read, one at a time: decoded, they take many times the room.
    pub(super) fn all(&self) -> impl Iterator<Item = (String, Holds)> {
        self.ledger.names().into_iter().filter_map(|name| self.get(&name).ok()?.map(|holds| (name, holds)))
    }

    /// The names of the records that have the node, with their revisions.
    pub(super) fn on_node(&self, node: &str) -> BTreeMap<String, u64> {
        let (mut by_node, mut found) = (self.by_node.lock(), BTreeMap::new());
        let Some(names) = by_node.get_mut(node) else { return found };
        names.retain(|name, seen_at| {
            let revision = self.revision(name);
            let has_it = (revision != 0 && *seen_at == Some(revision))
                || self.get(name).is_ok_and(|holds| holds.is_some_and(|holds| holds.nodes.contains_key(node)));
            *seen_at = has_it.then_some(revision);
            found.extend(has_it.then(|| (name.to_string(), revision)));
            has_it || self.in_doubt(name)
        });
        if names.is_empty() {
            by_node.remove(node);
        }
        found
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.ledger.names()
    }

    pub(super) fn get(&self, name: &str) -> Result<Option<Holds>, Fault> {
        self.ledger.get(name)
    }

    /// See [`Store::settled`]. It may turn up another replica's write.
    pub(super) async fn settled(&self, name: &str) -> Result<Option<Holds>, Fault> {
        Ok(self.ledger.settled(name).await?.inspect(|holds| self.index(name, holds, Some(self.revision(name)))))
    }

    pub(super) fn in_doubt(&self, name: &str) -> bool {
        self.ledger.in_doubt(name)
    }

    pub(super) fn revision(&self, name: &str) -> u64 {
        self.ledger.revision(name)
    }

    pub(super) fn last_revision(&self) -> u64 {
        self.ledger.last_revision()
    }

    pub(super) async fn put(&self, name: &str, holds: Option<&Holds>) -> Result<(), Fault> {
        holds.inspect(|holds| self.index(name, holds, None));
        self.ledger.put(name, holds).await
    }
}

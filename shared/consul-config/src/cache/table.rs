//! What is known of the entries of one kind in one scope, from lists and from reads by name.

use std::collections::HashMap;

use pillion_consul::{Listing, PackedEntry};
use pillion_schemas::kinds::Tenancy;

use crate::address::qualified;

/// What is known of an entry apart from the lists.
enum NamedRead {
    /// A write may have landed, or may yet.
    InDoubt,
    At(u64, Option<PackedEntry>),
}

/// Each entry is under its [`slot`].
#[derive(Default)]
pub(super) struct Table {
    /// The index is `None` while the query fails, and then nothing here can be trusted.
    pub(super) index: Option<u64>,
    /// Whether Consul has said that it left some entries out of the list.
    pub(super) is_filtered: bool,
    listed: HashMap<Box<str>, PackedEntry>,
    reads: HashMap<Box<str>, NamedRead>,
}

pub(super) fn slot(namespace: Option<&str>, name: &str) -> String {
    qualified(&Tenancy::new(None, namespace), name)
}

impl Table {
    /// Returns the entry or its absence, if either is known for certain.
    pub(super) fn get(&self, slot: &str) -> Option<Option<&PackedEntry>> {
        match (self.reads.get(slot), self.latest(slot), self.index?) {
            (Some(NamedRead::InDoubt), ..) | (None, None, _) => None,
            (Some(NamedRead::At(_, Some(_))), None, _) => None,
            (_, latest, _) => Some(latest),
        }
    }

    /// Returns the newest copy that was seen, unless the entry was seen to be gone since.
    pub(super) fn latest(&self, slot: &str) -> Option<&PackedEntry> {
        match self.reads.get(slot) {
            // At one index, a list can lack the entry only because its token could not read it.
            Some(NamedRead::At(read_at, entry)) if *read_at >= self.index.unwrap_or(0) => entry.as_ref(),
            _ => self.listed.get(slot),
        }
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = &str> {
        let unlisted = self.reads.keys().filter(|slot| !self.listed.contains_key(*slot));
        self.listed.keys().chain(unlisted).map(|slot| &**slot)
    }

    pub(super) fn add_read(&mut self, slot: &str, index: u64, entry: Option<PackedEntry>) {
        let is_overtaken = matches!(self.reads.get(slot), Some(NamedRead::At(known, _)) if *known > index);
        if !is_overtaken {
            self.reads.insert(slot.into(), NamedRead::At(index, entry));
        }
    }

    pub(super) fn put_in_doubt(&mut self, slot: &str) {
        self.reads.insert(slot.into(), NamedRead::InDoubt);
    }

    pub(super) fn forget_absence(&mut self, slot: &str) {
        if !self.listed.contains_key(slot) && matches!(self.reads.get(slot), Some(NamedRead::At(_, None))) {
            self.reads.remove(slot);
        }
    }

    /// Returns the slots that were read or written, whose changes no later list would show.
    pub(super) fn distrust(&mut self) -> impl Iterator<Item = Box<str>> {
        self.index = None;
        self.reads.drain().map(|(slot, _)| slot)
    }

    /// Returns the slots that have changed.
    pub(super) fn replace_list(&mut self, scope: &Tenancy, listing: Listing<PackedEntry>) -> Vec<Box<str>> {
        let Listing { entries, index, is_filtered } = listing;
        let mut changed = Vec::new();
        let mut old = std::mem::replace(&mut self.listed, HashMap::with_capacity(entries.len()));
        for entry in entries {
            let Some((name, answered)) = entry.name_and_tenancy() else { continue };
            let slot: Box<str> = slot(scope.namespace.as_ref().and(answered.namespace.as_deref()), &name).into();
            // Keeping the old copy lets the whole new list be freed in one piece.
            let unchanged = old.remove_entry(&slot).filter(|(_, known)| *known == entry);
            changed.extend(unchanged.is_none().then(|| slot.clone()));
            let (slot, entry) = unchanged.unwrap_or((slot, entry));
            self.listed.insert(slot, entry);
        }
        for slot in old.into_keys() {
            // Whoever deleted the entry may have tried this already, while it was still listed, and will not again.
            self.forget_absence(&slot);
            changed.push(slot);
        }
        self.reads.retain(|slot, read| match read {
            NamedRead::At(read_at, entry) if *read_at <= index => {
                let is_listed = self.listed.contains_key(slot);
                // An entry that was read and is not listed was made and removed between two lists.
                if entry.is_some() && !is_listed {
                    changed.push(slot.clone());
                }
                entry.is_none() && !is_listed
            }
            _ => true,
        });
        self.reads.shrink_to(self.reads.len() * 2);
        (self.index, self.is_filtered) = (Some(index), is_filtered);
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_list(table: &mut Table, index: u64, names: &[&str]) {
        let entry =
            |name| serde_json::from_str(&format!(r#"{{"Kind": "ingress-gateway", "Name": "{name}"}}"#)).unwrap();
        let listing = Listing { entries: names.iter().map(entry).collect(), index, is_filtered: false };
        table.replace_list(&Tenancy::default(), listing);
    }

    #[test]
    fn nothing_is_kept_of_a_deleted_entry_however_late_the_list_is() {
        let mut table = Table::default();
        take_list(&mut table, 1, &["edge"]);
        table.add_read("edge", 3, None);
        table.forget_absence("edge");
        assert!(matches!(table.get("edge"), Some(None)), "the old list must not bring it back");
        take_list(&mut table, 2, &[]);
        take_list(&mut table, 3, &[]);
        assert_eq!(table.slots().count(), 0);
    }

    #[test]
    fn an_absence_that_is_still_wanted_outlasts_the_lists() {
        let mut table = Table::default();
        table.add_read("edge", 1, None);
        take_list(&mut table, 2, &["other"]);
        assert!(matches!(table.get("edge"), Some(None)));
    }
}

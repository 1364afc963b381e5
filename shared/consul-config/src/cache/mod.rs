//! A cache of Consul's entries, kept current by one blocking query for each kind, however many entries there are.
//!
//! A list has only what the token may read, so it never shows that an entry is absent. Only a read by name does, and
//! that answer is kept until a list says otherwise. Entries that are addressed with a namespace share one more query for
//! each kind and partition.

mod follow;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_consul::{ConfigEntry, Consul, Listing, PackedEntry};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::{Fault, Segment};
use tokio::sync::Notify;

use follow::Query;
pub use follow::{CacheEvent, Coverage, Freshness};
use table::{Table, slot};

use crate::address::{Address, ImpliedTenancy, list_scope};

pub struct Cache {
    /// This client sends the program's own namespace and partition.
    pub consul: Consul,
    /// The primary datacenter, which every call names.
    pub primary: Segment,
    /// The key is a kind and a [`list_scope`].
    tables: Mutex<HashMap<(String, Tenancy), Table>>,
    queries: Mutex<BTreeMap<(String, Tenancy), Arc<Query>>>,
    query_added: Notify,
    chosen: Mutex<Tenancy>,
}

impl Cache {
    pub fn new(consul: Consul, primary: Segment) -> Self {
        let (tables, queries, query_added, chosen) = Default::default();
        Self { consul, primary, tables, queries, query_added, chosen }
    }

    pub fn implied_tenancy(&self) -> ImpliedTenancy {
        ImpliedTenancy { flags: self.consul.tenancy().clone(), chosen: self.chosen.lock().clone() }
    }

    /// Learns, from where an entry turned out to be, what Consul chooses for whatever was not sent.
    fn learn_tenancy(&self, kind: &str, sent: &Tenancy, entry: Option<&PackedEntry>) {
        let Some((_, answered)) = entry.and_then(PackedEntry::name_and_tenancy) else { return };
        let mut chosen = self.chosen.lock();
        if sent.partition.is_none() && answered.partition.is_some() {
            chosen.partition = answered.partition;
        }
        if sent.namespace.is_none() && answered.namespace.is_some() && !EntryKind::of(kind).is_partition_wide() {
            chosen.namespace = answered.namespace;
        }
    }

    fn with_table<T>(&self, kind: &str, tenancy: &Tenancy, work: impl FnOnce(&mut Table) -> T) -> T {
        work(self.tables.lock().entry((kind.into(), list_scope(tenancy))).or_default())
    }

    fn with_slot<T>(&self, address: &Address, work: impl FnOnce(&mut Table, &str) -> T) -> T {
        let slot = slot(address.tenancy.namespace.as_deref(), &address.name);
        self.with_table(&address.kind, &address.tenancy, |table| work(table, &slot))
    }

    /// Returns the entry or its absence, if either is known for certain.
    pub fn get(&self, address: &Address) -> Option<Option<ConfigEntry>> {
        self.with_slot(address, |table, slot| match table.get(slot)? {
            Some(entry) => entry.unpack(&address.tenancy).map(Some),
            None => Some(None),
        })
    }

    /// Returns the newest copy that was seen, unless the entry was seen to be gone since.
    pub fn latest(&self, address: &Address) -> Option<ConfigEntry> {
        self.with_slot(address, |table, slot| table.latest(slot)?.unpack(&address.tenancy))
    }

    /// Finds the entries of a kind whose JSON has `text` in it.
    pub fn search(&self, kind: &str, scope: &Tenancy, text: &str) -> Vec<ConfigEntry> {
        self.with_table(kind, scope, |table| {
            let entries = table.slots().filter_map(|slot| Some((slot, table.latest(slot)?)));
            let found = BTreeMap::from_iter(entries.filter(|(_, entry)| entry.text().contains(text)));
            found.into_values().filter_map(|entry| entry.unpack(scope)).collect()
        })
    }

    /// Asks Consul for an entry, and keeps the answer.
    pub async fn read(&self, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        let Address { kind, tenancy, name } = address;
        let (packed, index) = self.consul.within(tenancy).packed_entry(self.primary.as_str(), kind, name).await?;
        self.learn_tenancy(kind, tenancy, packed.as_ref());
        let entry = packed.as_ref().map(|packed| self.consul.unpack(packed, tenancy)).transpose()?;
        self.with_slot(address, |table, slot| table.add_read(slot, index, packed));
        // A list is followed only after a read in it has worked, so that one which Consul refuses is not polled.
        self.query(kind, tenancy);
        Ok(entry)
    }

    /// Asks Consul for the entries that the token may read, and parses one at a time. The answer is not kept.
    pub async fn scan(&self, kind: &str, scope: &Tenancy) -> Result<impl Iterator<Item = ConfigEntry> + use<>, Fault> {
        let (listing, scope) = (self.list_packed(kind, scope, 0).await?, scope.clone());
        Ok(listing.entries.into_iter().filter_map(move |packed| packed.unpack(&scope)))
    }

    async fn list_packed(&self, kind: &str, scope: &Tenancy, after: u64) -> Result<Listing<PackedEntry>, Fault> {
        let listing = self.consul.within(scope).follow_config(self.primary.as_str(), kind, after).await?;
        self.learn_tenancy(kind, scope, listing.entries.first());
        Ok(listing)
    }

    /// Has Consul judge the entry by itself, and the token's right to write it.
    pub async fn check(&self, entry: &ConfigEntry) -> Result<(), Fault> {
        self.consul.check_config_entry(self.primary.as_str(), entry).await
    }

    /// Returns whether the entry was still at its index, and so was written.
    pub async fn write(&self, entry: &ConfigEntry) -> Result<bool, Fault> {
        self.with_slot(&Address::of(entry), Table::put_in_doubt);
        self.consul.write_config_entry(self.primary.as_str(), entry).await
    }

    pub async fn delete(&self, entry: &ConfigEntry) -> Result<(), Fault> {
        self.with_slot(&Address::of(entry), Table::put_in_doubt);
        self.consul.delete_config_entry(self.primary.as_str(), entry).await
    }

    /// Forgets that an entry is absent, once nobody will ask again. No list would ever drop that answer.
    pub fn evict(&self, address: &Address) {
        self.with_slot(address, Table::forget_absence);
    }

    pub fn clear(&self) {
        self.tables.lock().clear();
        self.queries.lock().clear();
    }
}

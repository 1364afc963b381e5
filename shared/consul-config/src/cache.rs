//! A cache of Consul's entries, kept current by one blocking query for each kind, however many entries there are.
//!
//! A list has only what the token may read, so it never shows that an entry is absent. Only a read by name does, and
//! that answer is kept until a list says otherwise. Entries that are addressed with a namespace share one more query for
//! each kind and partition.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use pillion_consul::{ConfigEntry, Consul, Listing, PackedEntry};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Segment};
use tokio::sync::Notify;

use crate::address::{Address, ImpliedTenancy, list_scope, qualified};
use crate::defaults::PROXY_DEFAULTS;

/// The least time between two queries for one kind. A write to any entry ends every query, each with a whole list.
const PAUSE: Duration = Duration::from_millis(200);

pub enum CacheEvent<'a> {
    /// An entry with this name, which is in lower case, may have changed in some namespace.
    Changed { kind: &'a str, name: &'a str },
    /// Nothing that the cache has answered so far can be trusted.
    Invalidated,
}

/// What is known of an entry apart from the lists.
enum NamedRead {
    /// A write may have landed, or may yet.
    InDoubt,
    At(u64, Option<Box<ConfigEntry>>),
}

/// The entries of one kind in one scope, each under its [`slot`].
#[derive(Default)]
struct Table {
    /// The index is `None` while the query fails, and then nothing here can be trusted.
    index: Option<u64>,
    listed: HashMap<Box<str>, PackedEntry>,
    reads: HashMap<String, NamedRead>,
}

pub struct Cache {
    /// This client sends the program's own namespace and partition.
    pub consul: Consul,
    /// The primary datacenter, which every call names.
    pub primary: Segment,
    /// The key is a kind and a [`list_scope`].
    tables: Mutex<HashMap<(String, Tenancy), Table>>,
    /// A scope is followed only after a read in it has worked, so that one which Consul refuses is not polled.
    scopes: Mutex<BTreeSet<Tenancy>>,
    scope_added: Notify,
    chosen: Mutex<Tenancy>,
}

/// An entry's key in the table of its scope.
fn slot(namespace: Option<&str>, name: &str) -> String {
    qualified(&Tenancy::new(None, namespace), name)
}

impl Cache {
    pub fn new(consul: Consul, primary: Segment) -> Self {
        let scopes = Mutex::new([list_scope(consul.tenancy())].into());
        Self { consul, primary, scopes, tables: Mutex::default(), scope_added: Notify::new(), chosen: Mutex::default() }
    }

    pub fn implied_tenancy(&self) -> ImpliedTenancy {
        ImpliedTenancy { flags: self.consul.tenancy().clone(), chosen: self.chosen.lock().clone() }
    }

    /// Learns, from where an entry turned out to be, what Consul chooses for whatever was not sent.
    fn learn_tenancy(&self, kind: &str, sent: &Tenancy, answered: Tenancy) {
        let mut chosen = self.chosen.lock();
        if sent.partition.is_none() {
            chosen.partition = answered.partition;
        }
        if sent.namespace.is_none() && kind != PROXY_DEFAULTS {
            chosen.namespace = answered.namespace;
        }
    }

    fn with_table<T>(&self, kind: &str, tenancy: &Tenancy, work: impl FnOnce(&mut Table) -> T) -> T {
        work(self.tables.lock().entry((kind.into(), list_scope(tenancy))).or_default())
    }

    fn with_slot<T>(&self, kind: &str, address: &Address, work: impl FnOnce(&mut Table, String) -> T) -> T {
        let slot = slot(address.tenancy.namespace.as_deref(), &address.name);
        self.with_table(kind, &address.tenancy, |table| work(table, slot))
    }

    /// Returns the index of the last list of `kind`. It rises with each write to any entry.
    pub fn index(&self, kind: &str) -> u64 {
        self.with_table(kind, self.consul.tenancy(), |table| table.index.unwrap_or(0))
    }

    /// Returns the entry or its absence, if either is known.
    pub fn get(&self, kind: &str, address: &Address) -> Option<Option<ConfigEntry>> {
        self.with_slot(kind, address, |table, slot| {
            match (table.reads.get(&slot), table.listed.get(&*slot), table.index?) {
                (Some(NamedRead::InDoubt), ..) => None,
                (Some(NamedRead::At(read_at, entry)), _, index) if *read_at > index => Some(entry.as_deref().cloned()),
                (Some(NamedRead::At(_, None)), None, _) => Some(None),
                (_, listed, _) => listed?.unpack(&address.tenancy).map(Some),
            }
        })
    }

    /// Asks Consul for an entry of a kind that is followed, and keeps the answer.
    pub async fn read(&self, kind: &str, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        let Address { tenancy, name } = address;
        let (entry, index) = self.consul.within(tenancy).config_entry(self.primary.as_str(), kind, name).await?;
        if let Some(entry) = &entry {
            self.learn_tenancy(kind, tenancy, Tenancy::of(&entry.fields));
        }
        let read = NamedRead::At(index, entry.clone().map(Box::new));
        self.with_slot(kind, address, |table, slot| table.reads.insert(slot, read));
        if self.scopes.lock().insert(list_scope(tenancy)) {
            self.scope_added.notify_one();
        }
        Ok(entry)
    }

    /// Asks Consul for an entry of a kind that is not followed, so the answer is not kept.
    pub async fn read_uncached(&self, kind: &str, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        Ok(self.consul.within(&address.tenancy).config_entry(self.primary.as_str(), kind, &address.name).await?.0)
    }

    /// Asks Consul for the entries that the token may read.
    pub async fn list(&self, kind: &str, scope: &Tenancy) -> Result<Listing, Fault> {
        self.consul.within(scope).config_entries(self.primary.as_str(), kind).await
    }

    /// Does what [`Self::list`] does in less memory, by parsing one entry at a time.
    pub async fn scan(&self, kind: &str, scope: &Tenancy) -> Result<impl Iterator<Item = ConfigEntry> + use<>, Fault> {
        let (listing, scope) = (self.list_packed(kind, scope, 0).await?, scope.clone());
        Ok(listing.entries.into_iter().filter_map(move |packed| packed.unpack(&scope)))
    }

    async fn list_packed(&self, kind: &str, scope: &Tenancy, after: u64) -> Result<Listing<PackedEntry>, Fault> {
        let listing = self.consul.within(scope).follow_config(self.primary.as_str(), kind, after).await?;
        if let Some((_, answered)) = listing.entries.first().and_then(PackedEntry::name_and_tenancy) {
            self.learn_tenancy(kind, scope, answered);
        }
        Ok(listing)
    }

    /// Has Consul judge the entry, and the token's right to write it. Nothing is written: no entry has the index 1.
    pub async fn check(&self, entry: &ConfigEntry) -> Result<(), Fault> {
        self.consul.check_config_entry(self.primary.as_str(), entry).await
    }

    /// Returns whether the entry was still at its index, and so was written.
    pub async fn write(&self, entry: &ConfigEntry) -> Result<bool, Fault> {
        self.invalidate(entry);
        self.consul.write_config_entry(self.primary.as_str(), entry).await
    }

    pub async fn delete(&self, entry: &ConfigEntry) -> Result<(), Fault> {
        self.invalidate(entry);
        self.consul.delete_config_entry(self.primary.as_str(), entry).await
    }

    fn invalidate(&self, entry: &ConfigEntry) {
        self.with_slot(&entry.kind, &Address::of(entry), |table, slot| table.reads.insert(slot, NamedRead::InDoubt));
    }

    /// Forgets that an entry is absent, once nobody will ask again. No list would ever drop that answer.
    pub fn evict(&self, kind: &str, address: &Address) {
        self.with_slot(kind, address, |table, slot| {
            if !table.listed.contains_key(&*slot) && matches!(table.reads.get(&slot), Some(NamedRead::At(_, None))) {
                table.reads.remove(&slot);
            }
        });
    }

    pub fn clear(&self) {
        self.tables.lock().clear();
    }

    /// Runs the blocking queries for `kinds`, in every scope that has been read.
    pub async fn follow(&self, kinds: &[&str], notify: impl Fn(CacheEvent)) -> Infallible {
        let (mut followed, mut queries) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let scopes = self.scopes.lock().clone();
            for scope in scopes.difference(&followed) {
                queries.extend(kinds.iter().map(|kind| self.follow_kind(kind, scope.clone(), &notify)));
            }
            followed = scopes;
            tokio::select! {
                Some(never) = queries.next() => return never,
                () = self.scope_added.notified() => {}
            }
        }
    }

    async fn follow_kind(&self, kind: &str, scope: Tenancy, notify: &impl Fn(CacheEvent)) -> Infallible {
        let (mut index, mut failures) = (0, 0_u32);
        // This also keeps the slots that were read or written before a failure, whose changes no list would show.
        let mut changed: Vec<String> = Vec::new();
        // A query blocks only right after an answer. If indexes began again in a pause, it would wait for one far ahead.
        let mut may_block = false;
        loop {
            let (began, blocks) = (Instant::now(), std::mem::take(&mut may_block));
            match self.list_packed(kind, &scope, if blocks { index } else { 0 }).await {
                Ok(listing) => {
                    // After a restore, or a dev agent's restart, indexes begin again.
                    if listing.index < index || failures > 1 {
                        self.with_table(kind, &scope, std::mem::take);
                        notify(CacheEvent::Invalidated);
                    }
                    may_block = listing.index.max(1) == index && (!blocks || began.elapsed() >= PAUSE);
                    (index, failures) = (listing.index.max(1), 0);
                    changed.extend(self.with_table(kind, &scope, |table| table.replace_list(&scope, listing)));
                    for slot in std::mem::take(&mut changed) {
                        notify(CacheEvent::Changed { kind, name: Tenancy::split(&slot).1 });
                    }
                }
                Err(fault) => {
                    tracing::debug!(%fault, "the query for {kind} has failed");
                    failures = failures.saturating_add(1);
                    self.with_table(kind, &scope, |table| {
                        table.index = None;
                        changed.extend(table.reads.drain().map(|(slot, _)| slot));
                    });
                    // One failure may be a dropped connection. The next query does not block, so it tells at once.
                    if failures == 2 {
                        notify(CacheEvent::Invalidated);
                    }
                }
            }
            if !may_block {
                tokio::time::sleep((PAUSE * failures.clamp(1, 10)).saturating_sub(began.elapsed())).await;
            }
        }
    }
}

impl Table {
    /// Returns the slots that have changed.
    fn replace_list(&mut self, scope: &Tenancy, Listing { entries, index, .. }: Listing<PackedEntry>) -> Vec<String> {
        let mut changed = Vec::new();
        let mut old = std::mem::replace(&mut self.listed, HashMap::with_capacity(entries.len()));
        for entry in entries {
            let Some((name, answered)) = entry.name_and_tenancy() else { continue };
            let slot = slot(scope.namespace.as_ref().and(answered.namespace.as_deref()), &name);
            if old.remove(&*slot).as_ref() != Some(&entry) {
                changed.push(slot.clone());
            }
            self.listed.insert(slot.into(), entry);
        }
        changed.extend(old.into_keys().map(String::from));
        self.reads.retain(|slot, read| match read {
            NamedRead::At(read_at, entry) if *read_at <= index => {
                let is_listed = self.listed.contains_key(slot.as_str());
                // An entry that was read and is not listed was made and removed between two lists.
                if entry.is_some() && !is_listed {
                    changed.push(slot.clone());
                }
                entry.is_none() && !is_listed
            }
            _ => true,
        });
        self.index = Some(index);
        changed
    }
}

//! Consul's entries, kept current by one blocking query for each kind, however many entries there are.
//!
//! A list has only what the token may read, so it never shows that an entry is absent. Only a read
//! by name does, and that answer is kept until a list says otherwise.
//!
//! Entries that are addressed with a namespace share one more query for each kind and partition.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use pillion_consul::{ConfigEntry, Consul, Listing, PackedEntry};
use pillion_runtime::{Waiters, Waker};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::{Fault, Segment};
use tokio::sync::Notify;

use crate::address::{Address, Fallback, qualified};
use crate::entries::{DEFAULTS, PROXY_DEFAULTS};

const KINDS: [&str; 3] = [ENTRY_KIND, DEFAULTS, PROXY_DEFAULTS];
/// Between two queries for one kind. Any write to any entry ends all three, with a whole list each.
const PAUSE: Duration = Duration::from_millis(200);

enum Read {
    /// A write may have landed, or may yet.
    InDoubt,
    At(u64, Option<Box<ConfigEntry>>),
}

/// What one query lists, by [`slot`].
#[derive(Default)]
struct Shelf {
    /// `None` while the query fails, and so nothing here can be trusted.
    index: Option<u64>,
    listed: HashMap<Box<str>, PackedEntry>,
    read: HashMap<String, Read>,
}

pub(crate) struct Mirror {
    /// It has the writer's own namespace and partition.
    consul: Consul,
    pub(crate) primary: Segment,
    /// By kind and [`scope`].
    shelves: Mutex<HashMap<(String, Tenancy), Shelf>>,
    /// The scopes to follow. One is added only after a read in it has worked, so a refused one is not polled.
    scopes: Mutex<BTreeSet<Tenancy>>,
    scope_added: Notify,
    chosen: Mutex<Tenancy>,
    waiters: Waiters,
}

/// A topic leaves out the namespace, so that a change under one address wakes those who use another.
fn topic(kind: &str, name: &str) -> String {
    format!("{kind} {}", fold_name(name))
}

/// What to send to get a list that covers `tenancy`.
pub(crate) fn scope(tenancy: &Tenancy) -> Tenancy {
    Tenancy::new(tenancy.partition.as_deref(), tenancy.namespace.as_ref().map(|_| Listing::ALL_NAMESPACES))
}

/// An entry's key in the list of its scope.
fn slot(namespace: Option<&str>, name: &str) -> String {
    qualified(&Tenancy::new(None, namespace), name)
}

impl Mirror {
    pub(crate) fn new(consul: Consul, primary: Segment) -> Self {
        let scopes = Mutex::new([scope(consul.tenancy())].into());
        let (shelves, scope_added, chosen, waiters) = Default::default();
        Self { consul, primary, shelves, scopes, scope_added, chosen, waiters }
    }

    pub(crate) fn fallback(&self) -> Fallback {
        Fallback { flags: self.consul.tenancy().clone(), chosen: self.chosen.lock().clone() }
    }

    /// Learns from where an entry turned out to be what Consul chooses for whatever was not sent.
    fn learn(&self, kind: &str, sent: &Tenancy, answered: Tenancy) {
        let mut chosen = self.chosen.lock();
        if sent.partition.is_none() {
            chosen.partition = answered.partition;
        }
        if sent.namespace.is_none() && kind != PROXY_DEFAULTS {
            chosen.namespace = answered.namespace;
        }
    }

    fn shelf<T>(&self, kind: &str, tenancy: &Tenancy, work: impl FnOnce(&mut Shelf) -> T) -> T {
        work(self.shelves.lock().entry((kind.into(), scope(tenancy))).or_default())
    }

    fn at<T>(&self, kind: &str, address: &Address, work: impl FnOnce(&mut Shelf, String) -> T) -> T {
        let slot = slot(address.tenancy.namespace.as_deref(), &address.name);
        self.shelf(kind, &address.tenancy, |shelf| work(shelf, slot))
    }

    /// Call this before reading the entry.
    pub(crate) fn wake_on(&self, kind: &str, name: &str, waker: &Waker) {
        self.waiters.add(&topic(kind, name), waker);
    }

    /// It rises with each write to any entry.
    pub(crate) fn index(&self) -> u64 {
        self.shelf(ENTRY_KIND, self.consul.tenancy(), |shelf| shelf.index.unwrap_or(0))
    }

    /// The entry or its absence, if either is known.
    pub(crate) fn known(&self, kind: &str, address: &Address) -> Option<Option<ConfigEntry>> {
        self.at(kind, address, |shelf, slot| match (shelf.read.get(&slot), shelf.listed.get(&*slot), shelf.index?) {
            (Some(Read::InDoubt), ..) => None,
            (Some(Read::At(at, entry)), _, index) if *at > index => Some(entry.as_deref().cloned()),
            (Some(Read::At(_, None)), None, _) => Some(None),
            (_, listed, _) => listed?.unpack(&address.tenancy).map(Some),
        })
    }

    pub(crate) async fn read(&self, kind: &str, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        let Address { tenancy, name } = address;
        let (entry, index) = self.consul.within(tenancy).config_entry(self.primary.as_str(), kind, name).await?;
        if let Some(entry) = &entry {
            self.learn(kind, tenancy, Tenancy::of(&entry.fields));
        }
        self.at(kind, address, |shelf, slot| shelf.read.insert(slot, Read::At(index, entry.clone().map(Box::new))));
        if self.scopes.lock().insert(scope(tenancy)) {
            self.scope_added.notify_one();
        }
        Ok(entry)
    }

    /// Those that the token may read, as they are now.
    pub(crate) async fn list(&self, kind: &str, scope: &Tenancy) -> Result<Listing, Fault> {
        self.consul.within(scope).config_entries(self.primary.as_str(), kind).await
    }

    /// Like [`Self::list`], parsing one entry at a time.
    pub(crate) async fn scan(
        &self,
        kind: &str,
        scope: &Tenancy,
    ) -> Result<impl Iterator<Item = ConfigEntry> + use<>, Fault> {
        let entries = self.consul.within(scope).follow_config(self.primary.as_str(), kind, 0).await?.entries;
        if let Some((_, answered)) = entries.first().and_then(PackedEntry::name_and_tenancy) {
            self.learn(kind, scope, answered);
        }
        let scope = scope.clone();
        Ok(entries.into_iter().filter_map(move |packed| packed.unpack(&scope)))
    }

    /// For a kind that is not followed.
    pub(crate) async fn read_once(&self, kind: &str, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        Ok(self.consul.within(&address.tenancy).config_entry(self.primary.as_str(), kind, &address.name).await?.0)
    }

    /// Whether the agent says that it is the open-source build. The token may not be allowed to ask.
    pub(crate) async fn is_open_source(&self) -> bool {
        self.consul.agent().await.is_ok_and(|agent| !agent.version.contains("+ent"))
    }

    pub(crate) async fn check(&self, entry: &ConfigEntry) -> Result<(), Fault> {
        self.consul.check_config_entry(self.primary.as_str(), entry).await
    }

    /// Returns whether the entry was still at its index.
    pub(crate) async fn write(&self, entry: &ConfigEntry) -> Result<bool, Fault> {
        self.doubt(entry);
        self.consul.write_config_entry(self.primary.as_str(), entry).await
    }

    pub(crate) async fn delete(&self, entry: &ConfigEntry) -> Result<(), Fault> {
        self.doubt(entry);
        self.consul.delete_config_entry(self.primary.as_str(), entry).await
    }

    fn doubt(&self, entry: &ConfigEntry) {
        self.at(&entry.kind, &Address::of(entry), |shelf, slot| shelf.read.insert(slot, Read::InDoubt));
    }

    pub(crate) fn stop_waking(&self, kind: &str, name: &str, waker: &Waker) {
        self.waiters.remove(&topic(kind, name), waker);
    }

    /// Drops what was kept about an address that a resource has no more use for.
    pub(crate) fn forget(&self, kind: &str, address: &Address) {
        self.at(kind, address, |shelf, slot| {
            if !shelf.listed.contains_key(&*slot) && matches!(shelf.read.get(&slot), Some(Read::At(_, None))) {
                shelf.read.remove(&slot);
            }
        });
    }

    pub(crate) fn clear(&self) {
        self.shelves.lock().clear();
    }

    /// Runs the queries. `wake_all` is called when what was known turns out to be worthless.
    pub(crate) async fn follow(&self, wake_all: impl Fn()) -> Infallible {
        let (mut followed, mut queries) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let scopes = self.scopes.lock().clone();
            for scope in scopes.difference(&followed) {
                queries.extend(KINDS.map(|kind| self.follow_kind(kind, scope.clone(), &wake_all)));
            }
            followed = scopes;
            tokio::select! {
                Some(never) = queries.next() => return never,
                () = self.scope_added.notified() => {}
            }
        }
    }

    async fn follow_kind(&self, kind: &str, scope: Tenancy, wake_all: &impl Fn()) -> Infallible {
        let consul = self.consul.within(&scope);
        let (mut index, mut failures) = (0, 0_u32);
        // Read or written since the last list, so no comparison of lists shows what became of them.
        let mut unlisted = Vec::new();
        // Only right after an answer: if indexes began again during a pause, it would wait for one far ahead.
        let mut may_block = false;
        loop {
            let (began, blocks) = (Instant::now(), std::mem::take(&mut may_block));
            match consul.follow_config(self.primary.as_str(), kind, if blocks { index } else { 0 }).await {
                Ok(listing) => {
                    // After a restore, or a dev agent's restart, indexes begin again.
                    if listing.index < index || failures > 1 {
                        self.shelf(kind, &scope, std::mem::take);
                        wake_all();
                    }
                    may_block = listing.index.max(1) == index && (!blocks || began.elapsed() >= PAUSE);
                    (index, failures) = (listing.index.max(1), 0);
                    self.take(kind, &scope, listing);
                    unlisted.drain(..).for_each(|slot: String| self.wake(kind, &slot));
                }
                // A dropped connection alone is no news. The next query does not block, so it tells at once.
                Err(fault) => {
                    tracing::debug!(%fault, "the query for {kind} has failed");
                    failures = failures.saturating_add(1);
                    self.shelf(kind, &scope, |shelf| {
                        shelf.index = None;
                        unlisted.extend(shelf.read.drain().map(|(slot, _)| slot));
                    });
                    if failures == 2 {
                        wake_all();
                    }
                }
            }
            if !may_block {
                tokio::time::sleep((PAUSE * failures.clamp(1, 10)).saturating_sub(began.elapsed())).await;
            }
        }
    }

    fn wake(&self, kind: &str, slot: &str) {
        self.waiters.wake(&topic(kind, Tenancy::split(slot).1));
    }

    fn take(&self, kind: &str, scope: &Tenancy, Listing { entries, index, .. }: Listing<PackedEntry>) {
        if let Some((_, answered)) = entries.first().and_then(PackedEntry::name_and_tenancy) {
            self.learn(kind, scope, answered);
        }
        let with_slot = |entry: PackedEntry| {
            let (name, answered) = entry.name_and_tenancy()?;
            Some((slot(scope.namespace.as_ref().and(answered.namespace.as_deref()), &name), entry))
        };
        let mut changed = Vec::new();
        self.shelf(kind, scope, |shelf| {
            let mut old = std::mem::replace(&mut shelf.listed, HashMap::with_capacity(entries.len()));
            for (name, entry) in entries.into_iter().filter_map(with_slot) {
                if old.remove(&*name).as_ref() != Some(&entry) {
                    changed.push(name.clone());
                }
                shelf.listed.insert(name.into(), entry);
            }
            changed.extend(old.into_keys().map(String::from));
            shelf.read.retain(|name, read| match read {
                Read::At(at, entry) if *at <= index => {
                    let is_listed = shelf.listed.contains_key(name.as_str());
                    // Made and removed between two lists.
                    changed.extend((entry.is_some() && !is_listed).then(|| name.clone()));
                    entry.is_none() && !is_listed
                }
                _ => true,
            });
            shelf.index = Some(index);
        });
        changed.iter().for_each(|slot| self.wake(kind, slot));
    }
}

//! Consul's entries, kept current by one blocking query for each kind, however many entries there are.
//!
//! A list has only what the token may read, so it never shows that an entry is absent. Only a read
//! by name does, and that answer is kept until a list says otherwise.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_consul::{ConfigEntry, Consul, Listing, PackedEntry};
use pillion_runtime::{Waiters, Waker};
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::{Fault, Token};

use crate::entries::{DEFAULTS, PROXY_DEFAULTS};

const KINDS: [&str; 3] = [ENTRY_KIND, DEFAULTS, PROXY_DEFAULTS];
/// Between two queries for one kind. Any write to any entry ends all three, with a whole list each.
const PAUSE: Duration = Duration::from_millis(200);

enum Read {
    /// A write may have landed, or may yet.
    InDoubt,
    At(u64, Option<Box<ConfigEntry>>),
}

/// By name, in lower case.
#[derive(Default)]
struct Shelf {
    /// `None` while the query fails, and so nothing here can be trusted.
    index: Option<u64>,
    listed: HashMap<Box<str>, PackedEntry>,
    read: HashMap<String, Read>,
}

pub(crate) struct Mirror {
    consul: Consul,
    pub(crate) primary: Token,
    shelves: Mutex<HashMap<String, Shelf>>,
    waiters: Waiters,
}

fn topic(kind: &str, name: &str) -> String {
    format!("{kind} {}", name.to_lowercase())
}

impl Mirror {
    pub(crate) fn new(consul: Consul, primary: Token) -> Self {
        Self { consul, primary, shelves: Mutex::default(), waiters: Waiters::default() }
    }

    fn shelf<T>(&self, kind: &str, work: impl FnOnce(&mut Shelf) -> T) -> T {
        work(self.shelves.lock().entry(kind.into()).or_default())
    }

    /// Call this before reading the entry.
    pub(crate) fn wake_on(&self, kind: &str, name: &str, waker: &Waker) {
        self.waiters.add(&topic(kind, name), waker);
    }

    /// It rises with each write to any entry.
    pub(crate) fn index(&self) -> u64 {
        self.shelf(ENTRY_KIND, |shelf| shelf.index.unwrap_or(0))
    }

    /// The entry or its absence, if either is known.
    pub(crate) fn known(&self, kind: &str, name: &str) -> Option<Option<ConfigEntry>> {
        let name = name.to_lowercase();
        self.shelf(kind, |shelf| match (shelf.read.get(&name), shelf.listed.get(&*name), shelf.index?) {
            (Some(Read::InDoubt), ..) => None,
            (Some(Read::At(at, entry)), _, index) if *at > index => Some(entry.as_deref().cloned()),
            (Some(Read::At(_, None)), None, _) => Some(None),
            (_, listed, _) => listed?.unpack().map(Some),
        })
    }

    pub(crate) async fn read(&self, kind: &str, name: &str) -> Result<Option<ConfigEntry>, Fault> {
        let (entry, index) = self.consul.config_entry(self.primary.as_str(), kind, name).await?;
        self.shelf(kind, |shelf| shelf.read.insert(name.to_lowercase(), Read::At(index, entry.clone().map(Box::new))));
        Ok(entry)
    }

    /// Those that the token may read, as they are now.
    pub(crate) async fn list(&self, kind: &str) -> Result<Vec<ConfigEntry>, Fault> {
        Ok(self.consul.config_entries(self.primary.as_str(), kind).await?.entries)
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
        self.shelf(&entry.kind, |shelf| shelf.read.insert(entry.name.to_lowercase(), Read::InDoubt));
    }

    pub(crate) fn stop_waking(&self, kind: &str, name: &str, waker: &Waker) {
        self.waiters.remove(&topic(kind, name), waker);
    }

    /// Drops what was kept about a name that a resource has no more use for.
    pub(crate) fn forget(&self, kind: &str, name: &str, waker: &Waker) {
        self.stop_waking(kind, name, waker);
        let name = name.to_lowercase();
        self.shelf(kind, |shelf| {
            if !shelf.listed.contains_key(&*name) && matches!(shelf.read.get(&name), Some(Read::At(_, None))) {
                shelf.read.remove(&name);
            }
        });
    }

    pub(crate) fn clear(&self) {
        self.shelves.lock().clear();
    }

    /// Runs the queries. `wake_all` is called when what was known turns out to be worthless.
    pub(crate) async fn follow(&self, wake_all: impl Fn()) -> Infallible {
        futures::future::select_all(KINDS.map(|kind| Box::pin(self.follow_kind(kind, &wake_all)))).await.0
    }

    async fn follow_kind(&self, kind: &str, wake_all: &impl Fn()) -> Infallible {
        let (mut index, mut failures) = (0, 0_u32);
        // Read or written since the last list, so no comparison of lists shows what became of them.
        let mut unlisted = Vec::new();
        // Only right after an answer: if indexes began again during a pause, it would wait for one far ahead.
        let mut may_block = false;
        loop {
            let (began, blocks) = (Instant::now(), std::mem::take(&mut may_block));
            match self.consul.follow_config(self.primary.as_str(), kind, if blocks { index } else { 0 }).await {
                Ok(listing) => {
                    // After a restore, or a dev agent's restart, indexes begin again.
                    if listing.index < index || failures > 1 {
                        self.shelf(kind, std::mem::take);
                        wake_all();
                    }
                    may_block = listing.index.max(1) == index && (!blocks || began.elapsed() >= PAUSE);
                    (index, failures) = (listing.index.max(1), 0);
                    self.take(kind, listing);
                    unlisted.drain(..).for_each(|name: String| self.waiters.wake(&topic(kind, &name)));
                }
                // A dropped connection alone is no news. The next query does not block, so it tells at once.
                Err(fault) => {
                    tracing::debug!(%fault, "the query for {kind} has failed");
                    failures = failures.saturating_add(1);
                    self.shelf(kind, |shelf| {
                        shelf.index = None;
                        unlisted.extend(shelf.read.drain().map(|(name, _)| name));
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

    fn take(&self, kind: &str, Listing { entries, index, .. }: Listing<PackedEntry>) {
        let mut changed = Vec::new();
        self.shelf(kind, |shelf| {
            let mut old = std::mem::replace(&mut shelf.listed, HashMap::with_capacity(entries.len()));
            for (name, entry) in entries.into_iter().filter_map(|entry| Some((entry.name()?.to_lowercase(), entry))) {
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
        changed.iter().for_each(|name| self.waiters.wake(&topic(kind, name)));
    }
}

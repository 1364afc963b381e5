//! The I/O around the planners, and the state that their passes share.

mod apply;
mod calls;
mod observe;
mod read;
mod reconciler;
mod staged;
mod startup;
mod texts;
mod turn;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pillion_bus::Bus;
use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::{PROXY_DEFAULTS, SERVICE_DEFAULTS};
use pillion_consul_config::marks::{self, Marks, MessageMark};
use pillion_consul_config::{Address, Cache, CacheEvent, EntryId, ImpliedTenancy};
use pillion_runtime::Want;
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::{Fault, Key, Kind, Segment};
use pillion_sys::Secrets;
use tokio::time::Instant;

pub(crate) use reconciler::EntryReconciler;

use crate::history::History;
use crate::identity::Identity;
use crate::order::{Facts, Graph, Progress, Wish};
use crate::pacing::RateLimit;
use crate::records::Records;
use crate::store::EntryStore;

/// These kinds are always followed. The others are followed from when a resource first needs them.
const BASIC_KINDS: [&str; 3] = [ENTRY_KIND, SERVICE_DEFAULTS, PROXY_DEFAULTS];

pub(crate) struct Writer {
    pub(crate) records: Records,
    store: EntryStore,
    cache: Cache,
    owner: Segment,
    limit: RateLimit,
    secrets: Secrets,
    graph: Mutex<Graph>,
    /// The ids in the graph were made with this.
    graph_tenancy: Mutex<ImpliedTenancy>,
    has_entry_resources: AtomicBool,
    last_message: Mutex<Option<Instant>>,
    scan: startup::LatestScan,
    staged: staged::Staged,
    histories: Mutex<HashMap<Key, Box<History>>>,
}

impl Writer {
    pub(crate) fn new(
        records: Records,
        store: EntryStore,
        cache: Cache,
        owner: Segment,
        limit: RateLimit,
        secrets: Secrets,
    ) -> Self {
        let (graph, has_entry_resources, last_message, scan, staged, histories) = Default::default();
        let graph_tenancy = cache.implied_tenancy().into();
        Self {
            records,
            store,
            cache,
            owner,
            limit,
            secrets,
            graph,
            graph_tenancy,
            has_entry_resources,
            last_message,
            scan,
            staged,
            histories,
        }
    }

    /// Runs while this replica is the leader. It starts afresh, since another may have led since its last term.
    pub(crate) fn lead(self: Arc<Self>, bus: Bus) -> impl Future<Output = Infallible> {
        self.cache.clear();
        self.scan.clear();
        *self.graph.lock() = Graph::default();
        let mut recorded = HashMap::new();
        for key in self.records.keys() {
            self.declare_intent(&key);
            recorded.extend(self.records.of(&key).stamp(&key).map(|stamp| (key, stamp)));
        }
        async move {
            let notify = |event: CacheEvent| match event {
                CacheEvent::Changed(address) => self.take_change(address),
                CacheEvent::Invalidated => self.records.wake_all(),
            };
            tokio::select! {
                biased;
                never = self.run_startup_scan(&bus, recorded) => never,
                never = self.cache.follow(&BASIC_KINDS, notify) => never,
                never = self.serve_calls(&bus) => never,
            }
        }
    }

    /// Works on the graph, and then wakes the resources that this has concerned.
    fn with_graph<T>(&self, work: impl FnOnce(&mut Graph) -> T) -> T {
        let mut graph = self.graph.lock();
        let result = work(&mut graph);
        graph.take_woken().iter().for_each(|key| self.records.of(key).wake(key));
        result
    }

    /// Tells the others what the resource's newest message asks for, before any pass has looked at it.
    fn declare_intent(&self, key: &Key) {
        let implied = self.cache.implied_tenancy();
        let wishes = match self.records.of(key).intent(key, &implied) {
            Some(Want::Present(declaration)) => declaration.wishes(&implied),
            Some(Want::Gone(Some(last))) => vec![(implied.id(&last.address()), Wish::Deletion)],
            Some(Want::Gone(None)) | None => Vec::new(),
        };
        self.has_entry_resources.fetch_or(key.kind.as_str() == Entry::NAME, Ordering::Relaxed);
        self.with_graph(|graph| {
            graph.declare(key, wishes);
            graph.set_progress(key, Progress::Unchecked);
        });
    }

    /// A resource that is left alone must not hold up others. Its entry still does.
    fn withdraw(&self, key: &Key) {
        self.with_graph(|graph| graph.declare(key, Vec::new()));
    }

    fn take_change(&self, address: &Address) {
        self.update_graph(address);
        // Another address may have shown the graph this change first, while a pass still read the old entry at this one.
        let id = self.cache.implied_tenancy().id(address);
        let has_several_addresses = !id.address().tenancy.is_unset();
        if has_several_addresses {
            self.with_graph(|graph| graph.recheck_resources_of(&id));
        }
    }

    /// Gives the graph what the cache now has at this address.
    fn update_graph(&self, address: &Address) {
        let implied = self.cache.implied_tenancy();
        if std::mem::replace(&mut *self.graph_tenancy.lock(), implied.clone()) != implied {
            self.records.keys().iter().for_each(|key| self.declare_intent(key));
            self.records.wake_all();
        }
        let entry = self.cache.latest(address);
        let id = entry.as_ref().map_or_else(|| implied.id(address), EntryId::of);
        let facts = entry.map(|entry| (Facts::of(&id, &entry), entry.modify_index));
        self.with_graph(|graph| graph.set_current(&id, facts));
    }

    fn with_history<T>(&self, key: &Key, work: impl FnOnce(&mut History) -> T) -> T {
        let mut histories = self.histories.lock();
        let history = histories.entry(key.clone()).or_default();
        history.expire(self.records.of(key).stamp(key).unwrap_or_default());
        work(history)
    }

    fn marks(&self, key: &Key, stream: u64) -> Marks {
        let message = MessageMark { stream, stamp: self.records.of(key).stamp_in_force(key).unwrap_or_default() };
        Marks { owner: self.owner.clone(), resource: marks::resource_mark(key), message }
    }

    /// Finds the resource of this installation that the entry's marks name.
    fn marked_key(&self, entry: &ConfigEntry) -> Option<Key> {
        marks::marked_key(marks::resource_of(entry, &self.owner)?, &self.cache.primary)
    }

    /// Tells whether the resource is live, and has this entry on record.
    fn holds(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let (implied, id) = (self.cache.implied_tenancy(), EntryId::of(entry));
        let held = self.records.of(key).live(key, &implied)?.map(|live| live.held).unwrap_or_default();
        Ok(held.iter().any(|held| matches!(Identity::parse(key, held), Identity::Entry(at) if implied.id(&at) == id)))
    }
}

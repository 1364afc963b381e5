//! The I/O around the planner, and the state that its passes share.

mod apply;
mod observe;
mod preview;
mod read;
mod startup;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_bus::Bus;
use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::{PROXY_DEFAULTS, SERVICE_DEFAULTS};
use pillion_consul_config::{Cache, CacheEvent, entry_id};
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Waiters, Waker};
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressResult, IngressSpec};
use pillion_schemas::{Fault, Key, Kind, Name, Segment};

use crate::history::History;
use crate::identity::Identity;
use crate::pacing::RateLimit;
use crate::peers::PeerIndex;
use crate::plan::{self, Seen, Step};
use crate::store::EntryStore;

pub(crate) struct IngressReconciler(pub(crate) Arc<Writer>);

impl Reconciler for IngressReconciler {
    type Kind = Ingress;
    type Seen = Seen;
    type Step = Step;

    /// A change of protocol under a new name, its clean-up and some lost races take nine rounds. Each of those may
    /// follow a wait for the rate limit, and four more store state.
    const ROUNDS: usize = 2 * 9 + 4;

    fn identities(&self, key: &Key, spec: &IngressSpec) -> BTreeSet<String> {
        Identity::all(key, spec, &self.0.cache.implied_tenancy())
    }

    async fn orphan(&self, goal: &Goal<IngressSpec>) -> Result<(), Fault> {
        Box::pin(self.0.orphan(goal)).await
    }

    // The futures are boxed, so that the thousands of passes that may wait for the rate limit do not carry requests.
    async fn observe(&self, goal: &Goal<IngressSpec>, waker: &Waker) -> Result<Seen, Fault> {
        Box::pin(self.0.observe(goal, waker)).await
    }

    fn plan(goal: &Goal<IngressSpec>, seen: &Seen) -> Result<Plan<Step, IngressResult>, Fault> {
        plan::plan(goal, seen)
    }

    async fn apply(&self, seen: &mut Seen, step: Step) -> Result<(), Fault> {
        self.0.apply(seen, step).await
    }
}

pub(crate) struct Writer {
    pub(crate) resources: Arc<Resources<Ingress>>,
    store: EntryStore,
    cache: Cache,
    owner: Segment,
    limit: RateLimit,
    /// The resources that wait for an entry to change, by [`topic`].
    waiters: Waiters,
    scan: startup::LatestScan,
    peers: PeerIndex,
    histories: Mutex<HashMap<Name, Box<History>>>,
}

/// A topic leaves out the namespace, so that a change under one address wakes those who use another.
fn topic(kind: &str, name: &str) -> String {
    format!("{kind} {}", fold_name(name))
}

impl Writer {
    pub(crate) fn new(
        resources: Arc<Resources<Ingress>>,
        store: EntryStore,
        cache: Cache,
        owner: Segment,
        limit: RateLimit,
    ) -> Self {
        let (waiters, scan, peers, histories) = Default::default();
        Self { resources, store, cache, owner, limit, waiters, scan, peers, histories }
    }

    /// Runs while this replica is the leader. It starts afresh, since another may have led since its last term.
    pub(crate) fn lead(self: Arc<Self>, bus: Bus) -> impl Future<Output = Infallible> {
        self.cache.clear();
        self.peers.clear();
        self.scan.clear();
        let mut recorded = HashMap::new();
        for key in self.resources.keys() {
            let spec = self.resources.live(&key).ok().flatten().map(|live| live.spec);
            // A spec that is not acted on must not hold up those who share its services. Its entry still does.
            let is_acted_on =
                |spec: &_| Ingress::check(&key, spec).is_ok() && self.resources.check_current(&key).is_ok();
            self.peers.set(&key, spec.filter(is_acted_on).as_ref(), &self.cache.implied_tenancy(), None);
            recorded.extend(self.resources.stamp(&key).map(|stamp| (key.name, stamp)));
        }
        async move {
            let wake = |event: CacheEvent| match event {
                CacheEvent::Changed { kind, name } => self.waiters.wake(&topic(kind, name)),
                CacheEvent::Invalidated => self.resources.wake_all(),
            };
            tokio::select! {
                never = self.run_startup_scan(&bus, recorded) => never,
                never = self.cache.follow(&[ENTRY_KIND, SERVICE_DEFAULTS, PROXY_DEFAULTS], wake) => never,
                never = self.serve_previews(&bus) => never,
            }
        }
    }

    fn with_history<T>(&self, key: &Key, work: impl FnOnce(&mut History) -> T) -> T {
        work(self.histories.lock().entry(key.name.clone()).or_default())
    }

    /// Tells the peers what the resource wants, and which services it is prepared to change, if that is known.
    fn tell_peers(&self, key: &Key, spec: Option<&IngressSpec>, prepared_for: Option<Vec<String>>) {
        let is_prepared = prepared_for.as_ref().map(|services| !services.is_empty());
        let mut to_wake = self.peers.set(key, spec, &self.cache.implied_tenancy(), is_prepared);
        if let Some(services) = prepared_for {
            to_wake.extend(self.peers.set_changing(key, services));
        }
        to_wake.iter().for_each(|peer| self.resources.wake(peer));
    }

    fn leave_peers(&self, key: &Key) {
        self.tell_peers(key, None, Some(Vec::new()));
    }

    fn key_of(&self, name: &str) -> Option<Key> {
        format!("{}.{}.{name}", Ingress::NAME, self.cache.primary).parse().ok()
    }

    /// Tells whether the resource is live, and has this gateway on record.
    fn holds(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let held = self.resources.live(key)?.map(|live| live.held).unwrap_or_default();
        let (implied, id) = (self.cache.implied_tenancy(), entry_id(entry));
        Ok(held.iter().any(|held| matches!(Identity::parse(held), Identity::Gateway(at) if implied.id(&at) == id)))
    }
}

//! Removes registrations that come back by themselves.
//!
//! An agent with central service configuration registers a proxy again whenever its defaults are read anew, as after
//! an election. If that crosses a deregistration, it waits for the agent's lock and lands last. So a removal is stored
//! before it is made, is confirmed before it is reported, and is checked here for a while after that.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::Store;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::Proxy;
use pillion_schemas::{Fault, Key, Kind, Segment};
use pillion_sys::Locks;

use super::drift_poller::DriftPoller;
use super::seen::{Removal, Removals};
use super::tokens::Tokens;
use crate::registration::desired::is_owned_by;
use crate::registration::is_refusal;

const INTERVAL: Duration = Duration::from_secs(1);
/// A resource's removals are forgotten after the agent has answered this many checks.
const CHECKS: u8 = 5;

/// Progress is not stored, so after a restart each removal is confirmed and checked anew.
#[derive(Default)]
struct Progress {
    is_confirmed: bool,
    checks: u8,
}

/// The store, the progress and the locks all go by the resource's name.
pub(crate) struct DeregistrationGuard {
    store: Store<Removals>,
    progress: Mutex<HashMap<String, Progress>>,
    locks: Locks,
    tokens: Tokens,
}

impl DeregistrationGuard {
    pub(crate) fn new(store: Store<Removals>, tokens: Tokens) -> Self {
        Self { store, progress: Mutex::default(), locks: Locks::default(), tokens }
    }

    fn removals(&self, resource: &str) -> Removals {
        self.store.get(resource).ok().flatten().unwrap_or_default()
    }

    /// Lists the identities that are guarded. It first waits for any deregistration that the guard has begun.
    pub(super) async fn identities(&self, resource: &str) -> BTreeSet<String> {
        let _lock = self.locks.lock(resource).await;
        self.removals(resource).into_keys().collect()
    }

    /// Lists the removed proxies that this process has not yet seen stay away.
    pub(super) fn unconfirmed(&self, resource: &str) -> Removals {
        let is_confirmed = self.progress.lock().get(resource).is_some_and(|progress| progress.is_confirmed);
        self.removals(resource).into_iter().filter(|(_, removal)| removal.is_proxy && !is_confirmed).collect()
    }

    async fn update(&self, resource: &str, change: impl FnOnce(&mut Removals)) -> Result<(), Fault> {
        let _lock = self.locks.lock(resource).await;
        let mut all = self.removals(resource);
        change(&mut all);
        if all.is_empty() {
            self.progress.lock().remove(resource);
        }
        self.store.put(resource, (!all.is_empty()).then_some(&all)).await
    }

    pub(super) async fn add(&self, resource: &str, removals: Removals) -> Result<(), Fault> {
        let add = |all: &mut Removals| {
            all.extend(removals);
            self.progress.lock().remove(resource);
        };
        self.update(resource, add).await
    }

    /// Once this has returned, the guard removes nothing under these identities.
    pub(super) async fn cancel(&self, resource: &str, identities: &BTreeSet<String>) -> Result<(), Fault> {
        self.update(resource, |all| all.retain(|identity, _| !identities.contains(identity))).await
    }

    pub(super) fn note_confirmed(&self, resource: &str) {
        if !self.removals(resource).is_empty() {
            self.progress.lock().entry(resource.into()).or_default().is_confirmed = true;
        }
    }

    pub(crate) async fn run(&self, node: &Segment, poller: &DriftPoller) -> Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            for key in self.store.names().iter().filter_map(|name| Key::new(Proxy::NAME, node.as_str(), name).ok()) {
                if let Err(fault) = self.check_resource(&key, poller).await {
                    tracing::debug!(resource = %key, %fault, "cannot look for registrations that have come back");
                }
            }
        }
    }

    async fn check_resource(&self, key: &Key, poller: &DriftPoller) -> Result<(), Fault> {
        let resource = key.name.as_str();
        for (identity, removal) in self.removals(resource) {
            match self.check(key, &identity, &removal, poller).await {
                // A refused check counts as answered, since no later one would be allowed either.
                Err(fault) if is_refusal(&fault) => {}
                checked => checked?,
            }
        }
        let count_check = |all: &mut Removals| {
            let mut progress = self.progress.lock();
            let checks = &mut progress.entry(resource.into()).or_default().checks;
            *checks = checks.saturating_add(1);
            if *checks >= CHECKS {
                all.clear();
            }
        };
        self.update(resource, count_check).await
    }

    async fn check(&self, key: &Key, identity: &str, removal: &Removal, poller: &DriftPoller) -> Result<(), Fault> {
        let (resource, name) = (key.name.as_str(), &removal.name);
        let (tenancy, id) = Tenancy::split(identity);
        let (consul, secret) = (self.tokens.own.within(&tenancy), removal.secret.as_ref());
        let read = |consul: Consul| async move { consul.service(id, name).await };
        let Some(found) = self.tokens.with_fallback(&consul, secret, read).await? else { return Ok(()) };
        let _lock = self.locks.lock(resource).await;
        let has_come_back = self.removals(resource).contains_key(identity) && is_owned_by(resource, &found);
        // A resource that exists again, or still, is woken to decide for itself.
        if has_come_back && !poller.request_full_read(resource) {
            tracing::warn!(resource = %key, id, "Consul has brought a registration back; removing it again");
            let remove = |consul: Consul| async move { consul.deregister(id, name).await };
            self.tokens.with_fallback(&consul, secret, remove).await?;
            self.progress.lock().remove(resource);
        }
        Ok(())
    }
}

//! The reconciler for `proxy` resources.
//!
//! `observe` reads the agent and the file into a [`Seen`], `plan` turns that into steps, and `apply` below carries them
//! out. Between passes, the [`DriftPoller`] and the [`DeregistrationGuard`] notice what changes by itself.

mod deregistration_guard;
mod drift_poller;
mod inventory;
mod listing;
mod observe;
mod orphan;
mod plan;
mod relays;
mod seen;
mod tokens;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pillion_consul::{Consul, GrpcArgs};
use pillion_runtime::{Goal, Plan, Reconciler, Store, Waker};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Proxy, ProxyResult, ProxySpec, Registration, Service};
use pillion_schemas::{Change, Fault, Invalid, Key};
use pillion_sys::files;
use tokio::sync::{Mutex, RwLock};

pub(crate) use deregistration_guard::DeregistrationGuard;
pub(crate) use drift_poller::DriftPoller;
use inventory::Inventories;
use observe::RoundCache;
use plan::{ServiceRef, Step};
use relays::Relays;
use seen::{Assignments, Removal, Removals, Seen};
pub(crate) use tokens::Tokens;

use crate::output::{self, Owner};
use crate::ports::PortReservations;
use crate::registration::confirm_removed;
use crate::registration::desired::{is_owned_by, tenancy_of};

/// A running Envoy has answered a change by then, so that the status is about that change. Consul gathers changes for
/// 200 ms, and does not say whether one makes any difference to Envoy.
const DELIVERY: Duration = Duration::from_millis(400);

pub(crate) struct ProxyReconciler {
    pub(crate) tokens: Tokens,
    /// A service is in this namespace and partition unless it or its spec names others.
    pub(crate) tenancy: Tenancy,
    pub(crate) shares_token: bool,
    pub(crate) output_dir: PathBuf,
    pub(crate) owner: Option<Owner>,
    pub(crate) grpc: GrpcArgs,
    pub(crate) assignments: Store<Assignments>,
    pub(crate) reservations: PortReservations,
    pub(crate) inventories: Inventories,
    pub(crate) round_caches: parking_lot::Mutex<HashMap<String, RoundCache>>,
    /// Consul 1.8 gives one port to all the sidecars that it registers at the same moment, so they take turns.
    pub(crate) choosing_a_port: Mutex<()>,
    /// Each write to the agent holds this lock for reading while it is under way.
    pub(crate) writes: RwLock<()>,
    pub(crate) relays: Relays,
    pub(crate) poller: Arc<DriftPoller>,
    pub(crate) guard: Arc<DeregistrationGuard>,
}

impl Reconciler for ProxyReconciler {
    type Kind = Proxy;
    /// The client that observed comes along, so that one token serves the reads, the writes and the file.
    type Seen = (Seen, Consul);
    type Step = Step;

    const ROUNDS: usize = 10;
    /// A resync takes several requests to the agent. The [`DriftPoller`] notices most drift sooner in any case.
    const MOST_RESYNCS: usize = 64;

    fn identities(&self, _: &Key, spec: &ProxySpec) -> BTreeSet<String> {
        let of_service = |service: &Service| {
            let tenancy = tenancy_of(service, spec, &self.tenancy);
            service.ids().map(move |id| tenancy.qualify(&id))
        };
        spec.services.iter().flat_map(of_service).collect()
    }

    fn admit(&self, _: &Key, current: &ProxySpec, next: &Change<ProxySpec>) -> Result<(), Invalid> {
        Invalid::unless(!current.relay || !matches!(next, Change::Orphan), || {
            "an orphan has no relay, so its Envoy would lose Consul; first set `relay: false`, and restart Envoy".into()
        })
    }

    async fn orphan(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        self.remove_marks(goal).await
    }

    async fn observe(&self, goal: &Goal<ProxySpec>, waker: &Waker) -> Result<Self::Seen, Fault> {
        // The future is boxed, so that the many passes that wait for their turn do not each carry its requests.
        Box::pin(self.read_all(goal, waker)).await
    }

    fn plan(goal: &Goal<ProxySpec>, (seen, _): &Self::Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
        plan::plan(goal.wanted(), seen)
    }

    async fn apply(&self, (seen, consul): &mut Self::Seen, step: Step) -> Result<(), Fault> {
        let (resource, owner) = (&seen.resource, self.owner);
        match step {
            Step::Register { service, tenancy, cause } => {
                self.register(&consul.within(&tenancy), &service).await?;
                // The agent may yet put the old proxy over the new one, and the next round has to see that.
                if cause.is_some() && service.proxy_id().is_some() {
                    self.await_other_writes().await;
                }
                if seen.relay.as_ref().is_some_and(|relay| relay.state.is_connected()) {
                    tokio::time::sleep(DELIVERY).await;
                }
                let identities = service.ids().map(|id| tenancy.qualify(&id));
                self.update_cache(resource, |cache| cache.just_registered.extend(identities));
                self.relays.note_registration(resource);
            }
            Step::KeepInMaintenance(ServiceRef { id, name, tenancy }, reason) => {
                consul.within(&tenancy).start_maintenance(&id, &name, &reason).await?
            }
            Step::GiveUpPort(ServiceRef { id, name, tenancy }) => {
                consul.within(&tenancy).deregister(&id, &name).await?
            }
            Step::StoreRemovals(removals) => self.guard.add(resource, removals).await?,
            Step::CancelRemovals(identities) => self.guard.cancel(resource, &identities).await?,
            Step::Deregister(ServiceRef { id, name, tenancy }, secret) => {
                let _writing = self.writes.read().await;
                let (id, name) = (&id, &name);
                let remove = |consul: Consul| async move { consul.deregister(id, name).await };
                self.tokens.with_fallback(&consul.within(&tenancy), secret.as_ref(), remove).await?
            }
            Step::ConfirmRemovals(removals) => self.confirm_removals(seen, consul, removals).await?,
            Step::StoreAssignments(all) => self.assignments.put(resource, (!all.is_empty()).then_some(&all)).await?,
            Step::WriteFile(text) => {
                files::attempt("write", &seen.path, move |path| output::write(path, text.as_bytes(), owner)).await?;
                self.relays.note_new_bootstrap(resource);
            }
            Step::StartRelay(spec) => self.start_relay(resource, &seen.socket(), spec)?,
            Step::RenewRelay(credentials) => self.relays.renew(resource, credentials),
            Step::StopRelay => self.relays.stop(resource, &seen.socket()).await?,
            Step::RemoveFile => files::attempt("remove", &seen.path, output::remove_with_directory).await?,
        }
        self.update_cache(resource, |cache| cache.endpoint = seen.endpoint.clone());
        Ok(())
    }
}

impl ProxyReconciler {
    async fn register(&self, consul: &Consul, service: &Service) -> Result<(), Fault> {
        let needs_a_port = service.sidecar().is_some_and(|sidecar| sidecar.port.unwrap_or(0) == 0);
        let _turn = if needs_a_port { Some(self.choosing_a_port.lock().await) } else { None };
        let _writing = self.writes.read().await;
        Ok(consul.register(service).await?)
    }

    /// A registration that the agent makes again by itself may wait for the agent's lock behind any of our writes.
    async fn await_other_writes(&self) {
        drop(self.writes.write().await);
    }

    async fn confirm_removals(&self, seen: &Seen, consul: &Consul, removals: Removals) -> Result<(), Fault> {
        self.await_other_writes().await;
        let is_kept = |found: &Registration| seen.registered.values().any(|kept| kept.is_same_as(found));
        let is_unwanted = |found: &Registration| is_owned_by(&seen.resource, found) && !is_kept(found);
        for (identity, Removal { name, secret, .. }) in &removals {
            let (tenancy, id) = Tenancy::split(identity);
            let confirm = |consul: Consul| async move { confirm_removed(&consul, id, name, is_unwanted).await };
            self.tokens.with_fallback(&consul.within(&tenancy), secret.as_ref(), confirm).await?;
        }
        self.guard.note_confirmed(&seen.resource);
        Ok(())
    }

    /// Assignments only spare work, so those that cannot be read are as good as none.
    fn stored_assignments(&self, resource: &str) -> Assignments {
        self.assignments.get(resource).ok().flatten().unwrap_or_default()
    }

    fn update_cache(&self, resource: &str, update: impl FnOnce(&mut RoundCache)) {
        if let Some(cache) = self.round_caches.lock().get_mut(resource) {
            update(cache);
        }
    }

    /// Drops all that is held in memory for a resource that is no longer wanted.
    fn forget(&self, resource: &str) {
        self.poller.forget(resource);
        self.reservations.forget(resource);
        self.inventories.forget(resource);
        self.round_caches.lock().remove(resource);
    }
}

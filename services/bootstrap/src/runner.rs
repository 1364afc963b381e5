//! The passes over a `proxy`: which token they use, and the writes that they make.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use pillion_consul::{Consul, GrpcArgs};
use pillion_envoy::bootstrap::Environment;
use pillion_runtime::{Goal, Plan, Reconciler, Store, Waker};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Proxy, ProxyResult, ProxySpec, Registration, Service};
use pillion_schemas::{Fault, Key};
use pillion_sys::files;
use secrecy::SecretString;
use tokio::sync::{Mutex, RwLock};

use crate::aftermath::{Aftermath, Removal, Removals, outlast};
use crate::output::{self, Owner};
use crate::patrol::{Carried, Patrol};
use crate::plan::{Assignments, Seen, Step, Target, is_ours, plan};
use crate::ports::Claims;
use crate::tokens::Tokens;
use crate::unmark;
use crate::wanted::{secret_of, tenancy_of};

pub(crate) struct Runner {
    pub(crate) consul: Consul,
    /// Of whatever names none.
    pub(crate) tenancy: Tenancy,
    pub(crate) shares_token: bool,
    pub(crate) tokens: Tokens,
    pub(crate) output_dir: PathBuf,
    pub(crate) owner: Option<Owner>,
    pub(crate) grpc: GrpcArgs,
    pub(crate) environment: Environment,
    /// By the resource's name.
    pub(crate) assigned: Store<Assignments>,
    pub(crate) claims: Claims,
    /// Consul 1.8 gives one port to all the sidecars that it registers at the same moment.
    pub(crate) choosing_a_port: Mutex<()>,
    /// Shared by the writes to the agent that are under way.
    pub(crate) writes: RwLock<()>,
    pub(crate) patrol: Arc<Patrol>,
    pub(crate) aftermath: Arc<Aftermath>,
}

impl Runner {
    pub(crate) fn identities_of(&self, spec: &ProxySpec) -> BTreeSet<String> {
        let of_service = |service: &Service| {
            let tenancy = tenancy_of(service, spec, &self.tenancy);
            service.ids().map(move |id| tenancy.qualify(&id))
        };
        spec.services.iter().flat_map(of_service).collect()
    }

    /// It only spares work, so one that cannot be read is as good as none.
    pub(crate) fn assignments(&self, key: &Key) -> Assignments {
        self.assigned.get(key.name.as_str()).ok().flatten().unwrap_or_default()
    }

    async fn token(&self, goal: &Goal<ProxySpec>) -> Result<Option<SecretString>, Fault> {
        let name = match goal.last_spec() {
            Some(spec) => spec.token.clone(),
            // The record is lost, and the service's own token may not even see what is registered.
            None => self.assignments(&goal.key).into_values().find_map(|assigned| assigned.secret),
        };
        let Some(name) = name else { return self.consul.token().await };
        match self.tokens.secrets.read(&name).await {
            // A misspelt or removed secret must not block a deletion. Consul still judges the service's own token.
            Err(_) if goal.wanted().is_none() => self.consul.token().await,
            secret => secret.map(Some),
        }
    }

    async fn register(&self, consul: &Consul, service: &Service) -> Result<(), Fault> {
        let needs_a_port = service.sidecar().is_some_and(|sidecar| sidecar.port.unwrap_or(0) == 0);
        let _alone = if needs_a_port { Some(self.choosing_a_port.lock().await) } else { None };
        let _writing = self.writes.read().await;
        Ok(consul.register(service).await?)
    }

    /// A registration that the agent makes again by itself may wait for its lock behind any of these.
    async fn await_other_writes(&self) {
        drop(self.writes.write().await);
    }

    async fn outlast(&self, key: &Key, seen: &Seen, consul: &Consul, removals: Removals) -> Result<(), Fault> {
        self.await_other_writes().await;
        let is_unwanted =
            |found: &Registration| is_ours(key, found) && !seen.registered.values().any(|kept| kept.is_same_as(found));
        for (identity, Removal { name, secret, .. }) in &removals {
            let (tenancy, id) = Tenancy::split(identity);
            let wait = |consul: Consul| async move { outlast(&consul, id, name, is_unwanted).await };
            self.tokens.by_any(&consul.within(&tenancy), secret.as_ref(), wait).await?;
        }
        self.aftermath.note_outlasted(key);
        Ok(())
    }

    /// Takes the marks off what an orphan with no spec has registered.
    async fn unmark(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        let consul = self.consul.with_token(self.token(goal).await?);
        // Only a read by id shows the checks.
        let stale = self.registered(goal, &consul).await?.into_keys().collect();
        let mut marked = self.registered(&Goal { stale, ..goal.clone() }, &consul).await?;
        marked.retain(|_, found| is_ours(&goal.key, found));
        for (tenancy, found, definition) in &unmark::definitions(&marked) {
            let amend = |consul: Consul| async move { consul.amend(&found.name, definition).await };
            self.tokens.by_any(&consul.within(tenancy), secret_of(found).as_ref(), amend).await?;
        }
        Ok(())
    }

    fn forget(&self, key: &Key) {
        self.patrol.forget(key);
        self.claims.forget(key);
    }
}

impl Reconciler for Runner {
    type Kind = Proxy;
    /// With the client that saw it, so that one token serves the reads, the writes and the file.
    type Seen = (Key, Seen, Consul);
    type Step = Step;

    const ROUNDS: usize = 8;

    fn identities(&self, _: &Key, spec: &ProxySpec) -> BTreeSet<String> {
        self.identities_of(spec)
    }

    /// Registering an orphan's services as they were declared takes the marks off.
    async fn orphan(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        self.aftermath.forget(&goal.key).await?;
        self.forget(&goal.key);
        if goal.last_spec().is_none() {
            self.unmark(goal).await?;
        } else if let Some(spec) = goal.last_spec().filter(|_| !goal.stale.is_empty()) {
            let consul = self.consul.with_token(self.token(goal).await?);
            let registered = self.registered(goal, &consul).await?;
            for service in &spec.services {
                let tenancy = tenancy_of(service, spec, &self.tenancy);
                let mut found = service.ids().filter_map(|id| registered.get(&tenancy.qualify(&id)));
                if found.any(|found| is_ours(&goal.key, found)) {
                    let register = |consul: Consul| async move { self.register(&consul, service).await };
                    self.tokens.by_any(&consul.within(&tenancy), None, register).await?;
                }
            }
        }
        self.assigned.put(goal.key.name.as_str(), None).await
    }

    async fn observe(&self, goal: &Goal<ProxySpec>, waker: &Waker) -> Result<Self::Seen, Fault> {
        let (key, mut carried) = (&goal.key, Carried::default());
        match goal.wanted() {
            Some(spec) => {
                carried = self.patrol.begin(key, waker, self.inputs(spec).chain([self.path(key)]).collect()).await;
                self.aftermath.stand_back(key, &self.identities_of(spec)).await?;
            }
            None => self.forget(key),
        }
        let consul = self.consul.with_token(self.token(goal).await?);
        // Boxed, so that the many passes that wait for their turn do not each carry its requests.
        Ok((key.clone(), Box::pin(self.look(goal, waker, &consul, carried)).await?, consul))
    }

    fn plan(goal: &Goal<ProxySpec>, (_, seen, _): &Self::Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, (key, seen, consul): &mut Self::Seen, step: Step) -> Result<(), Fault> {
        let owner = self.owner;
        let applied = match step {
            Step::Register { service, tenancy, cause } => {
                self.register(&consul.within(&tenancy), &service).await?;
                // The agent may yet put the old proxy over the new one, and the next look has to see that.
                if cause.is_some() && service.proxy_id().is_some() {
                    self.await_other_writes().await;
                }
                let identities = service.ids().map(|id| tenancy.qualify(&id));
                self.patrol.carry(key, |carried| carried.just_registered.extend(identities));
                Ok(())
            }
            Step::KeepInMaintenance(Target { id, name, tenancy }, reason) => {
                consul.within(&tenancy).start_maintenance(&id, &name, &reason).await
            }
            Step::GiveUpPort(Target { id, name, tenancy }) => consul.within(&tenancy).deregister(&id, &name).await,
            Step::NoteRemovals(removals) => self.aftermath.follow(key, removals).await,
            Step::Deregister(Target { id, name, tenancy }, secret) => {
                let (id, name, _writing) = (&id, &name, self.writes.read().await);
                let remove = |consul: Consul| async move { consul.deregister(id, name).await };
                self.tokens.by_any(&consul.within(&tenancy), secret.as_ref(), remove).await
            }
            Step::Outlast(removals) => self.outlast(key, seen, consul, removals).await,
            Step::Remember(all) => self.assigned.put(key.name.as_str(), Some(&all).filter(|all| !all.is_empty())).await,
            Step::WriteFile(text) => {
                files::attempt("write", &seen.path, move |path| output::write(path, text.as_bytes(), owner)).await
            }
            Step::RemoveFile => files::attempt("remove", &seen.path, output::remove_with_directory).await,
        };
        applied.inspect(|()| self.patrol.carry(key, |carried| carried.route = seen.route.clone()))
    }
}

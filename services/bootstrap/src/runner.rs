//! The passes over a `proxy`: which token they use, and the writes that they make.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use pillion_consul::{Consul, GrpcArgs};
use pillion_runtime::{Goal, Ledger, Plan, Reconciler, Secrets, Waker, files};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Proxy, ProxyResult, ProxySpec, Service};
use pillion_schemas::{Fault, Key, Reason, SecretName};
use secrecy::SecretString;
use tokio::sync::Mutex;

use crate::aftermath::{Aftermath, Removed};
use crate::envoy::Environment;
use crate::output::{self, Owner};
use crate::patrol::{Carried, Patrol};
use crate::plan::{Assignments, Seen, Step, Target, is_ours, plan};
use crate::ports::Claims;
use crate::wanted::tenancy_of;

pub(crate) struct Runner {
    pub(crate) consul: Consul,
    /// Of whatever names none.
    pub(crate) tenancy: Tenancy,
    pub(crate) shares_token: bool,
    pub(crate) secrets: Secrets,
    pub(crate) output_dir: PathBuf,
    pub(crate) owner: Option<Owner>,
    pub(crate) grpc: GrpcArgs,
    pub(crate) environment: Environment,
    /// By the resource's name.
    pub(crate) assigned: Ledger<Assignments>,
    pub(crate) claims: Claims,
    /// Consul 1.8 gives one port to all the sidecars that it registers at the same moment.
    pub(crate) choosing_a_port: Mutex<()>,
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

    async fn token(&self, goal: &Goal<ProxySpec>) -> Result<Option<SecretString>, Fault> {
        let Some(name) = goal.last_spec().and_then(|spec| spec.token.as_ref()) else {
            return self.consul.token().await;
        };
        match self.secrets.read(name).await {
            // A misspelt or removed secret must not block a deletion. Consul still judges the service's own token.
            Err(_) if goal.wanted().is_none() => self.consul.token().await,
            secret => secret.map(Some),
        }
    }

    /// Removing what is ours must not hang on a token that was revoked first, or that belongs to the next
    /// service. So the secret that registered it, and then the service's own token, are tried too.
    pub(crate) async fn by_any_token<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        consul: &Consul,
        secret: Option<&SecretName>,
        call: impl Fn(Consul) -> F,
    ) -> Result<T, Fault> {
        let refusal = match call(consul.clone()).await {
            Err(fault)
                if matches!(fault.reason, Reason::TokenNotFound | Reason::TokenDenied | Reason::TokenMissing) =>
            {
                fault
            }
            answer => return answer,
        };
        let earlier = futures::future::OptionFuture::from(secret.map(|name| self.secrets.read(name))).await;
        let others = [earlier.and_then(Result::ok), self.consul.token().await.ok().flatten()];
        for token in others.into_iter().flatten() {
            if let Ok(answer) = call(consul.with_token(Some(token))).await {
                return Ok(answer);
            }
        }
        Err(refusal)
    }

    async fn register(&self, consul: &Consul, service: &Service) -> Result<(), Fault> {
        let needs_a_port = service.sidecar().is_some_and(|sidecar| sidecar.port.unwrap_or(0) == 0);
        let _alone = if needs_a_port { Some(self.choosing_a_port.lock().await) } else { None };
        Ok(consul.register(service).await?)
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
    async fn let_go(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        self.aftermath.forget(&goal.key).await;
        self.forget(&goal.key);
        if let Some(spec) = goal.last_spec().filter(|_| !goal.stale.is_empty()) {
            let consul = self.consul.with_token(self.token(goal).await?);
            let registered = self.registered(goal, &consul).await?;
            for service in &spec.services {
                let tenancy = tenancy_of(service, spec, &self.tenancy);
                let mut found = service.ids().filter_map(|id| registered.get(&tenancy.qualify(&id)));
                if found.any(|found| is_ours(&goal.key, found)) {
                    let register = |consul: Consul| async move { self.register(&consul, service).await };
                    self.by_any_token(&consul.within(&tenancy), None, register).await?;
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
                self.aftermath.stand_back(key).await;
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
            Step::Register { service, tenancy, .. } => {
                self.register(&consul.within(&tenancy), &service).await?;
                let identities = service.ids().map(|id| tenancy.qualify(&id));
                self.patrol.carry(key, |carried| carried.just_registered.extend(identities));
                Ok(())
            }
            Step::KeepInMaintenance(Target { id, name, tenancy }, reason) => {
                consul.within(&tenancy).start_maintenance(&id, &name, &reason).await
            }
            Step::GiveUpPort(Target { id, name, tenancy }) => consul.within(&tenancy).deregister(&id, &name).await,
            Step::Deregister(Target { id, name, tenancy }, secret) => {
                let service = (&id, &name);
                let remove =
                    |consul: Consul| async move { consul.deregister(service.0, service.1).await.map(|()| consul) };
                let consul = self.by_any_token(&consul.within(&tenancy), secret.as_ref(), remove).await?;
                self.aftermath.follow(Removed { key: key.clone(), id, name, consul });
                Ok(())
            }
            Step::Remember(all) => self.assigned.put(key.name.as_str(), Some(&all).filter(|all| !all.is_empty())).await,
            Step::WriteFile(text) => {
                files::attempt("write", &seen.path, move |path| output::write(path, text.as_bytes(), owner)).await
            }
            Step::RemoveFile => files::attempt("remove", &seen.path, output::remove_with_directory).await,
        };
        applied.inspect(|()| self.patrol.carry(key, |carried| carried.route = seen.route.clone()))
    }
}

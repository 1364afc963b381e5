//! The reads and writes behind a `proxy`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pillion_consul::{Consul, Registration};
use pillion_runtime::{Goal, Plan, Reconciler, Secrets, Waker, files};
use pillion_schemas::kinds::proxy::{Proxy, ProxyResult, ProxySpec, Service};
use pillion_schemas::{Fault, Key, Reason, SecretName};
use secrecy::SecretString;

use crate::aftermath::{Aftermath, Removed};
use crate::envoy::Environment;
use crate::link::{self, GrpcArgs};
use crate::output::{self, Owner};
use crate::patrol::Patrol;
use crate::plan::{RESOURCE, Seen, Step, left_over, plan, registrations};

pub(crate) struct Runner {
    pub(crate) consul: Consul,
    pub(crate) secrets: Secrets,
    pub(crate) output_dir: PathBuf,
    pub(crate) owner: Option<Owner>,
    pub(crate) grpc: GrpcArgs,
    pub(crate) environment: Arc<Environment>,
    pub(crate) patrol: Arc<Patrol>,
    pub(crate) aftermath: Arc<Aftermath>,
}

impl Runner {
    /// The files that the bootstrap is made from.
    fn inputs(&self, spec: &ProxySpec) -> impl Iterator<Item = PathBuf> {
        let settings = self.consul.settings();
        let token = spec.token.as_ref().map_or(settings.token_file.clone(), |name| self.secrets.path(name));
        let ca = self.grpc.ca(&self.consul).map(Path::to_owned);
        [token, ca, settings.client_cert.clone(), settings.client_key.clone()].into_iter().flatten()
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
    async fn by_any_token<T, F: Future<Output = Result<T, Fault>>>(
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
            if let Ok(answer) = call(self.consul.with_token(Some(token))).await {
                return Ok(answer);
            }
        }
        Err(refusal)
    }

    async fn registered(
        &self,
        goal: &Goal<ProxySpec>,
        consul: &Consul,
    ) -> Result<BTreeMap<String, Registration>, Fault> {
        let services = goal.last_spec().map_or(&[][..], |spec| &spec.services);
        let names: &BTreeMap<_, _> = &services.iter().flat_map(Service::names).collect();
        let mut ids = goal.stale.clone();
        if let Some(spec) = goal.wanted() {
            ids.extend(self.identities(&goal.key, spec).into_iter().chain(spec.bootstrapped()));
        }
        let by_id = futures::future::join_all(ids.iter().map(async |id| {
            let read = |consul: Consul| async move { consul.service(id, names.get(id).unwrap_or(id)).await };
            if goal.stale.contains(id) {
                self.by_any_token(consul, None, read).await
            } else {
                read(consul.clone()).await
            }
        }));
        // If the record was lost, only the marks in Consul tell what an earlier spec registered. The
        // agent goes through all its services for them, so this is asked once and not at each resync.
        let by_mark = async {
            if self.patrol.has_settled(&goal.key) {
                return Ok(BTreeMap::new());
            }
            let list = |consul: Consul| async move { consul.services_marked(RESOURCE, goal.key.name.as_str()).await };
            if goal.wanted().is_none() {
                self.by_any_token(consul, None, list).await
            } else {
                list(consul.clone()).await
            }
        };
        let (by_id, by_mark) = futures::join!(by_id, by_mark);
        let by_id = by_id.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut all = by_mark?;
        all.extend(ids.into_iter().zip(by_id).filter_map(|(id, found)| Some((id, found?))));
        Ok(all)
    }
}

impl Reconciler for Runner {
    type Kind = Proxy;
    /// With the client that saw it, so that one token serves the reads, the writes and the file.
    type Seen = (Seen, Consul);
    type Step = Step;

    const ROUNDS: usize = 6;

    fn identities(&self, _: &Key, spec: &ProxySpec) -> BTreeSet<String> {
        spec.services.iter().flat_map(Service::ids).collect()
    }

    async fn let_go(&self, goal: &Goal<ProxySpec>) -> Result<(), Fault> {
        self.aftermath.forget(&goal.key).await;
        self.patrol.forget(&goal.key);
        if goal.stale.is_empty() {
            return Ok(());
        }
        let consul = self.consul.with_token(self.token(goal).await?);
        let registered = self.registered(goal, &consul).await?;
        for service in crate::plan::handed_back(goal, &registered).collect::<Vec<_>>() {
            self.by_any_token(&consul, None, |consul| async move { consul.register(service).await }).await?;
        }
        Ok(())
    }

    async fn observe(&self, goal: &Goal<ProxySpec>, waker: &Waker) -> Result<Self::Seen, Fault> {
        let (key, owner) = (&goal.key, self.owner);
        let path = self.output_dir.join(key.name.as_str()).join("envoy-bootstrap.json");
        match goal.wanted() {
            Some(spec) => {
                self.patrol.watch_files(key, waker, self.inputs(spec).chain([path.clone()]).collect()).await;
                self.aftermath.stand_back(key).await;
            }
            None => self.patrol.forget(key),
        }
        let token = self.token(goal).await?;
        let consul = self.consul.with_token(token.clone());
        let file = files::attempt("read", &path, move |path| output::read_with_directory(path, owner));
        let (registered, file) = futures::join!(self.registered(goal, &consul), file);
        let environment = self.environment.clone();
        let mut seen = Seen { token, registered: registered?, path, file: file?, link: None, environment };

        if let Some(spec) = goal.wanted()
            && registrations(goal, &seen).is_ok_and(|steps| steps.is_empty())
        {
            if left_over(goal, &seen).next().is_none() {
                self.patrol.watch_services(key, &consul, seen.registered.values());
            }
            if let Some(id) = spec.bootstrapped() {
                let proxy = link::as_proxy(&id, seen.registered.get(&id))?;
                let link = self.grpc.open(&consul, spec, self.grpc.route(&consul, spec).await?, Some(proxy)).await?;
                let warnings = link::warnings(&consul, &link).await;
                seen.link = Some((link, warnings));
            }
        }
        Ok((seen, consul))
    }

    fn plan(goal: &Goal<ProxySpec>, (seen, _): &Self::Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, (seen, consul): &mut Self::Seen, step: Step) -> Result<(), Fault> {
        let owner = self.owner;
        match step {
            Step::Register(service) => consul.register(&service).await,
            Step::Deregister { key, id, name, secret } => {
                let service = (&id, &name);
                let remove =
                    |consul: Consul| async move { consul.deregister(service.0, service.1).await.map(|()| consul) };
                let consul = self.by_any_token(consul, secret.as_ref(), remove).await?;
                self.aftermath.follow(Removed { key, id, name, consul });
                Ok(())
            }
            Step::WriteFile(text) => {
                files::attempt("write", &seen.path, move |path| output::write(path, text.as_bytes(), owner)).await
            }
            Step::RemoveFile => files::attempt("remove", &seen.path, output::remove_with_directory).await,
        }
    }
}

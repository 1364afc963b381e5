//! The source of a `run` that registers its services and logs in by itself, and renders its own bootstrap.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::{Consul, GrpcArgs};
use pillion_envoy::XdsConnector;
use pillion_envoy::relay::{Credentials, Target};
use pillion_schemas::kinds::proxy::{ProxySpec, Xds};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};
use pillion_sys::UsageError;
use secrecy::SecretString;
use tokio::time::Instant;

use super::source::Source;
use crate::registration::is_refusal;
use crate::standalone::CommandError;
use crate::standalone::deregister::deregister;
use crate::standalone::job::{Job, ServedProxy};
use crate::standalone::login::{GivenToken, LoginArgs, TokenSource};
use crate::standalone::register::{RUN_MARK, Registering, is_still_ours};

/// A policy can lose a rule, and an upstream can gain a route, while the token stays the same.
const REVIEW: Duration = Duration::from_secs(20);

pub(super) struct AgentCredentials {
    given: GivenToken,
    args: LoginArgs,
    /// This process got this token by logging in.
    login: Mutex<Option<SecretString>>,
    grpc: GrpcArgs,
    spec: ProxySpec,
}

impl AgentCredentials {
    async fn client(&self) -> Result<(Consul, TokenSource), Fault> {
        // With no auth method, the sink is another program's, which may log in again at any time.
        let login = if self.args.logs_in() { self.login.lock().clone() } else { self.args.read_sink().await? };
        self.given.client(login).await
    }
}

impl Credentials for AgentCredentials {
    async fn token(&self) -> Result<Option<SecretString>, Fault> {
        self.client().await?.0.token().await
    }

    async fn target(&self) -> Result<Target, Fault> {
        XdsConnector::find(&self.client().await?.0, &self.grpc, &self.spec).await?.target().await
    }
}

pub(super) struct AgentSource {
    job: Job,
    credentials: Arc<AgentCredentials>,
    /// The last refresh that succeeded had this client, and this outcome.
    in_use: Option<(Consul, ServedProxy)>,
    /// This login is being tried. It is kept here so that it is ended even if a stop cuts that short.
    candidate: Option<Consul>,
    next_login: Option<Instant>,
    next_review: Instant,
    /// The token in use has lacked a right, and no refresh has succeeded since.
    denial: Option<Fault>,
}

impl AgentSource {
    pub(super) fn new(job: Job, socket: String) -> Result<Self, UsageError> {
        if job.selector.is_none() {
            return Err(UsageError(
                "no service has a proxy to run; add `connect { sidecar_service {} }` to one".into(),
            ));
        }
        let credentials = Arc::new(AgentCredentials {
            given: GivenToken::new(&job.flags.login, &job.consul, &job.definitions),
            args: job.flags.login.clone(),
            login: Mutex::default(),
            grpc: job.flags.grpc.clone(),
            spec: job.definitions.spec.clone(),
        });
        let next_login = job.flags.login.logs_in().then(Instant::now);
        let job = Job { relay: Some(socket), mark: Some(format!("{:016x}", fastrand::u64(..))), ..job };
        Ok(Self {
            job,
            credentials,
            in_use: None,
            candidate: None,
            next_login,
            next_review: Instant::now() + REVIEW,
            denial: None,
        })
    }

    async fn serve_with(&mut self, client: Consul, source: TokenSource) -> Result<String, CommandError> {
        let registering = match (&self.in_use, &self.denial) {
            (None, _) => Registering::First,
            (_, None) => Registering::Again,
            (_, Some(_)) => Registering::AfterDenial,
        };
        let served = self.job.run(&client, source, registering).await;
        let served = served?.ok_or_else(|| CommandError::Other("there is no proxy to run".into()))?;

        self.denial = None;
        let is_known = |warning: &Warning| self.in_use.iter().any(|(_, last)| last.warnings.contains(warning));
        let is_renewed =
            |warning: &Warning| warning.reason == Reason::TokenExpiring.into() && self.job.flags.login.logs_in();
        for Warning { reason, message, .. } in served.warnings.iter().filter(|it| !is_known(it) && !is_renewed(it)) {
            tracing::warn!("{reason}: {message}");
        }
        Ok(self.in_use.insert((client, served)).1.bootstrap.clone())
    }

    /// A login cannot be made longer, so a new one takes its place. The old one ends only once the new one serves.
    async fn serve_with_new_login(&mut self) -> Result<String, CommandError> {
        let (began, old) = (Instant::now(), self.old_login().await?);
        self.log_out_candidate().await?;
        let token = self.job.flags.login.log_in(&self.job.consul, Some(RUN_MARK)).await?;
        let client = self.candidate.insert(self.job.consul.with_token(token.clone())).clone();
        let lifetime = client.token_info().await?.and_then(|info| info.lifetime());
        let served = self.serve_with(client, TokenSource::Run).await;
        // Until there is one in use, any login will do: should the start fail, it is what deregisters.
        if served.is_ok() || self.in_use.is_none() {
            (self.candidate, self.next_login) = (None, lifetime.map(|lifetime| began + lifetime * 2 / 3));
            self.adopt(token, old).await?;
        }
        served
    }

    async fn log_out_candidate(&mut self) -> Result<(), Fault> {
        if let Some(candidate) = &self.candidate {
            candidate.logout().await?;
        }
        self.candidate = None;
        Ok(())
    }

    /// Finds the login that a new one replaces: this process's, or one that a killed `run` has left in the sink.
    async fn old_login(&self) -> Result<Option<SecretString>, Fault> {
        if let Some(own) = self.credentials.login.lock().clone() {
            return Ok(Some(own));
        }
        let Some(left) = self.job.flags.login.read_sink().await? else { return Ok(None) };
        match self.job.consul.with_token(Some(left.clone())).token_info().await {
            Err(fault) if fault.reason == Reason::TokenNotFound => Ok(None),
            info => Ok(info?.is_some_and(|info| info.description.contains(RUN_MARK)).then_some(left)),
        }
    }

    async fn adopt(&self, new: Option<SecretString>, old: Option<SecretString>) -> Result<(), Fault> {
        self.credentials.login.lock().clone_from(&new);
        tracing::info!("logged in");
        if old.is_some()
            && let Err(fault) = self.job.consul.with_token(old).logout().await
        {
            tracing::warn!("the login that was replaced is left to expire: {fault}");
        }
        let Some(new) = new else { return Ok(()) };
        self.job.flags.login.write_sink(&new, self.job.flags.owner.output_owner).await
    }

    /// A login's token never gains rights, and never comes back.
    fn log_in_anew_if_refused<T>(&mut self, outcome: Result<T, CommandError>) -> Result<T, CommandError> {
        match outcome {
            Err(CommandError::Fault(fault)) if is_refusal(&fault) && self.job.flags.login.logs_in() => {
                self.next_login = Some(Instant::now());
                let is_gone = fault.reason == Reason::TokenNotFound;
                Err(if is_gone { fault.with_hint("The login has ended, so a new one is being made") } else { fault }
                    .into())
            }
            other => other,
        }
    }

    async fn deregister_with(&self, client: &Consul) -> Result<(), CommandError> {
        for desired in self.job.desired(client, None)? {
            if is_still_ours(client, &desired).await? == Some(true) {
                let (id, name) = (desired.definition.id(), desired.definition.name());
                deregister(&client.within(&desired.tenancy), id, Some(name), false).await?;
                tracing::info!("deregistered {}", quote(id));
            }
        }
        Ok(())
    }
}

impl Source for AgentSource {
    type Credentials = AgentCredentials;

    fn credentials(&self) -> Arc<AgentCredentials> {
        self.credentials.clone()
    }

    fn files(&self) -> Vec<PathBuf> {
        let (AgentCredentials { given, args, grpc, .. }, settings) = (&*self.credentials, self.job.consul.settings());
        let (sink, ca) = (args.token_sink_file.clone().filter(|_| !args.logs_in()), grpc.ca(&self.job.consul));
        let tokens = [sink, given.secret_file(), settings.token_file.clone()];
        let tls = [ca.map(Path::to_owned), settings.client_cert.clone(), settings.client_key.clone()];
        tokens.into_iter().chain(tls).flatten().collect()
    }

    async fn refresh(&mut self) -> Result<String, CommandError> {
        let served = if self.is_due() {
            self.serve_with_new_login().await
        } else {
            let (client, source) = self.credentials.client().await?;
            self.serve_with(client, source).await
        };
        self.log_in_anew_if_refused(served)
    }

    async fn check(&mut self) -> Result<(), CommandError> {
        let Some((client, _)) = &self.in_use else { return Ok(()) };
        let mut checked = self.job.check_registered(client).await;
        if checked.is_ok() && self.next_review <= Instant::now() {
            self.next_review = Instant::now() + REVIEW;
            checked = self.job.check_rights(client).await;
        }
        match &checked {
            Err(CommandError::Fault(fault)) if fault.is_denial() => self.denial = Some(fault.clone()),
            Err(_) => {}
            Ok(()) => return self.denial.clone().map_or(Ok(()), |denial| Err(denial.into())),
        }
        self.log_in_anew_if_refused(checked)
    }

    fn is_due(&self) -> bool {
        self.next_login.is_some_and(|time| time <= Instant::now())
    }

    fn advice(&self) -> Option<&'static str> {
        let speaks_v2 = self.in_use.as_ref().is_some_and(|(_, served)| served.xds == Xds::V2);
        speaks_v2.then_some(". This Consul speaks only xDS v2, which needs an Envoy before 1.17")
    }

    async fn deregister(&mut self) -> Result<(), CommandError> {
        if !self.job.may_have_registered.get() {
            return Ok(());
        }
        // The token in use may have been revoked a moment ago, and the one in its file may be a wrong one.
        for client in self.in_use.iter().map(|(client, _)| client).chain(&self.candidate) {
            if self.deregister_with(client).await.is_ok() {
                return Ok(());
            }
        }
        self.deregister_with(&self.credentials.client().await?.0).await
    }

    async fn log_out(&mut self) -> Result<(), CommandError> {
        self.log_out_candidate().await?;
        let Some(login) = self.credentials.login.lock().clone() else { return Ok(()) };
        self.job.consul.with_token(Some(login)).logout().await?;
        self.job.flags.login.remove_sink();
        tracing::info!("logged out");
        Ok(())
    }
}

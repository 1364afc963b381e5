//! The relays of the node's proxies. Nothing of one is stored: after a restart, the first pass starts it again.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_consul::GrpcArgs;
use pillion_envoy::XdsConnector;
use pillion_envoy::relay::{Credentials, Relay, Report, State, Target};
use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::ProxySpec;
use pillion_sys::files::{self, Stamp};
use secrecy::SecretString;
use tokio_util::task::AbortOnDropHandle;

use super::seen::SeenRelay;
use super::{ProxyReconciler, Tokens};
use crate::output;

struct ProxyCredentials {
    tokens: Tokens,
    shares_token: bool,
    grpc: GrpcArgs,
    spec: Mutex<Arc<ProxySpec>>,
}

impl Credentials for ProxyCredentials {
    async fn token(&self) -> Result<Option<SecretString>, Fault> {
        let spec = self.spec.lock().clone();
        match &spec.token {
            Some(name) => self.tokens.secrets.read(name).await.map(Some),
            None if self.shares_token => self.tokens.own.token().await,
            None => Ok(None),
        }
    }

    async fn target(&self) -> Result<Target, Fault> {
        let consul = self.tokens.own.with_token(self.token().await?);
        let spec = self.spec.lock().clone();
        XdsConnector::find(&consul, &self.grpc, &spec).await?.target().await
    }
}

struct Running {
    relay: Relay<ProxyCredentials>,
    /// The socket was like this when it was made.
    socket: Stamp,
    renewed_for: Option<String>,
    /// This Envoy was connected when the bootstrap was last written, and so runs from an older one.
    outdated_envoy: Option<u64>,
    has_had_an_envoy: bool,
    _waking: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(crate) struct Relays(Mutex<HashMap<String, Running>>);

impl Relays {
    /// Returns `None` if there is neither a relay nor a socket that one has left.
    pub(super) fn observe(&self, resource: &str, socket: &Path) -> Option<SeenRelay> {
        let (mut all, stamp) = (self.0.lock(), files::stamp(socket));
        let Some(running) = all.get_mut(resource) else { return stamp.map(|_| SeenRelay::default()) };
        let Report { state, envoy, .. } = running.relay.reports().borrow().clone();
        running.has_had_an_envoy |= state != State::NoEnvoy;
        Some(SeenRelay {
            has_lost_its_envoy: running.has_had_an_envoy && state == State::NoEnvoy,
            spec: (stamp == running.socket).then(|| running.relay.credentials().spec.lock().clone()),
            renewed_for: running.renewed_for.clone(),
            state,
            is_envoy_outdated: envoy.is_some() && envoy == running.outdated_envoy,
        })
    }

    pub(super) fn renew(&self, resource: &str, credentials: String) {
        if let Some(running) = self.0.lock().get_mut(resource) {
            running.renewed_for = Some(credentials);
            running.relay.renew();
        }
    }

    pub(super) fn note_registration(&self, resource: &str) {
        if let Some(running) = self.0.lock().get(resource) {
            running.relay.note_registration();
        }
    }

    pub(super) fn note_new_bootstrap(&self, resource: &str) {
        if let Some(running) = self.0.lock().get_mut(resource) {
            running.outdated_envoy = running.relay.reports().borrow().envoy;
        }
    }

    pub(super) async fn stop(&self, resource: &str, socket: &Path) -> Result<(), Fault> {
        self.0.lock().remove(resource);
        files::attempt("remove", socket, files::remove).await
    }
}

impl ProxyReconciler {
    /// A relay that runs only takes the new spec, and a new socket if its own has been changed. Envoy's stream goes on.
    pub(super) fn start_relay(&self, resource: &str, socket: &Path, spec: Arc<ProxySpec>) -> Result<(), Fault> {
        let mut all = self.relays.0.lock();
        if let Some(running) = all.get_mut(resource) {
            *running.relay.credentials().spec.lock() = spec;
            if running.socket != files::stamp(socket) {
                running.relay.listen_on(output::listen(socket, self.owner)?);
                running.socket = files::stamp(socket);
            }
            return Ok(());
        }
        let (tokens, shares_token, grpc) = (self.tokens.clone(), self.shares_token, self.grpc.clone());
        let credentials = Arc::new(ProxyCredentials { tokens, shares_token, grpc, spec: spec.into() });
        let relay = Relay::start(output::listen(socket, self.owner)?, credentials);
        let (mut reports, poller, name) = (relay.reports(), self.poller.clone(), resource.to_owned());
        let _waking = AbortOnDropHandle::new(tokio::spawn(async move {
            while reports.changed().await.is_ok() {
                poller.wake(&name);
            }
        }));
        all.insert(
            resource.into(),
            Running {
                relay,
                socket: files::stamp(socket),
                renewed_for: None,
                outdated_envoy: None,
                has_had_an_envoy: false,
                _waking,
            },
        );
        Ok(())
    }
}

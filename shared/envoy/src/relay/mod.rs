//! A relay between one proxy's Envoy and Consul, so that Envoy holds no token, and a new one needs no restart.
//!
//! Envoy connects to a private socket, in plaintext. The relay adds the token, speaks TLS to Consul, and passes the
//! messages on as they are. `server` takes Envoy's calls, `call` forwards one, and `upstream` keeps the token and the
//! connection. `report` learns from Envoy's acknowledgements whether it has accepted what it was sent,
//! and `resync` mends what a rejection leaves behind.

mod call;
mod method;
mod pipe;
mod report;
pub(crate) mod resync;
mod server;
mod upstream;

use std::sync::Arc;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use report::{Report, State};
pub use upstream::{Credentials, Target};

use report::Reporter;
use upstream::Upstream;

/// Dropping it stops it from taking connections. Those that are open go on, since their Envoy may still be draining.
pub struct Relay<C> {
    upstream: Arc<Upstream<C>>,
    reports: watch::Receiver<Report>,
    reporter: Arc<Reporter>,
    server: AbortOnDropHandle<()>,
}

impl<C: Credentials> Relay<C> {
    /// Whoever can connect to `listener` acts with the token, so its socket must be private.
    pub fn start(listener: UnixListener, credentials: Arc<C>) -> Self {
        let (upstream, (reporter, reports)) = (Arc::new(Upstream::new(credentials)), Reporter::new());
        let server = server::start(listener, upstream.clone(), reporter.clone());
        Self { upstream, reports, reporter, server }
    }

    /// Takes new connections from this listener, in place of the last one.
    pub fn listen_on(&mut self, listener: UnixListener) {
        self.server = server::start(listener, self.upstream.clone(), self.reporter.clone());
    }

    pub fn credentials(&self) -> &C {
        &self.upstream.credentials
    }

    /// Moves Envoy's stream to the current credentials, if it has others. Call it once those are known to work: until
    /// then, the relay gives up the ones in use only when they fail.
    pub fn renew(&self) {
        self.upstream.renew();
    }

    /// Call it once the proxy has been registered anew. That may be the cure for a rejection, which is then retried early.
    pub fn note_registration(&self) {
        self.upstream.registrations.notify_one();
    }

    pub fn reports(&self) -> watch::Receiver<Report> {
        self.reports.clone()
    }
}

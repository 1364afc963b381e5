//! The relay's way to Consul: the token and the connection in use. Each is kept until it fails, or is renewed.

use std::sync::Arc;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_tls::GrpcTls;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::{Notify, watch};

use crate::dialer::{DialError, Dialer};

/// One stream that is not being read must not use up the window that the others share.
pub(super) const CONNECTION_WINDOW: u32 = 1 << 20;
pub(super) const SEND_BUFFER: usize = 64 << 10;

/// Reads what a relay is to use now, from wherever that is kept.
pub trait Credentials: Send + Sync + 'static {
    fn token(&self) -> impl Future<Output = Result<Option<SecretString>, Fault>> + Send;

    fn target(&self) -> impl Future<Output = Result<Target, Fault>> + Send;
}

/// Where Consul's gRPC port is, and the TLS that it needs.
#[derive(Clone, PartialEq)]
pub struct Target {
    pub address: XdsAddress,
    pub tls: Option<GrpcTls>,
}

struct Connection {
    target: Target,
    dialer: Dialer,
    sender: SendRequest<Bytes>,
}

/// What one try at a call goes by.
pub(super) struct Route {
    pub(super) token: Option<SecretString>,
    connection: Arc<Connection>,
    /// This has seen the renewals from before the route was chosen.
    renewals: watch::Receiver<()>,
}

impl Route {
    pub(super) fn dialer(&self) -> &Dialer {
        &self.connection.dialer
    }

    pub(super) async fn open(&self, path: &str) -> Result<(ResponseFuture, SendStream<Bytes>), DialError> {
        let request = self.dialer().request(path, self.token.as_ref())?;
        Ok(self.connection.sender.clone().ready().await?.send_request(request, false)?)
    }

    fn has_token(&self, other: Option<&SecretString>) -> bool {
        self.token.as_ref().map(ExposeSecret::expose_secret) == other.map(ExposeSecret::expose_secret)
    }
}

pub(super) struct Upstream<C> {
    pub(super) credentials: Arc<C>,
    token: parking_lot::Mutex<Option<Option<SecretString>>>,
    connection: parking_lot::Mutex<Option<Arc<Connection>>>,
    /// Calls that find no connection wait for one of them to make it.
    connecting: tokio::sync::Mutex<()>,
    pub(super) renewals: watch::Sender<()>,
    /// The proxy has been registered anew.
    pub(super) registrations: Notify,
}

impl<C: Credentials> Upstream<C> {
    pub(super) fn new(credentials: Arc<C>) -> Self {
        let (token, connection, connecting, renewals, registrations) = Default::default();
        Self { credentials, token, connection, connecting, renewals, registrations }
    }

    pub(super) async fn route(&self) -> Result<Route, Fault> {
        let renewals = self.renewals.subscribe();
        let connection = self.connection().await?;
        let known = self.token.lock().clone();
        let token = match known {
            Some(token) => token,
            None => self.credentials.token().await?,
        };
        *self.token.lock() = Some(token.clone());
        Ok(Route { token, connection, renewals })
    }

    async fn connection(&self) -> Result<Arc<Connection>, Fault> {
        let _turn = self.connecting.lock().await;
        if let Some(known) = self.connection.lock().clone() {
            return Ok(known);
        }
        let target = self.credentials.target().await?;
        let dialer = Dialer::new(&target.address, target.tls.as_ref());
        let sender = match connect(&dialer).await {
            Ok(sender) => sender,
            Err(error) => return Err(dialer.explain(error).await),
        };
        Ok(self.connection.lock().insert(Arc::new(Connection { target, dialer, sender })).clone())
    }

    pub(super) fn forget_token(&self) {
        *self.token.lock() = None;
    }

    /// The connection closes once the calls on it have ended.
    pub(super) fn forget_connection(&self, failed: &Route) {
        self.connection.lock().take_if(|known| Arc::ptr_eq(known, &failed.connection));
    }

    pub(super) fn renew(&self) {
        self.forget_token();
        *self.connection.lock() = None;
        self.renewals.send_replace(());
    }

    /// Returns after a renewal that has brought other credentials than those of `route`. What cannot be read is no
    /// reason to give up a stream that works.
    pub(super) async fn until_replaced(&self, route: &Route) {
        let mut renewals = route.renewals.clone();
        while renewals.changed().await.is_ok() {
            // The future is boxed, since it is large, and a stream is mostly waiting above.
            let target = Box::pin(self.credentials.target()).await;
            if target.is_ok_and(|target| target != route.connection.target) {
                return self.forget_connection(route);
            }
            if self.credentials.token().await.is_ok_and(|token| !route.has_token(token.as_ref())) {
                return self.forget_token();
            }
        }
    }
}

async fn connect(dialer: &Dialer) -> Result<SendRequest<Bytes>, DialError> {
    let mut settings = h2::client::Builder::new();
    settings.initial_connection_window_size(CONNECTION_WINDOW).max_send_buffer_size(SEND_BUFFER).enable_push(false);
    let (sender, connection) = settings.handshake(dialer.connect().await?).await?;
    tokio::spawn(connection);
    Ok(sender)
}

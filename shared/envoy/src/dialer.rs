//! Connects to Consul's gRPC port as Envoy would, and explains what fails. The probe and the relay share it.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use pillion_consul::{no_leader, rate_limited, token_header};
use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::{self, ConnectionError, Socket};
use pillion_tls::{GrpcTls, Tls};
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::grpc::{CONTENT_TYPE, PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNAUTHENTICATED};
use crate::proto::TOKEN_HEADER;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A host that has vanished is noticed after ten times this. HTTP/2's pings will not do, since Consul limits them.
const KEEPALIVE: Duration = Duration::from_secs(3);

pub(crate) enum DialError {
    Explained(Fault),
    Io(io::Error),
    NotHttp2,
}

impl From<h2::Error> for DialError {
    fn from(error: h2::Error) -> Self {
        if error.is_library() {
            return Self::NotHttp2;
        }
        Self::Io(error.into_io().unwrap_or_else(|| io::ErrorKind::ConnectionReset.into()))
    }
}

/// Fails with a timeout unless `step`, which is a part of connecting, ends in time.
pub(crate) async fn in_time<T>(step: impl Future<Output = Result<T, DialError>>) -> Result<T, DialError> {
    timeout(CONNECT_TIMEOUT, step).await.map_err(|elapsed| DialError::Io(elapsed.into()))?
}

#[derive(Clone)]
pub(crate) struct Dialer {
    address: XdsAddress,
    /// Messages name the address in this form.
    pub(crate) at: String,
    pub(crate) tls: Option<Arc<Tls>>,
}

impl Dialer {
    pub(crate) fn new(address: &XdsAddress, tls: Option<&GrpcTls>) -> Self {
        let at = match address {
            XdsAddress::Tcp { address, .. } => address.to_string(),
            unix => unix.to_string(),
        };
        Self { address: address.clone(), tls: tls.map(|tls| Tls::like_envoy(tls, &at)), at }
    }

    pub(crate) async fn connect(&self) -> Result<Box<dyn Socket>, DialError> {
        in_time(async { self.open_socket().await.map_err(DialError::Io) }).await
    }

    async fn open_socket(&self) -> io::Result<Box<dyn Socket>> {
        let socket: Box<dyn Socket> = match &self.address {
            XdsAddress::Tcp { address, .. } => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                sockopt::set_socket_keepalive(&socket, true)?;
                sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
                sockopt::set_tcp_keepintvl(&socket, KEEPALIVE)?;
                Box::new(socket)
            }
            XdsAddress::Unix(path) => Box::new(UnixStream::connect(path).await?),
        };
        match &self.tls {
            // The name is an IP address so that, like Envoy, this sends no server name. None is checked.
            Some(tls) => transport::secure(socket, tls, ServerName::from(Ipv4Addr::LOCALHOST), "h2").await,
            None => Ok(socket),
        }
    }

    /// Builds the head of a call. `method` is its path.
    pub(crate) fn request(&self, method: &str, token: Option<&SecretString>) -> Result<Request<()>, DialError> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let mut request = Request::post(format!("{scheme}://local_agent{method}"))
            .header("content-type", CONTENT_TYPE)
            .header("te", "trailers");
        if let Some(token) = token {
            request = request.header(TOKEN_HEADER, token_header(token).map_err(DialError::Explained)?);
        }
        request.body(()).map_err(|_| DialError::NotHttp2)
    }

    /// Explains the status with which Consul ended a stream. Its `words` must hold no token.
    pub(crate) fn explain_status(&self, code: u32, words: &str) -> Fault {
        let refused =
            |reason| Fault::awaited(reason, format!("the gRPC port at {} refuses the token: {words}", self.at));
        match code {
            PERMISSION_DENIED => refused(Reason::TokenDenied),
            UNAUTHENTICATED => refused(Reason::TokenNotFound),
            RESOURCE_EXHAUSTED => rate_limited(&self.at, words),
            _ if words.starts_with("failed to generate") => {
                // The cause comes after two preambles, which would fill the message.
                let cause = words.split_once("\": ").map_or(words, |(_, cause)| cause);
                Fault::stalled(Reason::InvalidProxyConfig, format!("Consul cannot configure the proxy: {cause}"))
                    .with_hint("Correct that setting in the `config` of the proxy or its upstream, or in its defaults")
            }
            _ => no_leader(&self.at, words)
                .unwrap_or_else(|| self.unreachable(format_args!("it ended the stream with status {code}: {words}"))),
        }
    }

    pub(crate) async fn explain(&self, error: DialError) -> Fault {
        let error = match error {
            DialError::Explained(fault) => return fault,
            DialError::NotHttp2 => return self.unexpected_tls().await.unwrap_or_else(|| self.not_xds()),
            DialError::Io(error) => error,
        };
        let cause = match ConnectionError::of(&error, self.tls.as_deref()) {
            ConnectionError::Tls(fault) => return fault,
            ConnectionError::NotTls => return self.tls_mismatch("does not speak", ""),
            ConnectionError::HungUp => match self.unexpected_tls().await {
                Some(fault) => return fault,
                None => "it closed the connection".into(),
            },
            // The cause may be a TLS alert, of which the HTTP/2 library keeps only the text.
            ConnectionError::Other(cause) => cause,
        };
        let refusal = async { transport::listen_for_refusal(self.open_socket(), self.tls.as_ref()?).await };
        refusal.await.unwrap_or_else(|| self.unreachable(cause))
    }

    /// Finds out whether a port that failed in plaintext speaks TLS.
    async fn unexpected_tls(&self) -> Option<Fault> {
        let connect = |tls| async move { Self { tls: Some(tls), ..self.clone() }.open_socket().await };
        (self.tls.is_none() && transport::takes_tls(connect).await).then(|| self.tls_mismatch("speaks", "https://"))
    }

    fn tls_mismatch(&self, verb: &str, scheme: &str) -> Fault {
        let hint = match self.address {
            XdsAddress::Tcp { .. } => format!("Give the gRPC address as `{scheme}{}`", self.at),
            XdsAddress::Unix(_) => "Set `CONSUL_GRPC_CACERT` to the CA that signed its certificate".into(),
        };
        Fault::stalled(Reason::SchemeMismatch, format!("the gRPC port at {} {verb} TLS", self.at)).with_hint(hint)
    }

    pub(crate) fn not_xds(&self) -> Fault {
        Fault::stalled(Reason::SchemeMismatch, format!("what answers at {} is not Consul's gRPC port", self.at))
            .with_hint(
                "Correct `CONSUL_GRPC_ADDR`, or the proxy's `xds_address`; the port is usually 8502, or 8503 for TLS",
            )
    }

    /// Consul has let a stream in, and sends nothing on it.
    pub(crate) fn silence(&self) -> Fault {
        self.unreachable("the stream stays silent").with_hint(
            "Check that this port is of the agent that has the proxy, and that the token which registered the proxy is valid, with service:write on its service and service:read on its upstreams; the agent's log has `proxycfg` errors",
        )
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Fault {
        Fault::awaited(Reason::GrpcUnreachable, format!("no configuration from the gRPC port at {}: {cause}", self.at))
    }
}

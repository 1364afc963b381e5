//! Opens TLS connections, and finds out why a connection failed below HTTP.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use pillion_schemas::Fault;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_rustls::TlsConnector;

use crate::client::{GrpcTls, Tls};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub enum ConnectionError {
    /// TLS failed, and the fault names the cause.
    Tls(Fault),
    /// The server does not speak TLS.
    NotTls,
    /// The server took the connection, and ended it without a word.
    HungUp,
    Other(String),
}

/// Lists `error` and its causes. An `io::Error` hides what it wraps from `source`.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

impl ConnectionError {
    pub fn of(error: &(dyn Error + 'static), tls: Option<&Tls>) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if let Some(error) = causes(error).find_map(|cause| cause.downcast_ref()) {
            return Self::of_tls(error, tls);
        }
        match causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>()).last() {
            Some(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => Self::HungUp,
            Some(error) if error.kind() == io::ErrorKind::NotFound => Self::Other("there is no such socket".into()),
            Some(error) if error.raw_os_error().is_some() => Self::Other(error.kind().to_string()),
            Some(error) => Self::Other(error.to_string()),
            None => Self::HungUp,
        }
    }

    fn of_tls(error: &rustls::Error, tls: Option<&Tls>) -> Self {
        use rustls::AlertDescription::*;
        use rustls::Error::{AlertReceived, InvalidMessage, Other};
        let fault = match error {
            AlertReceived(
                BadCertificate | CertificateRequired | UnknownCA | CertificateExpired | CertificateUnknown,
            ) => tls.map(Tls::client_certificate_refused),
            AlertReceived(HandshakeFailure | ProtocolVersion) => tls.and_then(Tls::handshake_refused),
            InvalidMessage(_) => return Self::NotTls,
            // Our own verifier reports its faults this way.
            Other(other) => other.0.downcast_ref().cloned(),
            _ => None,
        };
        fault.map_or_else(|| Self::Other(error.to_string()), Self::Tls)
    }
}

pub async fn secure(
    socket: impl Socket + 'static,
    tls: &Arc<Tls>,
    name: ServerName<'static>,
    protocol: &str,
) -> io::Result<Box<dyn Socket>> {
    let mut config = tls.config().map_err(io::Error::other)?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(name, socket).await?))
}

/// Opens a new connection to an HTTPS API.
pub async fn dial(host: &str, port: u16, tls: &Arc<Tls>) -> io::Result<Box<dyn Socket>> {
    let socket = tokio::net::TcpStream::connect((host, port)).await?;
    secure(socket, tls, ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, "http/1.1").await
}

/// With TLS 1.3 a server refuses a client's certificate after the handshake, and a request that
/// crosses its alert is met with a reset. So this connects once more, and only listens.
pub async fn listen_for_refusal(
    connection: impl Future<Output = io::Result<Box<dyn Socket>>>,
    tls: &Tls,
) -> Option<Fault> {
    if !tls.was_asked_for_a_certificate() {
        return None;
    }
    let heard = tokio::time::timeout(Duration::from_secs(2), async { connection.await?.read_u8().await }).await;
    match ConnectionError::of(&heard.ok()?.err()?, Some(tls)) {
        ConnectionError::Tls(fault) => Some(fault),
        _ => None,
    }
}

/// A gRPC server greets at once. If that arrives before the request is sent, it shows only as a lost connection.
pub async fn speaks_first(connection: impl Future<Output = io::Result<impl Socket>>) -> bool {
    let heard = tokio::time::timeout(Duration::from_millis(200), async { connection.await?.read_u8().await }).await;
    // Consul itself may start with an `HTTP/1.1 429`.
    matches!(heard, Ok(Ok(first)) if first != b'H')
}

/// A TLS server hangs up on plain text as one that is going down does. Only a handshake tells them apart.
pub async fn takes_tls<F: Future<Output = io::Result<Box<dyn Socket>>>>(connect: impl FnOnce(Arc<Tls>) -> F) -> bool {
    let tls = Tls::like_envoy(&GrpcTls { ca: String::new(), identity: None }, "");
    // With no CA, getting as far as the certificate is the answer.
    let ended = tokio::time::timeout(Duration::from_secs(5), connect(tls.clone())).await;
    matches!(ended, Ok(Err(error)) if matches!(ConnectionError::of(&error, Some(&tls)), ConnectionError::Tls(_)))
}

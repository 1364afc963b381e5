//! A fake xDS v3 server, which records the token and the first message of each stream. It has no resources.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_envoy::proto::{DeltaDiscoveryResponse, ResourceType};
use prost::Message;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

const METHOD: &str = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources";

/// A stream's token, and its first message as text.
type Streams = Arc<Mutex<Vec<(String, String)>>>;

pub struct FakeAds {
    pub address: SocketAddr,
    streams: Streams,
    _server: AbortOnDropHandle<()>,
}

impl FakeAds {
    /// Listens on a port and on `socket`. With a directory of certificates, it speaks TLS and requires the client's.
    pub async fn start(socket: &Path, certificates: Option<&Path>) -> Self {
        let (tcp, unix) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), UnixListener::bind(socket).unwrap());
        let (address, streams, tls) = (tcp.local_addr().unwrap(), Streams::default(), certificates.map(acceptor));
        let log = streams.clone();
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Ok((socket, _)) = tcp.accept() => connections.spawn(secure(socket, tls.clone(), log.clone())),
                    Ok((socket, _)) = unix.accept() => connections.spawn(secure(socket, tls.clone(), log.clone())),
                };
            }
        });
        Self { address, streams, _server: AbortOnDropHandle::new(server) }
    }

    /// The first message of each stream so far, as text.
    pub fn openings(&self) -> Vec<String> {
        self.streams.lock().iter().map(|(_, message)| message.clone()).collect()
    }

    /// Whether a real Envoy has opened a stream with this token.
    pub fn has_envoy_with(&self, token: &str) -> bool {
        self.streams.lock().iter().any(|(given, message)| given == token && message.contains("envoy.filters."))
    }

    /// The token of the stream that a real Envoy has opened for this proxy.
    pub fn token_of_envoy(&self, proxy_id: &str) -> Option<String> {
        // Only Envoy lists its extensions.
        let is_it = |message: &str| message.contains(proxy_id) && message.contains("envoy.filters.");
        self.streams.lock().iter().find(|(_, message)| is_it(message)).map(|(token, _)| token.clone())
    }
}

pub(crate) fn acceptor(directory: &Path) -> TlsAcceptor {
    let provider = Arc::new(pillion_tls::provider());
    let certificate = |name| CertificateDer::from_pem_file(directory.join(name)).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build().unwrap())
        .with_single_cert(
            vec![certificate("agent.pem")],
            PrivateKeyDer::from_pem_file(directory.join("agent.key")).unwrap(),
        );
    Arc::new(config.unwrap()).into()
}

async fn secure(socket: impl AsyncRead + AsyncWrite + Unpin, tls: Option<TlsAcceptor>, log: Streams) -> Option<()> {
    match tls {
        Some(tls) => serve(tls.accept(socket).await.ok()?, log).await,
        None => serve(socket, log).await,
    }
}

fn empty_response(of: ResourceType) -> bytes::Bytes {
    let response = DeltaDiscoveryResponse { type_url: of.v3_url(), nonce: "1".into(), ..Default::default() };
    let message = response.encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
}

async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin, log: Streams) -> Option<()> {
    let (mut connection, mut streams) = (h2::server::handshake(socket).await.ok()?, JoinSet::new());
    loop {
        let ((request, mut respond), log) = (connection.accept().await?.ok()?, log.clone());
        streams.spawn(async move {
            let head = http::Response::builder().header("content-type", "application/grpc");
            if request.uri().path() != METHOD {
                return respond.send_response(head.header("grpc-status", 12).body(()).ok()?, true).ok().map(drop);
            }
            let token = request.headers().get("x-consul-token").map_or("", |token| token.to_str().unwrap()).to_owned();
            let mut body = request.into_body();
            let first = body.data().await?.ok()?;
            body.flow_control().release_capacity(first.len()).ok()?;
            log.lock().push((token, String::from_utf8_lossy(&first).into()));
            let mut stream = respond.send_response(head.body(()).ok()?, false).ok()?;
            stream.send_data(empty_response(ResourceType::Cluster), false).ok()?;
            // Envoy asks for its listeners once it has its clusters.
            let (mut awaited, mut heard) = (Some(ResourceType::Listener.v3_url()), String::new());
            loop {
                let data = body.data().await?.ok()?;
                body.flow_control().release_capacity(data.len()).ok()?;
                heard += &String::from_utf8_lossy(&data);
                if awaited.take_if(|url| heard.contains(url.as_str())).is_some() {
                    stream.send_data(empty_response(ResourceType::Listener), false).ok()?;
                }
            }
        });
    }
}

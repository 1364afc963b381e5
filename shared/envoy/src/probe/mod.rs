//! Opening a proxy's xDS stream as Envoy would, to learn whether Envoy will get in.

mod messages;
mod stream;

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use pillion_consul::{Consul, Permission, no_leader, rate_limited, redacted, token_header};
use pillion_schemas::kinds::proxy::{Xds, XdsAddress};
use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::{self, Breakdown, Socket};
use pillion_tls::{Certificate, GrpcTls, Tls};
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use messages::Type;
pub use messages::XdsResources;
use stream::Answer;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Consul mostly answers within milliseconds or not at all. A late answer still counts while the stand-in is asked.
const SILENCE: Duration = Duration::from_millis(150);
/// Consul gathers a proxy's changes for 200 ms before it sends them. What has not come after this is not coming.
const PATIENCE: Duration = Duration::from_secs(2);

/// Limits how many probes of this process are connected at once.
static CONNECTIONS: Semaphore = Semaphore::const_new(32);

/// All that Envoy will come with.
pub(crate) struct XdsProbe<'a> {
    pub address: &'a XdsAddress,
    pub tls: Option<&'a GrpcTls>,
    /// The versions to try, in turn.
    pub versions: &'a [Xds],
    pub depth: ProbeDepth<'a>,
}

/// How far a probe goes. From 1.10, Consul logs an error for each stream that its client ends.
#[derive(Clone, Copy)]
pub enum ProbeDepth<'a> {
    /// It opens no stream, and takes the first version on trust.
    Connection,
    /// It opens a stream for no proxy, to learn the version.
    Version,
    Proxy(&'a ProbedProxy<'a>),
}

pub struct ProbedProxy<'a> {
    pub id: &'a str,
    /// The service that it stands for.
    pub service: &'a str,
    /// Envoy's node metadata, by which Consul finds the proxy.
    pub metadata: BTreeMap<&'a str, &'a str>,
    /// Consul says nothing to a gateway that has no entry yet.
    pub may_be_silent: bool,
    /// With none, any configuration will do.
    pub expected: &'a XdsResources,
}

#[derive(Clone, Debug)]
pub(crate) struct ProbeResult {
    pub xds: Xds,
    /// Those that the connection rested on.
    pub certificates: Vec<Certificate>,
    pub wants_client_certificate: bool,
    /// What was expected and did not come.
    pub missing: XdsResources,
}

enum Failure {
    Named(Fault),
    Io(io::Error),
    /// The bytes are not HTTP/2.
    Garbled,
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        if error.is_library() {
            return Self::Garbled;
        }
        Self::Io(error.into_io().unwrap_or_else(|| io::ErrorKind::ConnectionReset.into()))
    }
}

/// One visit to the gRPC port.
struct Visit<'a> {
    consul: &'a Consul,
    probe: &'a XdsProbe<'a>,
    tls: Option<Arc<Tls>>,
    token: Option<SecretString>,
    at: String,
}

impl XdsProbe<'_> {
    /// Succeeds only if Envoy, with this very token, would be given its configuration.
    pub(crate) async fn run(&self, consul: &Consul) -> Result<ProbeResult, Fault> {
        let probe = self;
        let at = match probe.address {
            XdsAddress::Tcp { address, .. } => address.to_string(),
            unix => unix.to_string(),
        };
        let tls = probe.tls.map(|given| Tls::like_envoy(given, &at));
        let visit = Visit { consul, probe, tls, token: consul.token().await?, at };
        let _slot = CONNECTIONS.acquire().await;
        match visit.run().await {
            Ok((xds, missing)) => Ok(ProbeResult {
                xds,
                certificates: visit.tls.iter().flat_map(|tls| tls.certificates()).collect(),
                wants_client_certificate: visit.tls.iter().any(|tls| tls.was_asked_for_a_certificate()),
                missing,
            }),
            Err(failure) => Err(visit.explain(failure).await),
        }
    }
}

impl Visit<'_> {
    async fn connect(&self) -> io::Result<Box<dyn Socket>> {
        let socket: Box<dyn Socket> = match self.probe.address {
            XdsAddress::Tcp { address, .. } => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                Box::new(socket)
            }
            XdsAddress::Unix(path) => Box::new(UnixStream::connect(path).await?),
        };
        match &self.tls {
            // An address, so that like Envoy it sends no server name. None is checked.
            Some(tls) => transport::secure(socket, tls, ServerName::from(Ipv4Addr::LOCALHOST), "h2").await,
            None => Ok(socket),
        }
    }

    async fn run(&self) -> Result<(Xds, XdsResources), Failure> {
        let socket =
            timeout(CONNECT_TIMEOUT, self.connect()).await.map_err(Into::into).flatten().map_err(Failure::Io)?;
        let (sender, mut connection) = h2::client::handshake(socket).await?;
        let mut pings = connection.ping_pong().ok_or(Failure::Garbled)?;
        // Silence on a stream means something only from a server that is known to be listening.
        let pong = async {
            let pong = timeout(CONNECT_TIMEOUT, pings.ping(h2::Ping::opaque())).await;
            pong.map_err(|elapsed| Failure::Io(elapsed.into()))?.map_err(Failure::from)
        };
        let streams = async {
            for xds in self.probe.versions {
                if let Some(missing) = self.open_stream(sender.clone(), *xds).await? {
                    return Ok((*xds, missing));
                }
            }
            Err(Failure::Named(match self.probe.versions {
                [only] => Fault::stalled(
                    Reason::Unsupported,
                    format!("the gRPC port at {} does not speak xDS {only}", self.at),
                )
                .with_hint("Leave `xds` unset; Consul speaks v2 up to 1.9, and v3 from 1.10"),
                _ => self.not_xds(),
            }))
        };
        let mut talk = std::pin::pin!(async {
            let (pong, streams) = tokio::join!(pong, streams);
            pong.and(streams)
        });
        tokio::select! {
            biased;
            ended = connection => ended?,
            judged = &mut talk => return judged,
        }
        // The server's last words may have come with the end of the connection.
        talk.await
    }

    /// What did not come, or `None` if the server lacks this version. If it keeps the proxy out, that is the error.
    async fn open_stream(
        &self,
        sender: h2::client::SendRequest<Bytes>,
        xds: Xds,
    ) -> Result<Option<XdsResources>, Failure> {
        let proxy = match self.probe.depth {
            ProbeDepth::Connection => return Ok(Some(XdsResources::default())),
            ProbeDepth::Version => None,
            ProbeDepth::Proxy(proxy) => Some(proxy),
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let mut request = Request::post(format!("{scheme}://local_agent/{}", messages::method(xds)))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if let Some(token) = &self.token {
            request = request.header("x-consul-token", token_header(token).map_err(Failure::Named)?);
        }
        let request = request.body(()).map_err(|_| Failure::Garbled)?;
        // The stream stays open, as Envoy's does: Consul takes its end as a goodbye.
        let (response, mut requests) = sender.ready().await?.send_request(request, false)?;
        let mut missing = proxy.map(|proxy| proxy.expected.clone()).unwrap_or_default();
        let (id, metadata) = proxy.map(|proxy| (proxy.id, proxy.metadata.clone())).unwrap_or_default();
        let more = if missing.is_empty() { &[][..] } else { &[Type::Endpoint, Type::Listener] };
        for of in [Type::Cluster].iter().chain(more) {
            // A server that lacks the method may have closed the stream already, and its answer says so.
            let _ = requests.send_data(messages::subscription(xds, id, &metadata, *of), false);
        }
        let answer = tokio::select! {
            biased;
            answer = stream::first_answer(response) => answer?,
            verdict = self.stand_in(proxy) => return verdict.map(|()| Some(missing)).map_err(Failure::Named),
        };
        match (answer, proxy) {
            (Answer::Configuration(body, received), _) => {
                let rest = stream::wait_for(&mut missing, xds, (body, received), &mut requests);
                timeout(PATIENCE, rest).await.unwrap_or(Ok(()))?;
                Ok(Some(missing))
            }
            (Answer::NotGrpc, _) => Err(Failure::Named(self.not_xds())),
            (Answer::Status(12, _), _) => Ok(None),
            (Answer::Status(..), None) => Ok(Some(missing)),
            (Answer::Status(code, words), Some(proxy)) => Err(Failure::Named(self.refusal(proxy, code, words).await)),
        }
    }

    async fn refusal(&self, proxy: &ProbedProxy<'_>, code: u32, words: String) -> Fault {
        let words = redacted(words, self.token.as_ref());
        match code {
            7 | 16 => {
                self.consul.denial(&words, self.token.as_ref(), &[Permission::WriteService(proxy.service.into())]).await
            }
            8 => rate_limited(&self.at, &words),
            _ if words.starts_with("failed to generate") => {
                // The cause comes after two preambles, which would fill the message.
                let cause = words.split_once("\": ").map_or(words.as_str(), |(_, cause)| cause);
                Fault::stalled(Reason::InvalidProxyConfig, format!("Consul cannot configure the proxy: {cause}"))
                    .with_hint("Correct that setting in the `config` of the proxy or its upstream, or in its defaults")
            }
            _ => no_leader(&self.at, &words)
                .unwrap_or_else(|| self.unreachable(format_args!("it ended the stream with status {code}: {words}"))),
        }
    }

    /// Consul stays silent with Connect off, with no leader, and for a gateway that has no entry yet.
    /// Asking for a leaf certificate shows that the CA works.
    async fn stand_in(&self, proxy: Option<&ProbedProxy<'_>>) -> Result<(), Fault> {
        tokio::time::sleep(SILENCE).await;
        let Some(proxy) = proxy else { return Ok(()) };
        self.consul.leader().await?;
        self.consul.check_connect().await?;
        self.consul.check_leaf(proxy.service).await?;
        if proxy.may_be_silent {
            return Ok(());
        }
        tokio::time::sleep(PATIENCE).await;
        Err(self.unreachable("the stream stays silent").with_hint(
            "Check that this port is of the agent that has the proxy, and that the token which registered the proxy has service:write on its service and service:read on its upstreams; the agent's log has `proxycfg` errors",
        ))
    }

    async fn explain(&self, failure: Failure) -> Fault {
        let error = match failure {
            Failure::Named(fault) => return fault,
            Failure::Garbled if self.tls.is_none() && self.takes_tls().await => {
                return self.mismatch("speaks", "https://");
            }
            Failure::Garbled => return self.not_xds(),
            Failure::Io(error) => error,
        };
        let cause = match Breakdown::of(&error, self.tls.as_deref()) {
            Breakdown::Named(fault) => return fault,
            Breakdown::NotTls => return self.mismatch("does not speak", ""),
            Breakdown::HungUp if self.tls.is_none() && self.takes_tls().await => {
                return self.mismatch("speaks", "https://");
            }
            Breakdown::HungUp => "it closed the connection".into(),
            // It may be a TLS alert, of which the HTTP/2 library keeps only the text.
            Breakdown::Other(cause) => cause,
        };
        let refusal = async { transport::listen_for_refusal(self.connect(), self.tls.as_ref()?).await };
        refusal.await.unwrap_or_else(|| self.unreachable(cause))
    }

    async fn takes_tls(&self) -> bool {
        let attempt = |tls| Visit { tls: Some(tls), token: None, at: self.at.clone(), ..*self };
        transport::takes_tls(|tls| async move { attempt(tls).connect().await }).await
    }

    fn mismatch(&self, verb: &str, scheme: &str) -> Fault {
        let hint = match self.probe.address {
            XdsAddress::Tcp { .. } => format!("Give the gRPC address as `{scheme}{}`", self.at),
            XdsAddress::Unix(_) => "Set `CONSUL_GRPC_CACERT` to the CA that signed its certificate".into(),
        };
        Fault::stalled(Reason::SchemeMismatch, format!("the gRPC port at {} {verb} TLS", self.at)).with_hint(hint)
    }

    fn not_xds(&self) -> Fault {
        Fault::stalled(Reason::SchemeMismatch, format!("what answers at {} is not Consul's gRPC port", self.at))
            .with_hint(
                "Correct `CONSUL_GRPC_ADDR`, or the proxy's `xds_address`; the port is usually 8502, or 8503 for TLS",
            )
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Fault {
        Fault::awaited(Reason::GrpcUnreachable, format!("no configuration from the gRPC port at {}: {cause}", self.at))
    }
}

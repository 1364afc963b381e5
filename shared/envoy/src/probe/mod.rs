//! Opens a proxy's xDS stream as Envoy would, to learn whether Consul will serve it, and explains why not.

mod resources;
mod stream;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use http::Request;
use pillion_consul::{Consul, Permission, no_leader, rate_limited, redacted, token_header};
use pillion_schemas::kinds::proxy::{Registration, Xds, XdsAddress};
use pillion_schemas::{Fault, Reason};
use pillion_tls::Tls;
use pillion_tls::transport::{self, ConnectionError, Socket};
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

pub use resources::XdsResources;
use stream::FirstResponse;

use crate::proto::{ADS_V2, ADS_V3, Kind, Node, ResourceType, Struct, TOKEN_HEADER};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Consul mostly answers within milliseconds or not at all. A late answer still counts while its silence is examined.
const FIRST_RESPONSE_WAIT: Duration = Duration::from_millis(150);
/// Consul gathers a proxy's changes for 200 ms before it sends them. What has not come after this is not coming.
const RESOURCE_WAIT: Duration = Duration::from_secs(2);

const PERMISSION_DENIED: u32 = 7;
const RESOURCE_EXHAUSTED: u32 = 8;
const UNIMPLEMENTED: u32 = 12;
const UNAUTHENTICATED: u32 = 16;

/// Limits how many probes of this process are connected at once.
static CONNECTIONS: Semaphore = Semaphore::const_new(32);

/// How far a probe goes. From 1.10, Consul logs an error for each stream that its client ends.
#[derive(Clone, Copy)]
pub enum ProbeDepth<'a> {
    /// The probe opens no stream, and takes the first version of xDS on trust.
    Connection,
    /// The probe opens a stream for no proxy, to learn the version of xDS.
    Version,
    Proxy(&'a ProbedProxy<'a>),
}

pub struct ProbedProxy<'a> {
    pub registration: &'a Registration,
    /// Names the proxy's node, if that is not the agent's.
    pub node_name: Option<&'a str>,
    /// Consul says nothing to a gateway that has no entry yet.
    pub may_be_silent: bool,
    /// If no resources are expected, any configuration will do.
    pub expected: XdsResources,
}

/// Lists what Envoy tells Consul beside the proxy's id, so that Consul finds the proxy.
pub(crate) fn node_metadata<'a>(proxy: &'a Registration, node_name: Option<&'a str>) -> Vec<(&'a str, &'a str)> {
    let namespace = proxy.tenancy.namespace.as_deref().unwrap_or("default");
    let partition = proxy.tenancy.partition.as_deref().unwrap_or("default");
    let mut metadata = vec![("namespace", namespace)];
    metadata.extend(node_name.map(|name| ("node_name", name)));
    metadata.push(("partition", partition));
    metadata
}

enum ProbeError {
    Explained(Fault),
    Io(io::Error),
    NotHttp2,
}

impl From<h2::Error> for ProbeError {
    fn from(error: h2::Error) -> Self {
        if error.is_library() {
            return Self::NotHttp2;
        }
        Self::Io(error.into_io().unwrap_or_else(|| io::ErrorKind::ConnectionReset.into()))
    }
}

/// One attempt at the gRPC port, with the very address, TLS and token that Envoy will use.
pub(crate) struct XdsProbe<'a> {
    pub(crate) consul: &'a Consul,
    pub(crate) address: &'a XdsAddress,
    /// Messages name the address in this form.
    pub(crate) at: &'a str,
    pub(crate) tls: Option<Arc<Tls>>,
    pub(crate) token: Option<&'a SecretString>,
    pub(crate) versions: &'a [Xds],
    pub(crate) depth: ProbeDepth<'a>,
}

impl XdsProbe<'_> {
    /// Returns the version that Consul speaks, and the expected resources that it did not serve.
    pub(crate) async fn run(&self) -> Result<(Xds, XdsResources), Fault> {
        let _permit = CONNECTIONS.acquire().await;
        match self.try_versions().await {
            Ok(found) => Ok(found),
            Err(error) => Err(self.explain(error).await),
        }
    }

    async fn connect(&self) -> io::Result<Box<dyn Socket>> {
        let socket: Box<dyn Socket> = match self.address {
            XdsAddress::Tcp { address, .. } => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                Box::new(socket)
            }
            XdsAddress::Unix(path) => Box::new(UnixStream::connect(path).await?),
        };
        match &self.tls {
            // The name is an IP address so that, like Envoy, the probe sends no server name. None is checked.
            Some(tls) => transport::secure(socket, tls, ServerName::from(Ipv4Addr::LOCALHOST), "h2").await,
            None => Ok(socket),
        }
    }

    async fn try_versions(&self) -> Result<(Xds, XdsResources), ProbeError> {
        let socket =
            timeout(CONNECT_TIMEOUT, self.connect()).await.map_err(Into::into).flatten().map_err(ProbeError::Io)?;
        let (sender, mut connection) = h2::client::handshake(socket).await?;
        let mut pings = connection.ping_pong().ok_or(ProbeError::NotHttp2)?;
        // Silence on a stream means something only from a server that is known to be listening.
        let pong = async {
            let pong = timeout(CONNECT_TIMEOUT, pings.ping(h2::Ping::opaque())).await;
            pong.map_err(|elapsed| ProbeError::Io(elapsed.into()))?.map_err(ProbeError::from)
        };
        let streams = async {
            for xds in self.versions {
                if let Some(missing) = self.open_stream(sender.clone(), *xds).await? {
                    return Ok((*xds, missing));
                }
            }
            let [only] = self.versions else { return Err(ProbeError::Explained(self.not_xds())) };
            let problem = format!("the gRPC port at {} does not speak xDS {only}", self.at);
            let hint = "Leave `xds` unset; Consul speaks v2 up to 1.9, and v3 from 1.10";
            Err(ProbeError::Explained(Fault::stalled(Reason::Unsupported, problem).with_hint(hint)))
        };
        let mut exchange = std::pin::pin!(async {
            let (pong, streams) = tokio::join!(pong, streams);
            pong.and(streams)
        });
        tokio::select! {
            biased;
            ended = connection => ended?,
            outcome = &mut exchange => return outcome,
        }
        // The server's last words may have come with the end of the connection.
        exchange.await
    }

    /// Returns the expected resources that did not come, or `None` if the server lacks this version.
    async fn open_stream(&self, sender: SendRequest<Bytes>, xds: Xds) -> Result<Option<XdsResources>, ProbeError> {
        let (proxy, mut missing) = match self.depth {
            ProbeDepth::Connection => return Ok(Some(XdsResources::default())),
            ProbeDepth::Version => (None, XdsResources::default()),
            ProbeDepth::Proxy(proxy) => (Some(proxy), proxy.expected.clone()),
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let method = if xds == Xds::V2 { ADS_V2 } else { ADS_V3 };
        let mut request = Request::post(format!("{scheme}://local_agent{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if let Some(token) = self.token {
            request = request.header(TOKEN_HEADER, token_header(token).map_err(ProbeError::Explained)?);
        }
        let request = request.body(()).map_err(|_| ProbeError::NotHttp2)?;
        // The stream stays open, as Envoy's does: Consul takes its end as a goodbye.
        let (response, mut requests) = sender.ready().await?.send_request(request, false)?;

        let mut metadata = Struct::default();
        for (key, text) in proxy.iter().flat_map(|proxy| node_metadata(proxy.registration, proxy.node_name)) {
            metadata.insert(key, Kind::String(text.into()));
        }
        let id = proxy.map(|proxy| proxy.registration.id.clone()).unwrap_or_default();
        let node = Node { id, metadata: Some(metadata) };
        let awaited_types =
            if missing.is_empty() { &[][..] } else { &[ResourceType::Endpoints, ResourceType::Listener] };
        for resource_type in [ResourceType::Cluster].iter().chain(awaited_types) {
            // A server that lacks the method may have closed the stream already, and its response says so.
            let _ = requests.send_data(stream::subscription(xds, &node, *resource_type), false);
        }

        let first = tokio::select! {
            biased;
            first = stream::first_response(response) => first?,
            examined = self.examine_silence(proxy) => return examined.map(|()| Some(missing)).map_err(ProbeError::Explained),
        };
        match (first, proxy) {
            (FirstResponse::Configuration(responses), _) => {
                timeout(RESOURCE_WAIT, responses.wait_for(&mut missing, xds, &mut requests)).await.unwrap_or(Ok(()))?;
                Ok(Some(missing))
            }
            (FirstResponse::NotGrpc, _) => Err(ProbeError::Explained(self.not_xds())),
            (FirstResponse::Status { code: UNIMPLEMENTED, .. }, _) => Ok(None),
            (FirstResponse::Status { .. }, None) => Ok(Some(missing)),
            (FirstResponse::Status { code, message }, Some(proxy)) => {
                Err(ProbeError::Explained(self.explain_status(proxy.registration, code, message).await))
            }
        }
    }

    async fn explain_status(&self, proxy: &Registration, code: u32, message: String) -> Fault {
        let words = redacted(message, self.token);
        match code {
            PERMISSION_DENIED | UNAUTHENTICATED => {
                self.consul.denial(&words, self.token, &[Permission::WriteService(proxy.service().into())]).await
            }
            RESOURCE_EXHAUSTED => rate_limited(self.at, &words),
            _ if words.starts_with("failed to generate") => {
                // The cause comes after two preambles, which would fill the message.
                let cause = words.split_once("\": ").map_or(words.as_str(), |(_, cause)| cause);
                Fault::stalled(Reason::InvalidProxyConfig, format!("Consul cannot configure the proxy: {cause}"))
                    .with_hint("Correct that setting in the `config` of the proxy or its upstream, or in its defaults")
            }
            _ => no_leader(self.at, &words)
                .unwrap_or_else(|| self.unreachable(format_args!("it ended the stream with status {code}: {words}"))),
        }
    }

    /// Consul stays silent with Connect off, with no leader, and for a gateway that has no entry yet.
    /// Asking for a leaf certificate shows that the CA works.
    async fn examine_silence(&self, proxy: Option<&ProbedProxy<'_>>) -> Result<(), Fault> {
        tokio::time::sleep(FIRST_RESPONSE_WAIT).await;
        let Some(proxy) = proxy else { return Ok(()) };
        self.consul.leader().await?;
        self.consul.check_connect().await?;
        self.consul.check_leaf(proxy.registration.service()).await?;
        if proxy.may_be_silent {
            return Ok(());
        }
        tokio::time::sleep(RESOURCE_WAIT).await;
        Err(self.unreachable("the stream stays silent").with_hint(
            "Check that this port is of the agent that has the proxy, and that the token which registered the proxy has service:write on its service and service:read on its upstreams; the agent's log has `proxycfg` errors",
        ))
    }

    async fn explain(&self, error: ProbeError) -> Fault {
        let error = match error {
            ProbeError::Explained(fault) => return fault,
            ProbeError::NotHttp2 => return self.unexpected_tls().await.unwrap_or_else(|| self.not_xds()),
            ProbeError::Io(error) => error,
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
        let refusal = async { transport::listen_for_refusal(self.connect(), self.tls.as_ref()?).await };
        refusal.await.unwrap_or_else(|| self.unreachable(cause))
    }

    /// Finds out whether a port that failed in plaintext speaks TLS.
    async fn unexpected_tls(&self) -> Option<Fault> {
        let attempt = |tls| XdsProbe { tls: Some(tls), ..*self };
        let connect = |tls| async move { attempt(tls).connect().await };
        (self.tls.is_none() && transport::takes_tls(connect).await).then(|| self.tls_mismatch("speaks", "https://"))
    }

    fn tls_mismatch(&self, verb: &str, scheme: &str) -> Fault {
        let hint = match self.address {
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

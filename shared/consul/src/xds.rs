//! Opening a proxy's xDS stream as Envoy would, to learn whether Envoy will get in.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use http::{HeaderMap, Request};
use pillion_schemas::kinds::proxy::{Xds, XdsAddress};
use pillion_schemas::{Fault, Reason};
use pillion_tls::Tls;
use pillion_tls::transport::{self, Breakdown, Socket};
use prost::Message;
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::client::{redacted, token_header};
use crate::permission::Permission;
use crate::{Certificate, Consul, GrpcTls, diagnosis};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Consul answers within milliseconds or not at all. A late answer still counts while the stand-in is asked.
const SILENCE: Duration = Duration::from_millis(150);
/// After this, a sidecar's silence is a failure.
const SIDECAR_SILENCE: Duration = Duration::from_secs(2);

/// All that Envoy will come with.
pub struct Knock<'a> {
    pub address: &'a XdsAddress,
    pub tls: Option<&'a GrpcTls>,
    /// The versions to try, in turn.
    pub versions: &'a [Xds],
    /// The proxy's id, and the service that it stands for. With none, only the port is tried.
    pub proxy: Option<(&'a str, &'a str)>,
    /// Only a gateway's stream may stay silent, until it has an entry.
    pub is_gateway: bool,
}

#[derive(Clone, Debug)]
pub struct Admission {
    pub xds: Xds,
    /// Those that the connection rested on.
    pub certificates: Vec<Certificate>,
}

#[derive(Message)]
struct Node {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct DiscoveryRequest {
    #[prost(message, optional, tag = "2")]
    node: Option<Node>,
    #[prost(string, tag = "4")]
    type_url: String,
}

#[derive(Message)]
struct DeltaDiscoveryRequest {
    #[prost(message, optional, tag = "1")]
    node: Option<Node>,
    #[prost(string, tag = "2")]
    type_url: String,
}

/// The method, and the request for clusters that Envoy opens with.
fn opening(xds: Xds, proxy_id: &str) -> (&'static str, Bytes) {
    let (node, of) = (Some(Node { id: proxy_id.into() }), |name| format!("type.googleapis.com/envoy.{name}.Cluster"));
    let (method, message) = match xds {
        Xds::V2 => (
            "v2.AggregatedDiscoveryService/StreamAggregatedResources",
            DiscoveryRequest { node, type_url: of("api.v2") }.encode_to_vec(),
        ),
        Xds::V3 => (
            "v3.AggregatedDiscoveryService/DeltaAggregatedResources",
            DeltaDiscoveryRequest { node, type_url: of("config.cluster.v3") }.encode_to_vec(),
        ),
    };
    let mut frame = BytesMut::new();
    frame.put_u8(0);
    frame.put_u32(message.len() as u32);
    frame.put_slice(&message);
    (method, frame.freeze())
}

enum Answer {
    Configuration,
    /// A gRPC status, and its words.
    Status(u32, String),
    NotGrpc,
}

fn status_in(headers: &HeaderMap) -> Option<Answer> {
    let words = headers.get("grpc-message").map_or(&[][..], |words| words.as_bytes());
    let words = percent_encoding::percent_decode(words).decode_utf8_lossy().into_owned();
    Some(Answer::Status(headers.get("grpc-status")?.to_str().ok()?.parse().ok()?, words))
}

async fn answer(response: h2::client::ResponseFuture) -> Result<Answer, h2::Error> {
    let (head, mut body) = response.await?.into_parts();
    if !head.headers.get("content-type").is_some_and(|name| name.as_bytes().starts_with(b"application/grpc")) {
        return Ok(Answer::NotGrpc);
    }
    if let Some(status) = status_in(&head.headers) {
        return Ok(status);
    }
    while let Some(data) = body.data().await {
        if !data?.is_empty() {
            return Ok(Answer::Configuration);
        }
    }
    Ok(body.trailers().await?.as_ref().and_then(status_in).unwrap_or(Answer::NotGrpc))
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
    knock: &'a Knock<'a>,
    tls: Option<Arc<Tls>>,
    token: Option<SecretString>,
    at: String,
}

impl Consul {
    /// Succeeds only if Envoy, with this very token, would be given its configuration.
    pub async fn knock(&self, knock: &Knock<'_>) -> Result<Admission, Fault> {
        let at = match knock.address {
            XdsAddress::Tcp { address, .. } => address.to_string(),
            unix => unix.to_string(),
        };
        let tls = knock.tls.map(|given| Tls::like_envoy(given, &at));
        let visit = Visit { consul: self, knock, tls, token: self.token().await?, at };
        let _slot = self.stream_slot().await;
        match visit.run().await {
            Ok(xds) => {
                Ok(Admission { xds, certificates: visit.tls.iter().flat_map(|tls| tls.certificates()).collect() })
            }
            Err(failure) => Err(visit.explain(failure).await),
        }
    }
}

impl Visit<'_> {
    async fn connect(&self) -> io::Result<Box<dyn Socket>> {
        let socket: Box<dyn Socket> = match self.knock.address {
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

    async fn run(&self) -> Result<Xds, Failure> {
        let socket =
            timeout(CONNECT_TIMEOUT, self.connect()).await.map_err(Into::into).flatten().map_err(Failure::Io)?;
        let (sender, mut connection) = h2::client::handshake(socket).await?;
        let mut pings = connection.ping_pong().ok_or(Failure::Garbled)?;
        let talk = async {
            // Silence on a stream means something only from a server that is known to be listening.
            let pong = timeout(CONNECT_TIMEOUT, pings.ping(h2::Ping::opaque())).await;
            pong.map_err(|elapsed| Failure::Io(elapsed.into()))??;
            for xds in self.knock.versions {
                if self.speaks(sender.clone(), *xds).await? {
                    return Ok(*xds);
                }
            }
            Err(Failure::Named(match self.knock.versions {
                [only] => Fault::stalled(
                    Reason::Unsupported,
                    format!("the gRPC port at {} does not speak xDS {only}", self.at),
                )
                .with_hint("Leave `xds` unset; Consul speaks v2 up to 1.9, and v3 from 1.10"),
                _ => self.not_xds(),
            }))
        };
        let mut talk = std::pin::pin!(talk);
        tokio::select! {
            biased;
            ended = connection => ended?,
            judged = &mut talk => return judged,
        }
        // The server's last words may have come with the end of the connection.
        talk.await
    }

    /// Whether the server has this version. If it does and keeps the proxy out, that is the error.
    async fn speaks(&self, sender: h2::client::SendRequest<Bytes>, xds: Xds) -> Result<bool, Failure> {
        let (method, frame) = opening(xds, self.knock.proxy.map_or("", |(id, _)| id));
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let mut request = Request::post(format!("{scheme}://local_agent/envoy.service.discovery.{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if let Some(token) = &self.token {
            request = request.header("x-consul-token", token_header(token).map_err(Failure::Named)?);
        }
        let request = request.body(()).map_err(|_| Failure::Garbled)?;
        // The stream stays open, as Envoy's does: Consul takes its end as a goodbye.
        let (response, mut stream) = sender.ready().await?.send_request(request, false)?;
        // A server that lacks the method may have closed the stream already, and its answer says so.
        let _ = stream.send_data(frame, false);
        let answer = tokio::select! {
            biased;
            answer = answer(response) => answer?,
            verdict = self.stand_in() => return verdict.map(|()| true).map_err(Failure::Named),
        };
        let (code, words) = match answer {
            Answer::Configuration => return Ok(true),
            Answer::NotGrpc => return Err(Failure::Named(self.not_xds())),
            Answer::Status(12, _) => return Ok(false),
            Answer::Status(code, words) => (code, redacted(words, self.token.as_ref())),
        };
        let Some((_, service)) = self.knock.proxy else { return Ok(true) };
        Err(Failure::Named(match code {
            7 | 16 => {
                self.consul.denial(&words, self.token.as_ref(), &[Permission::WriteService(service.into())]).await
            }
            8 => diagnosis::rate_limited(&self.at, &words),
            _ => diagnosis::no_leader(&self.at, &words)
                .unwrap_or_else(|| self.unreachable(format_args!("it ended the stream with status {code}: {words}"))),
        }))
    }

    /// Consul stays silent with Connect off, with no leader, and for a gateway that has no entry yet.
    /// A leaf certificate takes the same permission as the stream.
    async fn stand_in(&self) -> Result<(), Fault> {
        tokio::time::sleep(SILENCE).await;
        let Some((_, service)) = self.knock.proxy else { return Ok(()) };
        self.consul.leader().await?;
        self.consul.check_connect().await?;
        self.consul.check_leaf(service).await?;
        if self.knock.is_gateway {
            return Ok(());
        }
        tokio::time::sleep(SIDECAR_SILENCE).await;
        Err(self.unreachable("the stream stays silent").with_hint(
            "Check that this port is of the agent that has the proxy, and that the token which registered the proxy has service:write on its service; the agent's log has `proxycfg` errors",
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

    /// A TLS server hangs up on plain text as one that is going down does. Only a handshake tells them apart.
    async fn takes_tls(&self) -> bool {
        let tls = Tls::like_envoy(&GrpcTls { ca: String::new(), identity: None }, &self.at);
        let attempt = Visit { tls: Some(tls), token: None, at: self.at.clone(), ..*self };
        // With no CA, getting as far as the certificate is the answer.
        let ended = timeout(CONNECT_TIMEOUT, attempt.connect()).await;
        matches!(ended, Ok(Err(error)) if matches!(Breakdown::of(&error, attempt.tls.as_deref()), Breakdown::Named(_)))
    }

    fn mismatch(&self, verb: &str, scheme: &str) -> Fault {
        let hint = match self.knock.address {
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

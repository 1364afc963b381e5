//! Opens a proxy's xDS stream as Envoy would, to learn whether Consul will serve it, and explains why not.

mod resources;
pub(crate) mod stream;
mod trial;

use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use pillion_consul::{Consul, Permission, redacted};
use pillion_schemas::kinds::proxy::{Registration, Xds};
use pillion_schemas::{Fault, Reason};
use secrecy::SecretString;
use tokio::sync::Semaphore;
use tokio::time::timeout;

pub use resources::XdsResources;

use crate::dialer::{DialError, Dialer, in_time};
use crate::grpc::{FirstResponse, PERMISSION_DENIED, UNAUTHENTICATED, UNIMPLEMENTED, first_response};
use crate::proto::{ADS_V2, ADS_V3, Kind, Node, ResourceType, Struct};

/// Consul mostly answers within milliseconds or not at all. A late answer still counts while its silence is examined.
const FIRST_RESPONSE_WAIT: Duration = Duration::from_millis(150);
/// Consul gathers a proxy's changes for 200 ms before it sends them. What has not come after this is not coming.
const RESOURCE_WAIT: Duration = Duration::from_secs(2);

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

/// One attempt at the gRPC port, with the very address, TLS and token that Envoy will use.
pub(crate) struct XdsProbe<'a> {
    pub(crate) consul: &'a Consul,
    pub(crate) dialer: &'a Dialer,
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
            Err(error) => Err(self.dialer.explain(error).await),
        }
    }

    async fn try_versions(&self) -> Result<(Xds, XdsResources), DialError> {
        let (sender, mut connection) = h2::client::handshake(self.dialer.connect().await?).await?;
        let mut pings = connection.ping_pong().ok_or(DialError::NotHttp2)?;
        // Silence on a stream means something only from a server that is known to be listening.
        let pong = in_time(async { Ok(pings.ping(h2::Ping::opaque()).await?) });
        let streams = async {
            for xds in self.versions {
                if let Some(missing) = self.open_stream(sender.clone(), *xds).await? {
                    return Ok((*xds, missing));
                }
            }
            let [only] = self.versions else { return Err(DialError::Explained(self.dialer.not_xds())) };
            let problem = format!("the gRPC port at {} does not speak xDS {only}", self.dialer.at);
            let hint = "Leave `xds` unset; Consul speaks v2 up to 1.9, and v3 from 1.10";
            Err(DialError::Explained(Fault::stalled(Reason::Unsupported, problem).with_hint(hint)))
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
    async fn open_stream(&self, sender: SendRequest<Bytes>, xds: Xds) -> Result<Option<XdsResources>, DialError> {
        let (proxy, mut missing) = match self.depth {
            ProbeDepth::Connection => return Ok(Some(XdsResources::default())),
            ProbeDepth::Version => (None, XdsResources::default()),
            ProbeDepth::Proxy(proxy) => (Some(proxy), proxy.expected.clone()),
        };
        let request = self.dialer.request(if xds == Xds::V2 { ADS_V2 } else { ADS_V3 }, self.token)?;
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
            first = first_response(response) => first?,
            examined = self.examine_silence(proxy) => return examined.map(|()| Some(missing)).map_err(DialError::Explained),
        };
        match (first, proxy) {
            (FirstResponse::Data(first, rest), _) => {
                let served = stream::wait_for(&mut missing, xds, (first, rest), &mut requests);
                timeout(RESOURCE_WAIT, served).await.unwrap_or(Ok(()))?;
                Ok(Some(missing))
            }
            (FirstResponse::NotGrpc, _) => Err(DialError::Explained(self.dialer.not_xds())),
            (FirstResponse::Status { code: UNIMPLEMENTED, .. }, _) => Ok(None),
            (FirstResponse::Status { .. }, None) => Ok(Some(missing)),
            (FirstResponse::Status { code, message }, Some(proxy)) => {
                Err(DialError::Explained(self.explain_status(proxy.registration, code, message).await))
            }
        }
    }

    async fn explain_status(&self, proxy: &Registration, code: u32, message: String) -> Fault {
        let words = redacted(message, self.token);
        match code {
            PERMISSION_DENIED | UNAUTHENTICATED => {
                self.consul.denial(&words, self.token, &[Permission::WriteService(proxy.service().into())]).await
            }
            _ => self.dialer.explain_status(code, &words),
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
        Err(self.dialer.silence())
    }
}

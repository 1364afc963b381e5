//! The few fields of xDS's messages that the probe writes and reads. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use pillion_schemas::kinds::proxy::Xds;
use prost::{DecodeError, Message};

/// Some of what Consul serves to a proxy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct XdsResources {
    pub listener_ports: BTreeSet<u16>,
    /// The clusters that have at least one endpoint, healthy or not.
    pub clusters: BTreeSet<String>,
}

impl XdsResources {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Takes out what a response holds, and gives the request that acknowledges it.
    pub(super) fn tick_off(&mut self, xds: Xds, message: Bytes) -> Result<Bytes, DecodeError> {
        let Response { version, resources, type_url, nonce } = Response::decode(message)?;
        for resource in resources {
            let body = match xds {
                Xds::V2 => Any::decode(resource)?.value,
                Xds::V3 => DeltaResource::decode(resource)?.resource.unwrap_or_default().value,
            };
            if type_url == Type::Listener.url(xds) {
                let port = Listener::decode(body)?.address.and_then(|address| address.socket).map(|socket| socket.port);
                self.listener_ports.retain(|wanted| Some(u32::from(*wanted)) != port);
            } else if type_url == Type::Endpoint.url(xds) {
                let Assignment { cluster, localities } = Assignment::decode(body)?;
                if localities.iter().any(|locality| !locality.endpoints.is_empty()) {
                    // An upstream's own settings put a hash and `~` before its cluster's name.
                    self.clusters.remove(cluster.rsplit('~').next().unwrap_or_default());
                }
            }
        }
        Ok(request(xds, None, type_url, version, nonce))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Type {
    Cluster,
    Listener,
    Endpoint,
}

impl Type {
    fn url(self, xds: Xds) -> String {
        let (package, name) = match self {
            Self::Cluster => ("cluster", "Cluster"),
            Self::Listener => ("listener", "Listener"),
            Self::Endpoint => ("endpoint", "ClusterLoadAssignment"),
        };
        match xds {
            Xds::V2 => format!("type.googleapis.com/envoy.api.v2.{name}"),
            Xds::V3 => format!("type.googleapis.com/envoy.config.{package}.v3.{name}"),
        }
    }
}

pub(super) fn method(xds: Xds) -> &'static str {
    match xds {
        Xds::V2 => "envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources",
        Xds::V3 => "envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources",
    }
}

/// The request for all resources of one type.
pub(super) fn subscription(xds: Xds, id: &str, metadata: &BTreeMap<&str, &str>, of: Type) -> Bytes {
    let fields = metadata.iter().map(|(key, text)| ((*key).into(), StringValue { text: (*text).into() }));
    let node = Node { id: id.into(), metadata: Some(Struct { fields: fields.collect() }) };
    request(xds, Some(node), of.url(xds), String::new(), String::new())
}

fn request(xds: Xds, node: Option<Node>, type_url: String, version: String, nonce: String) -> Bytes {
    let message = match xds {
        Xds::V2 => DiscoveryRequest { version, node, type_url, nonce }.encode_to_vec(),
        Xds::V3 => DeltaDiscoveryRequest { node, type_url, nonce }.encode_to_vec(),
    };
    let mut frame = BytesMut::new();
    frame.put_u8(0);
    frame.put_u32(message.len() as u32);
    frame.put_slice(&message);
    frame.freeze()
}

/// Takes the first gRPC message out of `received`, once all of it is there.
pub(super) fn next_message(received: &mut BytesMut) -> Option<Bytes> {
    const HEADER: usize = 5;
    let length = received.get(1..HEADER)?.get_u32() as usize;
    (received.len() >= HEADER + length).then(|| received.split_to(HEADER + length).split_off(HEADER).freeze())
}

#[derive(Message)]
struct DiscoveryRequest {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(message, optional, tag = "2")]
    node: Option<Node>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    nonce: String,
}

#[derive(Message)]
struct DeltaDiscoveryRequest {
    #[prost(message, optional, tag = "1")]
    node: Option<Node>,
    #[prost(string, tag = "2")]
    type_url: String,
    #[prost(string, tag = "6")]
    nonce: String,
}

#[derive(Message)]
struct Node {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(message, optional, tag = "3")]
    metadata: Option<Struct>,
}

#[derive(Message)]
struct Struct {
    #[prost(btree_map = "string, message", tag = "1")]
    fields: BTreeMap<String, StringValue>,
}

#[derive(PartialEq, Message)]
struct StringValue {
    #[prost(string, tag = "3")]
    text: String,
}

/// Both versions number these alike. They differ in what each resource is wrapped in.
#[derive(Message)]
struct Response {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    resources: Vec<Bytes>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    nonce: String,
}

#[derive(Message)]
struct DeltaResource {
    #[prost(message, optional, tag = "2")]
    resource: Option<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

#[derive(Message)]
struct Listener {
    #[prost(message, optional, tag = "2")]
    address: Option<Address>,
}

#[derive(Message)]
struct Address {
    #[prost(message, optional, tag = "1")]
    socket: Option<SocketAddress>,
}

#[derive(Message)]
struct SocketAddress {
    #[prost(uint32, tag = "3")]
    port: u32,
}

#[derive(Message)]
struct Assignment {
    #[prost(string, tag = "1")]
    cluster: String,
    #[prost(message, repeated, tag = "2")]
    localities: Vec<Locality>,
}

#[derive(Message)]
struct Locality {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    endpoints: Vec<Bytes>,
}

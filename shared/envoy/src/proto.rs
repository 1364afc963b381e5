//! The protobuf messages of xDS, with only the fields that the probe, the relay and the xDS translator use.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

pub const ADS_V2: &str = "/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources";
pub const ADS_V3: &str = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources";
pub const TOKEN_HEADER: &str = "x-consul-token";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResourceType {
    Cluster,
    Endpoints,
    Listener,
    Route,
}

impl ResourceType {
    pub const ALL: [Self; 4] = [Self::Cluster, Self::Endpoints, Self::Listener, Self::Route];

    pub fn v2_url(self) -> String {
        type_url(match self {
            Self::Cluster => "envoy.api.v2.Cluster",
            Self::Endpoints => "envoy.api.v2.ClusterLoadAssignment",
            Self::Listener => "envoy.api.v2.Listener",
            Self::Route => "envoy.api.v2.RouteConfiguration",
        })
    }

    pub fn v3_url(self) -> String {
        type_url(match self {
            Self::Cluster => "envoy.config.cluster.v3.Cluster",
            Self::Endpoints => "envoy.config.endpoint.v3.ClusterLoadAssignment",
            Self::Listener => "envoy.config.listener.v3.Listener",
            Self::Route => "envoy.config.route.v3.RouteConfiguration",
        })
    }
}

pub fn type_url(name: &str) -> String {
    format!("type.googleapis.com/{name}")
}

/// A request of xDS v2, which subscribes to one type of resource or acknowledges a response.
#[derive(Message)]
pub struct DiscoveryRequest {
    #[prost(string, tag = "1")]
    pub version_info: String,
    /// The node stays encoded, since both versions encode it alike.
    #[prost(bytes = "vec", optional, tag = "2")]
    pub node: Option<Vec<u8>>,
    #[prost(string, tag = "4")]
    pub type_url: String,
    #[prost(string, tag = "5")]
    pub response_nonce: String,
    #[prost(message, optional, tag = "6")]
    pub error_detail: Option<ErrorDetail>,
}

/// A response of xDS v2, which holds every resource of its type.
#[derive(Message)]
pub struct DiscoveryResponse {
    #[prost(string, tag = "1")]
    pub version_info: String,
    #[prost(message, repeated, tag = "2")]
    pub resources: Vec<Any>,
    #[prost(string, tag = "4")]
    pub type_url: String,
    #[prost(string, tag = "5")]
    pub nonce: String,
}

#[derive(Message)]
pub struct DeltaDiscoveryRequest {
    #[prost(bytes = "vec", optional, tag = "1")]
    pub node: Option<Vec<u8>>,
    #[prost(string, tag = "2")]
    pub type_url: String,
    #[prost(string, repeated, tag = "3")]
    pub resource_names_subscribe: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub resource_names_unsubscribe: Vec<String>,
    #[prost(btree_map = "string, string", tag = "5")]
    pub initial_resource_versions: BTreeMap<String, String>,
    #[prost(string, tag = "6")]
    pub response_nonce: String,
    #[prost(message, optional, tag = "7")]
    pub error_detail: Option<ErrorDetail>,
}

/// Says why Envoy has rejected a response.
#[derive(Message)]
pub struct ErrorDetail {
    #[prost(string, tag = "2")]
    pub message: String,
}

/// A response of delta xDS v3, which holds only what has changed.
#[derive(Message)]
pub struct DeltaDiscoveryResponse {
    #[prost(message, repeated, tag = "2")]
    pub resources: Vec<Resource>,
    #[prost(string, tag = "4")]
    pub type_url: String,
    #[prost(string, tag = "5")]
    pub nonce: String,
    #[prost(string, repeated, tag = "6")]
    pub removed_resources: Vec<String>,
}

#[derive(Message)]
pub(crate) struct Node {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(message, optional, tag = "3")]
    pub(crate) metadata: Option<Struct>,
}

#[derive(Clone, Message)]
pub struct Resource {
    #[prost(string, tag = "1")]
    pub version: String,
    #[prost(message, optional, tag = "2")]
    pub resource: Option<Any>,
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(Clone, Message)]
pub struct Any {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

/// A JSON object. Consul sends its keys in any order; sorting them keeps a resource's version stable.
#[derive(Clone, PartialEq, Message)]
pub struct Struct {
    #[prost(btree_map = "string, message", tag = "1")]
    pub fields: BTreeMap<String, Value>,
}

impl Struct {
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Kind> {
        self.fields.get_mut(key)?.kind.as_mut()
    }

    pub fn insert(&mut self, key: &str, kind: Kind) {
        self.fields.insert(key.into(), Value { kind: Some(kind) });
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ListValue {
    #[prost(message, repeated, tag = "1")]
    pub values: Vec<Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Value {
    #[prost(oneof = "Kind", tags = "1, 2, 3, 4, 5, 6")]
    pub kind: Option<Kind>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Kind {
    #[prost(int32, tag = "1")]
    Null(i32),
    #[prost(double, tag = "2")]
    Number(f64),
    #[prost(string, tag = "3")]
    String(String),
    #[prost(bool, tag = "4")]
    Bool(bool),
    #[prost(message, tag = "5")]
    Struct(Struct),
    #[prost(message, tag = "6")]
    List(ListValue),
}

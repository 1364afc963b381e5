//! The protobuf messages that only the translator needs, with just the fields that it uses.

use pillion_envoy::proto::{Any, Struct};
use prost::Message;

/// Any of the four types of resource, which all have their name in the first field.
#[derive(Message)]
pub(super) struct Named {
    #[prost(string, tag = "1")]
    pub(super) name: String,
}

#[derive(Message)]
pub(super) struct TransportSocket {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, optional, tag = "3")]
    pub(super) typed_config: Option<Any>,
}

/// A network filter. Consul fills in `config`, which v3 has dropped for `typed_config`.
#[derive(Message)]
pub(super) struct Filter {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, optional, tag = "2")]
    pub(super) config: Option<Struct>,
    #[prost(message, optional, tag = "4")]
    pub(super) typed_config: Option<Any>,
}

/// A message in the form of JSON, which Envoy converts to the type that `type_url` names.
#[derive(Message)]
pub(super) struct TypedStruct {
    #[prost(string, tag = "1")]
    pub(super) type_url: String,
    #[prost(message, optional, tag = "2")]
    pub(super) value: Option<Struct>,
}

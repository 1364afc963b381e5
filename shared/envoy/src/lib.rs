//! What pillion knows about Envoy: its bootstrap file, its admin interface, and the xDS by which Consul configures it.
//!
//! Start at [`XdsConnector`], which tries the agent's gRPC port as Envoy would. What it finds is an [`XdsConnection`],
//! which [`bootstrap::render`] writes into the file that Envoy starts from. With a [`relay`] between Envoy and that
//! port, the file needs no secret.
#![doc(hidden)]

mod admin;
pub mod bootstrap;
mod connector;
mod dialer;
mod grpc;
mod probe;
pub mod proto;
pub mod relay;

pub use admin::Admin;
pub use connector::{XdsConnection, XdsConnector};
pub use probe::{ProbeDepth, ProbedProxy, XdsResources};

/// These parsers are public only for `fuzz/`.
pub mod fuzzing {
    pub use crate::grpc::Frames;
    pub use crate::probe::stream::acknowledge;
    pub use crate::relay::resync::Resync;
}

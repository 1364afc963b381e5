//! What pillion knows about Envoy: its bootstrap file, and the xDS protocol by which Consul configures it.
//!
//! Start at [`XdsConnector`], which tries the agent's gRPC port as Envoy would. What it finds is an [`XdsConnection`],
//! which [`bootstrap::render`] writes into the file that Envoy starts from.
#![doc(hidden)]

pub mod bootstrap;
mod connector;
mod probe;
pub mod proto;

pub use connector::{XdsConnection, XdsConnector};
pub use probe::{ProbeDepth, ProbedProxy, XdsResources};

//! A client for the parts of Consul's HTTP API that pillion uses.
//!
//! Every failure comes back as a [`pillion_schemas::Fault`] that names its cause and its fix.
//! Nothing here retries.
#![doc(hidden)]

mod acl;
mod agent;
mod certificate;
mod client;
mod config;
mod connect;
mod diagnosis;
mod expiry;
mod permission;
mod services;
mod settings;
mod tls;
mod transport;
mod xds;

pub use acl::TokenFacts;
pub use agent::{Agent, AgentCache, GrpcPort, is_older};
pub use certificate::Certificate;
pub use client::Consul;
pub use config::{ConfigEntry, Listing};
pub use permission::Permission;
pub use services::{ProxyDetails, Registration};
pub use settings::{ConsulArgs, optional_path};
pub use tls::{GrpcTls, Identity};
pub use xds::{Admission, Knock};

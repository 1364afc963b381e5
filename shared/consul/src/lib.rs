//! A client for the parts of Consul's HTTP API that pillion uses.
//!
//! Start at [`Consul`] in `client`; most other modules add the methods for one group of endpoints.
//!
//! Every failure comes back as a [`pillion_schemas::Fault`] that names its cause and its fix.
//! Nothing here retries.
#![doc(hidden)]

mod acl;
mod agent;
mod branches;
mod catalog;
mod client;
mod config;
mod connect;
mod diagnosis;
mod discovery;
mod grpc;
mod negative_cache;
mod permission;
mod services;
mod settings;
mod upstream;

pub use acl::TokenInfo;
pub use agent::{Agent, AgentCache, is_older};
pub use catalog::{CatalogCheck, CatalogInstance, Member};
pub use client::{Consul, token_header};
pub use config::{ConfigEntry, Listing, PackedEntry, is_unaddressable, is_unknown_kind};
pub use diagnosis::{empty_if_enterprise_only, is_enterprise_only, no_leader, rate_limited};
pub use discovery::{DiscoveryChain, Instances, Target};
pub use grpc::{GrpcArgs, GrpcEndpoint};
pub use permission::{Permission, ScopedPermission, denied};
pub use pillion_http::in_memory::InMemoryAgent;
pub use pillion_http::redacted;
pub use pillion_tls::{Certificate, Identity};
pub use services::{Health, RegisterError};
pub use settings::{ConsulArgs, Endpoint, TenancyArgs, tenancy_name};
pub use upstream::UpstreamHealth;

/// These parsers are public only for `fuzz/`.
pub mod fuzzing {
    pub use crate::diagnosis::{denial, refusal};
}

//! A client for the parts of Consul's HTTP API that pillion uses.
//!
//! Every failure comes back as a [`pillion_schemas::Fault`] that names its cause and its fix.
//! Nothing here retries.
#![doc(hidden)]

mod acl;
mod agent;
mod client;
mod config;
mod connect;
mod diagnosis;
mod permission;
mod services;
mod settings;
mod xds;

pub use acl::TokenFacts;
pub use agent::{Agent, AgentCache, GrpcPort, is_older};
pub use client::Consul;
pub use config::{ConfigEntry, Listing, PackedEntry};
pub use permission::{Need, Permission, denied};
pub use pillion_tls::{Certificate, GrpcTls, Identity, boolean, optional_path};
pub use services::{Health, ProxyDetails, Registration};
pub use settings::{ConsulArgs, Endpoint, TenancyArgs, tenancy_name};
pub use xds::{Admission, Knock};

//! A client for the parts of Consul's HTTP API that pillion uses.
//!
//! Every failure comes back as a [`pillion_schemas::Fault`] that names its cause and its fix.
//! Nothing here retries.
#![doc(hidden)]

mod agent;
mod client;
mod config;
mod diagnosis;
mod services;
mod settings;
mod tls;

pub use agent::{Agent, AgentCache, GrpcPort, is_older};
pub use client::Consul;
pub use config::ConfigEntry;
pub use services::{ProxyDetails, Registration};
pub use settings::ConsulArgs;

//! TLS to a Consul or Nomad agent, in which each failure names its cause and its fix.
//!
//! Start at [`Tls`], which verifies the agent's certificate. [`transport`] explains connections that fail below HTTP.
#![doc(hidden)]

mod certificate;
mod client;
pub mod expiry;
pub mod pem;
mod provider;
mod settings;
pub mod transport;

pub use certificate::Certificate;
pub use client::{GrpcTls, Identity, Tls};
pub use provider::{install_provider, provider};
pub use settings::{Product, TlsSettings};

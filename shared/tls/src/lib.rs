//! TLS to a Consul or Nomad agent, and connections that fail below HTTP. Each failure names its cause and its fix.
#![doc(hidden)]

mod certificate;
pub mod expiry;
pub mod pem;
mod settings;
mod tls;
pub mod transport;

pub use certificate::Certificate;
pub use settings::{Product, Settings, boolean, optional_path, secret_in, secret_variable};
pub use tls::{GrpcTls, Identity, Tls};

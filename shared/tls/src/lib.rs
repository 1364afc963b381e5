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

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the build small and portable")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// For TLS clients that take the process's default provider. Call it before building one.
pub fn install_provider() {
    let _ = provider().install_default();
}

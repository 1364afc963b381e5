//! Chooses the cryptography behind all of pillion's TLS.

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the build small and portable")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Call this before building a TLS client that takes the process's default provider.
pub fn install_provider() {
    let _ = provider().install_default();
}

//! The TLS settings that the `consul` and `nomad` commands have in common.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    Consul,
    Nomad,
}

impl Product {
    /// Puts the product's prefix on a variable's name, as in `CONSUL_CACERT`.
    pub fn variable(self, name: &str) -> String {
        format!("{}_{name}", self.to_string().to_uppercase())
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// An empty value counts as unset, as it does for the `consul` and `nomad` commands.
#[derive(Clone)]
pub struct TlsSettings {
    pub product: Product,
    pub verify: bool,
    pub ca_file: Option<PathBuf>,
    pub ca_path: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub server_name: Option<String>,
}

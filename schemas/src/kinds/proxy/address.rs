//! Addresses that go into Envoy's bootstrap, which takes no host names.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Invalid;

/// `IP:PORT`. `localhost` means 127.0.0.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub struct Bind(pub SocketAddr);

impl std::str::FromStr for Bind {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let local = text.strip_prefix("localhost:").and_then(|port| port.parse().ok());
        let local = local.map(|port| SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port));
        let address = local.or_else(|| text.parse().ok());
        address.map(Self).ok_or_else(|| Invalid::new("expected an IP address and a port, as in `127.0.0.1:19000`"))
    }
}

impl TryFrom<String> for Bind {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Bind> for String {
    fn from(bind: Bind) -> Self {
        bind.0.to_string()
    }
}

/// Where Envoy finds the agent. Envoy's static cluster takes no host names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub enum XdsAddress {
    Tcp { address: SocketAddr, tls: bool },
    Unix(String),
}

impl std::str::FromStr for XdsAddress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let tcp = |address: &str, tls| address.parse().ok().map(|Bind(address)| Self::Tcp { address, tls });
        let parsed = match text.split_once("://") {
            None => tcp(text, false),
            Some(("http", address)) => tcp(address, false),
            Some(("https", address)) => tcp(address, true),
            Some(("unix", path)) if !path.is_empty() => Some(Self::Unix(path.into())),
            Some(_) => None,
        };
        parsed.ok_or_else(|| Invalid::new("expected `IP:PORT`, `https://IP:PORT` or `unix:///PATH`"))
    }
}

impl TryFrom<String> for XdsAddress {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<XdsAddress> for String {
    fn from(address: XdsAddress) -> Self {
        address.to_string()
    }
}

impl fmt::Display for XdsAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { address, tls: false } => write!(f, "{address}"),
            Self::Tcp { address, tls: true } => write!(f, "https://{address}"),
            Self::Unix(path) => write!(f, "unix://{path}"),
        }
    }
}

//! A group's network, ports and DNS.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Label, no_repeats};
use crate::kinds::is_default;
use crate::{Invalid, Segment};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Network {
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports: BTreeMap<Label, Port>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dns: Dns,
}

/// `host`, `bridge` or `cni/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub enum Mode {
    #[default]
    Host,
    Bridge,
    Cni(String),
}

impl TryFrom<String> for Mode {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let is_name = |name: &&str| {
            (1..=128).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
        };
        match (text.to_lowercase().as_str(), text.strip_prefix("cni/").filter(is_name)) {
            ("host", _) => Ok(Self::Host),
            ("bridge", _) => Ok(Self::Bridge),
            (_, Some(name)) => Ok(Self::Cni(name.into())),
            _ => Err(Invalid::new("expected `host`, `bridge` or `cni/NAME`")),
        }
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Host => "host".into(),
            Mode::Bridge => "bridge".into(),
            Mode::Cni(name) => format!("cni/{name}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Port {
    /// The host's port. By default, a free one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub r#static: Option<u16>,
    /// The port inside the group or the container. By default, or with -1, the host's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to: Option<i64>,
    /// One of the node's networks. By default, `default`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_network: Option<Segment>,
}

impl Port {
    pub fn network(&self) -> &str {
        self.host_network.as_ref().map_or("default", Segment::as_str)
    }

    pub fn inner(&self) -> Option<u16> {
        self.to?.try_into().ok().filter(|port| *port > 0)
    }
}

/// Each list replaces the host's, unless it is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dns {
    #[serde(default, skip_serializing_if = "is_default")]
    pub servers: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub searches: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Vec<String>,
}

impl Network {
    /// Says whether the group's tasks share a network namespace of their own.
    pub fn is_isolated(&self) -> bool {
        self.mode != Mode::Host
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        Invalid::unless(self.ports.len() <= 128, || "it may have 128 ports".into())?;
        for (label, port) in &self.ports {
            Invalid::unless(port.r#static != Some(0) && (-1..=65535).contains(&port.to.unwrap_or(0)), || {
                "a port is from 1 to 65535".into()
            })
            .and(Invalid::unless(!label.as_str().starts_with("connect-proxy-"), || {
                "such labels are kept for sidecars".into()
            }))
            .map_err(|e| e.within(format_args!("ports.{label}")))?;
        }
        no_repeats(
            "static port",
            self.ports.values().filter_map(|port| Some(format!("{} on {}", port.r#static?, port.network()))),
        )?;
        no_repeats(
            "variable",
            self.ports.keys().map(|label| format!("NOMAD_PORT_{}", label.as_str().replace('-', "_"))),
        )?;
        let is_word = |word: &String| (1..=253).contains(&word.len()) && word.bytes().all(|b| b.is_ascii_graphic());
        Invalid::unless(self.dns.searches.iter().chain(&self.dns.options).all(is_word), || {
            "each search domain and option is one word".into()
        })
        .map_err(|e| e.within("dns"))
    }
}

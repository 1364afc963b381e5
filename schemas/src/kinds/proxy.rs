//! `proxy`: services registered with a node's Consul agent, and the bootstrap for their Envoy.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::consul_shape::{Rest, check_meta, check_spelling, field, or_default, with_bare_ports};
use super::{ConsulName, Kind, fold_key, is_default};
use crate::secret::INLINE_TOKEN;
use crate::text::quote;
use crate::{Invalid, Key, SecretName};

pub struct Proxy;

impl Kind for Proxy {
    const NAME: &'static str = "proxy";
    const SUMMARY: &'static str =
        "Services registered with the node's Consul agent, and the bootstrap file for their Envoy.";
    const SCOPE: &'static str = "node";
    const SERVED_BY: &'static str = "pillion serve bootstrap --node {scope}";

    type Spec = ProxySpec;
    type Result = ProxyResult;

    fn check(_: &Key, spec: &ProxySpec) -> Result<(), Invalid> {
        Invalid::unless(!spec.services.is_empty() || spec.proxy_id.is_some(), || {
            "give `services` to register, or the `proxy_id` of a proxy that someone else registers".into()
        })?;
        spec.check_services()?;
        let proxies: Vec<_> = spec.services.iter().filter_map(Service::proxy_id).collect();
        Invalid::unless(spec.proxy_id.is_some() || proxies.len() <= 1, || {
            format!("set `proxy_id` to say which proxy gets the bootstrap: {}", proxies.join(", "))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProxySpec {
    /// Service definitions, in Consul's own shape, in snake_case or CamelCase.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<Rest>")]
    pub services: Vec<Service>,
    /// The proxy to write a bootstrap for. By default, the one proxy or gateway among `services`; with none, they are only registered.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy_id: Option<ConsulName>,
    /// The name of the secret that holds the Consul token. By default, the service's own token is used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<SecretName>,
    /// Where Envoy's admin interface listens. By default, `127.0.0.1:19000`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub admin_bind: Option<Bind>,
    /// Where Envoy reaches the agent's gRPC port: `IP:PORT`, `https://IP:PORT` or `unix:///PATH`. By default, what the agent says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub xds_address: Option<XdsAddress>,
    /// Where the service itself reaches that port, to check it, if Envoy's container sees it elsewhere. By default, `xds_address`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub probe_address: Option<XdsAddress>,
    /// The xDS version. By default, what the agent speaks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub xds: Option<Xds>,
    /// Where Envoy serves `/ready`. By default nowhere, or for an ingress gateway, `127.0.0.1:8443` (443 if the agent was asked, and is older than 1.9).
    #[serde(default, skip_serializing_if = "is_default")]
    pub ready_bind: Option<Bind>,
}

impl ProxySpec {
    pub fn check_services(&self) -> Result<(), Invalid> {
        let mut ids = BTreeSet::new();
        for (index, service) in self.services.iter().enumerate() {
            let unique = |id: String| {
                let problem = format!("the id {} is used twice", quote(&id));
                Invalid::unless(ids.insert(id), || problem)
            };
            let checked = service.check().and_then(|()| service.ids().try_for_each(unique));
            checked.map_err(|e| e.within(format_args!("services[{index}]")))?;
        }
        Ok(())
    }

    /// The id of the proxy that gets a bootstrap, if any does.
    pub fn bootstrapped(&self) -> Option<String> {
        let named = self.proxy_id.as_ref().map(ToString::to_string);
        named.or_else(|| self.services.iter().find_map(Service::proxy_id))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct ProxyResult {
    /// The proxy's id in Consul.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_id: Option<String>,
    /// The bootstrap file, on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The file's hash. Restart Envoy when it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// The xDS version that the file is written for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xds: Option<Xds>,
    /// The agent's version, if it was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consul_version: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Xds {
    V2,
    V3,
}

impl fmt::Display for Xds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V2 { "v2" } else { "v3" })
    }
}

/// A service definition, as `PUT /v1/agent/service/register` takes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    #[serde(rename = "ID", alias = "id", alias = "Id", default, skip_serializing_if = "is_default")]
    pub id: Option<ConsulName>,
    #[serde(rename = "Name", alias = "name", default, skip_serializing_if = "is_default")]
    pub name: Option<ConsulName>,
    #[serde(rename = "Kind", alias = "kind", default, skip_serializing_if = "is_default")]
    pub kind: Option<String>,
    #[serde(rename = "Address", alias = "address", default, skip_serializing_if = "is_default")]
    pub address: Option<String>,
    #[serde(rename = "Port", alias = "port", default, skip_serializing_if = "is_default")]
    pub port: Option<u16>,
    #[serde(
        rename = "Meta",
        alias = "meta",
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "is_default"
    )]
    pub meta: BTreeMap<String, String>,
    #[serde(rename = "Connect", alias = "connect", default, skip_serializing_if = "is_default")]
    pub connect: Option<Connect>,
    #[serde(flatten, deserialize_with = "with_bare_ports")]
    pub rest: Rest,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Connect {
    #[serde(rename = "SidecarService", alias = "sidecar_service", default, skip_serializing_if = "is_default")]
    pub sidecar_service: Option<Box<Service>>,
    #[serde(flatten)]
    pub rest: Rest,
}

impl Service {
    pub fn id(&self) -> &str {
        self.id.as_ref().or(self.name.as_ref()).map_or("", ConsulName::as_str)
    }

    pub fn sidecar(&self) -> Option<&Self> {
        self.connect.as_ref()?.sidecar_service.as_deref()
    }

    /// Consul derives this id, whatever the sidecar's own definition says.
    pub fn sidecar_id(&self) -> Option<String> {
        self.sidecar().map(|_| format!("{}-sidecar-proxy", self.id()))
    }

    /// Every id that registering this definition creates.
    pub fn ids(&self) -> impl Iterator<Item = String> + use<> {
        std::iter::once(self.id().to_owned()).chain(self.sidecar_id())
    }

    /// Each of those ids, with its service's name.
    pub fn names(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let name = self.name.as_ref().map_or("", ConsulName::as_str);
        let of_sidecar = self.sidecar().and_then(|sidecar| sidecar.name.as_ref());
        let of_sidecar = of_sidecar.map_or_else(|| format!("{name}-sidecar-proxy"), ToString::to_string);
        self.ids().zip([name.to_owned(), of_sidecar])
    }

    /// The service behind a proxy that is defined on its own.
    pub fn destination(&self) -> Option<&str> {
        field(field(&self.rest, "proxy")?.as_object()?, "destinationservicename")?.as_str()
    }

    /// The tags that the agent must keep, unless others may change them.
    pub fn fixed_tags(&self) -> Option<&[Value]> {
        let tags = field(&self.rest, "tags")?.as_array()?;
        field(&self.rest, "enabletagoverride").is_none_or(|allowed| allowed != true).then_some(tags)
    }

    /// The id of the proxy or gateway that this definition creates, if it creates one.
    pub fn proxy_id(&self) -> Option<String> {
        let is_proxy = self.kind.as_deref().is_some_and(|kind| kind == "connect-proxy" || kind.ends_with("-gateway"));
        if is_proxy { Some(self.id().to_owned()) } else { self.sidecar_id() }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        self.check_fields()?;
        Invalid::unless(self.name.is_some(), || "a service needs a `name`".into())?;
        let sidecar = self.sidecar().map_or(Ok(()), |sidecar| {
            sidecar.check_fields()?;
            Invalid::unless(sidecar.id.is_none() && sidecar.sidecar().is_none(), || {
                "a sidecar can have neither an `id` nor a sidecar of its own".into()
            })
        });
        sidecar.map_err(|e| e.within("Connect.SidecarService"))
    }

    fn check_fields(&self) -> Result<(), Invalid> {
        let is_token = |(key, value): (&String, &Value)| fold_key(key) == "token" && !value.is_null() && value != "";
        let checks = self.rest.iter().filter(|(key, _)| matches!(fold_key(key).as_str(), "check" | "checks"));
        let checks = checks.flat_map(|(_, value)| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        let has_token = checks.filter_map(Value::as_object).chain([&self.rest]).flatten().any(is_token);
        Invalid::unless(!has_token, || INLINE_TOKEN.into())?;
        check_spelling(&self.rest, &["ID", "Name", "Kind", "Address", "Port", "Meta", "Connect"])?;
        check_meta(self.meta.keys())?;
        self.connect.as_ref().map_or(Ok(()), |connect| check_spelling(&connect.rest, &["SidecarService"]))
    }
}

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

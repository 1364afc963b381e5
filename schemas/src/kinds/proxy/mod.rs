//! `proxy`: services registered with a node's Consul agent, and the bootstrap for their Envoy.

mod address;
mod listeners;
mod registration;
mod service;
mod spelling;
mod validation;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use address::{Bind, XdsAddress};
pub use listeners::{Listener, check_listeners, overlap};
pub use registration::{AccessLogs, Check, MeshGateway, ProxyDetails, Registration, Upstream};
pub use service::{Connect, Service};
pub use spelling::is_known_key;

use super::consul_shape::Rest;
use super::{ConsulName, Kind, Tenancy, TenancyName, is_default};
use crate::text::quote;
use crate::{Invalid, Key, Reason, SecretName, Warning};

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
        })?;
        spec.check_relay()?;
        spec.check_listeners(spec.bootstrapped().as_deref())
    }

    fn warnings(spec: &ProxySpec) -> Vec<Warning> {
        let doubts = spec.services.iter().filter_map(Service::doubtful_key);
        doubts.map(|doubt| Warning::new(Reason::Unsupported, doubt.to_string())).collect()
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
    /// The name of the secret that holds the Consul token. With ACLs on, a proxy that gets a bootstrap needs one, unless the service has `--share-token`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<SecretName>,
    /// The Consul Enterprise namespace of the proxy, and of each service that names none. By default, the service's `--namespace`, or else the token's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: Option<TenancyName>,
    /// The same for the admin partition.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partition: Option<TenancyName>,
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
    /// Whether Envoy reaches Consul through the service, at a socket beside its bootstrap. The file then holds no secret, and a new token needs no restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub relay: bool,
    /// Where Envoy sees that socket, if its container has it elsewhere. By default, where it is on the node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub relay_path: Option<String>,
}

impl ProxySpec {
    pub const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 19000);
    /// The relay's socket has this name, beside the bootstrap.
    pub const RELAY_SOCKET: &str = "xds.sock";
    /// Linux takes no longer path for a socket.
    pub const MAX_SOCKET_PATH: usize = 107;

    pub fn check_services(&self) -> Result<(), Invalid> {
        let mut identities = BTreeSet::new();
        for (index, service) in self.services.iter().enumerate() {
            let tenancy = service.tenancy().or(&self.tenancy());
            let unique = |id: String| {
                Invalid::unless(identities.insert(tenancy.qualify(&id)), || {
                    format!("the id {} is used twice", quote(&id))
                })
            };
            let checked = service.check().and_then(|()| service.ids().try_for_each(unique));
            checked.map_err(|e| e.within(format_args!("services[{index}]")))?;
        }
        Ok(())
    }

    fn check_relay(&self) -> Result<(), Invalid> {
        Invalid::unless(!self.relay || self.bootstrapped().is_some(), || {
            "`relay` is for a proxy or a gateway, and none is among the services".into()
        })?;
        let Some(path) = &self.relay_path else { return Ok(()) };
        Invalid::unless(self.relay, || "`relay_path` goes with `relay: true`".into())?;
        Invalid::unless(path.starts_with('/') && path.len() <= Self::MAX_SOCKET_PATH, || {
            format!("`relay_path` must be absolute, and have {} bytes at most", Self::MAX_SOCKET_PATH)
        })
    }

    /// Refuses two listeners on one port, if the proxy `id` is among the services.
    pub fn check_listeners(&self, id: Option<&str>) -> Result<(), Invalid> {
        for (index, service) in self.services.iter().enumerate() {
            for proxy in service.registrations()?.into_iter().filter(|proxy| Some(proxy.id.as_str()) == id) {
                let mut own = vec![Listener::new("the admin interface", self.admin())];
                own.extend(self.ready_bind.map(|bind| Listener::new("`/ready`", bind.0)));
                let checked = proxy.listeners(&[]).and_then(|listeners| check_listeners(&[listeners, own].concat()));
                checked.map_err(|problem| Invalid::new(problem).within(format_args!("services[{index}]")))?;
            }
        }
        Ok(())
    }

    pub fn admin(&self) -> SocketAddr {
        self.admin_bind.map_or(Self::DEFAULT_ADMIN, |bind| bind.0)
    }

    pub fn tenancy(&self) -> Tenancy {
        let [partition, namespace] = [&self.partition, &self.namespace].map(|name| name.as_ref());
        Tenancy::new(partition.map(TenancyName::as_str), namespace.map(TenancyName::as_str))
    }

    /// Returns the id of the proxy that gets a bootstrap, if any does.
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
    /// With `relay`: the relay's socket, on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub socket: Option<String>,
    /// With `relay`: whether an Envoy has a stream to Consul.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connected: Option<bool>,
    /// With `relay`: whether that Envoy has accepted its configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted: Option<bool>,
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

//! Builds the definition of a gateway from the flags that `consul connect envoy -gateway` takes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use clap::ArgAction::Set;
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::Service;
use serde_json::{Map, Value, json};

use super::template;

#[derive(clap::Args)]
#[command(next_help_heading = "Gateways")]
pub(super) struct GatewayArgs {
    /// Write the bootstrap for a gateway of this kind
    #[arg(long, env = "PILLION_GATEWAY", value_name = "KIND", value_parser = ["api", "ingress", "mesh", "terminating"])]
    gateway: Option<String>,
    /// The old spelling of --gateway mesh.
    #[arg(long, hide = true, conflicts_with = "gateway")]
    mesh_gateway: bool,
    /// Register it first
    #[arg(long, env = "PILLION_REGISTER", value_parser = pillion_sys::boolean, action = Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL")]
    pub(super) register: bool,
    /// Its name [default: its kind]
    #[arg(long, env = "PILLION_SERVICE", value_name = "NAME")]
    pub(super) service: Option<ConsulName>,
    /// Its address; an ingress gateway serves /ready there
    #[arg(long, env = "PILLION_ADDRESS", value_name = "[HOST][:PORT]")]
    address: Option<HostPort>,
    /// Its address for other datacenters
    #[arg(long, env = "PILLION_WAN_ADDRESS", value_name = "HOST[:PORT]")]
    wan_address: Option<HostPort>,
    /// Listen here instead of on --address; it can be repeated
    #[arg(long, env = "PILLION_BIND_ADDRESS", value_name = "NAME=IP:PORT", value_parser = named_address)]
    bind_address: Vec<(String, SocketAddr)>,
    /// How long its check may fail before the agent removes it
    #[arg(long, env = "PILLION_DEREGISTER_AFTER_CRITICAL", value_name = "DURATION", default_value = "6h")]
    deregister_after_critical: String,
    /// Let a mesh gateway carry the servers' own traffic between datacenters
    #[arg(long, env = "PILLION_EXPOSE_SERVERS", value_parser = pillion_sys::boolean, action = Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL")]
    pub(super) expose_servers: bool,
}

#[derive(Clone, Default)]
struct HostPort {
    /// An empty host stands for the node's own address.
    host: String,
    port: Option<u16>,
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = &template::fill(text)?;
        let bare = |host: &str| host.trim_matches(['[', ']']).to_owned();
        match text.rsplit_once(':').filter(|_| bare(text).parse::<IpAddr>().is_err()) {
            Some((host, port)) => {
                Ok(Self { host: bare(host), port: Some(port.parse().map_err(|_| "expected a port after the colon")?) })
            }
            None => Ok(Self { host: bare(text), port: None }),
        }
    }
}

fn named_address(text: &str) -> Result<(String, SocketAddr), String> {
    let text = template::fill(text)?;
    let parsed = text.split_once('=').and_then(|(name, address)| Some((name.into(), address.parse().ok()?)));
    parsed.ok_or_else(|| "expected NAME=IP:PORT".into())
}

impl GatewayArgs {
    /// Returns the kind as Consul spells it, such as `mesh-gateway`.
    pub(super) fn kind(&self) -> Option<String> {
        self.gateway.as_deref().or(self.mesh_gateway.then_some("mesh")).map(|kind| format!("{kind}-gateway"))
    }

    pub(super) fn ready_address(&self, usual_port: u16) -> Option<SocketAddr> {
        let HostPort { host, port } = self.address.as_ref()?;
        Some(SocketAddr::new(host.parse().unwrap_or(Ipv4Addr::LOCALHOST.into()), port.unwrap_or(usual_port)))
    }

    pub(super) fn definition(&self, kind: &str, id: Option<&ConsulName>, usual_port: u16) -> Service {
        let lan = self.address.clone().unwrap_or_default();
        let port = lan.port.unwrap_or(usual_port);
        let address = |host: &str, port: u16| json!({"Address": host, "Port": port});
        let tagged = [("lan", Some(&lan)), ("wan", self.wan_address.as_ref())].into_iter().filter_map(|(tag, at)| {
            at.filter(|at| !at.host.is_empty()).map(|at| (tag, address(&at.host, at.port.unwrap_or(usual_port))))
        });
        let checked = match lan.host.parse::<IpAddr>() {
            Ok(ip) if !ip.is_unspecified() => SocketAddr::new(ip, port).to_string(),
            Err(_) if !lan.host.is_empty() => format!("{}:{port}", lan.host),
            _ => format!("127.0.0.1:{port}"),
        };
        let check = json!({
            "Name": format!("{kind} listening"), "TCP": checked, "Interval": "10s",
            "DeregisterCriticalServiceAfter": self.deregister_after_critical,
        });
        let mut rest = Map::from_iter([("TaggedAddresses".into(), tagged.collect())]);
        // An API gateway listens only where its routes are bound, so a check of its own port would never pass.
        if kind != "api-gateway" {
            rest.insert("Check".into(), check);
        }
        if !self.bind_address.is_empty() {
            let binds = self.bind_address.iter().map(|(name, at)| (name, address(&at.ip().to_string(), at.port())));
            let config = json!({"envoy_gateway_no_default_bind": true, "envoy_gateway_bind_addresses": binds.collect::<Value>()});
            rest.insert("Proxy".into(), json!({"Config": config}));
        }
        Service {
            id: id.cloned(),
            name: self.service.clone().or_else(|| kind.parse().ok()),
            kind: Some(kind.into()),
            address: Some(lan.host).filter(|host| !host.is_empty()),
            port: Some(port),
            meta: self.expose_servers.then(|| ("consul-wan-federation".into(), "1".into())).into_iter().collect(),
            connect: None,
            rest,
        }
    }
}

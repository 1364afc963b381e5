//! Reads what an agent says about itself: its version, its datacenter and its gRPC ports.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use pillion_schemas::Fault;
use pillion_schemas::kinds::node::ConsulFacts;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::Consul;
use crate::client::Request;
use crate::permission::Permission;

#[derive(Clone, Debug, PartialEq)]
pub struct Agent {
    pub node_name: String,
    pub version: String,
    pub datacenter: String,
    pub primary_datacenter: String,
    /// These gRPC ports are on. The one with TLS comes first.
    pub(crate) grpc: Vec<GrpcPort>,
    /// This unix socket serves gRPC. It is set only if no TCP address does.
    pub(crate) grpc_socket: Option<String>,
    /// The newest version comes first. The list is empty when gRPC is off, and before 1.7.8 and 1.8.4.
    pub envoy_versions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GrpcPort {
    pub(crate) address: SocketAddr,
    pub(crate) tls: bool,
}

impl Agent {
    pub fn facts(&self) -> ConsulFacts {
        let port = |tls| self.grpc.iter().find(|port| port.tls == tls).map(|port| port.address.port());
        ConsulFacts {
            version: self.version.clone(),
            datacenter: self.datacenter.clone(),
            grpc_port: port(false),
            grpc_tls_port: port(true),
            envoy_versions: self.envoy_versions.clone(),
        }
    }
}

/// A version that cannot be read counts as new.
pub fn is_older(version: &str, release: [u64; 3]) -> bool {
    semver::Version::parse(version.trim_start_matches('v')).is_ok_and(|v| [v.major, v.minor, v.patch] < release)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentSelf {
    config: Config,
    #[serde(default)]
    debug_config: DebugConfig,
    #[serde(rename = "xDS")]
    xds: Option<Xds>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    #[serde(default)]
    node_name: String,
    version: String,
    datacenter: String,
    primary_datacenter: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DebugConfig {
    #[serde(rename = "PrimaryDatacenter")]
    primary_datacenter: Option<String>,
    #[serde(rename = "GRPCPort")]
    grpc_port: i32,
    #[serde(rename = "GRPCAddrs")]
    grpc_addresses: Option<Vec<String>>,
    #[serde(rename = "GRPCTLSAddrs")]
    grpc_tls_addresses: Option<Vec<String>>,
    #[serde(rename = "HTTPSPort")]
    https_port: i32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Xds {
    supported_proxies: Option<Proxies>,
    ports: Ports,
}

#[derive(Deserialize)]
struct Proxies {
    envoy: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ports {
    #[serde(rename = "Plaintext")]
    plaintext: i32,
    #[serde(rename = "TLS")]
    tls: i32,
}

impl Agent {
    /// `reached_at` is the address on which its HTTP API answered.
    fn new(AgentSelf { config, debug_config: debug, xds }: AgentSelf, reached_at: Option<IpAddr>) -> Self {
        let xds = xds.unwrap_or_default();
        // Before 1.14 there is one gRPC port, which speaks TLS if the agent serves HTTPS.
        let shared_tls = is_older(&config.version, [1, 14, 0]) && debug.https_port > 0;
        let offers = [
            (xds.ports.tls, true, &debug.grpc_tls_addresses),
            (xds.ports.plaintext, false, &debug.grpc_addresses),
            (debug.grpc_port, shared_tls, &debug.grpc_addresses),
        ];
        let grpc = offers.into_iter().filter_map(|(port, tls, listeners)| {
            let port = u16::try_from(port).ok().filter(|port| *port > 0)?;
            Some(GrpcPort {
                address: SocketAddr::new(best_ip(listeners.as_deref().unwrap_or_default(), reached_at), port),
                tls,
            })
        });
        let mut grpc: Vec<_> = grpc.collect();
        grpc.dedup_by_key(|port| port.address);
        let listeners = || debug.grpc_tls_addresses.iter().chain(&debug.grpc_addresses).flatten();
        let grpc_socket = listeners().find_map(|url| url.strip_prefix("unix://")).map(Into::into);
        let grpc_socket = grpc_socket.filter(|_| !listeners().any(|url| url.starts_with("tcp://")));
        let primary =
            [config.primary_datacenter, debug.primary_datacenter].into_iter().flatten().find(|name| !name.is_empty());
        Self {
            node_name: config.node_name,
            primary_datacenter: primary.unwrap_or_else(|| config.datacenter.clone()),
            version: config.version,
            datacenter: config.datacenter,
            grpc,
            grpc_socket,
            envoy_versions: xds.supported_proxies.and_then(|proxies| proxies.envoy).unwrap_or_default(),
        }
    }
}

/// Chooses the address at which the HTTP API was reached, unless gRPC listens only elsewhere. From a pod, that
/// address is not loopback.
fn best_ip(listeners: &[String], reached_at: Option<IpAddr>) -> IpAddr {
    let near = reached_at.filter(|ip| !ip.is_loopback()).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let ips = listeners.iter().filter_map(|url| url.strip_prefix("tcp://")?.parse::<SocketAddr>().ok());
    ips.map(|address| if address.ip().is_unspecified() { near } else { address.ip() })
        .min_by_key(|ip| (*ip != near, ip.is_loopback() != near.is_loopback()))
        .unwrap_or(near)
}

impl Consul {
    pub async fn agent(&self) -> Result<Agent, Fault> {
        let request = Request::get(&["agent", "self"]).needs(Permission::ReadAgent);
        let response = self.send(request).await?;
        Ok(Agent::new(self.parse(&response)?, response.remote_ip))
    }
}

type AgentResult = Result<Arc<Agent>, Fault>;

/// This cache lets thousands of passes share one request to the agent.
pub struct AgentCache {
    consul: Consul,
    last: Mutex<Option<(Instant, AgentResult)>>,
}

impl AgentCache {
    pub fn new(consul: Consul) -> Self {
        Self { consul, last: Mutex::default() }
    }

    pub async fn get(&self) -> AgentResult {
        let mut last = self.last.lock().await;
        let lifetime = |result: &AgentResult| Duration::from_millis(if result.is_ok() { 2000 } else { 50 });
        if let Some((fetched, result)) = &*last
            && fetched.elapsed() < lifetime(result)
        {
            return result.clone();
        }
        let result = self.consul.agent().await.map(Arc::new);
        *last = Some((Instant::now(), result.clone()));
        result
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn grpc(version: &str, debug: serde_json::Value, xds: serde_json::Value) -> Option<(String, bool)> {
        let report = json!({"Config": {"Version": version, "Datacenter": "dc1"}, "DebugConfig": debug, "xDS": xds});
        Agent::new(serde_json::from_value(report).unwrap(), None)
            .grpc
            .first()
            .map(|port| (port.address.to_string(), port.tls))
    }

    #[test]
    fn an_agent_on_another_host_is_not_sought_on_loopback() {
        let ip = |listeners: &[&str]| {
            let listeners: Vec<_> = listeners.iter().map(|ip| format!("tcp://{ip}:8502")).collect();
            best_ip(&listeners, "192.0.2.7".parse().ok()).to_string()
        };
        assert_eq!([ip(&["0.0.0.0"]), ip(&["127.0.0.1", "192.0.2.8"])], ["192.0.2.7", "192.0.2.8"]);
    }

    #[test]
    fn the_grpc_port_and_its_tls_follow_the_agents_version() {
        let at = |address: &str, tls| Some((address.to_owned(), tls));
        assert_eq!(grpc("1.8.7", json!({"GRPCPort": -1, "GRPCAddrs": []}), json!(null)), None);
        assert_eq!(grpc("1.8.7", json!({"GRPCPort": 8502, "HTTPSPort": 8501}), json!({})), at("127.0.0.1:8502", true));
        assert_eq!(
            grpc("1.8.7", json!({"GRPCPort": 8502, "GRPCAddrs": ["tcp://192.0.2.7:8502"]}), json!({})),
            at("192.0.2.7:8502", false)
        );
        assert_eq!(
            grpc("1.21.4", json!({"HTTPSPort": 8501}), json!({"Ports": {"Plaintext": 8502, "TLS": -1}})),
            at("127.0.0.1:8502", false)
        );
        assert_eq!(
            grpc("1.21.4", json!({"GRPCPort": -1}), json!({"Ports": {"Plaintext": -1, "TLS": 8503}})),
            at("127.0.0.1:8503", true)
        );
    }
}

//! Renders Envoy's bootstrap file, which says where its admin interface listens and how it reaches Consul.

mod access_log;
mod foreign;
mod listeners;
mod settings;
mod sinks;
mod stats;

use std::net::{Ipv4Addr, SocketAddr};

use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::{ProxySpec, Registration, Xds, XdsAddress};
use pillion_tls::GrpcTls;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

pub use foreign::ForeignBootstrap;
pub use listeners::static_listeners;
// This parser is public only for `fuzz/`.
pub use settings::Settings;
use settings::{Environment, environment};

use crate::connector::XdsConnection;
use crate::probe::node_metadata;
use crate::proto::TOKEN_HEADER;

/// Consul's own configuration refers to the agent's cluster by this name.
const AGENT: &str = "local_agent";

/// The parts of a bootstrap that are chosen on this machine, rather than in Consul.
#[derive(Default)]
pub struct Options {
    pub admin: Option<SocketAddr>,
    pub ready: Option<SocketAddr>,
    /// An ingress gateway serves `/ready` here, unless `ready` is set.
    pub gateway: Option<SocketAddr>,
    /// A gateway's config entry has it listen on these ports.
    pub entry_ports: Vec<u16>,
    pub access_log: Option<String>,
    pub node_name: Option<String>,
    pub envoy_version: Option<String>,
    pub scrape_path: Option<String>,
    /// Scrapes go to this port, where a program merges Envoy's metrics with the application's.
    pub prometheus_backend: Option<u16>,
    pub ignore_proxy_config: bool,
    /// Envoy reaches Consul through a relay whose socket it sees at this path, and so is given no token and no TLS.
    pub relay: Option<String>,
}

impl Options {
    fn admin(&self) -> SocketAddr {
        self.admin.unwrap_or(ProxySpec::DEFAULT_ADMIN)
    }
}

impl From<&ProxySpec> for Options {
    fn from(spec: &ProxySpec) -> Self {
        Self { admin: spec.admin_bind.map(|bind| bind.0), ready: spec.ready_bind.map(|bind| bind.0), ..Self::default() }
    }
}

struct Bootstrap<'a> {
    xds: Xds,
    proxy: &'a Registration,
    connection: &'a XdsConnection,
    token: &'a str,
    options: &'a Options,
    settings: Settings,
}

pub fn render(
    proxy: &Registration,
    connection: &XdsConnection,
    token: Option<&SecretString>,
    options: &Options,
) -> Result<String, Fault> {
    let config = proxy.proxy.as_ref().map(|details| &details.config);
    let settings = Settings::read(config.filter(|_| !options.ignore_proxy_config), connection.xds, &environment())?;
    let token = token.map_or("", ExposeSecret::expose_secret);
    let bootstrap = Bootstrap { xds: connection.xds, proxy, connection, token, options, settings };
    Ok(format!("{:#}\n", bootstrap.document()?))
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn pipe(path: &str) -> Value {
    json!({"pipe": {"path": path}})
}

fn assignment(cluster: &str, address: &Value) -> Value {
    json!({"clusterName": cluster, "endpoints": [{"lbEndpoints": [{"endpoint": {"address": address}}]}]})
}

fn tls_context(GrpcTls { ca, identity }: &GrpcTls) -> Value {
    // The certificates are inline, since Envoy's container does not see this machine's files.
    let inline = |text: &str| json!({"inline_string": text});
    let mut common = json!({"validation_context": {"trusted_ca": inline(ca)}});
    if let Some(identity) = identity {
        common["tls_certificates"] = json!([{"certificate_chain": inline(&identity.certificate), "private_key": inline(identity.key.expose_secret())}]);
    }
    json!({"common_tls_context": common})
}

fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}

impl Bootstrap<'_> {
    fn document(&self) -> Result<Value, Fault> {
        let settings = &self.settings;
        let (listeners, backends) = self.listeners()?;
        let clusters = [self.agent_cluster()].into_iter().chain(settings.clusters.iter().cloned());
        let clusters: Value = clusters.chain(backends).chain(self.collector_cluster()).collect();
        let stats = || json!({"stats_tags": stats::tags(self), "use_all_default_tags": true});
        let mut document = json!({
            "admin": {"address": socket(self.options.admin())},
            "node": {"cluster": self.proxy.service(), "id": self.proxy.id, "metadata": self.metadata()},
            "static_resources": {"clusters": clusters},
            "stats_config": settings.stats_config.clone().unwrap_or_else(stats),
            "dynamic_resources": self.dynamic_resources(),
            "layered_runtime": {"layers": [self.runtime_layer()]},
        });
        match self.access_log()? {
            Some(log) => document["admin"]["access_log"] = json!([log]),
            None => {
                document["admin"]["access_log_path"] = self.options.access_log.as_deref().unwrap_or("/dev/null").into()
            }
        }
        if !listeners.is_empty() {
            document["static_resources"]["listeners"] = listeners.into();
        }
        let sinks = self.sinks();
        if !sinks.is_empty() {
            document["stats_sinks"] = sinks.into();
        }
        if let Some(interval) = &settings.flush_interval {
            document["stats_flush_interval"] = interval.as_str().into();
        }
        if let Some(tracing) = &settings.tracing {
            document["tracing"] = tracing.clone();
        }
        Ok(document)
    }

    fn namespace(&self) -> &str {
        self.proxy.tenancy.namespace.as_deref().unwrap_or("default")
    }

    fn partition(&self) -> &str {
        self.proxy.tenancy.partition.as_deref().unwrap_or("default")
    }

    fn metadata(&self) -> Value {
        if self.xds == Xds::V3 {
            return Value::from_iter(node_metadata(self.proxy, self.options.node_name.as_deref()));
        }
        let newest = || self.connection.endpoint.agent.as_ref()?.envoy_versions.first();
        let version = self.options.envoy_version.as_ref().or_else(newest).map(|version| ("envoy_version", &**version));
        version.into_iter().chain([("namespace", self.namespace())]).collect()
    }

    /// Builds a static cluster. `protocol` names the block of options that selects its HTTP version.
    fn cluster(&self, name: &str, timeout: &str, protocol: &str, address: &Value) -> Value {
        let mut cluster = json!({"name": name, "connect_timeout": timeout, "type": "STATIC", protocol: {}});
        match self.xds {
            Xds::V2 => cluster["hosts"] = json!([address]),
            Xds::V3 => {
                cluster["ignore_health_on_host_removal"] = false.into();
                cluster["loadAssignment"] = assignment(name, address);
            }
        }
        cluster
    }

    fn agent_cluster(&self) -> Value {
        if let Some(socket) = &self.options.relay {
            return self.cluster(AGENT, "1s", "http2_protocol_options", &pipe(socket));
        }
        let address = match &self.connection.endpoint.address {
            XdsAddress::Tcp { address, .. } => socket(*address),
            XdsAddress::Unix(path) => pipe(path),
        };
        let mut cluster = self.cluster(AGENT, "1s", "http2_protocol_options", &address);
        match (self.connection.tls.as_ref().map(tls_context), self.xds) {
            (None, _) => {}
            (Some(tls), Xds::V2) => cluster["tls_context"] = tls,
            (Some(mut tls), Xds::V3) => {
                tls["@type"] =
                    "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext".into();
                cluster["transport_socket"] = json!({"name": "tls", "typed_config": tls});
            }
        }
        cluster
    }

    /// Configures one of Envoy's extensions, under the name that it has in this version of xDS.
    fn extension(&self, [v2, v3, v3_type]: [&str; 3], mut config: Value) -> Value {
        match self.xds {
            Xds::V2 if config.is_null() => json!({"name": v2}),
            Xds::V2 => json!({"name": v2, "config": config}),
            Xds::V3 => {
                config["@type"] = format!("type.googleapis.com/{v3_type}").into();
                json!({"name": v3, "typedConfig": config})
            }
        }
    }

    fn dynamic_resources(&self) -> Value {
        let cluster = json!({"cluster_name": AGENT});
        let agent = match self.options.relay {
            Some(_) => json!({"envoy_grpc": cluster}),
            None => json!({"initial_metadata": [{"key": TOKEN_HEADER, "value": self.token}], "envoy_grpc": cluster}),
        };
        let (source, mut ads) = match self.xds {
            Xds::V2 => (json!({"ads": {}}), json!({"api_type": "GRPC", "grpc_services": agent})),
            Xds::V3 => (
                // Fetching has no timeout, since Envoy must not come up empty because Consul was slow.
                json!({"ads": {}, "initial_fetch_timeout": "0s", "resource_api_version": "V3"}),
                json!({"api_type": "DELTA_GRPC", "transport_api_version": "V3", "grpc_services": agent}),
            ),
        };
        if self.options.relay.is_some() && self.xds == Xds::V3 {
            // The node lists all of Envoy's extensions, which adds tens of KiB to each acknowledgement.
            ads["set_node_on_first_message_only"] = true.into();
        }
        json!({"lds_config": source, "cds_config": source, "ads_config": ads})
    }

    fn runtime_layer(&self) -> Value {
        match self.xds {
            // Consul's v2 configuration uses these features, which later Envoys refuse unless told otherwise.
            Xds::V2 => {
                let deprecated = [
                    "api.v2.Cluster.tls_context",
                    "config.trace.v2.ZipkinConfig.HTTP_JSON_V1",
                    "config.filter.network.http_connection_manager.v2.HttpConnectionManager.Tracing.operation_name",
                ];
                let allowed: Value = deprecated
                    .into_iter()
                    .map(|name| (format!("envoy.deprecated_features:envoy.{name}"), true))
                    .collect();
                json!({"name": "static_layer", "static_layer": allowed})
            }
            // The regular expressions that Consul makes for intentions are larger than Envoy's default allows.
            Xds::V3 => json!({"name": "base", "static_layer": {"re2.max_program_size.error_level": 1 << 20}}),
        }
    }
}

//! Envoy's bootstrap file: where its admin interface listens, and how it reaches Consul for the rest.

mod stats;

use std::net::SocketAddr;

use pillion_consul::Registration;
use pillion_schemas::kinds::proxy::{Xds, XdsAddress};
use serde_json::{Value, json};

/// Consul's own configuration refers to the agent's cluster by this name.
const AGENT: &str = "local_agent";

pub(crate) struct Bootstrap<'a> {
    pub(crate) xds: Xds,
    pub(crate) proxy: &'a Registration,
    /// The service behind a sidecar, or a gateway's own name.
    pub(crate) service: &'a str,
    pub(crate) admin: SocketAddr,
    pub(crate) agent: &'a XdsAddress,
    /// In PEM, if the agent's gRPC port speaks TLS.
    pub(crate) agent_ca: Option<&'a str>,
    pub(crate) token: &'a str,
    pub(crate) envoy_version: Option<&'a str>,
}

/// Whether a `Proxy.Config` key is meant for the bootstrap, rather than for Consul's xDS server.
pub(crate) fn is_bootstrap_setting(key: &str) -> bool {
    let starts = ["stats", "dogstatsd", "prometheus", "extra_", "tracing", "bootstrap", "telemetry"];
    key.strip_prefix("envoy_").is_some_and(|rest| starts.iter().any(|start| rest.starts_with(start)))
}

fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}

fn or_default(name: Option<&str>) -> &str {
    name.filter(|name| !name.is_empty()).unwrap_or("default")
}

impl Bootstrap<'_> {
    pub(crate) fn render(&self) -> String {
        let document = json!({
            "admin": {"access_log_path": "/dev/null", "address": socket(self.admin)},
            "node": {"cluster": self.service, "id": self.proxy.id, "metadata": self.metadata()},
            "static_resources": {"clusters": [self.agent_cluster()]},
            "stats_config": {"stats_tags": stats::tags(self), "use_all_default_tags": true},
            "dynamic_resources": self.dynamic_resources(),
            "layered_runtime": {"layers": [self.runtime_layer()]},
        });
        format!("{document:#}\n")
    }

    fn namespace(&self) -> &str {
        or_default(self.proxy.namespace.as_deref())
    }

    fn partition(&self) -> &str {
        or_default(self.proxy.partition.as_deref())
    }

    fn metadata(&self) -> Value {
        match (self.xds, self.envoy_version) {
            (Xds::V2, Some(version)) => json!({"namespace": self.namespace(), "envoy_version": version}),
            (Xds::V2, None) => json!({"namespace": self.namespace()}),
            (Xds::V3, _) => json!({"namespace": self.namespace(), "partition": self.partition()}),
        }
    }

    fn agent_cluster(&self) -> Value {
        let address = match self.agent {
            XdsAddress::Tcp { address, .. } => socket(*address),
            XdsAddress::Unix(path) => json!({"pipe": {"path": path}}),
        };
        let tls = self
            .agent_ca
            .map(|pem| json!({"common_tls_context": {"validation_context": {"trusted_ca": {"inline_string": pem}}}}));
        let mut cluster =
            json!({"name": AGENT, "connect_timeout": "1s", "type": "STATIC", "http2_protocol_options": {}});
        match self.xds {
            Xds::V2 => {
                cluster["hosts"] = json!([address]);
                if let Some(tls) = tls {
                    cluster["tls_context"] = tls;
                }
            }
            Xds::V3 => {
                cluster["ignore_health_on_host_removal"] = false.into();
                cluster["loadAssignment"] =
                    json!({"clusterName": AGENT, "endpoints": [{"lbEndpoints": [{"endpoint": {"address": address}}]}]});
                if let Some(mut tls) = tls {
                    tls["@type"] =
                        "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext".into();
                    cluster["transport_socket"] = json!({"name": "tls", "typed_config": tls});
                }
            }
        }
        cluster
    }

    fn dynamic_resources(&self) -> Value {
        let agent = json!({"initial_metadata": [{"key": "x-consul-token", "value": self.token}], "envoy_grpc": {"cluster_name": AGENT}});
        let (source, ads) = match self.xds {
            Xds::V2 => (json!({"ads": {}}), json!({"api_type": "GRPC", "grpc_services": agent})),
            Xds::V3 => (
                // No timeout: Envoy must not come up empty because Consul was slow.
                json!({"ads": {}, "initial_fetch_timeout": "0s", "resource_api_version": "V3"}),
                json!({"api_type": "DELTA_GRPC", "transport_api_version": "V3", "grpc_services": agent}),
            ),
        };
        json!({"lds_config": source, "cds_config": source, "ads_config": ads})
    }

    fn runtime_layer(&self) -> Value {
        match self.xds {
            // Consul's v2 configuration uses these, which later Envoys refuse unless told otherwise.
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

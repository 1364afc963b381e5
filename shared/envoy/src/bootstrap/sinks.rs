//! Builds the sinks to which Envoy sends its metrics.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Value, json};

use super::settings::SinkAddress;
use super::{Bootstrap, assignment, pipe, socket};

const STATSD: [&str; 3] = ["envoy.statsd", "envoy.stat_sinks.statsd", "envoy.config.metrics.v3.StatsdSink"];
const DOGSTATSD: [&str; 3] =
    ["envoy.dog_statsd", "envoy.stat_sinks.dog_statsd", "envoy.config.metrics.v3.DogStatsdSink"];
const COLLECTOR: &str = "consul_telemetry_collector_loopback";

impl Bootstrap<'_> {
    pub(super) fn sinks(&self) -> Vec<Value> {
        let settings = &self.settings;
        let statsd =
            [(STATSD, &settings.statsd), (DOGSTATSD, &settings.dogstatsd)].into_iter().filter_map(|(names, to)| {
                let address = match to.as_ref()? {
                    SinkAddress::Udp(address) => socket(*address),
                    SinkAddress::Unix(path) => pipe(path),
                };
                Some(self.extension(names, json!({"address": address})))
            });
        let collector = settings.collector_directory.as_ref().map(|_| {
            json!({"name": "envoy.stat_sinks.metrics_service", "typed_config": {
                "@type": "type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig",
                "transport_api_version": "V3",
                "grpc_service": {"envoy_grpc": {"cluster_name": COLLECTOR}},
                "emit_tags_as_labels": true,
            }})
        });
        statsd.chain(settings.sinks.iter().cloned()).chain(collector).collect()
    }

    pub(super) fn collector_cluster(&self) -> Option<Value> {
        let path = collector_socket(self.settings.collector_directory.as_ref()?, self.namespace(), &self.proxy.id);
        let endpoints = assignment(COLLECTOR, &pipe(&path));
        Some(json!({"name": COLLECTOR, "type": "STATIC", "http2_protocol_options": {}, "loadAssignment": endpoints}))
    }
}

/// Consul has Envoy listen on this very path, so the hash is not ours to choose.
fn collector_socket(directory: &str, namespace: &str, proxy_id: &str) -> String {
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{namespace}_{proxy_id}").as_bytes());
    format!("{}/{}.sock", directory.trim_end_matches('/'), BASE64_URL_SAFE_NO_PAD.encode(hash))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_collectors_socket_is_where_consul_puts_it() {
        let path = super::collector_socket("/run/", "default", "web-sidecar-proxy");
        assert_eq!(path, "/run/gqmuzdHCUPAEY5mbF8vgkZCNI14.sock");
    }
}

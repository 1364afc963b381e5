//! Builds the listeners that each open one path of the admin interface to the network, and nothing else of it.

use std::net::{Ipv6Addr, SocketAddr};

use pillion_consul::GrpcEndpoint;
use pillion_schemas::kinds::proxy::{Listener, Registration, Xds, check_listeners};
use pillion_schemas::{Fault, Reason};
use serde_json::{Value, json};

use super::{Bootstrap, Environment, Options, Settings, loopback, socket};

const ADMIN: &str = "self_admin";
const MANAGER: [&str; 3] = [
    "envoy.http_connection_manager",
    "envoy.filters.network.http_connection_manager",
    "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
];
const ROUTER: [&str; 3] =
    ["envoy.router", "envoy.filters.http.router", "envoy.extensions.filters.http.router.v3.Router"];

fn dial_address(bound: SocketAddr) -> SocketAddr {
    match bound {
        SocketAddr::V4(_) if bound.ip().is_unspecified() => loopback(bound.port()),
        SocketAddr::V6(_) if bound.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

fn ready_address(proxy: &Registration, endpoint: &GrpcEndpoint, options: &Options) -> Option<SocketAddr> {
    let of_gateway = options.gateway.unwrap_or(loopback(endpoint.gateway_port()));
    options.ready.or((proxy.kind == "ingress-gateway").then_some(of_gateway))
}

/// Lists what the bootstrap itself has Envoy listen on, leaving out addresses that cannot be parsed.
pub fn static_listeners(proxy: &Registration, endpoint: &GrpcEndpoint, options: &Options) -> Vec<Listener> {
    let config = proxy.proxy.iter().filter(|_| !options.ignore_proxy_config).flat_map(|details| details.config.clone());
    let binds = config.filter(|(key, _)| key.to_lowercase().ends_with("_bind_addr")).collect();
    let settings = Settings::read(Some(&binds), Xds::V3, &Environment::default()).unwrap_or_default();
    let all = [
        ("the admin interface", Some(options.admin())),
        ("the listener for /stats/prometheus", settings.prometheus_bind),
        ("the listener for /stats", settings.stats_bind),
        ("the listener for /ready", ready_address(proxy, endpoint, options)),
    ];
    all.into_iter().filter_map(|(purpose, address)| Some(Listener::new(purpose, address?))).collect()
}

impl Bootstrap<'_> {
    /// Builds the static listeners, and those of the clusters behind them that the user has not supplied.
    pub(super) fn listeners(&self) -> Result<(Vec<Value>, Vec<Value>), Fault> {
        let (settings, options) = (&self.settings, self.options);
        let admin = (ADMIN, dial_address(options.admin()));
        let prometheus = options.prometheus_backend.map_or(admin, |port| ("prometheus_backend", loopback(port)));
        let ready = ready_address(self.proxy, &self.connection.endpoint, options);
        let scrape = json!({"path": options.scrape_path.as_deref().unwrap_or("/metrics")});
        let exposed_paths = [
            (settings.prometheus_bind, "envoy_prometheus_metrics", scrape, "/stats/prometheus", prometheus),
            (settings.stats_bind, "envoy_metrics", json!({"prefix": "/stats"}), "/stats", admin),
            (ready, "envoy_ready", json!({"path": "/ready"}), "/ready", admin),
        ];

        let (mut listeners, mut clusters) = (settings.listeners.clone(), Vec::<Value>::new());
        for (bind, name, matcher, path, (cluster, backend)) in exposed_paths {
            let Some(bind) = bind else { continue };
            let route = json!({"match": matcher, "route": {"cluster": cluster, "prefix_rewrite": path}});
            listeners.push(self.listener(name, bind, route));
            if !settings.clusters.iter().chain(&clusters).any(|known| known["name"] == cluster) {
                clusters.push(self.cluster(cluster, "5s", "http_protocol_options", &socket(backend)));
            }
        }
        self.check_ports()?;
        Ok((listeners, clusters))
    }

    fn check_ports(&self) -> Result<(), Fault> {
        let mut bound = static_listeners(self.proxy, &self.connection.endpoint, self.options);
        check_listeners(&bound).map_err(|problem| {
            Fault::stalled(Reason::InvalidProxyConfig, problem).with_hint(
                "Give the admin interface, `/ready`, `envoy_prometheus_bind_addr` and `envoy_stats_bind_addr` a port each",
            )
        })?;
        let of_consul = self.proxy.listeners(&self.options.entry_ports);
        bound.extend(of_consul.map_err(|problem| {
            Fault::stalled(Reason::InvalidProxyConfig, problem)
                .with_hint("Correct that address or port in the service's definition")
        })?);
        check_listeners(&bound).map_err(|problem| {
            Fault::stalled(Reason::PortConflict, problem)
                .with_hint("Give one of them another port. `admin_bind` moves the admin interface, and `ready_bind` moves `/ready`")
        })
    }

    fn listener(&self, name: &str, bind: SocketAddr, route: Value) -> Value {
        let routes = [route, json!({"match": {"prefix": "/"}, "direct_response": {"status": 404}})];
        let manager = json!({
            "stat_prefix": name,
            "codec_type": "HTTP1",
            "route_config": {"name": "self_admin_route", "virtual_hosts": [{"name": ADMIN, "domains": ["*"], "routes": routes}]},
            "http_filters": [self.extension(ROUTER, Value::Null)],
        });
        json!({
            "name": format!("{name}_listener"),
            "address": socket(bind),
            "filter_chains": [{"filters": [self.extension(MANAGER, manager)]}],
        })
    }
}

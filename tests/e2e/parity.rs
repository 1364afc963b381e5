//! Bootstraps, beside those that Consul's own command prints.

use std::process::Command;

use pillion_tests::{World, run};
use serde_json::{Value, json};

use crate::bootstrap::address_of_cluster;

/// The sidecar `web-sidecar-proxy`, with this `Proxy.Config`.
async fn register(world: &World, config: &Value) {
    let service = json!({"Name": "web", "Port": 80, "Connect": {"SidecarService": {"Proxy": {"Config": config}}}});
    world.consul.put("agent/service/register", &service).await;
}

async fn printed(mut command: Command) -> Value {
    command.env("SINK", "udp://127.0.0.1:9125");
    let out = run(command, b"").await.exits(0).out;
    // With -register, Consul puts a line before the JSON.
    serde_json::from_str(&out[out.find('{').unwrap()..]).unwrap()
}

/// Ours, then Consul's.
async fn both(world: &World, flags: &str) -> (Value, Value) {
    let ours = printed(world.hook(&format!("once -bootstrap {flags}"))).await;
    (ours, printed(world.consul_bootstrap(flags)).await)
}

/// What is valid in both versions of xDS.
pub(crate) fn configs() -> Vec<Value> {
    let mut all = vec![
        json!({"envoy_statsd_url": "udp://127.0.0.1:8125"}),
        json!({"envoy_statsd_url": "unix:///run/statsd.sock"}),
        json!({"envoy_dogstatsd_url": "udp://[::1]:8125"}),
        json!({"envoy_dogstatsd_url": "$SINK"}),
        json!({"envoy_stats_tags": ["Team=shop", "canary", "a=b=c"]}),
        json!({"envoy_stats_tags": ["local_cluster=other"]}),
        json!({"envoy_stats_tags": "only=one"}),
        json!({"envoy_prometheus_bind_addr": "127.0.0.1:9102"}),
        json!({"envoy_stats_bind_addr": "127.0.0.1:9103"}),
        json!({"envoy_extra_static_clusters_json": r#"{"name": "a", "connect_timeout": "1s"}, {"name": "b"}"#}),
        json!({"envoy_extra_static_clusters_json": r#"{"name": "self_admin"}"#, "envoy_stats_bind_addr": "127.0.0.1:9103"}),
        json!({"envoy_extra_static_listeners_json": r#"{"name": "l", "address": {"pipe": {"path": "@l"}}, "filter_chains": [{}]}"#}),
        json!({"envoy_extra_stats_sinks_json": r#"{"name": "envoy.stat_sinks.statsd", "typed_config": {
            "@type": "type.googleapis.com/envoy.config.metrics.v3.StatsdSink", "address": {"pipe": {"path": "/s"}}}}"#}),
        json!({"envoy_stats_config_json": r#"{"use_all_default_tags": false}"#}),
        json!({"envoy_tracing_json": "{}"}),
        json!({"envoy_stats_flush_interval": "1.5s"}),
        json!({"envoy_telemetry_collector_bind_socket_dir": "/run/collector"}),
        json!({"protocol": "http", "envoy_ready_bind_addr": "127.0.0.1:1", "envoy_statsd_url": ""}),
    ];
    let together: Value = all
        .iter()
        .rev()
        .flat_map(|config| config.as_object().unwrap().clone())
        .filter(|(_, value)| value != "")
        .collect();
    all.push(together);
    all
}

#[tokio::test]
async fn every_proxy_config_key_gives_the_same_file() {
    let world = World::with_consul().await;
    for config in configs() {
        register(&world, &config).await;
        let (ours, theirs) = both(&world, "-sidecar-for web").await;
        assert_eq!(ours, theirs, "{config}");
    }
}

#[tokio::test]
async fn the_flags_give_the_same_file_and_the_same_registration() {
    let world = World::with_acls().await;
    world.write("token", &world.consul.token);
    register(&world, &json!({"envoy_stats_bind_addr": "127.0.0.1:9103"})).await;
    let grpc = world.agent.grpc_address();
    for flags in [
        "-proxy-id web-sidecar-proxy",
        "-sidecar-for web -admin-bind 127.0.0.1:19001",
        "--sidecar-for=web -admin-access-log-path /var/log/admin.log -envoy-version 1.13.6",
        &format!("-sidecar-for web -grpc-addr {grpc} -envoy-version 1.14.5"),
        "-sidecar-for web -no-central-config",
    ] {
        let (ours, theirs) = both(&world, &format!("-token-file token {flags}")).await;
        assert_eq!(ours, theirs, "{flags}");
    }
    world.consul.put("agent/service/deregister/web", &json!({})).await;

    let take_registrations = async || {
        let all = [world.consul.get("agent/services").await, world.consul.get("agent/checks").await];
        let id = all[0].as_object().unwrap().keys().next().unwrap();
        world.consul.put(&format!("agent/service/deregister/{id}"), &json!({})).await;
        json!([all[0], all[1][format!("service:{id}")]["Name"]])
    };
    for flags in [
        "-gateway ingress",
        "-gateway=ingress -service edge -proxy-id edge-1 -address 127.0.0.1:21777",
        "-gateway ingress -address :21778 -deregister-after-critical 5m",
        "-gateway terminating -service out -address 127.0.0.1",
        "-gateway mesh -address 127.0.0.1:21779 -wan-address 127.0.0.2:443 -bind-address lan=127.0.0.3:21779 -expose-servers",
        "-mesh-gateway -address 127.0.0.1:21780",
    ] {
        let flags = format!("-bootstrap -register -token-file token {flags}");
        let ours = (printed(world.hook(&format!("once {flags}"))).await, take_registrations().await);
        let theirs = (printed(world.consul_bootstrap(&flags)).await, take_registrations().await);
        assert_eq!(ours, theirs, "{flags}");
    }
}

/// Consul's command fills in the newest that it was built with. Without asking the agent, we know of none.
#[tokio::test]
async fn a_given_grpc_address_differs_only_in_an_unknown_envoy_version() {
    let mut world = World::new().await;
    let socket = format!("unix://{}", world.path("grpc.sock").display());
    world.agent.config["addresses"] = json!({"grpc": socket});
    world.agent.start().await.unwrap();
    register(&world, &json!({})).await;
    let (ours, mut theirs) = both(&world, &format!("-sidecar-for web -grpc-addr {socket}")).await;
    let version = theirs["node"]["metadata"].as_object_mut().unwrap().remove("envoy_version");
    assert_eq!(version.is_some(), world.xds() == "v2");
    assert_eq!(ours, theirs);
}

/// Consul's command calls it `ingress-gateway` when given only an id, which mislabels every metric.
#[tokio::test]
async fn a_gateways_cluster_is_always_named_after_its_service() {
    let world = World::with_consul().await;
    world
        .consul
        .put("agent/service/register", &json!({"Kind": "ingress-gateway", "Name": "edge", "ID": "e1", "Port": 1}))
        .await;
    let (ours, theirs) = both(&world, "-gateway ingress").await;
    assert_eq!(ours, theirs);
    let (by_id, theirs) = both(&world, "-gateway ingress -proxy-id e1").await;
    assert_eq!((&by_id, &theirs["node"]["cluster"]), (&ours, &json!("ingress-gateway")));
}

/// Consul 1.8's command sends them to 127.0.0.1, where nothing listens if the interface is on 127.0.0.2, as Nomad puts it.
#[tokio::test]
async fn scrapes_go_to_where_the_admin_interface_listens() {
    let world = World::with_consul().await;
    register(&world, &json!({"envoy_prometheus_bind_addr": "127.0.0.1:9102"})).await;
    let (ours, mut theirs) = both(&world, "-sidecar-for web -admin-bind 127.0.0.2:19001").await;
    if world.xds() == "v2" {
        let address = &mut address_of_cluster(&mut theirs, 1)["socket_address"]["address"];
        assert_eq!(std::mem::replace(address, "127.0.0.2".into()), "127.0.0.1");
    }
    assert_eq!(ours, theirs);
}

/// Consul's command leaves it out, and Envoy is then refused by an agent that requires one.
#[tokio::test]
async fn over_tls_the_only_difference_is_the_client_certificate() {
    let mut world = World::new().await;
    let (_ca, https) = world.serve_https();
    world.agent.start().await.unwrap();
    register(&world, &json!({})).await;
    let flags = format!("-sidecar-for web -http-addr https://{} -ca-file ca.pem", https.address());
    let (ours, theirs) = both(&world, &flags).await;
    assert_eq!(ours, theirs);

    let can_ask = !world.consul_is_older([1, 12, 0]);
    let settings = if can_ask { &mut world.agent.config["tls"]["defaults"] } else { &mut world.agent.config };
    settings["verify_incoming"] = true.into();
    world.agent.start().await.unwrap();
    register(&world, &json!({})).await;
    let (mut ours, theirs) = both(&world, &format!("{flags} -client-cert client.pem -client-key client.key")).await;
    // An older agent's gRPC port never asks for one, and so is not given one.
    if can_ask {
        let context = "/static_resources/clusters/0/transport_socket/typed_config/common_tls_context";
        let given = ours.pointer_mut(context).unwrap().as_object_mut().unwrap().remove("tls_certificates").unwrap();
        let key = std::fs::read_to_string(world.path("client.key")).unwrap();
        assert_eq!(given[0]["private_key"]["inline_string"], key);
    }
    assert_eq!(ours, theirs);
}

//! Entries that Consul takes and Envoy rejects. A real Envoy says which those are.

use pillion_local::provision::ENVOY;
use pillion_tests::{World, program, run};
use serde_json::{Value, json};

use super::cli;

async fn envoy_takes(world: &World, mut route: Value) -> bool {
    route["direct_response"] = json!({"status": 200});
    let manager = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "s",
        "route_config": {"virtual_hosts": [{"name": "v", "domains": ["*"], "routes": [route]}]},
    });
    let address = json!({"socket_address": {"address": "127.0.0.1", "port_value": 1}});
    let listener =
        json!({"address": address, "filter_chains": [{"filters": [{"name": "m", "typed_config": manager}]}]});
    world.write("envoy.json", json!({"static_resources": {"listeners": [listener]}}).to_string());
    let mut envoy = pillion_local::command(program(&ENVOY));
    envoy.args(["--disable-hot-restart", "--mode", "validate", "-c"]).arg(world.path("envoy.json"));
    run(envoy, b"").await.code == Some(0)
}

async fn assert_judged_alike(world: &World, route: Value, entries: [Value; 3]) {
    let is_taken = envoy_takes(world, route).await;
    for entry in entries {
        let judged = cli(world, "validate -f -", &entry).await;
        assert_eq!(judged.code == Some(0), is_taken, "{entry}: {}", judged.err);
        assert!(is_taken || judged.err.contains("Envoy"), "{entry}: {}", judged.err);
    }
}

#[tokio::test]
async fn a_regular_expression_is_refused_if_envoy_rejects_it() {
    let world = World::new().await;
    let bad = ["*.php", "/v1(.*", "/a)", "/(?!admin).*", "/[a-z", r"/(a)\1"];
    for pattern in bad.into_iter().chain([r"/v\d+/.*", "/{id}", "{", "/[[]", r"\Q(\E", r"/\101", r"/\0"]) {
        let http = json!({"PathRegex": pattern});
        let rule = json!({"Matches": [{"Path": {"Match": "regex", "Value": pattern}}]});
        let entries = [
            json!({"Kind": "service-router", "Name": "a", "Routes": [{"Match": {"HTTP": http}}]}),
            json!({"Kind": "service-intentions", "Name": "a", "Sources": [{"Permissions": [{"HTTP": http}]}]}),
            json!({"Kind": "http-route", "Name": "a", "Rules": [rule]}),
        ];
        assert_judged_alike(&world, json!({"match": {"safe_regex": {"regex": pattern}}}), entries).await;
    }
}

#[tokio::test]
async fn a_change_to_a_header_is_refused_if_envoy_rejects_it() {
    let world = World::new().await;
    let sets = [("Host", "a"), (":path", "/"), ("x", "50%"), ("x", "50%%"), ("x", "%START_TIME(%s)%"), ("x-host", "a")];
    let sets = sets.map(|(name, value)| {
        (json!({"Set": {name: value}}), "request_headers_to_add", json!({"header": {"key": name, "value": value}}))
    });
    let removals = ["host", "x"].map(|name| (json!({"Remove": [name]}), "request_headers_to_remove", json!(name)));
    for (change, field, theirs) in sets.into_iter().chain(removals) {
        let listener = json!({"Port": 80, "Protocol": "http", "Services": [{"Name": "a", "RequestHeaders": change}]});
        let entries = [
            json!({"Kind": "ingress-gateway", "Name": "a", "Listeners": [listener]}),
            json!({"Kind": "service-splitter", "Name": "a", "Splits": [{"Weight": 100, "RequestHeaders": change}]}),
            json!({"Kind": "http-route", "Name": "a", "Rules": [{"Filters": {"Headers": [change]}}]}),
        ];
        assert_judged_alike(&world, json!({"match": {"prefix": "/"}, field: [theirs]}), entries).await;
    }
}

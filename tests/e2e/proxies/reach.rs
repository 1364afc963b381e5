//! The rights for upstreams whose endpoints are not their own instances, or whose service has no name in the spec.

use pillion_tests::{World, assert_has};
use serde_json::{Value, json};

use super::{KEY, runner, verdict, with_sidecar};
use crate::bootstrap::rules;

const NODES: &str = r#"node_prefix "" { policy = "read" }"#;

/// The status of a sidecar with this `proxy` block, whose token may read all nodes and these services.
async fn status_with(world: &World, proxy: &Value, services: &[&str]) -> Value {
    let reads = String::from_iter(services.iter().map(|name| format!(r#"service "{name}" {{ policy = "read" }} "#)));
    let secret = format!("token-{}", &pillion_sys::sha256(format!("{proxy}{reads}").as_bytes())[..8]);
    world.token(&secret, &format!("{} {NODES} {reads}", rules("web"))).await;
    let mut spec = with_sidecar("web", json!({"proxy": proxy}));
    spec["token"] = secret.into();
    let status = verdict(world, KEY, &spec).await;
    world.bus.delete_and_wait(KEY).await;
    status
}

#[tokio::test]
async fn an_upstream_behind_a_mesh_gateway_needs_a_token_that_sees_one() {
    let world = World::with_acls().await;
    let _runner = runner(&world).await;
    let gateway = json!({"Kind": "mesh-gateway", "Service": "door", "Port": 443});
    world.consul.put("catalog/register", &json!({"Node": "edge", "Address": "127.0.0.1", "Service": gateway})).await;
    let upstream =
        |datacenter: &str| json!({"destination_name": "far", "datacenter": datacenter, "local_bind_port": 7000});
    let mut of_upstream = json!({"upstreams": [upstream("dc2")]});
    of_upstream["upstreams"][0]["mesh_gateway"] = json!({"mode": "local"});
    let of_proxy = |datacenter| json!({"upstreams": [upstream(datacenter)], "mesh_gateway": {"mode": "local"}});
    let far = ["far", "far-sidecar-proxy"];
    for proxy in [of_upstream, of_proxy("dc2")] {
        for reads in [&[][..], &far] {
            let status = status_with(&world, &proxy, reads).await;
            assert_eq!(status["reason"], "TokenDenied", "{proxy}");
            assert_has(status["policy"].as_str().unwrap(), r#"service_prefix "" { policy = "read" }"#);
        }
        let status = status_with(&world, &proxy, &[far[0], "door"]).await;
        assert_has(status["policy"].as_str().unwrap(), r#"service "far-sidecar-proxy" { policy = "read" }"#);
        assert_eq!(status_with(&world, &proxy, &[far[0], far[1], "door"]).await["state"], "ready");
    }
    // Within the proxy's own datacenter, no gateway is used.
    assert_eq!(status_with(&world, &of_proxy("dc1"), &far).await["state"], "ready");
}

#[tokio::test]
async fn a_prepared_query_with_no_token_of_its_own_needs_the_proxys_to_see_its_service() {
    let world = World::with_acls().await;
    let _runner = runner(&world).await;
    let api = json!({"Service": "api", "Port": 443, "Connect": {"Native": true}});
    world.consul.put("catalog/register", &json!({"Node": "far", "Address": "127.0.0.1", "Service": api})).await;
    let query = json!({"Name": "nearest", "Service": {"Service": "api"}}).to_string();
    let url = format!("http://{}/v1/query", world.consul.address);
    assert_eq!(pillion_tests::http(reqwest::Method::POST, &url, &world.consul.token, query).await.unwrap().0, 200);
    let upstream =
        json!({"destination_type": "prepared_query", "destination_name": "nearest", "local_bind_port": 7000});
    let proxy = json!({"upstreams": [upstream]});

    let blind = status_with(&world, &proxy, &[]).await;
    // Before 1.11, a hidden instance looks just like none.
    let said = if world.consul_is_older([1, 11, 0]) { &blind["warnings"][0]["message"] } else { &blind["policy"] };
    assert_has(said.as_str().unwrap(), r#"service "api" { policy = "read" }"#);
    let seeing = status_with(&world, &proxy, &["api"]).await;
    assert_eq!((&seeing["state"], &seeing["warnings"]), (&json!("ready"), &json!([])));
}

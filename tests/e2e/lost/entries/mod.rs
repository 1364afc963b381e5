//! Ingress entries that must be neither lost nor reverted.

mod a_blocked_change;
mod a_rewind;
mod installations;
mod names;
mod other_kinds;

use std::path::PathBuf;

use pillion_tests::{ConsulApi, FakeEnterprise, Fault, Service, World, assert_has, eventually, skipped, until};
use serde_json::{Value, json};

use crate::entries::{start, writer};

const EDGE: &str = "ingress.dc1.edge";
const OTHER: &str = "ingress.dc1.other";
const RULES: &str = r#"operator = "write" service_prefix "" { policy = "write" }"#;
const NONE: [&str; 0] = [];

async fn restart(world: &World, writer: &mut Service) {
    writer.kill();
    world.bus.expire_leases().await;
    writer.start();
    writer.ready().await;
}

fn on_port(port: u16) -> Value {
    json!({"entry": {"listeners": [{"port": port, "services": [{"name": "db"}]}]}})
}

fn named(name: &str, mut spec: Value) -> Value {
    spec["entry"]["name"] = name.into();
    spec
}

/// One listener, whose services' protocols are managed.
fn managing(protocol: &str, services: &[&str]) -> Value {
    let services = Value::from_iter(services.iter().map(|name| json!({"name": name})));
    json!({"entry": {"listeners": [{"port": 80, "protocol": protocol, "services": services}]}, "manage_protocols": true})
}

async fn port(consul: &ConsulApi, gateway: &str) -> Value {
    consul.get(&format!("config/ingress-gateway/{gateway}")).await["Listeners"][0]["Port"].clone()
}

/// `SERVICE:PROTOCOL` for each service on the gateway, sorted.
async fn routes(consul: &ConsulApi, gateway: &str) -> Vec<String> {
    let entry = consul.get(&format!("config/ingress-gateway/{gateway}")).await;
    let mut routes = Vec::new();
    for listener in entry["Listeners"].as_array().into_iter().flatten() {
        for service in listener["Services"].as_array().unwrap() {
            routes.push(format!("{}:{}", service["Name"].as_str().unwrap(), listener["Protocol"].as_str().unwrap()));
        }
    }
    routes.sort();
    routes
}

async fn until_routes(consul: &ConsulApi, gateway: &str, expected: &[&str]) {
    eventually(&format!("{expected:?} on {gateway}"), async || {
        let routes = routes(consul, gateway).await;
        if routes == expected { Ok(()) } else { Err(routes) }
    })
    .await;
}

fn writes(world: &World) -> usize {
    world.to_consul.count("PUT /v1/") + world.to_consul.count("DELETE /v1/")
}

async fn assert_consul_is_empty(world: &World) {
    assert_eq!(world.consul.gateway_names().await, NONE);
    assert_eq!(world.consul.get("config/service-defaults").await, json!([]));
}

async fn put_row(world: &World, key: &str, bytes: &[u8]) {
    assert!(world.bus.request(&format!("$KV.pillion_state.{key}"), bytes).await.unwrap()["seq"].is_u64());
}

/// Leaves in NATS and Consul what the first release did for `spec`. With no `entry`, it had written none.
async fn as_the_first_release(world: &World, name: &str, spec: &Value, held: &[&str], entry: Option<Value>) -> u64 {
    let row = |value: Value| rmp_serde::to_vec_named(&json!({"format": 1, "value": value})).unwrap();
    let key = format!("ingress.dc1.{name}");
    let generation = world.bus.apply(&key, spec).await;
    put_row(world, &key, &row(json!({"generation": generation, "fate": "live", "spec": spec, "held": held}))).await;
    if let Some(mut entry) = entry {
        entry["Kind"] = "ingress-gateway".into();
        entry["Meta"] = json!({"pillion-owner": "pillion", "pillion-resource": name});
        world.consul.put("config", &entry).await;
        let own = entry["Name"].as_str().unwrap();
        let index = world.consul.get(&format!("config/ingress-gateway/{own}")).await["CreateIndex"].take();
        let owned = json!([{"name": own.to_lowercase(), "create_index": index}]);
        put_row(world, &format!("entry.dc1.{name}"), &row(owned)).await;
    }
    generation
}

fn stored(name: &str, protocol: &str, service: &str) -> Option<Value> {
    Some(json!({"Name": name, "Listeners": [{"Port": 80, "Protocol": protocol, "Services": [{"Name": service}]}]}))
}

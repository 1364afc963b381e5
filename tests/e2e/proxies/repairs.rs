//! What Consul holds is what the spec says, field by field.

use pillion_tests::{World, eventually, until};
use serde_json::{Value, json};

use super::{KEY, runner};

fn definition() -> Value {
    let proxy = json!({"Upstreams": [{"DestinationName": "api", "LocalBindPort": 9191}], "Config": {"handshake_timeout_ms": 1000}});
    let sidecar = json!({"Port": 21500, "Proxy": proxy, "Checks": [{"TTL": "1h"}]});
    let checks = json!([{"CheckID": "alive", "Name": "alive", "TTL": "1h"}]);
    json!({"Name": "web", "Port": 8080, "Checks": checks, "Connect": {"SidecarService": sidecar}})
}

/// All that the agent shows, but for what changes by itself.
async fn held(world: &World) -> Value {
    let (mut services, checks) = (world.consul.get("agent/services").await, world.consul.get("agent/checks").await);
    for service in services.as_object_mut().unwrap().values_mut() {
        let tagged = service.as_object_mut().unwrap().remove("TaggedAddresses").unwrap_or(json!({}));
        service["TaggedAddresses"] =
            tagged.as_object().unwrap().keys().filter(|tag| !tag.starts_with("consul-")).cloned().collect();
    }
    let checks = checks.as_object().unwrap().iter().map(|(id, check)| json!([id, check["Name"], check["Type"]]));
    json!([services, Value::from_iter(checks)])
}

/// Registers the definition by hand with pillion's marks, after putting `value` at `pointer`.
async fn edit(world: &World, pointer: &str, value: Value) {
    let mut edited = definition();
    edited["Meta"] = world.consul.get("agent/service/web").await["Meta"].take();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    match edited.pointer_mut(parent).unwrap() {
        Value::Array(items) => items.push(value),
        fields => fields[key] = value,
    }
    world.consul.put("agent/service/register?replace-existing-checks=true", &edited).await;
}

#[tokio::test]
async fn every_field_that_is_changed_removed_or_added_by_hand_is_repaired_even_across_a_restart() {
    let mut world = World::new().await;
    world.agent.config["enable_central_service_config"] = true.into();
    world.agent.start().await.unwrap();
    let defaults = json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}});
    world.consul.put("config", &defaults).await;
    let mut runner = runner(&world).await;
    world.bus.apply_until(KEY, &json!({"services": [definition()]}), "ready").await;
    let right = held(&world).await;
    for (pointer, value) in [
        ("/Checks", json!([])),
        ("/Checks", json!([{"CheckID": "alive", "Name": "alive", "AliasService": "web"}])),
        ("/Checks/-", json!({"TTL": "1h"})),
        ("/Address", json!("127.0.0.9")),
        ("/Tags", json!(["red"])),
        ("/Meta/team", json!("shop")),
        ("/Weights", json!({"Passing": 5, "Warning": 1})),
        ("/EnableTagOverride", json!(true)),
        ("/TaggedAddresses", json!({"wan": {"Address": "127.0.0.9", "Port": 1}})),
        ("/Connect/SidecarService/Port", json!(21501)),
        ("/Connect/SidecarService/Proxy/LocalServicePort", json!(1)),
        ("/Connect/SidecarService/Proxy/Upstreams/0/DestinationName", json!("db")),
        ("/Connect/SidecarService/Proxy/Upstreams/0/Datacenter", json!("dc2")),
        ("/Connect/SidecarService/Proxy/Upstreams/-", json!({"DestinationName": "db", "LocalBindPort": 9192})),
        ("/Connect/SidecarService/Proxy/Config", json!({})),
        ("/Connect/SidecarService/Proxy/Config/bind_port", json!(1)),
    ] {
        runner.kill();
        edit(&world, pointer, value).await;
        assert_ne!(held(&world).await, right, "{pointer}");
        runner.start();
        eventually(pointer, async || Some(held(&world).await).filter(|now| *now != right).map_or(Ok(()), Err)).await;
    }

    // What central configuration adds is no drift, for a new process either.
    runner.more_passes().await;
    let writes = world.to_consul.count("PUT /v1/");
    runner.start();
    runner.more_passes().await;
    assert_eq!(world.to_consul.count("PUT /v1/"), writes);
}

#[tokio::test]
async fn a_removed_check_is_put_back_with_no_resync_and_a_checks_state_and_maintenance_are_left_alone() {
    let world = World::with_consul().await;
    let _runner = world.service("bootstrap", &["bootstrap"]).with("PILLION_RESYNC", "1h").up().await;
    let spec = json!({"services": [definition()]});
    world.bus.apply_until(KEY, &spec, "ready").await;
    world.consul.put("agent/check/pass/service:web-sidecar-proxy", &json!({})).await;
    world.consul.put("agent/service/maintenance/web?enable=true&reason=disk", &json!({})).await;
    world.bus.apply_until(KEY, &spec, "ready").await;
    assert_eq!(world.to_consul.count("PUT /v1/"), 1);

    world.consul.put("agent/check/deregister/alive", &json!({})).await;
    until("the check, in maintenance", async || {
        let checks = world.consul.get("agent/checks").await;
        checks["alive"]["Status"] == "critical" && checks["_service_maintenance:web"]["Notes"] == "disk"
    })
    .await;
    assert_eq!(world.consul.get("agent/checks").await["service:web-sidecar-proxy"]["Status"], "passing");
}

#[tokio::test]
async fn a_definition_that_uses_most_of_consuls_fields_is_registered_once_and_then_left_alone() {
    let world = World::with_consul().await;
    let runner = runner(&world).await;
    let upstreams = json!([
        {"destination_name": "api", "local_bind_port": "9191", "destination_type": "service", "mesh_gateway": {"mode": "none"},
         "config": {"connect_timeout_ms": 1500, "limits": {"max_connections": 0}}},
        {"destination_name": "query", "destination_type": "prepared_query", "local_bind_address": "127.0.0.2", "local_bind_port": 9192},
    ]);
    let expose = json!({"checks": true, "paths": [{"path": "/m", "local_path_port": 8080, "listener_port": 21501, "protocol": "HTTP"}]});
    let sidecar = json!({"name": "front", "tags": ["own"], "meta": {"own": ""}, "proxy": {"upstreams": upstreams, "expose": expose}});
    let service = json!({
        "id": "web-1", "name": "web", "address": "127.0.0.1", "port": 8080, "tags": ["b", "a"], "enable_tag_override": true,
        "meta": {"team_name": "0"}, "weights": {"passing": 3}, "tagged_addresses": {"lan_ipv4": {"address": "127.0.0.3", "port": 1}},
        "checks": [{"tcp": "127.0.0.1:1", "interval": "90s", "timeout": "1500ms", "notes": "n"}, {"alias_service": "web-1"}],
        "check": {"grpc": "127.0.0.1:1", "interval": "1ms", "name": "g", "deregister_critical_service_after": "1h"},
        "connect": {"sidecar_service": sidecar},
    });
    world.bus.apply_until(KEY, &json!({"services": [service]}), "ready").await;
    runner.more_passes().await;
    assert_eq!((world.to_consul.count("PUT /v1/"), runner.log().matches("store what").count()), (1, 1));
}

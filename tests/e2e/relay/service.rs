//! `relay: true` on a `proxy`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use pillion_local::{Port, Process};
use pillion_tests::{
    Application, Mesh, Service, Sidecar, Traffic, World, assert_has, eventually, path_in, until, until_answered,
};
use serde_json::{Value, json};

use super::{Pair, rotations, secret};

/// Its resync is long, so that what a test waits for has to come by a wake-up.
async fn start_service(world: &World, pair: &Pair) -> Service {
    let service = world.service("bootstrap", &["bootstrap"]).with("PILLION_RESYNC", "10m");
    service.with("CONSUL_GRPC_ADDR", pair.mesh.grpc_address()).up().await
}

fn key(sidecar: &Sidecar) -> String {
    format!("proxy.n1.{}", sidecar.name)
}

async fn until_envoy_is(world: &World, sidecar: &Sidecar, is_there: bool) -> Value {
    let holds = |status: &Value| ["connected", "accepted"].iter().all(|field| status["result"][field] == is_there);
    world.bus.status_where(&key(sidecar), |status| status["state"] == "ready" && holds(status)).await
}

async fn start_envoy(world: &World, pair: &Pair, sidecar: &Sidecar) -> (Process, Value) {
    world.bus.apply_until(&key(sidecar), &sidecar.spec(), "ready").await;
    let envoy = pair.mesh.envoy(sidecar.name, path_in(&until_envoy_is(world, sidecar, false).await));
    (envoy, until_envoy_is(world, sidecar, true).await)
}

async fn until_reconnected<T>(sidecar: &Sidecar, change: impl Future<Output = T>) -> T {
    let before = sidecar.cluster_updates().await;
    let changed = change.await;
    until("a new stream", async || sidecar.cluster_updates().await > before).await;
    changed
}

async fn ask_doctor(world: &World, mesh: &Mesh, flags: &[&str]) -> String {
    let (http, grpc) = (world.consul.address, mesh.grpc_address());
    let doctor = format!("doctor --proxy-id client-sidecar-proxy --http-addr {http} --grpc-addr {grpc}");
    world.cli(&Vec::from_iter(doctor.split(' ').chain(flags.iter().copied())), "").await.exits(0).out
}

#[tokio::test]
async fn what_stops_a_request_is_a_warning_until_it_is_mended() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let service = world.service("bootstrap", &["bootstrap"]).with("PILLION_RESYNC", "1s");
    let _service = service.with("CONSUL_GRPC_ADDR", pair.mesh.grpc_address()).up().await;
    let until_warned = async |sidecar: &Sidecar, expected: &[&str]| {
        let has_them = |status: &Value| {
            status["warnings"].as_array().into_iter().flatten().map(|warning| &warning["reason"]).eq(expected)
        };
        world.bus.status_where(&key(sidecar), |status| status["state"] == "ready" && has_them(status)).await
    };
    let _client = start_envoy(&world, &pair, &pair.client).await;
    assert_has(&until_warned(&pair.client, &["UpstreamDown"]).await["warnings"], "`api` has no healthy instance");
    let (api, _) = start_envoy(&world, &pair, &pair.api).await;
    until_warned(&pair.client, &[]).await;
    assert_eq!(until_answered(pair.upstream.number, None).await, "hello");

    world.consul.deny("client", "api").await;
    until_warned(&pair.client, &["UpstreamDenied"]).await;
    let token = world.path("secrets/client").display().to_string();
    let told = ask_doctor(&world, &pair.mesh, &["--token-file", &token]).await;
    assert_has(told, "the intentions deny `client` its upstream `api`");

    let mut checked = pair.api.spec();
    checked["services"][0]["check"] = json!({"id": "alive", "ttl": "1h"});
    world.bus.apply_until(&key(&pair.api), &checked, "ready").await;
    assert_has(&until_warned(&pair.api, &["ServiceUnhealthy"]).await["warnings"], "`alive` of `api` is critical");
    world.consul.put("agent/check/pass/alive", &json!({})).await;
    until_warned(&pair.api, &[]).await;

    drop(api);
    until_warned(&pair.api, &["EnvoyNotConnected"]).await;
    assert_has(world.cli(&["get", "proxy"], "").await.exits(0).out, "(no Envoy is connected)");
}

#[tokio::test]
async fn each_way_that_an_upstreams_requests_take_is_followed() {
    let world = World::with_consul().await;
    let (consul, mesh) = (&world.consul, Mesh::on(&world).await);
    let register = async |name: &str, upstreams: Value| {
        let passing = json!({"TTL": "1h", "Status": "passing"});
        let sidecar = json!({"Check": passing, "Proxy": {"Upstreams": upstreams}});
        consul.put("agent/service/register", &json!({"Name": name, "Connect": {"SidecarService": sidecar}})).await;
    };
    let call = async |mut upstream: Value| {
        upstream["LocalBindPort"] = 9191.into();
        register("client", json!([upstream])).await;
    };
    let write = async |kind: &str, name: &str, mut entry: Value| {
        (entry["Kind"], entry["Name"]) = (kind.into(), name.into());
        consul.put("config", &entry).await;
    };
    let until_told = async |expected: &[&str]| {
        eventually("the doctor's warnings", async || {
            let told = ask_doctor(&world, &mesh, &[]).await;
            let are_all = told.matches("its upstream").count() == expected.len();
            if are_all && expected.iter().all(|words| told.contains(words)) { Ok(()) } else { Err(told) }
        })
        .await
    };
    write("proxy-defaults", "global", json!({"Config": {"protocol": "http"}})).await;
    register("api", json!([])).await;
    call(json!({"DestinationName": "API"})).await;
    until_told(&["`API` differs in upper and lower case"]).await;
    call(json!({"DestinationName": "api", "Datacenter": "dc9"})).await;
    until_told(&["`api` is in the datacenter `dc9`, which Consul does not know"]).await;
    call(json!({"DestinationName": "api"})).await;
    until_told(&[]).await;

    let split = |weight: u8| json!({"Splits": [{"Weight": weight, "Service": "ghost"}, {"Weight": 100 - weight}]});
    write("service-splitter", "api", split(10)).await;
    until_told(&["`api` leads to `ghost`, which has no healthy instance"]).await;
    write("service-splitter", "api", split(0)).await;
    until_told(&[]).await;

    // `front` has no instances of its own.
    let route = |path: &str, to: &str| json!({"Match": {"HTTP": {"PathPrefix": path}}, "Destination": {"Service": to}});
    call(json!({"DestinationName": "front"})).await;
    write("service-router", "front", json!({"Routes": [route("/a", "api"), route("/b", "ghost")]})).await;
    until_told(&["`front` leads to `ghost`, which has no healthy instance"]).await;
    write("service-resolver", "ghost", json!({"Failover": {"*": {"Service": "api"}}})).await;
    until_told(&[]).await;
    write("service-resolver", "ghost", json!({"Redirect": {"Service": "api", "Datacenter": "dc9"}})).await;
    until_told(&["`front` leads to `api`, which is in the datacenter `dc9`"]).await;
    write("service-router", "front", json!({"Routes": [route("/", "api"), route("/b", "ghost")]})).await;
    until_told(&[]).await;

    if world.consul_is_older([1, 9, 0]) {
        consul.deny("client", "api").await;
    } else {
        let deny = |path: &str| {
            let rule = json!({"Action": "deny", "HTTP": {"PathPrefix": path}});
            json!({"Sources": [{"Name": "client", "Permissions": [rule]}]})
        };
        write("service-intentions", "api", deny("/admin")).await;
        until_told(&[]).await;
        write("service-intentions", "api", deny("/")).await;
    }
    until_told(&["deny `client` its upstream `front`, which leads to `api`"]).await;
}

#[tokio::test]
async fn tokens_rotate_and_the_service_restarts_while_the_bootstrap_and_envoy_stay() {
    let world = World::with_acls().await;
    let mut pair = Pair::on(&world).await;
    let mut service = start_service(&world, &pair).await;
    let ((api, first), _client) =
        (start_envoy(&world, &pair, &pair.api).await, start_envoy(&world, &pair, &pair.client).await);
    assert!(!fs::read_to_string(path_in(&first)).unwrap().contains(secret(&pair.tokens[0])));
    assert_eq!(fs::metadata(first["result"]["socket"].as_str().unwrap()).unwrap().mode() & 0o777, 0o600);

    let traffic = Traffic::to(pair.upstream.number).await;
    for _ in 0..rotations() {
        let rotated = [(&pair.api, &pair.tokens[0]), (&pair.client, &pair.tokens[1])]
            .map(|(sidecar, old)| until_reconnected(sidecar, world.rotate(sidecar.name, old)));
        pair.tokens = futures::future::join_all(rotated).await.try_into().unwrap();
    }
    traffic.assert_none_failed().await;
    pair.assert_intentions_decide(&world).await;

    let traffic = Traffic::to(pair.upstream.number).await;
    until_reconnected(&pair.client, until_reconnected(&pair.api, async { service.start() })).await;
    // Consul 1.8 is asked about each new connection, through the relay.
    if !world.consul_is_older([1, 9, 0]) {
        traffic.assert_none_failed().await;
    }
    pair.assert_intentions_decide(&world).await;
    assert_eq!(until_envoy_is(&world, &pair.api, true).await["result"], first["result"]);

    drop(api);
    until_envoy_is(&world, &pair.api, false).await;
    world.bus.delete_and_wait(&key(&pair.api)).await;
    assert!(!world.path("proxies/api").exists());
}

#[tokio::test]
async fn the_status_has_what_envoy_rejects_and_a_changed_socket_is_made_anew() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let (_service, client) = (start_service(&world, &pair).await, &pair.client);
    let squatter = TcpListener::bind(pair.upstream.address()).unwrap();
    let status = world.bus.apply_until(&key(client), &client.spec(), "ready").await;
    let socket = status["result"]["socket"].as_str().unwrap();
    fs::set_permissions(socket, fs::Permissions::from_mode(0o666)).unwrap();
    until("a private socket", async || fs::metadata(socket).is_ok_and(|found| found.mode() & 0o777 == 0o600)).await;

    let _envoy = pair.mesh.envoy("client", path_in(&status));
    let rejected = world.bus.status_where(&key(client), |status| status["reason"] == "ConfigRejected").await;
    assert_has(&rejected["message"], "Address already in use");

    // A new bootstrap could be the cure, so its hash must come out.
    let (mut changed, ready) = (client.spec(), Port::reserve().unwrap());
    changed["ready_bind"] = json!(ready.address());
    let result = world.bus.apply_until(&key(client), &changed, "ready").await["result"].take();
    assert!(result["sha256"] != status["result"]["sha256"] && result["accepted"] == false);
    drop(squatter);
    until_envoy_is(&world, client, true).await;
}

#[tokio::test]
async fn a_listener_that_went_with_a_rejected_change_is_back_when_the_change_is_undone() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let (_service, client) = (start_service(&world, &pair).await, &pair.client);
    let _envoys = (start_envoy(&world, &pair, &pair.api).await, start_envoy(&world, &pair, client).await);
    let (taken, mut moved) = (Application::start("in the way").await, client.spec());
    moved["services"][0]["connect"]["sidecar_service"]["proxy"]["upstreams"][0]["local_bind_port"] = taken.port.into();
    assert_eq!(world.bus.apply_until(&key(client), &moved, "stalled").await["reason"], "ConfigRejected");

    // The relay has just retried, and the next of its regular retries would come after the change has stalled.
    until_reconnected(client, async {}).await;
    let undo = json!({"kind": "proxy", "scope": "n1", "name": "client", "spec": client.spec()});
    world.cli(&["apply", "-f", "-", "--wait"], &undo.to_string()).await.exits(0);
    assert_has(client.admin_page("/listeners").await, &pair.upstream.address().to_string());
    assert_eq!(until_answered(pair.upstream.number, None).await, "hello");
}

#[tokio::test]
async fn a_restarted_service_relays_for_a_proxy_that_stalls_and_a_relayed_one_cannot_be_orphaned() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let mut service = start_service(&world, &pair).await;
    let _envoys = (start_envoy(&world, &pair, &pair.api).await, start_envoy(&world, &pair, &pair.client).await);
    let mut spec = pair.api.spec();
    spec["services"].as_array_mut().unwrap().push(json!({"name": "forbidden"}));
    assert_eq!(world.bus.apply_until(&key(&pair.api), &spec, "stalled").await["reason"], "TokenDenied");
    until_reconnected(&pair.client, until_reconnected(&pair.api, async { service.start() })).await;
    pair.assert_intentions_decide(&world).await;

    world.bus.send(&key(&pair.client), &json!({"deleted": true, "orphan": true})).await;
    let refused = world.bus.status_where(&key(&pair.client), |status| status["state"] == "rejected").await;
    assert_has(&refused["message"], "first set `relay: false`");

    // Envoy keeps its stream until it is restarted from the new file.
    let mut direct = pair.client.spec();
    direct["relay"] = false.into();
    let status = world.bus.apply_until(&key(&pair.client), &direct, "ready").await;
    assert!(fs::read_to_string(path_in(&status)).unwrap().contains(secret(&pair.tokens[1])));
    assert!(!world.path("proxies/client/xds.sock").exists() && status["result"]["connected"].is_null());
    assert_eq!(pair.client.admin_page("/stats?filter=connected_state").await, "control_plane.connected_state: 1\n");
}

#[tokio::test]
async fn a_socket_that_envoy_could_not_name_stalls_the_proxy_until_it_has_a_shorter_way() {
    let world = World::with_acls().await;
    let pair = Pair::on(&world).await;
    let service = world.service("bootstrap", &["bootstrap"]).with("CONSUL_GRPC_ADDR", pair.mesh.grpc_address());
    let _service = service.with("PILLION_OUTPUT_DIR", world.path(&"deep/".repeat(25)).display()).up().await;
    let mut spec = pair.api.spec();
    assert_has(&world.bus.apply_until(&key(&pair.api), &spec, "stalled").await["hint"], "`relay_path`");

    spec["relay_path"] = json!(world.path("short/xds.sock"));
    let status = world.bus.apply_until(&key(&pair.api), &spec, "ready").await;
    std::os::unix::fs::symlink(path_in(&status).parent().unwrap(), world.path("short")).unwrap();
    let _envoy = pair.mesh.envoy("api", path_in(&status));
    until_envoy_is(&world, &pair.api, true).await;
}

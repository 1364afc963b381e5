use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use pillion_local::command;
use pillion_local::provision::{CONSUL, ENVOY};
use pillion_tests::subjects::{Bootstrap, Form};
use pillion_tests::suites::converged;
use pillion_tests::{Subject, World, assert_has, eventually, program, run};
use serde_json::{Value, json};

pillion_tests::fault_suites!(Bootstrap);

const KEY: &str = Bootstrap::KEY;

fn path(status: &Value) -> PathBuf {
    status["result"]["path"].as_str().unwrap().into()
}

fn file(status: &Value) -> Value {
    serde_json::from_slice(&std::fs::read(path(status)).unwrap()).unwrap()
}

fn sidecar(name: &str) -> Value {
    json!({"token": name, "services": [{"name": name, "port": 80, "connect": {"sidecar_service": {}}}]})
}

fn rules(name: &str) -> String {
    format!(r#"service_prefix "{name}" {{ policy = "write" }} agent_prefix "" {{ policy = "read" }}"#)
}

#[tokio::test]
async fn the_file_is_what_consuls_own_command_prints() {
    let (world, _bootstrap, status) = converged::<Bootstrap>().await;
    let mut consul = command(program(&CONSUL));
    consul.args([
        "connect",
        "envoy",
        "-bootstrap",
        "-sidecar-for",
        "web",
        "-http-addr",
        &world.consul.address.to_string(),
    ]);
    assert_eq!(file(&status), run(consul, b"").await.exits(0).json());
    assert_eq!(status["result"]["sha256"], pillion_runtime::sha256(&std::fs::read(path(&status)).unwrap()));
    assert_eq!(path(&status).metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn envoy_accepts_the_v3_file() {
    let mut world = World::new().await;
    let _bootstrap = Bootstrap::start(&mut world).await;
    for address in ["127.0.0.1:1234", "unix:///run/xds.sock"] {
        let mut spec = json!({"services": [{"name": "web", "id": "web \"1\"/é?#%", "port": 80, "connect": {"sidecar_service": {}}}]});
        (spec["xds"], spec["xds_address"]) = ("v3".into(), address.into());
        let status = world.bus.apply_until(KEY, &spec, "ready").await;
        assert_eq!(file(&status)["node"]["id"], "web \"1\"/é?#%-sidecar-proxy");
        let mut envoy = command(program(&ENVOY));
        envoy.args(["--mode", "validate", "--config-path"]).arg(path(&status));
        run(envoy, b"").await.exits(0);
    }
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

#[tokio::test]
async fn a_sidecar_that_leaves_the_spec_goes_with_its_file() {
    let (world, _bootstrap, before) = converged::<Bootstrap>().await;
    let after = world.bus.apply_until(KEY, &json!({"services": [{"name": "web", "port": 8080}]}), "ready").await;
    assert_eq!(
        (world.consul.service_ids().await, path(&before).exists(), &after["result"]),
        (vec!["web".into()], false, &json!({}))
    );
}

#[tokio::test]
async fn a_proxy_that_someone_else_registers_is_served_and_never_removed() {
    let mut world = World::new().await;
    let _bootstrap = Bootstrap::start(&mut world).await;
    let generation = world.bus.apply(KEY, &json!({"proxy_id": "web-sidecar-proxy"})).await;
    world.bus.reaches(KEY, generation, "ProxyNotRegistered").await;
    world
        .consul
        .put("agent/service/register", &json!({"Name": "web", "Port": 80, "Connect": {"SidecarService": {}}}))
        .await;
    assert_eq!(file(&world.bus.reaches(KEY, generation, "ready").await)["node"]["cluster"], "web");

    assert_has(
        &world.bus.apply_until(KEY, &Bootstrap::spec(Form::First), "Conflict").await["message"],
        "another program",
    );
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.service_ids().await, ["web", "web-sidecar-proxy"]);
}

#[tokio::test]
async fn after_a_reboot_with_nats_down_every_proxy_comes_back() {
    let mut world = World::new().await;
    let mut bootstrap = Bootstrap::start(&mut world).await;
    let mut files = Vec::new();
    for index in 0..18 {
        let spec = json!({"services": [{"name": format!("s{index}"), "port": 80, "connect": {"sidecar_service": {"port": 21000 + index}}}]});
        files.push(path(&world.bus.apply_until(&format!("proxy.n1.p{index}"), &spec, "ready").await));
    }
    bootstrap.services()[0].kill();
    world.nats.process = None;
    world.agent.start().await.unwrap();
    std::fs::remove_dir_all(world.path("proxies")).unwrap();

    bootstrap.services()[0].start();
    eventually("all 18", async || files.iter().find(|path| !path.exists()).map_or(Ok(()), Err)).await;
    assert_eq!(world.consul.service_ids().await.len(), 36);
}

#[tokio::test]
async fn each_token_fault_is_named_heals_and_spares_other_proxies() {
    let world = World::with_acls().await;
    let _bootstrap = world.service("bootstrap", &["bootstrap", "--log-level", "debug"]).up().await;
    let heard = world.bus.listen().await;
    let (cart, search) = ("proxy.n1.cart", "proxy.n1.search");
    world.bus.apply_until(cart, &json!({"services": sidecar("cart")["services"]}), "TokenMissing").await;
    world.bus.apply_until(cart, &sidecar("misspelt"), "SecretMissing").await;
    world.bus.delete_and_wait(cart).await;
    let generation = world.bus.apply(cart, &sidecar("cart")).await;
    world.bus.reaches(cart, generation, "SecretMissing").await;

    let weak = world.token("cart", r#"service_prefix "" { policy = "read" }"#).await;
    assert_has(&world.bus.reaches(cart, generation, "TokenDenied").await["message"], "service:write on `cart`");
    assert!(!world.path("proxies/cart").exists());

    let good = world.token("cart", &rules("cart")).await;
    let ready = world.bus.reaches(cart, generation, "ready").await;
    assert_eq!(
        file(&ready)["dynamic_resources"]["ads_config"]["grpc_services"]["initial_metadata"][0]["value"],
        good["SecretID"]
    );

    world.consul.delete(&format!("acl/token/{}", good["AccessorID"].as_str().unwrap())).await;
    assert_eq!(world.bus.reaches(cart, generation, "TokenNotFound").await["result"], ready["result"]);
    world.token("search", &rules("search")).await;
    world.bus.apply_until(search, &sidecar("search"), "ready").await;

    let rotated = world.token("cart", &(rules("cart") + " ")).await;
    assert_ne!(world.bus.reaches(cart, generation, "ready").await["result"]["sha256"], ready["result"]["sha256"]);
    world.bus.delete_and_wait(cart).await;
    assert_eq!(world.consul.service_ids().await, ["search", "search-sidecar-proxy"]);

    let public = format!("{:?}{:?}", heard.all(), world.logs());
    for token in [weak, good, rotated] {
        let secret = token["SecretID"].as_str().unwrap();
        assert!(!public.contains(secret) && world.to_nats.count(secret) == 0);
    }
}

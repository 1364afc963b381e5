use std::os::unix::fs::{MetadataExt, PermissionsExt};

use pillion_tests::subjects::{Bootstrap, Form};
use pillion_tests::suites::converged;
use pillion_tests::{Subject, World, assert_has, eventually, path_in, run, skip_unless, until};
use serde_json::{Value, json};

pillion_tests::fault_suites!(Bootstrap);

const KEY: &str = Bootstrap::KEY;

pub(crate) fn file(status: &Value) -> Value {
    serde_json::from_slice(&std::fs::read(path_in(status)).unwrap()).unwrap()
}

/// Of a static cluster, in either version of xDS.
pub(crate) fn address_of_cluster(bootstrap: &mut Value, index: usize) -> &mut Value {
    let cluster = &mut bootstrap["static_resources"]["clusters"][index];
    let is_v2 = cluster.get("hosts").is_some();
    cluster
        .pointer_mut(if is_v2 { "/hosts/0" } else { "/loadAssignment/endpoints/0/lbEndpoints/0/endpoint/address" })
        .unwrap()
}

pub(crate) fn sidecar(name: &str) -> Value {
    json!({"token": name, "services": [{"name": name, "port": 80, "connect": {"sidecar_service": {}}}]})
}

pub(crate) fn rules(name: &str) -> String {
    format!(r#"service_prefix "{name}" {{ policy = "write" }} agent_prefix "" {{ policy = "read" }}"#)
}

#[tokio::test]
async fn the_file_is_what_consuls_own_command_prints() {
    let (world, _bootstrap, status) = converged::<Bootstrap>().await;
    let consul = world.consul_bootstrap("-sidecar-for web");
    assert_eq!(file(&status), run(consul, b"").await.exits(0).json());
    assert_eq!(status["result"]["sha256"], pillion_sys::sha256(&std::fs::read(path_in(&status)).unwrap()));
    assert_eq!(path_in(&status).metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn an_id_stays_text_in_every_url_and_in_the_file() {
    let (world, _bootstrap, _) = converged::<Bootstrap>().await;
    let spec =
        json!({"services": [{"name": "web", "id": "web \"1\"/é?#%", "port": 80, "connect": {"sidecar_service": {}}}]});
    assert_eq!(file(&world.bus.apply_until(KEY, &spec, "ready").await)["node"]["id"], "web \"1\"/é?#%-sidecar-proxy");
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

#[tokio::test]
async fn a_service_identity_is_enough_with_the_grpc_address_and_its_expiry_is_announced() {
    let world = World::with_acls().await;
    let grpc = format!("localhost:{}", world.agent.grpc_address().port());
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).with("CONSUL_GRPC_ADDR", grpc).up().await;
    let request = json!({"ServiceIdentities": [{"ServiceName": "web"}], "ExpirationTTL": "30m"});
    let token = world.consul.put("acl/token", &request).await;
    world.write("secrets/web", token["SecretID"].as_str().unwrap());
    let status = world.bus.apply_until(KEY, &sidecar("web"), "ready").await;
    assert_eq!([&status["result"]["xds"], &status["warnings"][0]["reason"]], [world.xds(), "TokenExpiring"]);
    assert_has(&status["warnings"][0]["message"], token["AccessorID"].as_str().unwrap());
    assert_eq!(world.to_consul.count("/v1/agent/self"), 0);
}

#[tokio::test]
async fn a_gateway_is_served_by_its_exact_id_and_only_our_own_stale_twin_is_removed() {
    let mut world = World::new().await;
    let mut bootstrap = Bootstrap::start(&mut world).await;
    let gateway = |id| json!({"Kind": "ingress-gateway", "Name": "edge", "ID": id, "Port": 8443});
    world.consul.put("agent/service/register", &gateway("edge-of-a-dead-task")).await;
    world.bus.apply_until(KEY, &json!({"services": [gateway("edge-1")]}), "ready").await;

    // With the record gone too, only the marks in Consul tell whose the first one is.
    bootstrap.services()[0].kill();
    std::fs::remove_dir_all(world.path("state")).unwrap();
    let generation =
        world.bus.apply(KEY, &json!({"services": [gateway("edge-2")], "ready_bind": "127.0.0.1:19100"})).await;
    bootstrap.services()[0].start();
    let file = file(&world.bus.reaches(KEY, generation, "ready").await);
    assert_eq!(file["node"]["id"], "edge-2");
    assert_eq!(file["static_resources"]["listeners"][0]["address"]["socket_address"]["port_value"], 19100);
    assert_eq!(world.consul.service_ids().await, ["edge-2", "edge-of-a-dead-task"]);
}

#[tokio::test]
async fn the_file_belongs_to_envoys_user_and_stays_so() {
    if skip_unless(rustix::process::geteuid().is_root(), "root") {
        return;
    }
    let world = World::with_consul().await;
    let _bootstrap = world.service("bootstrap", &["bootstrap", "--output-owner", "nobody:101"]).up().await;
    let path = path_in(&world.bus.apply_until(KEY, &Bootstrap::spec(Form::First), "ready").await);
    let is_right =
        || path.metadata().is_ok_and(|facts| (facts.uid(), facts.gid(), facts.mode() & 0o777) == (65534, 101, 0o600));
    assert!(is_right());
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    until("the mode", async || is_right()).await;
    std::os::unix::fs::chown(&path, Some(0), None).unwrap();
    until("the owner", async || is_right()).await;
}

#[tokio::test]
async fn both_ports_work_as_unix_sockets() {
    let mut world = World::new().await;
    let socket = |name| format!("unix://{}", world.path(name).display());
    let (http, grpc) = (socket("http.sock"), socket("grpc.sock"));
    world.agent.config["addresses"] = json!({"http": format!("127.0.0.1 {http}"), "grpc": grpc});
    world.agent.start().await.unwrap();
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", http).up().await;
    let mut file = file(&world.bus.apply_until(KEY, &Bootstrap::spec(Form::First), "ready").await);
    assert_eq!(address_of_cluster(&mut file, 0)["pipe"]["path"], grpc["unix://".len()..]);
}

#[tokio::test]
async fn a_sidecar_that_leaves_the_spec_goes_with_its_file() {
    let (world, _bootstrap, before) = converged::<Bootstrap>().await;
    let after = world.bus.apply_until(KEY, &json!({"services": [{"name": "web", "port": 8080}]}), "ready").await;
    assert_eq!(
        (world.consul.service_ids().await, path_in(&before).exists(), &after["result"]),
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
        files.push(path_in(&world.bus.apply_until(&format!("proxy.n1.p{index}"), &spec, "ready").await));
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

#[tokio::test]
async fn a_service_is_removed_even_if_its_token_was_replaced_or_revoked() {
    let world = World::with_acls().await;
    let _bootstrap = world
        .service("bootstrap", &["bootstrap"])
        .with("CONSUL_HTTP_TOKEN_FILE", world.path("own").display())
        .up()
        .await;
    let readable = |name| rules(name) + r#" service_prefix "" { policy = "read" }"#;
    world.token("cart", &readable("cart")).await;
    let shop = world.token("shop", &readable("shop")).await;
    world.bus.apply_until(KEY, &sidecar("cart"), "ready").await;
    world.bus.apply_until(KEY, &sidecar("shop"), "ready").await;
    assert_eq!(world.consul.service_ids().await, ["shop", "shop-sidecar-proxy"]);

    world.consul.delete(&format!("acl/token/{}", shop["AccessorID"].as_str().unwrap())).await;
    let generation = world.bus.delete(KEY).await;
    world.bus.reaches(KEY, generation, "TokenNotFound").await;
    world.write("own", &world.consul.token);
    world.bus.reaches(KEY, generation, "deleted").await;
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

#[tokio::test]
async fn a_sidecar_is_not_ready_on_the_port_of_an_agent_that_does_not_have_it() {
    let ((world, _bootstrap, _), other) = futures::join!(converged::<Bootstrap>(), World::with_consul());
    let mut spec = Bootstrap::spec(Form::First);
    spec["xds_address"] = other.agent.grpc_address().to_string().into();
    assert_has(&world.bus.apply_until(KEY, &spec, "GrpcUnreachable").await["message"], "stays silent");
    spec["services"][0]["checks"] = json!([{"ttl": "1h", "token": "hush"}]);
    assert_has(&world.bus.apply_until(KEY, &spec, "rejected").await["message"], "must not cross the bus");
}

//! Drift is repaired with no resync: these services would wait an hour for one.

use std::time::Instant;

use pillion_tests::subjects::{Bootstrap, Form};
use pillion_tests::{Authority, Service, Subject, World, eventually, path_in, until};
use serde_json::{Value, json};

use crate::bootstrap::{file, rules, sidecar};

const KEY: &str = Bootstrap::KEY;

fn runner(world: &World) -> Service {
    world.service("bootstrap", &["bootstrap"]).with("PILLION_RESYNC", "1h")
}

async fn rewritten(world: &World, before: &Value) -> Value {
    let is_new =
        |status: &Value| status["state"] == "ready" && status["result"]["sha256"] != before["result"]["sha256"];
    world.bus.status_where(KEY, is_new).await
}

#[tokio::test]
async fn a_removed_service_or_file_changed_tags_and_a_restarted_agent_are_repaired() {
    let mut world = World::with_consul().await;
    let _bootstrap = runner(&world).up().await;
    let mut spec = Bootstrap::spec(Form::First);
    spec["services"][0]["tags"] = json!(["blue"]);
    let path = path_in(&world.bus.apply_until(KEY, &spec, "ready").await);

    std::fs::remove_file(&path).unwrap();
    until("the file", async || path.exists()).await;
    world.consul.put("agent/service/deregister/web-sidecar-proxy", &json!({})).await;
    until("the sidecar", async || world.consul.service_ids().await.len() == 2).await;
    let meta = world.consul.get("agent/service/web").await["Meta"].take();
    world
        .consul
        .put("agent/service/register", &json!({"Name": "web", "Port": 8080, "Meta": meta, "Tags": ["red"]}))
        .await;
    until("the tags", async || world.consul.get("agent/service/web").await["Tags"] == json!(["blue"])).await;
    world.agent.start().await.unwrap();
    until("both services", async || world.consul.service_ids().await.len() == 2).await;
}

#[tokio::test]
async fn nodes_that_share_an_agent_and_a_proxys_name_leave_each_others_services_alone() {
    let world = World::with_consul().await;
    let mut runners = Vec::new();
    for node in ["a", "b"] {
        let runner = world.service(node, &["bootstrap"]).with("PILLION_NODE", node);
        runners.push(runner.with("PILLION_STATE_DIR", world.path(node).display()).up().await);
        let spec = json!({"services": [{"id": format!("web-{node}"), "name": "web", "port": 80}]});
        world.bus.apply_until(&format!("proxy.{node}.web"), &spec, "ready").await;
    }
    assert_eq!(world.consul.service_ids().await, ["web-a", "web-b"]);
    world.bus.delete_and_wait("proxy.a.web").await;
    assert_eq!(world.consul.service_ids().await, ["web-b"]);
    assert_eq!(runners.iter().map(|runner| runner.log().matches("deregister").count()).sum::<usize>(), 1);
}

#[tokio::test]
async fn a_registration_that_the_agent_brings_back_is_removed_again() {
    let world = World::with_consul().await;
    let _bootstrap = runner(&world).up().await;
    let named = |name: &str| json!({"services": [{"name": name, "port": 80}]});
    world.bus.apply_until(KEY, &named("old"), "ready").await;
    let meta = world.consul.get("agent/service/old").await["Meta"].take();
    let bring_back =
        async |name: &str| world.consul.put("agent/service/register", &json!({"Name": name, "Meta": meta})).await;

    world.bus.apply_until(KEY, &named("new"), "ready").await;
    bring_back("old").await;
    until("only the new name", async || world.consul.service_ids().await == ["new"]).await;

    world.bus.delete_and_wait(KEY).await;
    world.consul.put("agent/service/register", &json!({"Name": "old"})).await;
    bring_back("new").await;
    until("only the other program's", async || world.consul.service_ids().await == ["old"]).await;
}

#[tokio::test]
async fn a_rotated_token_or_ca_and_changed_proxy_defaults_reach_the_file() {
    let mut world = World::new().await;
    let _tls = world.serve_https();
    world.agent.config["enable_central_service_config"] = true.into();
    world.start_with_acls().await;
    let ca = std::fs::read_to_string(world.path("ca.pem")).unwrap();
    world.write("trusted.pem", &ca);
    let _bootstrap = runner(&world).with("CONSUL_GRPC_CACERT", world.path("trusted.pem").display()).up().await;
    let old = world.token("web", &rules("web")).await;
    let mut status = world.bus.apply_until(KEY, &sidecar("web"), "ready").await;

    let new = world.token("web", &(rules("web") + " ")).await;
    status = rewritten(&world, &status).await;
    assert!(file(&status).to_string().contains(new["SecretID"].as_str().unwrap()));
    // The agent writes to the catalog with the token that last registered the service.
    world.consul.delete(&format!("acl/token/{}", old["AccessorID"].as_str().unwrap())).await;
    assert_eq!(world.to_consul.count("PUT /v1/agent/service/register"), 2);

    Authority::new(&world.path("next.pem"));
    world.write("trusted.pem", ca + &std::fs::read_to_string(world.path("next.pem")).unwrap());
    status = rewritten(&world, &status).await;
    assert_eq!(file(&status).to_string().matches("BEGIN CERTIFICATE").count(), 2);

    let defaults = json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"envoy_stats_flush_interval": "7s"}});
    world.consul.put("config", &defaults).await;
    assert_eq!(file(&rewritten(&world, &status).await)["stats_flush_interval"], "7s");
}

#[tokio::test]
async fn five_hundred_proxies_share_connections_and_lists_and_come_back_with_their_agent() {
    let mut world = World::with_consul().await;
    let to_grpc = pillion_tests::FaultProxy::tcp(world.agent.grpc_address()).await;
    let mut bootstrap = runner(&world).with("CONSUL_GRPC_ADDR", &to_grpc.address).up().await;
    for index in 0..500 {
        let proxy = json!({"kind": "connect-proxy", "name": "p", "id": format!("p{index}"), "port": 1 + index, "proxy": {"destination_service_name": "web"}});
        world.bus.apply(&format!("proxy.n1.p{index}"), &json!({"services": [proxy]})).await;
    }
    until_all("ready proxies", 500, async || ready_count(&bootstrap).await).await;
    // For a moment, the pool that is being retired and the new one both have theirs.
    let most = [world.to_consul.most_connections(), to_grpc.most_connections()];
    assert!(most.iter().all(|count| (1..=64).contains(count)), "{most:?}");

    // Each list costs the agent as much as all its services do, so a restart must not read one for each proxy.
    let lists = || world.to_consul.count("GET /v1/agent/services");
    let (before, restarted) = (lists(), Instant::now());
    bootstrap.set("PILLION_RESYNC", "2s");
    bootstrap.start();
    until_all("ready proxies", 500, async || ready_count(&bootstrap).await).await;
    // On a slow machine resyncs have begun by now, of which 16 may read the lists in each 2 s.
    let most = 20 + 9 * restarted.elapsed().as_secs() as usize;
    assert!(lists() - before <= most, "{} lists in {:?}", lists() - before, restarted.elapsed());

    // When idle, it has 64 resyncs in each period, and not 500. Three ticks of the drift poller outlast two periods.
    let polls = || world.to_consul.count("GET /v1/agent/health/service/id/");
    let before = polls();
    until("the poller", async || polls() >= before + 3 * 8).await;
    let shortest_wait = 2.0 * 0.75 * 500.0 / 64.0;
    let passes = bootstrap.metric("pillion_pass_duration_seconds_count").await;
    // A start takes a second round if NATS is slow to answer.
    let rounds = 2.0 + (restarted.elapsed().as_secs_f64() / shortest_wait).floor();
    assert!(passes <= 500.0 * rounds, "{passes} passes in {:?}", restarted.elapsed());

    world.agent.start().await.unwrap();
    until_all("registrations", 500, async || world.consul.service_ids().await.len()).await;
}

async fn ready_count(bootstrap: &Service) -> usize {
    let (_, metrics) = bootstrap.get("/metrics").await.unwrap_or_default();
    let line = metrics.lines().find(|line| line.starts_with("pillion_resources{") && line.contains("state=\"ready\""));
    line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}

#[tokio::test]
async fn after_a_restart_sidecars_with_their_own_tokens_share_the_lists_and_a_port_that_was_taken_is_still_found() {
    let world = World::with_acls().await;
    let mut bootstrap = runner(&world).up().await;
    let keys = Vec::from_iter((0..8).map(|index| format!("proxy.n1.s{index}")));
    for (index, key) in keys.iter().enumerate() {
        let name = format!("s{index}");
        world.token(&name, &format!("{}\nservice_prefix \"\" {{ policy = \"read\" }}", rules(&name))).await;
        let connect = json!({"sidecar_service": {"port": 21600 + index}});
        let service = json!({"name": name, "port": 8080 + index, "connect": connect});
        world.bus.apply_until(key, &json!({"services": [service], "token": name}), "ready").await;
    }
    bootstrap.stop().await;
    world.consul.put("agent/service/register", &json!({"Name": "squatter", "Port": 21603})).await;
    let unfiltered = || ["services", "checks"].map(|list| world.to_consul.count(&format!("/v1/agent/{list} ")));
    let by_mark = || world.to_consul.count("/v1/agent/services?filter=Meta");
    let (marks_before, checks_before) = (by_mark(), world.to_consul.count("/v1/agent/checks?"));
    bootstrap.start();
    world.bus.status_where(&keys[3], |status| status["reason"] == "PortConflict").await;
    until("the others", async || ready_count(&bootstrap).await == 7).await;
    assert_eq!((unfiltered(), by_mark()), ([1, 1], marks_before));
    // No proxy's first pass has read the checks for itself. Later ones do, such as the retries of the one in conflict.
    let own_readings = world.to_consul.count("/v1/agent/checks?") - checks_before;
    bootstrap.passes(1).await;
    assert!((own_readings + keys.len()) as f64 <= bootstrap.metric("pillion_pass_duration_seconds_count").await);
}

/// Waits for as long as the count rises. On a busy machine, Consul takes minutes over hundreds of proxies.
async fn until_all(what: &str, all: usize, mut count: impl AsyncFnMut() -> usize) {
    let mut most = 0;
    while most != all {
        let rise = async || Some(count().await).filter(|now| *now > most).ok_or(most);
        most = eventually(&format!("more {what}"), rise).await;
    }
}

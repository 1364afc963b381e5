//! What the node services must not lose.

use pillion_tests::damage::Damage;
use pillion_tests::{Fault, Service, World, assert_has, path_in, run, until};
use serde_json::{Value, json};

use crate::bootstrap::{rules, sidecar};

const KEY: &str = "proxy.n1.web";

fn web() -> Value {
    json!({"name": "web", "port": 8080, "meta": {"team": "shop"}, "checks": [{"ttl": "1h"}], "connect": {"sidecar_service": {}}})
}

async fn runner(world: &World) -> Service {
    world.service("bootstrap", &["bootstrap"]).up().await
}

/// Returns a call that registers the sidecar again, as an agent with central service configuration may.
async fn reviver(world: &World) -> impl AsyncFn() + use<'_> {
    let mut sidecar = world.consul.get("agent/service/web-sidecar-proxy").await;
    let [port, meta, proxy] = ["Port", "Meta", "Proxy"].map(|field| sidecar[field].take());
    let sidecar =
        json!({"Kind": "connect-proxy", "Name": "web-sidecar-proxy", "Port": port, "Meta": meta, "Proxy": proxy});
    async move || drop(world.consul.put("agent/service/register", &sidecar).await)
}

#[tokio::test]
async fn a_sidecar_that_comes_back_is_removed_before_deleted_is_said_and_after_a_kill() {
    let world = World::with_acls().await;
    let mut runner = runner(&world).await;
    world.token("web", &rules("web")).await;
    world.bus.apply_until(KEY, &sidecar("web"), "ready").await;
    let revive = reviver(&world).await;

    world.to_consul.set(Fault::Hold("GET /v1/agent/service/web-sidecar-proxy"));
    let generation = world.bus.delete(KEY).await;
    until("a look for the sidecar", async || world.to_consul.strikes() > 0).await;
    assert_ne!(world.bus.status(KEY).await.unwrap()["state"], "deleted");
    revive().await;
    world.to_consul.set(Fault::None);
    world.bus.reaches(KEY, generation, "deleted").await;
    assert_eq!(world.consul.service_ids().await, [""; 0]);

    runner.kill();
    revive().await;
    runner.start();
    until("the sidecar to go again", async || world.consul.service_ids().await.is_empty()).await;
    until("the note to go", async || !world.path("state/bootstrap/records/removed.n1.web").exists()).await;
}

#[tokio::test]
async fn deleted_is_true_while_a_real_agent_keeps_registering_its_proxies_again() {
    let mut world = World::new().await;
    world.agent.config["enable_central_service_config"] = true.into();
    world.start_with_acls().await;
    let _runner = world
        .service("bootstrap", &["bootstrap", "--share-token"])
        .with("CONSUL_HTTP_TOKEN", &world.consul.token)
        .up()
        .await;
    let stir = async || {
        for count in 1.. {
            let config = json!({"local_connect_timeout_ms": count});
            world.consul.put("config", &json!({"Kind": "proxy-defaults", "Name": "global", "Config": config})).await;
        }
    };
    let names = ["a", "b", "c", "d", "e", "f"];
    let make = async |(name, port): (&str, u16)| {
        let service = match port % 2 {
            0 => json!({"name": name, "port": 80, "connect": {"sidecar_service": {"port": port}}}),
            _ => {
                json!({"name": name, "kind": "connect-proxy", "port": port, "proxy": {"destination_service_name": "web"}})
            }
        };
        world.bus.apply_until(&format!("proxy.n1.{name}"), &json!({"services": [service]}), "ready").await;
    };
    let delete = async |name: &str| {
        world.bus.delete_and_wait(&format!("proxy.n1.{name}")).await;
        let left = world.consul.service_ids().await;
        assert!(!left.iter().any(|id| id.starts_with(name)), "{name} is deleted, and the agent has {left:?}");
    };
    for _ in 0..5 {
        futures::future::join_all(names.into_iter().zip(21500..).map(&make)).await;
        tokio::select! {
            _ = futures::future::join_all(names.map(&delete)) => {}
            () = stir() => {}
        }
        assert_eq!(world.consul.service_ids().await, [""; 0]);
    }
}

#[tokio::test]
async fn deregister_removes_a_sidecar_that_comes_back() {
    let world = World::with_consul().await;
    world.write("web.json", web().to_string());
    for arguments in ["deregister web.json", "deregister --id web"] {
        world.once("web.json").await.exits(0);
        let (revive, strikes, mut command) = (reviver(&world).await, world.to_consul.strikes(), world.hook(arguments));
        command.env("CONSUL_HTTP_ADDR", &world.to_consul.address);
        world.to_consul.set(Fault::Hold("PUT /v1/agent/service/deregister/web "));
        let meddle = async {
            until("the removal", async || world.to_consul.strikes() > strikes).await;
            revive().await;
            world.to_consul.set(Fault::None);
        };
        futures::join!(run(command, b""), meddle).0.exits(0);
        assert_eq!(world.consul.service_ids().await, [""; 0], "{arguments}");
    }
}

#[tokio::test]
async fn a_dry_run_of_deregister_only_lists() {
    let world = World::with_consul().await;
    world.write("web.json", web().to_string());
    world.once("web.json").await.exits(0);
    let mut command = world.hook("deregister web.json");
    command.env("PILLION_DRY_RUN", "true");
    assert_eq!(run(command, b"").await.exits(0).out, "would deregister `web-sidecar-proxy`\nwould deregister `web`\n");
    assert_eq!(world.consul.service_ids().await, ["web", "web-sidecar-proxy"]);
}

#[tokio::test]
async fn maintenance_outlasts_a_kill_in_the_middle_of_a_change() {
    let world = World::with_consul().await;
    let mut runner = runner(&world).await;
    world.bus.apply_until(KEY, &json!({"services": [{"name": "web"}]}), "ready").await;
    world.consul.put("agent/service/maintenance/web?enable=true&reason=disk", &json!({})).await;
    world.to_consul.set(Fault::Hold("/v1/agent/service/maintenance"));
    let generation = world.bus.apply(KEY, &json!({"services": [{"name": "web", "port": 80}]})).await;
    until("the call", async || world.to_consul.strikes() > 0).await;
    runner.kill();
    world.to_consul.set(Fault::Cut);
    until("the call to be dropped", async || world.to_consul.connections() == 0).await;
    world.to_consul.set(Fault::None);
    runner.start();
    world.bus.reaches(KEY, generation, "ready").await;
    assert_eq!(world.consul.get("agent/checks").await["_service_maintenance:web"]["Notes"], "disk");

    world.consul.put("agent/service/maintenance/web?enable=false", &json!({})).await;
    runner.more_passes().await;
    assert_eq!(world.consul.get("agent/checks").await, json!({}));
}

#[tokio::test]
async fn an_orphan_whose_state_directory_is_lost_loses_its_marks_and_nothing_else() {
    let world = World::with_consul().await;
    let mut runner = runner(&world).await;
    let own_checks = json!({"name": "api", "port": 81, "connect": {"sidecar_service": {"checks": [{"ttl": "1h"}]}}});
    let spec = json!({"services": [web(), own_checks], "proxy_id": "web-sidecar-proxy"});
    world.bus.apply_until(KEY, &spec, "ready").await;
    let held = async || {
        let checks = world.consul.get("agent/checks").await;
        let checks = checks.as_object().unwrap().iter().map(|(id, check)| json!([id, check["Name"], check["Type"]]));
        (world.consul.get("agent/services").await, Vec::from_iter(checks))
    };
    let mut wanted = held().await;
    for service in wanted.0.as_object_mut().unwrap().values_mut() {
        service["Meta"].as_object_mut().unwrap().retain(|key, _| !key.starts_with("pillion-"));
    }
    runner.kill();
    std::fs::remove_dir_all(world.path("state")).unwrap();
    let generation = world.bus.send(KEY, &json!({"deleted": true, "orphan": true})).await;
    runner.start();
    world.bus.reaches(KEY, generation, "deleted").await;
    assert_eq!(held().await, wanted);
    world.consul.put("agent/service/deregister/web", &json!({})).await;
    assert_eq!(world.consul.service_ids().await, ["api", "api-sidecar-proxy"]);
}

#[tokio::test]
async fn a_proxy_with_damaged_records_heals_and_can_be_deleted_with_only_its_own_token() {
    let world = World::with_acls().await;
    let mut runner = runner(&world).await;
    world.token("web", &rules("web")).await;
    let record = |name: &str| world.path("state/bootstrap/records").join(name);
    for damage in Damage::ALL {
        let path = path_in(&world.bus.apply_until(KEY, &sidecar("web"), "ready").await);
        let before = world.consul.get("agent/services").await;
        runner.kill();
        damage.strike(&record(KEY), b"Port\x50");
        damage.strike(&record("assigned.n1.web"), b"port\xcd\x52");
        std::fs::remove_file(&path).unwrap();
        runner.start();
        until("the file", async || path.exists()).await;
        assert_eq!(world.consul.get("agent/services").await, before, "{damage:?}");
        assert_has(runner.log(), "RecordDamaged");

        runner.kill();
        damage.strike(&record(KEY), b"Port\x50");
        let generation = world.bus.delete(KEY).await;
        runner.start();
        world.bus.reaches(KEY, generation, "deleted").await;
        assert_eq!((world.consul.service_ids().await, path.exists()), (vec![], false), "{damage:?}");
        assert!(!record("assigned.n1.web").exists());
    }
}

#[tokio::test]
async fn damaged_facts_are_never_reported_and_heal_once_consul_answers() {
    let world = World::with_consul().await;
    let mut agent = world.service("node", &["node"]).up().await;
    let facts = async |holds: &dyn Fn(&Value) -> bool| {
        world.bus.status_where("node.n1.agent", holds).await["result"]["consul"].take()
    };
    let right = facts(&|status| status["result"]["consul"].is_object()).await;
    let is_away = |status: &Value| status["warnings"].to_string().contains("`consul` is");
    for damage in Damage::ALL {
        agent.kill();
        damage.strike(&world.path("state/node/records/facts.n1.consul"), "dc1");
        world.to_consul.set(Fault::Cut);
        agent.start();
        assert_eq!(facts(&is_away).await, Value::Null, "{damage:?}");
        world.to_consul.set(Fault::None);
        assert_eq!(facts(&|status| !is_away(status)).await, right);
    }
    assert_has(agent.log(), "RecordDamaged");
}

#[tokio::test]
async fn a_stored_spec_that_is_now_refused_stalls_touches_nothing_and_can_be_deleted() {
    let world = World::with_consul().await;
    let mut runner = runner(&world).await;
    let mut service = web();
    service["meta"] = json!({"pillioN-team": "shop"});
    let ready = world.bus.apply_until(KEY, &json!({"services": [service]}), "ready").await;
    runner.stop().await;

    // As a release that allowed such a key, and wrote no checksum, would have stored it.
    let path = world.path("state/bootstrap/records").join(KEY);
    let mut record: Value = rmp_serde::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    record.as_object_mut().unwrap().remove("sum");
    record["value"]["spec"]["services"][0]["Meta"] = json!({"pillion-team": "shop"});
    std::fs::write(&path, rmp_serde::to_vec_named(&record).unwrap()).unwrap();
    let writes = world.to_consul.count("PUT /v1/");
    runner.start();
    let stalled = world.bus.reaches(KEY, ready["generation"].as_u64().unwrap(), "stalled").await;
    assert_eq!(stalled["reason"], "SpecOutdated");
    assert_has(&stalled["message"], "`pillion-team` is reserved");
    runner.more_passes().await;
    assert_eq!((world.to_consul.count("PUT /v1/"), path_in(&ready).exists()), (writes, true));
    world.bus.delete_and_wait(KEY).await;
    assert_eq!((world.consul.service_ids().await, path_in(&ready).exists()), (vec![], false));
}

#[tokio::test]
async fn the_resolver_does_not_answer_from_a_node_status_that_has_come_back() {
    let mut world = World::with_consul().await;
    let (resolver, mut agent) =
        (world.service("resolver", &["resolver"]).up().await, world.service("node", &["node"]).up().await);
    let (node, image) = ("node.n1.agent", "image.n1.envoy");
    let meta = |name: &str| json!({"meta": {"connect.sidecar_image": format!("hub.test/{name}:1")}});
    world.bus.apply_until(node, &meta("old"), "ready").await;
    world.bus.apply_until(image, &json!({"verify": "off"}), "ready").await;
    let copy = world.copy_nats().await;
    world.bus.apply(node, &meta("new")).await;
    let is_new = |status: &Value| status["result"]["image"] == "hub.test/new:1";
    world.bus.status_where(image, is_new).await;

    agent.kill();
    world.rewind_nats(&copy).await;
    until("a new watch", async || resolver.log().matches("serving").count() >= 2).await;
    resolver.more_passes().await;
    assert!(is_new(&world.bus.status(image).await.unwrap()));
}

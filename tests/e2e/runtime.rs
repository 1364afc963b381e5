//! What the runtime gives every service, shown on whichever is handiest.

use futures::StreamExt;
use pillion_tests::subjects::{Bootstrap, Form, Ingress};
use pillion_tests::suites::converged;
use pillion_tests::{Fault, Subject, World, assert_has, eventually, run, until};
use serde_json::{Value, json};

fn image() -> Value {
    json!({"verify": "off", "versions": ["1.30.1"]})
}

#[tokio::test]
async fn a_service_starts_before_its_servers_and_says_what_it_waits_for() {
    let mut world = World::new().await;
    world.nats.process = None;
    let mut ingress = world.service("ingress", &["ingress", "--log-format", "json"]);
    ingress.start();
    for (awaited, start_consul) in [("ConsulUnreachable", true), ("NATS", false)] {
        eventually(awaited, async || match ingress.get("/readyz").await {
            Some((503, why)) if why.contains(awaited) => Ok(()),
            other => Err(other),
        })
        .await;
        assert_eq!(ingress.get("/healthz").await.unwrap().0, 200);
        if start_consul { world.agent.start().await.unwrap() } else { world.restart_nats().await }
    }
    ingress.ready().await;

    let status = world.bus.apply_until(Ingress::KEY, &Ingress::spec(Form::First), "ready").await;
    assert_eq!(status["format"], 1);
    until("the gauge", async || ingress.metric(r#"pillion_resources{kind="ingress",state="ready"}"#).await == 1.0)
        .await;
    assert_eq!(ingress.metric(r#"pillion_steps_total{kind="ingress",outcome="ok"}"#).await, 1.0);
    ingress.stop().await;
    let lines: Vec<Value> = ingress.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "write the entry `web`" && line["span"]["resource"] == Ingress::KEY)
    );
}

#[tokio::test]
async fn a_first_failure_shows_at_once_and_heals_by_itself() {
    let (world, _ingress, good) = converged::<Ingress>().await;
    world.to_consul.set(Fault::Cut);
    let generation = world.bus.apply(Ingress::KEY, &Ingress::spec(Form::Second)).await;
    let status = world.bus.reaches(Ingress::KEY, generation, "ConsulUnreachable").await;
    assert_eq!(
        json!([status["state"], status["docs"], status["result"]]),
        json!(["reconciling", "pillion explain ConsulUnreachable", good["result"]])
    );
    world.to_consul.set(Fault::None);
    world.bus.reaches(Ingress::KEY, generation, "ready").await;
}

#[tokio::test]
async fn a_tombstone_finishes_before_the_name_is_used_again() {
    let (world, mut ingress, first) = converged::<Ingress>().await;
    world.to_consul.set(Fault::Cut);
    world.bus.reaches(Ingress::KEY, world.bus.delete(Ingress::KEY).await, "ConsulUnreachable").await;
    let generation = world.bus.apply(Ingress::KEY, &Ingress::spec(Form::First)).await;
    world.bus.reaches(Ingress::KEY, generation, "ConsulUnreachable").await;
    ingress.services()[0].stop().await;
    world.to_consul.set(Fault::None);
    assert_eq!(world.consul.gateway_names().await, ["web"]);

    ingress.services()[0].start();
    world.bus.reaches(Ingress::KEY, generation, "ready").await;
    assert!(
        world.consul.get("config/ingress-gateway/web").await["CreateIndex"].as_u64()
            > first["result"]["modify_index"].as_u64()
    );
}

#[tokio::test]
async fn an_orphan_is_left_as_it_is_and_keeps_its_labels() {
    let (world, bootstrap, _) = converged::<Bootstrap>().await;
    let labelled = json!({"spec": Bootstrap::spec(Form::First), "labels": {"repo": "shop"}});
    world.bus.reaches(Bootstrap::KEY, world.bus.send(Bootstrap::KEY, &labelled).await, "ready").await;
    let generation = world.bus.send(Bootstrap::KEY, &json!({"deleted": true, "orphan": true})).await;
    assert_eq!(world.bus.reaches(Bootstrap::KEY, generation, "deleted").await["labels"], labelled["labels"]);
    until("the record to go", async || !world.path("state/bootstrap/records").join(Bootstrap::KEY).exists()).await;
    bootstrap.check(&world, Some(Form::First)).await.unwrap();

    let rejected =
        world.bus.reaches(Bootstrap::KEY, world.bus.send_bytes(Bootstrap::KEY, b"?").await, "rejected").await;
    assert_eq!(rejected["enforced"], json!({"generation": generation, "state": "deleted"}));
}

#[tokio::test]
async fn a_second_resource_for_the_same_thing_waits_its_turn() {
    let (world, _ingress, _) = converged::<Ingress>().await;
    let generation = world.bus.apply("ingress.dc1.WEB", &json!({"entry": {}, "adopt": true})).await;
    assert_has(&world.bus.reaches("ingress.dc1.WEB", generation, "Conflict").await["message"], "ingress dc1 edge");
    world.bus.delete_and_wait(Ingress::KEY).await;
    world.bus.reaches("ingress.dc1.WEB", generation, "ready").await;
    assert_eq!(world.consul.gateway_names().await, ["WEB"]);
}

#[tokio::test]
async fn stuck_resources_say_so_and_delay_no_other() {
    let world = World::with_consul().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.to_consul.set(Fault::Hold("GET /v1/agent/self"));
    let mut last = 0;
    for index in 0..100 {
        last = world.bus.apply(&format!("image.n1.stuck{index}"), &json!({"verify": "off"})).await;
    }
    world.bus.apply_until("image.n1.free", &image(), "ready").await;
    world.bus.reaches("image.n1.stuck99", last, "reconciling").await;
    world.to_consul.set(Fault::None);
    world.bus.reaches("image.n1.stuck99", last, "ready").await;
}

#[tokio::test]
async fn a_bad_name_is_rejected_and_one_that_is_a_wildcard_harms_nothing() {
    let world = World::new().await;
    let resolver = world.service("resolver", &["resolver"]).up().await;
    let good = world.bus.apply_until("image.n1.a", &image(), "ready").await;
    for key in ["image.n1.*".to_owned(), format!("image.n1.{}", "x".repeat(3000))] {
        world.bus.0.publish(format!("pillion.desired.{key}"), r#"{"deleted":true}"#.into()).await.unwrap();
    }
    for (key, field) in [("image.n1.a:b", "name"), ("image.Pi4.a", "scope")] {
        assert_has(&world.bus.apply_until(key, &image(), "rejected").await["message"], field);
    }
    resolver.more_passes().await;
    assert_eq!(world.bus.status("image.n1.a").await.unwrap(), good);
}

#[tokio::test]
async fn a_node_has_one_service_of_a_kind() {
    let world = World::new().await;
    let _first = world.service("first", &["bootstrap"]).up().await;
    let same_directory = world.service("second", &["bootstrap"]).with("PILLION_NODE", "n2");
    assert_has(run(same_directory.command(), b"").await.exits(1).err, "is locked by another process");
    let same_node = world.service("third", &["bootstrap"]).with("PILLION_STATE_DIR", world.path("other").display());
    assert_has(run(same_node.command(), b"").await.exits(1).err, "already serves the node `n1`");
}

#[tokio::test]
async fn a_record_that_cannot_be_read_stalls_and_is_left_alone() {
    let (world, mut bootstrap, status) = converged::<Bootstrap>().await;
    bootstrap.services()[0].stop().await;
    let (record, newer) =
        (world.path("state/bootstrap/records").join(Bootstrap::KEY), b"\x82\xa6format\x63\xa5value\x80");
    std::fs::write(&record, newer).unwrap();
    bootstrap.services()[0].start();
    let stalled = world.bus.reaches(Bootstrap::KEY, status["generation"].as_u64().unwrap(), "StateUnavailable").await;
    assert_has(&stalled["message"], "format 99");
    assert_eq!(std::fs::read(record).unwrap(), newer);
    bootstrap.check(&world, Some(Form::First)).await.unwrap();
}

#[tokio::test]
async fn services_answer_discovery_with_kind_and_scope() {
    let world = World::new().await;
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).up().await;
    let mut pongs = world.bus.0.subscribe("pongs").await.unwrap();
    world.bus.0.publish_with_reply("$SRV.PING", "pongs", "".into()).await.unwrap();
    let pong: Value = serde_json::from_slice(&pongs.next().await.unwrap().payload).unwrap();
    assert_eq!(json!([pong["name"], pong["metadata"]]), json!(["pillion-bootstrap", {"kind": "proxy", "scope": "n1"}]));
}

//! Drift in ingress entries is seen through blocking queries: these writers would wait an hour for a resync.

use std::time::Duration;

use pillion_tests::subjects::{Form, Ingress};
use pillion_tests::{Fault, Service, Subject, World, until};
use serde_json::json;

use crate::ingress::by_hand;

const KEY: &str = Ingress::KEY;

async fn writer(world: &World) -> Service {
    let writer = world.service("ingress", &["ingress", "--log-level", "debug"]).with("PILLION_RESYNC", "1h").up().await;
    world.bus.apply_until(KEY, &Ingress::spec(Form::First), "ready").await;
    writer
}

async fn repaired(world: &World) {
    until("the repair", async || world.consul.get("config/ingress-gateway/web").await["Listeners"][0]["Port"] == 8443)
        .await;
}

#[tokio::test]
async fn an_overwrite_that_drops_the_marks_a_deletion_and_a_restarted_consul_are_repaired() {
    let mut world = World::with_consul().await;
    let mut writer = writer(&world).await;
    // Also while the writer is down: its record says that this very entry was its own.
    writer.stop().await;
    world.consul.put("config", &by_hand("web")).await;
    writer.start();
    repaired(&world).await;
    world.consul.delete("config/ingress-gateway/web").await;
    repaired(&world).await;
    world.agent.start().await.unwrap();
    repaired(&world).await;
}

#[tokio::test]
async fn a_fight_is_slowed_and_reported_and_still_won() {
    let world = World::with_consul().await;
    let (_writer, heard) = (writer(&world).await, world.bus.listen().await);
    let is_slowed = || heard.count(|status| status["reason"] == "Contested") > 0;
    while !is_slowed() {
        world.consul.put("config", &by_hand("web")).await;
        repaired(&world).await;
    }
    world
        .bus
        .status_where(KEY, |status| status["state"] == "ready" && status["warnings"][0]["reason"] == "Contested")
        .await;
    assert!(world.to_consul.count("PUT /v1/") >= 4);
}

#[tokio::test]
async fn a_blocking_query_outlasts_the_ordinary_timeout_and_is_retried_when_its_connection_drops() {
    let world = World::with_consul().await;
    let (writer, queries) = (writer(&world).await, || world.to_consul.count("wait=60s"));
    let listed = world.consul.get("config/ingress-gateway/web").await["ModifyIndex"].take();
    // From 1.12, a write ends only the query for its own kind.
    let ended = if world.consul_is_older([1, 12, 0]) { 3 } else { 1 };
    until("all three queries", async || queries() >= 3 && world.to_consul.count(&format!("index={listed}&")) >= ended)
        .await;
    let (before, heard) = (queries(), world.bus.listen().await);
    // Consul holds this one for longer than the 15 s that other calls get, while it holds the writer's.
    let began = std::time::Instant::now();
    world.consul.get(&format!("config/ingress-gateway?index={listed}&wait=16s")).await;
    assert!(began.elapsed() >= Duration::from_secs(16));
    assert_eq!((queries(), writer.log().contains("has failed")), (before, false));

    world.to_consul.set(Fault::Cut);
    until("the drop", async || world.to_consul.connections() == 0).await;
    world.to_consul.set(Fault::None);
    until("new queries", async || queries() >= before + 3).await;
    assert_eq!(heard.count(|status| status["state"] == "stalled"), 0);
    world.consul.put("config", &by_hand("web")).await;
    repaired(&world).await;
}

#[tokio::test]
async fn resyncs_ask_consul_nothing_and_a_rate_limit_holds_writes_back_without_losing_any() {
    let world = World::with_consul().await;
    let writer = world.service("ingress", &["ingress", "--writes-per-second", "10"]).up().await;
    let heard = world.bus.listen().await;
    for index in 0..20 {
        let listeners = json!([{"port": 80, "protocol": "http", "services": [{"name": format!("s{}", index % 2)}]}]);
        world
            .bus
            .apply(
                &format!("ingress.dc1.g{index}"),
                &json!({"entry": {"listeners": listeners}, "manage_protocols": true}),
            )
            .await;
    }
    until("all", async || writer.metric(r#"pillion_resources{kind="ingress",state="ready"}"#).await == 20.0).await;
    assert!(heard.count(|status| status["state"] == "reconciling") > 0);
    let reads = || ["ingress-gateway/", "service-defaults/", "proxy-defaults/"].map(|kind| world.to_consul.count(kind));
    writer.passes(100).await;
    let before = reads();
    writer.passes(100).await;
    assert_eq!(reads(), before);
}

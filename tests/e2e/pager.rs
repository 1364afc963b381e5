//! Looking after a fleet: `get --stuck`, `services`, the monitor, `node` and `gc`.

use std::cell::Cell;

use futures::StreamExt;
use pillion_local::provision;
use pillion_tests::subjects::{Bootstrap, Csi, Form};
use pillion_tests::suites::converged;
use pillion_tests::{Storage, Subject, World, assert_has, until};
use serde_json::{Value, json};

use crate::gitops::{cli, column};

fn image(version: usize) -> Value {
    json!({"verify": "off", "versions": [format!("1.30.{version}")]})
}

async fn stuck(world: &World, limit: &str) -> Vec<String> {
    let listed = cli(world, &format!("get --stuck {limit} -o json"), "").await;
    let line = |status: &Value| ["kind", "scope", "reason"].map(|field| status[field].as_str().unwrap()).join(" ");
    let lines: Vec<_> = listed.json().as_array().unwrap().iter().map(line).collect();
    listed.exits(i32::from(!lines.is_empty()));
    lines
}

#[tokio::test]
async fn a_killed_node_and_a_misspelt_scope_are_stuck_with_their_causes() {
    let (mut world, mut bootstrap, _) = converged::<Bootstrap>().await;
    let mut csi = Csi::start(&mut world).await;
    world.bus.apply_until(Csi::KEY, &Csi::spec(Form::First), "ready").await;
    let monitor = world.service("monitor", &["monitor"]).up().await;
    assert_eq!(stuck(&world, "0s").await, [""; 0]);
    let running = cli(&world, "services -o json", "").await.exits(0);
    assert_eq!(column(&running, "service").as_array().unwrap().len(), 3);
    assert_eq!(running.json()[0]["serves"], json!([{"kind": "proxy", "scope": "n1", "name_prefix": null}]));
    assert_has(cli(&world, "services", "").await.exits(0).out, &format!("  {}  ", env!("CARGO_PKG_VERSION")));

    world.bus.apply("proxy.nl.web", &json!({"proxy_id": "p"})).await;
    world.bus.apply_until("proxy.n1.lost", &json!({"proxy_id": "p", "token": "absent"}), "SecretMissing").await;
    assert_eq!(stuck(&world, "1h").await, [""; 0]);
    assert_eq!(stuck(&world, "0s").await, ["proxy n1 SecretMissing", "proxy nl NotServed"]);
    world.bus.delete_and_wait("proxy.n1.lost").await;

    bootstrap.services()[0].kill();
    csi.services[1].kill();
    assert_eq!(stuck(&world, "1h").await, ["claim n1 ServiceStopped", "proxy n1 ServiceStopped"]);
    let shown = cli(&world, "get proxy --stuck 0s", "").await.exits(1);
    assert_has(shown.out, "NotServed: no service serves proxy in the scope `nl`");
    assert_has(shown.err, "run `pillion serve bootstrap --node n1`");
    for series in
        [r#"kind="proxy",scope="nl",reason="NotServed""#, r#"kind="proxy",scope="n1",reason="ServiceStopped""#]
    {
        until(series, async || monitor.metric(&format!("pillion_fleet_unready_seconds{{{series}}}")).await >= 1.0)
            .await;
    }

    assert_has(cli(&world, "delete proxy n1 app --withdraw", "").await.exits(1).err, "has answered it");
    cli(&world, "delete proxy nl web --withdraw", "").await.exits(0);
    bootstrap.services()[0].start();
    csi.services[1].start();
    until("nothing to be stuck", async || stuck(&world, "0s").await.is_empty()).await;
    until("the series to go", async || !monitor.get("/metrics").await.unwrap().1.contains("pillion_fleet_unready{"))
        .await;
}

#[tokio::test]
async fn a_message_that_a_running_service_does_not_answer_is_stuck() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    world.bus.apply_until("image.n1.a", &image(0), "ready").await;
    // With no room for a status, the service runs and cannot answer.
    let mut config = world.bus.stream("KV_pillion_status").await["config"].take();
    config["max_msgs"] = 1.into();
    let updated = world.bus.request("$JS.API.STREAM.UPDATE.KV_pillion_status", config.to_string().as_bytes()).await;
    assert_eq!(updated.unwrap()["error"], Value::Null);
    world.bus.apply("image.n1.b", &image(0)).await;
    assert_eq!(stuck(&world, "0s").await, ["image n1 NotPickedUp"]);
}

#[tokio::test]
async fn the_monitor_counts_tokens_that_are_about_to_expire() {
    let world = World::with_acls().await;
    let token = json!({"ServiceIdentities": [{"ServiceName": "web"}], "ExpirationTTL": "30m"});
    world.write("secrets/web", world.consul.put("acl/token", &token).await["SecretID"].as_str().unwrap());
    let grpc = format!("127.0.0.1:{}", world.agent.config["ports"]["grpc"]);
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).with("CONSUL_GRPC_ADDR", grpc).up().await;
    let monitor = world.service("monitor", &["monitor"]).up().await;
    let mut spec = Bootstrap::spec(Form::First);
    spec["token"] = "web".into();
    world.bus.apply_until(Bootstrap::KEY, &spec, "ready").await;
    let series = r#"pillion_fleet_warnings{kind="proxy",scope="n1",reason="TokenExpiring"}"#;
    until(series, async || monitor.metric(series).await == 1.0).await;
}

#[tokio::test]
async fn drain_changes_only_that_field() {
    let world = World::with_consul().await;
    let _agent = world.service("node", &["node"]).up().await;
    world.bus.status_where("node.n1.agent", |status| status["state"] == "ready").await;
    assert_has(cli(&world, "node drain nl", "").await.exits(1).err, "was not found");
    assert_has(cli(&world, "node drain n1 --wait", "").await.exits(0).out, "draining");

    let file = "{kind: node, scope: n1, name: agent, labels: {repo: infra}, spec: {meta: {rack: r7}, eligible: false}}";
    cli(&world, "apply -f - --wait", file).await.exits(0);
    cli(&world, "node drain n1 --wait", "").await.exits(0);
    assert_eq!(cli(&world, "diff -f -", file).await.exits(1).out, "node n1 agent: update\n  - spec.drain: true\n");
    assert_has(cli(&world, "node drain n1", "").await.exits(0).out, "unchanged");
    cli(&world, "node undrain n1 --wait", "").await.exits(0);
    cli(&world, "diff -f -", file).await.exits(0);

    world.bus.send_bytes("node.n1.agent", b"?").await;
    assert_has(cli(&world, "node drain n1", "").await.exits(1).err, "its other fields would be lost");
}

#[tokio::test]
async fn a_node_is_forgotten_only_when_it_is_dead_and_holds_nothing() {
    let Some(mut storage) = Storage::start().await else { return };
    let resolver = storage.world.service("resolver", &["resolver"]).up().await;
    let mut agent = storage.world.service("node", &["node", "--node", "a"]).up().await;
    storage.world.bus.status_where("node.a.agent", |_| true).await;
    storage.publish("claim.a.disk.app", "v").await;
    storage.world.bus.status_where("volume.disk.v", |status| status["result"]["holders"][0]["node"] == "a").await;
    storage.world.bus.apply("proxy.a.web", &json!({"proxy_id": "p"})).await;
    for key in ["image.a.envoy", "image.b.envoy"] {
        storage.world.bus.apply_until(key, &image(0), "ready").await;
    }
    assert_has(cli(&storage.world, "node forget a --yes", "").await.exits(1).err, "still answers on `a`");
    agent.kill();
    storage.power_off("a");
    let world = &storage.world;
    assert_has(
        cli(world, "node forget a --yes", "").await.exits(1).err,
        "pillion volume detach disk v a --node-is-off",
    );
    cli(world, "volume detach disk v a --node-is-off --yes", "").await.exits(0);
    world.bus.status_where("volume.disk.v", |status| status["result"]["claims"] == json!([])).await;

    assert_has(cli(world, "node forget a", "").await.exits(2).err, "\n  proxy a web\n");
    let forgotten = cli(world, "node forget a --yes -o json", "").await.exits(0);
    assert_eq!(column(&forgotten, "kind"), json!(["claim", "image", "node", "proxy"]));
    resolver.more_passes().await;
    storage.controller.more_passes().await;
    for command in ["get -o json", "export -o json"] {
        assert_eq!(column(&cli(world, command, "").await.exits(0), "scope"), json!(["b", "disk"]));
    }
    assert_eq!(stuck(world, "0s").await, [""; 0]);
}

#[tokio::test]
async fn gc_removes_only_old_finished_tombstones() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    for key in ["image.n1.gone", "image.n1.live", "image.n1.back"] {
        world.bus.apply_until(key, &image(0), "ready").await;
    }
    world.bus.delete_and_wait("image.n1.gone").await;
    world.bus.delete_and_wait("image.n1.back").await;
    world.bus.apply_until("image.n1.back", &image(1), "ready").await;
    world.bus.delete("proxy.n1.unfinished").await;

    assert_eq!(cli(&world, "gc", "").await.exits(0).out, "");
    for command in ["gc --older-than 0s --dry-run", "gc --older-than 0s"] {
        assert_eq!(cli(&world, command, "").await.exits(0).out, "image n1 gone\n");
    }
    assert_eq!(column(&cli(&world, "get -o json", "").await, "name"), json!(["back", "live"]));
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["messages"], 3);
    world.bus.apply_until("image.n1.gone", &image(2), "ready").await;
}

#[tokio::test]
async fn gc_racing_with_re_creation_loses_no_spec_and_sends_no_empty_message() {
    const NAMES: usize = 50;
    for nats in [provision::NATS, provision::NATS_NEWEST] {
        let world = World::on(&nats).await;
        let _resolver = world.service("resolver", &["resolver"]).with("PILLION_RESYNC", "1h").up().await;
        let (heard, removed) = (world.bus.listen().await, Cell::new(0));
        let key = |index| format!("image.n1.i{index}");
        for round in 0..20 {
            futures::future::join_all((0..NAMES).map(async |index| world.bus.delete_and_wait(&key(index)).await)).await;
            // The specs are sent as the removals begin, from the other end, so that the two meet.
            let mut removals = world.bus.0.subscribe("$JS.API.STREAM.MSG.DELETE.PILLION_DESIRED").await.unwrap();
            world.bus.stream("PILLION_DESIRED").await;
            let recreate = async {
                tokio::time::timeout(pillion_tests::PATIENCE, removals.next()).await.unwrap();
                let send = async |index| (index, world.bus.apply(&key(index), &image(round)).await);
                futures::future::join_all((0..NAMES).rev().map(send)).await
            };
            let (collected, sent) = tokio::join!(cli(&world, "gc --older-than 0s", ""), recreate);
            removed.set(removed.get() + collected.exits(0).out.lines().count());
            for (index, generation) in sent {
                world.bus.reaches(&key(index), generation, "ready").await;
            }
            let specs = column(&cli(&world, "export -o json", "").await.exits(0), "spec");
            assert_eq!(specs, Value::from(vec![image(round); NAMES]));
        }
        eprintln!("gc won {} of 1,000 races", removed.get());
        assert!(removed.get() > 0);
        assert_eq!(heard.count(Value::is_null), 0);
    }
}

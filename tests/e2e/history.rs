//! `history` and `rollback`. The fault suites roll back each kind, and `upgrade` does so on what a release has stored.

use pillion_tests::subjects::{Csi, Form};
use pillion_tests::suites::converged;
use pillion_tests::{Run, Subject, World, assert_has};
use serde_json::{Value, json};

const KEY: &str = "image.n1.envoy";

fn image(version: usize) -> Value {
    json!({"platform": "linux/arm64", "versions": [format!("1.30.{version}")], "verify": "off"})
}

async fn cli(world: &World, command: &str, flags: &[&str]) -> Run {
    world.cli(&[&[command, "image", "n1", "envoy"], flags].concat(), "").await
}

async fn history(world: &World) -> Vec<Value> {
    serde_json::from_value(cli(world, "history", &["-o", "json"]).await.exits(0).json()).unwrap()
}

async fn version_in_force(world: &World) -> String {
    world.bus.status(KEY).await.unwrap()["result"]["image"].as_str().unwrap().rsplit('.').next().unwrap().into()
}

#[tokio::test]
async fn each_message_is_kept_with_its_time_its_outcome_and_its_author() {
    let world = World::new().await;
    let mut resolver = world.service("resolver", &["resolver"]).up().await;
    let file = json!({"kind": "image", "scope": "n1", "name": "envoy", "spec": image(1), "labels": {"a": "b"}});
    world.cli(&["apply", "-f", "-", "--wait", "--author", "Zoë\r\nX: y"], &file.to_string()).await.exits(0);
    world.bus.apply_until(KEY, &image(2), "ready").await;
    world.bus.apply_until(KEY, &json!({"platfrom": "x"}), "rejected").await;
    resolver.stop().await;
    resolver.start();
    cli(&world, "delete", &["--wait", "--author", "ci"]).await.exits(0);
    cli(&world, "rollback", &["--wait", "--author", "me"]).await.exits(0);
    assert_eq!(version_in_force(&world).await, "2");

    let entries = history(&world).await;
    let brief = |entry: &Value| json!([entry["outcome"], entry["author"], entry["spec"]["versions"][0]]);
    let wanted = json!([
        ["ready", "me", "1.30.2"],
        ["deleted", "ci", null],
        ["rejected", null, null],
        ["ready", null, "1.30.2"],
        ["ready", "Zoë X: y", "1.30.1"],
    ]);
    assert_eq!(Value::from_iter(entries.iter().map(brief)), wanted);
    assert!(entries.iter().all(|entry| entry["time"].as_str().is_some_and(|time| time.ends_with('Z'))));

    let to =
        async |at: usize| cli(&world, "rollback", &["--wait", "--to", &entries[at]["generation"].to_string()]).await;
    assert_has(to(2).await.exits(1).err, "it was rejected, or a deletion");
    assert_has(cli(&world, "rollback", &["--to", "7"]).await.exits(1).err, "is not kept");
    to(4).await.exits(0);
    assert_eq!(world.bus.status(KEY).await.unwrap()["labels"], file["labels"]);
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["messages"], 1);
}

#[tokio::test]
async fn the_history_is_bounded_and_no_number_of_bad_or_repeated_messages_loses_a_good_spec() {
    let world = World::new().await;
    let _resolver = world.service("resolver", &["resolver"]).up().await;
    for version in (0..15).chain([15; 15]) {
        world.bus.apply_until(KEY, &image(version), "ready").await;
    }
    for _ in 0..15 {
        world.bus.apply_until(KEY, &json!({"versions": 1}), "rejected").await;
    }
    assert_eq!(history(&world).await.len(), 20);
    for version in ["15", "14"] {
        cli(&world, "rollback", &["--wait"]).await.exits(0);
        assert_eq!(version_in_force(&world).await, version);
    }
}

#[tokio::test]
async fn a_spec_that_was_ready_counts_though_it_failed_later_and_a_rejected_secret_is_not_kept() {
    const SECRET: &str = "11111111-2222-4333-8444-555555555555";
    let world = World::with_acls().await;
    let _bootstrap = world.service("bootstrap", &["bootstrap"]).up().await;
    let (key, token) = ("proxy.n1.web", world.service_identity("web").await);
    let proxy = |port: u16, token: &str| json!({"services": [{"name": "web", "port": port}], "token": token});
    world.bus.apply_until(key, &proxy(1, "web"), "ready").await;
    std::fs::remove_file(world.path("secrets/web")).unwrap();
    world.bus.status_where(key, |status| status["reason"] == "SecretMissing").await;
    world.bus.apply_until(key, &proxy(2, "web"), "stalled").await;
    world.bus.apply_until(key, &proxy(3, SECRET), "rejected").await;

    let shown = world.cli(&["history", "proxy", "n1", "web", "-o", "json"], "").await.exits(0);
    let outcomes = Vec::from_iter(shown.json().as_array().unwrap().iter().map(|entry| entry["outcome"].clone()));
    assert_eq!(outcomes, ["rejected", "stalled", "ready"]);
    assert!(!shown.out.contains(SECRET));
    let mut search = std::process::Command::new("grep");
    search.args(["-r", "-l", SECRET]).arg(world.nats.store().join("jetstream/$G/streams/KV_pillion_history"));
    pillion_tests::run(search, b"").await.exits(1);

    let sent = world.cli(&["rollback", "proxy", "n1", "web", "-o", "json"], "").await.exits(0).json();
    world.write("secrets/web", token["SecretID"].as_str().unwrap());
    world.bus.reaches(key, sent[0]["generation"].as_u64().unwrap(), "ready").await;
    assert_eq!(world.consul.get("agent/service/web").await["Port"], 1);
}

#[tokio::test]
async fn an_installation_works_as_before_without_the_permissions_and_gains_history_with_them() {
    let mut world = World::new().await;
    world.restrict().await;
    world.regrant(|subject| !subject.contains("pillion_history")).await;
    assert_has(world.cli_as("admin", "setup").await.exits(0).err, "no history is kept");
    let resolver = world.service("resolver", &["resolver"]).up().await;
    for version in 0..3 {
        world.bus.apply_until(KEY, &image(version), "ready").await;
    }
    assert_eq!(resolver.get("/readyz").await.unwrap().0, 200);
    assert_eq!(resolver.log().matches("history").count() - resolver.log().matches("pillion_history").count(), 1);
    world.cli_as("subscriber", "status").await.exits(0);

    world.regrant(|_| true).await;
    world.cli_as("admin", "setup").await.exits(0);
    world.bus.apply_until(KEY, &image(3), "ready").await;
    world.cli_as("publisher", "rollback image n1 envoy --wait").await.exits(0);
    assert_eq!(version_in_force(&world).await, "2");
}

#[tokio::test]
async fn a_rollback_never_says_again_that_a_node_is_off() {
    let (world, mut csi, _) = converged::<Csi>().await;
    let name = Vec::from_iter(Csi::KEY.splitn(3, '.'));
    let held = Csi::spec(Form::First);
    let released = json!({"volume": held["volume"], "want": "released", "node_is_off": true});
    csi.services()[1].kill();
    let generation = world.bus.apply_until(Csi::KEY, &released, "ready").await["generation"].to_string();
    csi.services()[1].start();
    world.bus.apply_until(Csi::KEY, &held, "ready").await;

    let rollback = async |flags: &[&str]| world.cli(&[&["rollback"], &name[..], flags].concat(), "").await.exits(1).err;
    assert_has(rollback(&[]).await, "no other spec");
    assert_has(rollback(&["--to", &generation]).await, "pillion volume detach");
}

//! Real node agents that join, change and leave, and resources that are not the rollout's.

use pillion_tests::Run;

use super::*;

async fn agent(world: &World, node: &str, meta: &str) -> Service {
    let service =
        world.service(node, &["node", "--meta", meta, "--meta", "good=linux/arm64"]).with("PILLION_NODE", node);
    service.with("PILLION_STATE_DIR", world.path(node).display()).up().await
}

/// The rollout service comes last, so that it knows both nodes from its start.
async fn start(world: &World) -> [Service; 4] {
    let (a, b) = (agent(world, "a", "rack=r7").await, agent(world, "b", "rack=r7").await);
    for key in ["node.a.agent", "node.b.agent"] {
        world.bus.reaches(key, 0, "ready").await;
    }
    let service = |name| world.service(name, &[name]).up();
    [a, b, service("resolver").await, service("rollout").await]
}

fn in_rack(rack: &str) -> Value {
    let mut spec = spec(0, "good");
    spec["nodes"]["rack"] = rack.into();
    spec["template"]["spec"]["image"] = "hub.test/${node.name}/envoy:v${NOMAD_envoy_version}".into();
    spec
}

async fn until_counts(world: &World, word: &str, wanted: [u64; 4]) -> Value {
    let says = |status: &Value| status["state"] == word || status["reason"] == word;
    world.bus.status_where(KEY, |status| says(status) && counts(status) == wanted).await
}

async fn cli(world: &World, line: &str) -> Run {
    world.cli(&Vec::from_iter(line.split(' ')), "").await
}

#[tokio::test]
async fn the_resource_follows_nodes_that_join_change_drain_and_leave() {
    let world = World::with_consul().await;
    let _services = start(&world).await;
    let image = async |node: &str| world.bus.status(&format!("image.{node}.envoy")).await.unwrap();
    let set_meta = async |meta: Value| world.bus.apply_until("node.c.agent", &json!({"meta": meta}), "ready").await;
    world.bus.apply(KEY, &in_rack("r7")).await;
    until_counts(&world, "ready", [2, 2, 2, 0]).await;

    let _joined = agent(&world, "c", "rack=r7").await;
    until_counts(&world, "ready", [3, 3, 3, 0]).await;
    assert_eq!(image("c").await["result"]["image"], "hub.test/c/envoy:v1.30.0");

    set_meta(json!({"good": ""})).await;
    assert_has(&until_counts(&world, "NodeFailed", [3, 2, 2, 1]).await["message"], "the meta of `c` lacks `good`");
    assert_eq!(image("c").await["state"], "ready");
    set_meta(json!({"good": "linux/amd64"})).await;
    until_counts(&world, "ready", [3, 3, 3, 0]).await;
    let newest = cli(&world, "history image c envoy -o json").await.exits(0).json()[0].take();
    assert_eq!([&newest["spec"]["platform"], &newest["author"]], ["linux/amd64", "rollout shop envoy"]);

    cli(&world, "node drain c --wait").await.exits(0);
    assert_has(&until_counts(&world, "ready", [3, 3, 2, 0]).await["warnings"], "while they drain: `c`");
    set_meta(json!({"rack": "r8"})).await;
    until_counts(&world, "ready", [2, 2, 2, 0]).await;
    assert_eq!(image("c").await["state"], "deleted");

    // A misspelt selector deletes nothing.
    world.bus.apply_until(KEY, &in_rack("r77"), "NoNodes").await;
    assert_eq!([&image("a").await["state"], &image("b").await["state"]], ["ready"; 2]);
    world.bus.apply_until(KEY, &in_rack("r8"), "ready").await;
    assert_eq!([&image("a").await["state"], &image("c").await["state"]], ["deleted", "ready"]);
}

#[tokio::test]
async fn a_rollout_takes_nothing_over_and_nothing_else_removes_what_it_has_made() {
    let world = World::with_consul().await;
    let _services = start(&world).await;
    let theirs = json!({"platform": "linux/arm64", "versions": ["1.29.0"], "verify": "off"});
    let theirs = world.bus.apply_until("image.a.envoy", &theirs, "ready").await;
    world.write("shop.json", file(&in_rack("r7")));
    cli(&world, "apply -f shop.json").await.exits(0);
    assert_has(&until_counts(&world, "Conflict", [2, 1, 1, 1]).await["hint"], "pillion delete image a envoy");
    assert_eq!(world.bus.status("image.a.envoy").await.unwrap(), theirs);
    cli(&world, "delete image a envoy --wait").await.exits(0);
    until_counts(&world, "ready", [2, 2, 2, 0]).await;

    let last_message = async || world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take();
    let before = last_message().await;
    let other = json!({"kind": "image", "scope": "a", "name": "other", "labels": {"pillion-rollout": "shop.envoy"}, "spec": {}});
    let prune = ["diff", "-f", "-", "--prune", "-l", "pillion-rollout=shop.envoy"];
    assert!(!world.cli(&prune, &other.to_string()).await.exits(1).out.contains("image b envoy"));
    cli(&world, "apply -f shop.json --prune -l repo=shop --wait").await.exits(0);
    cli(&world, "delete image --all --yes").await.exits(0);
    for command in ["delete", "rollback"] {
        assert_has(cli(&world, &format!("{command} image a envoy")).await.exits(1).err, "a part of rollout shop envoy");
    }
    assert_eq!(last_message().await, before);
    assert_eq!(cli(&world, "export -o json").await.exits(0).json().as_array().unwrap().len(), 1);

    cli(&world, "delete rollout shop envoy --orphan --wait").await.exits(0);
    world.bus.status_where("image.b.envoy", |status| status["state"] == "ready" && status["labels"] == json!({})).await;
    cli(&world, "apply -f shop.json").await.exits(0);
    until_counts(&world, "Conflict", [2, 0, 0, 2]).await;
    cli(&world, "delete rollout shop envoy --wait").await.exits(0);
    assert_eq!(world.bus.status("image.b.envoy").await.unwrap()["state"], "ready");
}

#[tokio::test]
async fn a_first_child_that_is_rejected_is_still_the_rollouts_own_and_a_second_rollout_names_the_first() {
    let world = World::with_consul().await;
    let _services = start(&world).await;
    assert_eq!(counts(&world.bus.apply_until(KEY, &spec(0, "rack"), "RolloutHalted").await), [2, 1, 0, 1]);
    world.bus.delete_and_wait(KEY).await;
    cli(&world, "status").await.exits(0);
    world.bus.apply_until(KEY, &spec(0, "rack"), "RolloutHalted").await;
    world.bus.apply_until(KEY, &spec(0, "good"), "ready").await;

    let second = world.bus.apply_until("rollout.other.envoy", &spec(1, "good"), "Conflict").await;
    assert_has(&second["message"], "rollout shop envoy has the name on `a`, `b`");

    world.bus.delete_and_wait("rollout.other.envoy").await;
    let mut halting = spec(0, "rack");
    halting["on_failure"] = "halt".into();
    world.bus.apply_until(KEY, &halting, "RolloutHalted").await;
    cli(&world, "delete rollout shop envoy --orphan --wait").await.exits(0);
}

#[tokio::test]
async fn each_batch_stays_ready_for_min_ready_before_the_next() {
    let world = World::with_consul().await;
    let _services = start(&world).await;
    let mut patient = spec(0, "good");
    patient["min_ready"] = "1h".into();
    let waiting = world.bus.apply_until(KEY, &patient, "RollingOut").await;
    assert_eq!(
        (counts(&waiting), &world.bus.status("image.a.envoy").await.unwrap()["state"]),
        ([2, 1, 0, 0], &"ready".into())
    );
    patient["min_ready"] = "1s".into();
    world.bus.apply_until(KEY, &patient, "ready").await;
}

#[tokio::test]
async fn a_rollout_that_nothing_serves_on_its_nodes_says_so_and_can_be_deleted() {
    let world = World::with_consul().await;
    let _services = start(&world).await;
    let template = json!({"kind": "proxy", "name": "web", "spec": {"services": [{"name": "web"}]}});
    let stalled = world
        .bus
        .apply_until(KEY, &json!({"nodes": {}, "template": template, "batch": 2, "deadline": "1s"}), "NodeSilent")
        .await;
    assert_has(&stalled["message"], "the service of proxy a web");
    world.bus.delete_and_wait(KEY).await;
    cli(&world, "status").await.exits(0);
}

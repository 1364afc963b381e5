//! Volumes, and what is left after a kill.

use pillion_tests::subjects::CsiNode;
use pillion_tests::{Service, World, assert_has, failpoints, until};
use serde_json::{Value, json};

use super::images::TOOLS;
use super::site::{Site, is_lacking};
use super::task;

pub(crate) async fn with_a_volume(world: &World, plugin: &CsiNode) -> (Service, Service) {
    let services = futures::join!(plugin.controller(world).up(), plugin.service(world).up());
    world
        .bus
        .apply_until("volume.dir.db", &json!({"external_id": "db", "access_mode": "single-node-writer"}), "ready")
        .await;
    services
}

pub(crate) fn writer(name: &str, driver: &str, script: &str) -> Value {
    let mut writer = task(name, driver, script);
    (writer["user"], writer["volume_mounts"]) = ("0".into(), json!([{"volume": "data", "destination": "/data"}]));
    writer
}

#[tokio::test]
async fn a_group_stops_in_order_and_starts_on_another_node_with_its_data() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let (one, two) = (Site::new(&world, "n1").await, Site::new(&world, "n2").await);
    let (plugin, other_plugin) = (CsiNode::start(&world, "n1").await, CsiNode::start(&world, "n2").await);
    let (mut services, _more, (controller, mut csi_node), _other) = futures::join!(
        one.start(&world),
        two.start(&world),
        with_a_volume(&world, &plugin),
        other_plugin.service(&world).up()
    );

    // After SIGTERM it goes on writing until the test lets it end.
    let script = "trap 'touch /local/stopping; until [ -e /local/go ]; do sleep 0.1; done; echo last words >> /data/diary; exit' TERM; \
                  echo started >> /data/diary; tail -3 /data/diary | xargs; while sleep 0.1; do :; done";
    let spec = |driver| {
        let mut app = writer("app", driver, script);
        app["kill_timeout"] = "1m".into();
        json!({"volumes": {"data": {"plugin": "dir", "volume": "db"}}, "services": [{"name": "shop"}], "tasks": [app], "shutdown_delay": "1s"})
    };
    let id = world.bus.apply_until("workload.n1.shop", &spec("docker"), "ready").await["result"]["id"].take();
    let waiting = world.bus.apply_until("workload.n2.shop", &spec("exec"), "VolumeInUse").await;
    assert_has(&waiting["message"], "its claim: ");
    assert_eq!(world.consul.service_ids().await.len(), 1, "a group that waits for its volume is advertised");

    let claim = world.cli(&["get", "claim", "n1", "-o", "json"], "").await.json()[0]["name"].take();
    assert_has(
        world.cli(&["delete", "claim", "n1", claim.as_str().unwrap()], "").await.exits(1).err,
        "is a part of workload n1 shop",
    );
    assert_has(
        world.cli(&["volume", "detach", "dir", "db", "n1"], "").await.exits(1).err,
        "is a part of workload n1 shop",
    );

    let (began, generation) = (std::time::Instant::now(), world.bus.delete("workload.n1.shop").await);
    until("SIGTERM", async || one.local("shop", "app", "stopping").exists()).await;
    assert!(began.elapsed().as_secs() >= 1 && world.consul.service_ids().await.is_empty());
    // Neither time nor a new runner lets the volume go under a task that is still stopping.
    services.runner.start();
    services.runner.ready().await;
    world
        .bus
        .apply_until("volume.dir.db", &json!({"external_id": "db", "access_mode": "single-node-writer"}), "ready")
        .await;
    controller.more_passes().await;
    assert!(plugin.calls().iter().all(|call| call["call"] != "unpublish"));
    std::fs::write(one.local("shop", "app", "go"), "").unwrap();
    world.bus.reaches("workload.n1.shop", generation, "deleted").await;
    assert_eq!(one.leftovers(&world, id.as_str().unwrap()).await, [""; 0]);
    two.until_it_says(&world, "shop", "app", "started last words started").await;
    std::fs::write(two.local("shop", "app", "go"), "").unwrap();
    world.bus.delete_and_wait("workload.n2.shop").await;

    // After a reboot the claim's status still says ready, and the task must not start on the bare directory.
    let mut spec = spec("exec");
    spec["tasks"][0]["kill_timeout"] = "0s".into();
    world.bus.apply_until("workload.n1.shop", &spec, "ready").await;
    services.runner.kill();
    csi_node.kill();
    pillion_sys::mounts::detach_all(&world.path("root-n1")).unwrap();
    services.runner.start();
    world.bus.status_where("workload.n1.shop", |status| status["state"] != "ready").await;
    assert_eq!(super::site::output(&format!("runc --root {}/workload/runc list --quiet", one.state.display())), "");
    csi_node.start();
    world.bus.status_where("workload.n1.shop", |status| status["state"] == "ready").await;
    world.bus.delete_and_wait("workload.n1.shop").await;
}

#[tokio::test]
async fn after_a_kill_at_any_step_a_deletion_leaves_nothing() {
    if is_lacking() {
        return;
    }
    const KEY: &str = "workload.n1.shop";
    let world = World::with_consul().await;
    let (site, plugin) = (Site::new(&world, "n1").await, CsiNode::start(&world, "n1").await);
    let (mut services, _csi, _resolver) = futures::join!(
        site.start(&world),
        with_a_volume(&world, &plugin),
        world.service("resolver", &["resolver"]).up()
    );
    let sidecar =
        json!({"config": {"image": TOOLS, "command": "busybox", "args": ["sleep", "1h"]}, "kill_timeout": "0s"});
    let spec = json!({
        "network": {"mode": "bridge", "ports": {"web": {"to": 80}}}, "shutdown_delay": "0s",
        "volumes": {"data": {"plugin": "dir", "volume": "db"}},
        "services": [{"name": "shop", "port": "web", "connect": {"sidecar_service": {}, "sidecar_task": sidecar}}],
        "tasks": [writer("app", "exec", "exec sleep 1h")],
    });
    let id = world.bus.apply_until(KEY, &spec, "ready").await["result"]["id"].as_str().unwrap().to_owned();
    assert!(site.leftovers(&world, &id).await.len() > 20, "the search for leftovers misses a group that is there");
    world.bus.delete_and_wait(KEY).await;

    let runner = &mut services.runner;
    for failpoint in failpoints(13) {
        runner.stop().await;
        runner.start_doomed(failpoint);
        for (message, word) in [(json!({"spec": spec}), "ready"), (json!({"deleted": true}), "deleted")] {
            let generation = world.bus.send(KEY, &message).await;
            tokio::select! {
                () = until("a death", async || runner.has_ended()) => {}
                _ = world.bus.reaches(KEY, generation, word) => {}
            }
        }
        let (was_killed, generation) = (runner.has_ended(), world.bus.delete(KEY).await);
        runner.start();
        world.bus.reaches(KEY, generation, "deleted").await;
        assert_eq!(site.leftovers(&world, &id).await, [""; 0], "after failpoint {failpoint}");
        if !was_killed {
            assert!(failpoint > 50, "only {failpoint} failpoints were found");
            return println!("no step is left at failpoint {failpoint}");
        }
    }
}

#[tokio::test]
async fn a_deletion_that_is_stuck_on_a_detach_is_freed_by_the_command_in_the_workloads_hint() {
    if is_lacking() {
        return;
    }
    const KEY: &str = "workload.n1.shop";
    let world = World::with_consul().await;
    let (site, plugin) = (Site::new(&world, "n1").await, CsiNode::start(&world, "n1").await);
    let _services = futures::join!(site.start(&world), with_a_volume(&world, &plugin));
    let volumes = json!({"data": {"plugin": "dir", "volume": "db"}});
    let spec = json!({"volumes": volumes, "tasks": [writer("app", "exec", "exec sleep 1h")]});
    world.bus.apply_until(KEY, &spec, "ready").await;
    let command = ["volume", "detach", "dir", "db", "n1", "--assume-detached", "--yes"];
    assert_has(world.cli(&command, "").await.exits(1).err, "whose tasks may be writing");

    // The plugin cannot remove a directory in the place of its mark.
    let mark = world.path("data/attached/db/n1");
    std::fs::remove_file(&mark).and_then(|()| std::fs::create_dir(&mark)).unwrap();
    let deleting = world.bus.delete(KEY).await;
    assert_has(&world.bus.reaches(KEY, deleting, "PluginError").await["hint"], &command[..6].join(" "));
    world.cli(&command, "").await.exits(0);
    world.bus.reaches(KEY, deleting, "deleted").await;
}

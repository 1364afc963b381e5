//! Changing a group that runs.

use pillion_tests::{World, assert_has, until};
use serde_json::json;

use super::site::{Site, is_lacking};
use super::task;

const KEY: &str = "workload.n1.shop";

#[tokio::test]
async fn a_spec_that_cannot_be_had_leaves_the_group_as_it_was_and_a_bad_network_can_be_left() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let spec = |network| {
        let app = task("app", "exec", "echo >> /local/starts; until rm /local/stop 2>/dev/null; do sleep 0.1; done");
        json!({"network": network, "services": [{"name": "shop"}], "tasks": [app], "restart_delay": "100ms"})
    };
    let id = world.bus.apply_until(KEY, &spec(json!({"mode": "bridge"})), "ready").await["result"]["id"].take();
    let starts = || std::fs::read(site.local("shop", "app", "starts")).unwrap_or_default().len();
    let taken = std::net::TcpListener::bind((site.address(1), 0)).unwrap();
    let conflicting = json!({"mode": "bridge", "ports": {"web": {"static": taken.local_addr().unwrap().port()}}});
    for (before, (network, reason)) in
        (1..).zip([(json!({"mode": "cni/typo"}), "NetworkError"), (conflicting, "Conflict")])
    {
        world.bus.apply_until(KEY, &spec(network), reason).await;
        assert_eq!((starts(), world.consul.service_ids().await.len()), (before, 1));
        std::fs::write(site.local("shop", "app", "stop"), "").unwrap();
        until("a restart under the last spec", async || starts() == before + 1).await;
    }

    // Its plugin refuses the DEL as it refused the ADD.
    let ipam = json!({"type": "host-local", "dataDir": site.state.join("workload/addresses"), "subnet": format!("{}/33", site.address(64))});
    std::fs::create_dir(world.path("cni")).unwrap();
    world.write("cni/lab.conf", json!({"cniVersion": "0.4.0", "name": "lab", "type": "ptp", "ipam": ipam}).to_string());
    world.bus.apply(KEY, &spec(json!({"mode": "cni/lab"}))).await;
    let failed =
        world.bus.status_where(KEY, |status| status["message"].to_string().contains("`ptp` failed its ADD")).await;
    assert_has(&failed["message"], "/33");
    assert_eq!(world.consul.service_ids().await, [""; 0], "a group that is stopped is advertised");
    world.bus.apply_until(KEY, &spec(json!({})), "ready").await;
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(site.leftovers(&world, id.as_str().unwrap()).await, [""; 0]);
}

#[tokio::test]
async fn what_leaves_the_spec_or_stops_running_is_taken_away() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    world.write("secrets/api", "a-token");
    let (app, mut side) =
        (task("app", "exec", "exec sleep 1h"), task("side", "exec", "until [ -e /local/stop ]; do sleep 0.1; done"));
    side["services"] = json!([{"name": "side"}]);
    let native = json!({"name": "api", "port": 8080, "task": "app", "token": "api", "connect": {"native": true}});
    world
        .bus
        .apply_until(KEY, &json!({"services": [native], "tasks": [app, side], "restart_delay": "1h"}), "ready")
        .await;
    let token = site.local("shop", "app", "../secrets/consul_token");
    assert!(token.exists() && world.consul.service_ids().await.len() == 2);

    std::fs::write(site.local("shop", "side", "stop"), "").unwrap();
    until("the ended task's service to go", async || world.consul.service_ids().await.len() == 1).await;
    world.bus.apply_until(KEY, &json!({"tasks": [app]}), "ready").await;
    assert!(!token.exists() && !site.local("shop", "side", "").exists() && world.consul.service_ids().await.is_empty());
    world.bus.delete_and_wait(KEY).await;
}

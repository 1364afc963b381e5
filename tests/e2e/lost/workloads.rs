//! Workloads that must go on running.

use pillion_tests::damage::Damage;
use pillion_tests::images::Image;
use pillion_tests::subjects::CsiNode;
use pillion_tests::{Registry, World, assert_has, eventually, until};
use serde_json::{Value, json};

use crate::workloads::images::TOOLS;
use crate::workloads::site::{Site, is_lacking, output};
use crate::workloads::volumes::{with_a_volume, writer};
use crate::workloads::{fetch, mapped, server, task};

const KEY: &str = "workload.n1.shop";
const COUNTED: &str = "echo >> /local/starts; until rm /local/stop 2>/dev/null; do sleep 0.1; done";

fn starts(site: &Site, task: &str) -> usize {
    std::fs::read(site.local("shop", task, "starts")).unwrap_or_default().len()
}

fn id_in(status: &Value) -> &str {
    status["result"]["id"].as_str().unwrap()
}

fn changed(spec: &Value, changes: &[(&str, Value)]) -> Value {
    let mut spec = spec.clone();
    for (pointer, value) in changes {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        spec.pointer_mut(parent).unwrap()[key] = value.clone();
    }
    spec
}

async fn stalls_with(world: &World, spec: &Value, words: &str) {
    let generation = world.bus.apply(KEY, spec).await;
    let is_it = |status: &Value| status["state"] == "stalled" && status["message"].to_string().contains(words);
    world.bus.status_where(KEY, |status| status["generation"] == generation && is_it(status)).await;
}

#[tokio::test]
async fn tasks_run_on_until_all_that_their_successors_need_is_there() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let (site, registry) = (Site::new(&world, "n1").await, Registry::start(&world).await);
    let _services = site.start(&world).await;
    let tasks = [task("boxed", "docker", COUNTED), task("bare", "exec", COUNTED)];
    let spec = json!({"tasks": tasks, "restart_delay": "100ms"});
    let first = world.bus.apply_until(KEY, &spec, "ready").await;
    let (image, native) = (
        format!("{}/idler:2", registry.host()),
        json!([{"name": "api", "port": 80, "task": "bare", "token": "typo", "connect": {"native": true}}]),
    );
    let with_image = changed(&spec, &[("/tasks/0/config", json!({"image": image, "entrypoint": ["sleep", "1h"]}))]);
    let container =
        || output(&format!("docker ps --quiet --filter label=pillion.group={} --filter name=boxed", id_in(&first)));
    let before = container();
    for (next, words) in [
        (with_image.clone(), "cannot pull"),
        (changed(&spec, &[("/tasks/0/config/command", "busybux".into())]), "no program `busybux`"),
        (changed(&spec, &[("/tasks/0/user", "shop".into())]), "no user `shop`"),
        (changed(&spec, &[("/tasks/1/config/command", "/usr/bin/nothing".into())]), "no program `/usr/bin/nothing`"),
        (changed(&spec, &[("/services", native)]), "the secret `typo`"),
        (changed(&with_image, &[("/network", json!({"mode": "bridge"}))]), "cannot pull"),
    ] {
        stalls_with(&world, &next, words).await;
        assert_eq!((container(), starts(&site, "boxed"), starts(&site, "bare")), (before.clone(), 1, 1), "{words}");
    }
    std::fs::write(site.local("shop", "boxed", "stop"), "").unwrap();
    until("a restart under the last spec", async || starts(&site, "boxed") == 2).await;

    let generation = world.bus.apply(KEY, &with_image).await;
    let platform = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
    registry.push("idler:2", &[Image::idler(platform)]).await;
    assert_eq!(world.bus.reaches(KEY, generation, "ready").await["result"]["tasks"]["boxed"]["image"], image);
    assert_eq!(starts(&site, "bare"), 1);
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(site.leftovers(&world, id_in(&first)).await, [""; 0]);
}

#[tokio::test]
async fn a_sidecar_runs_on_until_its_next_image_is_there() {
    if is_lacking() {
        return;
    }
    const ABSENT: &str = "127.0.0.1:1/absent:1";
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let _services = futures::join!(site.start(&world), world.service("resolver", &["resolver"]).up());
    let set_image = async |image: &str| {
        world.bus.apply_until("node.n1.agent", &json!({"meta": {"connect.sidecar_image": image}}), "ready").await
    };
    set_image(TOOLS).await;
    let sidecar = json!({"config": {"command": "busybox", "args": ["sh", "-c", COUNTED]}, "kill_timeout": "0s"});
    let spec = json!({
        "network": {"mode": "bridge", "ports": {"web": {}}}, "shutdown_delay": "0s", "restart_delay": "100ms",
        "services": [{"name": "shop", "port": "web", "connect": {"sidecar_service": {}, "sidecar_task": sidecar}}],
        "tasks": [task("app", "exec", COUNTED)],
    });
    let first = world.bus.apply_until(KEY, &spec, "ready").await;
    let restart_the_sidecar = async |count| {
        std::fs::write(site.local("shop", "connect-proxy-shop", "stop"), "").unwrap();
        until("the sidecar's restart", async || starts(&site, "connect-proxy-shop") == count).await;
    };

    set_image(ABSENT).await;
    world.bus.status_where(KEY, |status| status["message"].to_string().contains("cannot pull")).await;
    restart_the_sidecar(2).await;
    set_image(TOOLS).await;
    let image = ("/services/0/connect/sidecar_task/config/image", ABSENT.into());
    stalls_with(&world, &changed(&spec, &[image, ("/network/ports/more", json!({}))]), "cannot pull").await;
    restart_the_sidecar(3).await;
    assert_eq!((starts(&site, "app"), world.consul.service_ids().await.len()), (1, 2));

    let image = ("/services/0/connect/sidecar_task/config/image", TOOLS.into());
    world.bus.apply_until(KEY, &changed(&spec, &[image, ("/network/ports/more", json!({}))]), "ready").await;
    until("the change", async || starts(&site, "app") == 2).await;
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(site.leftovers(&world, id_in(&first)).await, [""; 0]);
}

#[tokio::test]
async fn variables_in_a_service_are_filled_in_and_an_unknown_one_is_refused() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let all = "ALLOC_ID JOB_NAME GROUP_NAME TASK_NAME ALLOC_DIR TASK_DIR SECRETS_DIR CPU_LIMIT MEMORY_LIMIT PORT_metrics \
        ALLOC_PORT_metrics HOST_PORT_metrics IP_metrics HOST_IP_metrics ADDR_metrics HOST_ADDR_metrics \
        UPSTREAM_ADDR_my-db UPSTREAM_IP_my_db UPSTREAM_PORT_my_db";
    let mut app = task("app", "exec", "exec sleep 1h");
    app["services"] =
        json!([{"name": "own", "tags": Vec::from_iter(all.split(' ').map(|name| format!("${{NOMAD_{name}}}")))}]);
    let check = json!({"type": "http", "name": "of ${NOMAD_JOB_NAME}", "path": "/${NOMAD_PORT_metrics}", "interval": "1s", "timeout": "1s"});
    let upstreams = [("my-db", 1), ("${NOMAD_JOB_NAME}-cache", 2)]
        .map(|(name, port)| json!({"destination_name": name, "local_bind_port": port}));
    let proxy = json!({"upstreams": upstreams, "config": {"envoy_stats_tags": ["job=${NOMAD_JOB_NAME}"]}});
    let sidecar = json!({"driver": "exec", "config": app["config"], "kill_timeout": "0s"});
    let spec = json!({
        "network": {"mode": "bridge", "ports": {"metrics": {"to": 9102}}}, "tasks": [app], "shutdown_delay": "0s",
        "services": [{"name": "shop", "port": "metrics", "checks": [check], "meta": {"metrics": "${NOMAD_HOST_PORT_metrics}"},
            "tags": ["${1} ${HOME} $NOMAD_X ${NOMAD_PORT_metrics}"], "connect": {"sidecar_service": {"proxy": proxy}, "sidecar_task": sidecar}}],
    });
    let status = world.bus.apply_until(KEY, &spec, "ready").await;
    let registered = async |name| world.consul.get(&format!("agent/service/_pillion-{}-{name}", id_in(&status))).await;
    let shop = registered("shop").await;
    assert_eq!(shop["Meta"]["metrics"], status["result"]["ports"]["metrics"]["port"].to_string());
    assert_eq!(shop["Tags"], json!(["${1} ${HOME} $NOMAD_X 9102"]));
    let (own, proxy) = (registered("own").await["Tags"].take(), registered("shop-sidecar-proxy").await["Proxy"].take());
    assert!(own[3] == "app" && !own.to_string().contains('$'), "{own}");
    assert_eq!(
        [&proxy["Upstreams"][1]["DestinationName"], &proxy["Config"]["envoy_stats_tags"][0]],
        ["shop-cache", "job=shop"]
    );
    eventually("the check", async || {
        let check = world.consul.get("agent/checks").await[format!("_pillion-{}-shop.0", id_in(&status))].take();
        if check["Name"] == "of shop" && check["Output"].to_string().contains("/9102") { Ok(()) } else { Err(check) }
    })
    .await;

    for (pointer, name, words) in [
        ("/services/0/meta/metrics", "NOMAD_HOST_PORT_metrcs", "port labels are connect_proxy_shop, metrics"),
        ("/services/0/checks/0/name", "NOMAD_TASK_NAME", "only a task's own `services`"),
    ] {
        let refused = changed(&spec, &[(pointer, format!("${{{name}}}").into())]);
        let message = world.bus.apply_until(KEY, &refused, "rejected").await["message"].take();
        assert_has(&message, &format!("unknown variable `{name}`"));
        assert_has(&message, words);
    }
    world.bus.delete_and_wait(KEY).await;
}

#[tokio::test]
async fn parts_are_sent_again_after_a_rewind_and_the_task_keeps_its_volume() {
    if is_lacking() {
        return;
    }
    let mut world = World::with_consul().await;
    let (site, plugin) = (Site::new(&world, "n1").await, CsiNode::start(&world, "n1").await);
    let _services = futures::join!(site.start(&world), with_a_volume(&world, &plugin));
    let spec = json!({
        "volumes": {"data": {"plugin": "dir", "volume": "db"}}, "tasks": [writer("app", "exec", COUNTED)],
        "services": [{"name": "shop", "tags": ["old"]}, {"name": "dropped"}],
    });
    let first = world.bus.apply_until(KEY, &spec, "ready").await;
    let part = |service: &str| format!("proxy.n1.workload.{}.{service}", id_in(&first));
    stalls_with(&world, &changed(&spec, &[("/volumes/data/volume", "bd".into())]), "its claim").await;
    world.bus.apply_until(KEY, &spec, "ready").await;

    let copy = world.copy_nats().await;
    let spec = changed(&spec, &[("/services", json!([{"name": "shop", "tags": ["new"]}, {"name": "added"}]))]);
    world.bus.apply_until(KEY, &spec, "ready").await;
    let lost = world.bus.status(&part("shop")).await.unwrap()["stored_at"].as_u64().max(Some(0));
    world.rewind_nats(&copy).await;
    for (service, state) in [("shop", "ready"), ("added", "ready"), ("dropped", "deleted")] {
        let is_new = |status: &Value| status["state"] == state && status["stored_at"].as_u64() >= lost;
        world.bus.status_where(&part(service), is_new).await;
    }
    world.bus.status_where(KEY, |status| status["reason"] == "Rewound" && status["enforced"]["state"] == "ready").await;
    let shop = world.consul.get(&format!("agent/service/_pillion-{}-shop", id_in(&first))).await;
    assert_eq!((&shop["Tags"], world.consul.service_ids().await.len()), (&json!(["new"]), 2));
    assert_eq!(starts(&site, "app"), 1);
    assert!(plugin.calls().iter().all(|call| call["call"] != "unpublish"));

    // The parts of a deleted workload come back with NATS, and go again.
    world.bus.delete_and_wait(KEY).await;
    world.rewind_nats(&copy).await;
    eventually("nothing to be left", async || {
        let left = site.leftovers(&world, id_in(&first)).await;
        if left.is_empty() { Ok(()) } else { Err(left) }
    })
    .await;
}

#[tokio::test]
async fn a_drain_that_comes_back_with_nats_stops_nothing() {
    if is_lacking() {
        return;
    }
    let mut world = World::new().await;
    let site = Site::new(&world, "n1").await;
    let mut services = site.start_with(&world, |service| service.with("PILLION_RESYNC", "200ms")).await;
    world.bus.apply_until("node.n1.agent", &json!({"drain": true}), "ready").await;
    let spec = json!({"tasks": [task("app", "exec", COUNTED)]});
    let generation = world.bus.apply_until(KEY, &spec, "NodeDraining").await["generation"].as_u64().unwrap();
    let copy = world.copy_nats().await;
    world.bus.apply("node.n1.agent", &json!({})).await;
    world.bus.reaches(KEY, generation, "ready").await;

    services.agent.kill();
    services.runner.kill();
    world.rewind_nats(&copy).await;
    services.runner.start();
    world.bus.reaches(KEY, generation, "ready").await;
    services.runner.more_passes().await;
    assert_eq!((&world.bus.status(KEY).await.unwrap()["state"], starts(&site, "app")), (&json!("ready"), 1));

    services.agent.start();
    world.bus.apply("node.n1.agent", &json!({"drain": true})).await;
    world.bus.reaches(KEY, generation, "NodeDraining").await;
    world.bus.delete_and_wait(KEY).await;
}

#[tokio::test]
async fn a_group_with_damaged_records_runs_on_and_can_be_deleted_with_nothing_left() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let mut services = site.start(&world).await;
    let spec = json!({
        "network": {"mode": "bridge", "ports": {"web": {}}}, "services": [{"name": "shop", "port": "web"}], "restart_delay": "100ms",
        "tasks": [task("boxed", "docker", COUNTED), task("bare", "exec", COUNTED), server("web", "exec", "web")],
    });
    let first = world.bus.apply_until(KEY, &spec, "ready").await;
    let file = |name: &str| site.state.join("workload").join(name);
    let [main, group, standing] = [KEY, "group.n1.shop", "standing.n1.node"].map(|name| file("records").join(name));
    for (count, damage) in (2..).zip(Damage::ALL) {
        services.runner.kill();
        damage.strike(&main, "boxed");
        damage.strike(&group, "signature");
        damage.strike(&standing, "is_eligible");
        std::fs::write(site.local("shop", "bare", "stop"), "").unwrap();
        services.runner.start();
        until("the ended task's restart", async || starts(&site, "bare") == count).await;
        let status = world.bus.apply_until(KEY, &spec, "ready").await;
        assert_eq!(
            (starts(&site, "boxed"), &status["result"]["address"]),
            (1, &first["result"]["address"]),
            "{damage:?}"
        );
        assert_eq!(fetch(&mapped(&first, "web")).await.unwrap(), "web");
    }
    assert_has(services.runner.log(), "RecordDamaged");

    services.runner.kill();
    for path in [main, group, standing, file(&format!("runc/pillion-{}-bare/state.json", id_in(&first)))] {
        Damage::CutShort.strike(&path, "");
    }
    std::fs::write(file("groups/shop/tasks/web/bundle/lock"), [0xff]).unwrap();
    let generation = world.bus.delete(KEY).await;
    services.runner.start();
    world.bus.reaches(KEY, generation, "deleted").await;
    assert_eq!(site.leftovers(&world, id_in(&first)).await, [""; 0]);

    // What Docker creates for a runner that has been killed meanwhile.
    services.runner.kill();
    let labels = format!("--label pillion.group={} --label pillion.workload=shop", id_in(&first));
    assert_ne!(output(&format!("docker create {labels} --volume {}:/state {TOOLS} sh", site.state.display())), "");
    services.runner.start();
    until("the container to go", async || site.leftovers(&world, id_in(&first)).await.is_empty()).await;
}

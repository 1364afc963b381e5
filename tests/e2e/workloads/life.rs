//! Failures, restarts and drains.

use pillion_tests::images::Image;
use pillion_tests::{Fault, Registry, World, assert_has, eventually, run, until};
use serde_json::json;

use super::site::{Site, is_lacking, output};
use super::{fetch, mapped, server, task};

const KEY: &str = "workload.n1.shop";

async fn failures_are_named_and_back_off(driver: &str) {
    if is_lacking() {
        return;
    }
    let world = World::new().await;
    let site = Site::new(&world, "n1").await;
    let _services = site.start(&world).await;
    let script = "cat /proc/uptime >> /local/starts; echo no config >&2; [ -e /local/mended ] && exec sleep 1h; exit 3";
    let (heard, spec) =
        (world.bus.listen().await, json!({"tasks": [task("app", driver, script)], "restart_delay": "400ms"}));
    let stalled = world.bus.apply_until(KEY, &spec, "stalled").await;
    assert_eq!(
        json!([stalled["reason"], stalled["message"]]),
        json!(["TaskFailed", "the task `app` ended with the code 3"])
    );
    assert_has(&stalled["hint"], "pillion serve workload logs shop app");
    assert_has(site.logs(&world, "shop", "app").await.exits(0).out, "no config\nno config\n");
    assert_has(site.logs(&world, "shop", "ap").await.exits(1).err, "it has app");
    let starts = std::fs::read_to_string(site.local("shop", "app", "starts")).unwrap();
    let starts = Vec::from_iter(starts.lines().map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()));
    assert!(starts[1] - starts[0] >= 0.39 && starts[2] - starts[1] >= 0.79, "{starts:?}");
    // Only the first start can look ready, if the machine is slow to run it. No restart does.
    assert!(heard.count(|status| status["kind"] == "workload" && status["state"] == "ready") <= 1);
    std::fs::write(site.local("shop", "app", "mended"), "").unwrap();
    let ready = world.bus.status_where(KEY, |status| status["state"] == "ready").await;
    assert!(ready["result"]["tasks"]["app"]["restarts"].as_u64() >= Some(3));

    let mut hungry = task("app", driver, "sleep 0.5; exec dd if=/dev/zero of=/dev/null bs=64M");
    hungry["resources"] = json!({"memory": 20});
    let status = world.bus.apply_until(KEY, &json!({"tasks": [hungry]}), "OutOfMemory").await;
    assert_eq!(status["message"], "the task `app` was killed at its limit of 20 MiB");

    // In a new group, a task that cannot start holds up no other.
    world.bus.delete_and_wait(KEY).await;
    let mut missing = task("app", driver, "");
    missing["config"]["command"] = "/no/such/program".into();
    let spec = json!({"tasks": [missing, task("other", driver, "echo unharmed; exec sleep 1h")]});
    assert_has(&world.bus.apply_until(KEY, &spec, "DriverError").await["message"], "/no/such/program");
    site.until_it_says(&world, "shop", "other", "unharmed").await;
    world.bus.reaches(KEY, world.bus.send(KEY, &json!({"deleted": true, "orphan": true})).await, "rejected").await;
    world.bus.delete_and_wait(KEY).await;
}

#[tokio::test]
async fn a_docker_tasks_failures_are_named_and_back_off() {
    failures_are_named_and_back_off("docker").await;
}

#[tokio::test]
async fn an_exec_tasks_failures_are_named_and_back_off() {
    failures_are_named_and_back_off("exec").await;
}

#[tokio::test]
async fn a_driver_has_to_be_switched_on_and_an_exec_task_is_confined() {
    if is_lacking() {
        return;
    }
    let world = World::new().await;
    let site = Site::new(&world, "n1").await;
    assert_has(run(world.service("none", &["workload"]).command(), b"").await.exits(2).err, "--driver");
    let mut services = site.start_with(&world, |service| service.with("PILLION_DRIVER", "exec")).await;
    let registry = Registry::start(&world).await;
    let mut boxed = task("app", "docker", "");
    boxed["config"] = json!({"image": format!("{}/idler:1", registry.host())});
    assert_has(
        &world.bus.apply_until(KEY, &json!({"tasks": [boxed]}), "DriverDisabled").await["hint"],
        "--driver docker",
    );

    let script = format!(
        "echo $(id -u) $$ $(ls -d /etc/shadow {} 2>/dev/null) $(touch /usr/x /x /secrets/x 2>&1 | grep -c Read-only); exec sleep 1h",
        world.directory().display()
    );
    // Java reads the limit from the first of these files on cgroup v2, and from the second on v1.
    let sized = "cd /sys/fs/cgroup; echo $(cat memory.max memory/memory.limit_in_bytes 2>/dev/null) \
                 $(ls -d pillion-* */pillion-* 2>/dev/null) $(grep -c ' cgroup2* rw,' /proc/mounts) \
                 writable; exec sleep 1h";
    let mut sized = task("sized", "exec", sized);
    sized["resources"] = json!({"memory": 128});
    world
        .bus
        .apply_until("workload.n1.confined", &json!({"tasks": [task("app", "exec", &script), sized]}), "ready")
        .await;
    site.until_it_says(&world, "confined", "sized", &format!("{} 0 writable", 128 << 20)).await;
    site.until_it_says(&world, "confined", "app", "65534 1 3").await;
    world.bus.delete_and_wait("workload.n1.confined").await;

    services.runner.stop().await;
    let _runner = site.runner(&world).up().await;
    assert_has(
        &world.bus.status_where(KEY, |status| status["reason"] == "ImageNotFound").await["message"],
        "cannot pull",
    );
    let platform = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
    registry.push("idler:1", &[Image::idler(platform)]).await;
    world.bus.status_where(KEY, |status| status["state"] == "ready").await;
    world.bus.delete_and_wait(KEY).await;
}

#[tokio::test]
async fn tasks_outlive_the_runner_and_nats_and_only_what_has_changed_is_restarted() {
    if is_lacking() {
        return;
    }
    let mut world = World::with_consul().await;
    world.restrict().await;
    world.cli_as("admin", "setup").await.exits(0);
    let site = Site::new(&world, "n1").await;
    let mut services = site.start_with(&world, |service| service.with("PILLION_RESYNC", "300ms")).await;
    let counted = |name, driver| task(name, driver, "echo >> /local/starts; exec sleep 1h");
    let mut spec = json!({
        "network": {"mode": "bridge", "ports": {"web": {}}}, "services": [{"name": "shop", "port": "web"}], "restart_delay": "100ms",
        "tasks": [counted("boxed", "docker"), counted("bare", "exec"), server("web", "exec", "web")],
    });
    let first = world.bus.apply_until(KEY, &spec, "ready").await;
    let starts = || {
        ["boxed", "bare"].map(|task| std::fs::read(site.local("shop", task, "starts")).map_or(0, |lines| lines.len()))
    };
    until("both to have started", async || starts() == [1, 1]).await;
    for (metric, value) in [
        ("groups{state=\"running\"", 1.0),
        ("allotted{resource=\"memory_mib\"", 900.0),
        ("allotted{resource=\"cpu_mhz\"", 300.0),
    ] {
        let (name, label) = metric.split_once('{').unwrap();
        let text = services.runner.get("/metrics").await.unwrap().1;
        assert!(
            text.lines().any(|line| line.starts_with(&format!("pillion_workload_{name}"))
                && line.contains(label)
                && line.ends_with(&format!(" {value}"))),
            "{text}"
        );
    }

    services.runner.kill();
    assert_eq!(fetch(&mapped(&first, "web")).await.unwrap(), "web");
    services.runner.start();
    let again = world.bus.apply_until(KEY, &spec, "ready").await;
    services.runner.more_passes().await;
    let quiet = (world.bus.write_marks().await, services.runner.metric("pillion_steps_total").await);
    services.runner.more_passes().await;
    assert_eq!((world.bus.write_marks().await, services.runner.metric("pillion_steps_total").await), quiet);
    assert_eq!((starts(), &again["result"]), ([1, 1], &first["result"]));

    spec["tasks"][1]["env"] = json!({"CHANGED": "yes"});
    world.bus.apply_until(KEY, &spec, "ready").await;
    until("only one to restart", async || starts() == [1, 2]).await;
    assert_eq!(world.violations(), [""; 0]);

    // As after a reboot with NATS away: the tasks and the network are gone, and are made again from the state directory.
    let id = first["result"]["id"].as_str().unwrap();
    services.runner.kill();
    world.to_nats.set(Fault::Cut);
    output(&format!("docker kill pillion-{id}-boxed pillion-{id}-_network"));
    output(&format!("runc --root {}/workload/runc kill pillion-{id}-bare KILL", site.state.display()));
    services.runner.start();
    until("both to restart", async || starts() == [2, 3]).await;
    eventually("the same port", async || fetch(&mapped(&first, "web")).await).await;

    // NATS comes back empty. The runner publishes its parts again, and nothing restarts.
    world.empty_nats().await;
    world.cli_as("admin", "setup").await.exits(0);
    world.to_nats.set(Fault::None);
    world.bus.status_where(KEY, |status| status["state"] == "ready").await;
    assert_eq!(starts(), [2, 3]);
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(site.leftovers(&world, id).await, [""; 0]);
}

#[tokio::test]
async fn an_ineligible_node_keeps_what_it_has_and_a_drain_stops_it() {
    if is_lacking() {
        return;
    }
    let world = World::with_consul().await;
    let site = Site::new(&world, "n1").await;
    let mut services = site.start(&world).await;
    let spec = |script| json!({"services": [{"name": "shop"}], "tasks": [task("app", "exec", script)]});
    world.bus.apply_until(KEY, &spec("exec sleep 1h"), "ready").await;
    world.bus.apply_until("node.n1.agent", &json!({"eligible": false}), "ready").await;
    // The runner hears of that on a watch of its own, and its metrics show when.
    until("the runner to know", async || services.runner.get("/metrics").await.unwrap().1.contains("ineligible")).await;
    world.bus.apply_until("workload.n1.new", &spec("exec sleep 1h"), "NodeIneligible").await;
    world.bus.apply_until(KEY, &spec("exec sleep 2h"), "ready").await;
    assert!(!site.local("new", "app", "").exists());

    world.cli(&["node", "drain", "n1", "--wait"], "").await.exits(0);
    assert_eq!(world.bus.status(KEY).await.unwrap()["reason"], "NodeDraining");
    assert_eq!(
        (
            world.consul.service_ids().await,
            output(&format!("runc --root {}/workload/runc list --quiet", site.state.display()))
        ),
        (vec![], String::new())
    );
    world.bus.apply("node.n1.agent", &json!({})).await;
    for key in [KEY, "workload.n1.new"] {
        world.bus.status_where(key, |status| status["state"] == "ready").await;
    }

    // A part that nothing serves is named, and does not block the deletion for ever.
    let mut misspelt = spec("exec sleep 1h");
    misspelt["volumes"] = json!({"data": {"plugin": "dsik", "volume": "db"}});
    assert_has(
        &world.bus.apply_until("workload.n1.new", &misspelt, "stalled").await["hint"],
        "pillion serve csi controller",
    );
    world.cli(&["delete", "workload", "n1", "--all", "-y", "--wait"], "").await.exits(0);
    services.runner.stop().await;
}

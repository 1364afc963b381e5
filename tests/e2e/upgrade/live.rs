//! An upgrade with the earlier release's programs running, and both kinds side by side while changes go on.

use std::path::Path;

use futures::future::join_all;
use pillion_stack::docker::docker;
use pillion_tests::{Service, World, eventually, pillion, pillion_at, run};
use serde_json::{Value, json};

use super::installation::{Installation, start_all};
use super::{old_program, scene};
use crate::workloads::images::TOOLS;
use crate::workloads::site::Site;

fn sleeper(seconds: u16, service: &str) -> Value {
    let config = json!({"image": TOOLS, "command": "busybox", "args": ["sleep", seconds.to_string()]});
    json!({
        "network": {"mode": "bridge", "ports": {"web": {"to": 80}}}, "services": [{"name": service, "port": "web"}],
        "tasks": [{"name": "app", "driver": "docker", "config": config, "kill_timeout": "0s"}],
    })
}

async fn cli(installation: &Installation, program: Option<&Path>, arguments: &str, input: &Value) -> String {
    let mut command = program.map_or_else(pillion, pillion_at);
    command.args(arguments.split(' ')).env("NATS_URL", installation.world.nats.url());
    run(command, input.to_string().as_bytes()).await.exits(0).out
}

/// Changes one resource of each kind, moves a volume to the other node, and deletes what the last round made.
async fn change(installation: &Installation, program: Option<&Path>, round: u16) {
    let (port, nodes) = (7000 + round, ["n1", "n2"]);
    let resource = |key: &str, spec: Value| {
        let [kind, scope, name] = Vec::from_iter(key.splitn(3, '.'))[..] else { unreachable!("{key}") };
        json!({"kind": kind, "scope": scope, "name": name, "spec": spec})
    };
    let passing = |round: u16| {
        let name = format!("passing-{round}");
        let on_n1 = |kind: &str, spec| resource(&format!("{kind}.n1.{name}"), spec);
        [
            resource(&format!("claim.{}.dir.moving", nodes[usize::from(round % 2)]), json!({"volume": "moving"})),
            resource(&format!("ingress.dc1.{name}"), scene::ingress(8100, "http", &name)),
            resource(&format!("volume.dir.{name}"), scene::volume(&name, "single-node-writer")),
            on_n1("proxy", json!({"services": [{"name": name}]})),
            on_n1("image", json!({})),
        ]
    };
    if round > 0 {
        cli(installation, program, "delete -f - --wait", &json!(passing(round - 1))).await;
    }
    let lasting = [
        resource("image.n1.changing", json!({"versions": [format!("1.30.{round}")], "verify": "off"})),
        resource("proxy.n1.changing", scene::proxy("changing", port)),
        resource("ingress.dc1.changing", scene::ingress(port, ["http", "tcp"][usize::from(round % 2)], "front")),
        resource("volume.dir.moving", scene::volume("moving", "single-node-writer")),
        resource("workload.n1.changing", sleeper(port, "sleeper")),
    ];
    let all = Value::from_iter(lasting.into_iter().chain(passing(round)));
    cli(installation, program, "apply -f - --wait", &all).await;
    for reading in ["diff -f -", "get", "export claim", "services"] {
        cli(installation, program, reading, &all).await;
    }

    let (consul, bus) = (&installation.world.consul, &installation.world.bus);
    let is_passing = |name: &String| name.starts_with("passing-");
    let mounts = installation.mounts();
    let moving = mounts.iter().filter(|line| line.contains("/claims/dir.moving-"));
    let found = json!([
        consul.get("agent/services").await["changing"]["Port"],
        consul.get("config/ingress-gateway/changing").await["Listeners"][0]["Port"],
        Vec::from_iter(consul.service_ids().await.into_iter().chain(consul.gateway_names().await).filter(is_passing)),
        Vec::from_iter(moving.map(|line| u16::from(line.contains("/root-n2/")))),
        bus.status("image.n1.changing").await.unwrap()["result"]["version"],
        containers(&bus.status("workload.n1.changing").await.unwrap(), "{{.Command}}")
            .await
            .contains(&port.to_string()),
    ]);
    let name = format!("passing-{round}");
    assert_eq!(found, json!([port, port, [name, name], [round % 2], format!("1.30.{round}"), true]));
}

async fn containers(status: &Value, format: &str) -> String {
    let filter = format!("label=pillion.group={}", status["result"]["id"].as_str().unwrap());
    docker(&["ps", "--no-trunc", "--filter", &filter, "--format", format]).await.unwrap()
}

/// Of the resources that do not change.
async fn traces(installation: &Installation) -> Value {
    let is_changing = |text: &str| ["changing", "passing", "moving", "front"].iter().any(|word| text.contains(word));
    let mut writes = installation.consul_writes();
    writes.retain(|(line, body)| !is_changing(&format!("{line}{body}")));
    json!({
        "writes to Consul": writes,
        "writes to Nomad": installation.nomad.writes(),
        "downloads": installation.layer_downloads(),
        "mounts": Vec::from_iter(installation.mounts().into_iter().filter(|line| !is_changing(line))),
        "containers": containers(&installation.world.bus.status("workload.n1.boxed").await.unwrap(), "{{.ID}}").await,
        "task": std::fs::read_to_string(installation.path("state-n1/workload/groups/shop/tasks/app/bundle/task.pid")).unwrap(),
    })
}

/// Stops the replicas that lead, and starts them again once the others do.
async fn hand_over(from: &mut [Service], to: &[Service]) {
    join_all(from.iter_mut().zip(to).map(async |(from, to)| {
        from.stop().await;
        to.passes(2).await;
        from.start();
        from.ready().await;
    }))
    .await;
}

#[tokio::test]
#[ignore = "it needs root, Docker and an earlier release's build: just upgrade COMMIT"]
async fn old_and_new_programs_work_side_by_side() {
    let (old, world) = (old_program(), World::new().await);
    let (old, root) = (Some(old.as_path()), world.directory().to_owned());
    let installation = Installation::start(world, &root).await;
    let site = Site::new(&installation.world, "n1").await;
    let _plugins = installation.plugins(old).await;
    let runner = installation.completed(site.runner(&installation.world));
    let mut n1 = Vec::from_iter(installation.node_services().into_iter().chain([runner]));
    let mut n2 = [installation.csi_node("n2")];
    let mut replicas = ["old", "new"].map(|name| installation.cluster_services(name));
    for services in [&mut n1[..], &mut n2, &mut replicas[0]] {
        start_all(services, old).await;
    }
    scene::set_up(&installation).await;
    installation.world.bus.apply_until("workload.n1.boxed", &sleeper(60_000, "boxed"), "ready").await;
    let (statuses, before) = (installation.statuses().await, traces(&installation).await);

    let mut rounds = 0..;
    let mut go_on = async |stage: &str, is_n1_new: bool| {
        for program in [old, None] {
            change(&installation, program, rounds.next().unwrap()).await;
        }
        eventually(stage, async || {
            let now = installation.statuses().await;
            let mut all = statuses.iter().filter(|(_, status)| is_n1_new || status["kind"] != "proxy");
            all.try_for_each(|(key, status)| scene::check_upgraded(key, status, &now[key]))
        })
        .await;
        assert_eq!(traces(&installation).await, before, "{stage}");
        println!("{stage}: all is as it should be, under both commands");
    };
    go_on("all old", false).await;

    let [old_replicas, new_replicas] = &mut replicas;
    start_all(new_replicas, None).await;
    hand_over(old_replicas, new_replicas).await;
    go_on("new replicas lead old nodes", false).await;
    hand_over(new_replicas, old_replicas).await;
    go_on("old replicas lead again", false).await;
    start_all(&mut n1, None).await;
    go_on("old replicas lead a new node and an old one", true).await;
    hand_over(old_replicas, new_replicas).await;
    go_on("new replicas lead a new node and an old one", true).await;
    start_all(&mut n2, None).await;
    hand_over(new_replicas, old_replicas).await;
    go_on("old replicas lead new nodes", true).await;
    start_all(old_replicas, None).await;
    go_on("all new", true).await;

    for replica in &mut replicas {
        replica[3].stop().await;
    }
    installation.remove_all().await;
}

//! Making a release's fixture, and opening them all.
//!
//! What is stored holds paths and addresses, and hashes of them. So both run in namespaces of their own, where those
//! are always the same.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use futures::future::join_all;
use pillion_local::provision::{CONSUL, Dependency, NATS_OLDEST, NOMAD, REGISTRY};
use pillion_tests::{FaultProxy, NomadAgent, Service, World, assert_has, eventually, program, skip_unless, usual_nats};
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use super::archive::pack;
use super::installation::{Installation, start_all, stop_all, surroundings};
use super::stores::Fixture;
use super::{old_program, scene};
use crate::repository;

const ROOT: &str = "/run/pillion-fixture";
/// Names the fixture, inside the namespaces.
const INSIDE: &str = "PILLION_TEST_FIXTURE";

/// Runs the calling test again, for one fixture. Whatever it starts or mounts ends with it.
fn run_inside(fixture: &Path) {
    // There is no network in there.
    [usual_nats(), NATS_OLDEST, CONSUL, NOMAD, REGISTRY].iter().for_each(|part| drop(program(part)));
    let mut test = Command::new("unshare");
    test.args(["--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]).env(INSIDE, fixture);
    test.arg(std::env::current_exe().unwrap()).args([
        "--include-ignored",
        "--exact",
        std::thread::current().name().unwrap(),
    ]);
    let output = test.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}:\n{said}", fixture.display());
    assert_has(said, " 1 passed");
}

async fn settle_inside(nats: &Dependency) -> Installation {
    assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    rustix::system::sethostname(b"n1").unwrap();
    std::fs::create_dir_all(ROOT).unwrap();
    mount("tmpfs", ROOT, "tmpfs", MountFlags::empty(), c"").unwrap();
    let mut world = World::on(nats).await;
    world.agent.config["ports"]["grpc"] = 8502.into();
    let mut installation = Installation::start(world, ROOT.as_ref()).await;
    installation.registry.proxy = FaultProxy::tcp_at(5000, installation.registry.direct().parse().unwrap()).await;
    installation
}

/// Those of the nodes, and those of the cluster.
fn services(installation: &Installation) -> (Vec<Service>, [Service; 4]) {
    let more = [installation.plain_runner(), installation.csi_node("n2")];
    (installation.node_services().into_iter().chain(more).collect(), installation.cluster_services("a"))
}

#[tokio::test]
#[ignore = "it writes tests/fixtures: just fixtures COMMIT"]
async fn make() {
    let Some(fixture) = std::env::var_os(INSIDE).map(|path| Fixture(path.into())) else {
        return run_inside(&repository("tests/fixtures").join(std::env::var("PILLION_RELEASE").unwrap()));
    };
    // Newer servers read this one's store.
    let (old, mut installation) = (old_program(), settle_inside(&NATS_OLDEST).await);
    let (_plugins, (mut nodes, mut cluster)) = (installation.plugins(Some(&old)).await, services(&installation));
    start_all(&mut nodes, Some(&old)).await;
    start_all(&mut cluster, Some(&old)).await;
    scene::set_up(&installation).await;
    more_passes(&nodes, &cluster).await;
    stop_all(&mut cluster).await;
    stop_all(&mut nodes).await;
    fixture.save(&mut installation).await;

    // The task's cgroup would outlast the namespaces.
    start_all(&mut nodes, Some(&old)).await;
    start_all(&mut cluster[..3], Some(&old)).await;
    installation.remove_all().await;
}

/// Several over each resource. A CSI node makes none: the controller's sweeps are among its own.
async fn more_passes(nodes: &[Service], cluster: &[Service]) {
    let [agent, bootstrap, _, runner, _] = nodes else { unreachable!("see `services`") };
    let counts = [(agent, 3), (bootstrap, 30), (runner, 3)].into_iter().chain(cluster.iter().zip([12, 8, 30, 3]));
    join_all(counts.map(|(service, count)| service.passes(count))).await;
}

/// What only a change by the services could make differ.
async fn traces(installation: &Installation) -> BTreeMap<&'static str, Value> {
    let consul = &installation.world.consul;
    BTreeMap::from([
        ("messages", installation.world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take()),
        ("writes to Consul", json!(installation.consul_writes())),
        ("services", consul.get("agent/services").await),
        ("writes to Nomad", installation.nomad.writes().into()),
        ("downloads", installation.layer_downloads().into()),
        ("mounts", installation.mounts().into()),
        ("bootstraps", pack(installation.path("proxies").as_ref(), |_| true).into()),
    ])
}

/// The specs that the release accepted are the first entries of a history that it did not have.
async fn roll_back_each_kind(world: &World) {
    let cli = async |line: String| world.cli(&Vec::from_iter(line.split(' ')), "").await;
    assert_has(cli("rollback proxy n1 web".into()).await.exits(1).err, "pillion setup");
    cli("setup".into()).await.exits(0);
    for (name, change, outcome) in [
        ("node n1 agent", json!({"meta": {"rack": "r8"}}), "ready"),
        ("image n1 envoy", json!({"verify": "off"}), "ready"),
        ("proxy n1 web", scene::proxy("web", 8090), "ready"),
        ("ingress dc1 edge", scene::ingress(8090, "http", "api"), "ready"),
        ("volume dir media", scene::volume("another", "single-node-writer"), "rejected"),
        ("claim n1 dir.db", json!({"volmue": "db"}), "rejected"),
        ("workload n1 shop", json!({"tasks": 1}), "rejected"),
    ] {
        let newest = async || cli(format!("history {name} -o json")).await.exits(0).json()[0].take();
        let before = newest().await;
        world.bus.apply_until(&name.replace(' ', "."), &change, outcome).await;
        cli(format!("rollback {name} --wait")).await.exits(0);
        let after = newest().await;
        assert_eq!([&after["spec"], &after["labels"]], [&before["spec"], &json!({"team": "shop"})], "{name}");
    }
    // The release had rejected this one's last message, so only its record had the good spec.
    eventually("the spec in force", async || {
        let run = cli("rollback ingress dc1 inner --wait".into()).await;
        if run.code == Some(0) { Ok(()) } else { Err(run) }
    })
    .await;
}

#[tokio::test]
async fn what_each_release_stored_opens_whole_and_can_be_deleted() {
    let Some(fixture) = std::env::var_os(INSIDE).map(|path| Fixture(path.into())) else {
        for release in std::fs::read_dir(repository("tests/fixtures")).unwrap() {
            let fixture = Fixture(release.unwrap().path());
            if !NomadAgent::is_lacking()
                && !skip_unless(fixture.surroundings() == surroundings(), &fixture.surroundings())
            {
                run_inside(&fixture.0);
            }
        }
        return;
    };
    let mut installation = settle_inside(&usual_nats()).await;
    fixture.load(&mut installation).await;
    let stored = fixture.statuses();
    assert_eq!(json!(installation.statuses().await), json!(stored));
    // A task runs for as long as its shim holds this lock. The test stands in for the shim.
    let task = File::open(installation.path("state-n1/workload/groups/shop/tasks/app/bundle/lock")).unwrap();
    task.lock().unwrap();

    let (before, heard) = (traces(&installation).await, installation.world.bus.listen().await);
    let (plugins, (mut nodes, mut cluster)) = (installation.plugins(None).await, services(&installation));
    start_all(&mut nodes, None).await;
    start_all(&mut cluster, None).await;
    more_passes(&nodes, &cluster).await;
    eventually("the statuses", async || {
        let now = installation.statuses().await;
        assert!(now.keys().eq(stored.keys()), "{:?}", now.keys());
        // With no digest it is still the first release's own word.
        let is_unanswered = |status: &&Value| status["digest"].is_null() && status["state"] != "deleted";
        now.values().find(is_unanswered).map_or(Ok(()), |status| Err(format!("nothing has answered {status}")))?;
        stored.iter().try_for_each(|(key, status)| scene::check_upgraded(key, status, &now[key]))
    })
    .await;
    // Nor was any of them otherwise in between.
    for status in heard.all() {
        let key = ["kind", "scope", "name"].map(|part| status[part].as_str().unwrap()).join(".");
        scene::check_upgraded(&key, &stored[&key], &status).unwrap();
    }
    for (what, now) in traces(&installation).await {
        assert_eq!(now, before[what], "{what}");
    }
    // A mount's id can be given out again.
    let effects = || plugins.iter().map(|plugin| plugin.log().matches("changed=true").count()).sum::<usize>();
    assert_eq!(effects(), 0);

    roll_back_each_kind(&installation.world).await;

    task.unlock().unwrap();
    cluster[3].stop().await;
    installation.remove_all().await;
    assert!(effects() > 0);
}

//! Starting a sidecar, beside `consul services register` and `consul connect envoy -bootstrap`.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use pillion_local::command;
use pillion_tests::failures::Trial;
use pillion_tests::{World, run};
use serde_json::json;

use crate::{Report, built, median, serving, time_until};

const ROUNDS: usize = 51;

/// Runs one program and prints what it took. A child's peak memory starts at its parent's, so this parent is a new and small process.
pub(crate) fn measure(program: &str, arguments: &[String]) -> ExitCode {
    let began = Instant::now();
    assert!(Command::new(program).args(arguments).stdout(Stdio::null()).status().unwrap().success());
    let (wall, used) = (began.elapsed(), getrusage(UsageWho::RUSAGE_CHILDREN).unwrap());
    let cpu = (used.user_time() + used.system_time()).num_microseconds();
    println!("{}", json!([wall.as_secs_f64() * 1000.0, cpu as f64 / 1000.0, used.max_rss() as f64 / 1024.0]));
    ExitCode::SUCCESS
}

/// Wall time and CPU time in ms, and peak memory in MiB.
async fn cost(world: &World, program: &Path, arguments: &str) -> [f64; 3] {
    let mut measured = command(built("pillion-bench"));
    measured.arg("measure").arg(program).args(arguments.split(' ')).current_dir(world.directory());
    measured.env("CONSUL_HTTP_ADDR", world.consul.address.to_string()).env("CHECKPOINT_DISABLE", "1");
    serde_json::from_value(run(measured, b"").await.exits(0).json()).unwrap()
}

pub(crate) async fn beside_consul(report: &mut Report) {
    let world = World::with_consul().await;
    let _runner = serving(&world, "pillion-bootstrap", &[]).await;
    let service = json!({"name": "web", "port": 8080, "connect": {"sidecar_service": {}}});
    world.write("service.json", json!({"service": service}).to_string());
    let deregister = async || world.consul.put("agent/service/deregister/web", &json!({})).await;

    // The three take turns, and each starts with the service not registered.
    let (mut theirs, mut once, mut published) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let a = cost(&world, &world.agent.program, "services register service.json").await;
        let b = cost(&world, &world.agent.program, "connect envoy -bootstrap -sidecar-for web").await;
        theirs.push([a[0] + b[0], a[1] + b[1], a[2].max(b[2])]);
        deregister().await;
        once.push(cost(&world, &built("pillion-bootstrap"), "once service.json").await);
        deregister().await;

        published.push(time_until(&world, "proxy.n1.web", &json!({"spec": {"services": [service]}}), "ready").await);
        world.bus.delete_and_wait("proxy.n1.web").await;
    }
    let column = |all: &[[f64; 3]], at: usize| median(all.iter().map(|cost| cost[at]).collect());
    for (at, (what, unit, least)) in
        [("time", "ms", 10.0), ("CPU time", "ms", 20.0), ("peak memory", "MiB", 5.0)].into_iter().enumerate()
    {
        let (ours, theirs) = (column(&once, at), column(&theirs, at));
        report.gain(&format!("once, {what}: {ours:.1} {unit}, consul {theirs:.1} {unit}"), theirs / ours, "x", least);
    }
    let (ours, theirs) = (median(published), column(&theirs, 0));
    report.gain(&format!("publish to ready: {ours:.1} ms, consul {theirs:.1} ms"), theirs / ours, "x", 5.0);
}

pub(crate) async fn reasons(report: &mut Report) {
    /// Consul itself holds the registration for 7 s.
    const HELD: &str = "no leader";
    let mut trial = Trial::default();
    trial.tokens().await;
    trial.agent().await;
    trial.no_leader().await;
    trial.client_agents().await;
    trial.client_agents_with_acls().await;
    trial.connections().await;
    trial.certificates().await;
    trial.ports().await;
    for (what, took) in trial.timings {
        report.figure(&format!("publish to reason: {what}"), took.as_secs_f64(), "s", (what != HELD).then_some(1.0));
    }
}

//! `get`, and an `apply` with nothing to change, beside a program that only replays the same stream.

use std::process::Stdio;
use std::time::Instant;

use pillion_local::command;
use pillion_tests::{World, until};

use crate::{Report, built, median, serving};

const RESOURCES: usize = 10_000;

fn resource(index: usize) -> String {
    let (scope, name) = (index % 200, index / 200);
    format!(
        "---\nkind: image\nscope: node-{scope}\nname: envoy-{name}\nlabels:\n  repo: shop\n\
         spec:\n  platform: linux/arm64\n  versions: [1.30.0, 1.29.7]\n  verify: 'off'\n"
    )
}

/// From its start to its end, in ms.
fn timed(world: &World, program: &str, arguments: &[&str]) -> f64 {
    let mut command = command(built(program));
    command.args(arguments).env("NATS_URL", world.nats.url()).current_dir(world.directory()).stdout(Stdio::null());
    let began = Instant::now();
    assert!(command.status().unwrap().success());
    began.elapsed().as_secs_f64() * 1000.0
}

pub(crate) async fn run(report: &mut Report) {
    let world = World::new().await;
    let mut resolver = serving(&world, "pillion-resolver", &[]).await;
    world.write("fleet.yaml", (0..RESOURCES).map(resource).collect::<String>());
    timed(&world, "pillion", &["apply", "-f", "fleet.yaml"]);
    until("every status", async || world.bus.stream("KV_pillion_status").await["state"]["messages"] == RESOURCES).await;
    resolver.stop().await;
    world.write("fleet.json", world.cli(&["export", "-o", "json"], "").await.exits(0).out);

    let sent = world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take();
    for (what, arguments, stream) in [
        ("get", &["get"][..], "KV_pillion_status"),
        ("apply of unchanged YAML", &["apply", "-f", "fleet.yaml"], "PILLION_DESIRED"),
        ("apply of unchanged JSON", &["apply", "-f", "fleet.json"], "PILLION_DESIRED"),
    ] {
        let turn = |_| (timed(&world, "pillion", arguments), timed(&world, "pillion-bench", &["replay", stream]));
        let (ours, bare) = (0..11).map(turn).unzip();
        let (ours, bare) = (median(ours), median(bare));
        report.figure(&format!("10,000 resources: {what}"), ours, "ms", None);
        report.figure("10,000 resources: a bare replay", bare, "ms", None);
        report.figure(&format!("10,000 resources: {what}, ratio"), ours / bare, "x", Some(3.0));
    }
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"], sent, "an apply sent something");
}

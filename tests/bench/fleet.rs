//! Times `get` beside a program that only replays the same stream, `status`, and an `apply` with nothing to change.

use pillion_tests::{World, until};

use crate::{Report, median, serving, timed};

const RESOURCES: usize = 10_000;
const TURNS: usize = 11;

fn resource(index: usize) -> String {
    let (scope, name) = (index % 200, index / 200);
    format!(
        "---\nkind: image\nscope: node-{scope}\nname: envoy-{name}\nlabels:\n  repo: shop\n\
         spec:\n  platform: linux/arm64\n  versions: [1.30.0, 1.29.7]\n  verify: 'off'\n"
    )
}

pub(crate) async fn run(report: &mut Report) {
    let world = World::new().await;
    let _resolver = serving(&world, "pillion-resolver", &[]).await;
    world.write("fleet.yaml", (0..RESOURCES).map(resource).collect::<String>());
    timed(&world, "pillion", &["apply", "-f", "fleet.yaml"]);
    until("every status", async || world.bus.stream("KV_pillion_status").await["state"]["messages"] == RESOURCES).await;
    world.write("fleet.json", world.cli(&["export", "-o", "json"], "").await.exits(0).out);

    let replay = ["replay", "KV_pillion_status"];
    let turn = |_| (timed(&world, "pillion", &["get"]), timed(&world, "pillion-bench", &replay));
    let (ours, bare) = (0..TURNS).map(turn).unzip();
    let (ours, bare) = (median(ours), median(bare));
    report.figure(&format!("10,000 resources, get: {ours:.0} ms, bare {bare:.0} ms"), ours / bare, "x", Some(3.0));

    let times = (0..TURNS).map(|_| timed(&world, "pillion", &["status"])).collect();
    report.figure("10,000 resources, status", median(times), "ms", Some(1000.0));

    let sent = world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take();
    for (format, file) in [("YAML", "fleet.yaml"), ("JSON", "fleet.json")] {
        let times = (0..TURNS).map(|_| timed(&world, "pillion", &["apply", "-f", file])).collect();
        report.figure(&format!("10,000 resources, apply of unchanged {format}"), median(times), "ms", Some(1000.0));
    }
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"], sent, "an apply sent something");
}

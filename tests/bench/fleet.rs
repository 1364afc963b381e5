//! `get`, and an `apply` with nothing to change, beside a program that only replays the same stream.

use pillion_tests::{World, until};

use crate::{Report, median, serving, timed};

const RESOURCES: usize = 10_000;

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

    let sent = world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"].take();
    for (what, arguments, stream) in [
        ("get", &["get"][..], "KV_pillion_status"),
        ("apply of unchanged YAML", &["apply", "-f", "fleet.yaml"], "PILLION_DESIRED"),
        ("apply of unchanged JSON", &["apply", "-f", "fleet.json"], "PILLION_DESIRED"),
    ] {
        let turn = |_| (timed(&world, "pillion", arguments), timed(&world, "pillion-bench", &["replay", stream]));
        let (ours, bare) = (0..11).map(turn).unzip();
        let (ours, bare) = (median(ours), median(bare));
        report.figure(
            &format!("10,000 resources, {what}: {ours:.0} ms, bare {bare:.0} ms"),
            ours / bare,
            "x",
            Some(3.0),
        );
    }
    assert_eq!(world.bus.stream("PILLION_DESIRED").await["state"]["last_seq"], sent, "an apply sent something");
}

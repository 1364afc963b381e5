//! What a node's CSI service spends on 100 claims and on 1,000, with the directory plugin's real mounts.

use std::time::Duration;

use futures::StreamExt;
use pillion_tests::World;
use serde_json::{Value, json};

use crate::limits::default_of;
use crate::usage::{cpu_seconds, peak_mib};
use crate::{Report, launch_plugin, median, serving};

const TURNS: usize = 3;
/// The claims stay for two sweeps.
const RESYNC: Duration = Duration::from_secs(10);

async fn reach_all(world: &World, count: usize, resource: impl Fn(usize) -> (String, Value)) {
    let send = async |(key, spec): (String, Value)| (world.bus.apply(&key, &spec).await, key);
    let sent: Vec<_> = futures::stream::iter(0..count).map(resource).map(send).buffered(64).collect().await;
    for (generation, key) in sent {
        world.bus.reaches(&key, generation, "ready").await;
    }
}

/// Gives the CPU time in seconds and the peak memory in MiB, of the node's service and then of the controller.
async fn measure(count: usize) -> [f64; 4] {
    let world = World::new().await;
    let ((plugin, flag), resync) = (launch_plugin(&world), format!("{}s", RESYNC.as_secs()));
    let node = serving(&world, "pillion-csi", &["node", "--plugin", &flag, "--resync", &resync]).await;
    let controller = serving(&world, "pillion-csi", &["controller", "--plugin", &flag, "--resync", &resync]).await;
    assert!(plugin.log().contains("as bind mounts"), "this benchmark needs root");
    let volume = |n| json!({"external_id": format!("v{n}"), "access_mode": "single-node-writer"});
    reach_all(&world, count, |n| (format!("volume.dir.v{n}"), volume(n))).await;
    let claim = |n, want| (format!("claim.n1.dir.c{n}"), json!({"volume": format!("v{n}"), "want": want}));
    reach_all(&world, count, |n| claim(n, "published")).await;
    tokio::time::sleep(2 * RESYNC).await;
    reach_all(&world, count, |n| claim(n, "released")).await;
    [cpu_seconds(&node), peak_mib(&node), cpu_seconds(&controller), peak_mib(&controller)]
}

async fn medians(count: usize) -> [f64; 4] {
    let turns: Vec<_> = futures::stream::iter(0..TURNS).then(|_| measure(count)).collect().await;
    std::array::from_fn(|index| median(turns.iter().map(|turn| turn[index]).collect()))
}

pub(crate) async fn run(report: &mut Report) {
    let (few, many) = (medians(100).await, medians(1000).await);
    for (at, name, variable) in [(0, "node", "CSI_NODE_MEMORY"), (2, "controller", "CSI_CONTROLLER_MEMORY")] {
        let [cpu, memory] = [at, at + 1].map(|index| (few[index], many[index]));
        report.figure(&format!("{name}: CPU time, {:.2} s to {:.2} s", cpu.0, cpu.1), cpu.1 / cpu.0, "x", Some(12.0));
        let what = format!("{name}: memory, {:.1} MiB to {:.1} MiB", memory.0, memory.1);
        report.figure(&what, memory.1 / memory.0, "x", Some(12.0));
        report.figure(&format!("{name}: peak with 1,000 claims"), memory.1, "MiB", Some(default_of(variable)));
    }
}

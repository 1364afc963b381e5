//! The workload runner with 100 groups, beside its default limits. It needs root and runc.

use std::time::{Duration, Instant};

use futures::future::join_all;
use pillion_tests::World;
use serde_json::json;

use crate::limits::default_of;
use crate::usage::{cpu_seconds, peak_mib};
use crate::{Report, serving};

const GROUPS: usize = 100;

pub(crate) async fn run(report: &mut Report) {
    let world = World::with_consul().await;
    let _others = (
        serving(&world, "pillion-node", &["--host-network", "default=127.0.0.1"]).await,
        serving(&world, "pillion-bootstrap", &[]).await,
    );
    let runner = serving(&world, "pillion-workload", &["--driver", "exec"]).await;
    let task =
        json!({"name": "app", "driver": "exec", "config": {"command": "sleep", "args": ["1h"]}, "kill_timeout": "0s"});
    let spec =
        json!({"network": {"ports": {"web": {}}}, "services": [{"name": "web", "port": "web"}], "tasks": [task]});
    let (keys, began) = (Vec::from_iter((0..GROUPS).map(|n| format!("workload.n1.g{n}"))), Instant::now());
    let generations = join_all(keys.iter().map(|key| world.bus.apply(key, &spec))).await;
    for (key, generation) in keys.iter().zip(generations) {
        world.bus.reaches(key, generation, "ready").await;
    }
    report.figure("100 groups: sent and ready", began.elapsed().as_secs_f64(), "s", None);
    tokio::time::sleep(Duration::from_secs(60)).await;
    let (peak, cpu) = (peak_mib(&runner), cpu_seconds(&runner));
    join_all(keys.iter().map(|key| world.bus.delete_and_wait(key))).await;
    report.figure(
        &format!("100 groups: half again of the peak, {peak:.1}"),
        peak * 1.5,
        "MiB",
        Some(default_of("WORKLOAD_MEMORY")),
    );
    report.figure("100 groups: CPU time", cpu, "s", Some(default_of("WORKLOAD_CPUS") * 60.0));
}

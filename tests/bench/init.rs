//! An init container's whole job, within a container's limits, onto a tmpfs.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use pillion_tests::{World, run as run_command, skip_unless};
use rustix::fs::{Advice, fadvise};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::json;

use crate::cgroup::Cgroup;
use crate::{Report, built};

const RUNS: usize = 200;
const MILLICORES: u64 = 50;
/// With too little memory, a run may not be killed, but evict and reread its own code over and over.
const SLOWEST: Duration = Duration::from_secs(5);

/// The exit code, or `None` if it was killed. `cold` is dropped from the page cache first, so the group pays for reading it.
async fn limited(world: &World, mib: u64, cold: Option<&Path>, program: &Path, arguments: &[&str]) -> Option<i32> {
    let (shared, group) = (world.path("shared"), Cgroup::new(mib, MILLICORES));
    mount("tmpfs", &shared, "tmpfs", MountFlags::empty(), None).unwrap();
    if let Some(file) = cold.map(|path| File::open(path).unwrap()) {
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    }
    let mut command = group.command(program);
    command.args(arguments).env("CONSUL_HTTP_ADDR", world.consul.address.to_string()).current_dir(world.directory());
    let code = run_command(command, b"").await.code;
    unmount(&shared, UnmountFlags::empty()).unwrap();
    code
}

pub(crate) async fn run(report: &mut Report) {
    if skip_unless(rustix::process::geteuid().is_root(), "root") {
        return;
    }
    let world = World::with_consul().await;
    let program = world.path("pillion-bootstrap");
    let size = fs::copy(built("pillion-bootstrap"), &program).unwrap();
    fs::create_dir(world.path("shared")).unwrap();
    world.write("service.hcl", r#"service { name = "web", port = 8080, connect { sidecar_service {} } }"#);
    let passes = async |mib: u64, runs: usize| {
        let mut passed = 0;
        for run in 0..runs {
            let arguments = ["once", "service.hcl", "--output", "shared/envoy.json", "--install", "shared"];
            let cold = (run % 2 == 0).then_some(program.as_path());
            let began = Instant::now();
            let code = limited(&world, mib, cold, &program, &arguments).await;
            world.consul.put("agent/service/deregister/web", &json!({})).await;
            if code != Some(0) || began.elapsed() > SLOWEST {
                break;
            }
            passed += 1;
        }
        passed
    };
    report.figure("init container: the binary", size as f64 / f64::from(1 << 20), "MiB", None);
    report.gain(
        "init container, 16 MiB, half of the runs cold: passed",
        passes(16, RUNS).await as f64,
        "",
        RUNS as f64,
    );
    let mut least = 16;
    while passes(least - 1, 10).await == 10 {
        least -= 1;
    }
    while least < 16 && passes(least, RUNS).await < RUNS {
        least += 1;
    }
    report.figure("init container: the smallest limit that passed as many", least as f64, "MiB", None);
    let copied = limited(&world, 25, None, "cp".as_ref(), &[world.agent.program.to_str().unwrap(), "shared"]).await;
    report.gain("copying consul there, 25 MiB: killed", f64::from(u8::from(copied.is_none())), "", 1.0);
}

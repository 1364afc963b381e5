//! `pillion dev` with a workload runner.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use pillion_local::provision::CNI_PLUGINS;
use pillion_local::{Process, Scratch, Signal};
use pillion_tests::{assert_has, eventually, pillion, program, run, until};
use serde_json::json;

use super::images::{self, REAL_ENVOY, TOOLS};
use super::site::{is_lacking, output};
use crate::dev::{dev, left_behind};
use crate::repository;

#[tokio::test]
async fn with_no_driver_it_says_at_once_what_a_workload_needs() {
    let scratch = Scratch::new("pillion-").unwrap();
    let mut command = dev(&scratch);
    command.arg(repository("examples/mesh"));
    assert_has(run(command, b"").await.exits(2).err, "as root, with `--driver docker`");
}

/// Writes the example with images that need no registry.
async fn write_example(path: &Path) {
    images::build(TOOLS).await;
    images::build(REAL_ENVOY).await;
    let example = pillion_files::File::open(&repository("examples/mesh/groups.yaml")).unwrap();
    let mut groups = Vec::from_iter(example.items().map(|item| item.value.clone()));
    for group in &mut groups {
        group["spec"]["tasks"][0]["config"]["image"] = TOOLS.into();
        group["spec"]["services"][0]["connect"]["sidecar_task"] = json!({"config": {"image": REAL_ENVOY}});
        group["spec"]["shutdown_delay"] = "0s".into();
    }
    std::fs::write(path, json!(groups).to_string()).unwrap();
}

#[tokio::test]
async fn with_a_driver_the_mesh_example_serves_behind_a_closed_nats_and_leaves_nothing() {
    if is_lacking() {
        return;
    }
    let scratch = Scratch::new("pillion-").unwrap();
    let file = scratch.path().join("groups.json");
    write_example(&file).await;
    let mut command = dev(&scratch);
    command.arg(file).args(["--driver", "docker"]).env("CNI_PATH", program(&CNI_PLUGINS));
    let mut running = Process::start("dev", command, scratch.path()).unwrap();
    let log = eventually("the example", async || {
        running.check().unwrap();
        if running.log().contains("Ctrl-C") { Ok(running.log()) } else { Err(running.log()) }
    })
    .await;
    let exported = |name: &str| {
        log.lines().find_map(|line| line.strip_prefix(&format!("export {name}="))).unwrap().trim_matches('\'')
    };
    let as_exported = async |arguments: &[&str]| {
        let mut command = pillion();
        command
            .args(arguments)
            .envs(["NATS_URL", "PILLION_NODE", "PILLION_STATE_DIR"].map(|name| (name, exported(name))));
        run(command, b"").await
    };
    eventually("a page", async || {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        let logs = as_exported(&["serve", "workload", "logs", "visitor", "client"]).await;
        if logs.out.contains("soup") { Ok(()) } else { Err(logs) }
    })
    .await;

    let (login, address) = exported("NATS_URL").split_once('@').unwrap();
    assert_has(as_exported(&["get", "--nats", address]).await.exits(1).err, "authorization violation");
    assert!(!output("ps -eww -o args").contains(login.rsplit(':').next().unwrap()));
    let directory = Path::new(exported("PILLION_STATE_DIR")).parent().unwrap();
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o077, 0);

    let statuses = as_exported(&["get", "workload", "-o", "json"]).await.exits(0).json();
    let mut names = Vec::from_iter([0, 1].map(|index| statuses[index]["result"]["id"].as_str().unwrap().to_owned()));
    names.push(format!("pillion{}", address.rsplit(':').next().unwrap()));
    running.signal(Signal::INT);
    until("it to end", async || running.exit_status().is_some()).await;
    assert_eq!((running.exit_status().unwrap().code(), left_behind(&scratch)), (Some(0), vec![]), "{}", running.log());
    let on_the_machine = ["docker ps --all", "iptables-save", "ip link"].map(output).concat();
    assert!(!names.iter().any(|name| on_the_machine.contains(name)), "{on_the_machine}");
}

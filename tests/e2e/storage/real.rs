//! Real plugins: the directory plugin, or the one whose command line is in `PILLION_TEST_CSI_PLUGIN`.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use pillion_local::Process;
use pillion_sys::mounts;
use pillion_tests::{Service, World, failpoints, path_in, pillion, skip_unless, skipped, until};
use serde_json::{Value, json};

use super::MIB;

const VOLUME: &str = "volume.real.v";
const PLUGIN: &str = "PILLION_TEST_CSI_PLUGIN";

/// `{endpoint}` and `{dir}` in the command line are filled in.
async fn start_plugin(world: &World, line: Option<String>, flags: &str) -> (Process, String) {
    let (socket, directory) = (world.path("csi.sock"), world.path("plugin"));
    let endpoint = format!("unix://{}", socket.display());
    fs::create_dir(&directory).unwrap();
    let (mut command, line) = match line {
        Some(line) => (pillion_local::command("env"), line),
        None => (pillion(), format!("serve csi-dir --data-dir {{dir}} {flags}")),
    };
    let fill = |word: &str| word.replace("{endpoint}", &endpoint).replace("{dir}", directory.to_str().unwrap());
    command.args(line.split_whitespace().map(fill)).env("CSI_ENDPOINT", &endpoint);
    let mut plugin = Process::start("plugin", command, world.directory()).unwrap();
    plugin.wait_until(async || tokio::net::UnixStream::connect(&socket).await.is_ok()).await.unwrap();
    (plugin, endpoint)
}

/// A controller and two nodes, all on one process of the plugin.
struct Site {
    services: [Service; 3],
    /// These services are killed at this failpoint of each change.
    doomed: (std::ops::Range<usize>, u32),
    kills: usize,
    _plugin: Process,
    world: World,
}

impl Site {
    async fn start() -> Self {
        let world = World::new().await;
        let (_plugin, endpoint) = start_plugin(&world, std::env::var(PLUGIN).ok(), "--strict").await;
        let service = |name: &str, role| {
            let service = world.service(name, &["csi", role]).with("PILLION_PLUGIN", format!("real={endpoint}"));
            service.with("PILLION_NODE", name).with("PILLION_STATE_DIR", world.path(name).display()).up()
        };
        let services =
            futures::join!(service("controller", "controller"), service("n1", "node"), service("n2", "node")).into();
        Self { services, doomed: (0..0, 0), kills: 0, _plugin, world }
    }

    /// Applies the spec, or else deletes the resource, and starts each service again that dies over it.
    async fn reach(&mut self, key: &str, spec: Option<Value>) -> Value {
        let (bus, (victims, failpoint)) = (&self.world.bus, self.doomed.clone());
        for victim in &mut self.services[victims] {
            victim.kill();
            bus.expire_leases().await;
            victim.start_doomed(failpoint);
        }
        let sent = bus.post(key, spec.as_ref()).await;
        let state = if spec.is_some() { "ready" } else { "deleted" };
        until(state, async || {
            for service in &mut self.services {
                if service.has_ended() {
                    self.kills += 1;
                    bus.expire_leases().await;
                    service.start();
                }
            }
            bus.status(key)
                .await
                .is_ok_and(|status| status["generation"] == sent.generation && status["state"] == state)
        })
        .await;
        bus.status(key).await.unwrap()
    }

    /// Counts the volumes in the plugin's directory, and the mounts and directories on the nodes.
    fn traces(&self, id: &str) -> [usize; 3] {
        let names = |path: PathBuf| fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
        let is_volume = |path: &PathBuf| path.file_name().unwrap().len() == id.len();
        let in_plugin =
            names(self.world.path("plugin")).chain(names(self.world.path("plugin/volumes"))).filter(is_volume);
        let places =
            ["n1", "n2"].iter().flat_map(|node| names(self.world.path(&format!("{node}/csi-node/volumes/real"))));
        [in_plugin.count(), mounts::under(self.world.directory()).unwrap().len(), places.flat_map(names).count()]
    }

    async fn live_a_life(&mut self, mode: &str) {
        let volume = |capacity| {
            let create = json!({"capacity": capacity});
            Some(
                json!({"create": create, "access_mode": "single-node-writer", "attachment_mode": mode, "on_delete": "destroy"}),
            )
        };
        let file = |target: &Path| if mode == "block-device" { target.to_owned() } else { target.join("table") };
        let (claim, rows) = (Some(json!({"volume": "v"})), format!("{:016x}", fastrand::u64(..)));
        let id = self.reach(VOLUME, volume("16MiB")).await["result"]["external_id"].as_str().unwrap().to_owned();

        let first = file(&path_in(&self.reach("claim.n1.real.app", claim.clone()).await));
        let mut writer = fs::File::options().write(true).create(true).truncate(false).open(&first).unwrap();
        writer.write_all(rows.as_bytes()).and_then(|()| writer.sync_all()).unwrap();
        drop(writer);
        let grown = self.reach(VOLUME, volume("32MiB")).await;
        assert_eq!(
            [&grown["result"]["capacity_bytes"], &grown["result"]["external_id"]],
            [&json!(32 * MIB), &json!(id)]
        );
        self.reach("claim.n1.real.app", None).await;
        assert_eq!(self.traces(&id), [1, 0, 0]);

        let (second, mut found) = (file(&path_in(&self.reach("claim.n2.real.app", claim).await)), String::new());
        fs::File::open(&second).unwrap().take(16).read_to_string(&mut found).unwrap();
        assert_eq!((found, second.starts_with(self.world.path("n2"))), (rows, true));
        self.reach("claim.n2.real.app", None).await;
        self.reach(VOLUME, None).await;
        assert_eq!(self.traces(&id), [0, 0, 0]);
    }
}

/// Goes through a life once for each failpoint, until no change is long enough to reach the next.
async fn with_a_kill_at_every_step(victims: std::ops::Range<usize>, mode: &str) {
    let mut site = Site::start().await;
    for failpoint in failpoints(3) {
        let kills = site.kills;
        site.doomed = (victims.clone(), failpoint);
        site.live_a_life(mode).await;
        if site.kills == kills {
            println!("{kills} kills, before failpoint {failpoint}");
            return assert!(kills >= 3);
        }
    }
}

fn lacks_devices() -> bool {
    let has_plugin = std::env::var(PLUGIN).is_ok();
    if !has_plugin {
        skipped(&format!("a plugin with block devices in {PLUGIN}"));
    }
    !has_plugin || skip_unless(rustix::process::geteuid().is_root(), "root, for loop devices")
}

#[tokio::test]
async fn a_file_system_is_made_grown_moved_and_destroyed_whenever_the_controller_is_killed() {
    with_a_kill_at_every_step(0..1, "file-system").await;
}

#[tokio::test]
async fn a_file_system_is_made_grown_moved_and_destroyed_whenever_a_node_is_killed() {
    with_a_kill_at_every_step(1..3, "file-system").await;
}

#[tokio::test]
async fn so_is_a_block_device_whenever_the_controller_is_killed() {
    if !lacks_devices() {
        with_a_kill_at_every_step(0..1, "block-device").await;
    }
}

#[tokio::test]
async fn so_is_a_block_device_whenever_a_node_is_killed() {
    if !lacks_devices() {
        with_a_kill_at_every_step(1..3, "block-device").await;
    }
}

#[tokio::test]
async fn a_read_only_claim_on_a_block_device_cannot_be_written_or_says_that_it_can() {
    if lacks_devices() {
        return;
    }
    let mut site = Site::start().await;
    let spec = json!({"create": {"capacity": "16MiB"}, "access_mode": "single-node-writer", "attachment_mode": "block-device", "on_delete": "destroy"});
    site.reach(VOLUME, Some(spec)).await;
    let status = site.reach("claim.n1.real.app", Some(json!({"volume": "v", "read_only": true}))).await;
    let is_writable = fs::write(path_in(&status), "x").is_ok();
    site.reach("claim.n1.real.app", None).await;
    site.reach(VOLUME, None).await;
    assert_eq!(status["warnings"][0]["reason"] == "NotReadOnly", is_writable, "{status}");
}

#[tokio::test]
async fn the_directory_plugin_passes_csi_sanity() {
    let Some(program) = std::env::var_os("PILLION_TEST_CSI_SANITY") else {
        return skipped("csi-test's csi-sanity in PILLION_TEST_CSI_SANITY");
    };
    for flags in ["--strict", "--strict --links"] {
        let world = World::new().await;
        let (_plugin, endpoint) = start_plugin(&world, None, flags).await;
        let mut sanity = pillion_local::command(&program);
        sanity
            .args(["--ginkgo.no-color", "--csi.endpoint", &endpoint])
            .arg("--csi.mountdir")
            .arg(world.path("targets"));
        sanity.arg("--csi.stagingdir").arg(world.path("staging"));
        let report = pillion_tests::run(sanity, b"").await.exits(0).out;
        println!("{}", report.lines().find(|line| line.contains(" Passed")).unwrap());
    }
}

//! A CSI controller and some nodes, on the fake plugin `disk`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::fake_csi::{Abilities, FakeCsi, Socket};
use crate::{FaultProxy, Service, World, skip_unless};

pub struct Machine {
    pub service: Service,
    pub to_nats: FaultProxy,
    pub socket: Option<Socket>,
}

/// Fields are dropped in this order, so the directory goes last.
pub struct Storage {
    pub controller: Service,
    pub nodes: BTreeMap<&'static str, Machine>,
    pub plugin: FakeCsi,
    pub controller_socket: Option<Socket>,
    pub world: World,
}

impl Storage {
    /// With the nodes `a` and `b`, and the single-writer volume `v`. `None` if the test has to be skipped.
    pub async fn start() -> Option<Self> {
        let storage = Self::with(Abilities::default(), &["a", "b"], "200ms").await?;
        storage.declare("v", "single-node-writer").await;
        Some(storage)
    }

    pub async fn with(abilities: Abilities, names: &[&'static str], resync: &str) -> Option<Self> {
        if skip_unless(!abilities.mounts || rustix::process::geteuid().is_root(), "root, for bind mounts") {
            return None;
        }
        let world = World::new().await;
        let plugin = FakeCsi::new(&world.path("data"), abilities);
        std::fs::create_dir(world.path("foreign")).unwrap();
        let mut nodes = BTreeMap::new();
        for &name in names {
            let to_nats = FaultProxy::tcp(world.nats.address()).await;
            world.write(&format!("{name}.boot"), "0");
            let inside = |file: &str| world.path(&format!("{name}.{file}")).display().to_string();
            let service = world
                .service(name, &["csi", "node", "--node", name, "--state-dir", &inside("state")])
                .with("NATS_URL", &to_nats.address)
                .with("PILLION_ROOT", inside("root"))
                .with("PILLION_PLUGIN", format!("disk=unix://{}", inside("sock")))
                .with("PILLION_EXISTING_ROOT", world.path("foreign").display())
                .with("PILLION_BOOT_ID_FILE", inside("boot"));
            let socket = Some(plugin.serve(inside("sock").as_ref(), name));
            nodes.insert(name, Machine { service: service.up().await, to_nats, socket });
        }
        let controller_socket = Some(plugin.serve(&world.path("controller.sock"), "controller"));
        let controller = Self::replica(&world, "controller").with("PILLION_RESYNC", resync).up().await;
        Some(Self { controller, nodes, plugin, controller_socket, world })
    }

    /// A controller, not yet started.
    pub fn replica(world: &World, name: &str) -> Service {
        let plugin = format!("disk=unix://{}", world.path("controller.sock").display());
        world.service(name, &["csi", "controller"]).with("PILLION_PLUGIN", plugin)
    }

    pub fn node(&mut self, name: &str) -> &mut Machine {
        self.nodes.get_mut(name).unwrap()
    }

    pub async fn declare(&self, volume: &str, access_mode: &str) {
        let spec = json!({"external_id": volume, "access_mode": access_mode});
        self.world.bus.apply_until(&format!("volume.disk.{volume}"), &spec, "ready").await;
    }

    /// Brings a claim to `ready`, and gives its path.
    pub async fn publish(&self, key: &str, volume: &str) -> PathBuf {
        path_in(&self.world.bus.apply_until(key, &json!({"volume": volume}), "ready").await)
    }

    pub fn power_off(&mut self, name: &str) {
        let machine = self.node(name);
        machine.service.kill();
        machine.socket = None;
        self.plugin.state().power_off(name);
    }

    /// Starts a machine that is off. The plugin there gives this id.
    pub async fn boot(&mut self, name: &str, node_id: &str) {
        self.world.write(&format!("{name}.boot"), fastrand::u64(1..).to_string());
        self.start_plugin(name, node_id);
        self.node(name).service.start();
        self.nodes[name].service.ready().await;
    }

    pub fn start_plugin(&mut self, name: &str, node_id: &str) {
        self.node(name).socket = Some(self.plugin.serve(&self.world.path(&format!("{name}.sock")), node_id));
    }

    /// The way to see that the sweep goes on doing nothing.
    pub async fn more_sweeps(&self, name: &str) {
        let (sweeps, before) = (|| self.nodes[name].to_nats.count("strays"), self.nodes[name].to_nats.count("strays"));
        crate::until("more sweeps", async || sweeps() >= before + 3).await;
    }

    /// Nothing is left, and the plugin has never been asked for anything unsafe.
    #[track_caller]
    pub fn assert_clean(&self) {
        let state = self.plugin.state();
        assert_eq!(state.violations, [""; 0]);
        assert!(state.is_empty(), "{:?} {:?}", state.attached, state.mounted);
        assert_eq!(pillion_sys::mounts::under(self.world.directory()).unwrap(), [""; 0].map(PathBuf::from));
    }
}

pub fn path_in(status: &Value) -> PathBuf {
    status["result"]["path"].as_str().unwrap().into()
}

/// Where a node puts a claim, under a plugin's part of its root.
pub fn target(root: &Path, claim: &str, volume_id: &str) -> PathBuf {
    root.join(format!("claims/{claim}-{}", &pillion_sys::sha256(volume_id.as_bytes())[..8]))
}

//! The CSI controller and nodes, on the directory plugin.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Form, Subject, expect};
use crate::{FaultProxy, Service, World, until};

/// One node's plugin, and the proxy in front of its socket.
pub struct CsiNode {
    pub plugin: Service,
    pub to_plugin: FaultProxy,
    name: String,
}

impl CsiNode {
    pub async fn start(world: &World, name: &str) -> Self {
        let socket = world.path(&format!("{name}.sock"));
        let mut plugin = world
            .service(&format!("plugin-{name}"), &["csi-dir", "--node-id", name, "--log-format", "json"])
            .with("CSI_ENDPOINT", format!("unix://{}", socket.display()))
            .with("PILLION_DATA_DIR", world.path("data").display());
        plugin.start();
        until("the plugin's socket", async || socket.exists()).await;
        Self {
            plugin,
            to_plugin: FaultProxy::unix(&world.path(&format!("{name}-proxy.sock")), socket),
            name: name.into(),
        }
    }

    fn with_plugin(&self, service: Service) -> Service {
        service.with("PILLION_PLUGIN", format!("dir=unix://{}", self.to_plugin.address))
    }

    /// A controller that uses this node's plugin.
    pub fn controller(&self, world: &World) -> Service {
        self.with_plugin(world.service("controller", &["csi", "controller"]))
    }

    pub fn service(&self, world: &World) -> Service {
        let root = world.path(&format!("root-{}", self.name));
        self.with_plugin(world.service(&format!("node-{}", self.name), &["csi", "node"]))
            .with("PILLION_NODE", &self.name)
            .with("PILLION_ROOT", root.display())
            .with("PILLION_STATE_DIR", world.path(&format!("state-{}", self.name)).display())
    }

    /// The plugin's own log of calls.
    pub fn calls(&self) -> Vec<Value> {
        self.plugin
            .log()
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["call"].is_string())
            .collect()
    }

    /// The calls that changed something.
    pub fn effects(&self) -> Vec<String> {
        self.calls()
            .iter()
            .filter(|call| call["changed"] == true)
            .map(|call| call["call"].as_str().unwrap().into())
            .collect()
    }
}

pub struct Csi {
    /// The controller, then the node's service.
    pub services: [Service; 2],
    pub node: CsiNode,
}

impl Csi {
    pub const VOLUME: &'static str = "volume.dir.db";

    pub fn volume() -> Value {
        json!({"external_id": "vol-1", "access_mode": "single-node-writer"})
    }

    /// A file that is in the volume from the start, and must stay.
    pub fn data(world: &World) -> PathBuf {
        world.path("data/volumes/vol-1/precious")
    }
}

impl Subject for Csi {
    const KEY: &'static str = "claim.n1.dir.app";
    const MISSPELT: (&'static str, &'static str) = ("read_only", "readonly");
    /// Attach, stage and publish.
    const CHANGES: usize = 3;

    async fn start(world: &mut World) -> Self {
        std::fs::create_dir_all(Self::data(world).parent().unwrap()).unwrap();
        std::fs::write(Self::data(world), "rows").unwrap();
        let node = CsiNode::start(world, "n1").await;
        let services = futures::join!(node.controller(world).up(), node.service(world).up()).into();
        world.bus.apply_until(Self::VOLUME, &Self::volume(), "ready").await;
        Self { services, node }
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.services
    }

    fn spec(form: Form) -> Value {
        json!({"volume": "db", "want": if form == Form::First { "published" } else { "released" }})
    }

    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        let published = form == Some(Form::First);
        let entries = |path| std::fs::read_dir(world.path(path)).map_or(0, Iterator::count);
        let target = crate::target(&world.path("root-n1/dir"), "dir.app", "vol-1");
        let read = |path| std::fs::read_to_string(path).ok();
        expect("the data", read(Self::data(world)).as_deref(), Some("rows"))?;
        expect("the data at the target", read(target.join("precious")).is_some(), published)?;
        let places = ["data/attached/vol-1", "root-n1/dir/staging", "root-n1/dir/claims"].map(entries);
        expect("attachments, staging directories and targets", places, [published.into(); 3])?;
        // Judged from the plugin's own log: each effect goes one layer up or down, and none is refused.
        let mut depth: usize = 0;
        for effect in self.node.effects() {
            depth = match (depth, effect.as_str()) {
                (0, "attach") | (1, "stage") | (2, "publish") => depth + 1,
                (1, "detach") | (2, "unstage") | (3, "unpublish") => depth - 1,
                _ => return Err(format!("{effect} came out of order: {:?}", self.node.effects())),
            };
        }
        expect("failed calls", self.node.calls().iter().find(|call| call["error"].is_string()), None)
    }

    fn changes(&self, _: &World) -> usize {
        self.node.calls().len()
    }
}

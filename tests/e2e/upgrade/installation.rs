//! Every service, on real NATS, Consul, Nomad and a registry. The node `n1` runs all of a node's, and `n2` only CSI.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use pillion_local::ConsulAgent;
use pillion_local::provision::CONSUL;
use pillion_tests::images::{Image, Layer, elf};
use pillion_tests::{NomadAgent, NomadVersion, Registry, Service, World, program, run, until};
use serde_json::{Value, json};

const NOMAD_NODE: &str = "11111111-2222-4333-8444-555555555555";
const NOMAD_IMAGES: [&str; 2] = ["connect.sidecar_image", "connect.gateway_image"];
const HERE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// What the pins depend on.
pub(super) fn surroundings() -> String {
    let consul = ConsulAgent::new(&program(&CONSUL), &std::env::temp_dir()).unwrap().version().unwrap();
    format!("Consul {} on {HERE}", consul.map(|number| number.to_string()).join("."))
}

fn envoy_layer() -> Vec<u8> {
    Layer::default().file("usr/bin/envoy", elf(HERE)).plain()
}

/// Fields are dropped in this order, so the directory goes last.
pub(super) struct Installation {
    pub(super) nomad: NomadAgent,
    nomad_token: String,
    pub(super) registry: Registry,
    /// Of all that the services keep on disk.
    pub(super) root: PathBuf,
    pub(super) world: World,
}

impl Installation {
    /// Starts the servers. `world` has only NATS running.
    pub(super) async fn start(mut world: World, root: &Path) -> Self {
        world.agent.config["enable_central_service_config"] = true.into();
        world.start_with_acls().await;
        world.write("secrets/web-token", &world.consul.token);
        let registry = Registry::start(&world).await;
        let image = Image::of(&format!("linux/{HERE}"), [envoy_layer()]);
        registry.push(&format!("envoyproxy/envoy:v{}", world.envoy_versions().await[0]), &[image]).await;
        let mut nomad = NomadAgent::new(NomadVersion::Old, &world, "n1").await;
        nomad.config["consul"]["grpc_address"] = format!("127.0.0.1:{}", world.agent.config["ports"]["grpc"]).into();
        nomad.config["server"]["raft_multiplier"] = 1.into();
        nomad.set_id(NOMAD_NODE);
        nomad.start().await;
        std::fs::write(root.join("boot-id"), "1").unwrap();
        Self { nomad_token: nomad.token_for(&world, "nomad --pin").await, nomad, registry, root: root.into(), world }
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.root.join(name).display().to_string()
    }

    /// `place` is a node, or the name of a replica.
    fn service(&self, place: &str, arguments: &str) -> Service {
        let arguments = Vec::from_iter(arguments.split(' '));
        let name = arguments.iter().take_while(|word| !word.starts_with('-')).chain([&place]);
        let service = self.world.service(&Vec::from_iter(name.copied()).join("-"), &arguments);
        self.completed(
            service.with("PILLION_NODE", place).with("PILLION_STATE_DIR", self.path(&format!("state-{place}"))),
        )
    }

    pub(super) fn completed(&self, service: Service) -> Service {
        service.with("CONSUL_HTTP_TOKEN", &self.world.consul.token).with("PILLION_RESYNC", "500ms")
    }

    fn socket(&self, node: &str) -> String {
        format!("unix://{}", self.world.path(&format!("{node}.sock")).display())
    }

    /// One for each node, running.
    pub(super) async fn plugins(&self, program: Option<&Path>) -> [Service; 2] {
        let plugins = ["n1", "n2"].map(|node| {
            let plugin = self.service(node, &format!("csi-dir --node-id {node}"));
            let mut plugin = plugin.with("CSI_ENDPOINT", self.socket(node)).with("PILLION_DATA_DIR", self.path("data"));
            plugin.program = program.map(Into::into);
            plugin.start();
            plugin
        });
        until("the plugins' sockets", async || {
            ["n1.sock", "n2.sock"].iter().all(|name| self.world.path(name).exists())
        })
        .await;
        plugins
    }

    pub(super) fn csi_node(&self, node: &str) -> Service {
        self.service(node, "csi node")
            .with("PILLION_PLUGIN", format!("dir={}", self.socket(node)))
            .with("PILLION_ROOT", self.path(&format!("root-{node}")))
            .with("PILLION_BOOT_ID_FILE", self.path("boot-id"))
    }

    /// The services of `n1`, but for the workload runner.
    pub(super) fn node_services(&self) -> [Service; 3] {
        [
            self.service("n1", "node --host-network default=127.0.0.1"),
            self.service("n1", "bootstrap").with("PILLION_OUTPUT_DIR", self.path("proxies")),
            self.csi_node("n1"),
        ]
    }

    /// For groups in the host's network, with nothing of the host's in their files.
    pub(super) fn plain_runner(&self) -> Service {
        self.world.write("resolv.conf", "nameserver 127.0.0.1\n");
        self.service("n1", "workload --driver exec")
            .with("PILLION_VOLUME_ROOT", self.path("root-n1"))
            .with("PILLION_RESOLV_CONF", self.world.path("resolv.conf").display())
    }

    /// One replica of each. The bridge is last.
    pub(super) fn cluster_services(&self, replica: &str) -> [Service; 4] {
        [
            self.service(replica, "resolver")
                .with("PILLION_MIRROR", format!("docker.io={}", self.registry.host()))
                .with("PILLION_PLAIN_HTTP", self.registry.host()),
            self.service(replica, "ingress"),
            self.service(replica, "csi controller").with("PILLION_PLUGIN", format!("dir={}", self.socket("n1"))),
            self.bridge(replica, "nomad --pin"),
        ]
    }

    fn bridge(&self, replica: &str, arguments: &str) -> Service {
        self.service(replica, arguments)
            .with("NOMAD_ADDR", format!("http://{}", self.nomad.proxy.address))
            .with("NOMAD_TOKEN", &self.nomad_token)
    }

    pub(super) async fn until_pinned(&self) {
        let is_pinned = |image: &Value| image.as_str().is_some_and(|image| image.contains("@sha256:"));
        self.nomad.until("client/metadata", |meta| NOMAD_IMAGES.iter().all(|key| is_pinned(&meta["Meta"][key]))).await;
    }

    pub(super) fn layer_downloads(&self) -> usize {
        self.registry.downloads(&envoy_layer())
    }

    /// The writes that the services have sent to Consul: each request's first line, and its body.
    pub(super) fn consul_writes(&self) -> Vec<(String, Value)> {
        let sent = self.world.to_consul.sent();
        let mut starts = Vec::from_iter(sent.match_indices("PUT /v1/").chain(sent.match_indices("DELETE /v1/")));
        starts.sort_unstable();
        let write = |(start, _): (usize, &str)| {
            let (head, rest) = sent[start..].split_once("\r\n\r\n").unwrap();
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let body = length.filter(|length| *length > 0).map(|length| serde_json::from_str(&rest[..length]).unwrap());
            (head.split(" HTTP/").next().unwrap().to_owned(), body.unwrap_or_default())
        };
        starts.into_iter().map(write).collect()
    }

    /// The lines of the mount table for the volumes. Each begins with an id.
    pub(super) fn mounts(&self) -> Vec<String> {
        let table = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
        table.lines().filter(|line| line.contains(&format!(" {}", self.path("root-")))).map(Into::into).collect()
    }

    /// By key.
    pub(super) async fn statuses(&self) -> BTreeMap<String, Value> {
        let Value::Array(all) = self.world.cli(&["get", "-o", "json"], "").await.exits(0).json() else {
            panic!("no list")
        };
        let keys =
            all.iter().map(|status| ["kind", "scope", "name"].map(|part| status[part].as_str().unwrap()).join("."));
        // From the bucket itself, since the command may show more, or less, than is stored.
        join_all(keys.map(async |key| (key.clone(), self.world.bus.status(&key).await.unwrap())))
            .await
            .into_iter()
            .collect()
    }

    /// Deletes every resource, undoes the pins, and sees that nothing is left. The bridge must not be running.
    pub(super) async fn remove_all(&self) {
        run(self.bridge("undo", "nomad undo").command(), b"").await.exits(0);
        let meta = self.nomad.meta().await;
        assert_eq!(NOMAD_IMAGES.map(|key| &meta["Meta"][key]), NOMAD_IMAGES.map(|key| &meta["Static"][key]));

        let mut statuses = self.statuses().await;
        statuses.retain(|_, status| status["labels"]["pillion-workload"].is_null());
        for kinds in [&["workload", "claim", "proxy", "ingress", "image"][..], &["volume", "node"]] {
            let chosen = statuses.iter().filter(|(_, status)| kinds.iter().any(|kind| status["kind"] == *kind));
            join_all(chosen.map(async |(key, status)| {
                let end = if status["kind"] == "node" { "ready" } else { "deleted" };
                self.world.bus.reaches(key, self.world.bus.delete(key).await, end).await
            }))
            .await;
        }
        let mut left = self.statuses().await;
        left.retain(|_, status| status["state"] != "deleted" && status["kind"] != "node");
        let entries = |path| std::fs::read_dir(self.path(path)).map_or(0, Iterator::count);
        let found = json!({
            "statuses": left,
            "services": self.world.consul.service_ids().await,
            "gateways": self.world.consul.gateway_names().await,
            "defaults": self.world.consul.get("config/service-defaults").await,
            "mounts": self.mounts(),
            "files": (["proxies", "state-n1/workload/groups", "data/attached/db", "data/attached/media"].map(entries)),
        });
        let nothing = json!({"statuses": {}, "services": [], "gateways": [], "defaults": [], "mounts": [], "files": [0, 0, 0, 0]});
        assert_eq!(found, nothing);
    }
}

/// Starts them from `program`, or else from the command under test. Those that run are first stopped.
pub(super) async fn start_all(services: &mut [Service], program: Option<&Path>) {
    join_all(services.iter_mut().map(async |service| {
        service.stop().await;
        service.program = program.map(Into::into);
        service.start();
        service.ready().await;
    }))
    .await;
}

pub(super) async fn stop_all(services: &mut [Service]) {
    join_all(services.iter_mut().map(Service::stop)).await;
}

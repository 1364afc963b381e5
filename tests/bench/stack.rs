//! Every service side by side, on real servers. It needs root, runc and Docker.

use pillion_local::{Port, Process};
use pillion_tests::images::Image;
use pillion_tests::{NomadAgent, NomadVersion, Registry, World, until};
use serde_json::{Value, json};

use crate::launch_as;

const PIN: &str = "connect.sidecar_image";

#[derive(Clone, Copy)]
pub(crate) enum Programs {
    /// Each service is its own program, as `just build` makes it.
    Shipped,
    /// All are `pillion-counted`, which tells the size of its heap.
    Counted,
}

impl Programs {
    fn launch(self, world: &World, name: &str, service: &str, arguments: &[&str]) -> Process {
        match self {
            Self::Shipped => launch_as(world, name, &format!("pillion-{service}"), arguments),
            Self::Counted => launch_as(world, name, "pillion-counted", &[&["serve", service], arguments].concat()),
        }
    }
}

/// Fields are dropped in this order, so the directory goes last.
pub(crate) struct Stack {
    pub(crate) services: Vec<(&'static str, Process)>,
    nomad: NomadAgent,
    registry: Registry,
    pub(crate) world: World,
}

/// A resource and two specs for it, each after those that it refers to.
pub(crate) fn resources(name: &str) -> [(String, [Value; 2]); 5] {
    let image = |version| json!({"versions": [version], "verify": "off"});
    let sidecar = json!({"sidecar_service": {"check": {"ttl": "1h"}}});
    let proxy = |port| json!({"services": [{"name": name, "port": port, "connect": sidecar}]});
    let ingress = |port| json!({"entry": {"listeners": [{"port": port, "services": [{"name": name}]}]}});
    let volume = |turn| json!({"external_id": name, "access_mode": "single-node-writer", "context": {"turn": turn}});
    [
        (format!("image.n1.{name}"), ["1.30.0", "1.31.0"].map(image)),
        (format!("proxy.n1.{name}"), [80, 81].map(proxy)),
        (format!("ingress.dc1.{name}"), [80, 81].map(ingress)),
        (format!("volume.dir.{name}"), ["1", "2"].map(volume)),
        (format!("claim.n1.dir.{name}"), ["published", "released"].map(|want| json!({"volume": name, "want": want}))),
    ]
}

pub(crate) fn group(name: &str) -> (String, [Value; 2]) {
    let spec = |time| {
        let config = json!({"command": "sleep", "args": [time]});
        let task = json!({"name": "app", "driver": "exec", "config": config, "kill_timeout": "0s"});
        json!({"network": {"ports": {"web": {}}}, "services": [{"name": name, "port": "web"}], "tasks": [task]})
    };
    (format!("workload.n1.{name}"), ["1h", "2h"].map(spec))
}

impl Stack {
    pub(crate) async fn start(programs: Programs) -> Self {
        let world = World::with_consul().await;
        let registry = Registry::start(&world).await;
        let mut nomad = NomadAgent::new(NomadVersion::Old, &world, "nomad").await;
        let template = |name| format!("{}/{name}:v${{NOMAD_envoy_version}}", registry.host());
        nomad.config["client"]["meta"] =
            json!({PIN: template("envoy-0"), "connect.gateway_image": template("envoy-0")});
        let platform = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
        for name in ["envoy-0", "envoy-1"] {
            registry.push(&format!("{name}:v1.14.5"), &[Image::idler(platform)]).await;
        }
        nomad.start().await;
        world.write("nomad.token", nomad.token_for(&world, "nomad --pin").await);
        let (address, token) = (nomad.address().to_string(), world.path("nomad.token").display().to_string());

        let (socket, data) = (format!("unix://{}", world.path("csi.sock").display()), world.path("data"));
        let (flag, http) = (format!("dir={socket}"), Port::reserve().unwrap().address().to_string());
        let mut services = Vec::new();
        for (name, service, arguments) in [
            ("directory plugin", "csi-dir", &["--endpoint", &socket, "--data-dir", data.to_str().unwrap()][..]),
            ("resolver", "resolver", &["--plain-http", registry.host()]),
            ("bootstrap runner", "bootstrap", &[]),
            ("ingress writer", "ingress", &[]),
            ("CSI controller", "csi", &["controller", "--plugin", &flag]),
            ("CSI node", "csi", &["node", "--plugin", &flag]),
            ("node agent", "node", &["--host-network", "default=127.0.0.1"]),
            ("workload runner", "workload", &["--driver", "exec"]),
            ("Nomad bridge", "nomad", &["--pin", "--nomad-addr", &address, "--nomad-token-file", &token]),
            ("monitor", "monitor", &["--http", &http]),
            ("standby resolver", "resolver", &[]),
        ] {
            let process = programs.launch(&world, name, service, arguments);
            // The first resolver must have the lease before the second starts.
            if name == "resolver" {
                until(name, async || process.log().contains("serving")).await;
            }
            services.push((name, process));
        }

        // One resource each, so that the code which does the work has been paged in.
        for (key, [spec, _]) in resources("lasting").into_iter().chain([group("lasting-group")]) {
            world.bus.apply_until(&key, &spec, "ready").await;
        }
        let stack = Self { services, nomad, registry, world };
        stack.until_pinned("envoy-0").await;
        stack
    }

    async fn until_pinned(&self, name: &str) {
        let is_pinned = |image: &str| image.contains(name) && image.contains("@sha256:");
        until("the pin", async || self.nomad.meta().await["Dynamic"][PIN].as_str().is_some_and(is_pinned)).await;
    }

    /// Gives the Nomad node the other of its two images.
    pub(crate) async fn change_pin(&self, turn: usize) {
        let name = format!("envoy-{}", 1 - turn % 2);
        self.nomad.set_meta(json!({PIN: format!("{}/{name}:v${{NOMAD_envoy_version}}", self.registry.host())})).await;
        self.until_pinned(&name).await;
    }

    pub(crate) async fn stop(self) {
        for key in ["workload.n1.lasting-group", "claim.n1.dir.lasting"] {
            self.world.bus.delete_and_wait(key).await;
        }
    }

    pub(crate) fn each(&self, figure: impl Fn(&Process) -> f64) -> Vec<f64> {
        self.services.iter().map(|(_, process)| figure(process)).collect()
    }
}

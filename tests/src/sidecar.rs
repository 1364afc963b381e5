//! A service whose sidecar is relayed, by `pillion-bootstrap run` or by the bootstrap runner.

use std::process::Command;

use pillion_local::provision::ENVOY;
use pillion_local::{Port, Process};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{Mesh, World, eventually, http, program};

pub struct Sidecar {
    /// The service's name, and that of the secret that holds its token.
    pub name: &'static str,
    pub public: Port,
    pub admin: Port,
    /// `run` serves `/readyz` and `/metrics` here.
    probes: Port,
    pub service: Value,
}

impl Sidecar {
    /// The sidecar of the application on `port`.
    pub fn before(name: &'static str, port: u16) -> Self {
        let [public, admin, probes] = [(); 3].map(|()| Port::reserve().unwrap());
        // Consul's default check would keep the sidecar out of the mesh for up to ten seconds.
        let sidecar = json!({"port": public.number, "check": {"ttl": "1h", "status": "passing"}});
        let service =
            json!({"name": name, "address": "127.0.0.1", "port": port, "connect": {"sidecar_service": sidecar}});
        Self { name, public, admin, probes, service }
    }

    /// A sidecar that leads from `port` to `destination`. No application stands behind it.
    pub fn calling(name: &'static str, destination: &str, port: u16) -> Self {
        let mut sidecar = Self::before(name, 1);
        let upstreams = json!([{"destination_name": destination, "local_bind_port": port}]);
        sidecar.service["connect"]["sidecar_service"]["proxy"] = json!({"upstreams": upstreams});
        sidecar
    }

    /// The spec of a `proxy` resource with `relay`.
    pub fn spec(&self) -> Value {
        json!({"relay": true, "token": self.name, "admin_bind": self.admin.address(), "services": [self.service]})
    }

    /// Sets `command` up through variables, for `once` or `run`. The service's definition is in `<name>.json`.
    pub fn configure(&self, world: &World, mesh: &Mesh, mut command: Command) -> Command {
        world.write(&format!("{}.json", self.name), json!({"service": self.service}).to_string());
        command
            .current_dir(world.directory())
            .env("TMPDIR", world.directory())
            .env("CONSUL_HTTP_ADDR", world.consul.address.to_string())
            .env("CONSUL_GRPC_ADDR", mesh.grpc_address().to_string())
            .env("CONSUL_HTTP_TOKEN_FILE", world.path(&format!("secrets/{}", self.name)))
            .env("PILLION_ADMIN_BIND", self.admin.address().to_string())
            .env("PILLION_HTTP", self.probes.address().to_string())
            .env("PILLION_ENVOY_BINARY", program(&ENVOY));
        command
    }

    /// `pillion serve bootstrap run ARGUMENTS`, for this sidecar.
    pub fn command(&self, world: &World, mesh: &Mesh, arguments: &str) -> Command {
        self.configure(world, mesh, world.hook(&format!("run {arguments} -- --concurrency 1 -l warn")))
    }

    /// Starts `command`, which logs to `run-<name>.log`, and waits until it says that it is ready.
    pub async fn start(&self, world: &World, command: Command) -> Process {
        let process = Process::start(&format!("run-{}", self.name), command, world.directory()).unwrap();
        self.until_readyz_says("ok").await;
        process
    }

    /// Starts `run` on the service's definition.
    pub async fn run(&self, world: &World, mesh: &Mesh) -> Process {
        self.start(world, self.command(world, mesh, &format!("{}.json", self.name))).await
    }

    /// Waits for a page that starts with `words`, and whose status is 200 only if it is `ok`.
    pub async fn until_readyz_says(&self, words: &str) -> String {
        let status = if words == "ok" { 200 } else { 503 };
        eventually(&format!("{words} from {}", self.name), async || match get(&self.probes, "/readyz").await {
            Some((found, page)) if found == status && page.starts_with(words) => Ok(page),
            other => Err(other),
        })
        .await
    }

    /// One series of `run`'s, or 0 if it has none such.
    pub async fn metric(&self, name: &str) -> u64 {
        let (_, page) = get(&self.probes, "/metrics").await.unwrap_or_default();
        page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    }

    /// A page of Envoy's admin interface.
    pub async fn admin_page(&self, path: &str) -> String {
        get(&self.admin, path).await.unwrap_or_default().1
    }

    /// Counts the responses with clusters that Envoy has taken, of which each new stream brings one.
    pub async fn cluster_updates(&self) -> u64 {
        let line = self.admin_page("/stats?filter=^cluster_manager.cds.update_success$").await;
        line.trim().rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0)
    }
}

async fn get(port: &Port, path: &str) -> Option<(u16, String)> {
    http(Method::GET, &format!("http://{}{path}", port.address()), "", String::new()).await.ok()
}

/// The ids of a process's children.
pub fn children_of(process: u32) -> Vec<u32> {
    let listed = std::fs::read_to_string(format!("/proc/{process}/task/{process}/children")).unwrap_or_default();
    listed.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

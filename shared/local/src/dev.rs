//! The processes of `pillion dev`: NATS, Consul, and every service as a child of the running program.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;

use crate::{ConsulAgent, NatsServer, Process, Scratch, command};

/// These are the scopes that the stack serves. The datacenter is a dev agent's own.
pub const NODE: &str = "dev";
pub const DATACENTER: &str = "dc1";
pub const PLUGIN: &str = "dir";

/// Fields are dropped in this order, so the directory goes last.
pub struct DevStack {
    pub services: Vec<Process>,
    pub consul: ConsulAgent,
    pub nats: NatsServer,
    pub scratch: Scratch,
}

impl DevStack {
    pub fn new(nats_program: &Path, consul_program: &Path) -> anyhow::Result<Self> {
        let scratch = Scratch::new("pillion-dev-")?;
        let nats = NatsServer::new(nats_program, scratch.path())?;
        Ok(Self { services: Vec::new(), consul: ConsulAgent::new(consul_program, scratch.path())?, nats, scratch })
    }

    pub async fn start_services(&mut self) -> anyhow::Result<()> {
        let directory = self.scratch.path();
        let inside = |name: &str| directory.join(name).display().to_string();
        let (socket, volumes) = (format!("unix://{}", inside("csi.sock")), inside("volumes"));
        let plugin = format!("{PLUGIN}={socket}");
        std::fs::create_dir(inside("secrets"))?;

        // The plugin takes its mounts with it, even if this process is killed.
        let arguments = ["csi-dir", "--endpoint", &socket, "--data-dir", &inside("data"), "--node-id", NODE];
        let mut started = self.service("csi-dir", &[&arguments[..], &["--unmount-on-exit", &volumes]].concat())?;
        started.wait_until(async || directory.join("csi.sock").exists()).await?;
        let mut services = vec![started];
        for (name, arguments) in [
            ("csi-node", &["csi", "node", "--plugin", &plugin, "--root", &volumes][..]),
            ("csi-controller", &["csi", "controller", "--plugin", &plugin]),
            ("node", &["node"]),
            ("resolver", &["resolver"]),
            ("bootstrap", &["bootstrap", "--output-dir", &inside("proxies")]),
            ("ingress", &["ingress", "--datacenter", DATACENTER]),
        ] {
            services.push(self.service(name, arguments)?);
        }
        self.services = services;
        Ok(())
    }

    fn service(&self, name: &str, arguments: &[&str]) -> anyhow::Result<Process> {
        let directory = self.scratch.path();
        let mut service = command(std::env::current_exe().context("cannot find pillion's own program")?);
        service.arg("serve").args(arguments);
        service
            .env("NATS_URL", self.nats.url())
            .env("CONSUL_HTTP_ADDR", self.consul.address().to_string())
            .env("PILLION_NODE", NODE);
        service.env("PILLION_STATE_DIR", directory.join("state")).env("PILLION_SECRETS_DIR", directory.join("secrets"));
        Process::start(name, service, directory)
    }

    /// Returns only when a process has died.
    pub async fn supervise(&mut self) -> anyhow::Result<()> {
        loop {
            let mut all = self.services.iter_mut().chain(&mut self.nats.process).chain(&mut self.consul.process);
            all.try_for_each(Process::check)?;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

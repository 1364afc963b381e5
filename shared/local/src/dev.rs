//! The processes of `pillion dev`: NATS, Consul, and the services, each as a child of the running program.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;

use crate::dev_workloads::DevWorkloads;
use crate::{ConsulAgent, NatsServer, Process, Scratch, XdsTranslator, command};

/// These are the scopes that the stack serves. The datacenter is a dev agent's own.
pub const NODE: &str = "dev";
pub const DATACENTER: &str = "dc1";
pub const PLUGIN: &str = "dir";

/// Fields are dropped in this order, so the directory goes last.
pub struct DevStack {
    pub services: Vec<Process>,
    workloads: Option<DevWorkloads>,
    /// A current Envoy cannot be configured by a Consul before 1.10 without it.
    translator: Option<XdsTranslator>,
    pub consul: ConsulAgent,
    pub nats: NatsServer,
    pub scratch: Scratch,
}

impl DevStack {
    pub fn new(nats_program: &Path, consul_program: &Path) -> anyhow::Result<Self> {
        let scratch = Scratch::new("pillion-dev-")?;
        let nats = NatsServer::new(nats_program, scratch.path())?;
        let consul = ConsulAgent::new(consul_program, scratch.path())?;
        Ok(Self { services: Vec::new(), workloads: None, translator: None, consul, nats, scratch })
    }

    /// Makes `envoy` usable by name, beside `pillion` and `consul`, and lets Consul configure it.
    pub async fn add_envoy(&mut self, envoy: &Path) -> anyhow::Result<()> {
        std::fs::create_dir(self.programs())?;
        for (name, program) in
            [("envoy", envoy), ("consul", &self.consul.program), ("pillion", &std::env::current_exe()?)]
        {
            std::os::unix::fs::symlink(std::path::absolute(program)?, self.programs().join(name))?;
        }
        self.add_translator().await
    }

    /// Adds the workload runner, with these drivers. NATS must not have been started yet.
    pub async fn add_workloads(&mut self, drivers: &[String]) -> anyhow::Result<()> {
        self.add_translator().await?;
        let workloads = DevWorkloads::new(drivers, &mut self.nats, self.scratch.path(), self.translator.is_some())?;
        self.workloads = Some(workloads);
        Ok(())
    }

    async fn add_translator(&mut self) -> anyhow::Result<()> {
        if self.translator.is_none() && self.consul.version()? < [1, 10, 0] {
            self.translator = Some(XdsTranslator::start(self.consul.grpc_address()).await?);
        }
        Ok(())
    }

    fn programs(&self) -> PathBuf {
        self.scratch.path().join("bin")
    }

    fn grpc_address(&self) -> SocketAddr {
        self.translator.as_ref().map_or(self.consul.grpc_address(), XdsTranslator::address)
    }

    /// Lists the variables that lead a program to this stack.
    fn variables(&self) -> Vec<(&'static str, String)> {
        let (http, grpc) = (self.consul.address().to_string(), self.grpc_address().to_string());
        let mut all = vec![("NATS_URL", self.nats.url()), ("CONSUL_HTTP_ADDR", http), ("CONSUL_GRPC_ADDR", grpc)];
        if self.workloads.is_some() {
            // `logs` finds a task by these.
            let state = self.scratch.path().join("state").display().to_string();
            all.extend([("PILLION_NODE", NODE.into()), ("PILLION_STATE_DIR", state)]);
        }
        all
    }

    /// Returns lines for a shell, after which it works with this stack.
    pub fn exports(&self) -> String {
        let quoted = |path: &str| format!("'{}'", path.replace('\'', r"'\''"));
        let export = |(name, value): (&str, String)| {
            format!("export {name}={}", if value.starts_with('/') { quoted(&value) } else { value })
        };
        let mut lines = Vec::from_iter(self.variables().into_iter().map(export));
        if self.programs().exists() {
            lines.push(format!("export PATH={}:\"$PATH\"", quoted(&self.programs().to_string_lossy())));
        }
        lines.join("\n")
    }

    /// Makes a command that runs as it would in such a shell.
    pub fn command(&self, program: &OsStr) -> anyhow::Result<Command> {
        let usual = std::env::var_os("PATH").unwrap_or_default();
        let path = std::env::join_paths([self.programs()].into_iter().chain(std::env::split_paths(&usual)))?;
        let mut given = command(program);
        given.envs(self.variables()).env("PATH", path);
        pillion_sys::signal_when_orphaned(&mut given, crate::Signal::TERM);
        Ok(given)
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
            ("rollout", &["rollout"]),
            // A warning about an upstream is only as fresh as the last resync.
            ("bootstrap", &["bootstrap", "--output-dir", &inside("proxies"), "--resync", "5s"]),
            ("ingress", &["ingress", "--datacenter", DATACENTER]),
        ] {
            services.push(self.service(name, arguments)?);
        }
        if self.workloads.is_some() {
            services.push(self.service("workload", &["workload", "--volume-root", &volumes])?);
        }
        self.services = services;
        Ok(())
    }

    fn service(&self, name: &str, arguments: &[&str]) -> anyhow::Result<Process> {
        let directory = self.scratch.path();
        let mut service = command(std::env::current_exe().context("cannot find pillion's own program")?);
        service.arg("serve").args(arguments);
        // Only the translator has to be named. With no address, a service asks the agent, and so learns its version.
        let is_needed = |(name, _): &(&str, String)| *name != "CONSUL_GRPC_ADDR" || self.translator.is_some();
        service.envs(self.variables().into_iter().filter(is_needed)).env("PILLION_NODE", NODE);
        service.env("PILLION_STATE_DIR", directory.join("state")).env("PILLION_SECRETS_DIR", directory.join("secrets"));
        service.envs(self.workloads.iter().flat_map(|workloads| workloads.variables.clone()));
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

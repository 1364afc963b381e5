//! `dev`: the whole system on loopback, in a directory that goes when it ends.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use pillion_bus::{Bus, NatsArgs, Stream};
use pillion_local::{ConsulAgent, NatsServer, Process, Scratch, command, provision};

use crate::files::{self, Resource};
use crate::output::{self, Format, note};
use crate::wait::Wait;

/// The scopes that `dev` serves. The datacenter is a dev agent's own.
const NODE: &str = "dev";
const DATACENTER: &str = "dc1";
const PLUGIN: &str = "dir";

#[derive(clap::Args)]
#[command(
    after_help = "It serves the node `dev`, the datacenter `dc1` and the plugin `dir`. Nothing is kept when it ends.

Examples:
  pillion dev
  pillion dev examples/quickstart --once"
)]
pub(crate) struct Dev {
    /// A file or directory of resources to apply
    path: Option<PathBuf>,
    /// Stop once everything is ready; exit 1 if something is not
    #[arg(long, env = "PILLION_ONCE", value_parser = pillion_consul::boolean)]
    once: bool,
}

/// Fields are dropped in this order, so the directory goes last.
struct Stack {
    services: Vec<Process>,
    consul: ConsulAgent,
    nats: NatsServer,
    scratch: Scratch,
}

impl Dev {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let resources = self
            .path
            .clone()
            .map(|path| files::load(&[path], &Default::default(), &Default::default(), false))
            .transpose()?
            .unwrap_or_default();
        let (nats, consul) = (provision::NATS.find()?, provision::CONSUL.find()?);
        let stop = pillion_sys::stop_signal()?;
        let scratch = Scratch::new("pillion-dev-")?;
        let (nats, consul) = (NatsServer::new(&nats, scratch.path())?, ConsulAgent::new(&consul, scratch.path())?);
        let mut stack = Stack { services: Vec::new(), consul, nats, scratch };
        let ended = tokio::select! {
            ended = self.serve(&mut stack, &resources) => ended,
            () = stop => if self.once { Err(anyhow::anyhow!("stopped before everything was ready")) } else { Ok(()) },
        };
        futures::future::join_all(stack.services.iter_mut().map(Process::stop)).await;
        ended
    }

    async fn serve(&self, stack: &mut Stack, resources: &[Resource]) -> anyhow::Result<()> {
        let bus = stack.start().await?;
        let exports =
            format!("export NATS_URL={}\nexport CONSUL_HTTP_ADDR={}", stack.nats.url(), stack.consul.address());
        let logs = stack.scratch.path().to_owned();
        let session = async {
            let mut wait = Wait::send(&bus, resources).await?;
            let settled = wait.until_settled(None).await;
            // Read anew: a volume's status names its claims a moment after they are ready.
            let now = crate::read::statuses(&bus, ">").await?;
            let statuses: Vec<_> = resources.iter().filter_map(|resource| now.get(&resource.key.to_string())).collect();
            let printed =
                output::statuses(&statuses, Format::Text).and_then(|()| output::print(format_args!("\n{exports}")));
            match settled {
                settled if self.once => return settled.and(printed),
                Err(error) => note(format_args!("\n{error:#}")),
                Ok(()) => {}
            }
            printed?;
            note(format_args!("\nLogs are in {}. Ctrl-C stops everything.", logs.display()));
            crate::read::follow(&bus, ">", &Default::default(), HashMap::from_iter(now), Format::Text).await
        };
        tokio::select! {
            ended = session => ended,
            died = stack.supervise() => died,
        }
    }
}

impl Stack {
    async fn start(&mut self) -> anyhow::Result<Bus> {
        note("starting NATS and Consul");
        futures::try_join!(self.nats.start(), self.consul.start())?;
        let bus = Bus::connect(&NatsArgs::for_url(&self.nats.url()), "pillion").await?;
        bus.ensure(Stream::Desired).await?;

        note(format_args!(
            "starting the services, for the node `{NODE}`, the datacenter `{DATACENTER}` and the plugin `{PLUGIN}`"
        ));
        let directory = self.scratch.path();
        let inside = |name: &str| directory.join(name).display().to_string();
        let (socket, volumes) = (format!("unix://{}", inside("csi.sock")), inside("volumes"));
        let plugin = format!("{PLUGIN}={socket}");
        std::fs::create_dir(inside("secrets"))?;

        // The plugin takes its mounts with it, even if this process is killed.
        let arguments = [
            "csi-dir",
            "--endpoint",
            &socket,
            "--data-dir",
            &inside("data"),
            "--node-id",
            NODE,
            "--unmount-on-exit",
            &volumes,
        ];
        let mut started = self.service("csi-dir", &arguments, directory)?;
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
            services.push(self.service(name, arguments, directory)?);
        }
        self.services = services;
        Ok(bus)
    }

    fn service(&self, name: &str, arguments: &[&str], directory: &Path) -> anyhow::Result<Process> {
        let mut service = command(std::env::current_exe().context("cannot find pillion's own program")?);
        service.arg("serve").args(arguments);
        service
            .env("NATS_URL", self.nats.url())
            .env("CONSUL_HTTP_ADDR", self.consul.address().to_string())
            .env("PILLION_NODE", NODE);
        service.env("PILLION_STATE_DIR", directory.join("state")).env("PILLION_SECRETS_DIR", directory.join("secrets"));
        Process::start(name, service, directory)
    }

    /// Ends only when a process does.
    async fn supervise(&mut self) -> anyhow::Result<()> {
        loop {
            let mut all = self.services.iter_mut().chain(&mut self.nats.process).chain(&mut self.consul.process);
            if let Err(death) = all.try_for_each(Process::check) {
                bail!(death);
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

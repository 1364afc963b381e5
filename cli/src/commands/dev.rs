//! `pillion dev`: the whole system on loopback, in a directory that goes when it ends.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use pillion_bus::{NatsArgs, Stream};
use pillion_client::Message;
use pillion_client::operations::node;
use pillion_local::dev::{DATACENTER, DevStack, NODE, PLUGIN};
use pillion_local::{Process, dev_workloads, provision};
use pillion_schemas::Kind;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::workload::Workload;
use pillion_sys::UsageError;

use crate::args::FileOptions;
use crate::output::{Format, note, print, status};

/// This outlasts the runner's wait for a group that cannot be deregistered.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(
    after_help = "It serves the node `dev`, the datacenter `dc1` and the plugin `dir`. Nothing is kept when it ends.

Examples:
  pillion dev
  pillion dev examples/quickstart --once
  pillion dev examples/mesh --driver docker
  pillion dev -- examples/first-request/demo"
)]
pub(crate) struct Dev {
    /// A file or directory of resources to apply
    path: Option<PathBuf>,
    /// Stop once everything is ready; exit 1 if something is not
    #[arg(long, env = "PILLION_ONCE", value_parser = pillion_sys::boolean)]
    once: bool,
    /// Also run workloads, with this driver. It needs root, and gives NATS a password. It can be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = ["docker", "exec"])]
    driver: Vec<String>,
    /// Run this once everything is ready, with `pillion`, `consul` and `envoy` on its PATH, and then stop
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Dev {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let load = |path| FileOptions::default().load(&[path], &Default::default());
        let messages = self.path.clone().map_or(Ok(Vec::new()), load)?;
        self.check_drivers(&messages)?;
        let (nats, consul) = (provision::NATS.find()?, provision::CONSUL.find()?);
        let envoy = self.envoy()?;
        let stop = pillion_sys::stop_signal()?;
        let mut stack = DevStack::new(&nats, &consul)?;
        if let Some(envoy) = envoy {
            stack.add_envoy(&envoy).await?;
        }
        if !self.driver.is_empty() {
            stack.add_workloads(&self.driver).await?;
        }
        let ended = tokio::select! {
            ended = self.serve(&mut stack, &messages) => ended,
            () = stop => if self.ends_by_itself() { Err(anyhow::anyhow!("stopped before the end")) } else { Ok(()) },
        };
        let has_runner = !self.driver.is_empty() && !stack.services.is_empty();
        let drained = if has_runner { stop_workloads(&stack).await } else { Ok(()) };
        futures::future::join_all(stack.services.iter_mut().map(Process::stop)).await;
        match drained.context("tasks may still run; `docker ps --filter label=pillion.group` lists Docker's") {
            Err(error) if ended.is_err() => note(format_args!("{error:#}")),
            drained => drained?,
        }
        ended
    }

    fn check_drivers(&self, messages: &[Message]) -> Result<(), UsageError> {
        if !self.driver.is_empty() {
            return dev_workloads::require_root();
        }
        if messages.iter().any(|message| message.key.kind.as_str() == Workload::NAME) {
            let problem = "a workload needs the workload runner: run `pillion dev` as root, with `--driver docker` or `--driver exec`";
            return Err(UsageError(problem.into()));
        }
        Ok(())
    }

    fn ends_by_itself(&self) -> bool {
        self.once || !self.command.is_empty()
    }

    /// Nobody could use an Envoy after `--once`, and the services work without one.
    fn envoy(&self) -> anyhow::Result<Option<PathBuf>> {
        if !self.command.is_empty() {
            return provision::ENVOY.find().map(Some);
        }
        let found = (!self.once).then(|| provision::ENVOY.find());
        Ok(found
            .and_then(|found| found.inspect_err(|error| note(format_args!("going on without Envoy: {error:#}"))).ok()))
    }

    async fn serve(&self, stack: &mut DevStack, messages: &[Message]) -> anyhow::Result<()> {
        note("starting NATS and Consul");
        futures::try_join!(stack.nats.start(), stack.consul.start())?;
        let client = super::connect(&NatsArgs::for_url(&stack.nats.url())).await?;
        client.bus.ensure(Stream::Desired).await?;
        note(format_args!(
            "starting the services, for the node `{NODE}`, the datacenter `{DATACENTER}` and the plugin `{PLUGIN}`"
        ));
        stack.start_services().await?;

        let exports = stack.exports();
        let command = self.command.first().map(|program| stack.command(program)).transpose()?;
        let logs = stack.scratch.path().display().to_string();
        let session = async {
            let settled = client.publish_for_wait(messages).await?.until_settled(None).await;
            if let Some(mut command) = command {
                settled?;
                command.args(&self.command[1..]);
                return run_to_its_end(command).await;
            }
            // The statuses are read anew, because a volume's names its claims a moment after they are ready.
            let fleet = client.list_statuses([">"]).await?;
            let statuses = messages.iter().filter_map(|message| fleet.get(&message.key)?.status());
            let printed = status::print_all(statuses, Format::Text).and_then(|()| print(format_args!("\n{exports}")));
            if self.once {
                return settled.and(printed);
            }
            if let Err(error) = settled {
                note(format_args!("\n{error:#}"));
            }
            printed?;
            note(format_args!("\nLogs are in {logs}. Ctrl-C stops everything."));
            client.watch(">", &Default::default(), &fleet, |status| print(status::line(status))).await
        };
        tokio::select! {
            ended = session => ended,
            died = stack.supervise() => died,
        }
    }
}

/// Tasks outlive their runner, so the node is drained before that stops. A second Ctrl-C ends the wait.
async fn stop_workloads(stack: &DevStack) -> anyhow::Result<()> {
    note("stopping the workloads");
    let drain = async {
        let (client, name) = (super::connect(&NatsArgs::for_url(&stack.nats.url())).await?, NODE.parse()?);
        // The runner starts nothing before the node agent has reported.
        if client.list_statuses([format!("{}.{NODE}.>", Node::NAME)]).await?.statuses().next().is_none() {
            return Ok(());
        }
        let message = node::set_drain(&client, &name, true).await?;
        client.publish_for_wait(&[message]).await?.until_settled(Some(DRAIN_TIMEOUT)).await?;
        match node::until_drained(&client, &name, DRAIN_TIMEOUT).await? {
            Some(running) => anyhow::bail!("a workload has not stopped: {}", status::line(&running)),
            None => Ok(()),
        }
    };
    tokio::select! {
        drained = drain => drained,
        () = pillion_sys::stop_signal()? => Err(anyhow::anyhow!("stopped before the workloads were")),
    }
}

async fn run_to_its_end(command: std::process::Command) -> anyhow::Result<()> {
    let name = command.get_program().display().to_string();
    let status =
        tokio::process::Command::from(command).status().await.with_context(|| format!("cannot start {name}"))?;
    anyhow::ensure!(status.success(), "{name} has failed ({status})");
    Ok(())
}

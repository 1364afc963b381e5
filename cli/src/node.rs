//! `node drain`, `node undrain` and `node forget`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use pillion_bus::{Bus, NatsArgs, Provider};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::image::Image;
use pillion_schemas::kinds::node::{self, AGENT, NodeSpec};
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::kinds::workload::Workload;
use pillion_schemas::{Change, Code, Desired, Key, Kind, Labels, Reason, Segment, State, Status, decode, kinds};
use serde_json::json;

use crate::confirm::{Confirm, DryRun};
use crate::files::Resource;
use crate::fleet::{Entry, Fleet};
use crate::output::{self, Format, Output, count, note, words};
use crate::send::{Over, Sending};
use crate::volume::{self, Release};
use crate::wait::Wait;
use crate::{gc, read, services};

#[derive(clap::Subcommand)]
pub(crate) enum Node {
    /// Mark a node as draining, and change nothing else in its spec; --wait also waits for its workloads to stop
    #[command(after_help = "Example:\n  pillion node drain pi4 --wait")]
    Drain(Drain),
    /// Take that mark away
    #[command(after_help = "Example:\n  pillion node undrain pi4")]
    Undrain(Drain),
    /// Retire a dead node's resources and statuses
    Forget(Forget),
}

#[derive(clap::Args)]
pub(crate) struct Drain {
    /// The node's name
    name: Segment,
    #[command(flatten)]
    sending: Sending,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion node forget pi4")]
pub(crate) struct Forget {
    /// The node's name
    name: Segment,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait for the resolver and the CSI controllers to let go
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_sys::span, default_value = "1m")]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

impl Node {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        match self {
            Self::Drain(command) => command.set(&bus, true).await,
            Self::Undrain(command) => command.set(&bus, false).await,
            Self::Forget(command) => command.run(&bus).await,
        }
    }
}

impl Drain {
    async fn set(self, bus: &Bus, drain: bool) -> anyhow::Result<()> {
        let key = Key::new(node::Node::NAME, self.name.as_str(), AGENT)?;
        let fleet = Fleet::read(bus, &key.to_string()).await?;
        let entry = fleet
            .get(&key)
            .with_context(|| format!("the node `{}` was not found; `pillion get node` lists them", self.name))?;
        let (spec, labels) = match entry.desired() {
            _ if entry.is_rewound() => bail!("NATS has lost the newest spec of `{}`; apply it again first", self.name),
            Some(Ok(Desired { change: Change::Apply(spec), labels })) => (decode::typed(&spec)?, labels),
            Some(Ok(_)) => (NodeSpec::default(), Labels::new()),
            None if entry.status().is_some_and(|status| status.generation == 0) => Default::default(),
            _ => bail!(
                "the spec in force on `{}` is not in NATS, and its other fields would be lost; apply it again first",
                self.name
            ),
        };
        let over = entry.itself().filter(|_| spec.drain == drain).unwrap_or(Over::Only(entry.generation()));
        let change = Change::Apply(json!(NodeSpec { drain, ..spec }));
        self.sending.run(bus, &[Resource::new(key, Desired { change, labels }, over)]).await?;
        match self.sending.patience().filter(|_| drain) {
            Some(patience) => self.until_its_groups_stop(bus, patience).await,
            None => Ok(()),
        }
    }

    async fn until_its_groups_stop(&self, bus: &Bus, patience: Duration) -> anyhow::Result<()> {
        let (began, drained) = (Instant::now(), Some(Code::Known(Reason::NodeDraining)));
        let has_stopped = |status: &Status| {
            status.state == State::Deleted
                || *status.enforced.as_ref().map_or(&status.reason, |enforced| &enforced.reason) == drained
        };
        loop {
            let fleet = Fleet::read(bus, &format!("{}.{}.>", Workload::NAME, self.name)).await?;
            // One that was never accepted runs nothing.
            let mut accepted = fleet
                .entries()
                .filter_map(Entry::status)
                .filter(|status| status.state != State::Rejected || status.enforced.is_some());
            let Some(left) = accepted.find(|status| !has_stopped(status)) else { return Ok(()) };
            ensure!(began.elapsed() < patience, "timed out waiting for its groups to stop: {}", output::line(left));
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

impl Forget {
    async fn run(self, bus: &Bus) -> anyhow::Result<()> {
        let name = self.name.as_str();
        let before = self.read(bus).await?;
        ensure!(before.entries().next().is_some(), "the node `{name}` was not found");
        let running = self.refuse_unless_dead(bus).await?;
        let abandoned: Vec<_> = before.entries().filter(|entry| !entry.is_in(State::Deleted)).collect();
        if self.dry_run.is_on {
            note("this is a dry run, so nothing is changed");
            return self.print(&abandoned, "would be abandoned");
        }
        let list: String = abandoned.iter().map(|entry| format!("\n  {}", words(&entry.key))).collect();
        let warning = format!(
            "This declares that the machine is off, and abandons {}; what they made on it or in its Consul agent stays there:{list}\n",
            count(abandoned.len(), "resource")
        );
        if self.confirm.ask(&warning, name)? {
            self.refuse_unless_dead(bus).await?;
        }
        self.end_elsewhere(bus, &before, &running).await.context("the node is not forgotten yet; run this again")?;

        for entry in self.read(bus).await?.entries() {
            let is_as_agreed = entry.is_in(State::Deleted)
                || before.entries().any(|old| old.key == entry.key && old.generation() == entry.generation());
            ensure!(
                is_as_agreed && gc::remove(bus, entry).await?,
                "{} was changed meanwhile; run this again",
                words(&entry.key)
            );
        }
        note(format_args!("the node `{name}` is forgotten"));
        self.print(&abandoned, "abandoned")
    }

    /// Ends what is on record with services that still run, which would report on it again. Each CSI controller is
    /// told that the node is off, or it might wait for its word.
    async fn end_elsewhere(&self, bus: &Bus, before: &Fleet, running: &[Provider]) -> anyhow::Result<()> {
        let on_record = |kind: &str| {
            let mut all = before.in_order();
            all.retain(|(key, entry)| {
                key.kind.as_str() == kind && entry.report.is_some() && !entry.is_in(State::Deleted)
            });
            all
        };
        let mut claims = BTreeSet::from_iter(on_record(Claim::NAME).into_iter().map(|(key, _)| key));
        for controller in running.iter().filter(|provider| provider.kind == Claim::NAME) {
            claims
                .extend(controller.name_prefix.as_ref().and_then(|plugin| volume::messenger(&self.name, plugin).ok()));
        }
        let terms = Release { node_is_off: true, ..Release::default() };
        let releases =
            claims.iter().map(|key| terms.of(key.clone(), before.get(key))).collect::<Result<Vec<_>, _>>()?;
        volume::release(bus, &releases, |_| true, Some(self.timeout)).await?;

        let images = on_record(Image::NAME).into_iter();
        let tombstones = Vec::from_iter(images.map(|(key, entry)| Resource::ending(key, Change::Delete, Some(entry))));
        Wait::send(bus, &tombstones).await?.until_settled(Some(self.timeout)).await
    }

    fn print(&self, abandoned: &[&Entry], verb: &str) -> anyhow::Result<()> {
        let keys = abandoned.iter().filter_map(|entry| Key::split(&entry.key));
        match self.output.format {
            Format::Json => {
                let keys = keys.map(|(kind, scope, name)| json!({"kind": kind, "scope": scope, "name": name}));
                output::print(format_args!("{:#}", keys.collect::<serde_json::Value>()))
            }
            Format::Text => {
                abandoned.iter().try_for_each(|entry| output::print(format_args!("{} {verb}", words(&entry.key))))
            }
        }
    }

    /// Not every kind: a datacenter or a plugin may have the same name.
    async fn read(&self, bus: &Bus) -> anyhow::Result<Fleet> {
        let mut fleet = Fleet::default();
        for kind in kinds::ALL.iter().filter(|kind| kind.scope == node::Node::SCOPE) {
            let filter = format!("{}.{}.>", kind.name, self.name);
            fleet.read_statuses(bus, &filter).await?;
            fleet.read_messages(bus, &filter).await?;
        }
        Ok(fleet)
    }

    /// Gives the services that run elsewhere.
    async fn refuse_unless_dead(&self, bus: &Bus) -> anyhow::Result<Vec<Provider>> {
        let name = self.name.as_str();
        let is_on_node = |provider: &Provider| {
            provider.scope == name && !kinds::find(&provider.kind).is_ok_and(|kind| kind.scope != node::Node::SCOPE)
        };
        let running = bus.providers(services::PATIENCE, is_on_node).await?;
        if let Some(alive) = running.iter().find(|provider| is_on_node(provider)) {
            bail!("{} still answers on `{name}`; stop the node's services first", alive.service);
        }
        for status in read::statuses(bus, &format!("{}.>", Volume::NAME)).await?.values() {
            ensure!(
                output::holders(status).iter().all(|holder| holder.node != name),
                "`{name}` still holds {}; once the machine is off, run `pillion volume detach {} {} {name} --node-is-off`",
                words(status.key()),
                status.scope,
                status.name
            );
        }
        Ok(running)
    }
}

//! `volume detach`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{bail, ensure};
use pillion_bus::{Bus, NatsArgs};
use pillion_schemas::kinds::claim::{Claim, ClaimSpec, Want};
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, Name, Segment, State, kinds};
use serde_json::json;

use crate::confirm::{Confirm, DryRun};
use crate::delete::parts_in_use;
use crate::files::Resource;
use crate::fleet::{Entry, Fleet};
use crate::output::{self, Output, words};
use crate::read;
use crate::send::{Over, rehearse};
use crate::wait::Wait;

/// Only a claim can say that a node is off. For a node that has none, one of this name does, and is then deleted.
const MESSENGER: &str = "declared-off";
/// The label of a claim that was being deleted, and has come back only to carry the flags.
const LEAVING: &str = "pillion-leaving";

#[derive(clap::Subcommand)]
pub(crate) enum Volume {
    /// Release a node's claims on a volume, and wait for it. Stop what uses the volume first
    Detach(Detach),
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion volume detach disk shop-db pi4
  pillion volume detach disk shop-db pi4 --node-is-off")]
pub(crate) struct Detach {
    /// The plugin's id
    plugin: Segment,
    /// The volume's name
    volume: Name,
    /// The node that holds it
    node: Segment,
    /// Declare that the machine is powered off, so that the volume is detached without it
    #[arg(long)]
    node_is_off: bool,
    /// Take the plugin's NOT_FOUND to the detach for a success, as for a machine that was deleted
    #[arg(long)]
    assume_detached: bool,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait [default: 5m]
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_sys::span)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn messenger(node: &Segment, plugin: &str) -> Result<Key, Invalid> {
    Key::new(Claim::NAME, node.as_str(), &format!("{plugin}.{MESSENGER}"))
}

fn stored_spec(entry: &Entry) -> Option<ClaimSpec> {
    match Desired::decode::<Claim>(&entry.key.parse().ok()?, &entry.message.as_ref()?.id.body).ok()?.change {
        Change::Apply(spec) => Some(spec),
        _ => None,
    }
}

fn is_leaving(entry: &Entry) -> bool {
    entry.change() == Some(Change::Delete) || entry.labels().contains_key(LEAVING)
}

/// What a release says beside that. Each flag speaks of this moment, so an earlier one is not carried over.
#[derive(Default)]
pub(crate) struct Release {
    /// With none, the claim keeps its own.
    pub(crate) volume: Option<Name>,
    pub(crate) node_is_off: bool,
    pub(crate) assume_detached: bool,
}

impl Release {
    pub(crate) fn of(&self, key: Key, entry: Option<&Entry>) -> Result<Resource, Invalid> {
        let (last, Self { node_is_off, assume_detached, .. }) = (entry.and_then(stored_spec), self);
        let volume = self.volume.as_ref().or(last.as_ref().map(|last| &last.volume));
        let spec = ClaimSpec {
            volume: volume.map_or_else(|| MESSENGER.parse(), |volume| Ok(volume.clone()))?,
            read_only: last.as_ref().is_some_and(|last| last.read_only),
            want: Want::Released,
            node_is_off: *node_is_off,
            assume_detached: *assume_detached,
            existing: last.and_then(|last| last.existing),
        };
        // So that a second run finishes the deletion if this one fails.
        let labels = match entry {
            Some(entry) if is_leaving(entry) => [(LEAVING.into(), "true".into())].into(),
            entry => entry.map(Entry::labels).unwrap_or_default(),
        };
        let desired = Desired { change: Change::Apply(json!(spec)), labels };
        Ok(Resource::new(key, desired, Over::Only(entry.map_or(0, Entry::generation))))
    }
}

/// Sends the releases and waits for them. Then it does the same with a tombstone for each that `is_to_go`.
pub(crate) async fn release(
    bus: &Bus,
    releases: &[Resource],
    is_to_go: impl Fn(&Key) -> bool,
    timeout: Option<Duration>,
) -> anyhow::Result<()> {
    let mut wait = Wait::send(bus, releases).await?;
    wait.until_settled(timeout).await?;
    let tombstone = |(key, at): (&Key, u64)| Resource {
        over: Over::Only(at),
        ..Resource::ending(key.clone(), Change::Delete, None)
    };
    let tombstones = Vec::from_iter(wait.sent().filter(|(key, _)| is_to_go(key)).map(tombstone));
    Wait::send(bus, &tombstones).await?.until_settled(timeout).await
}

impl Detach {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        let (volume, node) = (&self.volume, &self.node);
        let (fleet, messenger) = (Fleet::read(&bus, &self.filter()).await?, messenger(node, self.plugin.as_str())?);
        let mut claims = self.claims(&bus, &fleet).await?;
        if claims.is_empty() {
            ensure!(
                self.node_is_off,
                "no claim on `{node}` holds `{volume}` or asks for it; `pillion get volume` shows the holders"
            );
            claims.push(messenger.clone());
        }
        if !self.node_is_off
            && let Some((claim, workload)) = parts_in_use(&bus, &fleet, &claims).await?.first()
        {
            bail!(
                "{} is a part of {}, whose tasks may be writing; delete the workload, or drain its node",
                words(claim),
                words(workload)
            );
        }
        let Self { node_is_off, assume_detached, .. } = self;
        let terms = Release { volume: Some(volume.clone()), node_is_off, assume_detached };
        let releases = claims.iter().map(|key| terms.of(key.clone(), fleet.get(key))).collect::<Result<Vec<_>, _>>()?;
        if self.dry_run.is_on {
            return rehearse(&releases, self.output.format);
        }
        if node_is_off {
            let warning = format!(
                "If `{node}` is still running, it may go on writing beside the next node, which corrupts `{volume}`."
            );
            self.confirm.ask(&warning, node.as_str())?;
        } else if assume_detached {
            self.confirm.ask(
                &format!("`{volume}` will be taken for detached from `{node}`, though the plugin says otherwise."),
                node.as_str(),
            )?;
        }

        let is_to_go = |key: &Key| *key == messenger || fleet.get(key).is_some_and(is_leaving);
        let ended = release(&bus, &releases, is_to_go, self.timeout).await;
        let after = Fleet::read(&bus, &self.filter()).await?;
        let shown: Vec<_> = claims.iter().filter_map(|key| after.get(key)?.answer()).collect();
        ended.and(output::statuses(&shown, self.output.format))
    }

    fn filter(&self) -> String {
        format!("{}.{}.{}.>", Claim::NAME, self.node, self.plugin)
    }

    /// Those that hold the volume, and those that would take it next. On a node that is off, also those for which
    /// the controller may be waiting, although NATS no longer says which volume they had.
    async fn claims(&self, bus: &Bus, fleet: &Fleet) -> anyhow::Result<Vec<Key>> {
        let volume = Key::new(kinds::volume::Volume::NAME, self.plugin.as_str(), self.volume.as_str())?;
        let volumes = read::statuses(bus, &format!("{}.{}.>", volume.kind, volume.scope)).await?;
        ensure!(volumes.contains_key(&volume.to_string()), "{} was not found", words(&volume));
        let (mut claims, mut hold_others) = (BTreeSet::new(), BTreeSet::new());
        for status in volumes.values() {
            for holder in output::holders(status).into_iter().filter(|holder| holder.node == self.node.as_str()) {
                let those = if status.name == self.volume.as_str() { &mut claims } else { &mut hold_others };
                those.insert(Key::new(Claim::NAME, &holder.node, &holder.claim)?);
            }
        }
        for (key, entry) in fleet.in_order() {
            let is_in_force = entry.status().is_some_and(|status| match status.state {
                State::Rejected => status.enforced.is_some(),
                state => state != State::Deleted,
            });
            let is_meant = match stored_spec(entry) {
                Some(spec) => spec.volume == self.volume,
                None => self.node_is_off && is_in_force && !hold_others.contains(&key),
            };
            claims.extend(is_meant.then_some(key));
        }
        Ok(Vec::from_iter(claims))
    }
}

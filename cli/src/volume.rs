//! `volume detach`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{bail, ensure};
use pillion_bus::{Bus, Consumer, NatsArgs, Stream};
use pillion_schemas::kinds::claim::{Claim, ClaimSpec, Want};
use pillion_schemas::{Change, Desired, Key, Kind, Name, Token, kinds};
use serde_json::json;

use crate::confirm::Confirm;
use crate::delete::parts_in_use;
use crate::files::Resource;
use crate::fleet::Fleet;
use crate::output::{self, Output, words};
use crate::read;
use crate::send::Over;
use crate::wait::Wait;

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
    plugin: Token,
    /// The volume's name
    volume: Name,
    /// The node that holds it
    node: Token,
    /// Declare that the machine is powered off, so that the volume is detached without it
    #[arg(long)]
    node_is_off: bool,
    /// Take the plugin's NOT_FOUND to the detach for a success, as for a machine that was deleted
    #[arg(long)]
    assume_detached: bool,
    #[command(flatten)]
    confirm: Confirm,
    /// How long to wait [default: 5m]
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_runtime::span)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

/// A claim's last message: its generation, and what it says if it is valid.
type Last = (u64, Option<Desired<ClaimSpec>>);

impl Detach {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        let claims = self.claims(&bus).await?;
        let (volume, node) = (&self.volume, &self.node);
        ensure!(
            !claims.is_empty(),
            "no claim on `{node}` holds `{volume}` or asks for it; `pillion get volume` shows the holders"
        );
        if !self.node_is_off {
            let (fleet, keys) = (Fleet::read(&bus, &self.filter()).await?, Vec::from_iter(claims.keys().cloned()));
            if let Some((claim, workload)) = parts_in_use(&bus, &fleet, &keys).await?.first() {
                bail!(
                    "{} is a part of {}, whose tasks may be writing; delete the workload, or drain its node",
                    words(claim),
                    words(workload)
                );
            }
        }
        if self.node_is_off {
            let warning = format!(
                "If `{node}` is still running, it may go on writing beside the next node, which corrupts `{volume}`."
            );
            self.confirm.ask(&warning, node.as_str())?;
        } else if self.assume_detached {
            self.confirm.ask(
                &format!("`{volume}` will be taken for detached from `{node}`, though the plugin says otherwise."),
                node.as_str(),
            )?;
        }

        let statuses = read::statuses(&bus, &self.filter()).await?;
        let release = |(key, (generation, last)): (&Key, &Last)| {
            let labels = statuses.get(&key.to_string()).map(|status| &status.labels);
            let labels = last.as_ref().map(|last| &last.labels).filter(|labels| !labels.is_empty()).or(labels);
            let change = Change::Apply(json!(self.spec(last.as_ref())));
            Resource::new(
                key.clone(),
                Desired { change, labels: labels.cloned().unwrap_or_default() },
                Over::Only(*generation),
            )
        };
        let mut wait = Wait::send(&bus, &claims.iter().map(release).collect::<Vec<_>>()).await?;
        let mut ended = wait.until_settled(self.timeout).await;
        // A claim that was being deleted has come back only to carry the flags.
        let was_deleted = |key: &Key| matches!(claims[key].1, Some(Desired { change: Change::Delete, .. }));
        let tombstones: Vec<_> = wait
            .sent()
            .filter(|(key, _)| was_deleted(key))
            .map(|(key, at)| Resource { over: Over::Only(at), ..Resource::ending(key.clone(), Change::Delete, None) })
            .collect();
        if ended.is_ok() {
            ended = Wait::send(&bus, &tombstones).await?.until_settled(self.timeout).await;
        }
        let statuses = read::statuses(&bus, &self.filter()).await?;
        let shown: Vec<_> = claims.keys().filter_map(|key| statuses.get(&key.to_string())).collect();
        ended.and(output::statuses(&shown, self.output.format))
    }

    fn filter(&self) -> String {
        format!("{}.{}.{}.>", Claim::NAME, self.node, self.plugin)
    }

    /// Each flag speaks of this moment, so an earlier one is not carried over.
    fn spec(&self, last: Option<&Desired<ClaimSpec>>) -> ClaimSpec {
        let (read_only, existing) = match last.map(|last| &last.change) {
            Some(Change::Apply(spec)) => (spec.read_only, spec.existing.clone()),
            _ => (false, None),
        };
        let Self { node_is_off, assume_detached, .. } = *self;
        ClaimSpec {
            volume: self.volume.clone(),
            read_only,
            want: Want::Released,
            node_is_off,
            assume_detached,
            existing,
        }
    }

    /// Those that hold the volume, and those that would take it next.
    async fn claims(&self, bus: &Bus) -> anyhow::Result<BTreeMap<Key, Last>> {
        let volume = Key::new(kinds::volume::Volume::NAME, self.plugin.as_str(), self.volume.as_str())?;
        let Some(status) = read::statuses(bus, &volume.to_string()).await?.into_values().next() else {
            bail!("{} was not found", words(volume))
        };
        let mut claims = BTreeMap::new();
        for holder in output::holders(&status).into_iter().filter(|holder| holder.node == self.node.as_str()) {
            claims.insert(Key::new(Claim::NAME, &holder.node, &holder.claim)?, (0, None));
        }
        bus.replay(Stream::Desired, &self.filter(), Consumer::Throwaway, |sent| {
            let Ok(key) = sent.key.parse::<Key>() else { return };
            let last = Desired::decode::<Claim>(&key, &sent.body.unwrap_or_default()).ok();
            let asks = matches!(&last, Some(Desired { change: Change::Apply(spec), .. }) if spec.volume == self.volume);
            if asks || claims.contains_key(&key) {
                claims.insert(key, (sent.revision, last));
            }
        })
        .await?;
        Ok(claims)
    }
}

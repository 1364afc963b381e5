//! `delete`.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use pillion_bus::{Bus, Error, NatsArgs};
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::kinds::workload::{PART_OF, Workload};
use pillion_schemas::{Change, Key, Kind, Labels};
use pillion_sys::UsageError;

use crate::confirm::Confirm;
use crate::files::{self, Reading, Resource};
use crate::fleet::{self, Fleet};
use crate::labels::Selector;
use crate::output::{self, count, note, words};
use crate::selection::Selection;
use crate::send::Sending;
use crate::{gc, read, services};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion delete -f web.yaml --wait
  pillion delete ingress dc1 edge --orphan
  pillion delete image pi4 --all --dry-run")]
pub(crate) struct Delete {
    #[command(flatten)]
    selection: Selection,
    /// Delete the resources in this file or directory instead; - is standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with_all = ["kind", "pairs"], required_unless_present_any = ["kind", "all", "pairs"])]
    paths: Vec<PathBuf>,
    /// With no NAME and no selector, delete everything that is selected
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    /// Stop managing them: the ownership marks go, and what they made stays
    #[arg(long)]
    orphan: bool,
    /// Take back messages that no service serves or has ever answered, as for a misspelt scope
    #[arg(long, conflicts_with = "orphan")]
    withdraw: bool,
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    reading: Reading,
}

impl Delete {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        if self.paths.is_empty() && self.selection.key().is_none() && self.selection.labels.is_empty() && !self.all {
            let problem = "give KIND SCOPE NAME or -l, or add --all to delete everything that is selected";
            return Err(UsageError(problem.into()).into());
        }
        let (mut keys, mut declared) = (Vec::new(), Vec::new());
        if !self.paths.is_empty() {
            declared = files::load(&self.paths, &self.reading, &Selector::default(), false)?;
            keys.extend(declared.iter().map(|resource| resource.key.clone()));
        }
        let bus = Bus::connect(nats, "pillion").await?;
        let mut fleet = Fleet::default();
        for filter in if keys.is_empty() { [self.selection.filter()].into() } else { fleet::filters(keys.iter()) } {
            fleet.read_statuses(&bus, &filter).await?;
            fleet.read_messages(&bus, &filter).await?;
        }
        if keys.is_empty() && self.selection.key().is_none() && !self.selection.labels.matches(&Labels::new()) {
            fleet.note_lost_labels();
        }
        keys = if keys.is_empty() { self.selected(&fleet)? } else { deletable(&declared, &fleet)? };
        for (part, workload) in parts_in_use(&bus, &fleet, &keys).await? {
            let problem = format!("{} is a part of {}, and goes with that", words(&part), words(&workload));
            ensure!(self.selection.key().is_none(), "{problem}; delete the workload, or drain its node");
            note(problem);
            keys.retain(|key| *key != part);
        }
        if self.withdraw {
            refuse_the_served(&bus, &fleet, &keys).await?;
        }
        if self.orphan {
            refuse_holders(&bus, &keys).await?;
        }
        self.ask(&keys)?;
        if self.withdraw {
            return self.take_back(&bus, &fleet, keys).await;
        }
        let change = if self.orphan { Change::Orphan } else { Change::Delete };
        // Claims go before their volumes.
        let tombstone = |key: &Key| Resource::ending(key.clone(), change.clone(), fleet.get(key));
        self.sending.run(&bus, &keys.iter().rev().map(tombstone).collect::<Vec<_>>()).await
    }

    /// Only about what nobody has named.
    fn ask(&self, keys: &[Key]) -> anyhow::Result<()> {
        if !self.paths.is_empty() || self.selection.key().is_some() || keys.is_empty() || self.sending.dry_run.is_on {
            return Ok(());
        }
        let verb = match (self.orphan, self.withdraw) {
            (true, _) => "orphan",
            (_, true) => "withdraw",
            _ => "delete",
        };
        let list: String = keys.iter().map(|key| format!("\n  {}", words(key))).collect();
        self.confirm.ask(&format!("This would {verb} {}:{list}\n", count(keys.len(), "resource")), verb).map(drop)
    }

    /// Whoever may not remove a message replaces it with one that undoes nothing.
    async fn take_back(&self, bus: &Bus, fleet: &Fleet, keys: Vec<Key>) -> anyhow::Result<()> {
        let mut replacements = Vec::new();
        for (entry, key) in keys.into_iter().filter_map(|key| Some((fleet.get(&key)?, key))) {
            if replacements.is_empty() && !self.sending.dry_run.is_on {
                match gc::remove(bus, entry).await {
                    Err(error) if matches!(error.downcast_ref(), Some(Error::Denied(_))) => {}
                    removed => {
                        ensure!(removed?, "{} was changed meanwhile", words(&key));
                        output::print(format_args!("{} withdrawn", words(&key)))?;
                        continue;
                    }
                }
            }
            replacements.push(Resource::withdrawal(key, Change::Orphan, entry));
        }
        if replacements.is_empty() { Ok(()) } else { self.sending.run(bus, &replacements).await }
    }

    fn selected(&self, fleet: &Fleet) -> anyhow::Result<Vec<Key>> {
        let named = self.selection.key();
        let mut all = fleet.in_order();
        all.retain(|(_, entry)| {
            // Only a name turns a pending orphaning into a deletion.
            let is_leaving =
                entry.is_over() || (!self.withdraw && !entry.is_rewound() && entry.change() == Some(Change::Orphan));
            (named.is_some() || !is_leaving) && self.selection.labels.matches(&entry.labels())
        });
        match named {
            Some(key) if all.is_empty() => bail!("{} was not found", words(key)),
            None if all.is_empty() => note("nothing to delete"),
            _ => {}
        }
        Ok(all.into_iter().map(|(key, _)| key).collect())
    }
}

/// Those of `keys` that a workload still has, each with that workload. To take a claim away could make a second writer.
pub(crate) async fn parts_in_use(bus: &Bus, fleet: &Fleet, keys: &[Key]) -> anyhow::Result<Vec<(Key, Key)>> {
    let owner = |key: &Key| Key::new(Workload::NAME, key.scope.as_str(), fleet.get(key)?.labels().get(PART_OF)?).ok();
    let (mut parts, mut owners) =
        (Vec::from_iter(keys.iter().filter_map(|key| Some((key.clone(), owner(key)?)))), Fleet::default());
    for filter in fleet::filters(parts.iter().map(|(_, workload)| workload)) {
        owners.read_statuses(bus, &filter).await?;
    }
    parts.retain(|(_, workload)| owners.get(workload).is_some_and(|entry| !entry.is_over()));
    Ok(parts)
}

/// A name that NATS does not know still gets its tombstone: after a loss of data, its service finds what it made.
fn deletable(declared: &[Resource], fleet: &Fleet) -> anyhow::Result<Vec<Key>> {
    for Resource { key, desired, .. } in declared {
        let stored = fleet.get(key).filter(|entry| !entry.is_over()).map(fleet::Entry::labels).unwrap_or_default();
        let shares_one = desired.labels.iter().any(|(name, value)| stored.get(name) == Some(value));
        ensure!(
            shares_one || stored.is_empty() || desired.labels.is_empty(),
            "{} is labelled {}, unlike the one in the file, so nothing was deleted; delete it by name if it is yours",
            words(key),
            Selector::from(&stored)
        );
    }
    Ok(declared.iter().map(|resource| resource.key.clone()).collect())
}

/// The controller would refuse too, but by then the tombstone has taken the spec's place in the stream.
async fn refuse_holders(bus: &Bus, keys: &[Key]) -> anyhow::Result<()> {
    let is_storage =
        |key: &Key| [Volume::NAME, pillion_schemas::kinds::claim::Claim::NAME].contains(&key.kind.as_str());
    let names: Vec<_> = keys.iter().filter(|key| is_storage(key)).map(Key::to_string).collect();
    if names.is_empty() {
        return Ok(());
    }
    for (volume, status) in read::statuses(bus, &format!("{}.>", Volume::NAME)).await? {
        for holder in output::holders(&status) {
            let claim = format!("claim.{}.{}", holder.node, holder.claim);
            ensure!(
                !names.contains(&claim) && !names.contains(&volume),
                "{} still holds {}, so nothing was orphaned; release or delete the claim first",
                words(claim),
                words(&volume)
            );
        }
    }
    Ok(())
}

async fn refuse_the_served(bus: &Bus, fleet: &Fleet, keys: &[Key]) -> anyhow::Result<()> {
    let running = bus.providers(services::PATIENCE, |_| false).await?;
    for (key, entry) in keys.iter().filter_map(|key| Some((key, fleet.get(key)?))) {
        ensure!(
            entry.report.is_none() && !running.iter().any(|provider| provider.serves(key)),
            "a service serves {} or has answered it, so nothing was withdrawn; delete it without --withdraw",
            words(key)
        );
    }
    Ok(())
}

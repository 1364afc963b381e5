//! Which resources `delete` may delete, orphan or withdraw.

use std::collections::HashSet;

use anyhow::{bail, ensure};
use pillion_bus::Error;
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Change, Key, Kind};

use super::destruction::{foresee, has_destroy_in_force};
use super::gc;
use super::owners::owned;
use crate::fleet::filters;
use crate::liveness::Dependent;
use crate::text::words;
use crate::{Client, Fleet, LabelSelector, Message, Selection, holders};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Delete,
    Orphan,
    /// This takes back a message that no service serves or has ever answered.
    Withdraw,
}

pub struct Deletion {
    pub keys: Vec<Key>,
    fleet: Fleet,
    mode: Mode,
}

impl Deletion {
    /// Plans for the resources that files have `declared`, or if there are none, for the `selection`.
    pub async fn plan(
        client: &Client,
        declared: &[Message],
        selection: &Selection,
        mode: Mode,
    ) -> anyhow::Result<Self> {
        let mut keys: Vec<_> = declared.iter().map(|message| message.key.clone()).collect();
        let fleet = client.list(if keys.is_empty() { [selection.filter()].into() } else { filters(&keys) }).await?;
        refuse_foreign(declared, &fleet)?;
        if keys.is_empty() {
            keys = select(client, &fleet, selection, mode)?;
        }
        // An owner would make its part again, and to take a claim from a workload could give its volume a second writer.
        let mut spared = HashSet::new();
        for (part, problem) in owned(client, keys.iter().filter_map(|key| fleet.get(key))).await? {
            ensure!(selection.key().is_none(), "{problem}");
            client.note(problem);
            spared.insert(&part.key);
        }
        keys.retain(|key| !spared.contains(&key.to_string()));
        match mode {
            Mode::Delete => {}
            Mode::Orphan => refuse_held(client, &keys).await?,
            Mode::Withdraw => refuse_served(client, &fleet, &keys).await?,
        }
        Ok(Self { keys, fleet, mode })
    }

    /// Removes the messages to withdraw one by one, until NATS denies that. Those left are withdrawn by a tombstone.
    pub async fn remove_messages(
        &mut self,
        client: &Client,
        on_removed: impl Fn(&Key) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        while let Some(key) = self.keys.first() {
            if let Some(stored) = self.fleet.get(key) {
                match gc::remove(client, stored).await {
                    Err(error) if matches!(error.downcast_ref(), Some(Error::Denied(_))) => break,
                    removed => ensure!(removed?, "{} was changed meanwhile", words(key)),
                }
                on_removed(key)?;
            }
            self.keys.remove(0);
        }
        Ok(())
    }

    pub async fn tombstones(&self, client: &Client) -> anyhow::Result<Vec<Message>> {
        let keys = self.keys.iter().cloned();
        if self.mode == Mode::Withdraw {
            // A withdrawal orphans, so that it undoes nothing if a service starts after all.
            let withdrawal = |key| Some(Message::withdrawal(self.fleet.get(&key)?, key, Change::Orphan));
            return Ok(keys.filter_map(withdrawal).collect());
        }
        let change = if self.mode == Mode::Orphan { Change::Orphan } else { Change::Delete };
        // The order is reversed, so that claims go before their volumes.
        let mut tombstones =
            Vec::from_iter(keys.rev().map(|key| Message::tombstone(self.fleet.get(&key), key, change.clone())));
        foresee(client, &mut tombstones, &self.fleet).await?;
        Ok(tombstones)
    }
}

fn select(client: &Client, fleet: &Fleet, selection: &Selection, mode: Mode) -> anyhow::Result<Vec<Key>> {
    let named = selection.key();
    if named.is_none() && !selection.labels.is_empty() {
        client.note_lost_labels(fleet);
    }
    let mut selected = fleet.in_order();
    selected.retain(|(_, stored)| {
        // Only a name turns a pending orphaning into a deletion.
        let is_orphaning = mode != Mode::Withdraw && !stored.is_rewound() && stored.change() == Some(Change::Orphan);
        let is_leaving = stored.is_gone() || is_orphaning;
        (named.is_some() || !is_leaving) && selection.labels.matches(&stored.labels())
    });
    match named {
        Some(key) if selected.is_empty() => bail!("{} was not found", words(key)),
        None if selected.is_empty() => client.note("nothing to delete"),
        _ => {}
    }
    Ok(selected.into_iter().map(|(key, _)| key).collect())
}

/// Refuses a resource that shares no label with the one in the file. A name that NATS does not know passes, and gets
/// its tombstone, because after a loss of data its service still finds what it made.
fn refuse_foreign(declared: &[Message], fleet: &Fleet) -> anyhow::Result<()> {
    for Message { key, desired, .. } in declared {
        let Some(stored) = fleet.get(key).filter(|stored| !stored.is_gone()) else { continue };
        let theirs = stored.labels();
        let shares_one = desired.labels.iter().any(|(name, value)| theirs.get(name) == Some(value));
        ensure!(
            shares_one || theirs.is_empty() || desired.labels.is_empty(),
            "{} is labelled {}, unlike the one in the file, so nothing was deleted; delete it by name if it is yours",
            words(key),
            LabelSelector::of(theirs)
        );
    }
    Ok(())
}

/// The CSI controller would refuse too, but by then the tombstone has taken the spec's place in the stream.
async fn refuse_held(client: &Client, keys: &[Key]) -> anyhow::Result<()> {
    let is_storage = |key: &&Key| [Volume::NAME, Claim::NAME].contains(&key.kind.as_str());
    let names: Vec<_> = keys.iter().filter(is_storage).map(Key::to_string).collect();
    if names.is_empty() {
        return Ok(());
    }
    for volume in client.list_statuses([format!("{}.>", Volume::NAME)]).await?.statuses() {
        for holder in holders(volume) {
            let claim = format!("{}.{}.{}", Claim::NAME, holder.node, holder.claim);
            if names.contains(&claim) || names.contains(&volume.key()) {
                let is_doomed =
                    has_destroy_in_force(volume) && client.get(&volume.key()).await?.change() == Some(Change::Delete);
                let fix = match is_doomed {
                    true => {
                        "the volume's data is destroyed as soon as the claim is gone, so apply the volume again first, and only then release the claim"
                    }
                    false => "release or delete the claim first",
                };
                bail!("{} still holds {}, so nothing was orphaned; {fix}", words(claim), words(volume.key()));
            }
        }
    }
    Ok(())
}

async fn refuse_served(client: &Client, fleet: &Fleet, keys: &[Key]) -> anyhow::Result<()> {
    let liveness = client.ping(1, keys.iter().map(|key| Dependent::new(key, None))).await?;
    let is_served = |key: &&Key| fleet.get(key).is_some_and(|stored| !liveness.has_never_served(key, stored));
    let Some(key) = keys.iter().find(is_served) else { return Ok(()) };
    bail!("a service serves {} or has answered it, so nothing was withdrawn; delete it without --withdraw", words(key))
}

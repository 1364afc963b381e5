//! Taking a volume from a node, by releasing the node's claims on it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{bail, ensure};
use pillion_schemas::kinds::claim::{Claim, ClaimSpec, Want};
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, Name, Segment, State};
use serde_json::json;

use super::owners::owned;
use crate::message::Precondition;
use crate::text::words;
use crate::{Client, Fleet, Message, StoredResource, holders};

/// Only a claim can say that a node is off. For a node that has none, a claim of this name does, and is then deleted.
const PLACEHOLDER: &str = "declared-off";
/// This label marks a claim that was being deleted, and has come back only to carry a release's flags.
const LEAVING: &str = "pillion-leaving";

pub(super) fn placeholder_claim(node: &Segment, plugin: &str) -> Result<Key, Invalid> {
    Key::new(Claim::NAME, node.as_str(), &format!("{plugin}.{PLACEHOLDER}"))
}

fn is_leaving(stored: &StoredResource) -> bool {
    stored.change() == Some(Change::Delete) || stored.labels().contains_key(LEAVING)
}

/// What a release puts into a claim. Each flag speaks of this moment, so an earlier one is not carried over.
pub(super) struct Release<'a> {
    /// If this is not set, the claim keeps its own volume.
    pub(super) volume: Option<&'a Name>,
    pub(super) node_is_off: bool,
    pub(super) assume_detached: bool,
}

impl Release<'_> {
    pub(super) fn message(&self, key: &Key, fleet: &Fleet) -> Result<Message, Invalid> {
        let stored = fleet.get(key);
        let last = stored.and_then(StoredResource::spec::<Claim>);
        let volume = self.volume.or(last.as_ref().map(|last| &last.volume));
        let spec = ClaimSpec {
            volume: volume.cloned().unwrap_or(PLACEHOLDER.parse()?),
            read_only: last.as_ref().is_some_and(|last| last.read_only),
            want: Want::Released,
            node_is_off: self.node_is_off,
            assume_detached: self.assume_detached,
            existing: last.and_then(|last| last.existing),
        };
        let labels = match stored {
            // The label lets a second run finish the deletion if this one fails.
            Some(stored) if is_leaving(stored) => [(LEAVING.into(), "true".into())].into(),
            stored => stored.map(StoredResource::labels).unwrap_or_default(),
        };
        Ok(Message::replacing(stored, key.clone(), Desired { change: Change::Apply(json!(spec)), labels }))
    }
}

/// Publishes the releases and waits for them. Then it does the same with a tombstone for each claim that `must_go`.
pub(super) async fn release_and_delete(
    client: &Client,
    releases: &[Message],
    must_go: impl Fn(&Key) -> bool,
    timeout: Option<Duration>,
) -> anyhow::Result<()> {
    let mut wait = client.publish_for_wait(releases).await?;
    wait.until_settled(timeout).await?;
    let tombstone = |(key, generation): (&Key, u64)| Message {
        precondition: Precondition::Generation(generation),
        ..Message::tombstone(None, key.clone(), Change::Delete)
    };
    let mut tombstones = Vec::from_iter(wait.generations().filter(|(key, _)| must_go(key)).map(tombstone));
    loop {
        let deleted = async { client.publish_for_wait(&tombstones).await?.until_settled(timeout).await }.await;
        if deleted.is_ok() || !follow_stored_tombstones(client, &mut tombstones).await {
            return deleted;
        }
    }
}

/// A workload deletes its own claim as soon as that is released, just before or after this command does. So the tombstone
/// that NATS has is the one to wait for. Returns whether any is another than before.
async fn follow_stored_tombstones(client: &Client, tombstones: &mut [Message]) -> bool {
    let mut has_changed = false;
    for awaited in tombstones {
        let Ok(claim) = client.get(&awaited.key.to_string()).await else { return false };
        let Some(stored) = claim.message.clone().filter(|_| claim.change() == Some(Change::Delete)) else { continue };
        has_changed |= match &awaited.precondition {
            Precondition::AlreadyStored(known) => stored.generation > known.generation,
            _ => stored.body.as_ref() != awaited.body.as_bytes(),
        };
        awaited.precondition = Precondition::AlreadyStored(stored);
    }
    has_changed
}

#[derive(clap::Args)]
pub struct Detachment {
    /// The plugin's id
    plugin: Segment,
    /// The volume's name
    pub volume: Name,
    /// The node that holds it
    pub node: Segment,
    /// Declare that the machine is powered off, so that the volume is detached without it
    #[arg(long)]
    pub node_is_off: bool,
    /// Go on whatever the plugin answers. A node that answers must still be rid of its mounts first
    #[arg(long)]
    pub assume_detached: bool,
}

impl Detachment {
    /// Reads all of the node's claims on the plugin's volumes.
    pub async fn claims(&self, client: &Client) -> anyhow::Result<Fleet> {
        Ok(client.list([format!("{}.{}.{}.>", Claim::NAME, self.node, self.plugin)]).await?)
    }

    /// Returns the releases to publish.
    pub async fn plan(&self, client: &Client, claims: &Fleet) -> anyhow::Result<Vec<Message>> {
        let Self { ref plugin, ref volume, ref node, node_is_off, assume_detached } = *self;
        let mut keys = self.claims_on_volume(client, claims).await?;
        if keys.is_empty() {
            let hint = "`pillion get volume` shows the holders";
            ensure!(node_is_off, "no claim on `{node}` holds `{volume}` or asks for it; {hint}");
            keys.push(placeholder_claim(node, plugin.as_str())?);
        }
        // A workload lets go of a claim only once its tasks have stopped.
        let wanted = keys.iter().filter_map(|key| claims.get(key)).filter(|claim| !is_leaving(claim));
        if !node_is_off && let Some((_, problem)) = owned(client, wanted).await?.pop() {
            bail!("the claim has an owner whose tasks may be writing: {problem}");
        }
        let release = Release { volume: Some(volume), node_is_off, assume_detached };
        keys.iter().map(|key| Ok(release.message(key, claims)?)).collect()
    }

    pub async fn apply(
        &self,
        client: &Client,
        claims: &Fleet,
        releases: &[Message],
        timeout: Option<Duration>,
    ) -> anyhow::Result<()> {
        let placeholder = placeholder_claim(&self.node, self.plugin.as_str())?;
        let must_go = |key: &Key| *key == placeholder || claims.get(key).is_some_and(is_leaving);
        release_and_delete(client, releases, must_go, timeout).await
    }

    /// Returns the claims that hold the volume, and those that would take it next. On a node that is off, it adds those
    /// for which the controller may be waiting, although NATS no longer says which volume they had.
    async fn claims_on_volume(&self, client: &Client, claims: &Fleet) -> anyhow::Result<Vec<Key>> {
        let volume = Key::new(Volume::NAME, self.plugin.as_str(), self.volume.as_str())?;
        let volumes = client.list_statuses([format!("{}.{}.>", volume.kind, volume.scope)]).await?;
        ensure!(volumes.get(&volume).is_some(), "{} was not found", words(&volume));
        let (mut on_this, mut on_others) = (BTreeSet::new(), BTreeSet::new());
        for status in volumes.statuses() {
            for holder in holders(status).into_iter().filter(|holder| holder.node == self.node.as_str()) {
                let keys = if status.name == self.volume.as_str() { &mut on_this } else { &mut on_others };
                keys.insert(Key::new(Claim::NAME, &holder.node, &holder.claim)?);
            }
        }
        for (key, stored) in claims.in_order() {
            let is_in_force = stored.status().is_some_and(|status| match status.state {
                State::Rejected => status.enforced.is_some(),
                state => state != State::Deleted,
            });
            let is_meant = match stored.spec::<Claim>() {
                Some(spec) => spec.volume == self.volume,
                None => self.node_is_off && is_in_force && !on_others.contains(&key),
            };
            if is_meant {
                on_this.insert(key);
            }
        }
        Ok(Vec::from_iter(on_this))
    }
}

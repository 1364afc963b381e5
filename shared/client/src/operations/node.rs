//! Draining a node, and forgetting a dead one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use pillion_bus::{Error, Provider};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::image::Image;
use pillion_schemas::kinds::node::{AGENT, Node, NodeSpec};
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::kinds::workload::Workload;
use pillion_schemas::{Change, Desired, Key, Kind, Reason, Segment, State, Status, decode, kinds};
use serde_json::json;

use super::gc;
use super::volume::{self, Release};
use crate::text::words;
use crate::{Client, Fleet, Message, PING_TIMEOUT, holders};

/// Returns the message that sets `drain` in a node's spec, and changes nothing else.
pub async fn set_drain(client: &Client, node: &Segment, drain: bool) -> anyhow::Result<Message> {
    let key = Key::new(Node::NAME, node.as_str(), AGENT)?;
    let fleet = client.list([key.to_string()]).await?;
    let Some(stored) = fleet.get(&key) else { bail!("the node `{node}` was not found; `pillion get node` lists them") };
    let (spec, labels): (NodeSpec, _) = match stored.desired() {
        _ if stored.is_rewound() => bail!("NATS has lost the newest spec of `{node}`; apply it again first"),
        Some(Ok(Desired { change: Change::Apply(spec), labels })) => (decode::typed(&spec)?, labels),
        Some(Ok(_)) => Default::default(),
        None if stored.status().is_some_and(|status| status.generation == 0) => Default::default(),
        _ => bail!(
            "the spec in force on `{node}` is not in NATS, and its other fields would be lost; apply it again first"
        ),
    };
    let is_unchanged = spec.drain == drain;
    let change = Change::Apply(json!(NodeSpec { drain, ..spec }));
    let mut message = Message::replacing(Some(stored), key, Desired { change, labels });
    if is_unchanged {
        message.mark_unchanged(stored);
    }
    Ok(message)
}

/// Waits for a node's workloads to stop. If the time runs out, it returns the status of one that has not.
pub async fn until_drained(client: &Client, node: &Segment, timeout: Duration) -> Result<Option<Status>, Error> {
    let may_be_running = |status: &&Status| match (status.state, &status.enforced) {
        // A workload that was never accepted runs nothing.
        (State::Deleted, _) | (State::Rejected, None) => false,
        (_, Some(enforced)) => enforced.reason != Some(Reason::NodeDraining.into()),
        (_, None) => status.reason != Some(Reason::NodeDraining.into()),
    };
    let began = Instant::now();
    loop {
        let workloads = client.list([format!("{}.{node}.>", Workload::NAME)]).await?;
        let running = workloads.statuses().find(may_be_running);
        if running.is_none() || began.elapsed() >= timeout {
            return Ok(running.cloned());
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// A node that has resources in NATS, but no running service and no volume.
pub struct DeadNode<'a> {
    client: &'a Client,
    name: &'a Segment,
    resources: Fleet,
    running_elsewhere: Vec<Provider>,
}

impl<'a> DeadNode<'a> {
    pub async fn find(client: &'a Client, name: &'a Segment) -> anyhow::Result<Self> {
        let resources = resources_on(client, name).await?;
        ensure!(resources.resources().next().is_some(), "the node `{name}` was not found");
        Ok(Self { client, name, resources, running_elsewhere: refuse_unless_dead(client, name).await? })
    }

    /// Returns the keys of the resources that nothing will clean up after.
    pub fn abandoned(&self) -> Vec<&str> {
        self.resources.resources().filter(|stored| !stored.is_in(State::Deleted)).map(|stored| &*stored.key).collect()
    }

    pub async fn forget(&self, timeout: Duration) -> anyhow::Result<()> {
        self.delete_elsewhere(timeout).await.context("the node is not forgotten yet; run this again")?;
        for stored in resources_on(self.client, self.name).await?.resources() {
            let is_unchanged =
                self.resources.0.get(&stored.key).is_some_and(|old| old.generation() == stored.generation());
            let is_removed = (is_unchanged || stored.is_in(State::Deleted)) && gc::remove(self.client, stored).await?;
            ensure!(is_removed, "{} was changed meanwhile; run this again", words(&stored.key));
        }
        Ok(())
    }

    /// Deletes the resources that the cluster's services have records of, since those would report on them again.
    /// Each CSI controller is told that the node is off, or it might wait for the node's word.
    async fn delete_elsewhere(&self, timeout: Duration) -> anyhow::Result<()> {
        let mut recorded = self.resources.in_order();
        recorded.retain(|(_, stored)| stored.status().is_some() && !stored.is_in(State::Deleted));
        let of_kind = |kind| recorded.iter().map(|(key, _)| key.clone()).filter(move |key| key.kind.as_str() == kind);

        let mut claims = BTreeSet::from_iter(of_kind(Claim::NAME));
        let controllers = self.running_elsewhere.iter().filter(|provider| provider.kind == Claim::NAME);
        let plugins = controllers.filter_map(|controller| controller.name_prefix.as_ref());
        claims.extend(plugins.filter_map(|plugin| volume::placeholder_claim(self.name, plugin).ok()));
        let release = Release { volume: None, node_is_off: true, assume_detached: false };
        let releases = claims.iter().map(|key| release.message(key, &self.resources)).collect::<Result<Vec<_>, _>>()?;
        volume::release_and_delete(self.client, &releases, |_| true, Some(timeout)).await?;

        let tombstone = |key| Message::tombstone(self.resources.get(&key), key, Change::Delete);
        let tombstones = Vec::from_iter(of_kind(Image::NAME).map(tombstone));
        self.client.publish_for_wait(&tombstones).await?.until_settled(Some(timeout)).await
    }
}

/// Only the kinds whose scope is a node are read, since a datacenter or a plugin may have the same name.
async fn resources_on(client: &Client, node: &Segment) -> Result<Fleet, Error> {
    let kinds = kinds::ALL.iter().filter(|kind| kind.scope == Node::SCOPE);
    client.list(kinds.map(|kind| format!("{}.{node}.>", kind.name))).await
}

/// Fails if a service answers on the node, or the node holds a volume. It returns the services that run elsewhere.
pub async fn refuse_unless_dead(client: &Client, node: &Segment) -> anyhow::Result<Vec<Provider>> {
    let is_on_node = |provider: &Provider| {
        provider.scope == node.as_str() && !kinds::find(&provider.kind).is_ok_and(|kind| kind.scope != Node::SCOPE)
    };
    let running = client.bus.providers(PING_TIMEOUT, is_on_node).await?;
    if let Some(alive) = running.iter().find(|provider| is_on_node(provider)) {
        bail!("{} still answers on `{node}`; stop the node's services first", alive.service);
    }
    for volume in client.list_statuses([format!("{}.>", Volume::NAME)]).await?.statuses() {
        if holders(volume).iter().any(|holder| holder.node == node.as_str()) {
            let detach = format!("pillion volume detach {} {} {node} --node-is-off", volume.scope, volume.name);
            bail!("`{node}` still holds {}; once the machine is off, run `{detach}`", words(volume.key()));
        }
    }
    Ok(running)
}

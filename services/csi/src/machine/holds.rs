//! The record of who holds a volume and how far each call has come.
//!
//! It is one record for the whole volume, so a conditional write decides between two claims even
//! when two controllers run. It holds all that teardown needs, since by then the `volume`, the
//! claim's spec and the node may all be gone.

use std::collections::{BTreeMap, BTreeSet};

use pillion_schemas::kinds::volume::{Holder, HolderStep, VolumeResult};
use pillion_schemas::{Key, Stamp};
use serde::{Deserialize, Serialize};

use super::{Call, Direction, Layer, Progress, Task};
use crate::calls::{Context, Effect, NodeId, Placement, Volume};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Holds {
    pub(crate) volume: Volume,
    /// Makes each checkpoint a write, which proves that no other controller has moved on.
    pub(crate) calls: u64,
    pub(crate) nodes: BTreeMap<String, OnNode>,
}

/// What answers under a node's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(crate) boot: String,
    /// Drawn once, and kept in the state directory.
    pub(crate) state_id: u64,
    /// If the plugin has given one.
    pub(crate) node_id: Option<NodeId>,
}

impl Machine {
    /// A replacement under the old name proves nothing about the old machine, which may still be writing.
    /// The plugin's id can tell two apart, but not show that they are one: it is often the host name.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let by_plugin = self.node_id.as_ref().zip(other.node_id.as_ref()).map(|(one, other)| one == other);
        self.boot == other.boot || (self.state_id == other.state_id && by_plugin != Some(false))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct OnNode {
    /// Tells this stay on the node from earlier ones.
    pub(crate) id: u64,
    /// As it was when the hold was taken, but for the boot.
    pub(crate) machine: Machine,
    pub(crate) attaches: bool,
    pub(crate) attach_read_only: bool,
    pub(crate) attach: Progress,
    pub(crate) publish_context: Context,
    /// If the plugin stages volumes.
    pub(crate) staging_path: Option<String>,
    pub(crate) stage: Progress,
    pub(crate) claims: BTreeMap<String, Hold>,
    /// The node was declared off, so only the detach is left.
    pub(crate) written_off: bool,
    /// If the mounts are another program's: its other mounts of the volume, which must go before the detach.
    pub(crate) foreign: Option<BTreeSet<String>>,
    /// The node has said that none of this is mounted, and nothing has been published since.
    #[serde(default)]
    pub(crate) is_idle: bool,
    /// The `volume` resource's message when the stay began.
    #[serde(default)]
    pub(crate) declared: Stamp,
    /// The highest fence from before the node's last order, or 0. Of two copies of a stay, it tells the newer.
    #[serde(default)]
    pub(crate) ordered_after: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Hold {
    /// Tells this hold from earlier ones of the same claim.
    pub(crate) id: u64,
    pub(crate) read_only: bool,
    pub(crate) target_path: String,
    pub(crate) publish: Progress,
    /// A release that has begun runs to its end, whatever is wanted by then.
    pub(crate) releasing: bool,
    /// The generation of a `node_is_off` that spoke of an earlier boot. 0 keeps a tombstone from inheriting one.
    pub(crate) lapsed: Option<u64>,
    /// Why the last call failed.
    pub(crate) waiting: Option<String>,
    /// The claim's message that it was taken for. The node keeps it too, so an older message cannot undo the hold.
    #[serde(default)]
    pub(crate) asked: Stamp,
}

impl Hold {
    /// Whether it is in force on a node's word, or after a refuted `node_is_off`.
    pub(crate) fn is_adopted(&self) -> bool {
        !self.releasing && self.lapsed == Some(0)
    }
}

/// What the controller adds to a node's [`Placement`].
pub(crate) struct Terms {
    /// A number that no earlier hold had.
    pub(crate) id: u64,
    pub(crate) read_only: bool,
    pub(crate) attaches: bool,
    pub(crate) attach_read_only: bool,
    /// The messages of the claim and of the volume.
    pub(crate) asked: Stamp,
    pub(crate) declared: Stamp,
}

impl OnNode {
    /// The layers that apply to `hold`, in the order of going up.
    pub(super) fn layers(&self, hold: &Hold) -> impl DoubleEndedIterator<Item = (Layer, Progress)> + use<> {
        let attach = self.attaches.then_some((Layer::Attach, self.attach));
        // For another program's mounts, this is also where the node looks for its other ones.
        let stage = (self.staging_path.is_some() || self.foreign.is_some()).then_some((Layer::Stage, self.stage));
        [attach, stage, Some((Layer::Publish, hold.publish))].into_iter().flatten()
    }

    fn progress(&mut self, claim: &str, layer: Layer) -> Option<&mut Progress> {
        let hold = self.claims.get_mut(claim)?;
        Some(match layer {
            Layer::Attach => &mut self.attach,
            Layer::Stage => &mut self.stage,
            Layer::Publish => &mut hold.publish,
        })
    }

    /// Records how a call ended, and returns where that leaves its layer.
    pub(crate) fn conclude(&mut self, task: &Task, failure: Option<Effect>) -> Progress {
        let after = task.before.after(task.call.direction, failure);
        self.progress(&task.claim, task.call.layer).into_iter().for_each(|progress| *progress = after);
        after
    }

    fn step(&self, hold: &Hold) -> HolderStep {
        let goal = if hold.releasing { Direction::Down } else { Direction::Up };
        let mut open =
            self.layers(hold).filter(|(_, progress)| progress.next_call(goal).is_some()).map(|(layer, _)| layer);
        match (hold.releasing, if hold.releasing { open.next_back() } else { open.next() }) {
            (false, Some(Layer::Attach)) => HolderStep::Attaching,
            (false, Some(Layer::Stage)) => HolderStep::Staging,
            (false, Some(Layer::Publish)) => HolderStep::Publishing,
            (false, None) => HolderStep::Published,
            (true, Some(Layer::Publish)) => HolderStep::Unpublishing,
            (true, Some(Layer::Stage)) => HolderStep::Unstaging,
            (true, _) => HolderStep::Detaching,
        }
    }
}

impl Holds {
    pub(crate) fn new(volume: Volume) -> Self {
        Self { volume, calls: 0, nodes: BTreeMap::new() }
    }

    pub(crate) fn of(&self, claim: &Key) -> Option<(&OnNode, &Hold)> {
        let node = self.nodes.get(claim.scope.as_str())?;
        Some((node, node.claims.get(claim.name.as_str())?))
    }

    pub(crate) fn hold_mut(&mut self, claim: &Key) -> Option<&mut Hold> {
        self.nodes.get_mut(claim.scope.as_str())?.claims.get_mut(claim.name.as_str())
    }

    /// Every hold, with its node and its claim's name.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&str, &str, &Hold)> {
        self.nodes
            .iter()
            .flat_map(|(node, on)| on.claims.iter().map(move |(name, hold)| (node.as_str(), name.as_str(), hold)))
    }

    pub(crate) fn take(&mut self, claim: &Key, placement: Placement, terms: &Terms) {
        let Placement { machine, staging_path, target_path, foreign, .. } = placement;
        let (releasing, id) = (foreign.is_some(), terms.id);
        let start = if releasing { Progress::Unsure } else { Progress::Down };
        let node = self.nodes.entry(claim.scope.to_string()).or_insert(OnNode {
            id,
            machine,
            attaches: terms.attaches,
            attach_read_only: terms.attach_read_only,
            attach: start,
            publish_context: Context::new(),
            staging_path,
            stage: start,
            claims: BTreeMap::new(),
            written_off: false,
            foreign: None,
            is_idle: false,
            declared: terms.declared,
            ordered_after: 0,
        });
        foreign.into_iter().for_each(|others| node.foreign.get_or_insert_default().extend(others));
        let hold = Hold {
            id,
            read_only: terms.read_only,
            target_path,
            publish: start,
            releasing,
            lapsed: None,
            waiting: None,
            asked: terms.asked,
        };
        node.claims.insert(claim.name.to_string(), hold);
    }

    /// A hold that has only a detach left, for what the plugin lists on a node that is off.
    pub(crate) fn take_attachment(&mut self, claim: &Key, node_id: Option<NodeId>, terms: &Terms) {
        let machine = Machine { boot: String::new(), state_id: 0, node_id };
        self.take(
            claim,
            Placement { machine, session: 0, staging_path: None, target_path: String::new(), foreign: None },
            terms,
        );
        self.write_off(claim);
        self.nodes.get_mut(claim.scope.as_str()).into_iter().for_each(|stay| stay.attach = Progress::Unsure);
    }

    /// The checkpoint before a call on the way to `goal`. With the highest fence so far, if the node may be sent an order.
    pub(crate) fn announce(
        &mut self,
        claim: &Key,
        call: Call,
        goal: Direction,
        last_fence: Option<u64>,
    ) -> Option<Task> {
        self.hold_mut(claim)?.releasing |= goal == Direction::Down;
        self.calls += 1;
        let stay = self.nodes.get_mut(claim.scope.as_str())?;
        stay.ordered_after = last_fence.filter(|_| call.layer != Layer::Attach).unwrap_or(stay.ordered_after);
        stay.is_idle &= (call.layer, call.direction) != (Layer::Publish, Direction::Up);
        let progress = stay.progress(claim.name.as_str(), call.layer)?;
        let before = std::mem::replace(progress, Progress::during(call.direction));
        Some(Task { claim: claim.name.to_string(), call, before })
    }

    /// Takes the operator's word that the node is off, in place of the node's own that the claim's mounts are gone.
    pub(crate) fn write_off(&mut self, claim: &Key) {
        if let Some(hold) = self.hold_mut(claim) {
            (hold.publish, hold.releasing, hold.waiting) = (Progress::Down, true, None);
        }
        if let Some(node) = self.nodes.get_mut(claim.scope.as_str()).filter(|node| node.claims.len() == 1) {
            (node.stage, node.written_off) = (Progress::Down, true);
        }
    }

    /// Returns what is left of the node's stay, if this has ended it.
    pub(crate) fn let_go(&mut self, claim: &Key) -> Option<OnNode> {
        let node = self.nodes.get_mut(claim.scope.as_str())?;
        node.claims.remove(claim.name.as_str());
        node.claims.is_empty().then(|| self.nodes.remove(claim.scope.as_str())).flatten()
    }

    pub(crate) fn summary(&self) -> VolumeResult {
        let attached = self.nodes.iter().filter(|(_, node)| !node.attaches || node.attach != Progress::Down);
        let holder = |(node, name, hold): (&str, &str, &Hold)| Holder {
            node: node.into(),
            claim: name.into(),
            step: self.nodes[node].step(hold),
            waiting: hold.waiting.clone(),
        };
        VolumeResult {
            claims: self.all().map(|(node, name, _)| format!("{node}.{name}")).collect(),
            attached: attached.map(|(name, _)| name.clone()).collect(),
            holders: self.all().map(holder).collect(),
        }
    }
}

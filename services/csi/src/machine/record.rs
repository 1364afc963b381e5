//! The controller's record of who holds a volume and how far each call has come.
//!
//! One record covers the whole volume, so a conditional write decides between two claims even when two controllers run.
//! It has all that teardown needs, since by then the `volume`, the claim's spec and the node may be gone.

use std::collections::{BTreeMap, BTreeSet};

use pillion_schemas::kinds::volume::{Holder, HolderStep, OnDelete, Override, VolumeResult};
use pillion_schemas::{Key, Stamp};
use serde::{Deserialize, Serialize};

use super::{
    Call, Context, Direction, Effect, Layer, NodeId, NodeOffer, Operation, Progress, Provision, VolumeSettings,
    is_default,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct VolumeRecord {
    pub(crate) volume: VolumeSettings,
    /// This count makes each checkpoint a write, which proves that no other controller has moved on.
    pub(crate) calls: u64,
    pub(crate) nodes: BTreeMap<String, Attachment>,
    /// There is a provision only if pillion has asked the plugin to make the volume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) provision: Option<Provision>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) overrides: Vec<Override>,
}

/// These ids tell which machine, and which boot of it, answers under a node's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct MachineId {
    pub(crate) boot: String,
    /// This random number is kept in the node's state directory.
    pub(crate) state_id: u64,
    pub(crate) node_id: Option<NodeId>,
}

impl MachineId {
    /// A replacement under the old name proves nothing about the old machine, which may still be writing.
    /// The plugin's id can tell two apart, but not show that they are one: it is often the host name.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let by_plugin = self.node_id.as_ref().zip(other.node_id.as_ref()).map(|(one, other)| one == other);
        self.boot == other.boot || (self.state_id == other.state_id && by_plugin != Some(false))
    }
}

/// An attachment is all that a volume has on one node, from the first claim's hold there until the last is released.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Attachment {
    /// The id tells this attachment from earlier ones on the same node.
    pub(crate) id: u64,
    /// The machine is the one that the first hold was taken on. Its ids are updated only one at a time.
    pub(crate) machine: MachineId,
    pub(crate) attaches: bool,
    pub(crate) attach_read_only: bool,
    /// The plugin can attach read-only, and was asked not to. So this node counts as a writer until it is detached.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) attach_writable: bool,
    pub(crate) attach: Progress,
    pub(crate) publish_context: Context,
    /// There is a staging path only if the plugin stages volumes.
    pub(crate) staging_path: Option<String>,
    pub(crate) stage: Progress,
    pub(crate) claims: BTreeMap<String, Hold>,
    /// The node was declared off, so only the detach is left.
    pub(crate) written_off: bool,
    /// If the mounts are another program's, these are its other mounts of the volume, which must go before the detach.
    pub(crate) foreign: Option<BTreeSet<String>>,
    /// The node has said that none of this is mounted, and nothing has been published since.
    #[serde(default)]
    pub(crate) is_idle: bool,
    /// The stamp is that of the `volume` resource's message when the attachment began.
    #[serde(default, rename = "declared")]
    pub(crate) volume_stamp: Stamp,
    /// This is the highest fence from before the node's last request, or 0. It tells which of two copies is newer.
    #[serde(default, rename = "ordered_after")]
    pub(crate) requested_after: u64,
}

/// A hold is one claim's share of an attachment.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Hold {
    /// The id tells this hold from earlier ones of the same claim.
    pub(crate) id: u64,
    pub(crate) read_only: bool,
    pub(crate) target_path: String,
    pub(crate) publish: Progress,
    /// A release that has begun runs to its end, whatever is wanted by then.
    pub(crate) releasing: bool,
    /// The node was seen alive after every `node_is_off` up to this generation, so those no longer count. It is 0 for a
    /// hold that the node itself reported, with no such message.
    pub(crate) lapsed: Option<u64>,
    /// The text says why the last call failed.
    pub(crate) waiting: Option<String>,
    /// The hold was taken, or last set up further, for this message of the claim. The node keeps it too, so an older one
    /// cannot undo the hold.
    #[serde(default, rename = "asked")]
    pub(crate) claim_stamp: Stamp,
    /// The hold is read-only, and the node found that its target can be written all the same.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_writable: bool,
}

/// A hold is listed with its node and its claim's name.
pub(crate) type NamedHold<'a> = (&'a str, &'a str, &'a Hold);

impl Hold {
    /// An adopted hold is in force because a node reported it, or because a `node_is_off` was refuted.
    pub(crate) fn is_adopted(&self) -> bool {
        !self.releasing && self.lapsed == Some(0)
    }
}

/// A node answers with a placement to say where a claim would go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) machine: MachineId,
    /// The session changes whenever the node has been out of touch.
    pub(crate) session: u64,
    pub(crate) staging_path: Option<String>,
    pub(crate) target_path: String,
    /// For another program's mount, these are its other mounts of the same volume.
    pub(crate) foreign: Option<BTreeSet<String>>,
    /// A node of the first release makes no offer.
    #[serde(default)]
    pub(crate) offer: Option<NodeOffer>,
}

/// The controller adds these to a node's [`Placement`] to make a hold.
pub(crate) struct HoldOptions {
    pub(crate) id: u64,
    pub(crate) read_only: bool,
    pub(crate) attaches: bool,
    pub(crate) can_attach_read_only: bool,
    pub(crate) claim_stamp: Stamp,
    pub(crate) volume_stamp: Stamp,
}

impl Attachment {
    /// Returns the layers that apply to `hold`, in the order of going up.
    pub(super) fn layers(&self, hold: &Hold) -> impl DoubleEndedIterator<Item = (Layer, Progress)> + use<> {
        let attach = self.attaches.then_some((Layer::Attach, self.attach));
        // For another program's mounts, the node also looks for that program's other mounts at this layer.
        let stage = (self.staging_path.is_some() || self.foreign.is_some()).then_some((Layer::Stage, self.stage));
        [attach, stage, Some((Layer::Publish, hold.publish))].into_iter().flatten()
    }

    /// Checks whether the hold's first call was turned down, so that there is nothing of it in the plugin.
    pub(super) fn is_refused(&self, hold: &Hold) -> bool {
        hold.waiting.is_some() && !hold.releasing && self.layers(hold).all(|(_, progress)| progress == Progress::Down)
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
    pub(crate) fn record_outcome(&mut self, operation: &Operation, failure: Option<Effect>) -> Progress {
        let after = operation.before.after(operation.call.direction, failure);
        self.progress(&operation.claim, operation.call.layer).into_iter().for_each(|progress| *progress = after);
        after
    }

    /// A node remarks on a publish only to say that the target is not read-only.
    pub(crate) fn record_remark(&mut self, operation: &Operation, has_remark: bool) {
        let is_publish = operation.call == Call { layer: Layer::Publish, direction: Direction::Up };
        if let Some(hold) = self.claims.get_mut(&operation.claim).filter(|_| is_publish) {
            hold.is_writable = has_remark;
        }
    }

    fn step(&self, hold: &Hold) -> HolderStep {
        let goal = if hold.releasing { Direction::Down } else { Direction::Up };
        let mut open = self.layers(hold).filter(|(_, progress)| progress.next_call(goal).is_some());
        let next = if hold.releasing { open.next_back() } else { open.next() };
        match (hold.releasing, next.map(|(layer, _)| layer)) {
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

impl VolumeRecord {
    pub(crate) fn new(volume: VolumeSettings) -> Self {
        Self { volume, calls: 0, nodes: BTreeMap::new(), provision: None, overrides: Vec::new() }
    }

    /// Returns the record to put a hold into. Only while there are holds does a record keep its own settings.
    pub(crate) fn for_hold(stored: Option<&Self>, volume: &VolumeSettings) -> Self {
        let mut record = stored.cloned().unwrap_or_else(|| Self::new(volume.clone()));
        if record.nodes.is_empty() {
            record.volume.clone_from(volume);
        }
        record
    }

    /// An empty record is not stored.
    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.provision.is_none() && self.overrides.is_empty()
    }

    /// Checks whether the plugin has carried out a call for one of the holds, which proves that the volume exists.
    pub(crate) fn has_anything_up(&self) -> bool {
        let is_up = |(_, progress): (Layer, Progress)| progress == Progress::Up;
        self.nodes.values().any(|on| on.claims.values().any(|hold| on.layers(hold).any(is_up)))
    }

    pub(crate) fn of(&self, claim: &Key) -> Option<(&Attachment, &Hold)> {
        let attachment = self.nodes.get(claim.scope.as_str())?;
        Some((attachment, attachment.claims.get(claim.name.as_str())?))
    }

    pub(crate) fn hold_mut(&mut self, claim: &Key) -> Option<&mut Hold> {
        self.nodes.get_mut(claim.scope.as_str())?.claims.get_mut(claim.name.as_str())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = NamedHold<'_>> {
        let nodes = self.nodes.iter();
        nodes.flat_map(|(node, on)| on.claims.iter().map(move |(name, hold)| (node.as_str(), name.as_str(), hold)))
    }

    pub(crate) fn take(&mut self, claim: &Key, placement: Placement, options: &HoldOptions) {
        let Placement { machine, staging_path, target_path, foreign, .. } = placement;
        let (releasing, id) = (foreign.is_some(), options.id);
        let start = if releasing { Progress::Unsure } else { Progress::Down };
        let attach_read_only = options.can_attach_read_only && self.volume.wants_read_only_attach(options.read_only);
        let attachment = self.nodes.entry(claim.scope.to_string()).or_insert(Attachment {
            id,
            machine,
            attaches: options.attaches,
            attach_read_only,
            attach_writable: options.can_attach_read_only && !options.read_only,
            attach: start,
            publish_context: Context::new(),
            staging_path,
            stage: start,
            claims: BTreeMap::new(),
            written_off: false,
            foreign: None,
            is_idle: false,
            volume_stamp: options.volume_stamp,
            requested_after: 0,
        });
        foreign.into_iter().for_each(|others| attachment.foreign.get_or_insert_default().extend(others));
        let hold = Hold {
            id,
            read_only: options.read_only,
            target_path,
            publish: start,
            releasing,
            lapsed: None,
            waiting: None,
            claim_stamp: options.claim_stamp,
            is_writable: false,
        };
        attachment.claims.insert(claim.name.to_string(), hold);
    }

    /// Takes a hold that has only a detach left, for what the plugin lists on a node that is off.
    pub(crate) fn take_for_detach(&mut self, claim: &Key, node_id: Option<NodeId>, options: &HoldOptions) {
        let machine = MachineId { boot: String::new(), state_id: 0, node_id };
        let placement =
            Placement { machine, session: 0, staging_path: None, target_path: "".into(), foreign: None, offer: None };
        self.take(claim, placement, options);
        self.write_off(claim);
        if let Some(attachment) = self.nodes.get_mut(claim.scope.as_str()) {
            attachment.attach = Progress::Unsure;
        }
    }

    /// Records a call on the way to `goal` before it is made. `last_fence` is given if the node may be sent a request.
    pub(crate) fn checkpoint(
        &mut self,
        claim: &Key,
        call: Call,
        goal: Direction,
        last_fence: Option<u64>,
    ) -> Option<Operation> {
        self.hold_mut(claim)?.releasing |= goal == Direction::Down;
        self.calls += 1;
        let attachment = self.nodes.get_mut(claim.scope.as_str())?;
        if call.layer != Layer::Attach {
            attachment.requested_after = last_fence.unwrap_or(attachment.requested_after);
        }
        attachment.is_idle &= (call.layer, call.direction) != (Layer::Publish, Direction::Up);
        let progress = attachment.progress(claim.name.as_str(), call.layer)?;
        let before = std::mem::replace(progress, Progress::during(call.direction));
        Some(Operation { claim: claim.name.to_string(), call, before, is_forced: false })
    }

    /// Takes the operator's word that the node is off, in place of the node's own that the claim's mounts are gone.
    pub(crate) fn write_off(&mut self, claim: &Key) {
        if let Some(hold) = self.hold_mut(claim) {
            (hold.publish, hold.releasing, hold.waiting) = (Progress::Down, true, None);
        }
        let Some(attachment) = self.nodes.get_mut(claim.scope.as_str()) else { return };
        if attachment.claims.len() == 1 {
            (attachment.stage, attachment.written_off) = (Progress::Down, true);
        }
    }

    /// Returns what is left of the attachment, if this was its last hold.
    pub(crate) fn release_hold(&mut self, claim: &Key) -> Option<Attachment> {
        let attachment = self.nodes.get_mut(claim.scope.as_str())?;
        attachment.claims.remove(claim.name.as_str());
        attachment.claims.is_empty().then(|| self.nodes.remove(claim.scope.as_str())).flatten()
    }

    /// Returns the part of the volume's result that the record knows.
    pub(crate) fn summary(&self) -> VolumeResult {
        let attached =
            self.nodes.iter().filter(|(_, attachment)| !attachment.attaches || attachment.attach != Progress::Down);
        let holder = |(node, name, hold): NamedHold<'_>| {
            let step = self.nodes[node].step(hold);
            Holder { node: node.into(), claim: name.into(), step, waiting: hold.waiting.clone() }
        };
        VolumeResult {
            external_id: self.made().map(|made| made.id.clone()).unwrap_or_default(),
            capacity_bytes: self.made().map(|made| made.storage().0),
            on_delete: OnDelete::Keep,
            overrides: self.overrides.clone(),
            claims: self.all().map(|(node, name, _)| format!("{node}.{name}")).collect(),
            attached: attached.map(|(name, _)| name.clone()).collect(),
            holders: self.all().map(holder).collect(),
        }
    }
}

//! The record of who holds a volume and how far each call has come. No I/O.
//!
//! It is one record for the whole volume, so a conditional write decides between two claims even
//! when two controllers run. It holds all that teardown needs, since by then the `volume`, the
//! claim's spec and the node may all be gone.

use std::collections::BTreeMap;

use pillion_schemas::Key;
use pillion_schemas::kinds::volume::VolumeResult;
use serde::{Deserialize, Serialize};

use crate::calls::{Context, Effect, NodeId, Placement, Volume};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Holds {
    pub(super) volume: Volume,
    /// Makes each checkpoint a write, which proves that no other controller has moved on.
    pub(super) calls: u64,
    pub(super) nodes: BTreeMap<String, OnNode>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OnNode {
    /// If the plugin attaches volumes.
    pub(super) node_id: Option<NodeId>,
    pub(super) attach_read_only: bool,
    pub(super) attach: Progress,
    pub(super) publish_context: Context,
    /// If the plugin stages volumes.
    pub(super) staging_path: Option<String>,
    pub(super) stage: Progress,
    pub(super) claims: BTreeMap<String, Hold>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Hold {
    pub(super) read_only: bool,
    pub(super) target_path: String,
    pub(super) publish: Progress,
    /// A release that has begun runs to its end, whatever is wanted by then.
    pub(super) releasing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Progress {
    Down,
    /// A call to go up may be under way, or may yet land.
    Raising,
    Up,
    /// A call to go down may be under way, or may yet land.
    Lowering,
    /// No call is under way, but the last one failed part-way.
    Unsure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layer {
    Attach,
    Stage,
    Publish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Up,
    Down,
}

impl Progress {
    /// The call to make on the way to `goal`, if any.
    ///
    /// A call that timed out can land after its opposite. So it is sent again until the plugin
    /// itself answers, and only then undone.
    pub(super) fn next_call(self, goal: Direction) -> Option<Direction> {
        match (self, goal) {
            (Self::Raising, _) => Some(Direction::Up),
            (Self::Lowering, _) => Some(Direction::Down),
            (Self::Up, Direction::Up) | (Self::Down, Direction::Down) => None,
            _ => Some(goal),
        }
    }

    pub(super) fn during(call: Direction) -> Self {
        if call == Direction::Up { Self::Raising } else { Self::Lowering }
    }

    /// Where a call that started from `self` has led.
    pub(super) fn after(self, call: Direction, failure: Option<Effect>) -> Self {
        match failure {
            None if call == Direction::Up => Self::Up,
            None => Self::Down,
            Some(Effect::NotSent) => self,
            Some(Effect::Refused) if !self.is_unsettled() => self,
            Some(Effect::Refused | Effect::Partial) => Self::Unsure,
            Some(Effect::Unknown) => Self::during(call),
        }
    }

    pub(super) fn is_unsettled(self) -> bool {
        matches!(self, Self::Raising | Self::Lowering)
    }
}

impl Holds {
    pub(super) fn new(volume: Volume) -> Self {
        Self { volume, calls: 0, nodes: BTreeMap::new() }
    }

    pub(super) fn of(&self, claim: &Key) -> Option<(&OnNode, &Hold)> {
        let node = self.nodes.get(claim.scope.as_str())?;
        Some((node, node.claims.get(claim.name.as_str())?))
    }

    /// Every hold, with its node and its claim's name.
    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &str, &Hold)> {
        self.nodes
            .iter()
            .flat_map(|(node, on)| on.claims.iter().map(move |(name, hold)| (node.as_str(), name.as_str(), hold)))
    }

    pub(super) fn take(&mut self, claim: &Key, read_only: bool, placement: Placement, attach_read_only: bool) {
        let node = self.nodes.entry(claim.scope.to_string()).or_insert(OnNode {
            node_id: placement.node_id,
            attach_read_only,
            attach: Progress::Down,
            publish_context: Context::new(),
            staging_path: placement.staging_path,
            stage: Progress::Down,
            claims: BTreeMap::new(),
        });
        let hold = Hold { read_only, target_path: placement.target_path, publish: Progress::Down, releasing: false };
        node.claims.insert(claim.name.to_string(), hold);
    }

    pub(super) fn let_go(&mut self, claim: &Key) {
        if let Some(node) = self.nodes.get_mut(claim.scope.as_str()) {
            node.claims.remove(claim.name.as_str());
        }
        self.nodes.retain(|_, node| !node.claims.is_empty());
    }

    /// Records a layer's progress on the way to `goal`, and returns what it was.
    pub(super) fn set(&mut self, claim: &Key, layer: Layer, progress: Progress, goal: Direction) -> Option<Progress> {
        let node = self.nodes.get_mut(claim.scope.as_str())?;
        let hold = node.claims.get_mut(claim.name.as_str())?;
        hold.releasing |= goal == Direction::Down;
        let place = match layer {
            Layer::Attach => &mut node.attach,
            Layer::Stage => &mut node.stage,
            Layer::Publish => &mut hold.publish,
        };
        Some(std::mem::replace(place, progress))
    }

    pub(super) fn summary(&self) -> VolumeResult {
        let attached = self.nodes.iter().filter(|(_, node)| node.node_id.is_none() || node.attach != Progress::Down);
        VolumeResult {
            claims: self.all().map(|(node, name, _)| format!("{node}.{name}")).collect(),
            attached: attached.map(|(name, _)| name.clone()).collect(),
        }
    }
}

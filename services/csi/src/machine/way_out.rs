//! Decides when a release may go on without the plugin's OK: on the mount table's word, or on the operator's.

use pillion_schemas::kinds::volume::Override;
use serde::{Deserialize, Serialize};

use super::{Call, Direction, Effect, Layer, VolumeRecord};

/// A volume's record keeps this many overrides.
const KEPT_OVERRIDES: usize = 8;
/// A plugin's controller keeps this many doubts.
const KEPT_DOUBTS: usize = 256;

/// A node knows this about an unpublish or an unstage, beside how it ended.
#[derive(Clone, Copy)]
pub(crate) struct Unmount {
    /// All that the call has to undo shows on the node. That is not so for a block device that is staged.
    pub(crate) leaves_traces: bool,
    /// The call has been sent before, so an answer now shows that the plugin is no longer at work on it.
    pub(crate) is_repeat: bool,
    /// The claim says `assume_detached`.
    pub(crate) is_forced: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Done,
    Overruled,
    StillMounted,
    Failed,
}

impl Unmount {
    /// The mount table has the last word: an OK does not prove an unmount, and some plugins fail for ever after one.
    pub(crate) fn verdict(self, failure: Option<Effect>, is_still_mounted: bool) -> Verdict {
        match failure {
            Some(Effect::NotSent | Effect::Unknown) if !self.is_forced => Verdict::Failed,
            _ if is_still_mounted => Verdict::StillMounted,
            None | Some(Effect::NotFound) => Verdict::Done,
            Some(Effect::Refused) if self.leaves_traces => Verdict::Done,
            Some(Effect::Partial) if self.leaves_traces && self.is_repeat => Verdict::Done,
            _ if self.is_forced => Verdict::Overruled,
            _ => Verdict::Failed,
        }
    }
}

/// Returns how a release's failed call counts under `assume_detached`, if that changes it. An unmount is for its node
/// to judge, so the controller never lets go of a volume that a node still has mounted.
pub(crate) fn overrule(call: Call, failure: Effect) -> Option<Option<Effect>> {
    match (call.direction, call.layer) {
        // The call was only to be settled, and now counts as answered.
        (Direction::Up, _) if !failure.is_an_answer() => Some(Some(Effect::Partial)),
        (Direction::Down, Layer::Attach) => Some(None),
        _ => None,
    }
}

impl VolumeRecord {
    pub(crate) fn note_override(&mut self, new: Override) {
        self.overrides.retain(|old| (&old.node, &old.call) != (&new.node, &new.call));
        self.overrides.push(new);
        self.overrides.drain(..self.overrides.len().saturating_sub(KEPT_OVERRIDES));
    }
}

/// A call that was overruled may yet mount the volume on this node, and the plugin may go on listing it there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Doubt {
    pub(crate) volume_id: String,
    pub(crate) node: String,
    /// The plugin has this id for the node, or none.
    pub(crate) node_id: Option<String>,
}

/// Doubts are kept apart from the volumes' records, since they have to outlast the `volume` resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Doubts(Vec<Doubt>);

impl Doubts {
    pub(crate) fn about<'a>(&'a self, volume_id: &'a str) -> impl Iterator<Item = &'a Doubt> {
        self.0.iter().filter(move |doubt| doubt.volume_id == volume_id)
    }

    pub(crate) fn raise(&mut self, doubt: Doubt) {
        self.end(&doubt.volume_id, &doubt.node);
        self.0.push(doubt);
        self.0.drain(..self.0.len().saturating_sub(KEPT_DOUBTS));
    }

    /// Call this once the volume is published on the node again, which shows that the earlier calls are over.
    pub(crate) fn end(&mut self, volume_id: &str, node: &str) {
        self.0.retain(|doubt| (doubt.volume_id.as_str(), doubt.node.as_str()) != (volume_id, node));
    }
}

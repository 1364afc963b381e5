//! One volume's state machine, for both the controller and the node. It does no I/O, so `model` can check it.
//!
//! `record` is the controller's state. `plan` gives a claim's next step, and `lifecycle` the volume's own: to make, grow
//! or destroy it. `node_record` is the node's state. `compare` and `merge` bring the two together again after a reboot
//! or a rewind. `way_out` decides when a release may go on without the plugin's OK.

mod compare;
mod fit;
mod lifecycle;
mod merge;
#[cfg(test)]
mod model;
mod node_record;
mod plan;
mod progress;
mod provision;
mod record;
mod volume;
mod way_out;

pub(crate) use compare::{Comparison, Corrections, VolumeReport};
pub(crate) use fit::{NodeOffer, check_mode, check_place};
pub(crate) use lifecycle::{Growth, VolumeStep, Wish, plan_volume};
pub(crate) use merge::{FirstReport, Superseded};
pub(crate) use node_record::{Admission, AttachmentView, FencedRequest, Leftover, NodeRecord, Operation};
pub(crate) use plan::{Intent, NewHold, Next, Step, in_use, plan};
pub(crate) use progress::{Call, Direction, Effect, Layer, Progress};
pub(crate) use provision::{Made, Order, Provision, UnfinishedGrowth};
pub(crate) use record::{Attachment, Hold, HoldOptions, MachineId, NamedHold, Placement, VolumeRecord};
pub(crate) use volume::{Context, NodeId, VolumeSettings};
pub(crate) use way_out::{Doubt, Doubts, Unmount, Verdict, overrule};

/// Unset fields stay out of records and calls, which then are as small as they were without them.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

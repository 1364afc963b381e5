//! One volume's state machine, for both the controller and the node. It does no I/O, so `model` can check it.
//!
//! `record` is the controller's state and `plan` gives its next step. `node_record` is the node's state. `compare` and
//! `merge` bring the two together again after a reboot or a rewind.

mod compare;
mod merge;
#[cfg(test)]
mod model;
mod node_record;
mod plan;
mod progress;
mod record;
mod volume;

pub(crate) use compare::{Comparison, Corrections, VolumeReport};
pub(crate) use merge::{FirstReport, Superseded};
pub(crate) use node_record::{Admission, AttachmentView, FencedRequest, Leftover, NodeRecord, Operation};
pub(crate) use plan::{Intent, Next, Step, in_use, plan};
pub(crate) use progress::{Call, Direction, Effect, Layer, Progress};
pub(crate) use record::{Attachment, Hold, HoldOptions, MachineId, NamedHold, Placement, VolumeRecord};
pub(crate) use volume::{Context, NodeId, VolumeSettings};

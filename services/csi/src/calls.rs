//! What the controller asks of a node, and how any call to a plugin can end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::kinds::volume::{AccessMode, AttachmentMode, VolumeSpec};
use pillion_schemas::{Fault, SecretName, Segment};
use serde::{Deserialize, Serialize};

use crate::machine::{Machine, Order, Report};

pub(crate) type Context = BTreeMap<String, String>;

/// A node answers within this, if only to say that it is still at work. So a node that dies during
/// a slow call is missed in seconds, not at the call's deadline.
pub(crate) const PROGRESS: Duration = Duration::from_secs(2);

pub(crate) fn node_address(plugin: &Segment, node: &str) -> String {
    format!("csi.{plugin}.node.{node}")
}

/// Where a node says that it is back.
pub(crate) fn return_address(plugin: &Segment, node: &str) -> String {
    format!("csi.{plugin}.up.{node}")
}

/// Where every node of a plugin answers with its name.
pub(crate) fn roll_call_address(plugin: &Segment) -> String {
    format!("csi.{plugin}.roll-call")
}

/// Volume ids are opaque and may hold slashes, and a plugin need not take a path over 128 bytes.
pub(crate) fn short_hash(text: &str) -> String {
    pillion_sys::sha256(text.as_bytes())[..24].into()
}

/// How a claim's target ends. With it, a claim that is pointed at another volume never gets the path of a mount that is
/// yet to be cleared away.
pub(crate) fn target_suffix(volume_id: &str) -> String {
    format!("-{}", &short_hash(volume_id)[..8])
}

/// How a claim's target begins. A claim's name has a dot and a hash has none, so the two cannot meet.
pub(crate) fn target_stem(claim: &str) -> String {
    if claim.len() <= 40 { claim.into() } else { short_hash(claim) }
}

pub(crate) fn is_target_of(claim: &str, path: &str) -> bool {
    path.rsplit_once('-').is_some_and(|(start, suffix)| {
        start.ends_with(&format!("/claims/{}", target_stem(claim))) && !suffix.contains('/')
    })
}

/// Whether a mount under a node's root is this volume's staging path or one of its targets, or lies in the former.
pub(crate) fn is_place_of(volume_id: &str, path: &str) -> bool {
    path.contains(&format!("/staging/{}", short_hash(volume_id))) || path.ends_with(&target_suffix(volume_id))
}

/// A volume's settings. Unlike the spec, it tolerates fields that it does not know.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub(crate) id: String,
    pub(crate) access: AccessMode,
    pub(crate) attachment: AttachmentMode,
    pub(crate) fs_type: Option<String>,
    pub(crate) mount_flags: Vec<String>,
    pub(crate) context: Context,
    pub(crate) secret: Option<SecretName>,
}

impl From<VolumeSpec> for Volume {
    fn from(spec: VolumeSpec) -> Self {
        let VolumeSpec { external_id, access_mode, attachment_mode, fs_type, mount_flags, context, secret } = spec;
        Self {
            id: external_id,
            access: access_mode,
            attachment: attachment_mode,
            fs_type,
            mount_flags,
            context,
            secret,
        }
    }
}

impl Volume {
    /// Whether the two are one volume under one set of rules, which must not change while it is held.
    pub(crate) fn is_same_thing(&self, other: &Self) -> bool {
        (&self.id, self.access, self.attachment) == (&other.id, other.access, other.attachment)
    }

    /// Whether two claims, each read-only or not, cannot be on two nodes at once.
    pub(crate) fn excludes(&self, read_only: [bool; 2]) -> bool {
        match self.access {
            AccessMode::MultiNodeReaderOnly | AccessMode::MultiNodeMultiWriter => false,
            AccessMode::MultiNodeSingleWriter => read_only == [false; 2],
            _ => true,
        }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.access, AccessMode::SingleNodeReaderOnly | AccessMode::MultiNodeReaderOnly)
    }
}

/// A plugin's id for a node. It is never empty, since detaching from "" detaches from every node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct NodeId(String);

impl TryFrom<String> for NodeId {
    type Error = &'static str;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        if id.is_empty() { Err("the plugin gives an empty node id") } else { Ok(Self(id)) }
    }
}

impl From<&NodeId> for String {
    fn from(id: &NodeId) -> Self {
        id.0.clone()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Answered with `Result<Placement, Fault>`. It changes nothing.
    Describe { volume_id: String, claim: String, needs_id: bool, existing: Option<Existing> },
    /// Answered with a [`Reply`].
    Act(Box<Order>),
    /// Answered with `Result<Survey, Fault>`, for the volumes after this one.
    Survey { after: String },
    /// Answered with a [`Machine`].
    Identify,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    /// The order is to be sent again.
    Working,
    Ended(Outcome),
    /// The order was meant for another boot, and nothing was done.
    NotForMe(Machine),
}

/// Where a claim would go on a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) machine: Machine,
    /// See [`Survey::session`].
    pub(crate) session: u64,
    /// If the plugin stages volumes.
    pub(crate) staging_path: Option<String>,
    pub(crate) target_path: String,
    /// For another program's mount: its other mounts of the same volume.
    pub(crate) foreign: Option<BTreeSet<String>>,
}

/// One page of what a node holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Survey {
    pub(crate) machine: Machine,
    /// It changes whenever the node has been out of touch.
    pub(crate) session: u64,
    pub(crate) reports: Vec<Report>,
    /// Where the next page starts, if there is one.
    pub(crate) next: Option<String>,
    /// Mounts under the node's root that it has no record of.
    pub(crate) strays: Vec<String>,
    /// By their [hashes](short_hash), the volumes that it remembers having had, each with the fence of its last order.
    #[serde(default)]
    pub(crate) departed: BTreeMap<String, u64>,
    /// Of the newest order that it has obeyed, for any volume.
    #[serde(default)]
    pub(crate) last_fence: u64,
    /// For how long its connection to NATS has been up.
    #[serde(default)]
    pub(crate) connected_for: Duration,
}

/// What a call is known to have done.
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) effect: Effect,
    pub(crate) fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Effect {
    /// The plugin never got the call.
    NotSent,
    /// The plugin turned it down, and did nothing.
    Refused,
    /// Refused with NOT_FOUND. After a detach, that still does not prove the volume free.
    NotFound,
    /// The plugin has answered with an error, and may have done part.
    Partial,
    /// It may have acted, or may yet.
    Unknown,
}

impl Effect {
    /// Whether the plugin itself has spoken.
    pub(crate) fn is_an_answer(self) -> bool {
        !matches!(self, Self::NotSent | Self::Unknown)
    }

    pub(crate) fn of(self, fault: Fault) -> Failure {
        Failure { effect: self, fault }
    }
}

/// For what goes wrong while a call is being prepared.
impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Effect::NotSent.of(fault)
    }
}

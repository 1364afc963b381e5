//! The values that identify a volume and a node to a plugin.

use std::collections::BTreeMap;

use pillion_schemas::SecretName;
use pillion_schemas::kinds::volume::{AccessMode, AttachmentMode, SecretUse, Topology, VolumeSpec};
use serde::{Deserialize, Serialize};

use super::{Made, is_default};

pub(crate) type Context = BTreeMap<String, String>;

/// Unlike the spec, these settings tolerate unknown fields, since they are stored and sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct VolumeSettings {
    pub(crate) id: String,
    pub(crate) access: AccessMode,
    #[serde(rename = "attachment")]
    pub(crate) attachment_mode: AttachmentMode,
    pub(crate) fs_type: Option<String>,
    pub(crate) mount_flags: Vec<String>,
    pub(crate) context: Context,
    pub(crate) secret: Option<SecretName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) secrets: BTreeMap<SecretUse, SecretName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) mount_group: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) topology: Topology,
}

impl VolumeSettings {
    /// The id is empty for a spec with `create` whose volume has not been made.
    pub(crate) fn of(spec: &VolumeSpec, made: Option<&Made>) -> Self {
        let made = made.filter(|_| spec.create.is_some());
        let mut context = made.map(|made| made.context.clone()).unwrap_or_default();
        context.extend(spec.context.clone());
        Self {
            id: made.map(|made| &made.id).or(spec.external_id.as_ref()).cloned().unwrap_or_default(),
            access: spec.access_mode,
            attachment_mode: spec.attachment_mode,
            fs_type: spec.fs_type.clone(),
            mount_flags: spec.mount_flags.clone(),
            context,
            secret: spec.secret.clone(),
            secrets: spec.secrets.clone(),
            mount_group: spec.mount_group,
            topology: made.map_or(&spec.topology, |made| &made.topology).clone(),
        }
    }

    /// Checks that the two are one volume under one set of rules, which must not change while it is held.
    pub(crate) fn is_same_volume(&self, other: &Self) -> bool {
        (&self.id, self.access, self.attachment_mode) == (&other.id, other.access, other.attachment_mode)
    }

    /// Checks whether two claims, each read-only or not, must not be on two nodes at once.
    pub(crate) fn excludes(&self, read_only: [bool; 2]) -> bool {
        match self.access {
            AccessMode::MultiNodeReaderOnly | AccessMode::MultiNodeMultiWriter => false,
            AccessMode::MultiNodeSingleWriter => read_only == [false; 2],
            _ => true,
        }
    }

    /// Checks whether to attach read-only for a claim. A reader beside a single writer needs that, and so does a block
    /// device, since a read-only mount of one still lets writes through.
    pub(crate) fn wants_read_only_attach(&self, read_only: bool) -> bool {
        let is_sole = matches!(self.access, AccessMode::SingleNodeWriter | AccessMode::SingleNodeSingleWriter);
        let is_device = self.attachment_mode == AttachmentMode::BlockDevice;
        self.is_read_only()
            || (read_only && (self.access == AccessMode::MultiNodeSingleWriter || (is_sole && is_device)))
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.access, AccessMode::SingleNodeReaderOnly | AccessMode::MultiNodeReaderOnly)
    }
}

/// A plugin's id for a node is never empty, since detaching from "" detaches from every node.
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

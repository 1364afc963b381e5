//! The values that identify a volume and a node to a plugin.

use std::collections::BTreeMap;

use pillion_schemas::SecretName;
use pillion_schemas::kinds::volume::{AccessMode, AttachmentMode, VolumeSpec};
use serde::{Deserialize, Serialize};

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
}

impl From<VolumeSpec> for VolumeSettings {
    fn from(spec: VolumeSpec) -> Self {
        let VolumeSpec { external_id: id, access_mode, attachment_mode, fs_type, mount_flags, context, secret } = spec;
        Self { id, access: access_mode, attachment_mode, fs_type, mount_flags, context, secret }
    }
}

impl VolumeSettings {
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

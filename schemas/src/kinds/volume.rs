//! `volume`: a volume that already exists in a CSI plugin's storage.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Kind, is_default};
use crate::{Invalid, Key, SecretName};

pub struct Volume;

impl Kind for Volume {
    const NAME: &'static str = "volume";
    const SUMMARY: &'static str =
        "A volume that exists in a CSI plugin's storage. Deleting the resource never deletes data.";
    const SCOPE: &'static str = "plugin";
    const SERVED_BY: &'static str = "pillion serve csi controller --plugin {scope}=unix:///PATH";

    type Spec = VolumeSpec;
    type Result = VolumeResult;

    /// The sizes are CSI's own limits.
    fn check(_: &Key, spec: &VolumeSpec) -> Result<(), Invalid> {
        let context: usize = spec.context.iter().map(|(key, value)| key.len() + value.len()).sum();
        let flags: usize = spec.mount_flags.iter().map(String::len).sum();
        let raw = spec.attachment_mode == AttachmentMode::BlockDevice;
        let rules = [
            ("external_id", (1..=128).contains(&spec.external_id.len()), "must be 1 to 128 bytes"),
            ("fs_type", spec.fs_type.as_ref().is_none_or(|name| name.len() <= 128), "must be at most 128 bytes"),
            ("context", context <= 4096, "must be at most 4 KiB in all"),
            ("mount_flags", flags <= 4096, "must be at most 4 KiB in all"),
            ("fs_type", !raw || spec.fs_type.is_none(), "a block device has no file system"),
            ("mount_flags", !raw || spec.mount_flags.is_empty(), "a block device has no file system"),
        ];
        match rules.into_iter().find(|(_, holds, _)| !holds) {
            Some((field, _, problem)) => Err(Invalid::new(problem).within(field)),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeSpec {
    /// The volume's id in the plugin.
    pub external_id: String,
    /// Who may use the volume at the same time.
    pub access_mode: AccessMode,
    /// How a claim gets the volume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attachment_mode: AttachmentMode,
    /// The file system's type, such as `ext4`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fs_type: Option<String>,
    /// Mount options. They are public, like the rest of a spec.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_flags: Vec<String>,
    /// Passed to the plugin as the volume's context.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: BTreeMap<String, String>,
    /// The name of a secret that holds a JSON object of strings, passed to the plugin as its secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret: Option<SecretName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AccessMode {
    SingleNodeWriter,
    SingleNodeReaderOnly,
    MultiNodeReaderOnly,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
    SingleNodeSingleWriter,
    SingleNodeMultiWriter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AttachmentMode {
    #[default]
    FileSystem,
    BlockDevice,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VolumeResult {
    /// The claims that hold the volume, as `<node>.<name>`.
    pub claims: Vec<String>,
    /// The nodes that it is, or may be, attached to.
    pub attached: Vec<String>,
    /// For each of those claims, its `node`, its name as `claim`, its `step`, and what it is `waiting` for, if a call has failed.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    pub node: String,
    pub claim: String,
    pub step: HolderStep,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HolderStep {
    Attaching,
    Staging,
    Publishing,
    Published,
    Unpublishing,
    Unstaging,
    Detaching,
}

//! `volume`: a volume in a CSI plugin's storage.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Kind, Size, is_default};
use crate::decode::typed;
use crate::{Invalid, Key, SecretName};

pub struct Volume;

impl Kind for Volume {
    const NAME: &'static str = "volume";
    const SUMMARY: &'static str = "A volume in a CSI plugin's storage: one that exists, or one for the plugin to make. \
        Deleting the resource keeps the data, unless `on_delete` says otherwise.";
    const SCOPE: &'static str = "plugin";
    const SERVED_BY: &'static str = "pillion serve csi controller --plugin {scope}=unix:///PATH";

    type Spec = VolumeSpec;
    type Result = VolumeResult;

    /// The sizes are CSI's own limits, but for the id: Azure's, for one, are longer than the 128 bytes that it allows.
    fn check(_: &Key, spec: &VolumeSpec) -> Result<(), Invalid> {
        let bytes = |map: &BTreeMap<String, String>| map.iter().map(|(key, value)| key.len() + value.len()).sum();
        let (context, parameters): (usize, usize) =
            (bytes(&spec.context), spec.create.as_ref().map_or(0, |create| bytes(&create.parameters)));
        let Topology(places) = spec.create.as_ref().map_or(&spec.topology, |create| &create.topology);
        let flags: usize = spec.mount_flags.iter().map(String::len).sum();
        let (raw, is_made) = (spec.attachment_mode == AttachmentMode::BlockDevice, spec.create.is_some());
        let id_fits = spec.external_id.as_ref().is_none_or(|id| (1..=1024).contains(&id.len()));
        let rules = [
            ("external_id", is_made || spec.external_id.is_some(), "is missing; give it, or `create` for a new volume"),
            (
                "external_id",
                !is_made || spec.external_id.is_none(),
                "cannot go with `create`; the plugin chooses the id",
            ),
            ("external_id", id_fits, "must be 1 to 1024 bytes"),
            ("on_delete", is_made || spec.on_delete == OnDelete::Keep, "only a volume with `create` is ever destroyed"),
            ("topology", !is_made || spec.topology.0.is_empty(), "belongs in `create`, for a volume that has that"),
            ("topology", places.iter().map(bytes).sum::<usize>() <= 4096, "must be at most 4 KiB in all"),
            ("create.parameters", parameters <= 4096, "must be at most 4 KiB in all"),
            ("mount_group", !raw || spec.mount_group.is_none(), "a block device has no file system"),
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
    /// The id of a volume that exists in the plugin. Give this or `create`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_id: Option<String>,
    /// Has the plugin make the volume, with this `capacity`, and any `parameters` and `topology`. A larger `capacity` later grows it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub create: Option<Create>,
    /// With `create`: whether deleting the resource deletes the data.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_delete: OnDelete,
    /// With `external_id`: the plugin's topology labels that a node must have to reach the volume, or a list of such maps.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology: Topology,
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
    /// The id of the group that is to own the volume's files, if the plugin can set one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_group: Option<u32>,
    /// Passed to the plugin as the volume's context.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: BTreeMap<String, String>,
    /// The name of a secret that holds a JSON object of strings, passed to the plugin as its secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret: Option<SecretName>,
    /// Secrets that take the place of `secret` for some calls: `create`, `attach`, `stage`, `publish`, `expand` and `node_expand`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<SecretUse, SecretName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// The least size that the volume must have.
    pub capacity: Size,
    /// The plugin's own settings for a new volume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: BTreeMap<String, String>,
    /// Where to make it, by the plugin's topology labels. In a list, the first is preferred.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology: Topology,
}

/// The labels of one place, such as a zone.
pub type Segments = BTreeMap<String, String>;

/// Any one of these places will do. With none, any place will.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "OneOrMore")]
pub struct Topology(pub Vec<Segments>);

#[derive(JsonSchema)]
#[serde(untagged)]
enum OneOrMore {
    _One(Segments),
    _More(Vec<Segments>),
}

impl TryFrom<Value> for Topology {
    type Error = Invalid;

    fn try_from(value: Value) -> Result<Self, Invalid> {
        let mut places: Vec<Segments> = if value.is_array() { typed(&value)? } else { vec![typed(&value)?] };
        places.retain(|place| !place.is_empty());
        Ok(Self(places))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnDelete {
    #[default]
    Keep,
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SecretUse {
    Create,
    Attach,
    Stage,
    Publish,
    Expand,
    NodeExpand,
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
    /// The volume's id in the plugin. It is empty until a volume with `create` has been made.
    #[serde(default)]
    pub external_id: String,
    /// For a volume that pillion made, the size that the plugin has given it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<i64>,
    /// It is `destroy` if deleting the resource deletes the data. Once the resource is `deleted`, it says whether that was done.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_delete: OnDelete,
    /// The claims that hold the volume, as `<node>.<name>`.
    pub claims: Vec<String>,
    /// The nodes that it is, or may be, attached to.
    pub attached: Vec<String>,
    /// For each of those claims, its `node`, its name as `claim`, its `step`, and what it is `waiting` for, if a call has failed.
    pub holders: Vec<Holder>,
    /// The last uses of `assume_detached`: the `node`, the `claim`, the `call` that was passed over, and its `error`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overrides: Vec<Override>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Override {
    pub node: String,
    pub claim: String,
    pub call: String,
    pub error: String,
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

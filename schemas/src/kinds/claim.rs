//! `claim`: one use of a volume on one node.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Kind, is_default};
use crate::{Invalid, Key, Name, Segment};

pub struct Claim;

impl Kind for Claim {
    const NAME: &'static str = "claim";
    const SUMMARY: &'static str = "One use of a volume on a node. Its name is `<plugin>.<anything>`.";
    const SCOPE: &'static str = "node";
    const SERVED_BY: &'static str = "pillion serve csi controller --plugin PLUGIN=unix:///PATH";

    type Spec = ClaimSpec;
    type Result = ClaimResult;

    fn check_key(key: &Key) -> Result<(), Invalid> {
        Invalid::unless(plugin_of(key).is_some(), || {
            format!("a claim's name starts with its plugin's id and a dot, as in `disk.{}`", key.name)
        })
        .map_err(|e| e.within("name"))
    }

    fn check(_: &Key, spec: &ClaimSpec) -> Result<(), Invalid> {
        let released = spec.want == Want::Released;
        Invalid::unless(released || !spec.node_is_off, || "`node_is_off` goes only with `want: released`".into())?;
        Invalid::unless(released || !spec.assume_detached, || {
            "`assume_detached` goes only with `want: released`".into()
        })?;
        let Some(existing) = &spec.existing else { return Ok(()) };
        Invalid::unless(released, || "`existing` goes only with `want: released`".into())?;
        let plain = |path: &String| path.starts_with('/') && !path.split('/').any(|part| part == "..");
        Invalid::unless(plain(&existing.target_path) && existing.staging_path.iter().all(plain), || {
            "paths must be absolute, with no `..`".into()
        })
        .map_err(|e| e.within("existing"))
    }
}

/// Names the plugin that a claim's name starts with.
pub fn plugin_of(key: &Key) -> Option<Segment> {
    key.name.as_str().split_once('.')?.0.parse().ok()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClaimSpec {
    /// The name of a `volume` of the same plugin.
    pub volume: Name,
    /// Publish the volume read-only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Whether the claim holds the volume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub want: Want,
    /// With `want: released`: declares that the node is powered off, so the volume can be detached without it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_is_off: bool,
    /// With `want: released`: go on with the release whatever the plugin answers, once the node has nothing of the claim mounted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub assume_detached: bool,
    /// With `want: released`: the `target_path`, and any `staging_path`, of a mount that another program made. It is released once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub existing: Option<Existing>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Want {
    #[default]
    Published,
    Released,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Existing {
    pub target_path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub staging_path: Option<String>,
}

impl Existing {
    /// Drops doubled and final slashes, since the mount table has none.
    pub fn tidied(&self) -> Self {
        let tidy = |path: &String| {
            std::path::Path::new(path).components().collect::<std::path::PathBuf>().display().to_string()
        };
        Self { target_path: tidy(&self.target_path), staging_path: self.staging_path.as_ref().map(tidy) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimResult {
    /// Where the volume is on the node, while it is published.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// How far the claim has come.
    pub step: ClaimStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClaimStep {
    Published,
    Released,
}

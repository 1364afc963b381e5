//! `image`: which Envoy image a node should run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Kind, Platform, Reference, is_default};
use crate::key::checked_string;
use crate::text::quote;
use crate::{Code, Invalid, Key};

pub struct Image;

impl Kind for Image {
    const NAME: &'static str = "image";
    const SUMMARY: &'static str = "An Envoy image that the node's Consul agent supports.";
    const SCOPE: &'static str = "node";
    const SERVED_BY: &'static str = "pillion serve resolver";

    type Spec = ImageSpec;
    type Result = ImageResult;

    fn check(_: &Key, spec: &ImageSpec) -> Result<(), Invalid> {
        Invalid::unless(spec.versions.as_ref().is_none_or(|list| (1..=64).contains(&list.len())), || {
            "list 1 to 64 versions, or leave the field out to ask Consul".into()
        })
        .map_err(|e| e.within("versions"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageSpec {
    /// Picks the node meta that may name the image: `connect.sidecar_image` or `connect.gateway_image`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    /// Replaces the node's meta and the default image. It may hold `${NOMAD_envoy_version}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<Template>,
    /// The node's platform, such as `linux/arm64`. By default, what the node's status says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub platform: Option<Platform>,
    /// The Envoy versions that the node's Consul supports. By default, what the node's status says; with no status, the resolver asks its own agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub versions: Option<Vec<Version>>,
    /// When the registry cannot be read, `prefer` answers unverified and `require` waits. `off` never reads it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub verify: Verify,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Sidecar,
    Gateway,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verify {
    #[default]
    Prefer,
    Require,
    Off,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImageResult {
    /// The image to run, with its registry's host. Once verified, it is pinned: `host/path:tag@digest`.
    pub image: String,
    /// Its Envoy version, where known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Version>,
    /// The version of the Consul agent that listed the Envoy versions, if one was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consul_version: Option<String>,
    /// Where the image's name came from.
    pub source: Source,
    /// Whether the image was shown to run on the platform.
    pub verified: bool,
    /// The images that were passed over, and why.
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Spec,
    NodeMeta,
    Default,
    LegacyFallback,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub image: String,
    pub reason: Code,
    pub message: String,
}

const VARIABLE: &str = "${NOMAD_envoy_version}";

checked_string!(
    /// An image's name, in which `${NOMAD_envoy_version}` stands for a version such as `1.14.5`.
    Template,
    |text| {
        let filled = text.replace(VARIABLE, "1.0.0");
        if let Some(start) = filled.find('$') {
            let variable = filled[start..].split_inclusive('}').next().unwrap_or_default();
            return Err(Invalid::new(format!("unknown variable {}; the only one is `{VARIABLE}`", quote(variable))));
        }
        let image: Reference = filled.parse()?;
        Invalid::unless(image.digest.is_none() || filled == text, || "a digest fixes the version, so it cannot go with the variable".into())
    }
);

impl Template {
    pub fn has_variable(&self) -> bool {
        self.0.contains(VARIABLE)
    }

    pub fn fill(&self, version: &Version) -> String {
        self.0.replace(VARIABLE, &version.to_string())
    }
}

/// An Envoy version. `v1.15.0` and `1.15` both mean `1.15.0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub struct Version(semver::Version);

impl std::str::FromStr for Version {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // Build metadata goes, since `+` cannot be in an image's tag.
        let bare = text.strip_prefix('v').unwrap_or(text).split('+').next().unwrap_or_default();
        let parsed = bare.parse().or_else(|_| format!("{bare}.0").parse()).ok().filter(|_| text.len() <= 64);
        parsed.map(Self).ok_or_else(|| Invalid::new(format!("{} is not a version such as `1.14.5`", quote(text))))
    }
}

impl TryFrom<String> for Version {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Version {
    /// Finds the version in a tag such as `v1.22.2` or `distroless-v1.22.2`.
    pub fn in_tag(image: &Reference) -> Option<Self> {
        image.tag.as_ref()?.split(['-', '_']).find_map(|word| word.parse().ok())
    }

    /// Says whether this is a later release of the same minor version. A release candidate is not.
    pub fn is_later_patch_of(&self, other: &Self) -> bool {
        self.same_minor(other) && self > other && self.0.pre.is_empty()
    }

    pub fn patches_later(&self, count: u64) -> Self {
        Self(semver::Version::new(self.0.major, self.0.minor, self.0.patch.saturating_add(count)))
    }

    pub fn same_minor(&self, other: &Self) -> bool {
        (self.0.major, self.0.minor) == (other.0.major, other.0.minor)
    }
}

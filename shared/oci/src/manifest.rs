//! Describes indexes, manifests and configurations, and decides which platform runs what.

use std::cmp::Reverse;
use std::fmt;

use pillion_schemas::kinds::{Digest, Platform};
use serde::Deserialize;

/// Without the index types, a registry answers 404 for an OCI index, or quietly with a Docker list's amd64 image.
pub(crate) const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Manifest {
    Index { manifests: Vec<Descriptor> },
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub(crate) media_type: String,
    pub(crate) digest: Digest,
    #[serde(default)]
    pub(crate) size: u64,
    pub(crate) platform: Option<ImagePlatform>,
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub platform: ImagePlatform,
    pub config: Option<RunConfig>,
}

/// This part of a configuration says how a container of the image starts.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunConfig {
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) cmd: Option<Vec<String>>,
    pub(crate) env: Option<Vec<String>>,
    pub(crate) working_dir: Option<String>,
}

/// An image claims this platform, and its programs may not match it.
#[derive(Deserialize)]
pub struct ImagePlatform {
    os: String,
    pub architecture: String,
    variant: Option<String>,
}

impl From<&Platform> for ImagePlatform {
    fn from(platform: &Platform) -> Self {
        let mut parts = platform.as_str().split('/').map(String::from);
        let os = parts.next().unwrap_or_default();
        Self { os, architecture: parts.next().unwrap_or_default(), variant: parts.next() }
    }
}

impl fmt::Display for ImagePlatform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().filter(|variant| !variant.is_empty()).try_for_each(|variant| write!(f, "/{variant}"))
    }
}

impl ImagePlatform {
    /// `arm64` means `arm64/v8`, `arm` means `arm/v7`, and `amd64` means `amd64/v1`.
    fn level(&self) -> (u32, u32) {
        let given = self.variant.as_deref().and_then(|variant| {
            let number = variant.trim_start_matches('v');
            let (major, minor) = number.split_once('.').unwrap_or((number, "0"));
            Some((major.parse().ok()?, minor.parse().ok()?))
        });
        given.unwrap_or(match self.architecture.as_str() {
            "arm64" => (8, 0),
            "arm" => (7, 0),
            _ => (1, 0),
        })
    }

    /// A processor runs lower variants, but not higher ones.
    pub fn runs(&self, image: &Self) -> bool {
        (&self.os, &self.architecture) == (&image.os, &image.architecture) && image.level() <= self.level()
    }

    /// Returns the entry that the node's engine would pull: the highest variant that it runs, and the first of equals.
    /// If there is none, any entry without a platform, such as a nested index, may be the one.
    pub fn choose<'a>(&self, entries: &'a [Descriptor]) -> Vec<&'a Descriptor> {
        let labelled = images(entries).filter(|entry| entry.platform.as_ref().is_some_and(|label| self.runs(label)));
        match labelled.min_by_key(|entry| Reverse(entry.platform.as_ref().map(Self::level))) {
            Some(entry) => vec![entry],
            None => images(entries).filter(|entry| entry.platform.is_none()).take(4).collect(),
        }
    }
}

/// Leaves out attestations, which say `unknown/unknown`, and whatever else is not an image.
fn images(entries: &[Descriptor]) -> impl Iterator<Item = &Descriptor> {
    entries.iter().filter(|entry| {
        let is_manifest = entry.media_type.is_empty() || ACCEPTED.split(", ").any(|known| known == entry.media_type);
        is_manifest && entry.platform.as_ref().is_none_or(|label| label.os != "unknown")
    })
}

pub fn describe_platforms(entries: &[Descriptor]) -> String {
    let labels: Vec<_> = images(entries).filter_map(|entry| Some(entry.platform.as_ref()?.to_string())).collect();
    if labels.is_empty() { "no platform".into() } else { labels.join(", ") }
}

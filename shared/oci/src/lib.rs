//! A registry client that finds out whether an image holds an Envoy that a platform can run.
//!
//! Labels cannot be trusted: Envoy 1.23.0's arm64 image said arm64 and held x86-64 programs. So this crate reads the
//! programs' own ELF headers, streaming layers from the top, with no container engine and nothing on disk.
//!
//! Start at [`Inspector::check`]. It fetches through `registry`, lists each `layer`, and lets `programs` judge.
#![doc(hidden)]

mod auth;
mod cache;
mod challenge;
mod docker_config;
mod inspect;
mod layer;
mod manifest;
mod programs;
mod refusal;
mod registry;
mod rootfs;
mod settings;
mod verdict;

pub use auth::{Credentials, credentials};
pub use inspect::{Inspector, VerdictCache};
pub use settings::RegistryArgs;
pub use verdict::{Error, Finding, Unknown, Verdict};

/// These parsers are public only for `fuzz/`.
pub mod fuzzing {
    pub use crate::challenge::Challenge;
    pub use crate::docker_config::DockerConfig;
    pub use crate::layer::{Listing, MAX_WEIGHT, list};
    pub use crate::manifest::{Configuration, Descriptor, ImagePlatform, Manifest, RunConfig, describe_platforms};
    pub use crate::programs::{Judge, judge_entry_point, judge_envoy};
    pub use crate::refusal::explanation;
    pub use crate::rootfs::{Rootfs, Undecided};
}

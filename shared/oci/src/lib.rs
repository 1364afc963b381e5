//! Whether an image in a registry holds an Envoy that a platform can run.
//!
//! Labels cannot be trusted: Envoy 1.23.0's arm64 image said arm64 and held x86-64 programs. So
//! this reads the programs' own ELF headers, streaming layers from the top, with no container
//! engine and nothing on disk.
#![doc(hidden)]

mod auth;
mod cache;
mod inspect;
mod layer;
mod manifest;
mod programs;
mod registry;
mod rootfs;
mod settings;

use std::time::Duration;

use pillion_schemas::kinds::Digest;
use serde::{Deserialize, Serialize};

pub use auth::{Credentials, credentials};
pub use inspect::{Inspector, Verdicts};
pub use settings::RegistryArgs;

/// What is true of one digest on one platform, for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Good,
    Bad(String),
}

/// A verdict, and the digest that it is on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub digest: Digest,
    pub verdict: Verdict,
}

/// Why there is no verdict. Neither says anything against the image.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// Not in this registry now. A mirror may fill up later.
    Missing,
    Unknown(Unknown),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unknown {
    pub cause: String,
    /// What the registry asked for.
    pub retry_after: Option<Duration>,
    /// Finding this out took a download, and the next would probably end the same way.
    pub costly: bool,
}

impl Error {
    fn unknown(cause: impl Into<String>) -> Self {
        Self::Unknown(Unknown { cause: cause.into(), retry_after: None, costly: false })
    }

    fn costly(cause: impl Into<String>) -> Self {
        Self::Unknown(Unknown { cause: cause.into(), retry_after: None, costly: true })
    }
}

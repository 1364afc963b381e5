//! What the check of an image can end in.

use std::time::Duration;

use pillion_schemas::kinds::Digest;
use serde::{Deserialize, Serialize};

/// A verdict is about one digest on one platform, so it never changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Good,
    Bad(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub digest: Digest,
    pub verdict: Verdict,
}

/// An error says why there is no verdict, and says nothing against the image.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// The registry does not have the image now. A mirror may fill up later.
    Missing,
    Unknown(Unknown),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unknown {
    pub cause: String,
    pub retry_after: Option<Duration>,
    /// The attempt took a download, and the next would probably end the same way.
    pub costly: bool,
}

impl Error {
    pub(crate) fn unknown(cause: impl Into<String>) -> Self {
        Self::Unknown(Unknown { cause: cause.into(), retry_after: None, costly: false })
    }

    pub(crate) fn costly(cause: impl Into<String>) -> Self {
        Self::Unknown(Unknown { cause: cause.into(), retry_after: None, costly: true })
    }
}

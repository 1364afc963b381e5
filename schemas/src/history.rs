//! What the bucket `pillion_history` holds of one desired message.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Labels, Stamp, State};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryEntry {
    #[serde(flatten)]
    pub stamp: Stamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub author: Option<String>,
    /// This is `ready` if the message was ever seen to be, and otherwise its last state.
    pub outcome: State,
    /// The reason and the cause, if the message had a fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// A tombstone has no spec. Nor has a rejected message, since a secret may be why it was rejected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec: Option<Value>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// A resource's history has two keys, so that no number of bad or repeated messages can push its good specs out.
#[derive(Clone, Copy)]
pub enum HistoryKey {
    Good,
    Other,
    /// This is a filter for both.
    Any,
}

impl HistoryKey {
    pub fn of(self, resource: &str) -> String {
        let first = match self {
            Self::Good => "good",
            Self::Other => "other",
            Self::Any => "*",
        };
        format!("{first}.{resource}")
    }
}

/// An author's name is cut to this many bytes.
pub const AUTHOR_LIMIT: usize = 128;

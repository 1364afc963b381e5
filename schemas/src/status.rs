//! The message that a service publishes on `pillion.status.<kind>.<scope>.<name>`.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::text::{LINE_LIMIT, one_line};
use crate::{Code, Labels, Reason, Stamp, digest};

/// What became of a resource's latest message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// The version of this record's format.
    pub format: u32,
    pub kind: String,
    pub scope: String,
    pub name: String,
    /// The sequence of the message that this status answers. It rises, unless NATS goes back in time.
    pub generation: u64,
    /// The first 16 hex digits of the SHA-256 of that message's body.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// When NATS stored that message, in microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored_at: Option<u64>,
    pub state: State,
    /// Why the state is not `ready` or `deleted`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Code>,
    /// When the resource last became, or stopped being, `ready`.
    pub since: Timestamp,
    /// The cause, on one line of at most 300 bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The fix, on one line of at most 300 bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// When a Consul token lacks permissions: every rule to add to its policy, one on each line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The command that explains the reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub docs: Option<String>,
    /// With `rejected` or `Rewound`: how the last accepted message, which stays in force, is doing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enforced: Option<Enforced>,
    /// The labels of the last accepted message.
    #[serde(default)]
    pub labels: Labels,
    /// What works now but needs a look.
    #[serde(default)]
    pub warnings: Vec<Warning>,
    /// The last good result. Its fields depend on the kind.
    #[serde(default)]
    pub result: Map<String, Value>,
}

impl Status {
    pub const FORMAT: u32 = 1;

    /// `<kind>.<scope>.<name>`.
    pub fn key(&self) -> String {
        format!("{}.{}.{}", self.kind, self.scope, self.name)
    }

    /// Returns the stamp of the message that this status answers.
    pub fn stamp(&self) -> Stamp {
        Stamp { generation: self.generation, stored_at: self.stored_at.unwrap_or_default() }
    }

    /// Says whether the status is about this very message, and not another that had its sequence before a rewind.
    pub fn answers(&self, generation: u64, body: &[u8]) -> bool {
        self.generation == generation
            && self.digest.as_deref().is_none_or(|hex| u64::from_str_radix(hex, 16) == Ok(digest(body)))
    }

    /// Says how the last accepted message is doing, whether or not a rejection or a rewind stands in front of it.
    pub fn in_force(&self) -> Enforced {
        self.enforced.clone().unwrap_or_else(|| Enforced {
            generation: self.generation,
            state: self.state,
            reason: self.reason.clone(),
            message: self.message.clone(),
        })
    }

    /// Gives the reason and the cause on one line, if there is a fault.
    pub fn fault(&self) -> Option<String> {
        fault_line(self.reason.as_ref(), self.message.as_deref())
    }

    /// Says whether NATS has lost the resource's newest message, so that it has to be sent again.
    pub fn is_rewound(&self) -> bool {
        self.reason == Some(Reason::Rewound.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Under way, or retrying a fault that should pass.
    Reconciling,
    /// The world was seen to match this generation.
    Ready,
    /// Someone has to act. Retries go on, so it heals once they do.
    Stalled,
    /// The message is invalid. The last accepted one stays in force.
    Rejected,
    /// Clean-up is finished.
    Deleted,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reconciling => "reconciling",
            Self::Ready => "ready",
            Self::Stalled => "stalled",
            Self::Rejected => "rejected",
            Self::Deleted => "deleted",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Enforced {
    pub generation: u64,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Code>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Enforced {
    /// Gives the reason and the cause on one line, if there is a fault.
    pub fn fault(&self) -> Option<String> {
        fault_line(self.reason.as_ref(), self.message.as_deref())
    }
}

fn fault_line(reason: Option<&Code>, message: Option<&str>) -> Option<String> {
    Some(format!("{}: {}", reason?, message?))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Warning {
    pub reason: Code,
    pub message: String,
}

impl Warning {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason: reason.into(), message: one_line(message.as_ref(), LINE_LIMIT) }
    }
}

/// A time in UTC, to the second, in RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("format" = "date-time"))]
pub struct Timestamp(u64);

impl Timestamp {
    /// Says how long after `earlier` this is. It is zero if clocks disagree.
    pub fn after(self, earlier: Self) -> Duration {
        Duration::from_secs(self.0.saturating_sub(earlier.0))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        const END_OF_9999: u64 = 253_402_300_799;
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().min(END_OF_9999))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.0)).fmt(f)
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for Timestamp {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_rfc3339(&text).map(Self::from)
    }
}

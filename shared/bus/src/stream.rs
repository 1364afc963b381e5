//! The stream of desired messages and the four buckets, and what is read from them.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

/// A lease lasts longer than a cluster takes to elect a leader, during which no lease can be renewed.
pub(crate) const LEASE: Duration = Duration::from_secs(15);
/// Each status is announced on this prefix, followed by its key.
pub(crate) const STATUS: &str = "pillion.status.";

/// The header in which a publisher may say who it is.
pub(crate) const AUTHOR: &str = "Pillion-Author";

/// A bucket is a stream too, so all are used through the same calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Desired,
    Status,
    State,
    Leases,
    /// Unlike the others, this keeps several messages for each key, and a watch gives them all.
    History,
}

impl Stream {
    /// Nothing works without these. `Desired` is made last, so that no message is taken before its status has a place.
    pub const REQUIRED: [Self; 4] = [Self::Status, Self::State, Self::Leases, Self::Desired];

    pub fn name(self) -> &'static str {
        match self {
            Self::Desired => "PILLION_DESIRED",
            Self::Status => "KV_pillion_status",
            Self::State => "KV_pillion_state",
            Self::Leases => "KV_pillion_leases",
            Self::History => "KV_pillion_history",
        }
    }

    /// A key is stored on this prefix, followed by the key.
    pub(crate) fn prefix(self) -> &'static str {
        match self {
            Self::Desired => "pillion.desired.",
            Self::Status => "$KV.pillion_status.",
            Self::State => "$KV.pillion_state.",
            Self::Leases => "$KV.pillion_leases.",
            Self::History => "$KV.pillion_history.",
        }
    }

    pub(crate) fn subject(self, key: &str) -> String {
        format!("{}{key}", self.prefix())
    }

    /// While a stream is being made, this is its only subject.
    pub(crate) fn staging_subject(self) -> String {
        format!("pillion.rpc.setup.{}", self.name())
    }
}

/// One life of a stream, from its creation until it is removed or lost.
#[derive(Clone, Copy, Debug)]
pub struct Incarnation {
    /// The stream's first sequence identifies it. The creation time would not do: 2.10 changes that on a restart.
    pub id: u64,
    pub last_sequence: u64,
    /// The time of the answer, by NATS's clock.
    pub now: SystemTime,
    pub max_age: Duration,
}

/// The last message under a key.
#[derive(Clone, Debug)]
pub struct Stored {
    pub key: String,
    pub revision: u64,
    /// When NATS stored the message, by its own clock. Only a watch knows this; a read does not.
    pub at: Option<SystemTime>,
    /// A bucket's delete marker has no body. A body borrows the connection's read buffer, so copy it to keep it.
    pub body: Option<Bytes>,
    /// Who sent a desired message, by their own word.
    pub author: Option<String>,
}

//! What the writer has learnt about one resource by trying. It is kept in memory, since losing it costs only another try.

use std::collections::BTreeSet;

use pillion_consul_config::EntryId;
use pillion_consul_config::marks::Echo;
use pillion_schemas::Stamp;
use tokio::time::Instant;

use crate::pacing::FlapDetector;

#[derive(Clone, Default)]
pub(crate) struct History {
    /// All of the rest is about this message.
    stamp: Stamp,
    pub(crate) flaps: FlapDetector,
    /// A round that begins before this time has already waited for the rate limit.
    pub(crate) reserved_until: Option<Instant>,
    /// Whether the resource has waited for the messages that were sent together with its own.
    pub(crate) has_settled: bool,
    /// The defaults that Consul would not delete, since something else needs them.
    pub(crate) needed_defaults: BTreeSet<EntryId>,
    /// Consul has refused an entry of this resource to another that was about to write it in a staged change.
    pub(crate) is_suspect: bool,
    /// This many writes were refused that the graph had allowed.
    pub(crate) surprises: u8,
    /// The last write came back different, in this way.
    pub(crate) echo: Option<Echo>,
    /// Since this time, Consul's conditions have been bad for no reason that can be seen.
    pub(crate) doubted_since: Option<Instant>,
    pub(crate) has_prompted: bool,
}

impl History {
    /// Forgets everything for a new message.
    pub(crate) fn expire(&mut self, stamp: Stamp) {
        if stamp != self.stamp {
            *self = Self { stamp, ..Self::default() };
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.flaps == FlapDetector::default() && self.needed_defaults.is_empty()
    }
}

//! What the writer has learnt about one resource by trying. Losing it costs only another try.

use std::collections::BTreeSet;
use std::time::Duration;

use pillion_schemas::Fault;
use tokio::time::Instant;

use crate::pace::Fight;

/// How long a change that was undone is left alone, since each try takes the service off for a moment.
const COOLING: Duration = Duration::from_secs(600);

/// The planner's part.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Lessons {
    /// Services whose new protocol Consul has turned down only because of a listener.
    pub(crate) blocked: BTreeSet<String>,
    /// Why a protocol could not be changed even with the service off its gateways.
    pub(crate) refusal: Option<Fault>,
    /// Why another step failed while a service was off. It is reported once the service is back.
    pub(crate) setback: Option<Fault>,
    /// Defaults that Consul would not let go, since something else needs them.
    pub(crate) needed: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct Memo {
    generation: u64,
    pub(crate) lessons: Lessons,
    /// When the refusal came, and Consul's index once the services were back.
    refused_at: Option<(Instant, u64)>,
    pub(crate) fight: Fight,
}

impl Memo {
    /// Whether a new one would do as well.
    pub(crate) fn is_blank(&self) -> bool {
        self.lessons == Lessons::default() && self.refused_at.is_none() && self.fight == Fight::default()
    }

    /// Starts anew for a new message.
    pub(crate) fn renew(&mut self, generation: u64, index: u64, now: Instant) {
        if generation != self.generation {
            *self = Self { generation, ..Self::default() };
        }
        if self.lessons.refusal.is_none() {
            return;
        }
        let (since, known) = self.refused_at.get_or_insert((now, index));
        if now - *since < Duration::from_secs(5) {
            // Our own writes are still coming in.
            *known = index;
        } else if now - *since > COOLING && index != *known {
            (self.lessons, self.refused_at) = Default::default();
        }
    }
}

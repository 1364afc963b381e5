//! What the writer has learnt about one resource by trying. It is kept in memory, since losing it costs only another try.

use std::collections::BTreeSet;
use std::time::Duration;

use pillion_schemas::Fault;
use tokio::time::Instant;

use crate::pacing::FlapDetector;

/// How long a change that was rolled back is left alone, since each try takes the service off for a moment.
const COOLDOWN: Duration = Duration::from_secs(600);
/// For this long after a refusal, a rise in Consul's index is taken for the rollback's own writes.
const ROLLBACK_TIME: Duration = Duration::from_secs(5);

/// What Consul has refused. No read shows these things, so the planner is told of them.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Refusals {
    /// The services whose new protocol was refused only because of a listener.
    pub(crate) blocked_services: BTreeSet<String>,
    /// Why a protocol could not be changed even with the service off its gateways.
    pub(crate) protocol_fault: Option<Fault>,
    /// Why another step failed while a service was off. It is reported once the service is back.
    pub(crate) deferred_fault: Option<Fault>,
    /// The defaults that Consul would not delete, since something else needs them.
    pub(crate) needed_defaults: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct History {
    generation: u64,
    pub(crate) refusals: Refusals,
    /// When the protocol was refused, and Consul's index once the services were back.
    refused_at: Option<(Instant, u64)>,
    pub(crate) flaps: FlapDetector,
    /// A round that begins before this time has already waited for the rate limit.
    pub(crate) reserved_until: Option<Instant>,
}

impl History {
    pub(crate) fn is_empty(&self) -> bool {
        self.refusals == Refusals::default() && self.refused_at.is_none() && self.flaps == FlapDetector::default()
    }

    /// Forgets everything for a new message, and a refusal once it has cooled down and something in Consul has changed.
    pub(crate) fn expire(&mut self, generation: u64, index: u64, now: Instant) {
        if generation != self.generation {
            *self = Self { generation, ..Self::default() };
        }
        if self.refusals.protocol_fault.is_none() {
            return;
        }
        let (since, known_index) = self.refused_at.get_or_insert((now, index));
        if now - *since < ROLLBACK_TIME {
            *known_index = index;
        } else if now - *since > COOLDOWN && index != *known_index {
            (self.refusals, self.refused_at) = Default::default();
        }
    }
}

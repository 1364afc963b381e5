//! One round's observation. It changes nothing in Consul or in the store: it only reads, and keeps the graph and the
//! caches in memory current.

use std::time::Duration;

use pillion_consul_config::Freshness;
use pillion_runtime::{Goal, Plan};
use pillion_schemas::{Fault, Reason};
use tokio::time::Instant;

use super::Writer;
use super::read::Source;
use crate::declaration::Declaration;
use crate::identity::Identity;
use crate::plan::conditions::Judgement;
use crate::plan::{self, Pacing, Seen, Turn};

/// Messages that are sent together come closer than this.
pub(super) const QUIET_TIME: Duration = Duration::from_millis(250);

impl Writer {
    pub(super) async fn observe(&self, goal: Goal<Declaration>) -> Result<Box<Seen>, Fault> {
        let (began, scan) = (Instant::now(), self.scan.get().await?);
        let is_cached = goal.wanted().is_some_and(|wanted| self.cache.get(&wanted.address()).is_some());
        let source = if is_cached { Source::Cache } else { Source::Consul };
        let mut seen = self.read(goal, source).await?;
        self.read_surroundings(&mut seen, Freshness::Followed).await?;
        self.take_turn(&mut seen, began);

        // The cache may show that nothing is to be done, but every step and every fault rests on a fresh read.
        let rests_on_others = matches!(seen.turn, Turn::Stage(_))
            || seen.spare_defaults().next().is_some()
            || (!seen.surroundings.lacking.is_empty() && !is_waiting(&seen))
            || seen.surroundings.disagreement.as_ref().is_some_and(|disagreement| disagreement.resource.is_none());
        if rests_on_others {
            self.read_surroundings(&mut seen, Freshness::Current).await?;
        }
        let mut is_done = is_converged(&seen);
        if rests_on_others || (source == Source::Cache && !is_done && !is_waiting(&seen)) {
            let is_partial = seen.is_partial;
            seen = self.read(seen.goal, Source::Consul).await?;
            seen.is_partial = is_partial;
            // Nothing is awaited from here on, so no other pass can come between the turn and the first step.
            self.take_turn(&mut seen, began);
            is_done = is_converged(&seen);
        }
        if is_done {
            scan.unrecorded.lock().remove(&seen.goal.key);
            self.evict(&seen.goal);
        }
        Ok(seen)
    }

    pub(super) fn take_pace(&self, seen: &mut Seen, began: Instant) {
        let (now, is_doubtful) = (Instant::now(), matches!(seen.surroundings.judgement, Judgement::Doubtful(_)));
        let is_quiet = self.last_message.lock().is_none_or(|last| now - last >= QUIET_TIME);
        seen.pacing = self.with_history(&seen.goal.key, |history| {
            history.doubted_since = is_doubtful.then(|| history.doubted_since.unwrap_or(now));
            Pacing {
                is_flapping: history.flaps.is_flapping(now),
                delays_repair: history.flaps.delays_repair(now),
                is_at_limit: !self.limit.delay(now).is_zero(),
                is_reserved: history.reserved_until.is_some_and(|until| began < until),
                is_unsettled: !is_quiet && !history.has_settled,
                doubted_for: history.doubted_since.map_or(Duration::ZERO, |since| now - since),
            }
        });
    }

    /// Frees the memory that a converged resource has no more use for.
    fn evict(&self, goal: &Goal<Declaration>) {
        for identity in &goal.stale {
            let (Identity::Entry(old) | Identity::Defaults(old)) = Identity::parse(&goal.key, identity);
            self.cache.evict(&old);
        }
        let is_empty = self.with_history(&goal.key, |history| {
            (history.has_prompted, history.surprises) = (false, 0);
            history.is_empty()
        });
        if is_empty || goal.wanted().is_none() {
            self.histories.lock().remove(&goal.key);
        }
    }
}

fn is_converged(seen: &Seen) -> bool {
    matches!(plan::plan(seen), Ok(Plan::Ready(..) | Plan::Gone))
}

fn is_waiting(seen: &Seen) -> bool {
    matches!(&seen.turn, Turn::Stop(fault) | Turn::Busy(fault) if fault.reason == Reason::EntryPending)
}

//! When each resource gets its next pass. Time and chance are inputs; there is no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use foldhash::HashMap;
use pillion_schemas::State;
use tokio::time::Instant;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Gives the pause after `failures` in a row. It doubles up to a cap, and is jittered so that many do not retry as one.
pub(crate) fn backoff(failures: u32, rng: &mut Rng) -> Duration {
    let ceiling = FIRST_RETRY.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(LONGEST_RETRY);
    ceiling.mul_f64(0.5 + rng.f64() / 2.0)
}

/// Work that was just asked for has its own lane, so no crowd of retries or resyncs can delay it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lane {
    Woken,
    Timed,
}

/// When a resource gets its next pass, and the state that the last one left it in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Requeue {
    Resync(State),
    Backoff(State),
    /// Nothing is left to do for this name.
    Never,
}

/// How often resources with nothing to do get a pass: each once in `period`, but no more than `most` of them.
#[derive(Clone, Copy)]
pub(crate) struct Resync {
    pub(crate) period: Duration,
    pub(crate) most: usize,
}

/// A resource's state before and after a pass.
#[derive(Default)]
pub(super) struct Transition {
    pub(super) from: Option<State>,
    pub(super) to: Option<State>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Queued,
    Running { again: bool },
    Until(Instant),
}

struct Slot {
    /// The number tells timers of one instant apart, more cheaply than names would.
    number: u64,
    place: Place,
    failures: u32,
    failing_since: Option<Instant>,
    state: Option<State>,
    /// The pass under way is to count as failed, however it ends.
    is_backoff_forced: bool,
    /// A resync was asked for, and no pass that began since has ended.
    is_resyncing: bool,
}

#[derive(Default)]
pub(super) struct Schedule {
    slots: HashMap<Arc<str>, Slot>,
    queue: VecDeque<Arc<str>>,
    timers: BTreeMap<(Instant, u64), Arc<str>>,
    slots_made: u64,
    resyncing: usize,
}

impl Schedule {
    /// Asks for a pass now. Requests merge, and one that comes during a pass is held until its end.
    pub(super) fn request(&mut self, id: &Arc<str>, lane: Lane, now: Instant) {
        let place = self.slots.get(id).map(|slot| slot.place);
        let next = match (place, lane) {
            (Some(Place::Queued), _) => return,
            (Some(Place::Running { .. }), _) => Place::Running { again: true },
            (Some(Place::Until(due)), Lane::Timed) => Place::Until(due.min(now)),
            (None, Lane::Timed) => Place::Until(now),
            (_, Lane::Woken) => Place::Queued,
        };
        self.place(id, next);
    }

    pub(super) fn resync(&mut self, id: &Arc<str>, now: Instant) {
        self.request(id, Lane::Timed, now);
        if let Some(slot) = self.slots.get_mut(id)
            && !slot.is_resyncing
        {
            slot.is_resyncing = true;
            self.resyncing += 1;
        }
    }

    /// To grow step by step would hash every name again at each.
    pub(super) fn make_room_for(&mut self, resources: usize) {
        self.slots.reserve(resources.saturating_sub(self.slots.len()));
    }

    pub(super) fn is_resyncing(&self) -> bool {
        self.resyncing > 0
    }

    pub(super) fn reset_backoff(&mut self, id: &str) {
        if let Some(slot) = self.slots.get_mut(id) {
            (slot.failures, slot.failing_since) = (0, None);
        }
    }

    pub(super) fn force_backoff(&mut self, id: &str) {
        if let Some(slot) = self.slots.get_mut(id) {
            slot.is_backoff_forced = true;
        }
    }

    /// Says when the lane next has work.
    pub(super) fn due(&self, lane: Lane, now: Instant) -> Option<Instant> {
        match lane {
            Lane::Woken => self.queue.front().map(|_| now),
            Lane::Timed => self.timers.first_key_value().map(|((due, _), _)| *due),
        }
    }

    /// Starts a pass that is due. Also says for how long the resource has been failing.
    pub(super) fn start(&mut self, lane: Lane, now: Instant) -> Option<(Arc<str>, Duration)> {
        let id = match lane {
            Lane::Woken => self.queue.pop_front()?,
            Lane::Timed => self.timers.first_key_value().filter(|((due, _), _)| *due <= now)?.1.clone(),
        };
        self.place(&id, Place::Running { again: false });
        let failing_for = self.slots.get(&id)?.failing_since.map_or(Duration::ZERO, |since| now - since);
        Some((id, failing_for))
    }

    pub(super) fn finish(
        &mut self,
        id: &Arc<str>,
        requeue: Requeue,
        resync: Resync,
        now: Instant,
        rng: &mut Rng,
    ) -> Transition {
        let periods = (self.slots.len() as f64 / resync.most as f64).max(1.0);
        let Some(slot) = self.slots.get_mut(id) else { return Transition::default() };
        let from = slot.state;
        let is_backoff_forced = std::mem::take(&mut slot.is_backoff_forced);
        let pause = match requeue {
            Requeue::Resync(state) if !is_backoff_forced => {
                (slot.state, slot.failures, slot.failing_since) = (Some(state), 0, None);
                Some(resync.period.mul_f64(periods * (0.75 + rng.f64() / 4.0)))
            }
            Requeue::Resync(state) | Requeue::Backoff(state) => {
                (slot.state, slot.failures) = (Some(state), slot.failures.saturating_add(1));
                slot.failing_since.get_or_insert(now);
                Some(backoff(slot.failures, rng).min(resync.period))
            }
            Requeue::Never => {
                slot.state = None;
                None
            }
        };
        let to = slot.state;
        let runs_again = slot.place == Place::Running { again: true };
        if slot.is_resyncing && !runs_again {
            slot.is_resyncing = false;
            self.resyncing -= 1;
        }
        match pause {
            _ if runs_again => self.place(id, Place::Queued),
            Some(pause) => self.place(id, Place::Until(now + pause)),
            None => drop(self.slots.remove(id)),
        }
        Transition { from, to }
    }

    pub(super) fn states(&self) -> impl Iterator<Item = State> {
        self.slots.values().filter_map(|slot| slot.state)
    }

    fn place(&mut self, id: &Arc<str>, place: Place) {
        let slot = self.slots.entry(id.clone()).or_insert_with(|| {
            self.slots_made += 1;
            Slot {
                number: self.slots_made,
                place: Place::Queued,
                failures: 0,
                failing_since: None,
                state: None,
                is_backoff_forced: false,
                is_resyncing: false,
            }
        });
        if let Place::Until(due) = std::mem::replace(&mut slot.place, place) {
            self.timers.remove(&(due, slot.number));
        }
        match place {
            Place::Queued => self.queue.push_back(id.clone()),
            Place::Until(due) => drop(self.timers.insert((due, slot.number), id.clone())),
            Place::Running { .. } => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(60);
    const RESYNC: Resync = Resync { period: PERIOD, most: 10 };

    #[test]
    fn a_burst_during_a_pass_costs_one_more() {
        let (mut schedule, id, now) = (Schedule::default(), Arc::from("a"), Instant::now());
        let mut passes = 0;
        (0..5).for_each(|_| schedule.request(&id, Lane::Woken, now));
        while schedule.start(Lane::Woken, now).is_some() {
            passes += 1;
            if passes == 1 {
                [Lane::Woken, Lane::Timed, Lane::Woken].into_iter().for_each(|lane| schedule.request(&id, lane, now));
            }
            assert_eq!([schedule.start(Lane::Woken, now), schedule.start(Lane::Timed, now)], [None, None]);
            schedule.finish(&id, Requeue::Resync(State::Ready), RESYNC, now, &mut Rng::with_seed(1));
        }
        assert_eq!(passes, 2);
        assert!((now + PERIOD * 3 / 4..=now + PERIOD).contains(&schedule.due(Lane::Timed, now).unwrap()));
    }

    #[test]
    fn more_resources_than_may_resync_in_one_period_take_turns() {
        let (mut schedule, now, mut rng) = (Schedule::default(), Instant::now(), Rng::with_seed(1));
        (0..100).for_each(|index| schedule.request(&index.to_string().into(), Lane::Woken, now));
        while let Some((id, _)) = schedule.start(Lane::Woken, now) {
            schedule.finish(&id, Requeue::Resync(State::Ready), RESYNC, now, &mut rng);
        }
        assert!(schedule.timers.keys().all(|(due, _)| (now + PERIOD * 7..=now + PERIOD * 10).contains(due)));
    }

    #[test]
    fn retries_slow_down_to_a_cap_and_never_stop() {
        let (mut schedule, id, began) = (Schedule::default(), Arc::from("a"), Instant::now());
        let (mut now, mut pauses) = (began, Vec::new());
        schedule.request(&id, Lane::Timed, now);
        for _ in 0..100 {
            assert_eq!(schedule.start(Lane::Timed, now).unwrap().1, now - began);
            schedule.finish(&id, Requeue::Backoff(State::Stalled), RESYNC, now, &mut Rng::with_seed(1));
            assert_eq!(schedule.start(Lane::Timed, now), None);
            pauses.push(schedule.due(Lane::Timed, now).unwrap() - now);
            now += pauses[pauses.len() - 1];
        }
        assert!(pauses[0] <= FIRST_RETRY);
        assert!(pauses[10..].iter().all(|pause| (LONGEST_RETRY / 2..=LONGEST_RETRY).contains(pause)));

        schedule.reset_backoff(&id);
        schedule.request(&id, Lane::Woken, now);
        assert_eq!(schedule.due(Lane::Timed, now), None);
        assert_eq!(schedule.start(Lane::Woken, now), Some((id, Duration::ZERO)));
    }

    #[test]
    fn a_finished_name_takes_no_room() {
        let (mut schedule, id, now) = (Schedule::default(), Arc::from("a"), Instant::now());
        schedule.request(&id, Lane::Woken, now);
        schedule.start(Lane::Woken, now);
        schedule.finish(&id, Requeue::Never, RESYNC, now, &mut Rng::with_seed(1));
        assert!(schedule.slots.is_empty() && schedule.timers.is_empty());
    }
}

//! How fast writes may go: all of them together, and those of one entry that keeps being changed back.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Allows a second's worth at once, and then spaces writes evenly, in the order in which they came.
pub(crate) struct RateLimit {
    interval: Duration,
    /// When all writes that were allowed so far would have been made, at an even pace.
    paid_until: Mutex<Instant>,
}

impl RateLimit {
    pub(crate) fn new(per_second: u32) -> Self {
        Self {
            interval: Duration::from_secs(1).checked_div(per_second).unwrap_or_default(),
            paid_until: Instant::now().into(),
        }
    }

    /// Counts `writes`, and returns how long they have to wait.
    pub(crate) fn book(&self, writes: u32, now: Instant) -> Duration {
        let mut paid_until = self.paid_until.lock();
        let start = (*paid_until).max(now);
        *paid_until = start + self.interval * writes;
        (start + self.interval - now).saturating_sub(Duration::from_secs(1))
    }
}

/// The writes for one generation of a resource. Any but an entry's first is a repair.
#[derive(Default, PartialEq)]
pub(crate) struct Fight {
    written: Vec<String>,
    repairs: u32,
    last: Option<Instant>,
}

impl Fight {
    const FREE_REPAIRS: u32 = 3;
    const LONGEST_PAUSE: Duration = Duration::from_secs(60);
    /// After this long with no repair, it is over.
    const PEACE: Duration = Duration::from_secs(180);

    /// `entry` tells the resource's entries apart.
    pub(crate) fn wrote(&mut self, entry: String, now: Instant) {
        if !self.written.contains(&entry) {
            return self.written.push(entry);
        }
        self.repairs = 1 + self.last.filter(|last| now - *last <= Self::PEACE).map_or(0, |_| self.repairs);
        self.last = Some(now);
    }

    pub(crate) fn is_on(&self, now: Instant) -> bool {
        self.repairs >= Self::FREE_REPAIRS && self.last.is_some_and(|last| now - last <= Self::PEACE)
    }

    pub(crate) fn must_wait(&self, now: Instant) -> bool {
        let pause =
            Duration::from_secs(2 << self.repairs.saturating_sub(Self::FREE_REPAIRS).min(8)).min(Self::LONGEST_PAUSE);
        self.is_on(now) && self.last.is_some_and(|last| now - last < pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seconds_worth_goes_at_once_and_the_rest_evenly() {
        let (limit, now) = (RateLimit::new(10), Instant::now());
        let waits: Vec<_> = (0..13).map(|_| limit.book(1, now).as_millis()).collect();
        assert_eq!(waits, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 100, 200, 300]);
        let unlimited = RateLimit::new(0);
        assert!((0..1000).all(|_| unlimited.book(5, Instant::now()).is_zero()));
    }

    #[test]
    fn a_fight_is_slowed_more_and_more_and_then_forgotten() {
        let (mut fight, mut now, mut pauses) = (Fight::default(), Instant::now(), Vec::new());
        for _ in 0..11 {
            fight.wrote("edge".into(), now);
            let pause = (0..).find(|seconds| !fight.must_wait(now + Duration::from_secs(*seconds))).unwrap();
            now += Duration::from_secs(pause);
            pauses.push(pause);
        }
        assert_eq!(pauses, [0, 0, 0, 2, 4, 8, 16, 32, 60, 60, 60]);
        assert!(fight.is_on(now) && !fight.is_on(now + Fight::PEACE));
    }
}

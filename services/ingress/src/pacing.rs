//! How fast writes may go: all of them together, and those of one entry that keeps being changed back.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Allows a second's worth of writes at once, and then spaces them evenly, in the order in which they came.
pub(crate) struct RateLimit {
    interval: Duration,
    /// When all writes that were reserved so far would have been made, at an even pace.
    reserved_until: Mutex<Instant>,
}

impl RateLimit {
    pub(crate) fn new(per_second: u32) -> Self {
        let interval = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
        Self { interval, reserved_until: Instant::now().into() }
    }

    /// Returns how long the next write would have to wait.
    pub(crate) fn delay(&self, now: Instant) -> Duration {
        let start = now.max(*self.reserved_until.lock());
        (start + self.interval - now).saturating_sub(Duration::from_secs(1))
    }

    /// Counts `writes`, and returns how long they have to wait.
    pub(crate) fn reserve(&self, writes: u32, now: Instant) -> Duration {
        let delay = self.delay(now);
        let mut reserved_until = self.reserved_until.lock();
        *reserved_until = now.max(*reserved_until) + self.interval * writes;
        delay
    }
}

/// Counts the repairs for one generation of a resource. Any write of the same content but its first is a repair.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct FlapDetector {
    written: Vec<u64>,
    repairs: u32,
    last_repair: Option<Instant>,
}

impl FlapDetector {
    const FREE_REPAIRS: u32 = 3;
    const LONGEST_PAUSE: Duration = Duration::from_secs(60);
    /// After this long with no repair, the count starts again.
    const WINDOW: Duration = Duration::from_secs(180);

    pub(crate) fn record_write(&mut self, fingerprint: u64, now: Instant) {
        if !self.written.contains(&fingerprint) {
            return self.written.push(fingerprint);
        }
        self.repairs = if self.has_repaired_within(Self::WINDOW, now) { self.repairs + 1 } else { 1 };
        self.last_repair = Some(now);
    }

    fn has_repaired_within(&self, time: Duration, now: Instant) -> bool {
        self.last_repair.is_some_and(|last| now - last < time)
    }

    pub(crate) fn is_flapping(&self, now: Instant) -> bool {
        self.repairs >= Self::FREE_REPAIRS && self.has_repaired_within(Self::WINDOW, now)
    }

    pub(crate) fn delays_repair(&self, now: Instant) -> bool {
        let doublings = self.repairs.saturating_sub(Self::FREE_REPAIRS).min(8);
        let pause = Duration::from_secs(2 << doublings).min(Self::LONGEST_PAUSE);
        self.is_flapping(now) && self.has_repaired_within(pause, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seconds_worth_goes_at_once_and_the_rest_evenly() {
        let (limit, now) = (RateLimit::new(10), Instant::now());
        let waits: Vec<_> = (0..13).map(|_| limit.reserve(1, now).as_millis()).collect();
        assert_eq!(waits, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 100, 200, 300]);
        let unlimited = RateLimit::new(0);
        assert!((0..1000).all(|_| unlimited.reserve(5, Instant::now()).is_zero()));
    }

    #[test]
    fn flapping_is_slowed_more_and_more_and_then_forgotten() {
        let (mut flaps, mut now, mut pauses) = (FlapDetector::default(), Instant::now(), Vec::new());
        for _ in 0..11 {
            flaps.record_write(1, now);
            let pause = (0..).find(|seconds| !flaps.delays_repair(now + Duration::from_secs(*seconds))).unwrap();
            now += Duration::from_secs(pause);
            pauses.push(pause);
        }
        assert_eq!(pauses, [0, 0, 0, 2, 4, 8, 16, 32, 60, 60, 60]);
        assert!(flaps.is_flapping(now) && !flaps.is_flapping(now + FlapDetector::WINDOW));
    }
}

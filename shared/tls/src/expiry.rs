//! Decides when to warn that a certificate or a token will expire.

use std::time::Duration;

use pillion_schemas::Timestamp;

const HOUR: Duration = Duration::from_secs(3600);

/// Expiry is near in the last tenth of the lifetime, so that what renews itself every few days raises no alarm.
pub fn is_near(start: Timestamp, end: Timestamp, now: Timestamp) -> bool {
    end.after(now) <= (end.after(start) / 10).clamp(HOUR, 14 * 24 * HOUR)
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn the_notice_is_a_tenth_of_the_life_from_an_hour_to_two_weeks() {
        let at = |hours| Timestamp::from(UNIX_EPOCH + HOUR * hours);
        for (life, notice) in [(3, 1), (70, 7), (365 * 24, 14 * 24)] {
            assert!(is_near(at(0), at(life), at(life - notice)));
            assert!(!is_near(at(0), at(life), at(life - notice - 1)));
        }
    }
}

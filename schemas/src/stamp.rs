//! Telling one desired message from another.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// Names one message. A sequence alone does not: a stream that has gone back in time gives it out again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub generation: u64,
    /// When NATS stored it, in microseconds since 1970. It is 0 in what was stored before stamps were.
    pub stored_at: u64,
}

impl Stamp {
    pub fn new(generation: u64, stored_at: Option<SystemTime>) -> Self {
        let stored_at = stored_at.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        Self { generation, stored_at: stored_at.as_micros() as u64 }
    }

    pub fn time(self) -> Option<Timestamp> {
        (self.stored_at > 0).then(|| (UNIX_EPOCH + Duration::from_micros(self.stored_at)).into())
    }

    pub fn is_same(self, other: Self) -> bool {
        self.generation == other.generation
            && (self.stored_at == other.stored_at || self.stored_at == 0 || other.stored_at == 0)
    }

    /// Says whether this message came before `other`. A lower sequence is not enough, since the stream may have gone
    /// back between the two. Nor is an earlier time, since the clock may have.
    pub fn precedes(self, other: Self) -> bool {
        self.generation < other.generation && (other.stored_at == 0 || self.stored_at <= other.stored_at)
    }

    /// Stands for whatever came after this message. It has a later time too, since one time means one message.
    pub fn successor(self) -> Self {
        Self { generation: self.generation + 1, stored_at: if self.stored_at == 0 { 0 } else { self.stored_at + 1 } }
    }
}

/// Returns the first eight bytes of the SHA-256 of `bytes`.
pub fn digest(bytes: &[u8]) -> u64 {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    sum.as_ref().first_chunk().map_or(0, |first| u64::from_be_bytes(*first))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(generation: u64, stored_at: u64) -> Stamp {
        Stamp { generation, stored_at }
    }

    #[test]
    fn a_message_is_older_only_if_both_its_sequence_and_its_time_say_so() {
        let known = stamp(7, 100);
        assert!(stamp(5, 90).precedes(known));
        // The stream went back, and gave a new message a used sequence.
        assert!(!stamp(5, 110).precedes(known) && !stamp(7, 110).precedes(known));
        // The clock went back.
        assert!(!stamp(8, 90).precedes(known));
        assert!(known.precedes(known.successor()) && !stamp(7, 110).precedes(known.successor()));
    }

    #[test]
    fn a_digest_is_the_start_of_the_sha256() {
        assert_eq!(format!("{:016x}", digest(b"abc")), "ba7816bf8f01cfea");
    }
}

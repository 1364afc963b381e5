//! Whether what a snapshot of the stream shows of a resource is new, known, or older than what is known. No I/O.

use pillion_schemas::{Code, Reason, Stamp, State};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The part of a status that tells which message it answers.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct StatusHead {
    pub(super) generation: u64,
    #[serde(default)]
    stored_at: u64,
    pub(super) state: State,
    reason: Option<Code>,
    enforced: Option<IgnoredAny>,
}

impl StatusHead {
    pub(super) fn stamp(&self) -> Stamp {
        Stamp { generation: self.generation, stored_at: self.stored_at }
    }

    /// A status on hold says that a newer message was lost, of which the service has no copy.
    fn is_on_hold(&self) -> bool {
        self.reason == Some(Reason::Rewound.into()) && self.enforced.is_none()
    }
}

/// The stream, as it was when a watch began.
#[derive(Clone, Copy, Default)]
pub(super) struct StreamExtent {
    pub(super) first: u64,
    /// The end is the stream's last sequence, and the time by NATS's clock.
    pub(super) end: Stamp,
}

impl StreamExtent {
    /// Streams begin at their maker's time in microseconds, so this is a minute, and more than any rewind loses.
    const FAR: u64 = 60_000_000;

    /// Says whether a message is of an earlier stream, under a clock that was fast. It only looks newer than this
    /// one's.
    pub(super) fn has_outlived(self, message: Stamp) -> bool {
        message.stored_at > self.end.stored_at && message.generation > self.end.generation + Self::FAR
    }
}

/// What the service knows of one resource.
#[derive(Clone, Default)]
pub(super) struct KnownState {
    /// The service has this as the last message, on record or waiting.
    pub(super) latest: Option<Stamp>,
    pub(super) status: Option<StatusHead>,
    /// If the service has no trace of the resource, a message up to this one belongs to a resource that was deleted
    /// since.
    pub(super) horizon: Stamp,
}

#[derive(Debug, PartialEq)]
pub(super) enum Freshness {
    New,
    Known,
    /// NATS has lost a newer message, which the service has and keeps in force.
    Behind,
    /// NATS has lost a newer message, and the service does not have it. Acting on what is left would undo it.
    Outdated,
}

impl KnownState {
    /// Leaves out what cannot be compared with the stream's messages.
    pub(super) fn within(self, stream: StreamExtent) -> Self {
        let counts = |known: &Stamp| !stream.has_outlived(*known);
        Self {
            latest: self.latest.filter(counts),
            status: self.status.filter(|status| counts(&status.stamp())),
            horizon: Some(self.horizon).filter(counts).unwrap_or_default(),
        }
    }

    /// Judges a message that was already stored when the watch began. Any later one is new.
    pub(super) fn of_message(&self, message: Stamp, is_spec: bool) -> Freshness {
        let kept = self.latest.filter(|latest| message.precedes(*latest));
        let answer = self.status.as_ref().filter(|status| status.stamp().is_same(message));
        if answer.is_some_and(StatusHead::is_on_hold) || self.has_answered_after(kept.unwrap_or(message)) {
            return Freshness::Outdated;
        }
        match (self.latest, answer.map(|status| (status.state, status.enforced))) {
            _ if kept.is_some() => Freshness::Behind,
            (Some(latest), _) if latest.is_same(message) => Freshness::Known,
            (None, Some((State::Deleted, _))) => Freshness::Known,
            // It left no record because an earlier version refused it.
            (None, Some((State::Rejected, None))) => Freshness::New,
            (None, _) if is_spec && self.horizon.generation > 0 && message.precedes(self.horizon.successor()) => {
                Freshness::Outdated
            }
            _ => Freshness::New,
        }
    }

    /// Judges a resource that has no message. Sequences below `first` are of a stream that is gone, and never come
    /// again.
    pub(super) fn of_absence(&self, first: u64) -> Freshness {
        let is_cared_for =
            |status: &StatusHead| status.generation == 0 || matches!(status.state, State::Deleted | State::Rejected);
        match (self.latest, &self.status) {
            (_, Some(status)) if status.is_on_hold() => Freshness::Outdated,
            (Some(latest), _) if self.has_answered_after(latest) => Freshness::Outdated,
            (Some(latest), _) if latest.generation >= first => Freshness::Behind,
            (None, Some(status)) if !is_cared_for(status) => Freshness::Outdated,
            _ => Freshness::Known,
        }
    }

    fn has_answered_after(&self, message: Stamp) -> bool {
        self.status.as_ref().is_some_and(|status| message.precedes(status.stamp()))
    }
}

#[cfg(test)]
mod tests {
    use super::Freshness::{Behind, Known, New, Outdated};
    use super::*;

    /// Makes the messages of one unbroken history.
    fn at(generation: u64) -> Stamp {
        Stamp { generation, stored_at: 100 + generation }
    }

    /// Makes a message that was sent after a rewind.
    fn again(generation: u64) -> Stamp {
        Stamp { generation, stored_at: 200 }
    }

    fn knowing(latest: Option<u64>, status: Option<(u64, State)>) -> KnownState {
        let answer = |(generation, state)| {
            let reason = (state == State::Stalled).then(|| Reason::Rewound.into());
            StatusHead { generation, stored_at: at(generation).stored_at, state, reason, enforced: None }
        };
        KnownState { latest: latest.map(at), status: status.map(answer), horizon: at(9) }
    }

    #[test]
    fn a_record_tells_an_old_message_from_a_new_one_with_its_sequence() {
        let known = knowing(Some(7), Some((7, State::Ready)));
        let found = [at(5), at(7), at(8), again(5), again(7)].map(|message| known.of_message(message, true));
        assert_eq!(found, [Behind, Known, New, New, New]);
        assert_eq!([known.of_absence(1), known.of_absence(50)], [Behind, Known]);
    }

    #[test]
    fn a_new_stream_under_a_corrected_clock_is_no_rewind_but_a_short_one_is() {
        let freshness = |generation| {
            let known = KnownState { latest: Some(Stamp { generation, stored_at: 900 }), ..KnownState::default() };
            known
                .within(StreamExtent { first: 1, end: Stamp { generation: 5, stored_at: 300 } })
                .of_message(at(5), true)
        };
        assert_eq!([freshness(3_600_000_000), freshness(7)], [New, Behind]);
    }

    #[test]
    fn a_spec_from_before_a_deletion_makes_nothing_again() {
        let forgotten = knowing(None, Some((5, State::Ready)));
        let found = [at(5), at(9), at(10), again(5)].map(|message| forgotten.of_message(message, true));
        assert_eq!(found, [Outdated, Outdated, New, New]);
        assert_eq!(forgotten.of_message(at(6), false), New);
        let deleted = knowing(None, Some((7, State::Deleted)));
        assert_eq!([deleted.of_message(at(7), false), deleted.of_message(again(7), true)], [Known, New]);
    }

    #[test]
    fn a_status_that_outlasted_both_message_and_record_holds_the_resource_back_until_a_new_message() {
        assert_eq!(knowing(Some(5), Some((7, State::Ready))).of_message(at(5), true), Outdated);
        assert_eq!(knowing(None, Some((7, State::Ready))).of_absence(1), Outdated);
        let reported = knowing(Some(5), Some((5, State::Stalled)));
        assert_eq!([reported.of_message(at(5), true), reported.of_message(again(6), true)], [Outdated, New]);
    }
}

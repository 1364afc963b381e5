//! What is stored for a resource, and how a message changes it. No I/O.

use std::collections::BTreeSet;

use pillion_schemas::{Change, Desired, Invalid, Labels, Stamp, Status};
use serde::{Deserialize, Serialize};

/// One message, as its status names it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MessageId {
    pub(super) generation: u64,
    /// The first release stored no origin.
    pub(super) origin: Option<Origin>,
}

/// When NATS stored a message, and the digest of its body.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin(pub(super) u64, pub(super) u64);

impl MessageId {
    pub(super) fn of(status: &Status) -> Self {
        let digest = status.digest.as_deref().and_then(|hex| u64::from_str_radix(hex, 16).ok());
        let origin = status.stored_at.zip(digest).map(|(stored_at, digest)| Origin(stored_at, digest));
        Self { generation: status.generation, origin }
    }

    pub(super) fn write_to(self, status: &mut Status) {
        status.generation = self.generation;
        status.stored_at = self.origin.map(|Origin(stored_at, _)| stored_at);
        status.digest = self.origin.map(|Origin(_, digest)| format!("{digest:016x}"));
    }

    pub(super) fn stamp(self) -> Stamp {
        Stamp { generation: self.generation, stored_at: self.origin.map_or(0, |Origin(stored_at, _)| stored_at) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record<Spec> {
    /// This is the generation of the spec or tombstone in force.
    pub(super) generation: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    origin: Option<Origin>,
    /// The last accepted generation counts as this, if NATS went back and gave it a lower number than an earlier one
    /// had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rank: Option<u64>,
    #[serde(rename = "fate")]
    pub(super) lifecycle: Lifecycle,
    /// A tombstone keeps the last spec, which its clean-up may need.
    pub(super) spec: Option<Spec>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub(super) labels: Labels,
    /// This is the author of the last accepted message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) author: Option<String>,
    /// This resource may have made the outside objects with these identities.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) held: BTreeSet<String>,
    /// This spec waits for the tombstone to finish.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) next: Option<Next<Spec>>,
    /// The latest message is kept here if it was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rejected: Option<Rejection>,
}

/// Looks for the name of the field `held` in an encoded record, which spares most kinds from decoding any.
pub(super) fn may_hold_something(encoded: &[u8]) -> bool {
    encoded.windows(4).any(|bytes| bytes == b"held")
}

pub(super) type Summary = Record<serde::de::IgnoredAny>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Lifecycle {
    Live,
    Deleted,
    Orphaned,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Next<Spec> {
    generation: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    origin: Option<Origin>,
    spec: Spec,
    labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Rejection {
    generation: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    origin: Option<Origin>,
    pub(super) message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) author: Option<String>,
}

impl Rejection {
    pub(super) fn new(MessageId { generation, origin }: MessageId, message: String) -> Self {
        Self { generation, origin, message, author: None }
    }

    pub(super) fn by(self, author: Option<String>) -> Self {
        Self { author, ..self }
    }

    pub(super) fn id(&self) -> MessageId {
        MessageId { generation: self.generation, origin: self.origin }
    }
}

/// What has been read for a resource and is not yet on record.
#[derive(Clone, Debug)]
pub(super) struct Pending<Spec> {
    pub(super) valid: Option<(MessageId, Desired<Spec>)>,
    /// This is the author of `valid`.
    pub(super) author: Option<String>,
    /// A rejection is kept beside `valid`, so that a bad message cannot displace a good one that came just before it.
    pub(super) rejected: Option<Rejection>,
    /// A message that ends a rewind has to exceed this rank.
    pub(super) ends_rewind: Option<u64>,
}

impl<Spec> Default for Pending<Spec> {
    fn default() -> Self {
        Self { valid: None, author: None, rejected: None, ends_rewind: None }
    }
}

impl<Spec> Pending<Spec> {
    pub(super) fn latest(&self) -> Option<MessageId> {
        self.rejected.as_ref().map(Rejection::id).or(self.valid.as_ref().map(|(id, _)| *id))
    }
}

impl<Spec> Record<Spec> {
    pub(super) fn new(MessageId { generation, origin }: MessageId, labels: Labels, spec: Option<Spec>) -> Self {
        let (lifecycle, held) = (Lifecycle::Live, BTreeSet::new());
        Self { generation, origin, rank: None, lifecycle, spec, labels, author: None, held, next: None, rejected: None }
    }

    pub(super) fn in_force(&self) -> MessageId {
        MessageId { generation: self.generation, origin: self.origin }
    }

    /// Returns the last accepted message, and its labels.
    pub(super) fn accepted(&self) -> (MessageId, &Labels) {
        let waiting = |next: &Next<Spec>| MessageId { generation: next.generation, origin: next.origin };
        self.next.as_ref().map_or((self.in_force(), &self.labels), |next| (waiting(next), &next.labels))
    }

    /// Returns the spec of the last accepted message, unless that is a tombstone.
    pub(super) fn accepted_spec(&self) -> Option<&Spec> {
        let in_force = self.spec.as_ref().filter(|_| self.lifecycle == Lifecycle::Live);
        self.next.as_ref().map(|next| &next.spec).or(in_force)
    }

    /// Stamps the last accepted message, with a generation that only rises while the record lasts.
    pub(super) fn stamp(&self) -> Stamp {
        let stamp = self.accepted().0.stamp();
        Stamp { generation: self.rank.unwrap_or(stamp.generation), ..stamp }
    }

    /// Returns the last accepted spec and its [rank](Self::stamp), which is 0 if a tombstone has come since.
    pub(super) fn newest_spec(self) -> Option<(u64, Spec)> {
        let rank = if self.lifecycle == Lifecycle::Live || self.next.is_some() { self.stamp().generation } else { 0 };
        self.next.map(|next| next.spec).or(self.spec).map(|spec| (rank, spec))
    }

    /// Returns the last message, accepted or not.
    pub(super) fn latest(&self) -> MessageId {
        self.rejected.as_ref().map_or(self.accepted().0, Rejection::id)
    }

    /// Makes the record that follows a finished tombstone, if a spec was waiting for it.
    pub(super) fn successor(self) -> Option<Self> {
        let id = self.accepted().0;
        let next = self.next?;
        let Self { rank, author, rejected, .. } = self;
        Some(Self { rank, author, rejected, ..Self::new(id, next.labels, Some(next.spec)) })
    }

    /// Says whether a deletion is in force that is older than this message, and so would undo what that has made.
    pub(super) fn is_deletion_from_before(&self, message: Stamp) -> bool {
        let tombstone = self.in_force().stamp();
        // After a rewind only the time tells. If it is the clock that has gone back, a new spec merely skips a deletion.
        let is_earlier = tombstone.precedes(message) || (1..message.stored_at).contains(&tombstone.stored_at);
        self.lifecycle == Lifecycle::Deleted && is_earlier
    }

    /// Puts a spec that waits for a deletion in force at once. What the old one held is still the resource's.
    pub(super) fn take_deletion_back(&mut self) {
        if let Some(next) = self.next.take_if(|_| self.lifecycle == Lifecycle::Deleted) {
            (self.generation, self.origin, self.spec, self.labels) =
                (next.generation, next.origin, Some(next.spec), next.labels);
            self.lifecycle = Lifecycle::Live;
        }
    }

    /// Completes what the first release stored of this message. Returns whether it was that.
    fn complete(&mut self, id: MessageId) -> bool {
        let is_it = self.latest() == MessageId { origin: None, ..id };
        match (&mut self.rejected, &mut self.next) {
            _ if !is_it => {}
            (Some(rejection), _) => rejection.origin = id.origin,
            (None, Some(next)) => next.origin = id.origin,
            (None, None) => self.origin = id.origin,
        }
        is_it
    }

    fn take(&mut self, id: MessageId, Desired { change, labels }: Desired<Spec>, above: u64) {
        let MessageId { generation, origin } = id;
        if self.accepted().0 != id {
            let lowest = self.stamp().generation.max(above) + 1;
            self.rank = if generation < lowest { Some(lowest) } else { None };
        }
        self.rejected = None;
        match (change, self.lifecycle) {
            (Change::Apply(spec), Lifecycle::Live) => {
                (self.generation, self.origin, self.spec, self.labels) = (generation, origin, Some(spec), labels)
            }
            (Change::Apply(spec), _) => self.next = Some(Next { generation, origin, spec, labels }),
            (tombstone, _) => {
                (self.generation, self.origin) = (generation, origin);
                self.lifecycle =
                    if matches!(tombstone, Change::Orphan) { Lifecycle::Orphaned } else { Lifecycle::Deleted };
                // Whoever selects by label should see the deletion too.
                let last = self.next.take().map_or_else(|| std::mem::take(&mut self.labels), |next| next.labels);
                self.labels = if labels.is_empty() { last } else { labels };
            }
        }
    }
}

impl Summary {
    /// Keeps all but the specs, so that one which cannot be read can still be replaced or deleted.
    pub(super) fn without_spec<Spec>(self) -> Record<Spec> {
        let Self { generation, origin, rank, lifecycle, labels, author, held, rejected, .. } = self;
        Record { generation, origin, rank, lifecycle, spec: None, labels, author, held, next: None, rejected }
    }
}

/// Folds the pending messages into the record. Invalid messages alone make no record. A new message ranks above `floor`.
pub(super) fn accept<Spec>(
    mut record: Option<Record<Spec>>,
    pending: Pending<Spec>,
    floor: u64,
    admit: impl FnOnce(&Spec, &Change<Spec>) -> Result<(), Invalid>,
) -> Option<Record<Spec>> {
    // The write of an earlier pass may have landed unanswered.
    if record.as_ref().is_some_and(|record| Some(record.latest()) == pending.latest()) {
        return record;
    }
    if let Some((id, desired)) = pending.valid {
        let record = record.get_or_insert_with(|| Record::new(MessageId::default(), Labels::new(), None));
        let is_spec = matches!(desired.change, Change::Apply(_));
        // A spec that follows a tombstone replaces nothing: it starts a new life.
        let replaced = record.spec.as_ref().filter(|_| record.lifecycle == Lifecycle::Live || !is_spec);
        let admitted = replaced.map_or(Ok(()), |spec| admit(spec, &desired.change));
        match (record.complete(id), admitted) {
            // The stored spec had no checksum, so it is taken from the message once more.
            (true, _) if is_spec && record.rejected.is_none() => record.take(id, desired, 0),
            (true, _) => {}
            (false, Ok(())) => {
                record.take(id, desired, pending.ends_rewind.unwrap_or_default().max(floor));
                record.author = pending.author;
            }
            (false, Err(invalid)) => record.rejected = Some(Rejection::new(id, invalid.to_string()).by(pending.author)),
        }
    }
    let mut record = record?;
    if let Some(rejection) = pending.rejected.filter(|rejection| !record.complete(rejection.id())) {
        record.rejected = Some(rejection);
    }
    Some(record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{decode, encode};

    /// Names a message as the first release stored it.
    fn bare(generation: u64) -> MessageId {
        MessageId { generation, origin: None }
    }

    fn id(generation: u64) -> MessageId {
        MessageId { generation, origin: Some(Origin(100 + generation, 0)) }
    }

    fn sent(id: MessageId, change: Change<char>) -> Pending<char> {
        Pending { valid: Some((id, Desired { change, labels: Labels::new() })), ..Pending::default() }
    }

    fn valid(generation: u64, change: Change<char>) -> Pending<char> {
        sent(id(generation), change)
    }

    fn garbage(generation: u64) -> Pending<char> {
        Pending { rejected: Some(Rejection::new(id(generation), "bad".into())), ..Pending::default() }
    }

    fn after(all: impl IntoIterator<Item = Pending<char>>) -> Option<Record<char>> {
        let admit = |_: &char, next: &Change<char>| Invalid::unless(*next != Change::Apply('!'), || "held".into());
        all.into_iter().fold(None, |record, pending| accept(record, pending, 0, admit))
    }

    #[test]
    fn garbage_leaves_the_last_good_spec_in_force() {
        assert_eq!(after([garbage(1)]), None);
        let record = after([valid(1, Change::Apply('a')), garbage(2), garbage(3)]).unwrap();
        assert_eq!((record.spec, record.generation, record.latest()), (Some('a'), 1, id(3)));
        assert_eq!(
            after([valid(1, Change::Apply('a')), garbage(2), valid(3, Change::Apply('b'))]).unwrap().rejected,
            None
        );
    }

    #[test]
    fn a_good_spec_survives_garbage_that_came_before_its_pass() {
        let record = after([Pending { rejected: garbage(2).rejected, ..valid(1, Change::Apply('a')) }]).unwrap();
        assert_eq!((record.spec, record.latest()), (Some('a'), id(2)));
    }

    #[test]
    fn a_tombstone_finishes_before_the_name_is_used_again() {
        let record =
            after([valid(1, Change::Apply('a')), valid(2, Change::Delete), valid(3, Change::Apply('!'))]).unwrap();
        assert_eq!((record.lifecycle, record.spec, record.latest()), (Lifecycle::Deleted, Some('a'), id(3)));
        assert_eq!(record.successor(), Some(Record::new(id(3), Labels::new(), Some('!'))));
    }

    #[test]
    fn a_later_tombstone_replaces_the_earlier_one_and_the_waiting_spec() {
        let messages = [Change::Apply('a'), Change::Delete, Change::Apply('b'), Change::Orphan];
        let record = after((1..).zip(messages).map(|(generation, change)| valid(generation, change))).unwrap();
        assert_eq!((record.lifecycle, record.generation, record.next), (Lifecycle::Orphaned, 4, None));
    }

    #[test]
    fn a_replayed_message_changes_nothing_even_if_it_would_now_be_admitted() {
        let record = after([valid(1, Change::Apply('a')), valid(2, Change::Apply('!'))]);
        assert_eq!(record.as_ref().unwrap().rejected, Some(Rejection::new(id(2), "held".into())));
        assert_eq!(accept(record.clone(), valid(2, Change::Apply('!')), 0, |_, _| Ok(())), record);
    }

    #[test]
    fn a_message_with_a_used_sequence_is_taken_and_outranks_the_one_before() {
        let again = MessageId { generation: 5, origin: Some(Origin(200, 0)) };
        let record = after([valid(7, Change::Apply('a')), sent(again, Change::Apply('b'))]).unwrap();
        assert_eq!((record.latest(), record.newest_spec()), (again, Some((8, 'b'))));
    }

    #[test]
    fn a_record_of_the_first_release_is_completed_from_its_message() {
        let stored = || sent(bare(1), Change::Apply('a'));
        let healed = after([stored(), valid(1, Change::Apply('b'))]).unwrap();
        assert_eq!((healed.latest(), healed.newest_spec()), (id(1), Some((1, 'b'))));
        // A message that this version refuses was accepted all the same.
        let kept = after([stored(), garbage(1)]).unwrap();
        assert_eq!((kept.latest(), kept.spec, kept.rejected), (id(1), Some('a'), None));
    }

    #[test]
    fn the_first_releases_format_still_opens() {
        let golden = b"\x82\xa6format\x01\xa5value\x87\xaageneration\x02\xa4fate\xa7deleted\xa4spec\xa1a\
            \xa6labels\x81\xa1k\xa1v\xa4held\x91\xa1h\xa4next\x83\xaageneration\x03\xa4spec\xa1b\xa6labels\x80\
            \xa8rejected\x82\xaageneration\x04\xa7message\xa3bad";
        let changes = (1..).zip([Change::Apply('a'), Change::Delete, Change::Apply('b')]);
        let mut record = after(changes.map(|(generation, change)| sent(bare(generation), change))).unwrap();
        record.rejected = Some(Rejection::new(bare(4), "bad".into()));
        record.labels.insert("k".into(), "v".into());
        record.held.insert("h".into());
        assert!(encode(&record).unwrap()[1..].starts_with(&golden[1..]));
        assert_eq!(decode::<Record<char>>(golden).unwrap(), record);
        assert_eq!(decode::<Summary>(golden).unwrap().latest(), bare(4));
    }
}

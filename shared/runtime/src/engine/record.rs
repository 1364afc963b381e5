//! What is stored for a resource, and how a message changes it. No I/O.

use std::collections::BTreeSet;

use pillion_schemas::{Change, Desired, Invalid, Labels};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record<Spec> {
    /// Of the spec or tombstone in force.
    pub(super) generation: u64,
    pub(super) fate: Fate,
    /// A tombstone keeps the last spec, which its clean-up may need.
    pub(super) spec: Option<Spec>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub(super) labels: Labels,
    /// The outside objects that this resource may have made.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) held: BTreeSet<String>,
    /// A spec that waits for the tombstone to finish.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) next: Option<Next<Spec>>,
    /// The latest message, if it was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rejected: Option<Rejection>,
}

pub(super) type Summary = Record<serde::de::IgnoredAny>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fate {
    Live,
    Deleted,
    Orphaned,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Next<Spec> {
    generation: u64,
    spec: Spec,
    labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Rejection {
    pub(super) generation: u64,
    pub(super) message: String,
}

/// What has been read for a resource and is not yet on record.
#[derive(Clone, Debug)]
pub(super) struct News<Spec> {
    pub(super) valid: Option<(u64, Desired<Spec>)>,
    /// Kept beside `valid`, so that a bad message cannot displace a good one that came just before it.
    pub(super) rejected: Option<Rejection>,
}

impl<Spec> Default for News<Spec> {
    fn default() -> Self {
        Self { valid: None, rejected: None }
    }
}

impl<Spec> News<Spec> {
    pub(super) fn generation(&self) -> u64 {
        let rejected = self.rejected.as_ref().map(|rejection| rejection.generation);
        self.valid.as_ref().map(|(generation, _)| *generation).max(rejected).unwrap_or_default()
    }
}

impl<Spec> Record<Spec> {
    pub(super) fn new(generation: u64, labels: Labels, spec: Option<Spec>, fate: Fate) -> Self {
        Self { generation, fate, spec, labels, held: BTreeSet::new(), next: None, rejected: None }
    }

    /// The generation and labels of the last accepted message.
    pub(super) fn accepted(&self) -> (u64, &Labels) {
        self.next.as_ref().map_or((self.generation, &self.labels), |next| (next.generation, &next.labels))
    }

    /// The last accepted spec and its generation, which is 0 if a tombstone has come since.
    pub(super) fn newest_spec(self) -> Option<(u64, Spec)> {
        let generation = if self.fate == Fate::Live { self.generation } else { 0 };
        self.next.map(|next| (next.generation, next.spec)).or(self.spec.map(|spec| (generation, spec)))
    }

    /// The generation of the last message, accepted or not.
    pub(super) fn latest(&self) -> u64 {
        self.rejected.as_ref().map_or(self.accepted().0, |rejection| rejection.generation)
    }

    /// The record that follows a finished tombstone, if a spec was waiting for it.
    pub(super) fn successor(self) -> Option<Self> {
        let next = self.next?;
        Some(Self { rejected: self.rejected, ..Self::new(next.generation, next.labels, Some(next.spec), Fate::Live) })
    }

    fn take(&mut self, generation: u64, Desired { change, labels }: Desired<Spec>) {
        match (change, self.fate) {
            (Change::Apply(spec), Fate::Live) => {
                (self.generation, self.spec, self.labels) = (generation, Some(spec), labels)
            }
            (Change::Apply(spec), _) => self.next = Some(Next { generation, spec, labels }),
            (tombstone, _) => {
                self.generation = generation;
                self.fate = if matches!(tombstone, Change::Orphan) { Fate::Orphaned } else { Fate::Deleted };
                // Whoever selects by label should see the deletion too.
                let last = self.next.take().map_or_else(|| std::mem::take(&mut self.labels), |next| next.labels);
                self.labels = if labels.is_empty() { last } else { labels };
            }
        }
    }
}

/// Folds the news into the record. Invalid messages alone make no record.
pub(super) fn accept<Spec>(
    mut record: Option<Record<Spec>>,
    news: News<Spec>,
    admit: impl FnOnce(&Spec, &Change<Spec>) -> Result<(), Invalid>,
) -> Option<Record<Spec>> {
    let seen = record.as_ref().map_or(0, Record::latest);
    let mut refused = None;
    if let Some((generation, desired)) = news.valid.filter(|(generation, _)| *generation > seen) {
        let record = record.get_or_insert_with(|| Record::new(0, Labels::new(), None, Fate::Live));
        // A spec that follows a tombstone replaces nothing: it starts a new life.
        let replaced =
            record.spec.as_ref().filter(|_| record.fate == Fate::Live || !matches!(desired.change, Change::Apply(_)));
        match replaced.map_or(Ok(()), |spec| admit(spec, &desired.change)) {
            Ok(()) => {
                record.take(generation, desired);
                record.rejected = None;
            }
            Err(invalid) => refused = Some(Rejection { generation, message: invalid.to_string() }),
        }
    }
    let mut record = record?;
    for rejection in refused.into_iter().chain(news.rejected) {
        if rejection.generation > record.latest() {
            record.rejected = Some(rejection);
        }
    }
    Some(record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{decode, encode};

    fn valid(generation: u64, change: Change<char>) -> News<char> {
        News { valid: Some((generation, Desired { change, labels: Labels::new() })), rejected: None }
    }

    fn garbage(generation: u64) -> News<char> {
        News { valid: None, rejected: Some(Rejection { generation, message: "bad".into() }) }
    }

    fn after(all: impl IntoIterator<Item = News<char>>) -> Option<Record<char>> {
        let admit = |_: &char, next: &Change<char>| Invalid::unless(*next != Change::Apply('!'), || "held".into());
        all.into_iter().fold(None, |record, news| accept(record, news, admit))
    }

    #[test]
    fn garbage_leaves_the_last_good_spec_in_force() {
        assert_eq!(after([garbage(1)]), None);
        let record = after([valid(1, Change::Apply('a')), garbage(2), garbage(3)]).unwrap();
        assert_eq!((record.spec, record.generation, record.latest()), (Some('a'), 1, 3));
        assert_eq!(
            after([valid(1, Change::Apply('a')), garbage(2), valid(3, Change::Apply('b'))]).unwrap().rejected,
            None
        );
    }

    #[test]
    fn a_good_spec_survives_garbage_that_came_before_its_pass() {
        let record = after([News { rejected: garbage(2).rejected, ..valid(1, Change::Apply('a')) }]).unwrap();
        assert_eq!((record.spec, record.latest()), (Some('a'), 2));
    }

    #[test]
    fn a_tombstone_finishes_before_the_name_is_used_again() {
        let record =
            after([valid(1, Change::Apply('a')), valid(2, Change::Delete), valid(3, Change::Apply('!'))]).unwrap();
        assert_eq!((record.fate, record.spec, record.latest()), (Fate::Deleted, Some('a'), 3));
        assert_eq!(record.successor(), Some(Record::new(3, Labels::new(), Some('!'), Fate::Live)));
    }

    #[test]
    fn a_later_tombstone_replaces_the_earlier_one_and_the_waiting_spec() {
        let messages = [Change::Apply('a'), Change::Delete, Change::Apply('b'), Change::Orphan];
        let record = after((1..).zip(messages).map(|(generation, change)| valid(generation, change))).unwrap();
        assert_eq!((record.fate, record.generation, record.next), (Fate::Orphaned, 4, None));
    }

    #[test]
    fn a_replayed_message_changes_nothing_even_if_it_would_now_be_admitted() {
        let record = after([valid(1, Change::Apply('a')), valid(2, Change::Apply('!'))]);
        assert_eq!(record.as_ref().unwrap().rejected, Some(Rejection { generation: 2, message: "held".into() }));
        assert_eq!(accept(record.clone(), valid(2, Change::Apply('!')), |_, _| Ok(())), record);
    }

    #[test]
    fn the_stored_format_stays_as_it_is() {
        let golden = b"\x82\xa6format\x01\xa5value\x87\xaageneration\x02\xa4fate\xa7deleted\xa4spec\xa1a\
            \xa6labels\x81\xa1k\xa1v\xa4held\x91\xa1h\xa4next\x83\xaageneration\x03\xa4spec\xa1b\xa6labels\x80\
            \xa8rejected\x82\xaageneration\x04\xa7message\xa3bad";
        let mut record =
            after([valid(1, Change::Apply('a')), valid(2, Change::Delete), valid(3, Change::Apply('b')), garbage(4)])
                .unwrap();
        record.labels.insert("k".into(), "v".into());
        record.held.insert("h".into());
        assert_eq!(encode(&record).unwrap(), golden);
        assert_eq!(decode::<Record<char>>(golden).unwrap(), record);
        assert_eq!(decode::<Summary>(golden).unwrap().latest(), 4);
    }
}

//! What a table knows of each key, and when it may forget one. No I/O.
//!
//! A deleted resource leaves a `deleted` status and a delete marker in NATS. Names that never come
//! back would fill a service's memory with those, so they are evicted: dropped here, and left there.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use pillion_bus::Stream;
use pillion_schemas::State;
use serde::Deserialize;

use super::format::is_intact;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Retention {
    #[default]
    Needed,
    Finished,
    /// The row was finished at the last eviction already, and goes at the next.
    Expiring,
}

#[derive(Clone, Default)]
pub(super) struct Row {
    /// The revision is 0 while the bucket has nothing under the key.
    pub(super) revision: u64,
    pub(super) value: Option<Arc<[u8]>>,
    /// A write has been sent and not answered, so the store may hold something else, now or later.
    pub(super) in_doubt: bool,
    /// NATS has lost the write that gave the row this value, which is yet to be made again.
    pub(super) needs_write_back: bool,
    pub(super) is_damaged: bool,
    retention: Retention,
}

impl Row {
    /// Makes a row whose value no bucket is known to have.
    pub(super) fn unstored(value: Option<Arc<[u8]>>) -> Self {
        Self { value, ..Self::default() }
    }

    pub(super) fn stored(stream: Stream, revision: u64, value: Option<&[u8]>) -> Self {
        let is_finished = value.is_none_or(|value| stream == Stream::Status && says_deleted(value));
        let retention = if is_finished { Retention::Finished } else { Retention::Needed };
        Self { revision, value: value.map(Arc::from), retention, ..Self::default() }
    }

    /// Checks the sum of a record that was read, and not just written.
    pub(super) fn checked(self) -> Self {
        Self { is_damaged: self.value.as_deref().is_some_and(|value| !is_intact(value)), ..self }
    }

    /// Makes the row that writes this one's value back over `found`.
    pub(super) fn to_write_over(&self, found: Option<&Self>) -> Self {
        let revision = found.map_or(0, |found| found.revision);
        Self { revision, value: self.value.clone(), in_doubt: true, needs_write_back: true, ..Self::default() }
    }

    /// Says whether NATS has lost or damaged what this row knows.
    pub(super) fn outranks(&self, found: Option<&Self>) -> bool {
        let Some(found) = found else { return !self.is_damaged && self.value.is_some() };
        let awaits_write_back = self.needs_write_back && found.revision == self.revision;
        let is_behind = found.is_damaged || found.revision < self.revision || awaits_write_back;
        is_behind && !self.is_damaged && found.value != self.value
    }

    pub(super) fn is_finished(&self) -> bool {
        self.retention != Retention::Needed
    }
}

fn says_deleted(status: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Head {
        state: State,
    }
    // The search spares nearly every status from being parsed.
    let text = std::str::from_utf8(status).unwrap_or_default();
    text.contains("deleted") && serde_json::from_str::<Head>(text).is_ok_and(|head| head.state == State::Deleted)
}

pub(super) type ByKey = HashMap<Arc<str>, Row>;

#[derive(Default)]
pub(super) struct Rows {
    pub(super) by_key: ByKey,
    /// Up to this revision, a key that has no row here is finished and was evicted.
    evicted_up_to: u64,
    pub(super) last_revision: u64,
}

impl Rows {
    /// Call this before a write, since the pass may be dropped during it. An answer replaces the row.
    pub(super) fn begin_write(&mut self, key: &Arc<str>) {
        self.by_key.entry(key.clone()).or_default().in_doubt = true;
    }

    pub(super) fn set(&mut self, key: &Arc<str>, row: Row) {
        self.last_revision = self.last_revision.max(row.revision);
        self.by_key.insert(key.clone(), row);
    }

    pub(super) fn new(by_key: ByKey) -> Self {
        let last_revision = by_key.values().map(|row| row.revision).max().unwrap_or_default();
        Self { by_key, evicted_up_to: 0, last_revision }
    }

    /// Drops the rows that were already finished at the last call. Returns how many.
    pub(super) fn evict(&mut self, is_needed: impl Fn(&str) -> bool) -> usize {
        let before = self.by_key.len();
        self.by_key.retain(|key, row| {
            match row.retention {
                _ if row.in_doubt => {}
                Retention::Needed => {}
                Retention::Finished => row.retention = Retention::Expiring,
                Retention::Expiring if is_needed(key) => {}
                Retention::Expiring => {
                    self.evicted_up_to = self.evicted_up_to.max(row.revision);
                    return false;
                }
            }
            true
        });
        if self.by_key.len() < self.by_key.capacity() / 4 {
            self.by_key.shrink_to(self.by_key.len() * 2);
        }
        before - self.by_key.len()
    }

    /// Says whether what NATS shows for a key that has no row here is no newer than what was evicted.
    pub(super) fn is_evicted(&self, found: &Row) -> bool {
        found.revision <= self.evicted_up_to
    }

    /// Finds the records that a listing has lost, each as the row to write back. Evicted names count only in the same
    /// bucket, since revisions of two do not compare.
    pub(super) fn lost_from(&self, listing: &ByKey, is_same_bucket: bool) -> Vec<(Arc<str>, Row)> {
        let changed = self.by_key.iter().filter(|(key, row)| row.outranks(listing.get(*key)));
        let removed = listing.iter().filter(|(key, listed)| {
            is_same_bucket && self.is_evicted(listed) && !listed.is_finished() && !self.by_key.contains_key(*key)
        });
        let changed = changed.map(|(key, row)| (key.clone(), row.to_write_over(listing.get(key))));
        let removed = removed.map(|(key, listed)| (key.clone(), Row::default().to_write_over(Some(listed))));
        Vec::from_iter(BTreeMap::from_iter(changed.chain(removed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READY: &[u8] = br#"{"state":"ready","labels":{"state":"deleted"}}"#;
    const DELETED: &[u8] = br#"{"state":"deleted"}"#;

    fn statuses(rows: &[(&str, u64, Option<&[u8]>)]) -> ByKey {
        rows.iter().map(|(key, at, value)| ((*key).into(), Row::stored(Stream::Status, *at, *value))).collect()
    }

    #[test]
    fn only_what_has_been_finished_for_a_whole_period_is_evicted() {
        let mut rows = Rows::new(statuses(&[("a", 1, Some(READY)), ("b", 2, Some(DELETED)), ("c", 3, None)]));
        rows.by_key.insert("unanswered".into(), Row { in_doubt: true, ..Row::stored(Stream::Status, 4, None) });
        rows.by_key.insert("record".into(), Row::stored(Stream::State, 5, Some(DELETED)));
        assert_eq!(["", "b", "", ""].map(|needed| rows.evict(|key| key == needed)), [0, 1, 1, 0]);
        assert!(["a", "unanswered", "record"].iter().all(|key| rows.by_key.contains_key(*key)));
    }

    #[test]
    fn a_listing_that_has_gone_back_gets_each_change_and_each_removal_written_back() {
        let records = |rows: &[(&str, u64, Option<&[u8]>)]| -> ByKey {
            rows.iter().map(|(key, at, value)| ((*key).into(), Row::stored(Stream::State, *at, *value))).collect()
        };
        let (old, new) = (Some(&b"old"[..]), Some(&b"new"[..]));
        let mut rows =
            Rows::new(records(&[("changed", 6, new), ("made", 7, new), ("gone", 5, None), ("same", 3, old)]));
        assert_eq!(rows.evict(|_| false) + rows.evict(|_| false), 1);
        let listing = records(&[("changed", 1, old), ("gone", 2, old), ("same", 3, old)]);
        let lost = rows.lost_from(&listing, true);
        let owed = Vec::from_iter(lost.iter().map(|(key, row)| (&**key, row.revision, row.value.as_deref())));
        assert_eq!(owed, [("changed", 1, new), ("gone", 2, None), ("made", 0, new)]);

        // A load that was cut short must still write them back. What another replica has written since stands.
        assert_eq!(Rows::new(lost.into_iter().collect()).lost_from(&listing, true).len(), 3);
        let later = records(&[("changed", 8, old), ("made", 9, None), ("gone", 10, old), ("same", 3, old)]);
        assert!(rows.lost_from(&later, true).is_empty());
    }
}

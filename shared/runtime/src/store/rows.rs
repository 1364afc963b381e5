//! What a table knows of each key, and when it may forget one. No I/O.
//!
//! A deleted resource leaves a `deleted` status and a delete marker in NATS. Names that never come
//! back would fill a service's memory with those, so they are retired: dropped here, and left there.

use std::sync::Arc;

use foldhash::HashMap;
use pillion_bus::Stream;
use pillion_schemas::State;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Use {
    #[default]
    Needed,
    Spent,
    /// It was spent at the last retirement already, and goes at the next.
    Due,
}

#[derive(Clone, Default)]
pub(super) struct Row {
    /// 0 while the bucket has nothing under the key.
    pub(super) revision: u64,
    pub(super) value: Option<Arc<[u8]>>,
    /// A write has been sent and not answered, so the store may hold something else, now or later.
    pub(super) in_doubt: bool,
    usage: Use,
}

impl Row {
    /// A value that no bucket is known to have.
    pub(super) fn unstored(value: Option<Arc<[u8]>>) -> Self {
        Self { value, ..Self::default() }
    }

    pub(super) fn stored(stream: Stream, revision: u64, value: Option<&[u8]>) -> Self {
        let is_spent = value.is_none_or(|value| stream == Stream::Status && says_deleted(value));
        let usage = if is_spent { Use::Spent } else { Use::Needed };
        Self { revision, value: value.map(Arc::from), in_doubt: false, usage }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.usage != Use::Needed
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
    /// The newest revision among the retired. Up to it, a key that has no row here is spent.
    retired_up_to: u64,
}

impl Rows {
    pub(super) fn new(by_key: ByKey) -> Self {
        Self { by_key, retired_up_to: 0 }
    }

    /// Drops the rows that were already spent at the last call. Returns how many.
    pub(super) fn retire(&mut self, is_needed: impl Fn(&str) -> bool) -> usize {
        let before = self.by_key.len();
        self.by_key.retain(|key, row| {
            match row.usage {
                _ if row.in_doubt => {}
                Use::Needed => {}
                Use::Spent => row.usage = Use::Due,
                Use::Due if is_needed(key) => {}
                Use::Due => {
                    self.retired_up_to = self.retired_up_to.max(row.revision);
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

    /// Whether what NATS shows for a key that has no row here is no newer than what was retired.
    pub(super) fn is_old_news(&self, found: &Row) -> bool {
        found.revision <= self.retired_up_to
    }

    /// Whether a listing of the same bucket shows an earlier time than these rows do.
    pub(super) fn is_ahead_of(&self, listing: &ByKey) -> bool {
        listing.iter().any(|(key, listed)| match self.by_key.get(key) {
            Some(known) => listed.revision < known.revision,
            None => self.is_old_news(listed) && !listed.is_spent(),
        })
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
    fn only_what_has_been_spent_for_a_whole_period_is_retired() {
        let mut rows = Rows::new(statuses(&[("a", 1, Some(READY)), ("b", 2, Some(DELETED)), ("c", 3, None)]));
        rows.by_key.insert("unanswered".into(), Row { in_doubt: true, ..Row::stored(Stream::Status, 4, None) });
        rows.by_key.insert("record".into(), Row::stored(Stream::State, 5, Some(DELETED)));
        assert_eq!(["", "b", "", ""].map(|needed| rows.retire(|key| key == needed)), [0, 1, 1, 0]);
        assert!(["a", "unanswered", "record"].iter().all(|key| rows.by_key.contains_key(*key)));
    }

    #[test]
    fn a_server_that_is_behind_still_shows_after_a_retirement() {
        let mut rows = Rows::new(statuses(&[("a", 1, Some(READY)), ("b", 5, Some(DELETED))]));
        let lagging = statuses(&[("a", 1, Some(READY)), ("b", 2, Some(READY))]);
        assert!(rows.is_ahead_of(&lagging));
        assert_eq!(rows.retire(|_| false) + rows.retire(|_| false), 1);
        assert!(rows.is_ahead_of(&lagging));
        for current in [&[("b", 5, Some(DELETED))][..], &[("b", 6, Some(READY))], &[]] {
            assert!(!rows.is_ahead_of(&statuses(current)));
        }
    }
}

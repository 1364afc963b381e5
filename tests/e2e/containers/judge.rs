//! The fault suite's checker. It knows what was sent and what was seen, and none of pillion's code. No I/O.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// What the outside world shows of one resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sight {
    Absent,
    /// Made from the message with this serial.
    Made(usize),
    /// There, with no mark of the message that it came from.
    Present,
}

/// One resource's messages. A message's serial is its place in the list.
#[derive(Debug, Default)]
pub(super) struct History {
    /// For each, whether it is a spec or a tombstone. The last may still be on its way.
    pub(super) is_spec: Vec<bool>,
    /// The highest serial that a status has called `ready` or `deleted`.
    pub(super) finished: Option<usize>,
    /// Messages of which nothing is left but the first. Any of them counts as that one.
    forgotten: Option<RangeInclusive<usize>>,
}

impl History {
    /// NATS has gone back to the message `kept`, and the service has lost its memory and its records with it. What is
    /// in the world still shows that it is newer. But what a tombstone has taken away shows nothing.
    pub(super) fn forget_since(&mut self, kept: usize) {
        if self.is_spec[self.binding(self.finished.unwrap_or_default())..].contains(&false) {
            self.forgotten = Some(self.binding(kept)..=self.is_spec.len() - 1);
        }
    }

    fn binding(&self, finished: usize) -> usize {
        self.forgotten.as_ref().filter(|range| range.contains(&finished)).map_or(finished, |range| *range.start())
    }

    /// `finished` is as it was before the look began. From then on the world may move only forward, and lose
    /// the resource only to a tombstone.
    pub(super) fn allows(&self, finished: usize, sight: Sight) -> Result<(), String> {
        self.follows(self.binding(finished), sight)
    }

    fn follows(&self, finished: usize, sight: Sight) -> Result<(), String> {
        let since = &self.is_spec[finished..];
        match sight {
            Sight::Absent if !since.contains(&false) => {
                Err(format!("it is gone, though {finished} was ready and no tombstone has followed"))
            }
            Sight::Present if !since.contains(&true) => Err(format!("it is there, though {finished} was deleted")),
            Sight::Made(serial) if serial < finished => Err(format!("{finished} was finished, yet it shows {serial}")),
            Sight::Made(serial) if self.is_spec.get(serial) != Some(&true) => {
                Err(format!("it shows {serial}, which no spec had"))
            }
            _ => Ok(()),
        }
    }

    /// Whether the world is as the last message asks.
    pub(super) fn is_met_by(&self, sight: Sight) -> bool {
        self.follows(self.is_spec.len() - 1, sight).is_ok()
    }
}

/// A call that a plugin answered with success.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Call {
    pub(super) at: String,
    pub(super) node: &'static str,
    pub(super) volume: String,
    pub(super) name: String,
}

/// Each volume has one claim on each node, and may be written on one node at a time.
pub(super) fn one_writer(mut calls: Vec<Call>) -> Result<(), String> {
    calls.sort();
    let mut writers = BTreeMap::new();
    for Call { at, node, volume, name } in &calls {
        match (name.as_str(), writers.get(volume)) {
            ("publish", Some(other)) if other != &node => {
                return Err(format!("at {at}, {volume} was published on {node} while {other} had it"));
            }
            ("publish", _) => drop(writers.insert(volume, node)),
            ("unpublish", Some(writer)) if writer == &node => drop(writers.remove(volume)),
            _ => {}
        }
    }
    Ok(())
}

#[test]
fn the_world_may_only_move_forward() {
    use Sight::{Absent, Made, Present};
    let history = History { is_spec: vec![true, false, true, true], ..History::default() };
    let allowed = |finished| {
        [Absent, Present, Made(0), Made(1), Made(2), Made(3), Made(4)].map(|s| history.allows(finished, s).is_ok())
    };
    assert_eq!(allowed(0), [true, true, true, false, true, true, false]);
    assert_eq!(allowed(1), [true, true, false, false, true, true, false]);
    assert_eq!(allowed(3), [false, true, false, false, false, true, false]);
    let ended = History { is_spec: vec![true, false], ..History::default() };
    assert_eq!([Absent, Present, Made(0)].map(|sight| ended.is_met_by(sight)), [true, false, false]);
}

#[test]
fn a_rewind_excuses_only_the_return_of_what_was_deleted() {
    let goes_back = |is_spec: &[bool]| {
        let mut history = History { is_spec: is_spec.into(), finished: Some(2), ..History::default() };
        history.forget_since(0);
        history.is_spec.push(true);
        [2, 3].map(|finished| history.allows(finished, Sight::Made(0)).is_ok())
    };
    assert_eq!(goes_back(&[true, true, false]), [true, false]);
    assert_eq!(goes_back(&[true, false, true]), [false, false]);
}

#[test]
fn a_second_writer_is_noticed() {
    let judge = |calls: &[(&'static str, &str)]| {
        let call = |(at, &(node, name)): (usize, &(&'static str, &str))| Call {
            at: at.to_string(),
            node,
            volume: "v".into(),
            name: name.into(),
        };
        one_writer(calls.iter().enumerate().map(call).rev().collect())
    };
    assert!(judge(&[("a", "publish"), ("a", "publish"), ("a", "unpublish"), ("b", "publish")]).is_ok());
    assert!(judge(&[("a", "publish"), ("b", "unpublish"), ("b", "publish")]).is_err());
}

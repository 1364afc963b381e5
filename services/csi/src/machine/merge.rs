//! Bringing a record up to what a node says. No I/O.
//!
//! A controller that was restored along with NATS cannot tell that from a restart. So the first word of each node
//! after a start outranks the record, and only what the controller has done since outranks the node.

use std::cmp::Reverse;

use pillion_schemas::Stamp;

use super::{Hold, Holds, OnNode, Progress};

/// What is known beside a node's first report on a volume, or its lack of one.
#[derive(Clone, Copy, Default)]
pub(crate) struct FirstWord {
    /// The reported order cannot have come from these records.
    pub(crate) is_beyond_the_records: bool,
    /// If the node remembers that the volume has left, the fence of its last order.
    pub(crate) departed: Option<u64>,
    /// The node has a mount of the volume that it has no record of, so its own record is not the whole truth.
    pub(crate) has_stray: bool,
}

/// A claim's message that a lost one has replaced, since its hold was released without the record knowing.
#[derive(Debug, PartialEq)]
pub(crate) struct Superseded {
    pub(crate) node: String,
    pub(crate) claim: String,
    pub(crate) asked: Stamp,
}

impl OnNode {
    fn may_be_mounted(&self) -> bool {
        self.stage != Progress::Down || self.claims.values().any(|hold| hold.publish != Progress::Down)
    }

    /// A release runs to its end, even one that began while the node was silent.
    fn with_releases_of(&self, record: Option<&Self>) -> Self {
        let mut merged = self.clone();
        let Some(record) = record.filter(|record| record.id == self.id) else { return merged };
        for hold in merged.claims.values_mut() {
            hold.releasing |= record.claims.values().any(|own| own.id == hold.id && own.releasing);
        }
        merged
    }

    /// It ended in a time that the record has lost. It is torn down once more, which is safe to repeat.
    fn give_up(&mut self) {
        self.attach.lose_track();
        self.stage.lose_track();
        for hold in self.claims.values_mut() {
            hold.releasing = true;
            hold.publish.lose_track();
        }
    }
}

impl Holds {
    /// Returns whether the node knew more.
    pub(super) fn take_report(&mut self, node: &str, theirs: &OnNode, first: FirstWord) -> bool {
        let knew_more = match self.nodes.get(node).filter(|ours| ours.id == theirs.id) {
            Some(ours) => theirs.ordered_after > ours.ordered_after,
            // Otherwise the node has only missed the word that its stay was over.
            None => first.is_beyond_the_records || theirs.may_be_mounted(),
        };
        if knew_more {
            self.nodes.insert(node.into(), theirs.with_releases_of(self.nodes.get(node)));
        } else if self.nodes.get(node).is_some_and(|ours| ours.id != theirs.id) {
            self.take_silence(node, first);
        }
        // A node is not told of a detach, so only a mount shows that there has been none.
        if !theirs.may_be_mounted() {
            self.nodes.get_mut(node).into_iter().for_each(|stay| stay.attach.doubt());
        }
        knew_more
    }

    /// For a node that reports nothing of the stay that is on record for it.
    pub(super) fn take_silence(&mut self, node: &str, first: FirstWord) {
        let Some(stay) = self.nodes.get_mut(node).filter(|stay| !first.has_stray && !stay.written_off) else { return };
        stay.is_idle = true;
        if stay.ordered_after > 0 && first.departed > Some(stay.ordered_after) {
            stay.give_up();
            // Only once, since a new claim may join the stay before the node gets its next order.
            stay.ordered_after = 0;
        }
        stay.attach.doubt();
    }

    /// Of two stays that exclude each other, one was granted after the other had ended. That is the one with nothing
    /// mounted, or else the older.
    pub(super) fn end_idle_rivals(&mut self) {
        let (mut stays, mut in_force) = (Vec::from_iter(self.nodes.values_mut()), Vec::new());
        stays.sort_by_key(|stay| (stay.is_idle, Reverse(stay.ordered_after)));
        for stay in stays {
            let clashes = |hold: &Hold| in_force.iter().any(|other| self.volume.excludes([hold.read_only, *other]));
            if stay.is_idle && stay.claims.values().any(clashes) {
                stay.give_up();
            }
            in_force.extend(stay.claims.values().filter(|hold| !hold.releasing).map(|hold| hold.read_only));
        }
    }

    /// The holds that a merge has found to be over, which `before` took for wanted or did not know.
    pub(super) fn superseded(&self, before: &Self) -> Vec<Superseded> {
        let find = |holds: &Self, node: &str, claim: &str| Some(holds.nodes.get(node)?.claims.get(claim)?.releasing);
        let dropped = before.all().filter(|(node, claim, hold)| !hold.releasing && find(self, node, claim).is_none());
        let ending = self.all().filter(|(node, claim, hold)| hold.releasing && find(before, node, claim) != Some(true));
        let superseded = |(node, claim, hold): (&str, &str, &Hold)| Superseded {
            node: node.into(),
            claim: claim.into(),
            asked: hold.asked,
        };
        dropped.chain(ending).map(superseded).collect()
    }
}

//! Brings a record up to what a node reports.
//!
//! A controller that was restored along with NATS cannot tell that from a restart. So each node's first report after a
//! start outranks the record, and only what the controller has done since outranks the node.

use std::cmp::Reverse;

use pillion_schemas::Stamp;

use super::{Attachment, Hold, Progress, VolumeRecord};

/// These facts come with a node's first report on a volume, or with its lack of one.
#[derive(Clone, Copy, Default)]
pub(crate) struct FirstReport {
    /// The reported request cannot have come from these records.
    pub(crate) is_unknown_to_records: bool,
    /// If the node remembers that the volume has left, this is the fence of its last request.
    pub(crate) departed: Option<u64>,
    /// The node has a mount of the volume that it has no record of, so its own record is not the whole truth.
    pub(crate) has_stray: bool,
}

/// A lost message has replaced this one of a claim, since its hold was released without the record knowing.
#[derive(Debug, PartialEq)]
pub(crate) struct Superseded {
    pub(crate) node: String,
    pub(crate) claim: String,
    pub(crate) claim_stamp: Stamp,
}

impl Attachment {
    fn may_be_mounted(&self) -> bool {
        self.stage != Progress::Down || self.claims.values().any(|hold| hold.publish != Progress::Down)
    }

    /// A release runs to its end, even one that began while the node was silent.
    fn with_releases_of(&self, ours: Option<&Self>) -> Self {
        let mut merged = self.clone();
        let Some(ours) = ours.filter(|ours| ours.id == self.id) else { return merged };
        for hold in merged.claims.values_mut() {
            hold.releasing |= ours.claims.values().any(|own| own.id == hold.id && own.releasing);
        }
        merged
    }

    /// The attachment ended in a time that the record has lost. Tearing it down once more is safe.
    fn tear_down_again(&mut self) {
        self.attach.mark_unsure();
        self.stage.mark_unsure();
        for hold in self.claims.values_mut() {
            hold.releasing = true;
            hold.publish.mark_unsure();
        }
    }
}

impl VolumeRecord {
    /// Returns whether the node knew more.
    pub(super) fn merge_report(&mut self, node: &str, theirs: &Attachment, first: FirstReport) -> bool {
        let knew_more = match self.nodes.get(node).filter(|ours| ours.id == theirs.id) {
            Some(ours) => theirs.requested_after > ours.requested_after,
            // Otherwise the node has only missed the request that said its attachment was over.
            None => first.is_unknown_to_records || theirs.may_be_mounted(),
        };
        if knew_more {
            self.nodes.insert(node.into(), theirs.with_releases_of(self.nodes.get(node)));
        } else if self.nodes.get(node).is_some_and(|ours| ours.id != theirs.id) {
            self.merge_silence(node, first);
        }
        // A node is not told of a detach, so only a mount shows that there has been none.
        if !theirs.may_be_mounted() {
            self.nodes.get_mut(node).into_iter().for_each(|attachment| attachment.attach.doubt_up());
        }
        knew_more
    }

    /// Handles a node that reports nothing of the attachment that is on record for it.
    pub(super) fn merge_silence(&mut self, node: &str, first: FirstReport) {
        let Some(attachment) = self.nodes.get_mut(node) else { return };
        if first.has_stray || attachment.written_off {
            return;
        }
        attachment.is_idle = true;
        if attachment.requested_after > 0 && first.departed > Some(attachment.requested_after) {
            let attach = attachment.attach;
            attachment.tear_down_again();
            // The node knows nothing of an attach that is under way, which still has to be settled before a detach.
            if attach.is_unsettled() {
                attachment.attach = attach;
            }
            // This happens only once, since a new claim may join the attachment before the node gets its next request.
            attachment.requested_after = 0;
        }
        attachment.attach.doubt_up();
    }

    /// Of two attachments that exclude each other, one was granted after the other had ended. The one that ended has
    /// nothing mounted, or else is the older.
    pub(super) fn end_idle_rivals(&mut self) {
        let (mut attachments, mut in_force) = (Vec::from_iter(self.nodes.values_mut()), Vec::new());
        attachments.sort_by_key(|attachment| (attachment.is_idle, Reverse(attachment.requested_after)));
        for attachment in attachments {
            let clashes = |hold: &Hold| in_force.iter().any(|other| self.volume.excludes([hold.read_only, *other]));
            if attachment.is_idle && attachment.claims.values().any(clashes) {
                attachment.tear_down_again();
            }
            in_force.extend(attachment.claims.values().filter(|hold| !hold.releasing).map(|hold| hold.read_only));
        }
    }

    /// Returns the holds that a merge has found to be over, which `before` took for wanted or did not know.
    pub(super) fn superseded(&self, before: &Self) -> Vec<Superseded> {
        let find = |record: &Self, node: &str, claim: &str| Some(record.nodes.get(node)?.claims.get(claim)?.releasing);
        let dropped = before.all().filter(|(node, claim, hold)| !hold.releasing && find(self, node, claim).is_none());
        let ending = self.all().filter(|(node, claim, hold)| hold.releasing && find(before, node, claim) != Some(true));
        let over = dropped.chain(ending).map(|(node, claim, hold)| (node.into(), claim.into(), hold.claim_stamp));
        over.map(|(node, claim, claim_stamp)| Superseded { node, claim, claim_stamp }).collect()
    }
}

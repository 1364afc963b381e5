//! Comparing a mark in the world with what is known, since the world can outlast a message that NATS has lost.

use std::cmp::Ordering;
use std::sync::Arc;

use pillion_schemas::{Fault, Key, Kind, Reason, Stamp, State};

use super::Resources;
use super::intake::Rewind;
use super::record::{MessageId, Summary};

/// What is at least as new as a mark.
#[derive(PartialEq)]
enum Cover {
    OnRecord,
    /// The goal that a pass has is still the older one.
    OnlyWaiting,
}

/// Ends a pass whose goal is older than the world, while a newer message waits for the next pass.
pub fn outdated_goal() -> Fault {
    Fault::passing(Reason::Rewound, "its record is older than what was done for it, and a new message is waiting")
        .with_hint("The new message is acted on next")
}

impl<K: Kind> Resources<K> {
    /// Says that the world was changed for the message with this [stamp](Self::stamp).
    ///
    /// If NATS and the records have both lost it, the resource is left alone and stalls until it is applied again.
    pub fn world_shows(&self, key: &Key, stamp: Stamp) -> Result<(), Fault> {
        self.cover_or_hold(key, stamp).map(drop)
    }

    /// Does what [`Self::world_shows`] does, for a pass that is about to act. The pass has the goal on record, so a
    /// newer message that is still waiting does not make that goal safe.
    pub fn check_goal_against(&self, key: &Key, stamp: Stamp) -> Result<(), Fault> {
        if self.cover_or_hold(key, stamp)? == Cover::OnRecord { Ok(()) } else { Err(outdated_goal()) }
    }

    fn cover_or_hold(&self, key: &Key, mark: Stamp) -> Result<Cover, Fault> {
        let id: Arc<str> = key.to_string().into();
        let (record, waiting) = (self.summary(&id), self.inbox.latest(&id));
        if let Some(record) = record.as_ref().filter(|record| record.is_deletion_from_before(mark)) {
            self.note_outdated_deletion(&id, record)?;
        }
        let status = if record.is_none() { self.status(&id) } else { None };
        let deleted = status.filter(|status| status.state == State::Deleted).map(|status| MessageId::of(&status));
        let on_record = record.as_ref().map(Summary::stamp).or(deleted.map(MessageId::stamp));
        if on_record.is_some_and(|known| self.covers(&id, known, mark)) || self.is_damaged(&id) {
            let watch = &mut *self.watch.lock();
            if record.is_some_and(|it| it.stamp().generation < mark.generation) && !watch.stream.has_outlived(mark) {
                let floor = watch.floors.entry(id).or_default();
                *floor = mark.generation.max(*floor);
            }
            return Ok(Cover::OnRecord);
        }
        if waiting.is_some_and(|known| self.covers(&id, known.stamp(), mark)) {
            return Ok(Cover::OnlyWaiting);
        }
        let last = waiting.or(record.map(|record| record.latest())).or(deleted);
        let shown = self.rewind(&id).map(|rewind| rewind.shown).or(last).unwrap_or_default();
        let rewind = Rewind { shown, is_on_hold: true, lost: mark.generation };
        self.inbox.set_ends_rewind(&id, None);
        if self.watch.lock().rewinds.insert(id.clone(), rewind).is_none_or(|before| !before.is_on_hold) {
            self.queue.wake(&id);
        }
        Err(rewind.fault())
    }

    /// Keeps the next spec from waiting for that deletion. Fails if one waits already.
    fn note_outdated_deletion(&self, id: &Arc<str>, record: &Summary) -> Result<(), Fault> {
        self.watch.lock().outdated_deletions.insert(id.clone());
        if record.next.is_none() {
            return Ok(());
        }
        self.queue.wake(id);
        let fault = Fault::passing(Reason::Rewound, "NATS has brought back a deletion that was over");
        Err(fault.with_hint("The new spec is acted on next"))
    }

    /// Says whether the message `known` is at least as new as the one that the world shows.
    fn covers(&self, id: &str, known: Stamp, shown: Stamp) -> bool {
        let is_outlived = self.watch.lock().stream.has_outlived(shown);
        let is_rewound = self.rewind(id).is_some() && self.inbox.ends_rewind(id).is_none();
        match known.stored_at.cmp(&shown.stored_at) {
            _ if is_outlived => true,
            // A record that was made anew from its message has lost the rank that the mark may have, but not the time.
            Ordering::Equal if known.stored_at > 0 => true,
            // A spec that NATS has lost may be from a sequence that has since been given out again.
            Ordering::Less if known.stored_at > 0 && (is_rewound || known.generation == shown.generation) => false,
            _ => !known.precedes(shown),
        }
    }
}

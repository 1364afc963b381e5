//! Taking messages from the stream, and noticing when it has gone back in time.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use pillion_bus::{Incarnation, Stored};
use pillion_schemas::text::quote;
use pillion_schemas::{Change, Desired, Fault, Key, Kind, Reason, Stamp, State, digest};

use super::Resources;
use super::record::{MessageId, Origin};
use super::verdict::{Answer, Extent, Knowledge, Verdict};

/// What a watch of the stream gives, in this order.
pub(crate) enum Delivery {
    /// With the stream as it was just before the watch.
    Begun(Incarnation),
    Message(Stored),
    /// The snapshot is whole. More messages follow.
    CaughtUp,
    Broken,
}

/// A resource whose newest message NATS has lost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rewind {
    /// What the stream has in its place. The generation is 0 if it has nothing.
    pub(super) shown: MessageId,
    /// The service does not have the lost message either, so it leaves the world alone.
    pub(super) is_on_hold: bool,
    /// The lost message's generation, if the world shows it.
    lost: u64,
}

impl Rewind {
    pub(super) fn fault(&self) -> Fault {
        Fault::stalled(
            Reason::Rewound,
            if self.is_on_hold {
                "it was changed or deleted by a message that NATS has lost, and is left as it is"
            } else {
                "NATS has lost its last message, which the service still keeps in force"
            },
        )
    }
}

#[derive(Default)]
pub(super) struct Feed {
    stream: Extent,
    /// The known resources of which the snapshot has shown nothing so far.
    unseen: HashSet<Arc<str>>,
    /// The last message of this watch.
    pub(super) read: Option<Stamp>,
    /// Only then is a status written: before, its generation may be one that the stream gives out again.
    pub(super) is_caught_up: bool,
    pub(super) rewinds: HashMap<Arc<str>, Rewind>,
}

impl Feed {
    /// The highest sequence that the stream is known to have given out.
    pub(super) fn issued(&self) -> u64 {
        self.stream.end.generation.max(self.read.map_or(0, |read| read.generation))
    }
}

impl<K: Kind> Resources<K> {
    /// Returns whether a message is valid, unless it is no news.
    pub(super) fn take(&self, delivery: Delivery) -> Option<bool> {
        match delivery {
            Delivery::Message(stored) => return self.receive(stored),
            Delivery::Begun(stream) => {
                let known = [self.records.keys(), self.statuses.keys(), self.inbox.keys()];
                let mut feed = self.feed.lock();
                feed.stream = Extent { first: stream.id, end: Stamp::new(stream.last_sequence, Some(stream.now)) };
                (feed.read, feed.is_caught_up) = (None, false);
                feed.unseen = known.into_iter().flatten().filter(|id| *id != self.horizon_key).collect();
            }
            Delivery::CaughtUp => self.end_snapshot(),
            Delivery::Broken => self.feed.lock().is_caught_up = false,
        }
        None
    }

    fn receive(&self, Stored { key, revision: generation, at, body }: Stored) -> Option<bool> {
        if !can_have_status(&key) {
            tracing::warn!(subject = quote(&key), "ignoring a message whose name cannot be a status's key");
            return Some(false);
        }
        let body = body.unwrap_or_default();
        let origin = Origin(Stamp::new(generation, at).stored_at, digest(&body));
        let sent = MessageId { generation, origin: Some(origin) };
        let (id, stream) = {
            let mut feed = self.feed.lock();
            feed.read = Some(sent.stamp());
            (feed.unseen.take(key.as_str()).unwrap_or_else(|| key.into()), feed.stream)
        };
        let message = std::cell::LazyCell::new(|| id.parse::<Key>().and_then(|key| Desired::decode::<K>(&key, &body)));
        if generation <= stream.end.generation {
            let known = self.knowledge(&id).within(stream);
            let is_spec = known.latest.is_none() && matches!(*message, Ok(Desired { change: Change::Apply(_), .. }));
            let verdict = known.of_message(sent.stamp(), is_spec);
            self.note(&id, &verdict, sent);
            // A record of the first release still needs the message's time.
            let is_incomplete = verdict == Verdict::Known && known.latest.is_some_and(|latest| latest.stored_at == 0);
            if verdict != Verdict::New && !is_incomplete {
                return None;
            }
        }
        let is_valid = message.is_ok();
        match self.rewind(&id) {
            // A bad message must not bring the outdated spec back into force.
            Some(rewind) if rewind.is_on_hold && !is_valid && self.inbox.cures(&id).is_none() => {
                self.note(&id, &Verdict::Outdated, sent)
            }
            rewind => {
                self.inbox.add(&id, sent, message.as_ref().cloned().map_err(ToString::to_string));
                self.inbox.set_cures(&id, rewind.map(|rewind| rewind.lost));
            }
        }
        self.agenda.announce(&id);
        Some(is_valid)
    }

    fn end_snapshot(&self) {
        let (unseen, first) = {
            let mut feed = self.feed.lock();
            (std::mem::take(&mut feed.unseen), feed.stream.first)
        };
        for id in unseen {
            // A damaged record has a status of its own.
            let verdict = if self.is_damaged(&id) { Verdict::Known } else { self.knowledge(&id).of_absence(first) };
            self.note(&id, &verdict, MessageId::default());
            self.agenda.resync([id].into_iter());
        }
        let mut feed = self.feed.lock();
        feed.is_caught_up = true;
        if self.horizon().generation > feed.issued() {
            self.agenda.wake(&self.horizon_key);
        }
        if !feed.rewinds.is_empty() {
            let count = feed.rewinds.len();
            tracing::warn!(
                kind = K::NAME,
                count,
                "NATS has gone back in time; `pillion get --stuck 0s` lists what to apply again"
            );
        }
        self.agenda.resync(feed.rewinds.keys().cloned());
    }

    fn knowledge(&self, id: &str) -> Knowledge {
        let latest = self.inbox.latest(id).or_else(|| self.summary(id).map(|record| record.latest()));
        let has_no_trace = latest.is_none() && self.records.get(id).is_none();
        Knowledge {
            latest: latest.map(MessageId::stamp),
            status: self.statuses.get(id).and_then(|json| serde_json::from_slice::<Answer>(&json).ok()),
            horizon: if has_no_trace { self.horizon() } else { Stamp::default() },
        }
    }

    fn note(&self, id: &Arc<str>, verdict: &Verdict, shown: MessageId) {
        let is_cured = self.inbox.cures(id).is_some();
        let rewinds = &mut self.feed.lock().rewinds;
        match verdict {
            Verdict::Known if !is_cured => drop(rewinds.remove(id)),
            Verdict::Known | Verdict::New => {}
            Verdict::Behind | Verdict::Outdated => {
                // A standing resource has to go on reporting, with whatever spec is left.
                let is_on_hold = *verdict == Verdict::Outdated && !K::OUTLIVES_DELETION;
                let lost = rewinds.get(id).map_or(0, |rewind| rewind.lost);
                rewinds.insert(id.clone(), Rewind { shown, is_on_hold, lost });
                self.inbox.set_cures(id, None);
            }
        }
    }

    pub(super) fn rewind(&self, id: &str) -> Option<Rewind> {
        self.feed.lock().rewinds.get(id).copied()
    }

    /// For a resource whose record has just gone, and with it the last copy of a lost tombstone.
    pub(super) fn hold_if_rewound(&self, id: &Arc<str>) -> bool {
        let is_rewound = self.feed.lock().rewinds.get_mut(id).map(|rewind| rewind.is_on_hold = true).is_some();
        if is_rewound {
            self.agenda.wake(id);
        }
        is_rewound
    }

    /// A new message is on record, so the rewind is over, unless NATS has lost that one too meanwhile.
    pub(super) fn cured(&self, id: &str) {
        if self.inbox.cures(id).is_some() {
            self.feed.lock().rewinds.remove(id);
            self.inbox.set_cures(id, None);
        }
    }

    /// Fails if the resource is left alone until it is applied again.
    pub fn check_current(&self, key: &Key) -> Result<(), Fault> {
        self.rewind(&key.to_string()).filter(|rewind| rewind.is_on_hold).map_or(Ok(()), |rewind| Err(rewind.fault()))
    }

    /// Says that the world was changed for the message with this [stamp](Self::stamp).
    ///
    /// If NATS and the records have both lost it, the resource is left alone and stalls until it is applied again.
    pub fn world_shows(&self, key: &Key, stamp: Stamp) -> Result<(), Fault> {
        let id: Arc<str> = key.to_string().into();
        let (record, waiting) = (self.summary(&id), self.inbox.latest(&id));
        let deleted = record.is_none().then(|| self.status(&id).filter(|status| status.state == State::Deleted));
        let deleted = deleted.flatten().map(|status| MessageId::of(&status));
        let known = [
            waiting.map(MessageId::stamp),
            record.as_ref().map(|record| record.stamp()),
            deleted.map(MessageId::stamp),
        ];
        let is_outlived = self.feed.lock().stream.has_outlived(stamp);
        if known.into_iter().flatten().any(|known| is_outlived || !known.precedes(stamp)) || self.is_damaged(&id) {
            return Ok(());
        }
        let last = waiting.or(record.map(|record| record.latest())).or(deleted);
        let shown = self.rewind(&id).map(|rewind| rewind.shown).or(last).unwrap_or_default();
        let rewind = Rewind { shown, is_on_hold: true, lost: stamp.generation };
        self.inbox.set_cures(&id, None);
        if self.feed.lock().rewinds.insert(id.clone(), rewind).is_none_or(|before| !before.is_on_hold) {
            self.agenda.wake(&id);
        }
        Err(rewind.fault())
    }
}

/// A bad name still gets its `rejected`, unless writing that would act as a wildcard or overflow
/// NATS's control line, which closes the connection.
fn can_have_status(id: &str) -> bool {
    id.len() <= 1024
        && !id.contains(|c: char| c.is_whitespace() || c.is_control() || c == char::REPLACEMENT_CHARACTER)
        && id.split('.').all(|token| !matches!(token, "" | "*" | ">"))
}

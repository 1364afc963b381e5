//! Taking messages from the stream, and noticing when it has gone back in time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashSet;
use pillion_bus::{Incarnation, Stored};
use pillion_schemas::text::{one_line, quote};
use pillion_schemas::{AUTHOR_LIMIT, Change, Desired, Fault, Key, Kind, Reason, Stamp, digest};

use super::Resources;
use super::freshness::{Freshness, KnownState, StatusHead, StreamExtent};
use super::record::{MessageId, Origin};

/// What a watch of the stream gives, in this order.
pub enum WatchEvent {
    /// The watch begins, and the stream was like this just before.
    Begun(Incarnation),
    Message(Stored),
    /// The snapshot is whole. More messages follow.
    CaughtUp,
    Broken,
}

/// A message that is news.
pub(super) struct Received {
    pub(super) key: Option<Key>,
    pub(super) is_valid: bool,
}

/// A resource whose newest message NATS has lost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rewind {
    /// The stream has this message in its place. The generation is 0 if it has nothing.
    pub(super) shown: MessageId,
    /// The service does not have the lost message either, so it leaves the world alone.
    pub(super) is_on_hold: bool,
    /// The lost message had this generation. It is 0 unless the world shows it.
    pub(super) lost: u64,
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
pub(super) struct WatchState {
    pub(super) stream: StreamExtent,
    /// The snapshot has shown nothing so far of these known resources.
    unseen: HashSet<Arc<str>>,
    /// This watch has read up to this message.
    pub(super) read: Option<Stamp>,
    /// No status is written before the snapshot is whole, since the stream may give its generation out again.
    pub(super) is_caught_up: bool,
    pub(super) rewinds: BTreeMap<Arc<str>, Rewind>,
    /// The world shows that each of these tombstones was finished, in a time that NATS has lost.
    pub(super) outdated_deletions: BTreeSet<Arc<str>>,
    /// A mark from before a rewind has this generation, which is above the record's. The next message has to outrank it.
    pub(super) floors: BTreeMap<Arc<str>, u64>,
}

impl WatchState {
    /// Returns the highest sequence that the stream is known to have given out.
    pub(super) fn issued(&self) -> u64 {
        self.stream.end.generation.max(self.read.map_or(0, |read| read.generation))
    }
}

impl<K: Kind> Resources<K> {
    pub(super) fn take(&self, event: WatchEvent) -> Option<Received> {
        match event {
            WatchEvent::Message(stored) => return self.receive(stored),
            WatchEvent::Begun(stream) => {
                let known = [self.records.keys(), self.statuses.keys(), self.inbox.keys()];
                let mut watch = self.watch.lock();
                watch.stream =
                    StreamExtent { first: stream.id, end: Stamp::new(stream.last_sequence, Some(stream.now)) };
                (watch.read, watch.is_caught_up) = (None, false);
                watch.unseen = known.into_iter().flatten().filter(|id| *id != self.horizon_key).collect();
            }
            WatchEvent::CaughtUp => self.end_snapshot(),
            WatchEvent::Broken => self.watch.lock().is_caught_up = false,
        }
        None
    }

    fn receive(&self, Stored { key, revision: generation, at, body, author }: Stored) -> Option<Received> {
        if !can_have_status(&key) {
            tracing::warn!(subject = quote(&key), "ignoring a message whose name cannot be a status's key");
            return Some(Received { key: None, is_valid: false });
        }
        let body = body.unwrap_or_default();
        let origin = Origin(Stamp::new(generation, at).stored_at, digest(&body));
        let sent = MessageId { generation, origin: Some(origin) };
        let (id, stream) = {
            let mut watch = self.watch.lock();
            watch.read = Some(sent.stamp());
            (watch.unseen.take(key.as_str()).unwrap_or_else(|| key.into()), watch.stream)
        };
        let message = std::cell::LazyCell::new(|| id.parse::<Key>().and_then(|key| Desired::decode::<K>(&key, &body)));
        if generation <= stream.end.generation {
            let known = self.known_state(&id).within(stream);
            let is_spec = known.latest.is_none() && matches!(*message, Ok(Desired { change: Change::Apply(_), .. }));
            let freshness = known.of_message(sent.stamp(), is_spec);
            self.note_freshness(&id, &freshness, sent);
            // A record of the first release still needs the message's time. A damaged one that a finished deletion has
            // left behind goes only if that deletion is done again.
            let is_incomplete = freshness == Freshness::Known
                && known.latest.map_or_else(|| self.is_damaged(&id), |latest| latest.stored_at == 0);
            if freshness != Freshness::New && !is_incomplete {
                return None;
            }
        }
        let is_valid = message.is_ok();
        if !is_valid && self.is_on_hold(&id) {
            // A bad message must not bring the outdated spec back into force.
            self.note_freshness(&id, &Freshness::Outdated, sent);
        } else {
            let author = author.map(|author| one_line(&author, AUTHOR_LIMIT));
            self.inbox.add(&id, sent, author, message.as_ref().cloned().map_err(ToString::to_string));
            self.inbox.set_ends_rewind(&id, self.rewind(&id).map(|rewind| rewind.lost));
        }
        self.queue.wake_for_message(&id);
        Some(Received { key: id.parse().ok(), is_valid })
    }

    fn end_snapshot(&self) {
        let (unseen, first) = {
            let mut watch = self.watch.lock();
            (std::mem::take(&mut watch.unseen), watch.stream.first)
        };
        for id in BTreeSet::from_iter(unseen) {
            // A damaged record has a status of its own.
            let freshness =
                if self.is_damaged(&id) { Freshness::Known } else { self.known_state(&id).of_absence(first) };
            self.note_freshness(&id, &freshness, MessageId::default());
            self.queue.resync([id].into_iter());
        }
        let mut watch = self.watch.lock();
        watch.is_caught_up = true;
        if self.horizon().read.generation > watch.issued() {
            self.queue.wake(&self.horizon_key);
        }
        if !watch.rewinds.is_empty() {
            let count = watch.rewinds.len();
            tracing::warn!(
                kind = K::NAME,
                count,
                "NATS has gone back in time; `pillion get --stuck 0s` lists what to apply again"
            );
        }
        self.queue.resync(watch.rewinds.keys().cloned());
    }

    fn known_state(&self, id: &str) -> KnownState {
        let latest = self.inbox.latest(id).or_else(|| self.summary(id).map(|record| record.latest()));
        let has_no_trace = latest.is_none() && self.records.get(id).is_none();
        KnownState {
            latest: latest.map(MessageId::stamp),
            status: self.statuses.get(id).and_then(|json| serde_json::from_slice::<StatusHead>(&json).ok()),
            horizon: if has_no_trace { self.horizon().read } else { Stamp::default() },
        }
    }

    fn note_freshness(&self, id: &Arc<str>, freshness: &Freshness, shown: MessageId) {
        let is_ending = self.inbox.ends_rewind(id).is_some();
        let rewinds = &mut self.watch.lock().rewinds;
        match freshness {
            Freshness::Known if !is_ending => drop(rewinds.remove(id)),
            Freshness::Known | Freshness::New => {}
            Freshness::Behind | Freshness::Outdated => {
                // An implicit resource has to go on reporting, with whatever spec is left.
                let is_on_hold = *freshness == Freshness::Outdated && !K::OUTLIVES_DELETION;
                let lost = rewinds.get(id).map_or(0, |rewind| rewind.lost);
                rewinds.insert(id.clone(), Rewind { shown, is_on_hold, lost });
                self.inbox.set_ends_rewind(id, None);
            }
        }
    }

    /// Drops a waiting message from before this watch began, if another replica has since put a newer one on record.
    pub(super) fn drop_if_overtaken(&self, id: &Arc<str>) {
        let Some(waiting) = self.inbox.latest(id) else { return };
        let stream = self.watch.lock().stream;
        let is_newer = |recorded: Stamp| waiting.stamp().precedes(recorded) && !stream.has_outlived(recorded);
        if waiting.stamp().stored_at <= stream.end.stored_at
            && self.summary(id).is_some_and(|record| is_newer(record.latest().stamp()))
        {
            let shown = self.rewind(id).filter(|_| self.inbox.ends_rewind(id).is_none()).map(|rewind| rewind.shown);
            self.inbox.settle(id, waiting);
            self.note_freshness(id, &Freshness::Behind, shown.unwrap_or(waiting));
        }
    }

    pub(super) fn rewind(&self, id: &str) -> Option<Rewind> {
        self.watch.lock().rewinds.get(id).copied()
    }

    /// Call this when a record has just gone, since it may have been the last copy of a lost tombstone.
    pub(super) fn hold_if_rewound(&self, id: &Arc<str>) -> bool {
        match self.watch.lock().rewinds.get_mut(id) {
            Some(rewind) => rewind.is_on_hold = true,
            None => return false,
        }
        self.queue.wake(id);
        true
    }

    /// Says whether the resource is left alone, with no new message that would end that.
    pub(super) fn is_on_hold(&self, id: &str) -> bool {
        self.rewind(id).is_some_and(|rewind| rewind.is_on_hold) && self.inbox.ends_rewind(id).is_none()
    }

    /// A new message is on record, so the rewind is over, unless NATS has lost that one too meanwhile.
    pub(super) fn end_rewind(&self, id: &str) {
        if self.inbox.ends_rewind(id).is_some() {
            self.watch.lock().rewinds.remove(id);
            self.inbox.set_ends_rewind(id, None);
        }
    }

    /// Fails if the resource is left alone until it is applied again.
    pub fn check_current(&self, key: &Key) -> Result<(), Fault> {
        match self.rewind(&key.to_string()) {
            Some(rewind) if rewind.is_on_hold => Err(rewind.fault()),
            _ => Ok(()),
        }
    }
}

/// A bad name still gets its `rejected`, unless writing that would act as a wildcard or overflow
/// NATS's control line, which closes the connection.
fn can_have_status(id: &str) -> bool {
    id.len() <= 1024
        && !id.contains(|c: char| c.is_whitespace() || c.is_control() || c == char::REPLACEMENT_CHARACTER)
        && id.split('.').all(|segment| !matches!(segment, "" | "*" | ">"))
}

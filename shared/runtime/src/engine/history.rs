//! Keeping a resource's earlier messages, for `pillion history` and `pillion rollback`.
//!
//! The stream and the status tell all about the current message. So a message is copied only just before one of them
//! stops telling it: a new resource costs nothing, a kill loses nothing, and a spec that was accepted before there was
//! a history is kept like any other. A message may be copied twice, and the reader merges the copies.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_bus::{Bus, Error, Stream};
use pillion_schemas::{Enforced, HistoryEntry, HistoryKey, Labels, Stamp, State, Status};
use serde::Serialize;

use super::Engine;
use super::record::{Record, Rejection};
use super::status::StatusInput;
use crate::Reconciler;
use crate::reconciler::SpecOf;

/// History holds up a change for no longer than this.
const TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct History {
    bus: Bus,
    /// These messages are still in force, and were copied with this outcome.
    kept: Mutex<HashMap<Box<str>, (Stamp, State)>>,
    is_failing: AtomicBool,
}

impl History {
    pub(crate) fn new(bus: Bus) -> Self {
        Self { bus, kept: Mutex::default(), is_failing: false.into() }
    }

    /// An installation may have no history, so a failure is only logged, and only the first of a series.
    async fn attempt(&self, work: impl Future<Output = Result<(), Error>>) -> bool {
        let done = tokio::time::timeout(TIMEOUT, work).await.unwrap_or(Err(Error::Timeout));
        let was_failing = self.is_failing.swap(done.is_err(), Ordering::Relaxed);
        if let Err(error) = &done
            && !was_failing
        {
            tracing::info!("no history is kept, which takes `pillion setup` and current permissions: {error}");
        }
        done.is_ok()
    }

    async fn append(&self, key: &str, entry: &HistoryEntry) -> Result<(), Error> {
        let json = serde_json::json!(entry).to_string();
        self.bus.write(Stream::History, key, json.into(), None).await.map(drop)
    }

    /// Copies a message that stays in force, once: neither a flapping status nor a restart may fill the history with it.
    async fn keep_in_force(&self, id: &str, entry: &HistoryEntry) {
        let is_kept = |&(stamp, outcome): &(Stamp, State)| {
            stamp == entry.stamp && (outcome == State::Ready || entry.outcome != State::Ready)
        };
        if self.kept.lock().get(id).is_some_and(is_kept) {
            return;
        }
        let key = if is_good(entry) { HistoryKey::Good } else { HistoryKey::Other }.of(id);
        let append_unless_last = async {
            let last = self.bus.read(Stream::History, &key).await?.and_then(|stored| stored.body);
            let last = last.and_then(|json| serde_json::from_slice::<HistoryEntry>(&json).ok());
            if last.is_some_and(|last| last.stamp == entry.stamp) { Ok(()) } else { self.append(&key, entry).await }
        };
        if self.attempt(append_unless_last).await {
            self.kept.lock().insert(id.into(), (entry.stamp, entry.outcome));
        }
    }
}

fn is_good(entry: &HistoryEntry) -> bool {
    entry.outcome == State::Ready && entry.spec.is_some()
}

/// Makes the entry for a record's last accepted message. A resource that exists with no message has none.
fn accepted_entry<Spec: Serialize>(record: &Record<Spec>, status: Option<&Status>) -> Option<HistoryEntry> {
    let (message, labels) = record.accepted();
    let answer = status.map(Status::in_force).filter(|answer| answer.generation == message.generation);
    (message.generation > 0).then(|| HistoryEntry {
        stamp: message.stamp(),
        author: record.author.clone(),
        outcome: answer.as_ref().map_or(State::Reconciling, |answer| answer.state),
        message: answer.as_ref().and_then(Enforced::fault),
        spec: record.accepted_spec().map(|spec| serde_json::json!(spec)),
        labels: labels.clone(),
    })
}

fn rejected_entry(rejection: &Rejection, status: &Status) -> HistoryEntry {
    let (stamp, author, message) = (status.stamp(), rejection.author.clone(), status.message.clone());
    HistoryEntry { stamp, author, outcome: State::Rejected, message, spec: None, labels: Labels::new() }
}

/// The futures are boxed, since most passes copy nothing and should not carry their state.
impl<R: Reconciler> Engine<R> {
    /// Copies the last accepted message of `old`, if `new` has another.
    pub(super) async fn keep_if_replaced(&self, id: &str, old: Option<&Record<SpecOf<R>>>, new: &Record<SpecOf<R>>) {
        let Some(old) = old.filter(|old| !old.accepted().0.stamp().is_same(new.accepted().0.stamp())) else { return };
        let Some(entry) = accepted_entry(old, self.resources.status(id).as_ref()) else { return };
        if self.history.kept.lock().remove(id) == Some((entry.stamp, State::Ready)) {
            return;
        }
        let is_repeated = old.accepted_spec() == new.accepted_spec();
        let key = if is_good(&entry) && !is_repeated { HistoryKey::Good } else { HistoryKey::Other }.of(id);
        Box::pin(self.history.attempt(self.history.append(&key, &entry))).await;
    }

    /// Copies what will no longer show once `next` has replaced the `previous` status, and what `next` finishes.
    pub(super) async fn keep_what_ends(
        &self,
        id: &str,
        input: &StatusInput<'_>,
        previous: Option<&Status>,
        next: &Status,
    ) {
        let is_news = previous.is_none_or(|previous| (previous.stamp(), previous.state) != (next.stamp(), next.state));
        let stops_being_ready = |previous: &&Status| {
            is_news && previous.state == State::Ready && previous.in_force().generation == next.in_force().generation
        };
        // The stream no longer has a message that is enforced behind another.
        let about_spec = previous.filter(stops_being_ready).or(next.enforced.is_some().then_some(next));
        let entry_by = |status| accepted_entry(&self.resources.record(id).ok()??, Some(status));
        if let Some(entry) = about_spec.and_then(entry_by) {
            Box::pin(self.history.keep_in_force(id, &entry)).await;
        }
        if next.state == State::Deleted {
            self.history.kept.lock().remove(id);
        }
        let finished = match next.state {
            State::Rejected if is_news => input.rejected.map(|rejection| rejected_entry(rejection, next)),
            State::Deleted if is_news => entry_by(next),
            _ => None,
        };
        if let Some(entry) = finished {
            Box::pin(self.history.attempt(self.history.append(&HistoryKey::Other.of(id), &entry))).await;
        }
    }
}

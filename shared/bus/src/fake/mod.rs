//! A fake NATS server in memory, for tests that run in one process on tokio's paused clock.
//!
//! It keeps the last message of each key, and has the faults that the runtime must survive: those of a client's `link`,
//! a rewind, a loss of all data, a full disk, a damaged value and a wrong clock. The end-to-end tests hold it to what a
//! real server does.

mod client;
mod link;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use async_nats::Message;
use bytes::Bytes;
use futures::channel::mpsc::UnboundedSender;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use client::FakeClient;
pub use link::Link;

use crate::stream::{LEASE, STATUS};
use crate::{Error, Stored, Stream};

#[derive(Clone)]
pub struct FakeServer(Arc<Mutex<Server>>);

/// All that a server has stored. Putting an earlier copy back is a rewind, and putting the default back is a loss.
#[derive(Clone, Default)]
pub struct Backup(BTreeMap<&'static str, Log>);

#[derive(Clone)]
struct Log {
    first_sequence: u64,
    last_sequence: u64,
    by_key: BTreeMap<String, Stored>,
}

struct Server {
    /// The server's clock showed this time at this instant.
    started: (SystemTime, Instant),
    data: Backup,
    watchers: Vec<(Stream, String, UnboundedSender<Stored>)>,
    subscribers: Vec<(String, std::sync::Weak<FakeClient>, UnboundedSender<Message>)>,
    inboxes: u64,
    is_full: bool,
    /// These writes are on their way, each with the revision that it expects.
    late: VecDeque<(Stream, Stored, Option<u64>)>,
}

impl FakeServer {
    pub fn start(now: SystemTime) -> Self {
        let (data, watchers, subscribers, late) = Default::default();
        let started = (now, Instant::now());
        Self(Arc::new(Mutex::new(Server { started, data, watchers, subscribers, inboxes: 0, is_full: false, late })))
    }

    pub fn connect(&self) -> Arc<FakeClient> {
        FakeClient::connect(self.clone())
    }

    pub fn backup(&self) -> Backup {
        self.0.lock().data.clone()
    }

    /// Replaces all stored data, and breaks every watch as a restart does.
    pub fn restore(&self, backup: Backup) {
        let mut server = self.0.lock();
        server.data = backup;
        server.watchers.clear();
        // A client sends what it had queued as soon as it is connected again.
        while server.land_late_write() {}
    }

    /// While the disk is full, every write is refused.
    pub fn set_full(&self, is_full: bool) {
        self.0.lock().is_full = is_full;
    }

    pub fn now(&self) -> SystemTime {
        self.0.lock().now()
    }

    pub fn set_clock(&self, now: SystemTime) {
        self.0.lock().started = (now, Instant::now());
    }

    /// Lists what a stream holds, with no link in between.
    pub fn contents(&self, stream: Stream) -> Vec<Stored> {
        self.0.lock().log(stream).map_or(Vec::new(), |log| log.by_key.values().cloned().collect())
    }

    /// Changes a value in place, as a bad disk does. No watch hears of it.
    pub fn damage(&self, stream: Stream, key: &str, body: Bytes) {
        if let Some(stored) = self.0.lock().log(stream).ok().and_then(|log| log.by_key.get_mut(key)) {
            stored.body = Some(body);
        }
    }
}

impl Server {
    fn now(&self) -> SystemTime {
        self.started.0 + self.started.1.elapsed()
    }

    fn log(&mut self, stream: Stream) -> Result<&mut Log, Error> {
        let now = self.now();
        let log = self.data.0.get_mut(stream.name()).ok_or(Error::NoStream)?;
        if stream == Stream::Leases {
            log.by_key.retain(|_, stored| stored.at.is_some_and(|at| now < at + LEASE));
        }
        Ok(log)
    }

    fn create(&mut self, stream: Stream) -> bool {
        let first_sequence = self.now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let is_missing = !self.data.0.contains_key(stream.name());
        if is_missing {
            let log = Log { first_sequence, last_sequence: first_sequence, by_key: BTreeMap::new() };
            self.data.0.insert(stream.name(), log);
        }
        is_missing
    }

    /// Returns whether there was one.
    fn land_late_write(&mut self) -> bool {
        self.late.pop_front().map(|(stream, message, expected)| self.put(stream, message, expected)).is_some()
    }

    /// Stores `message` under its key, and gives it its revision and its time.
    fn put(&mut self, stream: Stream, message: Stored, expected: Option<u64>) -> Result<u64, Error> {
        let (now, is_full, key) = (self.now(), self.is_full, message.key.clone());
        let log = self.log(stream)?;
        if is_full {
            let refusal = serde_json::json!({"code": 503, "err_code": 10023, "description": "insufficient resources"});
            return Err(Error::Refused(serde_json::from_value(refusal).map_err(Error::other)?));
        }
        let current = log.by_key.get(&key).map_or(0, |stored| stored.revision);
        if expected.is_some_and(|expected| expected != current) {
            return Err(Error::Conflict);
        }
        log.last_sequence += 1;
        let stored = Stored { revision: log.last_sequence, at: Some(now), ..message };
        log.by_key.insert(key.clone(), stored.clone());
        self.watchers.retain(|(watched, filter, sender)| {
            *watched != stream || !matches(filter, &key) || sender.unbounded_send(stored.clone()).is_ok()
        });
        if stream == Stream::Status {
            self.deliver(&format!("{STATUS}{key}"), None, stored.body.unwrap_or_default());
        }
        Ok(stored.revision)
    }

    /// Returns whether anyone was listening.
    fn deliver(&mut self, subject: &str, reply: Option<String>, payload: Bytes) -> bool {
        let (reply, length) = (reply.map(Into::into), payload.len());
        let message =
            Message { subject: subject.into(), reply, payload, headers: None, status: None, description: None, length };
        self.subscribers.retain(|(_, _, sender)| !sender.is_closed());
        let listening = self.subscribers.iter().filter(|(filter, client, _)| {
            matches(filter, subject) && client.upgrade().is_some_and(|client| client.is_known_to_the_server())
        });
        listening.filter(|(_, _, sender)| sender.unbounded_send(message.clone()).is_ok()).count() > 0
    }
}

fn matches(filter: &str, subject: &str) -> bool {
    let mut segments = subject.split('.');
    for wanted in filter.split('.') {
        match segments.next() {
            Some(_) if wanted == ">" => return true,
            Some(segment) if wanted == "*" || wanted == segment => {}
            _ => return false,
        }
    }
    segments.next().is_none()
}

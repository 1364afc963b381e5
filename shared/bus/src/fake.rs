//! A fake NATS server in memory, for tests that run in one process on tokio's paused clock.
//!
//! It keeps the last message of each key, and has the faults that the runtime must survive: a client that is cut off, a
//! lost answer, a rewind, and the loss of all data. The end-to-end tests hold it to what a real server does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_nats::Message;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::stream::BoxStream;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::provider::PING;
use crate::session::ConnectionState;
use crate::stream::{LEASE, STATUS};
use crate::{
    Announcement, Bus, Consumer, Error, Event, Incarnation, Provider, Session, Stored, Stream, Transport, Watch, Write,
};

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
    subscribers: Vec<(String, watch::Receiver<ConnectionState>, UnboundedSender<Message>)>,
    inboxes: u64,
}

/// One client's connection to a [`FakeServer`].
pub struct FakeClient {
    server: FakeServer,
    events: watch::Sender<ConnectionState>,
    state: watch::Receiver<ConnectionState>,
    loses_next_answer: AtomicBool,
}

impl FakeServer {
    pub fn start(now: SystemTime) -> Self {
        let (data, watchers, subscribers) = Default::default();
        Self(Arc::new(Mutex::new(Server { started: (now, Instant::now()), data, watchers, subscribers, inboxes: 0 })))
    }

    pub fn connect(&self) -> Arc<FakeClient> {
        let (events, state) = watch::channel(ConnectionState::default());
        let client = FakeClient { server: self.clone(), events, state, loses_next_answer: false.into() };
        client.reconnect();
        Arc::new(client)
    }

    pub fn backup(&self) -> Backup {
        self.0.lock().data.clone()
    }

    /// Replaces all stored data, and breaks every watch as a restart does.
    pub fn restore(&self, backup: Backup) {
        let mut server = self.0.lock();
        server.data = backup;
        server.watchers.clear();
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

    /// Returns whether anyone was listening.
    fn deliver(&mut self, subject: &str, reply: Option<String>, payload: Bytes) -> bool {
        let (reply, length) = (reply.map(Into::into), payload.len());
        let message =
            Message { subject: subject.into(), reply, payload, headers: None, status: None, description: None, length };
        self.subscribers.retain(|(_, _, sender)| !sender.is_closed());
        let listening =
            self.subscribers.iter().filter(|(filter, state, _)| state.borrow().up && matches(filter, subject));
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

impl FakeClient {
    pub fn bus(self: &Arc<Self>) -> Bus {
        Bus(self.clone())
    }

    pub fn disconnect(&self) {
        self.events.send_modify(|state| state.note(async_nats::Event::Disconnected));
    }

    pub fn reconnect(&self) {
        self.events.send_modify(|state| state.note(async_nats::Event::Connected));
    }

    /// Makes the next write land, and yet end in a timeout.
    pub fn lose_next_answer(&self) {
        self.loses_next_answer.store(true, Ordering::Relaxed);
    }

    fn server(&self) -> Result<MutexGuard<'_, Server>, Error> {
        Session::current(&self.state).map(|_| self.server.0.lock())
    }
}

#[async_trait]
impl Transport for FakeClient {
    fn state(&self) -> &watch::Receiver<ConnectionState> {
        &self.state
    }

    async fn incarnation(&self, stream: Stream) -> Result<Incarnation, Error> {
        let mut server = self.server()?;
        let (now, log) = (server.now(), server.log(stream)?);
        let max_age = if stream == Stream::Leases { LEASE } else { Duration::ZERO };
        Ok(Incarnation { id: log.first_sequence, last_sequence: log.last_sequence, now, max_age })
    }

    async fn ensure(&self, stream: Stream) -> Result<Incarnation, Error> {
        for stream in Stream::REQUIRED {
            self.server()?.create(stream);
        }
        self.incarnation(stream).await
    }

    async fn set_up(&self, stream: Stream, _replicas: Option<usize>) -> Result<bool, Error> {
        Ok(self.server()?.create(stream))
    }

    async fn account(&self) -> Result<crate::Account, Error> {
        Ok(Default::default())
    }

    async fn read(&self, stream: Stream, key: &str) -> Result<Option<Stored>, Error> {
        Ok(self.server()?.log(stream)?.by_key.get(key).map(|stored| Stored { at: None, ..stored.clone() }))
    }

    async fn put(&self, stream: Stream, key: &str, Write { body, expected, author }: Write<'_>) -> Result<u64, Error> {
        let mut server = self.server()?;
        let (now, log) = (server.now(), server.log(stream)?);
        let current = log.by_key.get(key).map_or(0, |stored| stored.revision);
        if expected.is_some_and(|expected| expected != current) {
            return Err(Error::Conflict);
        }
        log.last_sequence += 1;
        let author = author.map(Into::into);
        let stored = Stored { key: key.into(), revision: log.last_sequence, at: Some(now), body, author };
        log.by_key.insert(key.into(), stored.clone());
        server.watchers.retain(|(watched, filter, sender)| {
            *watched != stream || !matches(filter, key) || sender.unbounded_send(stored.clone()).is_ok()
        });
        if stream == Stream::Status {
            server.deliver(&format!("{STATUS}{key}"), None, stored.body.unwrap_or_default());
        }
        if self.loses_next_answer.swap(false, Ordering::Relaxed) { Err(Error::Timeout) } else { Ok(stored.revision) }
    }

    async fn remove(&self, stream: Stream, revision: u64) -> Result<bool, Error> {
        Ok(self.server()?.log(stream)?.by_key.extract_if(.., |_, stored| stored.revision == revision).count() > 0)
    }

    async fn watch(&self, stream: Stream, filter: &str, _consumer: Consumer<'_>) -> Result<Watch, Error> {
        let mut session = Session::current(&self.state)?;
        let mut server = self.server()?;
        let all = server.log(stream)?.by_key.values();
        let mut snapshot = Vec::from_iter(all.filter(|stored| matches(filter, &stored.key)).cloned());
        snapshot.sort_by_key(|stored| stored.revision);
        let (sender, changes) = unbounded();
        server.watchers.push((stream, filter.into(), sender));
        let snapshot = futures::stream::iter(snapshot.into_iter().map(Event::Stored).chain([Event::CaughtUp]));
        let events = snapshot.chain(changes.map(Event::Stored)).take_until(async move { session.ended().await });
        Ok(Watch(events.map(Ok).boxed()))
    }

    async fn unwatch(&self, _stream: Stream, _consumer: &str) {}

    fn new_inbox(&self) -> String {
        let mut server = self.server.0.lock();
        server.inboxes += 1;
        format!("_INBOX.{}", server.inboxes)
    }

    async fn publish(&self, subject: String, reply: Option<String>, body: Bytes) -> Result<(), Error> {
        self.server()?.deliver(&subject, reply, body);
        Ok(())
    }

    async fn subscribe(&self, subject: String) -> Result<BoxStream<'static, Message>, Error> {
        let (sender, messages) = unbounded();
        self.server.0.lock().subscribers.push((subject, self.state.clone(), sender));
        Ok(messages.boxed())
    }

    async fn request(&self, subject: String, body: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        let inbox = self.new_inbox();
        let mut replies = self.subscribe(inbox.clone()).await?;
        if !self.server()?.deliver(&subject, Some(inbox), body) {
            return Err(Error::NoResponders);
        }
        match tokio::time::timeout(timeout, replies.next()).await {
            Ok(Some(reply)) => Ok(reply.payload),
            _ => Err(Error::Timeout),
        }
    }

    async fn announce(&self, provider: Provider) -> Result<Announcement, Error> {
        let pong = serde_json::json!({
            "type": "io.nats.micro.v1.ping_response",
            "id": provider.instance,
            "name": provider.service,
            "version": provider.version,
            "metadata": provider.metadata(),
        });
        let (mut pings, server) = (self.subscribe(PING.into()).await?, self.server.clone());
        // Dropping the set ends the task, as the death of a process ends its answers.
        let mut answering = tokio::task::JoinSet::new();
        answering.spawn(async move {
            while let Some(Message { reply: Some(inbox), .. }) = pings.next().await {
                server.0.lock().deliver(&inbox, None, pong.to_string().into());
            }
        });
        Ok(Announcement(Box::pin(async move {
            answering.shutdown().await;
            Ok(())
        })))
    }

    async fn flush(&self) {}
}

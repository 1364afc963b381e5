//! One client's connection to the fake server.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_nats::Message;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::unbounded;
use futures::stream::BoxStream;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::{FakeServer, Link, Server, matches};
use crate::provider::PING;
use crate::session::ConnectionState;
use crate::stream::LEASE;
use crate::{
    Account, Announcement, Bus, Consumer, Error, Event, Incarnation, Provider, Session, Stored, Stream, Transport,
    Watch, Write,
};

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct FakeClient {
    this: Weak<Self>,
    server: FakeServer,
    events: watch::Sender<ConnectionState>,
    state: watch::Receiver<ConnectionState>,
    link: Mutex<Link>,
}

/// Counts one down, and says whether there was one.
fn take_one(count: &mut u32) -> bool {
    std::mem::replace(count, count.saturating_sub(1)) > 0
}

impl FakeClient {
    pub(super) fn connect(server: FakeServer) -> Arc<Self> {
        let (events, state) = watch::channel(ConnectionState::default());
        let client = Arc::new_cyclic(|this| Self { this: this.clone(), server, events, state, link: Mutex::default() });
        client.reconnect();
        client
    }

    pub fn bus(self: &Arc<Self>) -> Bus {
        Bus(self.clone())
    }

    pub fn disconnect(&self) {
        self.events.send_modify(|state| state.note(async_nats::Event::Disconnected));
    }

    pub fn reconnect(&self) {
        self.events.send_modify(|state| state.note(async_nats::Event::Connected));
    }

    pub fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock()
    }

    pub(super) fn is_known_to_the_server(&self) -> bool {
        self.state.borrow().up && !self.link().is_half_open
    }

    /// Waits for as long as the link is held.
    pub async fn until_released(&self) {
        let held_until = || self.link().held_until.filter(|end| Instant::now() < *end);
        while let Some(end) = held_until() {
            sleep_until(end).await;
        }
    }

    /// Crosses the link once.
    async fn travel(&self) {
        let latency = self.link().latency;
        if !latency.is_zero() {
            sleep(latency).await;
        }
        self.until_released().await;
    }

    /// Crosses the link, has the server do `work`, and comes back.
    async fn call<T>(&self, work: impl FnOnce(&mut Server) -> Result<T, Error>) -> Result<T, Error> {
        Session::current(&self.state)?;
        self.travel().await;
        Session::current(&self.state)?;
        if self.link().is_half_open {
            sleep(TIMEOUT).await;
            return Err(Error::Timeout);
        }
        let answer = work(&mut self.server.0.lock());
        self.travel().await;
        answer
    }

    /// Holds deliveries back while the link is held. On a half-open link they never come.
    fn delivered<T: Send + 'static>(
        &self,
        items: impl futures::Stream<Item = T> + Send + 'static,
    ) -> BoxStream<'static, T> {
        let this = self.this.clone();
        let deliver = move |item| {
            let this = this.upgrade();
            async move {
                let this = this?;
                this.until_released().await;
                let is_lost = this.link().is_half_open;
                (!is_lost).then_some(item)
            }
        };
        items.filter_map(deliver).boxed()
    }
}

#[async_trait]
impl Transport for FakeClient {
    fn state(&self) -> &watch::Receiver<ConnectionState> {
        &self.state
    }

    async fn incarnation(&self, stream: Stream) -> Result<Incarnation, Error> {
        let max_age = if stream == Stream::Leases { LEASE } else { Duration::ZERO };
        self.call(|server| {
            let (now, log) = (server.now(), server.log(stream)?);
            Ok(Incarnation { id: log.first_sequence, last_sequence: log.last_sequence, now, max_age })
        })
        .await
    }

    async fn ensure(&self, stream: Stream) -> Result<Incarnation, Error> {
        self.call(|server| Ok(Stream::REQUIRED.map(|stream| server.create(stream)))).await?;
        self.incarnation(stream).await
    }

    async fn set_up(&self, stream: Stream, _replicas: Option<usize>) -> Result<bool, Error> {
        self.call(|server| Ok(server.create(stream))).await
    }

    async fn account(&self) -> Result<Account, Error> {
        Ok(Account::default())
    }

    async fn read(&self, stream: Stream, key: &str) -> Result<Option<Stored>, Error> {
        let stale =
            self.link().stale.as_ref().and_then(|copy| Some(copy.0.get(stream.name())?.by_key.get(key).cloned()));
        let current = self.call(|server| Ok(server.log(stream)?.by_key.get(key).cloned())).await?;
        Ok(stale.unwrap_or(current).map(|stored| Stored { at: None, ..stored }))
    }

    async fn put(&self, stream: Stream, key: &str, Write { body, expected, author }: Write<'_>) -> Result<u64, Error> {
        Session::current(&self.state)?;
        let message = Stored { key: key.into(), revision: 0, at: None, body, author: author.map(Into::into) };
        if take_one(&mut self.link().late_writes) {
            // The write is on its way, so it lands even if the client dies.
            let server = self.server.clone();
            server.0.lock().late.push_back((stream, message, expected));
            tokio::spawn(async move {
                sleep(TIMEOUT * 3 / 2).await;
                server.0.lock().land_late_write();
            });
            sleep(TIMEOUT).await;
            return Err(Error::Timeout);
        }
        let revision = self.call(|server| server.put(stream, message, expected)).await?;
        if take_one(&mut self.link().lost_answers) { Err(Error::Timeout) } else { Ok(revision) }
    }

    async fn remove(&self, stream: Stream, revision: u64) -> Result<bool, Error> {
        let is_it = |_: &String, stored: &mut Stored| stored.revision == revision;
        self.call(|server| Ok(server.log(stream)?.by_key.extract_if(.., is_it).count() > 0)).await
    }

    async fn watch(&self, stream: Stream, filter: &str, _consumer: Consumer<'_>) -> Result<Watch, Error> {
        let mut session = Session::current(&self.state)?;
        let (sender, changes) = unbounded();
        let start = |server: &mut Server| {
            let all = server.log(stream)?.by_key.values();
            let snapshot = Vec::from_iter(all.filter(|stored| matches(filter, &stored.key)).cloned());
            server.watchers.push((stream, filter.into(), sender));
            Ok(snapshot)
        };
        let mut snapshot = self.call(start).await?;
        snapshot.sort_by_key(|stored| stored.revision);
        let snapshot = futures::stream::iter(snapshot.into_iter().map(Event::Stored).chain([Event::CaughtUp]));
        let events = self.delivered(snapshot.chain(changes.map(Event::Stored)));
        Ok(Watch(events.take_until(async move { session.ended().await }).map(Ok).boxed()))
    }

    async fn unwatch(&self, _stream: Stream, _consumer: &str) {}

    fn new_inbox(&self) -> String {
        let mut server = self.server.0.lock();
        server.inboxes += 1;
        format!("_INBOX.{}", server.inboxes)
    }

    async fn publish(&self, subject: String, reply: Option<String>, body: Bytes) -> Result<(), Error> {
        self.call(|server| Ok(server.deliver(&subject, reply, body))).await.map(drop)
    }

    async fn subscribe(&self, subject: String) -> Result<BoxStream<'static, Message>, Error> {
        let (sender, messages) = unbounded();
        self.server.0.lock().subscribers.push((subject, self.this.clone(), sender));
        Ok(self.delivered(messages))
    }

    async fn request(&self, subject: String, body: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        let inbox = self.new_inbox();
        let mut replies = self.subscribe(inbox.clone()).await?;
        if !self.call(|server| Ok(server.deliver(&subject, Some(inbox), body))).await? {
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

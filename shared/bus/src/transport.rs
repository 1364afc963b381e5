//! What pillion needs of a message bus. NATS implements it, and so does the fake that in-process tests run on.

use std::time::Duration;

use async_nats::Message;
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use tokio::sync::watch;

use crate::session::ConnectionState;
use crate::{Account, Error, Incarnation, Provider, Stored, Stream};

#[async_trait]
pub trait Transport: Send + Sync {
    fn state(&self) -> &watch::Receiver<ConnectionState>;

    async fn incarnation(&self, stream: Stream) -> Result<Incarnation, Error>;
    /// Looks at one stream. If it is missing, makes all that are.
    async fn ensure(&self, stream: Stream) -> Result<Incarnation, Error>;
    /// Makes the stream, or changes its replica count. Returns whether it had to.
    async fn set_up(&self, stream: Stream, replicas: Option<usize>) -> Result<bool, Error>;
    /// Reads the limits that new streams are fitted to.
    async fn account(&self) -> Result<Account, Error>;

    /// In a cluster a read can be stale, so only a conditional write may rest on it. A watch is never stale.
    async fn read(&self, stream: Stream, key: &str) -> Result<Option<Stored>, Error>;
    /// Returns the new revision.
    async fn put(&self, stream: Stream, key: &str, write: Write<'_>) -> Result<u64, Error>;
    /// Removes one message without a marker, so no watch hears of it. Returns false if it was gone, or replaced.
    async fn remove(&self, stream: Stream, revision: u64) -> Result<bool, Error>;
    async fn watch(&self, stream: Stream, filter: &str, consumer: Consumer<'_>) -> Result<Watch, Error>;
    /// Frees what the server keeps for a [named](Consumer::Named) watch that is over.
    async fn unwatch(&self, stream: Stream, consumer: &str);

    fn new_inbox(&self) -> String;
    async fn publish(&self, subject: String, reply: Option<String>, body: Bytes) -> Result<(), Error>;
    /// A subscription outlasts reconnects, but misses what is published between them.
    async fn subscribe(&self, subject: String) -> Result<BoxStream<'static, Message>, Error>;
    async fn request(&self, subject: String, body: Bytes, timeout: Duration) -> Result<Bytes, Error>;
    async fn announce(&self, provider: Provider) -> Result<Announcement, Error>;
    /// Gives what is queued a moment to reach the socket.
    async fn flush(&self);
}

#[derive(Default)]
pub struct Write<'a> {
    /// With no body, a delete marker is stored.
    pub body: Option<Bytes>,
    /// The write fails with [`Error::Conflict`] unless the key is at this revision, where 0 means that it has no message.
    pub expected: Option<u64>,
    /// This must be one line.
    pub author: Option<&'a str>,
}

/// What a watch's consumer is called.
#[derive(Clone, Copy)]
pub enum Consumer<'a> {
    /// The consumer replaces any of that name. Permissions can then confine a service to its own.
    Named(&'a str),
    /// The consumer gets a new name and is left to expire, so a reader needs no right to delete consumers.
    Throwaway,
}

#[derive(Debug)]
pub enum Event {
    Stored(Stored),
    /// The snapshot is whole. This comes once, also when there was nothing in it.
    CaughtUp,
}

/// A snapshot of a stream, then its changes.
///
/// A watch never resumes, since a resumed consumer can go silent for good on a recreated stream. Any doubt ends it with
/// an error, and the caller starts another.
pub struct Watch(pub(crate) BoxStream<'static, Result<Event, Error>>);

impl Watch {
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.0.next().await.unwrap_or(Err(Error::Disconnected))
    }
}

/// An announcement answers `$SRV.PING`, `$SRV.INFO` and `$SRV.STATS` until it is withdrawn.
pub struct Announcement(pub(crate) BoxFuture<'static, Result<(), Error>>);

impl Announcement {
    pub async fn withdraw(self) -> Result<(), Error> {
        self.0.await
    }
}

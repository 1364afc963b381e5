//! The handle through which every program uses the bus.

use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;

use crate::nats::Nats;
use crate::stream::STATUS;
use crate::transport::Transport;
use crate::{Consumer, Error, Event, NatsArgs, Session, Stored, Stream, Write};

/// Names where a service gets its replies and deliveries. Each has its own, so that permissions can keep others out.
pub fn inbox(service: &str, node: Option<&str>) -> String {
    match node {
        Some(node) => format!("_INBOX_pillion.{service}.{node}"),
        None => format!("_INBOX_pillion.{service}"),
    }
}

/// A bus has all the methods of its [`Transport`], and those that are built from them.
#[derive(Clone)]
pub struct Bus(pub(crate) Arc<dyn Transport>);

impl Deref for Bus {
    type Target = dyn Transport;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Bus {
    /// Connects, or says why it cannot.
    pub async fn connect(args: &NatsArgs, name: &str) -> Result<Self, Error> {
        let bus = Self(Arc::new(Nats::open(args, name, |options| options).await?));
        bus.session().await;
        Ok(bus)
    }

    /// Returns at once, and connects whenever NATS is up.
    pub async fn connect_eventually(args: &NatsArgs, name: &str, inbox: &str) -> Result<Self, Error> {
        let nats =
            Nats::open(args, name, |options| options.retry_on_initial_connect().custom_inbox_prefix(inbox)).await?;
        nats.reconnect_while_denied();
        Ok(Self(Arc::new(nats)))
    }

    /// Waits for a connection.
    pub async fn session(&self) -> Session {
        Session::next(self.state().clone()).await
    }

    pub(crate) fn current_session(&self) -> Result<Session, Error> {
        Session::current(self.state())
    }

    /// Says why there is no connection, or what the server has denied of late.
    pub fn problem(&self) -> Option<String> {
        self.state().borrow().problem()
    }

    /// Stores `body`, on the terms of a [`Write`].
    pub async fn write(&self, stream: Stream, key: &str, body: Bytes, expected: Option<u64>) -> Result<u64, Error> {
        self.put(stream, key, Write { body: Some(body), expected, author: None }).await
    }

    /// Hands every key that matches `filter` to `take`. An error means that some may be missing.
    pub async fn replay(
        &self,
        stream: Stream,
        filter: &str,
        consumer: Consumer<'_>,
        mut take: impl FnMut(Stored),
    ) -> Result<(), Error> {
        let mut watch = self.watch(stream, filter, consumer).await?;
        while let Event::Stored(stored) = watch.next().await? {
            take(stored);
        }
        if let Consumer::Named(name) = consumer {
            self.unwatch(stream, name).await;
        }
        Ok(())
    }

    /// Gives the bodies of statuses as they change. What changes during a disconnect is missed.
    pub async fn status_changes(&self, filter: &str) -> Result<impl futures::Stream<Item = Bytes> + use<>, Error> {
        Ok(self.subscribe(format!("{STATUS}{filter}")).await?.map(|message| message.payload))
    }
}

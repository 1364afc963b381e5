//! Watching a stream through a push consumer.

use std::time::{Duration, UNIX_EPOCH};

use async_nats::header::NATS_LAST_CONSUMER;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::consumer::{AckPolicy, Config, DeliverPolicy};
use async_nats::{Message, Request, StatusCode, Subscriber};
use bytes::Bytes;
use futures::StreamExt;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Nats;
use super::keys::{number_header, stored};
use super::lenient::LenientConnection;
use super::setup::Placement;
use crate::{Consumer, Error, Event, Session, Stored, Stream, Watch};

const HEARTBEAT: Duration = Duration::from_secs(5);
/// A watch that has missed two heartbeats is broken.
const SILENCE: Duration = Duration::from_secs(12);
/// With five replicas, this many placements all miss the leader once in a billion times.
const MAX_PLACEMENTS: usize = 100;

#[derive(PartialEq)]
enum Phase {
    Snapshot,
    SnapshotEnded,
    Live,
}

struct PushConsumer {
    nats: Nats,
    session: Session,
    stream: Stream,
    name: String,
    filter: String,
    deliveries: Deliveries,
    delivered: u64,
    phase: Phase,
}

enum Deliveries {
    Shared(Subscriber),
    Lenient(LenientConnection),
}

impl Deliveries {
    async fn next(&mut self) -> Result<Message, Error> {
        match self {
            Self::Shared(subscriber) => subscriber.next().await.ok_or(Error::Disconnected),
            Self::Lenient(lenient) => lenient.next().await,
        }
    }
}

#[derive(Deserialize)]
struct ConsumerInfo {
    name: String,
    num_pending: u64,
    delivered: Delivered,
    #[serde(default)]
    cluster: Placement,
}

#[derive(Deserialize)]
struct Delivered {
    consumer_seq: u64,
}

impl Nats {
    /// The filter is in the request's subject, so that permissions can confine a node to its own keys.
    pub(super) async fn consume(&self, stream: Stream, filter: &str, consumer: Consumer<'_>) -> Result<Watch, Error> {
        let session = self.current_session()?;
        let lenient = self.begin_read(stream, filter).await?;
        // `push::Config` would not do: it serializes under names that newer servers refuse.
        let config = Config {
            filter_subject: stream.subject(filter),
            deliver_policy: if stream == Stream::History { DeliverPolicy::All } else { DeliverPolicy::LastPerSubject },
            ack_policy: AckPolicy::None,
            flow_control: true,
            idle_heartbeat: HEARTBEAT,
            inactive_threshold: Duration::from_secs(if matches!(consumer, Consumer::Throwaway) { 5 } else { 30 }),
            memory_storage: true,
            num_replicas: 1,
            ..Config::default()
        };
        let (inbox, info) = self.place_consumer(stream, consumer, config).await?;
        // The subscription comes only now, so that the consumers which were passed over have sent nothing.
        let deliveries = match lenient {
            Some(mut lenient) => lenient.subscribe(&inbox).await.map(|()| Deliveries::Lenient(lenient))?,
            None => Deliveries::Shared(self.client.subscribe(inbox).await.map_err(Error::other)?),
        };
        let (nats, name, filter) = (self.clone(), info.name.clone(), filter.into());
        let mut consumer =
            PushConsumer { nats, session, stream, name, filter, deliveries, delivered: 0, phase: Phase::Snapshot };
        consumer.end_snapshot_if_drained(&info);
        let events = futures::stream::unfold(consumer, async |mut consumer| Some((consumer.next().await, consumer)));
        Ok(Watch(events.boxed()))
    }

    /// Makes a consumer on the stream's leader, and gives the subject that it delivers to.
    ///
    /// Another replica may be behind, and a filtered consumer does not tell how far its replica has come. A cluster
    /// takes no wish for a server, but each try is a new draw. It also goes on placing consumers on a server for a
    /// while after that has died, and nothing answers for those, so the first few tries are short.
    async fn place_consumer(
        &self,
        stream: Stream,
        consumer: Consumer<'_>,
        mut config: Config,
    ) -> Result<(String, ConsumerInfo), Error> {
        let mut timeouts =
            [500, 500, 500, 1000, 1000, 1000, 2000, 5000].map(Duration::from_millis).into_iter().peekable();
        for _ in 0..MAX_PLACEMENTS {
            let timeout = *timeouts.peek().ok_or(Error::Timeout)?;
            let leader = self.leader(stream).await?;
            let name = match consumer {
                Consumer::Named(name) => self.delete_consumer(stream, name, timeout).await.map(|()| name.into())?,
                Consumer::Throwaway => format!("reader_{:016x}", fastrand::u64(..)),
            };
            let subject = format!("$JS.API.CONSUMER.CREATE.{}.{name}.{}", stream.name(), config.filter_subject);
            let inbox = self.client.new_inbox();
            (config.name, config.deliver_subject) = (Some(name), Some(inbox.clone()));
            let body = serde_json::json!({"stream_name": stream.name(), "config": config}).to_string();
            match self.jetstream_within::<ConsumerInfo>(timeout, subject, Request::new().payload(body.into())).await {
                Err(Error::Timeout) => _ = timeouts.next(),
                Ok(info) if leader.is_some_and(|leader| leader != info.cluster.leader) => {}
                created => return Ok((inbox, created?)),
            }
        }
        Err(Error::WatchBroken("NATS places no consumer on the stream's leader"))
    }

    /// A consumer on a dead server is deleted too, but with no answer.
    pub(super) async fn delete_consumer(&self, stream: Stream, name: &str, timeout: Duration) -> Result<(), Error> {
        let subject = format!("$JS.API.CONSUMER.DELETE.{}.{name}", stream.name());
        match self.jetstream_within::<IgnoredAny>(timeout, subject, Request::new()).await {
            Err(Error::Timeout) => Ok(()),
            Err(error) if !error.has_code(ErrorCode::CONSUMER_NOT_FOUND) => Err(error),
            _ => Ok(()),
        }
    }
}

impl PushConsumer {
    async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if self.phase == Phase::SnapshotEnded {
                let lenient = if let Deliveries::Lenient(lenient) = &self.deliveries { Some(lenient) } else { None };
                self.nats.end_read(self.stream, &self.filter, lenient);
                self.phase = Phase::Live;
                return Ok(Event::CaughtUp);
            }
            let message = tokio::select! {
                biased;
                message = tokio::time::timeout(SILENCE, self.deliveries.next()) => match message {
                    Ok(message) => message?,
                    Err(_) => return Err(Error::WatchBroken("heartbeats stopped")),
                },
                () = self.session.ended() => return Err(Error::Disconnected),
            };
            // A stored message may have any header, so a status there does not make it the server's.
            match (message.reply.as_deref().and_then(Position::parse), message.status) {
                (Some(position), _) => return self.delivery(&message, &position).map(Event::Stored),
                (None, Some(StatusCode::IDLE_HEARTBEAT)) => self.control(message).await?,
                (None, _) => return Err(Error::WatchBroken("the server ended it")),
            }
        }
    }

    fn delivery(&mut self, message: &Message, position: &Position) -> Result<Stored, Error> {
        let key = message.subject.strip_prefix(self.stream.prefix());
        let key = key.ok_or(Error::WatchBroken("a delivery is malformed"))?;
        if position.consumer != self.delivered + 1 {
            return Err(Error::WatchBroken("a message was lost"));
        }
        self.delivered = position.consumer;
        if self.phase == Phase::Snapshot && position.pending == 0 {
            self.phase = Phase::SnapshotEnded;
        }
        let at = Some(UNIX_EPOCH + Duration::from_nanos(position.nanoseconds));
        Ok(Stored { at, ..stored(self.stream, key, position.stream, message) })
    }

    /// Handles a heartbeat or a flow-control request.
    async fn control(&mut self, message: Message) -> Result<(), Error> {
        let last = number_header(&message, NATS_LAST_CONSUMER);
        if last.is_some_and(|last| last != self.delivered) {
            return Err(Error::WatchBroken("a message was lost"));
        }
        let stalled = message.headers.as_ref().and_then(|headers| headers.get("Nats-Consumer-Stalled"));
        if let Some(subject) = message.reply.as_deref().or(stalled.map(|subject| subject.as_str())) {
            if let Some(denial) = self.session.denial(subject) {
                return Err(Error::Denied(denial));
            }
            return self.nats.client.publish(subject.to_owned(), Bytes::new()).await.map_err(Error::other);
        }
        // The snapshot's last message may have been removed before it was sent.
        if self.phase == Phase::Snapshot {
            let subject = format!("$JS.API.CONSUMER.INFO.{}.{}", self.stream.name(), self.name);
            let info = self.nats.jetstream(subject, Request::new()).await?;
            self.end_snapshot_if_drained(&info);
        }
        Ok(())
    }

    fn end_snapshot_if_drained(&mut self, info: &ConsumerInfo) {
        if info.num_pending == 0 && info.delivered.consumer_seq == self.delivered {
            self.phase = Phase::SnapshotEnded;
        }
    }
}

/// What a delivery's reply subject says about it.
#[derive(Debug, PartialEq)]
pub struct Position {
    stream: u64,
    consumer: u64,
    nanoseconds: u64,
    pending: u64,
}

impl Position {
    pub fn parse(reply: &str) -> Option<Self> {
        reply.strip_prefix("$JS.ACK.")?;
        // The long form has a domain and an account before the stream's name.
        let before = if reply.bytes().filter(|byte| *byte == b'.').count() == 8 { 5 } else { 7 };
        let tokens = reply.as_bytes().split(|byte| *byte == b'.').skip(before);
        let mut numbers = tokens.map(|token| str::from_utf8(token).ok()?.parse().ok());
        Some(Self {
            stream: numbers.next()??,
            consumer: numbers.next()??,
            nanoseconds: numbers.next()??,
            pending: numbers.next()??,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_reply_subject_are_read() {
        let expected = Some(Position { stream: 42, consumer: 7, nanoseconds: 1_798_185_600, pending: 3 });
        assert_eq!(Position::parse("$JS.ACK.S.c.1.42.7.1798185600.3"), expected);
        assert_eq!(Position::parse("$JS.ACK.hub.ACCOUNT.S.c.1.42.7.1798185600.3.xyz"), expected);
        assert_eq!(Position::parse("_INBOX.abc"), None);
    }
}

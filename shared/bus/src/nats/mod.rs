//! The [`Transport`] that talks to a NATS server.

mod account;
pub(crate) mod frame;
mod keys;
mod lenient;
mod setup;
pub(crate) mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use async_nats::jetstream::response::Response;
use async_nats::service::ServiceExt;
use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, Message, Request, RequestErrorKind};
use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde::de::DeserializeOwned;
use tokio::sync::watch::{Receiver, channel};

use crate::session::ConnectionState;
use crate::transport::Transport;
use crate::{
    Account, Announcement, Consumer, Error, Incarnation, NatsArgs, Provider, Session, Stored, Stream, Watch, Write,
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A subscription that was denied is asked for again after this long.
const RESUBSCRIBE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Nats {
    client: Client,
    state: Receiver<ConnectionState>,
    /// The replica count that was last seen is used to make streams again after a loss. It is 0 if nobody chose it.
    replicas: Arc<AtomicUsize>,
    args: Arc<NatsArgs>,
    unfinished: Arc<lenient::UnfinishedReads>,
}

impl Nats {
    /// The server forgets a subscription that it has denied. Only a new connection learns of better permissions.
    pub(crate) fn reconnect_while_denied(&self) {
        let (client, mut state) = (self.client.clone(), self.state.clone());
        tokio::spawn(async move {
            while state.wait_for(|state| state.denied_subscription().is_some()).await.is_ok() {
                tokio::time::sleep(RESUBSCRIBE).await;
                if state.borrow().denied_subscription().is_some() {
                    let _ = client.force_reconnect().await;
                }
            }
        });
    }

    pub(crate) async fn open(
        args: &NatsArgs,
        name: &str,
        adjust: impl FnOnce(ConnectOptions) -> ConnectOptions,
    ) -> Result<Self, Error> {
        let servers = args.servers()?;
        let shown =
            servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect::<Vec<_>>().join(", ");
        let (state_sender, state) = channel(ConnectionState::default());
        let options = adjust(args.options()?)
            .name(name)
            // With the default, a dead link goes unnoticed for three minutes.
            .ping_interval(Duration::from_secs(5))
            .reconnect_delay_callback(|attempt| {
                let ceiling = (50 * attempt.saturating_sub(1) as u64).min(500);
                Duration::from_millis(fastrand::u64(ceiling / 2..=ceiling))
            })
            // Flow control bounds a replay by bytes. A count below that would drop small messages.
            .subscription_capacity(1 << 20)
            .event_callback(move |event| {
                state_sender.send_modify(|state| state.note(event));
                std::future::ready(())
            });
        let client = options.connect(servers).await.map_err(|e| Error::Connect {
            servers: shown,
            cause: e.to_string(),
            fix: fix_for(&e),
        })?;
        Ok(Self { client, state, replicas: Arc::default(), args: args.clone().into(), unfinished: Arc::default() })
    }

    fn current_session(&self) -> Result<Session, Error> {
        Session::current(&self.state)
    }

    fn in_domain(&self, subject: String) -> String {
        crate::domain::qualify(self.args.domain(), subject)
    }

    async fn send_request(&self, subject: String, request: Request, timeout: Duration) -> Result<Message, Error> {
        let subject = self.in_domain(subject);
        let mut session = self.current_session()?;
        let sent = self.client.send_request(subject.clone(), request.timeout(Some(timeout)));
        tokio::select! {
            biased;
            // The outer limit covers a full send queue, which the library's own does not.
            reply = tokio::time::timeout(timeout, sent) => match reply {
                Ok(Ok(message)) => Ok(message),
                Ok(Err(error)) if error.kind() == RequestErrorKind::NoResponders => Err(Error::NoResponders),
                Ok(Err(error)) if error.kind() != RequestErrorKind::TimedOut => Err(Error::other(error)),
                _ => Err(Error::Timeout),
            },
            why = session.unanswerable(&subject) => Err(why),
        }
    }

    /// Makes a request whose reply is JetStream's JSON.
    async fn jetstream<T: DeserializeOwned>(&self, subject: String, request: Request) -> Result<T, Error> {
        self.jetstream_within(TIMEOUT, subject, request).await
    }

    async fn jetstream_within<T: DeserializeOwned>(
        &self,
        timeout: Duration,
        subject: String,
        request: Request,
    ) -> Result<T, Error> {
        let reply = self.send_request(subject, request, timeout).await?;
        match serde_json::from_slice(&reply.payload).map_err(Error::other)? {
            Response::Ok(value) => Ok(value),
            Response::Err { error } => Err(error.into()),
        }
    }
}

#[async_trait]
impl Transport for Nats {
    fn state(&self) -> &Receiver<ConnectionState> {
        &self.state
    }

    async fn incarnation(&self, stream: Stream) -> Result<Incarnation, Error> {
        self.inspect(stream).await
    }

    async fn ensure(&self, stream: Stream) -> Result<Incarnation, Error> {
        self.inspect_or_create(stream).await
    }

    async fn set_up(&self, stream: Stream, replicas: Option<usize>) -> Result<bool, Error> {
        self.create_or_update(stream, replicas).await
    }

    async fn account(&self) -> Result<Account, Error> {
        self.read_account().await
    }

    async fn read(&self, stream: Stream, key: &str) -> Result<Option<Stored>, Error> {
        self.direct_get(stream, key).await
    }

    async fn put(&self, stream: Stream, key: &str, write: Write<'_>) -> Result<u64, Error> {
        self.publish_key(stream, key, write).await
    }

    async fn remove(&self, stream: Stream, revision: u64) -> Result<bool, Error> {
        self.delete_message(stream, revision).await
    }

    async fn watch(&self, stream: Stream, filter: &str, consumer: Consumer<'_>) -> Result<Watch, Error> {
        self.consume(stream, filter, consumer).await
    }

    async fn unwatch(&self, stream: Stream, consumer: &str) {
        // If this fails, the consumer expires by itself.
        let _ = self.delete_consumer(stream, consumer, Duration::from_millis(500)).await;
    }

    fn new_inbox(&self) -> String {
        self.client.new_inbox()
    }

    async fn publish(&self, subject: String, reply: Option<String>, body: Bytes) -> Result<(), Error> {
        let sent = match reply {
            Some(reply) => self.client.publish_with_reply(subject, reply, body).await,
            None => self.client.publish(subject, body).await,
        };
        sent.map_err(Error::other)
    }

    async fn subscribe(&self, subject: String) -> Result<BoxStream<'static, Message>, Error> {
        Ok(self.client.subscribe(subject).await.map_err(Error::other)?.boxed())
    }

    async fn request(&self, subject: String, body: Bytes, timeout: Duration) -> Result<Bytes, Error> {
        Ok(self.send_request(subject, Request::new().payload(body), timeout).await?.payload)
    }

    async fn announce(&self, provider: Provider) -> Result<Announcement, Error> {
        let builder = self.client.service_builder().metadata(provider.metadata());
        let service = builder.start(provider.service, provider.version).await.map_err(Error::other)?;
        Ok(Announcement(Box::pin(async { service.stop().await.map_err(Error::other) })))
    }

    async fn flush(&self) {
        if self.current_session().is_ok() {
            let _ = tokio::time::timeout(Duration::from_millis(500), self.client.flush()).await;
        }
    }
}

fn fix_for(error: &ConnectError) -> &'static str {
    let words = error.to_string().to_lowercase();
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            "check --creds, --nkey, or --user and its password"
        }
        _ if words.contains("corrupt message") => "leave out --tlsfirst, unless the server has `handshake_first`",
        // Such a server says nothing until the client has started TLS.
        kind if kind == ConnectErrorKind::TimedOut || words.contains("expected info") => {
            "check --nats (NATS_URL), and set --tlsfirst if the server has `handshake_first`"
        }
        kind if kind == ConnectErrorKind::Tls || words.contains("certificate") => {
            "check --tlsca and the server's name, and whether it wants --tlscert"
        }
        _ => "start it, or set --nats (NATS_URL)",
    }
}

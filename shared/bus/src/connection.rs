//! Connecting, and making requests.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use async_nats::jetstream::response::Response;
use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, Message, Request, RequestErrorKind};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::link::Link;
use crate::{Error, NatsArgs, Session};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a subscription that was denied is asked for again.
const RESUBSCRIBE: Duration = Duration::from_secs(5);

/// Where a service gets its replies and deliveries. Each has its own, so that permissions can keep others out.
pub fn inbox(service: &str, node: Option<&str>) -> String {
    format!("_INBOX_pillion.{service}{}", node.map_or(String::new(), |node| format!(".{node}")))
}

#[derive(Clone)]
pub struct Bus {
    pub(crate) client: Client,
    link: watch::Receiver<Link>,
    /// The replica count last seen, for making streams again after a loss. It is 0 if nobody chose it.
    pub(crate) replicas: Arc<AtomicUsize>,
    pub(crate) args: Arc<NatsArgs>,
    pub(crate) unfinished: Arc<crate::detour::Unfinished>,
}

impl Bus {
    /// Connects, or says why it cannot.
    pub async fn connect(args: &NatsArgs, name: &str) -> Result<Self, Error> {
        let bus = Self::open(args, name, |options| options).await?;
        bus.session().await;
        Ok(bus)
    }

    /// Returns at once, and connects whenever NATS is up.
    pub async fn connect_eventually(args: &NatsArgs, name: &str, inbox: &str) -> Result<Self, Error> {
        let bus =
            Self::open(args, name, |options| options.retry_on_initial_connect().custom_inbox_prefix(inbox)).await?;
        let (client, mut link) = (bus.client.clone(), bus.link.clone());
        // The server forgets a subscription that it has denied. Only a new connection learns of better permissions.
        tokio::spawn(async move {
            while link.wait_for(|link| link.deafness().is_some()).await.is_ok() {
                tokio::time::sleep(RESUBSCRIBE).await;
                if link.borrow().deafness().is_some() {
                    let _ = client.force_reconnect().await;
                }
            }
        });
        Ok(bus)
    }

    async fn open(
        args: &NatsArgs,
        name: &str,
        adjust: impl FnOnce(ConnectOptions) -> ConnectOptions,
    ) -> Result<Self, Error> {
        let servers = args.servers()?;
        let shown =
            servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect::<Vec<_>>().join(", ");
        let (tell, link) = watch::channel(Link::default());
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
                tell.send_modify(|link| link.note(event));
                std::future::ready(())
            });
        let client = options.connect(servers).await.map_err(|e| Error::Connect {
            servers: shown,
            cause: e.to_string(),
            fix: fix_for(&e),
        })?;
        Ok(Self { client, link, replicas: Arc::default(), args: args.clone().into(), unfinished: Arc::default() })
    }

    /// Waits for a connection.
    pub async fn session(&self) -> Session {
        let mut link = self.link.clone();
        while link.wait_for(|link| link.up).await.is_ok() {
            if let Ok(session) = self.current_session() {
                return session;
            }
        }
        std::future::pending().await
    }

    pub(crate) fn current_session(&self) -> Result<Session, Error> {
        Session::current(&self.link)
    }

    /// Why there is no connection, or what the server has denied of late.
    pub fn trouble(&self) -> Option<String> {
        self.link.borrow().trouble()
    }

    /// Gives what is queued a moment to reach the socket.
    pub async fn flush(&self) {
        if self.current_session().is_ok() {
            let _ = tokio::time::timeout(Duration::from_millis(500), self.client.flush()).await;
        }
    }

    pub(crate) async fn request(&self, subject: String, request: Request, timeout: Duration) -> Result<Message, Error> {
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
            why = session.hopeless(&subject) => Err(why),
        }
    }

    /// A request whose reply is JetStream's JSON.
    pub(crate) async fn jetstream<T: DeserializeOwned>(&self, subject: String, request: Request) -> Result<T, Error> {
        self.jetstream_within(TIMEOUT, subject, request).await
    }

    pub(crate) async fn jetstream_within<T: DeserializeOwned>(
        &self,
        timeout: Duration,
        subject: String,
        request: Request,
    ) -> Result<T, Error> {
        let reply = self.request(subject, request, timeout).await?;
        match serde_json::from_slice(&reply.payload).map_err(Error::other)? {
            Response::Ok(value) => Ok(value),
            Response::Err { error } => Err(error.into()),
        }
    }
}

fn fix_for(error: &ConnectError) -> &'static str {
    let words = error.to_string().to_lowercase();
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            "check --creds, --nkey, or --user and its password"
        }
        kind if kind == ConnectErrorKind::Tls || words.contains("certificate") => {
            "check --tlsca and the server's name, and whether it wants --tlscert"
        }
        _ => "start it, or set --nats (NATS_URL)",
    }
}

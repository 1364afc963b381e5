//! Connecting, and knowing when the connection has been lost.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use async_nats::jetstream::response::Response;
use async_nats::{Client, ConnectOptions, Event, Message, Request, RequestErrorKind, ServerAddr, ServerError};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::Error;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// The names are those of the `nats` command.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "NATS")]
pub struct NatsArgs {
    /// Server URLs, separated by commas
    #[arg(
        long = "nats",
        env = "NATS_URL",
        value_name = "URL",
        default_value = "nats://127.0.0.1:4222",
        global = true,
        hide_env_values = true
    )]
    url: String,
    /// User name, or with no password, a token
    #[arg(long, env = "NATS_USER", global = true, hide_env_values = true)]
    user: Option<String>,
    /// Password; prefer the variable, since other users can see arguments
    #[arg(long, env = "NATS_PASSWORD", global = true, hide_env_values = true)]
    password: Option<String>,
    /// Credentials file
    #[arg(long, env = "NATS_CREDS", value_name = "FILE", global = true)]
    creds: Option<PathBuf>,
    /// File that holds an NKey seed
    #[arg(long, env = "NATS_NKEY", value_name = "FILE", global = true, hide_env_values = true)]
    nkey: Option<PathBuf>,
    /// Client certificate
    #[arg(long, env = "NATS_CERT", value_name = "FILE", global = true, requires = "tlskey")]
    tlscert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, env = "NATS_KEY", value_name = "FILE", global = true, requires = "tlscert")]
    tlskey: Option<PathBuf>,
    /// CA that signed the server's certificate
    #[arg(long, env = "NATS_CA", value_name = "FILE", global = true)]
    tlsca: Option<PathBuf>,
}

impl NatsArgs {
    pub fn for_url(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    fn servers(&self) -> Result<Vec<ServerAddr>, Error> {
        // The URL is not quoted, since it may hold a password.
        let parsed = self.url.split(',').map(|url| url.trim().parse()).collect::<Result<_, _>>();
        parsed.map_err(|_| Error::Settings("--nats (NATS_URL) must be URLs such as nats://127.0.0.1:4222".into()))
    }

    fn options(&self, servers: &[ServerAddr]) -> Result<ConnectOptions, Error> {
        let read = |flag: &str, path: &PathBuf| {
            // The path is left out, in case the secret itself was given in its place.
            std::fs::read_to_string(path)
                .map_err(|e| Error::Settings(format!("cannot read the file that {flag} names: {e}")))
        };
        let mut options = ConnectOptions::new();
        let in_url = servers.iter().find(|server| server.has_user_pass());
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = self.user.clone().or_else(|| in_url?.username().map(decoded));
        let password = self.password.clone().or_else(|| in_url?.password().map(decoded));
        match (user, password) {
            (Some(user), Some(password)) => options = options.user_and_password(user, password),
            (Some(token), None) => options = options.token(token),
            (None, Some(_)) => return Err(Error::Settings("--password (NATS_PASSWORD) needs --user".into())),
            (None, None) => {}
        }
        if let Some(path) = &self.creds {
            let parsed = options.credentials(&read("--creds", path)?);
            options =
                parsed.map_err(|_| Error::Settings(format!("{} is not a NATS credentials file", path.display())))?;
        }
        if let Some(path) = &self.nkey {
            options = options.nkey(read("--nkey", path)?.trim().into());
        }
        if let Some(path) = &self.tlsca {
            read("--tlsca", path)?;
            options = options.add_root_certificates(path.clone()).require_tls(true);
        }
        if let (Some(cert), Some(key)) = (&self.tlscert, &self.tlskey) {
            read("--tlscert", cert).and(read("--tlskey", key))?;
            options = options.add_client_certificate(cert.clone(), key.clone()).require_tls(true);
        }
        Ok(options)
    }
}

#[derive(Clone, Default)]
struct Link {
    up: bool,
    /// Counts connections, so that a quick reconnect cannot pass unseen.
    number: u64,
    complaint: Option<String>,
}

#[derive(Clone)]
pub struct Bus {
    pub(crate) client: Client,
    link: watch::Receiver<Link>,
    /// The replica count last seen, for making streams again after a loss.
    pub(crate) replicas: Arc<AtomicUsize>,
    pub(crate) detours: Arc<crate::detour::Detours>,
}

impl Bus {
    /// Connects, or says why it cannot.
    pub async fn connect(args: &NatsArgs, name: &str) -> Result<Self, Error> {
        let bus = Self::open(args, name, |options| options).await?;
        bus.session().await;
        Ok(bus)
    }

    /// Returns at once, and connects whenever NATS is up.
    pub async fn connect_eventually(args: &NatsArgs, name: &str) -> Result<Self, Error> {
        Self::open(args, name, ConnectOptions::retry_on_initial_connect).await
    }

    async fn open(args: &NatsArgs, name: &str, adjust: fn(ConnectOptions) -> ConnectOptions) -> Result<Self, Error> {
        let servers = args.servers()?;
        let shown =
            servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect::<Vec<_>>().join(", ");
        let (tell, link) = watch::channel(Link::default());
        let options = adjust(args.options(&servers)?)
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
        let client =
            options.connect(servers).await.map_err(|e| Error::Connect { servers: shown, cause: e.to_string() })?;
        Ok(Self { client, link, replicas: Arc::new(AtomicUsize::new(1)), detours: Arc::default() })
    }

    /// Waits for a connection.
    pub async fn session(&self) -> Session {
        let mut link = self.link.clone();
        let number = link.wait_for(|link| link.up).await.map(|link| link.number).ok();
        match number {
            Some(number) => Session { link, number },
            None => std::future::pending().await,
        }
    }

    pub(crate) fn current_session(&self) -> Result<Session, Error> {
        let link = self.link.borrow();
        if link.up { Ok(Session { link: self.link.clone(), number: link.number }) } else { Err(Error::Disconnected) }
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
                _ => Err(self.why_silent(&subject)),
            },
            () = session.ended() => Err(Error::Disconnected),
        }
    }

    /// A denied request gets no reply. The reason arrives apart from it, as a connection event.
    pub(crate) fn why_silent(&self, subject: &str) -> Error {
        let denial = self.link.borrow().complaint.clone().filter(|text| text.contains(&format!("\"{subject}\"")));
        denial.map_or(Error::Timeout, Error::Denied)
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

impl Link {
    fn note(&mut self, event: Event) {
        let complaint = match event {
            Event::Connected => {
                tracing::info!("connected to NATS");
                *self = Self { up: true, number: self.number + 1, complaint: None };
                return;
            }
            Event::Disconnected | Event::Closed => {
                self.up = false;
                "the connection is down".into()
            }
            Event::ServerError(ServerError::Other(text)) => text,
            Event::ServerError(error) => error.to_string(),
            Event::ClientError(error) => error.to_string(),
            _ => return,
        };
        if self.complaint.as_ref() != Some(&complaint) {
            tracing::warn!("NATS: {complaint}");
            self.complaint = Some(complaint);
        }
    }
}

/// One unbroken connection. What was watched during it cannot be trusted after it.
pub struct Session {
    link: watch::Receiver<Link>,
    pub(crate) number: u64,
}

impl Session {
    pub async fn ended(&mut self) {
        let _ = self.link.wait_for(|link| !link.up || link.number != self.number).await;
    }
}

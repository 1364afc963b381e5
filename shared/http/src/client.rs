//! Sends requests to one agent, with a limit on how many run at once and a deadline for each.

use std::borrow::Cow;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, read_secret, secret_variable};
use pillion_tls::transport::{self, ConnectionError};
use pillion_tls::{Product, Tls, TlsSettings};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{RequestBuilder, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::in_memory::{Answer, InMemoryAgent};
use crate::{Address, Request};

/// A cluster with no leader holds a request before it says so: Consul for 7 s, and Nomad for 5 s.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Consul allows 200 connections from one address and Nomad 100, and all programs on a node share them.
const MAX_REQUESTS: usize = 16;
/// A connection that stayed busy for ever would hide that a certificate has expired, or been renewed.
const POOL_LIFETIME: Duration = Duration::from_secs(30);

pub struct Client {
    pub address: Address,
    pub tls: Arc<Tls>,
    pub in_memory: Option<InMemoryAgent>,
    product: Product,
    pool: Mutex<Option<(Instant, reqwest::Client)>>,
    permits: Semaphore,
}

pub enum SendError {
    /// The request timed out or could not be started, for this cause.
    Unreachable(String),
    /// The connection failed, and [`Client::diagnose`] can tell why.
    Connection(reqwest::Error),
}

pub struct Response {
    pub status: StatusCode,
    pub body: Vec<u8>,
    /// The response is current to this Raft index. It is 0 if the agent gave none.
    pub index: u64,
    /// The agent was reached at this address, unless through a unix socket.
    pub remote_ip: Option<IpAddr>,
    headers: HeaderMap,
}

impl Response {
    /// Returns an empty text for a header that is missing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// Returns the body for showing in a message, or for matching an error's words.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// Tells the agent's own 404, which holds `words`, from a stray one that proves nothing.
    pub fn is_not_found(&self, words: &str) -> bool {
        self.status == StatusCode::NOT_FOUND && self.text().contains(words)
    }
}

impl Client {
    /// The error is a mistake in the settings. No file is read and nothing is contacted yet.
    pub fn new(address: Address, settings: TlsSettings) -> Result<Self, String> {
        let product = settings.product;
        let tls = Tls::for_http(settings, &address.shown)?;
        Ok(Self {
            address,
            tls,
            in_memory: None,
            product,
            pool: Mutex::default(),
            permits: Semaphore::new(MAX_REQUESTS),
        })
    }

    /// Reads the token from `file`, or from the product's variable if there is no file or it is empty.
    pub async fn token(&self, file: Option<&Path>) -> Result<Option<SecretString>, Fault> {
        let (variable, user) = match self.product {
            Product::Consul => ("CONSUL_HTTP_TOKEN", "the service's user"),
            Product::Nomad => ("NOMAD_TOKEN", "this user"),
        };
        let path = match file {
            Some(path) if !path.as_os_str().is_empty() => path.to_owned(),
            _ => return Ok(secret_variable(variable)),
        };
        let in_file = files::blocking(move || read_secret(&path)).await.map_err(|error| {
            Fault::stalled(Reason::SecretMissing, format!("cannot read {}'s token file: {error}", self.product))
                .with_hint(format!("Create the file that `{variable}_FILE` names, readable by {user}"))
        })?;
        Ok(in_file.or_else(|| secret_variable(variable)))
    }

    /// Returns the whole response, whatever its status.
    pub async fn send<P>(&self, request: Request<'_, P>, token: Option<HeaderValue>) -> Result<Response, SendError> {
        let blocks_for = request.blocks_for;
        if let Some(agent) = &self.in_memory {
            let answer = timeout(TIMEOUT + blocks_for, agent(request.into())).await.ok().flatten();
            let Answer { status, index, body } = answer.ok_or_else(|| SendError::Unreachable("no answer".into()))?;
            return Ok(Response { status, body, index, remote_ip: None, headers: HeaderMap::new() });
        }
        let request = self.build(request, token)?;
        // Blocking queries are few, and must not wait behind a burst of the writes that they report.
        let permit = async { if blocks_for.is_zero() { self.permits.acquire().await.ok() } else { None } };
        let outcome = match self.product {
            // A pass has to hear of a stuck agent in time, so the wait for a permit counts towards the deadline.
            Product::Consul => {
                let queued = async {
                    let _permit = permit.await;
                    self.execute(request).await
                };
                timeout(TIMEOUT + blocks_for, queued).await
            }
            // A request for each node of a cluster may be queued at once, so that wait does not count.
            Product::Nomad => {
                let _permit = permit.await;
                timeout(TIMEOUT + blocks_for, self.execute(request)).await
            }
        };
        match outcome {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) if !error.is_timeout() => Err(SendError::Connection(error)),
            _ => Err(SendError::Unreachable("timed out".into())),
        }
    }

    /// Finds out why a connection failed. It may connect once more, to hear a refusal of the client certificate.
    pub async fn diagnose(&self, error: &reqwest::Error) -> ConnectionError {
        let cause = ConnectionError::of(error, Some(&self.tls));
        if !matches!(cause, ConnectionError::HungUp) {
            return cause;
        }
        let connection = transport::dial(self.address.host(), self.address.port(), &self.tls);
        transport::listen_for_refusal(connection, &self.tls).await.map_or(cause, ConnectionError::Tls)
    }

    fn build<P>(&self, request: Request<'_, P>, token: Option<HeaderValue>) -> Result<RequestBuilder, SendError> {
        let mut url = self.address.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(request.path);
        }
        if !request.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&request.query);
        }
        let pool = self.pool().map_err(|error| SendError::Unreachable(error.to_string()))?;
        let mut builder = pool.request(request.method, url).body(request.body);
        if let Some(token) = token {
            builder = builder.header(format!("X-{}-Token", self.product), token);
        }
        if let Some(auth) = secret_variable(&self.product.variable("HTTP_AUTH")) {
            let auth = auth.expose_secret();
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            builder = builder.basic_auth(user, Some(password));
        }
        Ok(builder)
    }

    async fn execute(&self, request: RequestBuilder) -> reqwest::Result<Response> {
        let mut incoming = request.send().await?;
        let mut response = Response {
            status: incoming.status(),
            body: Vec::new(),
            index: 0,
            remote_ip: incoming.remote_addr().map(|address| address.ip()),
            headers: std::mem::take(incoming.headers_mut()),
        };
        response.index = response.header(&format!("X-{}-Index", self.product)).parse().unwrap_or(0);
        // The body is read in chunks, so that a long list is never in memory twice.
        while let Some(chunk) = incoming.chunk().await? {
            response.body.extend_from_slice(&chunk);
        }
        Ok(response)
    }

    fn pool(&self) -> Result<reqwest::Client, Box<dyn std::error::Error>> {
        let mut pool = self.pool.lock();
        if let Some((created, client)) = &*pool
            && created.elapsed() < POOL_LIFETIME
        {
            return Ok(client.clone());
        }
        let connect_seconds = if self.product == Product::Consul { 5 } else { 3 };
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(self.tls.config()?)
            // A redirect or a proxy would carry the token to somewhere that nobody chose.
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .pool_max_idle_per_host(MAX_REQUESTS)
            .connect_timeout(Duration::from_secs(connect_seconds));
        if let Some(socket) = &self.address.socket {
            builder = builder.unix_socket(socket.clone());
        }
        let client = builder.build()?;
        *pool = Some((Instant::now(), client.clone()));
        Ok(client)
    }
}

/// Returns `None` if the secret holds what no header can, such as a line break.
pub fn secret_header(secret: &SecretString) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(secret.expose_secret()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// Removes a secret from an agent's words, which may repeat it.
pub fn redacted(text: String, secret: Option<&SecretString>) -> String {
    match secret {
        Some(secret) => text.replace(secret.expose_secret(), "<token>"),
        None => text,
    }
}

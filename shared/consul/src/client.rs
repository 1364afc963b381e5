//! One request and its answer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::{self, Breakdown};
use pillion_tls::{Tls, secret_in, secret_variable};
use reqwest::header::HeaderValue;
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::known::Known;
use crate::permission::Permission;
use crate::settings::Address;
use crate::{Certificate, ConsulArgs, Endpoint, Identity, diagnosis};

/// A cluster with no leader holds a call for 7 s before it says so.
const TIMEOUT: Duration = Duration::from_secs(15);
/// An agent resets connections beyond 200 from one address, which all programs on the node share.
const MAX_REQUESTS: usize = 16;
/// A connection that stayed busy for ever would hide that a certificate has expired, or been renewed.
const POOL_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Consul {
    shared: Arc<Shared>,
    token: Token,
    tenancy: Tenancy,
}

#[derive(Clone)]
enum Token {
    OfTheSettings,
    Chosen(Option<SecretString>),
}

struct Shared {
    pool: Mutex<Option<(Instant, reqwest::Client)>>,
    tls: Arc<Tls>,
    args: ConsulArgs,
    address: Address,
    token: Option<SecretString>,
    basic_auth: Option<SecretString>,
    requests: Semaphore,
    known: Known,
}

pub(crate) struct Call<'a> {
    method: Method,
    /// The segments after `/v1`. Each is escaped, so a name stays one segment.
    path: &'a [&'a str],
    query: Vec<(&'a str, String)>,
    body: Vec<u8>,
    /// What to name if the call is denied.
    needs: Vec<Permission>,
    /// How long the server may hold it on purpose.
    blocks_for: Duration,
    /// Whether it is about objects that are in a namespace and a partition.
    is_scoped: bool,
}

impl<'a> Call<'a> {
    pub(crate) fn new(method: Method, path: &'a [&'a str]) -> Self {
        let (query, body, needs) = Default::default();
        Self { method, path, query, body, needs, blocks_for: Duration::ZERO, is_scoped: false }
    }

    /// Sends it to the client's namespace and partition, if those are set.
    pub(crate) fn scoped(self) -> Self {
        Self { is_scoped: true, ..self }
    }

    pub(crate) fn needs(mut self, permission: Permission) -> Self {
        self.needs.push(permission);
        self
    }

    /// Makes it a blocking query, which returns when the index has passed `index`, or after `wait`.
    pub(crate) fn after(self, index: u64, wait: Duration) -> Self {
        // The server adds up to a sixteenth, so that its clients do not all come back at once.
        Self {
            blocks_for: wait + wait / 16,
            ..self.query("index", index).query("wait", format!("{}s", wait.as_secs()))
        }
    }

    pub(crate) fn query(mut self, name: &'a str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub(crate) fn json(self, body: &impl serde::Serialize) -> Result<Self, Fault> {
        let body =
            serde_json::to_vec(body).map_err(|error| Fault::stalled(Reason::InvalidMessage, error.to_string()))?;
        Ok(Self { body, ..self })
    }
}

pub(crate) struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) body: String,
    /// Where the agent was reached, unless through a unix socket.
    pub(crate) from: Option<IpAddr>,
    /// The Raft index that it is current to, or 0.
    pub(crate) index: u64,
    /// Whether ACLs hid something. Consul says so from 1.11.
    pub(crate) is_filtered: bool,
}

pub fn token_header(token: &SecretString) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::from_str(token.expose_secret()).map_err(|_| {
        Fault::stalled(Reason::TokenNotFound, "the token's file holds more than a token")
            .with_hint("Put the token's SecretID alone in the file")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

pub fn redacted(text: String, secret: Option<&SecretString>) -> String {
    secret.iter().fold(text, |text, secret| text.replace(secret.expose_secret(), "<token>"))
}

impl Consul {
    /// The error is a mistake in the settings. No file is read and nothing is contacted yet.
    pub fn new(args: &ConsulArgs) -> Result<Self, String> {
        let args = args.clone().without_empty_values();
        let address = Address::parse(&args.http_addr, args.http_ssl.unwrap_or(false))?;
        let shared = Shared {
            pool: Mutex::default(),
            tls: Tls::for_http(args.tls(), &address.shown)?,
            args,
            address,
            token: secret_variable("CONSUL_HTTP_TOKEN"),
            basic_auth: secret_variable("CONSUL_HTTP_AUTH"),
            requests: Semaphore::new(MAX_REQUESTS),
            known: Known::default(),
        };
        Ok(Self { shared: Arc::new(shared), token: Token::OfTheSettings, tenancy: Tenancy::default() })
    }

    /// Another agent, with the same token and TLS settings.
    pub fn at(&self, address: &str) -> Result<Self, String> {
        Self::new(&ConsulArgs { http_addr: address.into(), ..self.shared.args.clone() })
    }

    /// The same agent and connections, with this token and no other.
    pub fn with_token(&self, token: Option<SecretString>) -> Self {
        Self { token: Token::Chosen(token), ..self.clone() }
    }

    /// The same agent, connections and token, in this namespace and partition and no other.
    pub fn within(&self, tenancy: &Tenancy) -> Self {
        Self { tenancy: tenancy.clone(), ..self.clone() }
    }

    pub fn tenancy(&self) -> &Tenancy {
        &self.tenancy
    }

    /// The token that a call made now would carry.
    pub async fn token(&self) -> Result<Option<SecretString>, Fault> {
        match (&self.token, &self.shared.args.token_file) {
            (Token::Chosen(token), _) => Ok(token.clone()),
            (_, None) => Ok(self.shared.token.clone()),
            (_, Some(path)) => match tokio::fs::read_to_string(path).await {
                Ok(text) => Ok(secret_in(&text).or_else(|| self.shared.token.clone())),
                Err(error) => {
                    Err(Fault::stalled(Reason::SecretMissing, format!("cannot read Consul's token file: {error}"))
                        .with_hint(
                            "Create the file that `CONSUL_HTTP_TOKEN_FILE` names, readable by the service's user",
                        ))
                }
            },
        }
    }

    pub fn settings(&self) -> &ConsulArgs {
        &self.shared.args
    }

    pub fn endpoint(&self) -> Endpoint {
        let Address { base, socket, .. } = &self.shared.address;
        Endpoint {
            socket: socket.clone(),
            host: base.host_str().unwrap_or_default().trim_matches(['[', ']']).into(),
            port: base.port_or_known_default().unwrap_or_default(),
            tls: (base.scheme() == "https").then(|| self.shared.args.tls()),
            tenancy: self.tenancy.clone(),
        }
    }

    /// The HTTP API's address, for messages.
    pub fn address(&self) -> &str {
        &self.shared.address.shown
    }

    /// The client certificate and its key, as their files hold them now. It blocks.
    pub fn identity(&self) -> Result<Option<Identity>, Fault> {
        self.shared.tls.identity()
    }

    /// Those that the last handshake with the HTTP API rested on.
    pub fn certificates(&self) -> Vec<Certificate> {
        self.shared.tls.certificates()
    }

    pub(crate) fn known(&self) -> &Known {
        &self.shared.known
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, Fault> {
        self.parse(&self.send(call, |_| false).await?)
    }

    /// Absent is only what Consul itself calls so, in words that hold `absent`. A stray 404 is not. Also gives the index.
    pub(crate) async fn json_or_absent<T: DeserializeOwned>(
        &self,
        call: Call<'_>,
        absent: &str,
    ) -> Result<(Option<T>, u64), Fault> {
        let answer =
            self.send(call, |answer| answer.status == StatusCode::NOT_FOUND && answer.body.contains(absent)).await?;
        Ok((answer.status.is_success().then(|| self.parse(&answer)).transpose()?, answer.index))
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, answer: &Answer) -> Result<T, Fault> {
        serde_json::from_str(&answer.body).map_err(|_| diagnosis::not_consul(&self.shared.address.shown))
    }

    /// Gives back a success, or another answer that `expected` lets through.
    pub(crate) async fn send(&self, mut call: Call<'_>, expected: impl Fn(&Answer) -> bool) -> Result<Answer, Fault> {
        let token = self.token().await?;
        let needs = std::mem::take(&mut call.needs);
        let answer = self.exchange(call, token.as_ref()).await?;
        if answer.status.is_success() || expected(&answer) {
            return Ok(answer);
        }
        let body = redacted(answer.body, token.as_ref());
        Err(match answer.status {
            StatusCode::FORBIDDEN if body.contains("Endpoint is blocked") => {
                Fault::stalled(Reason::Unsupported, format!("Consul answered 403: {body}"))
                    .with_hint("Take the endpoint out of the agent's `http_config.block_endpoints`")
            }
            StatusCode::FORBIDDEN => self.denial(&body, token.as_ref(), &needs).await,
            status => diagnosis::refusal(self.address(), status, &body),
        })
    }

    pub async fn denial(&self, words: &str, token: Option<&SecretString>, needs: &[Permission]) -> Fault {
        self.known().doubt_acls();
        let outage = self.outage(token).await;
        outage.unwrap_or_else(|| diagnosis::denial(words, token.is_some(), needs, &self.tenancy))
    }

    /// An agent that has lost its servers denies good tokens too. Only this call tells the two apart.
    pub async fn outage(&self, token: Option<&SecretString>) -> Option<Fault> {
        let own = self.exchange(Call::new(Method::GET, &["acl", "token", "self"]), token).await.ok()?;
        let is_out = own.status.is_server_error() || own.status == StatusCode::TOO_MANY_REQUESTS;
        let fault = is_out.then(|| diagnosis::refusal(self.address(), own.status, &redacted(own.body, token)))?;
        (fault.reason != Reason::ConsulRefused).then_some(fault)
    }

    fn pool(&self) -> Result<reqwest::Client, Fault> {
        let Shared { pool, tls, address, .. } = &*self.shared;
        let mut pool = pool.lock();
        if let Some((_, client)) = pool.as_ref().filter(|(made, _)| made.elapsed() < POOL_LIFETIME) {
            return Ok(client.clone());
        }
        let unusable = |error: &dyn std::fmt::Display| diagnosis::unreachable(&address.shown, error);
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls.config().map_err(|error| unusable(&error))?)
            // A redirect or a proxy would carry the token to somewhere that nobody chose.
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .pool_max_idle_per_host(MAX_REQUESTS)
            .connect_timeout(Duration::from_secs(5));
        if let Some(socket) = &address.socket {
            builder = builder.unix_socket(socket.clone());
        }
        Ok(pool.insert((Instant::now(), builder.build().map_err(|error| unusable(&error))?)).1.clone())
    }

    async fn exchange(&self, mut call: Call<'_>, token: Option<&SecretString>) -> Result<Answer, Fault> {
        let Shared { address, basic_auth, requests, .. } = &*self.shared;
        let mut url = address.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(call.path);
        }
        if call.is_scoped {
            let scope = [("ns", &self.tenancy.namespace), ("partition", &self.tenancy.partition)];
            call.query.extend(scope.into_iter().filter_map(|(key, name)| Some((key, name.clone()?))));
        }
        if !call.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&call.query);
        }
        let mut request = self.pool()?.request(call.method, url).body(call.body);
        if let Some(token) = token {
            request = request.header("X-Consul-Token", token_header(token)?);
        }
        if let Some(auth) = basic_auth.as_ref().map(ExposeSecret::expose_secret) {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        let exchange = async {
            // Blocking queries are few, and must not wait behind a burst of the writes that they report.
            let _slot = if call.blocks_for.is_zero() { Some(requests.acquire().await) } else { None };
            let mut response = request.send().await?;
            let (status, from) = (response.status(), response.remote_addr().map(|address| address.ip()));
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
            let index = header("X-Consul-Index").parse().unwrap_or(0);
            self.known().note_default_policy(header("X-Consul-Default-Acl-Policy"));
            let is_filtered = header("X-Consul-Results-Filtered-By-ACLs") == "true";
            // Piece by piece, so that a long list is never in memory twice.
            let mut body = Vec::new();
            while let Some(piece) = response.chunk().await? {
                body.extend_from_slice(&piece);
            }
            let body = String::from_utf8(body).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into());
            Ok::<_, reqwest::Error>(Answer { status, from, index, is_filtered, body })
        };
        match tokio::time::timeout(TIMEOUT + call.blocks_for, exchange).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(error)) if !error.is_timeout() => Err(self.explain(&error).await),
            _ => Err(diagnosis::unreachable(&address.shown, "timed out")),
        }
    }

    async fn explain(&self, error: &reqwest::Error) -> Fault {
        let Shared { address, tls, known, .. } = &*self.shared;
        known.doubt_acls();
        if transport::causes(error).any(|cause| cause.to_string().contains("invalid HTTP")) {
            return diagnosis::not_consul(&address.shown);
        }
        let breakdown = Breakdown::of(error, Some(tls));
        let Endpoint { host, port, .. } = self.endpoint();
        if matches!(breakdown, Breakdown::HungUp)
            && let Some(fault) = transport::listen_for_refusal(transport::dial(&host, port, tls), tls).await
        {
            return fault;
        }
        let is_plain_tcp = address.socket.is_none() && address.base.scheme() == "http";
        if matches!(breakdown, Breakdown::HungUp) && is_plain_tcp {
            // An HTTPS port would have answered in words, so one that takes TLS is a gRPC port too.
            let is_grpc = transport::speaks_first(TcpStream::connect((host.as_str(), port))).await
                || transport::takes_tls(|tls| async move { transport::dial(&host, port, &tls).await }).await;
            if is_grpc {
                return diagnosis::not_consul(&address.shown);
            }
        }
        diagnosis::breakdown(&address.shown, breakdown)
    }
}

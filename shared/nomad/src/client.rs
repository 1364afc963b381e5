//! One request and its answer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::{self, Breakdown};
use pillion_tls::{Tls, secret_in, secret_variable};
use reqwest::header::HeaderValue;
use reqwest::{Method, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::{Node, NomadArgs, diagnosis};

/// A cluster with no leader holds a call for 5 s before it says so.
const TIMEOUT: Duration = Duration::from_secs(15);
/// An agent allows 100 connections from one address.
const MAX_REQUESTS: usize = 16;

/// What a call needs of its token.
#[derive(Clone, Debug, PartialEq)]
pub enum Permission {
    ReadAgent,
    ReadNodes,
    WriteNodes,
    /// A capability, in a namespace.
    In(&'static str, String),
}

impl Permission {
    /// To paste into a policy.
    pub fn rule(&self) -> String {
        match self {
            Self::ReadAgent => r#"agent { policy = "read" }"#.into(),
            Self::ReadNodes => r#"node { policy = "read" }"#.into(),
            Self::WriteNodes => r#"node { policy = "write" }"#.into(),
            // JSON's escapes are HCL's too.
            Self::In(capability, namespace) => {
                format!(r#"namespace {} {{ capabilities = ["{capability}"] }}"#, serde_json::json!(namespace))
            }
        }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReadAgent => f.write_str("agent:read"),
            Self::ReadNodes => f.write_str("node:read"),
            Self::WriteNodes => f.write_str("node:write"),
            Self::In(capability, namespace) => write!(f, "{capability} in the namespace {}", quote(namespace)),
        }
    }
}

#[derive(Clone)]
pub struct Nomad {
    agent: Arc<Agent>,
    /// With none, the agent's own.
    region: Option<String>,
}

struct Agent {
    http: reqwest::Client,
    tls: Arc<Tls>,
    args: NomadArgs,
    base: Url,
    /// Its address, for messages.
    at: String,
    requests: Semaphore,
}

pub(crate) struct Call<'a> {
    /// The segments after `/v1`. Each is escaped, so a name stays one segment.
    path: &'a [&'a str],
    query: Vec<(&'a str, String)>,
    /// With one, it is a POST.
    body: Option<String>,
    needs: Option<Permission>,
    /// How long the server may hold it on purpose.
    blocks_for: Duration,
}

impl<'a> Call<'a> {
    pub(crate) fn get(path: &'a [&'a str], needs: impl Into<Option<Permission>>) -> Self {
        Self { path, query: Vec::new(), body: None, needs: needs.into(), blocks_for: Duration::ZERO }
    }

    pub(crate) fn get_in(path: &'a [&'a str], capability: &'static str, namespace: &str) -> Self {
        Self::get(path, Permission::In(capability, namespace.into())).query("namespace", namespace)
    }

    pub(crate) fn post(path: &'a [&'a str], needs: Permission, body: &serde_json::Value) -> Self {
        Self { body: Some(body.to_string()), ..Self::get(path, needs) }
    }

    pub(crate) fn query(mut self, name: &'a str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    /// Makes it a blocking query. The server adds up to a sixteenth to `wait`.
    pub(crate) fn after(self, index: u64, wait: Duration) -> Self {
        Self {
            blocks_for: wait + wait / 16,
            ..self.query("index", index).query("wait", format!("{}s", wait.as_secs()))
        }
    }
}

pub(crate) struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) body: String,
    /// The Raft index that it is current to, or 0.
    pub(crate) index: u64,
}

impl Nomad {
    /// The error is a mistake in the settings. No file is read and nothing is contacted yet.
    pub fn new(args: &NomadArgs) -> Result<Self, String> {
        let (base, socket) = args.url()?;
        let at = socket.as_ref().map_or(base.authority().into(), |path| format!("unix://{}", path.display()));
        let tls = Tls::for_http(args.tls(), &at)?;
        let mut http = reqwest::Client::builder()
            .tls_backend_preconfigured(tls.config().map_err(|error| error.to_string())?)
            // A redirect or a proxy would carry the token to somewhere that nobody chose.
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(Duration::from_secs(3));
        if let Some(socket) = socket {
            http = http.unix_socket(socket);
        }
        let (http, requests) = (http.build().map_err(|error| error.to_string())?, Semaphore::new(MAX_REQUESTS));
        let region = args.nomad_region.clone().filter(|name| !name.is_empty());
        Ok(Self { agent: Arc::new(Agent { http, tls, args: args.clone(), base, at, requests }), region })
    }

    /// This client for the region that was named, or else one for each region.
    pub async fn regions(&self) -> Result<Regions, Fault> {
        let all: Vec<String> = self.json(Call::get(&["regions"], None)).await?;
        let (chosen, others) = match &self.region {
            Some(named) => (vec![named.clone()], all.into_iter().filter(|name| name != named).collect()),
            None => (all, Vec::new()),
        };
        let chosen = chosen.into_iter().map(|name| Self { agent: self.agent.clone(), region: Some(name) });
        Ok(Regions { chosen: chosen.collect(), others })
    }

    pub fn region(&self) -> &str {
        self.region.as_deref().unwrap_or("global")
    }

    /// The node's own agent, at the address and under the name that the `nomad` command uses for logs.
    pub fn on_node(&self, node: &Node) -> Result<Self, Fault> {
        let unusable = |why: &str| diagnosis::unreachable(&quote(&node.http_address), why);
        if self.agent.base.scheme() == "https" && !node.has_tls {
            return Err(unusable("it has no TLS, and the token is not sent in the clear"));
        }
        let mut args = self.agent.args.clone();
        args.nomad_addr = format!("{}://{}", if node.has_tls { "https" } else { "http" }, node.http_address);
        args.nomad_tls_server_name = Some(format!("client.{}.nomad", self.region()));
        Self::new(&args).map_err(|_| unusable("that is no address"))
    }

    async fn token(&self) -> Result<Option<SecretString>, Fault> {
        let Some(path) = self.agent.args.nomad_token_file.as_ref().filter(|path| !path.as_os_str().is_empty()) else {
            return Ok(secret_variable("NOMAD_TOKEN"));
        };
        let text = tokio::fs::read_to_string(path).await.map_err(|error| {
            Fault::stalled(Reason::SecretMissing, format!("cannot read Nomad's token file: {error}"))
                .with_hint("Create the file that `NOMAD_TOKEN_FILE` names, readable by this user")
        })?;
        Ok(secret_in(&text).or_else(|| secret_variable("NOMAD_TOKEN")))
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, Fault> {
        self.parse(&self.send(call, |_| false).await?)
    }

    /// Absent is only what Nomad itself calls so, in words that hold `absent`.
    pub(crate) async fn json_or_absent<T: DeserializeOwned>(
        &self,
        call: Call<'_>,
        absent: &str,
    ) -> Result<Option<T>, Fault> {
        let answer =
            self.send(call, |answer| answer.status == StatusCode::NOT_FOUND && answer.body.contains(absent)).await?;
        answer.status.is_success().then(|| self.parse(&answer)).transpose()
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, answer: &Answer) -> Result<T, Fault> {
        serde_json::from_str(&answer.body).map_err(|_| diagnosis::not_nomad(&self.agent.at))
    }

    /// Gives back a success, or another answer that `expected` lets through.
    pub(crate) async fn send(&self, mut call: Call<'_>, expected: impl Fn(&Answer) -> bool) -> Result<Answer, Fault> {
        let (token, needs) = (self.token().await?, call.needs.take());
        let answer = self.exchange(call, token.as_ref()).await?;
        if answer.status.is_success() || expected(&answer) {
            return Ok(answer);
        }
        let words = token.iter().fold(answer.body, |words, token| words.replace(token.expose_secret(), "<token>"));
        if !diagnosis::is_denial(answer.status, &words) {
            return Err(diagnosis::refusal(&self.agent.at, answer.status, &words));
        }
        // Most calls deny an unknown token in the same words as a weak one.
        // A workload identity, which has dots, is no ACL token and cannot be looked up.
        if token.as_ref().is_some_and(|token| !token.expose_secret().contains('.'))
            && let Ok(own) = self.exchange(Call::get(&["acl", "token", "self"], None), token.as_ref()).await
            && diagnosis::is_unknown_token(own.status, &own.body)
        {
            return Err(diagnosis::unknown_token());
        }
        Err(diagnosis::denial(token.is_some(), needs.as_ref()))
    }

    async fn exchange(&self, call: Call<'_>, token: Option<&SecretString>) -> Result<Answer, Fault> {
        let Agent { http, base, at, requests, .. } = &*self.agent;
        let mut url = base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(call.path);
        }
        for (name, value) in
            call.query.iter().map(|(name, value)| (*name, value)).chain(self.region.iter().map(|name| ("region", name)))
        {
            url.query_pairs_mut().append_pair(name, value);
        }
        let method = if call.body.is_some() { Method::POST } else { Method::GET };
        let mut request = http.request(method, url).body(call.body.unwrap_or_default());
        if let Some(token) = token {
            let mut value = HeaderValue::from_str(token.expose_secret()).map_err(|_| diagnosis::unknown_token())?;
            value.set_sensitive(true);
            request = request.header("X-Nomad-Token", value);
        }
        if let Some(auth) = secret_variable("NOMAD_HTTP_AUTH") {
            let (user, password) = auth.expose_secret().split_once(':').unwrap_or((auth.expose_secret(), ""));
            request = request.basic_auth(user, Some(password));
        }
        let _slot = requests.acquire().await;
        let exchange = async {
            let response = request.timeout(TIMEOUT + call.blocks_for).send().await?;
            let index = response.headers().get("X-Nomad-Index").and_then(|index| index.to_str().ok()?.parse().ok());
            Ok::<_, reqwest::Error>(Answer {
                status: response.status(),
                index: index.unwrap_or(0),
                body: response.text().await?,
            })
        };
        match exchange.await {
            Ok(answer) => Ok(answer),
            Err(error) if error.is_timeout() => Err(diagnosis::unreachable(at, "timed out")),
            Err(error) => Err(self.explain(&error).await),
        }
    }

    async fn explain(&self, error: &reqwest::Error) -> Fault {
        let Agent { tls, base, at, .. } = &*self.agent;
        let breakdown = Breakdown::of(error, Some(tls));
        let host = base.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let again = transport::dial(host, base.port_or_known_default().unwrap_or_default(), tls);
        if matches!(breakdown, Breakdown::HungUp)
            && let Some(fault) = transport::listen_for_refusal(again, tls).await
        {
            return fault;
        }
        diagnosis::breakdown(at, breakdown)
    }
}

pub struct Regions {
    pub chosen: Vec<Nomad>,
    /// The names of those that are left out.
    pub others: Vec<String>,
}

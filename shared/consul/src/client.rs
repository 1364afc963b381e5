//! One request and its answer.

use std::sync::Arc;
use std::time::Duration;

use pillion_schemas::{Fault, Reason};
use reqwest::header::HeaderValue;
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::settings::{Address, secret_variable};
use crate::{ConsulArgs, diagnosis, tls};

/// A cluster with no leader holds a call for 7 s before it says so.
const TIMEOUT: Duration = Duration::from_secs(15);
/// An agent resets connections beyond 200 from one address, which all programs on the node share.
const MAX_REQUESTS: usize = 16;

#[derive(Clone)]
pub struct Consul {
    shared: Arc<Shared>,
    /// Replaces the token of the settings.
    token: Option<SecretString>,
}

struct Shared {
    http: reqwest::Client,
    args: ConsulArgs,
    address: Address,
    token: Option<SecretString>,
    basic_auth: Option<SecretString>,
    slots: Semaphore,
}

pub(crate) struct Call<'a> {
    pub(crate) method: Method,
    /// The segments after `/v1`. Each is escaped, so a name stays one segment.
    pub(crate) path: &'a [&'a str],
    pub(crate) query: Vec<(&'a str, String)>,
    pub(crate) body: Vec<u8>,
    /// The permission to name if the call is denied.
    pub(crate) needs: String,
}

impl<'a> Call<'a> {
    pub(crate) fn new(method: Method, path: &'a [&'a str], needs: impl Into<String>) -> Self {
        Self { method, path, query: Vec::new(), body: Vec::new(), needs: needs.into() }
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
}

impl Consul {
    /// The error is a mistake in the settings. No file is read and nothing is contacted yet.
    pub fn new(args: &ConsulArgs) -> Result<Self, String> {
        let args = args.clone().without_empty_values();
        let address = Address::parse(&args.http_addr, args.http_ssl.unwrap_or(false))?;
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls::client_config(&args)?)
            // A redirect or a proxy would carry the token to somewhere that nobody chose.
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(Duration::from_secs(5));
        if let Some(socket) = &address.socket {
            builder = builder.unix_socket(socket.clone());
        }
        let shared = Shared {
            http: builder.build().map_err(|error| format!("cannot set up the Consul client: {error}"))?,
            args,
            address,
            token: secret_variable("CONSUL_HTTP_TOKEN"),
            basic_auth: secret_variable("CONSUL_HTTP_AUTH"),
            slots: Semaphore::new(MAX_REQUESTS),
        };
        Ok(Self { shared: Arc::new(shared), token: None })
    }

    /// The same agent and connections, with another token.
    pub fn with_token(&self, token: SecretString) -> Self {
        Self { shared: self.shared.clone(), token: Some(token) }
    }

    /// The token that a call made now would carry.
    pub async fn token(&self) -> Result<Option<SecretString>, Fault> {
        match (&self.token, &self.shared.args.token_file) {
            (Some(token), _) => Ok(Some(token.clone())),
            (None, None) => Ok(self.shared.token.clone()),
            (None, Some(path)) => match tokio::fs::read_to_string(path).await {
                Ok(text) => {
                    Ok(Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty()).map(Into::into))
                }
                Err(error) => {
                    Err(Fault::stalled(Reason::SecretMissing, format!("cannot read Consul's token file: {error}"))
                        .with_hint(
                            "Create the file that `CONSUL_HTTP_TOKEN_FILE` names, readable by the service's user",
                        ))
                }
            },
        }
    }

    /// The file of the CA that the agent's certificate is checked against, if one is set.
    pub fn ca_file(&self) -> Option<&std::path::Path> {
        self.shared.args.ca_file.as_deref()
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, Fault> {
        self.parse(&self.send(call, |_| false).await?)
    }

    /// Absent is only what Consul itself calls so, in words that hold `absent`. A stray 404 is not.
    pub(crate) async fn json_or_absent<T: DeserializeOwned>(
        &self,
        call: Call<'_>,
        absent: &str,
    ) -> Result<Option<T>, Fault> {
        let answer =
            self.send(call, |answer| answer.status == StatusCode::NOT_FOUND && answer.body.contains(absent)).await?;
        answer.status.is_success().then(|| self.parse(&answer)).transpose()
    }

    fn parse<T: DeserializeOwned>(&self, answer: &Answer) -> Result<T, Fault> {
        serde_json::from_str(&answer.body).map_err(|_| diagnosis::not_consul(&self.shared.address.shown))
    }

    /// Gives back a success, or another answer that `expected` lets through.
    pub(crate) async fn send(&self, call: Call<'_>, expected: impl Fn(&Answer) -> bool) -> Result<Answer, Fault> {
        let token = self.token().await?;
        let needs = call.needs.clone();
        let answer = self.exchange(call, token.as_ref()).await?;
        if answer.status.is_success() || expected(&answer) {
            return Ok(answer);
        }
        let at = &self.shared.address.shown;
        // An agent that has lost its servers denies good tokens too. Only this call tells the two apart.
        if answer.status == StatusCode::FORBIDDEN
            && let Ok(own) = self.exchange(Call::new(Method::GET, &["acl", "token", "self"], ""), token.as_ref()).await
            && own.status.is_server_error()
            && let Some(fault) = diagnosis::no_leader(at, &own.body)
        {
            return Err(fault);
        }
        let body = token.iter().fold(answer.body, |body, token| body.replace(token.expose_secret(), "<token>"));
        Err(diagnosis::refusal(at, answer.status, &body, token.is_some(), &needs))
    }

    async fn exchange(&self, call: Call<'_>, token: Option<&SecretString>) -> Result<Answer, Fault> {
        let Shared { http, address, basic_auth, slots, .. } = &*self.shared;
        let mut url = address.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(call.path);
        }
        if !call.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&call.query);
        }
        let mut request = http.request(call.method, url).body(call.body);
        if let Some(token) = token {
            let mut value = HeaderValue::from_str(token.expose_secret()).map_err(|_| {
                Fault::stalled(Reason::TokenNotFound, "the token's file holds more than a token")
                    .with_hint("Put the token's SecretID alone in the file")
            })?;
            value.set_sensitive(true);
            request = request.header("X-Consul-Token", value);
        }
        if let Some(auth) = basic_auth.as_ref().map(ExposeSecret::expose_secret) {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        let exchange = async {
            let _slot = slots.acquire().await;
            let response = request.send().await?;
            Ok::<_, reqwest::Error>(Answer { status: response.status(), body: response.text().await? })
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(answer) => answer.map_err(|error| diagnosis::transport(&address.shown, &error)),
            Err(_) => Err(diagnosis::unreachable(&address.shown, "timed out")),
        }
    }
}

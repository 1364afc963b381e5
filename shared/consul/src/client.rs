//! Sends a request with the right token and tenancy, and turns a failure into a fault.

use std::sync::Arc;

use pillion_http::in_memory::InMemoryAgent;
use pillion_http::{Address, Client, Response, SendError, redacted, secret_header};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::{self, ConnectionError};
use pillion_tls::{Certificate, Identity, Product};
use reqwest::StatusCode;
use reqwest::header::HeaderValue;
use secrecy::SecretString;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

use crate::negative_cache::NegativeCache;
use crate::{ConsulArgs, Endpoint, Permission, diagnosis};

pub(crate) type Request<'a> = pillion_http::Request<'a, Permission>;

/// A client for one agent. Its clones share their connections.
#[derive(Clone)]
pub struct Consul {
    shared: Arc<Shared>,
    token: TokenSource,
    tenancy: Tenancy,
}

#[derive(Clone)]
enum TokenSource {
    Settings,
    Fixed(Option<SecretString>),
}

struct Shared {
    http: Client,
    args: ConsulArgs,
    negative_cache: NegativeCache,
}

pub fn token_header(token: &SecretString) -> Result<HeaderValue, Fault> {
    secret_header(token).ok_or_else(|| {
        Fault::stalled(Reason::TokenNotFound, "the token's file holds more than a token")
            .with_hint("Put the token's SecretID alone in the file")
    })
}

/// Tells whether ACLs hid some of the results. Consul says so from 1.11.
pub(crate) fn is_filtered(response: &Response) -> bool {
    response.header("X-Consul-Results-Filtered-By-ACLs") == "true"
}

impl Consul {
    /// The error is a mistake in the settings. No file is read and nothing is contacted yet.
    pub fn new(args: &ConsulArgs) -> Result<Self, String> {
        Self::through(None, args)
    }

    /// With an agent in memory, the client sends nothing over the network.
    pub fn through(in_memory: Option<InMemoryAgent>, args: &ConsulArgs) -> Result<Self, String> {
        let args = args.clone().without_empty_values();
        let scheme = if args.http_ssl == Some(true) { "https" } else { "http" };
        let address = Address::parse(Product::Consul, &args.http_addr, scheme)?;
        let mut http = Client::new(address, args.tls())?;
        http.in_memory = in_memory;
        let shared = Shared { http, args, negative_cache: NegativeCache::default() };
        Ok(Self { shared: Arc::new(shared), token: TokenSource::Settings, tenancy: Tenancy::default() })
    }

    /// Returns a client for another agent, with the same token and TLS settings.
    pub fn at(&self, address: &str) -> Result<Self, String> {
        Self::new(&ConsulArgs { http_addr: address.into(), ..self.shared.args.clone() })
    }

    /// Returns a clone that uses this token and no other.
    pub fn with_token(&self, token: Option<SecretString>) -> Self {
        Self { token: TokenSource::Fixed(token), ..self.clone() }
    }

    /// Returns a clone that uses this namespace and partition and no other.
    pub fn within(&self, tenancy: &Tenancy) -> Self {
        Self { tenancy: tenancy.clone(), ..self.clone() }
    }

    pub fn tenancy(&self) -> &Tenancy {
        &self.tenancy
    }

    /// Returns the token that a request made now would carry.
    pub async fn token(&self) -> Result<Option<SecretString>, Fault> {
        match &self.token {
            TokenSource::Fixed(token) => Ok(token.clone()),
            TokenSource::Settings => self.shared.http.token(self.shared.args.token_file.as_deref()).await,
        }
    }

    pub fn settings(&self) -> &ConsulArgs {
        &self.shared.args
    }

    pub fn endpoint(&self) -> Endpoint {
        let address = &self.shared.http.address;
        Endpoint {
            socket: address.socket.clone(),
            host: address.host().into(),
            port: address.port(),
            tls: address.is_https().then(|| self.shared.args.tls()),
            tenancy: self.tenancy.clone(),
        }
    }

    /// Returns the HTTP API's address, for messages.
    pub fn address(&self) -> &str {
        &self.shared.http.address.shown
    }

    /// Reads the client certificate and its key from their files. It blocks.
    pub fn identity(&self) -> Result<Option<Identity>, Fault> {
        self.shared.http.tls.identity()
    }

    /// Returns the certificates that the last handshake with the HTTP API rested on.
    pub fn certificates(&self) -> Vec<Certificate> {
        self.shared.http.tls.certificates()
    }

    pub(crate) fn negative_cache(&self) -> &NegativeCache {
        &self.shared.negative_cache
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, request: Request<'_>) -> Result<T, Fault> {
        self.parse(&self.send(request).await?)
    }

    /// Returns `None` only for a 404 that holds the words `absent`.
    pub(crate) async fn json_or_absent<T: DeserializeOwned>(
        &self,
        request: Request<'_>,
        absent: &str,
    ) -> Result<Option<T>, Fault> {
        let response = self.send_allowing(request, |response| response.is_not_found(absent)).await?;
        self.parse_if_success(&response)
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, response: &Response) -> Result<T, Fault> {
        serde_json::from_slice(&response.body).map_err(|_| diagnosis::not_consul(self.address()))
    }

    pub(crate) fn parse_if_success<T: DeserializeOwned>(&self, response: &Response) -> Result<Option<T>, Fault> {
        if response.status.is_success() { self.parse(response).map(Some) } else { Ok(None) }
    }

    pub(crate) async fn send(&self, request: Request<'_>) -> Result<Response, Fault> {
        self.send_allowing(request, |_| false).await
    }

    /// Returns a success, or a failure that `is_allowed` lets through. Any other failure becomes a fault.
    pub(crate) async fn send_allowing(
        &self,
        mut request: Request<'_>,
        is_allowed: impl Fn(&Response) -> bool,
    ) -> Result<Response, Fault> {
        let token = self.token().await?;
        let permissions = std::mem::take(&mut request.permissions);
        let response = self.exchange(request, token.as_ref()).await?;
        if response.status.is_success() || is_allowed(&response) {
            return Ok(response);
        }
        let body = redacted(response.text().into(), token.as_ref());
        Err(match response.status {
            StatusCode::FORBIDDEN if body.contains("Endpoint is blocked") => {
                Fault::stalled(Reason::Unsupported, format!("Consul answered 403: {body}"))
                    .with_hint("Take the endpoint out of the agent's `http_config.block_endpoints`")
            }
            StatusCode::FORBIDDEN => self.denial(&body, token.as_ref(), &permissions).await,
            status => diagnosis::refusal(self.address(), status, &body),
        })
    }

    /// Explains a denial, given all the permissions that the request is known to need.
    pub async fn denial(&self, words: &str, token: Option<&SecretString>, needs: &[Permission]) -> Fault {
        self.negative_cache().forget_acls_are_off();
        let outage = self.outage(token).await;
        outage.unwrap_or_else(|| diagnosis::denial(words, token.is_some(), needs, &self.tenancy))
    }

    /// An agent that has lost its servers denies good tokens too. Only reading the token itself tells the two apart.
    pub async fn outage(&self, token: Option<&SecretString>) -> Option<Fault> {
        let response = self.exchange(Request::get(&["acl", "token", "self"]), token).await.ok()?;
        if !response.status.is_server_error() && response.status != StatusCode::TOO_MANY_REQUESTS {
            return None;
        }
        let fault = diagnosis::refusal(self.address(), response.status, &redacted(response.text().into(), token));
        (fault.reason != Reason::ConsulRefused).then_some(fault)
    }

    async fn exchange(&self, mut request: Request<'_>, token: Option<&SecretString>) -> Result<Response, Fault> {
        if request.is_scoped {
            request = request
                .optional_query("ns", self.tenancy.namespace.as_ref())
                .optional_query("partition", self.tenancy.partition.as_ref());
        }
        let token = token.map(token_header).transpose()?;
        match self.shared.http.send(request, token).await {
            Ok(response) => {
                self.negative_cache().note_default_policy(response.header("X-Consul-Default-Acl-Policy"));
                Ok(response)
            }
            Err(SendError::Unreachable(cause)) => Err(diagnosis::unreachable(self.address(), cause)),
            Err(SendError::Connection(error)) => Err(self.explain(&error).await),
        }
    }

    async fn explain(&self, error: &reqwest::Error) -> Fault {
        self.negative_cache().forget_acls_are_off();
        if transport::causes(error).any(|cause| cause.to_string().contains("invalid HTTP")) {
            return diagnosis::not_consul(self.address());
        }
        match self.shared.http.diagnose(error).await {
            ConnectionError::HungUp if self.is_grpc_port().await => diagnosis::not_consul(self.address()),
            cause => diagnosis::connection_failure(self.address(), cause),
        }
    }

    /// Tells whether a port that has hung up on plain HTTP serves gRPC.
    async fn is_grpc_port(&self) -> bool {
        let address = &self.shared.http.address;
        if address.socket.is_some() || address.is_https() {
            return false;
        }
        let (host, port) = (address.host(), address.port());
        // An HTTPS port would have answered in words, so one that takes TLS is a gRPC port too.
        transport::speaks_first(TcpStream::connect((host, port))).await
            || transport::takes_tls(|tls| async move { transport::dial(host, port, &tls).await }).await
    }
}

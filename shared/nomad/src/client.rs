//! Sends a request with the right token and region, and turns a failure into a fault.

use std::sync::Arc;

use pillion_http::{Address, Client, Response, SendError, redacted, secret_header};
use pillion_schemas::Fault;
use pillion_tls::Product;
use secrecy::{ExposeSecret, SecretString};
use serde::de::{Deserialize, DeserializeOwned, Deserializer};

use crate::{NomadArgs, Permission, diagnosis};

pub(crate) type Request<'a> = pillion_http::Request<'a, Permission>;

/// Builds a read in a namespace, which needs `capability` there.
pub(crate) fn get_in<'a>(path: &'a [&'a str], capability: &'static str, namespace: &str) -> Request<'a> {
    Request::get(path).needs(Permission::In(capability, namespace.into())).query("namespace", namespace)
}

/// Go writes an empty list or map as null.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(reader: D) -> Result<T, D::Error> {
    Option::deserialize(reader).map(Option::unwrap_or_default)
}

/// A client for one agent. Its clones share their connections.
#[derive(Clone)]
pub struct Nomad {
    pub(crate) http: Arc<Client>,
    pub(crate) args: Arc<NomadArgs>,
    /// With no region, the agent answers for its own.
    region: Option<String>,
}

impl Nomad {
    /// The error is a mistake in the settings. No file is read and nothing is contacted yet.
    pub fn new(args: &NomadArgs) -> Result<Self, String> {
        let address = Address::parse(Product::Nomad, &args.nomad_addr, "http")?;
        let region = args.nomad_region.clone().filter(|name| !name.is_empty());
        Ok(Self { http: Arc::new(Client::new(address, args.tls())?), args: Arc::new(args.clone()), region })
    }

    /// Returns a client for the region that the settings name, or else one for each region. It also tells whether
    /// any region was left out.
    pub async fn regions(&self) -> Result<(Vec<Self>, bool), Fault> {
        let all: Vec<String> = self.json(Request::get(&["regions"])).await?;
        Ok(match &self.region {
            Some(named) => (vec![self.clone()], all.iter().any(|name| name != named)),
            None => (all.into_iter().map(|name| Self { region: Some(name), ..self.clone() }).collect(), false),
        })
    }

    pub fn region(&self) -> &str {
        self.region.as_deref().unwrap_or("global")
    }

    fn address(&self) -> &str {
        &self.http.address.shown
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
        if response.status.is_success() { self.parse(&response).map(Some) } else { Ok(None) }
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, response: &Response) -> Result<T, Fault> {
        serde_json::from_slice(&response.body).map_err(|_| diagnosis::not_nomad(self.address()))
    }

    pub(crate) async fn send(&self, request: Request<'_>) -> Result<Response, Fault> {
        self.send_allowing(request, |_| false).await
    }

    /// Returns a success, or a failure that `is_allowed` lets through. Any other failure becomes a fault.
    async fn send_allowing(
        &self,
        mut request: Request<'_>,
        is_allowed: impl Fn(&Response) -> bool,
    ) -> Result<Response, Fault> {
        let token = self.http.token(self.args.nomad_token_file.as_deref()).await?;
        let permission = request.permissions.pop();
        let response = self.exchange(request, token.as_ref()).await?;
        if response.status.is_success() || is_allowed(&response) {
            return Ok(response);
        }
        let words = redacted(response.text().into(), token.as_ref());
        if !diagnosis::is_denial(response.status, &words) {
            return Err(diagnosis::refusal(self.address(), response.status, &words));
        }
        match &token {
            Some(token) if self.is_unknown_token(token).await => Err(diagnosis::unknown_token()),
            _ => Err(diagnosis::denial(token.is_some(), permission.as_ref())),
        }
    }

    /// Most endpoints deny an unknown token in the same words as a weak one, so this reads the token itself.
    async fn is_unknown_token(&self, token: &SecretString) -> bool {
        // A workload identity, which has dots, is no ACL token and cannot be looked up.
        if token.expose_secret().contains('.') {
            return false;
        }
        let Ok(response) = self.exchange(Request::get(&["acl", "token", "self"]), Some(token)).await else {
            return false;
        };
        !response.status.is_success() && diagnosis::is_denial(response.status, &response.text())
    }

    async fn exchange(&self, request: Request<'_>, token: Option<&SecretString>) -> Result<Response, Fault> {
        let request = request.optional_query("region", self.region.as_ref());
        let token = token.map(|token| secret_header(token).ok_or_else(diagnosis::unknown_token)).transpose()?;
        match self.http.send(request, token).await {
            Ok(response) => Ok(response),
            Err(SendError::Unreachable(cause)) => Err(diagnosis::unreachable(self.address(), cause)),
            Err(SendError::Connection(error)) => {
                Err(diagnosis::connection_failure(self.address(), self.http.diagnose(&error).await))
            }
        }
    }
}

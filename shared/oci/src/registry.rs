//! A registry's HTTP API: logging in, following redirects, and telling "missing" from "unknown".
//!
//! This is not the `oci-client` crate, which hides `Retry-After` and the status of a 429, turns a
//! free HEAD into a counted GET on any error, keeps the first credentials for good, and puts no
//! limit on a manifest's size.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_schemas::kinds::{Digest, Reference};
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, LINK, LOCATION, RETRY_AFTER, WWW_AUTHENTICATE,
};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::auth::{Challenge, Credentials, credentials};
use crate::cache::Cache;
use crate::manifest::ACCEPTED;
use crate::{Error, RegistryArgs, Unknown};

const MAX_DOCUMENT: usize = 4 << 20;
const DOCUMENT_CACHE: usize = 512 << 10;
const MAX_REDIRECTS: usize = 5;
const MAX_TAG_PAGES: usize = 100;
/// For a request's head, and for a document's whole body.
const TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

pub(crate) struct Registry {
    pub(crate) args: RegistryArgs,
    /// For HTTP and for HTTPS. Each is made at its first use, since loading CAs takes time and memory.
    clients: Mutex<[Option<Client>; 2]>,
    /// For each repository, what last got in. It is replaced when a 401 says that it has expired.
    logins: Mutex<HashMap<(String, String), SecretString>>,
    /// Hosts that have said when to come back. Their quota is shared with the nodes' real pulls.
    paused: Mutex<HashMap<String, Instant>>,
    /// Recent manifests and configurations, since each GET of a manifest counts against that quota and retries would repeat it.
    documents: Cache<Vec<u8>>,
}

fn header(response: &Response, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn digest_of(bytes: &[u8]) -> Result<Digest, Error> {
    format!("sha256:{}", pillion_sys::sha256(bytes)).parse().map_err(|_| Error::unknown("a digest cannot be made"))
}

fn rate_limited(host: &str, retry_after: Option<Duration>) -> Error {
    Error::Unknown(Unknown { cause: format!("{host} is limiting requests"), retry_after, costly: false })
}

/// Only the root cause: the others repeat the URL, whose query may be a signature.
fn transport(host: &str, error: &reqwest::Error) -> Error {
    let root = std::iter::successors(std::error::Error::source(error), |cause| cause.source()).last();
    let root = root.map_or("no answer".into(), ToString::to_string);
    Error::unknown(match root {
        _ if error.is_timeout() => format!("{host} timed out"),
        root if root.contains("UnknownIssuer") => {
            format!("{host} has a certificate from an unknown CA; set --registry-ca")
        }
        root if root.contains("InvalidContentType") => format!("{host} does not speak TLS; add --plain-http {host}"),
        root => format!("cannot reach {host}: {root}"),
    })
}

impl Registry {
    pub(crate) fn new(args: RegistryArgs) -> Self {
        Self {
            args,
            clients: Mutex::default(),
            logins: Mutex::default(),
            paused: Mutex::default(),
            documents: Cache::new(DOCUMENT_CACHE),
        }
    }

    /// What the image's tag points at now. A HEAD does not count against Docker Hub's quota.
    pub(crate) async fn digest(&self, image: &Reference) -> Result<Digest, Error> {
        let path = format!("manifests/{}", image.version());
        let head = self.request(Method::HEAD, image, self.url(image, &path)?).await?;
        match image.digest.clone().or_else(|| header(&head, "docker-content-digest")?.parse().ok()) {
            Some(digest) => Ok(digest),
            None => digest_of(&document(&image.host, self.get(image, &path).await?).await?),
        }
    }

    /// A manifest or a configuration (`area` is `manifests` or `blobs`), checked against its digest.
    pub(crate) async fn json<T: serde::de::DeserializeOwned>(
        &self,
        image: &Reference,
        area: &str,
        digest: &Digest,
    ) -> Result<T, Error> {
        let parse = |bytes: &[u8]| {
            serde_json::from_slice(bytes)
                .map_err(|_| Error::costly(format!("{digest} is in a format that pillion cannot read")))
        };
        if let Some(bytes) = self.documents.get(digest) {
            return parse(&bytes);
        }
        let bytes = document(&image.host, self.get(image, &format!("{area}/{digest}")).await?).await?;
        if digest_of(&bytes)? != *digest {
            return Err(Error::costly(format!("what {} sent for {digest} has another digest", image.host)));
        }
        parse(&self.documents.insert(digest, bytes.len(), bytes))
    }

    pub(crate) async fn get(&self, image: &Reference, path: &str) -> Result<Response, Error> {
        self.request(Method::GET, image, self.url(image, path)?).await
    }

    pub(crate) async fn tags(&self, image: &Reference) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        struct Page {
            tags: Option<Vec<String>>,
        }
        let (mut all, mut next) = (Vec::new(), Some(self.url(image, "tags/list")?));
        for _ in 0..MAX_TAG_PAGES {
            let Some(url) = next.take() else { break };
            let response = self.request(Method::GET, image, url.clone()).await?;
            next = header(&response, LINK).and_then(|link| url.join(link.split_once('<')?.1.split_once('>')?.0).ok());
            let page: Result<Page, _> = serde_json::from_slice(&document(&image.host, response).await?);
            // Only those that could hold a version: some repositories have a tag for every commit.
            let tags =
                page.map_err(|_| Error::unknown(format!("{} lists no tags", image.host)))?.tags.into_iter().flatten();
            all.extend(
                tags.filter(|tag| tag.contains('.') && tag.len() <= 128).take(20_000_usize.saturating_sub(all.len())),
            );
        }
        Ok(all)
    }

    fn url(&self, image: &Reference, path: &str) -> Result<Url, Error> {
        let scheme = if self.args.plain_http.contains(&image.host) { "http" } else { "https" };
        let host = if image.host == Reference::DOCKER_HUB { "registry-1.docker.io" } else { &image.host };
        Url::parse(&format!("{scheme}://{host}/v2/{}/{path}", image.path))
            .map_err(|error| Error::unknown(format!("{host}: {error}")))
    }

    async fn request(&self, method: Method, image: &Reference, mut url: Url) -> Result<Response, Error> {
        let (host, home) = (image.host.as_str(), self.url(image, "")?);
        let pause = self.paused.lock().get(host).and_then(|until| until.checked_duration_since(Instant::now()));
        if pause.is_some() {
            return Err(rate_limited(host, pause));
        }
        let (repository, mut logged_in) = ((image.host.clone(), image.path.clone()), false);
        for _ in 0..=MAX_REDIRECTS + 2 {
            let mut request = self.builder(method.clone(), &url, &home)?.header(ACCEPT, ACCEPTED);
            // Blobs often come from a CDN, which must never see the login.
            let at_home = url.origin() == home.origin();
            if let Some(login) = self.logins.lock().get(&repository).filter(|_| at_home) {
                request = request.header(AUTHORIZATION, sensitive(login)?);
            }
            let response = self.send(host, request).await?;
            if let Some(next) = redirect(&url, &response) {
                url = next;
                continue;
            }
            match response.status() {
                status if status.is_success() => return Ok(response),
                // A token may grant nothing, so a second 401 is the answer.
                StatusCode::UNAUTHORIZED if at_home && !logged_in => {
                    let challenge = response
                        .headers()
                        .get_all(WWW_AUTHENTICATE)
                        .iter()
                        .find_map(|value| Challenge::parse(value.to_str().ok()?));
                    let login = self.log_in(image, &home, challenge).await?;
                    self.logins.lock().insert(repository.clone(), login);
                    logged_in = true;
                }
                // Some registries answer a stale token so. Without it, the next try gets a challenge.
                StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN
                    if at_home && !logged_in && self.logins.lock().remove(&repository).is_some() => {}
                StatusCode::NOT_FOUND => return Err(Error::Missing),
                _ => return Err(self.refusal(image, &response)),
            }
        }
        Err(Error::unknown(format!("{host} redirects too often")))
    }

    fn refusal(&self, image: &Reference, response: &Response) -> Error {
        let Reference { host, path, .. } = image;
        match response.status() {
            StatusCode::TOO_MANY_REQUESTS => {
                let pause =
                    header(response, RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
                let pause = pause.map(|pause| pause.min(LONGEST_PAUSE));
                self.paused.lock().extend(pause.map(|pause| (host.clone(), Instant::now() + pause)));
                rate_limited(host, pause)
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => denied(host, path),
            status => Error::unknown(format!("{host} answered {status}")),
        }
    }

    /// Returns a value for `Authorization`.
    async fn log_in(&self, image: &Reference, home: &Url, challenge: Option<Challenge>) -> Result<SecretString, Error> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let Reference { host, path, .. } = image;
        let (realm, service, credentials) =
            match (challenge, credentials(self.args.docker_config.as_deref(), image).await?) {
                (Some(Challenge::Basic), Some(Credentials::Basic(login))) => return Ok(login),
                (Some(Challenge::Bearer { realm, service }), credentials) => (realm, service, credentials),
                _ => return Err(denied(host, path)),
            };
        let realm = Url::parse(&realm).map_err(|_| Error::unknown(format!("{host} names no usable token service")))?;
        let mut url = realm.clone();
        url.query_pairs_mut()
            .append_pair("scope", &format!("repository:{path}:pull"))
            .extend_pairs(service.map(|service| ("service", service)));
        let mut form = url.clone();
        if let Some(Credentials::Identity(token)) = &credentials {
            // The URL only encodes the form; the token goes in the body.
            form.query_pairs_mut().extend_pairs([
                ("grant_type", "refresh_token"),
                ("client_id", "pillion"),
                ("refresh_token", token.expose_secret()),
            ]);
            url = realm.clone();
        }
        let mut redirects = 0..MAX_REDIRECTS;
        let response = loop {
            let request = match credentials.as_ref().filter(|_| url.origin() == realm.origin()) {
                None => self.builder(Method::GET, &url, home)?,
                Some(Credentials::Basic(login)) => {
                    self.builder(Method::GET, &url, home)?.header(AUTHORIZATION, sensitive(login)?)
                }
                Some(Credentials::Identity(_)) => {
                    let body = form.query().unwrap_or_default().to_owned();
                    self.builder(Method::POST, &url, home)?
                        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                        .body(body)
                }
            };
            let response = self.send(host, request).await?;
            match redirect(&url, &response).filter(|_| redirects.next().is_some()) {
                Some(next) => url = next,
                None => break response,
            }
        };
        if !response.status().is_success() {
            return Err(self.refusal(image, &response));
        }
        let grant = serde_json::from_slice::<Grant>(&document(host, response).await?).ok();
        let token = grant
            .and_then(|grant| [grant.token, grant.access_token].into_iter().flatten().find(|token| !token.is_empty()));
        token
            .map(|token| format!("Bearer {token}").into())
            .ok_or_else(|| Error::unknown(format!("the token service of {host} gave no token")))
    }

    async fn send(&self, host: &str, request: RequestBuilder) -> Result<Response, Error> {
        let sent = tokio::time::timeout(TIMEOUT, request.send())
            .await
            .map_err(|_| Error::unknown(format!("{host} timed out")))?;
        sent.map_err(|error| {
            // The CA file may have been replaced since.
            self.clients.lock()[1] = None;
            transport(host, &error)
        })
    }

    fn builder(&self, method: Method, url: &Url, home: &Url) -> Result<RequestBuilder, Error> {
        let secure = url.scheme() == "https";
        if !secure && home.scheme() == "https" && !self.args.plain_http.iter().any(|host| host == url.authority()) {
            return Err(Error::unknown(format!(
                "{} points at {}, which has no TLS",
                home.authority(),
                url.host_str().unwrap_or_default()
            )));
        }
        let slot = &mut self.clients.lock()[usize::from(secure)];
        let client = match slot {
            Some(client) => client,
            None => slot.insert(
                self.client(secure)
                    .map_err(|error| Error::unknown(format!("cannot set up TLS for registries: {error}")))?,
            ),
        };
        Ok(client.request(method, url.clone()))
    }

    fn client(&self, secure: bool) -> Result<Client, Box<dyn std::error::Error>> {
        let mut roots = rustls::RootCertStore::empty();
        if secure {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if let Some(path) = &self.args.registry_ca {
                let own = CertificateDer::pem_file_iter(path)
                    .and_then(Iterator::collect::<Result<Vec<_>, _>>)
                    .unwrap_or_default();
                if roots.add_parsable_certificates(own).0 == 0 {
                    return Err(format!("no certificate can be read from {} (--registry-ca)", path.display()).into());
                }
            }
        }
        let tls = rustls::ClientConfig::builder_with_provider(pillion_tls::provider().into())
            .with_safe_default_protocol_versions()?;
        let builder = Client::builder()
            .tls_backend_preconfigured(tls.with_root_certificates(Arc::new(roots)).with_no_client_auth())
            .user_agent(concat!("pillion/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .read_timeout(Duration::from_secs(30));
        Ok(builder.build()?)
    }
}

fn redirect(from: &Url, response: &Response) -> Option<Url> {
    from.join(header(response, LOCATION).filter(|_| response.status().is_redirection())?).ok()
}

fn denied(host: &str, path: &str) -> Error {
    Error::unknown(format!(
        "{host} refuses access to {path}; check the name, and the credentials in Docker's config.json"
    ))
}

fn sensitive(login: &SecretString) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(login.expose_secret())
        .map_err(|_| Error::unknown("the registry's credentials hold a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

async fn document(host: &str, mut response: Response) -> Result<Vec<u8>, Error> {
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| transport(host, &error))? {
            bytes.extend(chunk);
            if bytes.len() > MAX_DOCUMENT {
                return Err(Error::costly(format!("{host} sent a document of over 4 MiB")));
            }
        }
        Ok(bytes)
    };
    tokio::time::timeout(TIMEOUT, read).await.unwrap_or_else(|_| Err(Error::unknown(format!("{host} timed out"))))
}

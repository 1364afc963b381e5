//! Speaks a registry's HTTP API: logs in, follows redirects, and tells "missing" from "unknown".
//!
//! The `oci-client` crate will not do. It hides `Retry-After` and the status of a 429, follows a free HEAD with a GET
//! even after a 404 or a 429, keeps the first credentials for good, and puts no limit on a manifest's size.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use pillion_schemas::kinds::{Digest, Reference};
use reqwest::header::{self, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::auth::{Credentials, Lookup, look_up};
use crate::cache::DigestCache;
use crate::challenge::Challenge;
use crate::manifest::ACCEPTED;
use crate::refusal;
use crate::settings::RegistryArgs;
use crate::verdict::{Error, Unknown};

const MAX_DOCUMENT: usize = 4 << 20;
const MAX_REFUSAL: usize = 64 << 10;
const DOCUMENT_CACHE: usize = 512 << 10;
const MAX_REDIRECTS: usize = 5;
const MAX_TAG_PAGES: usize = 100;
const MAX_TAGS: usize = 20_000;
/// This deadline applies to a response's head, and again to a document's whole body.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) args: RegistryArgs,
    /// The clients for HTTP and for HTTPS are made at their first use, since loading CAs takes time and memory.
    clients: Mutex<[Option<Client>; 2]>,
    /// Each repository's last login is used until a 401 says that it has expired.
    logins: Mutex<HashMap<(String, String), SecretString>>,
    /// These hosts have said when to come back, and why. Their quota is shared with the nodes' real pulls.
    paused: Mutex<HashMap<String, (Instant, String)>>,
    /// Manifests and configurations are cached, since a retry would repeat a GET that counts against the quota.
    documents: DigestCache<Vec<u8>>,
}

/// One request logs in once at most. This is what it has learnt on the way that bears on a refusal.
#[derive(Default)]
struct Attempt {
    logged_in: bool,
    helper_failure: Option<String>,
    /// These were sent, so a refusal might repeat them.
    secrets: Vec<SecretString>,
}

fn header(response: &Response, name: impl header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn digest_of(bytes: &[u8]) -> Result<Digest, Error> {
    format!("sha256:{}", pillion_sys::sha256(bytes)).parse().map_err(|_| Error::unknown("a digest cannot be made"))
}

/// Reports only the root cause, since the others repeat the URL, whose query may be a signature.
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
        Self { args, documents: DigestCache::new(DOCUMENT_CACHE), ..Self::default() }
    }

    /// Asks what the image's tag points at now. A HEAD does not count against Docker Hub's quota.
    pub(crate) async fn digest(&self, image: &Reference) -> Result<Digest, Error> {
        let url = self.url(image, &format!("manifests/{}", image.version()))?;
        let mut attempt = Attempt::default();
        let head = self.exchange(Method::HEAD, image, url.clone(), &mut attempt).await?;
        if !refusal::is_worth_a_get(head.status(), head.headers()) {
            let head = self.accept(image, head, &attempt).await?;
            if let Some(digest) = image.digest.clone().or_else(|| header(&head, "docker-content-digest")?.parse().ok())
            {
                return Ok(digest);
            }
        }
        let response = self.exchange(Method::GET, image, url, &mut attempt).await?;
        let bytes = read_document(&image.host, self.accept(image, response, &attempt).await?).await?;
        let digest = digest_of(&bytes)?;
        self.documents.insert(&digest, bytes.len(), bytes);
        Ok(image.digest.clone().unwrap_or(digest))
    }

    /// Fetches a manifest or a configuration (`area` is `manifests` or `blobs`), and checks it against its digest.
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
        let bytes = read_document(&image.host, self.get(image, &format!("{area}/{digest}")).await?).await?;
        if digest_of(&bytes)? != *digest {
            return Err(Error::costly(format!("what {} sent for {digest} has another digest", image.host)));
        }
        parse(&self.documents.insert(digest, bytes.len(), bytes))
    }

    pub(crate) async fn get(&self, image: &Reference, path: &str) -> Result<Response, Error> {
        self.get_url(image, self.url(image, path)?).await
    }

    pub(crate) async fn tags(&self, image: &Reference) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        struct Page {
            tags: Option<Vec<String>>,
        }
        let (mut all, mut next) = (Vec::new(), Some(self.url(image, "tags/list")?));
        for _ in 0..MAX_TAG_PAGES {
            let Some(url) = next.take() else { break };
            let response = self.get_url(image, url.clone()).await?;
            next = header(&response, header::LINK)
                .and_then(|link| url.join(link.split_once('<')?.1.split_once('>')?.0).ok());
            let body = read_document(&image.host, response).await?;
            let Ok(Page { tags }) = serde_json::from_slice(&body) else {
                return Err(Error::unknown(format!("{} lists no tags", image.host)));
            };
            // Some repositories have a tag for every commit, so only tags that could hold a version are kept.
            all.extend(tags.into_iter().flatten().filter(|tag| tag.contains('.') && tag.len() <= 128));
            all.truncate(MAX_TAGS);
        }
        Ok(all)
    }

    fn url(&self, image: &Reference, path: &str) -> Result<Url, Error> {
        let scheme = if self.args.plain_http.contains(&image.host) { "http" } else { "https" };
        let host = if image.host == Reference::DOCKER_HUB { "registry-1.docker.io" } else { &image.host };
        Url::parse(&format!("{scheme}://{host}/v2/{}/{path}", image.path))
            .map_err(|error| Error::unknown(format!("{host}: {error}")))
    }

    async fn get_url(&self, image: &Reference, url: Url) -> Result<Response, Error> {
        let mut attempt = Attempt::default();
        let response = self.exchange(Method::GET, image, url, &mut attempt).await?;
        self.accept(image, response, &attempt).await
    }

    /// Logs in and follows redirects as needed, and returns the last response, whatever its status.
    async fn exchange(
        &self,
        method: Method,
        image: &Reference,
        mut url: Url,
        attempt: &mut Attempt,
    ) -> Result<Response, Error> {
        let (host, base) = (image.host.as_str(), self.url(image, "")?);
        if let Some((until, cause)) = self.paused.lock().get(host)
            && let Some(rest) = until.checked_duration_since(Instant::now())
        {
            return Err(Error::Unknown(Unknown { cause: cause.clone(), retry_after: Some(rest), costly: false }));
        }
        let repository = (image.host.clone(), image.path.clone());
        for _ in 0..=MAX_REDIRECTS + 2 {
            let mut request = self.builder(method.clone(), &url, &base)?.header(header::ACCEPT, ACCEPTED);
            // Blobs often come from a CDN, which must never see the login.
            let is_registry = url.origin() == base.origin();
            if let Some(login) = self.logins.lock().get(&repository).filter(|_| is_registry) {
                request = request.header(header::AUTHORIZATION, sensitive(login)?);
                attempt.secrets.extend(secrets_in(login));
            }
            let response = self.send(host, request).await?;
            if let Some(next) = redirect(&url, &response) {
                // The query may be a signature.
                attempt.secrets.extend(next.query().map(SecretString::from));
                url = next;
                continue;
            }
            match response.status() {
                // A token may grant nothing, so a second 401 is the answer.
                StatusCode::UNAUTHORIZED if is_registry && !attempt.logged_in => {
                    let offers = response.headers().get_all(header::WWW_AUTHENTICATE).iter();
                    let challenge = Challenge::best(offers.filter_map(|value| Challenge::parse(value.to_str().ok()?)));
                    let Some(challenge) = challenge else { return Ok(response) };
                    attempt.logged_in = true;
                    let Some(login) = self.log_in(image, &base, challenge, attempt).await? else { return Ok(response) };
                    self.logins.lock().insert(repository.clone(), login);
                }
                // Some registries answer a stale token with these. Without the token, the next try gets a challenge.
                StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN
                    if is_registry && !attempt.logged_in && self.logins.lock().remove(&repository).is_some() => {}
                _ => return Ok(response),
            }
        }
        Err(Error::unknown(format!("{host} redirects too often")))
    }

    async fn accept(&self, image: &Reference, response: Response, attempt: &Attempt) -> Result<Response, Error> {
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => Err(Error::Missing),
            _ => Err(self.refused(image, response, attempt).await),
        }
    }

    /// Describes a refusal, and starts the pause that it asks for.
    async fn refused(&self, image: &Reference, response: Response, attempt: &Attempt) -> Error {
        let status = response.status();
        let retry_after = refusal::pause(status, response.headers(), SystemTime::now());
        let body = read_body(&image.host, response, MAX_REFUSAL).await.ok().flatten().unwrap_or_default();
        let explanation = refusal::explanation(&body, &attempt.secrets);
        let cause = refusal::describe(image, status, explanation, attempt.helper_failure.as_deref());
        if let Some(pause) = retry_after {
            self.paused.lock().insert(image.host.clone(), (Instant::now() + pause, cause.clone()));
        }
        Error::Unknown(Unknown { cause, retry_after, costly: false })
    }

    /// Returns a value for `Authorization`, or nothing if the challenge needs a password and there is none.
    async fn log_in(
        &self,
        image: &Reference,
        base: &Url,
        challenge: Challenge,
        attempt: &mut Attempt,
    ) -> Result<Option<SecretString>, Error> {
        #[derive(Default, Deserialize)]
        struct TokenResponse {
            token: Option<String>,
            access_token: Option<String>,
        }
        let Reference { host, path, .. } = image;
        let Lookup { credentials, helper_failure } = look_up(self.args.docker_config.as_deref(), image).await?;
        attempt.helper_failure = helper_failure;
        attempt.secrets.extend(credentials.iter().flat_map(Credentials::secrets));
        let (realm, service) = match (challenge, &credentials) {
            (Challenge::Basic, Some(Credentials::Basic(login))) => return Ok(Some(login.clone())),
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer { realm, service }, _) => (realm, service),
        };
        let realm = Url::parse(&realm).map_err(|_| Error::unknown(format!("{host} names no usable token service")))?;
        let mut url = realm.clone();
        url.query_pairs_mut().append_pair("scope", &format!("repository:{path}:pull"));
        url.query_pairs_mut().extend_pairs(service.map(|service| ("service", service)));
        let mut form = url.clone();
        if let Some(Credentials::Identity(token)) = &credentials {
            // This URL only encodes the form; the token goes in the body.
            form.query_pairs_mut().extend_pairs([("grant_type", "refresh_token"), ("client_id", "pillion")]);
            form.query_pairs_mut().append_pair("refresh_token", token.expose_secret());
            url = realm.clone();
        }
        let mut redirects = 0..MAX_REDIRECTS;
        let response = loop {
            let request = match credentials.as_ref().filter(|_| url.origin() == realm.origin()) {
                None => self.builder(Method::GET, &url, base)?,
                Some(Credentials::Basic(login)) => {
                    self.builder(Method::GET, &url, base)?.header(header::AUTHORIZATION, sensitive(login)?)
                }
                Some(Credentials::Identity(_)) => self
                    .builder(Method::POST, &url, base)?
                    .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(form.query().unwrap_or_default().to_owned()),
            };
            let response = self.send(host, request).await?;
            match redirect(&url, &response).filter(|_| redirects.next().is_some()) {
                Some(next) => url = next,
                None => break response,
            }
        };
        if !response.status().is_success() {
            return Err(self.refused(image, response, attempt).await);
        }
        let granted: TokenResponse = serde_json::from_slice(&read_document(host, response).await?).unwrap_or_default();
        match [granted.token, granted.access_token].into_iter().flatten().find(|token| !token.is_empty()) {
            Some(token) => Ok(Some(format!("Bearer {token}").into())),
            None => Err(Error::unknown(format!("the token service of {host} gave no token"))),
        }
    }

    async fn send(&self, host: &str, request: RequestBuilder) -> Result<Response, Error> {
        let sent = with_deadline(host, request.send()).await?;
        sent.map_err(|error| {
            // The CA file may have been replaced since.
            self.clients.lock()[1] = None;
            transport(host, &error)
        })
    }

    fn builder(&self, method: Method, url: &Url, base: &Url) -> Result<RequestBuilder, Error> {
        let secure = url.scheme() == "https";
        if !secure && base.scheme() == "https" && !self.args.plain_http.iter().any(|host| host == url.authority()) {
            let (from, to) = (base.authority(), url.host_str().unwrap_or_default());
            return Err(Error::unknown(format!("{from} points at {to}, which has no TLS")));
        }
        let slot = &mut self.clients.lock()[usize::from(secure)];
        let no_tls = |error| Error::unknown(format!("cannot set up TLS for registries: {error}"));
        let client = match slot {
            Some(client) => client,
            None => slot.insert(self.client(secure).map_err(no_tls)?),
        };
        Ok(client.request(method, url.clone()))
    }

    fn client(&self, secure: bool) -> Result<Client, Box<dyn std::error::Error>> {
        let mut roots = rustls::RootCertStore::empty();
        if secure {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if let Some(path) = &self.args.registry_ca {
                let pem = pillion_tls::pem::read_certificates(path)
                    .map_err(|error| format!("cannot read {} (--registry-ca): {error}", path.display()))?;
                let own: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
                let (added, _) = roots.add_parsable_certificates(own.unwrap_or_default());
                if added == 0 {
                    let problem = format!("no certificate can be read from {} (--registry-ca)", path.display());
                    return Err(format!("{problem}; it must be PEM, saved as UTF-8").into());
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
    from.join(header(response, header::LOCATION).filter(|_| response.status().is_redirection())?).ok()
}

/// Returns the forms in which a server could repeat a value of `Authorization`.
fn secrets_in(login: &SecretString) -> Vec<SecretString> {
    match login.expose_secret().strip_prefix("Bearer ") {
        Some(token) => vec![token.into()],
        None => Credentials::Basic(login.clone()).secrets(),
    }
}

fn sensitive(login: &SecretString) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(login.expose_secret())
        .map_err(|_| Error::unknown("the registry's credentials hold a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

async fn read_document(host: &str, response: Response) -> Result<Vec<u8>, Error> {
    let body = read_body(host, response, MAX_DOCUMENT).await?;
    body.ok_or_else(|| Error::costly(format!("{host} sent a document of over 4 MiB")))
}

/// Returns nothing if the body is over the limit.
async fn read_body(host: &str, mut response: Response, limit: usize) -> Result<Option<Vec<u8>>, Error> {
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| transport(host, &error))? {
            bytes.extend(chunk);
            if bytes.len() > limit {
                return Ok(None);
            }
        }
        Ok(Some(bytes))
    };
    with_deadline(host, read).await?
}

async fn with_deadline<T>(host: &str, work: impl Future<Output = T>) -> Result<T, Error> {
    tokio::time::timeout(TIMEOUT, work).await.map_err(|_| Error::unknown(format!("{host} timed out")))
}

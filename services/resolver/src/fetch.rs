//! Fetches what a search turns out to need, once for however many nodes ask.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_oci::{Error, Finding, Inspector, Verdict};
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::ImageResult;
use pillion_schemas::kinds::{Platform, Reference};
use pillion_sys::Locks;
use tokio::time::Instant;

use crate::plan::Seen;
use crate::query::Query;
use crate::search::{Responses, Stop, Tags, search};

/// An image that failed is checked again this soon, since someone may be pushing the fix right now.
const RECHECK_FAILED: Duration = Duration::from_secs(10);

pub(crate) struct Fetcher {
    inspector: Inspector,
    recheck: Duration,
    findings: ResponseCache<Finding>,
    tags: ResponseCache<Arc<BTreeSet<String>>>,
}

impl Fetcher {
    pub(crate) fn new(inspector: Inspector, recheck: Duration) -> Self {
        Self { inspector, recheck, findings: ResponseCache::default(), tags: ResponseCache::default() }
    }

    /// What to read next depends on the responses so far, so the search is run again after each one.
    pub(crate) async fn observe(
        &self,
        query: Query,
        previous: impl Fn() -> Option<ImageResult>,
    ) -> Result<Seen, Fault> {
        let mut responses = Responses::default();
        let search = loop {
            match search(&query, self.inspector.settings(), &responses) {
                Ok(search) => break search,
                Err(Stop::Fault(fault)) => return Err(fault),
                Err(Stop::NeedsTags(repository)) => responses.tags = Some(self.list(&repository).await),
                Err(Stop::NeedsImage(image, platform)) => {
                    let response = self.check(&image, &platform).await;
                    let last_known = self.inspector.last_known(&image, &platform);
                    responses.images.insert(image, (response, last_known));
                }
            }
        };
        let is_incomplete = search.outage.is_some() || search.unlisted.is_some();
        let previous = if is_incomplete { previous() } else { None };
        Ok(Seen { previous: previous.filter(|result| self.still_fits(&query, result)), query, search })
    }

    /// An earlier result fits while it is good on the query's platform, and its name and minor version still apply.
    fn still_fits(&self, query: &Query, result: &ImageResult) -> bool {
        let version = if query.versions.is_empty() { None } else { result.version.as_ref() };
        let is_supported = query.versions.iter().any(|listed| version.is_some_and(|own| listed.same_minor(own)));
        let wanted = query.image(version, self.inspector.settings());
        let (Ok(image), Ok(mut wanted)) = (result.image.parse::<Reference>(), wanted) else { return false };
        let (Some(digest), Some(platform)) = (&image.digest, &query.platform) else { return false };
        wanted.digest.get_or_insert_with(|| digest.clone());
        let is_good = self.inspector.cached_verdict(digest, platform) == Some(Verdict::Good);
        is_good && image == wanted && (is_supported || query.versions.is_empty())
    }

    async fn check(&self, image: &Reference, platform: &Platform) -> Result<Finding, Error> {
        let lifetime = |finding: &Result<Finding, Error>| match finding {
            Ok(Finding { verdict: Verdict::Good, .. }) => self.recheck,
            _ => self.recheck.min(RECHECK_FAILED),
        };
        self.findings.get(format!("{image} {platform}"), || self.inspector.check(image, platform), lifetime).await
    }

    async fn list(&self, repository: &Reference) -> Tags {
        let list = || async { self.inspector.tags(repository).await.map(|tags| Arc::new(tags.into_iter().collect())) };
        self.tags.get(repository.to_string(), list, |_| self.recheck).await
    }
}

/// This cache holds a registry's recent responses. Callers that ask at once share one request.
struct ResponseCache<T> {
    locks: Locks,
    entries: Mutex<HashMap<String, CachedResponse<T>>>,
}

struct CachedResponse<T> {
    response: Result<T, Error>,
    until: Instant,
    failures: u32,
}

impl<T> Default for ResponseCache<T> {
    fn default() -> Self {
        Self { locks: Locks::default(), entries: Mutex::default() }
    }
}

impl<T: Clone> ResponseCache<T> {
    async fn get<F: Future<Output = Result<T, Error>>>(
        &self,
        name: String,
        fetch: impl FnOnce() -> F,
        lifetime: impl Fn(&Result<T, Error>) -> Duration,
    ) -> Result<T, Error> {
        let _lock = self.locks.lock(&name).await;
        let failures = match self.entries.lock().get(&name) {
            Some(known) if Instant::now() < known.until => return known.response.clone(),
            known => known.map_or(0, |known| known.failures),
        };
        // The fetch is boxed, so that the many passes that only wait above do not each carry a download's state.
        let response = Box::pin(fetch()).await;
        let (lifetime, failures) = match &response {
            Err(Error::Unknown(unknown)) => {
                let (first, longest) = if unknown.costly { (2000, 900_000) } else { (200, 15_000) };
                let pause = Duration::from_millis((first << failures.min(16)).min(longest));
                (pause.max(unknown.retry_after.unwrap_or_default()), failures + 1)
            }
            _ => (lifetime(&response), 0),
        };
        let (mut entries, now) = (self.entries.lock(), Instant::now());
        if entries.len() == entries.capacity() {
            entries.retain(|_, known| now < known.until + Duration::from_secs(600));
        }
        entries.insert(name, CachedResponse { response: response.clone(), until: now + lifetime, failures });
        response
    }
}

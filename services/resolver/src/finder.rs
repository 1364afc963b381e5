//! Fetching what the choice turns out to need, once for however many nodes ask.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_oci::{Error, Finding, Inspector, Verdict, Verdicts};
use pillion_schemas::Fault;
use pillion_schemas::kinds::Reference;
use pillion_schemas::kinds::image::ImageResult;
use pillion_sys::Locks;

use crate::choose::{Answer, Chooser, Knowledge, Stop, Tags};
use crate::question::Question;

/// Someone may be pushing the fix right now.
const RECHECK_FAILED: Duration = Duration::from_secs(10);

pub(crate) struct Finder<V> {
    inspector: Inspector<V>,
    recheck: Duration,
    findings: Recent<Finding>,
    tags: Recent<Arc<BTreeSet<String>>>,
}

impl<V: Verdicts> Finder<V> {
    pub(crate) fn new(inspector: Inspector<V>, recheck: Duration) -> Self {
        Self { inspector, recheck, findings: Recent::default(), tags: Recent::default() }
    }

    pub(crate) async fn answer(&self, question: &Question, before: Option<ImageResult>) -> Result<Answer, Fault> {
        let is_good = |before: &ImageResult| {
            let digest = before.image.parse().ok().and_then(|image: Reference| image.digest);
            digest
                .zip(question.platform.as_ref())
                .is_some_and(|(digest, platform)| self.inspector.remembered(&digest, platform) == Some(Verdict::Good))
        };
        let mut knowledge = Knowledge { verified_before: before.filter(is_good), ..Knowledge::default() };
        loop {
            match (Chooser { question, knowledge: &knowledge, registries: self.inspector.settings() }).choose() {
                Ok(answer) => return Ok(answer),
                Err(Stop::Fault(fault)) => return Err(fault),
                Err(Stop::ListTags(repository)) => knowledge.tags = Some(self.list(&repository).await),
                Err(Stop::Check(image)) => {
                    let mut finding = self.check(question, &image).await;
                    // An outage does not mend a broken image, nor break a good one.
                    if let (Err(Error::Unknown(unknown)), Some(platform)) = (&finding, &question.platform)
                        && let Some(last) = self.inspector.last_known(&image, platform)
                    {
                        knowledge.stale = Some(unknown.cause.clone());
                        finding = Ok(last);
                    }
                    knowledge.findings.insert(image, finding);
                }
            }
        }
    }

    async fn check(&self, question: &Question, image: &Reference) -> Result<Finding, Error> {
        let platform = question.platform.as_ref().ok_or(Error::Missing)?;
        let lifetime = |finding: &Result<Finding, Error>| {
            if matches!(finding, Ok(Finding { verdict: Verdict::Good, .. })) {
                self.recheck
            } else {
                self.recheck.min(RECHECK_FAILED)
            }
        };
        self.findings.get(format!("{image} {platform}"), || self.inspector.check(image, platform), lifetime).await
    }

    async fn list(&self, repository: &Reference) -> Tags {
        let list = || async { self.inspector.tags(repository).await.map(|tags| Arc::new(tags.into_iter().collect())) };
        self.tags.get(repository.to_string(), list, |_| self.recheck).await
    }
}

/// A registry's recent answers. Those who ask at once share one request.
struct Recent<T> {
    locks: Locks,
    answers: Mutex<HashMap<String, Remembered<T>>>,
}

struct Remembered<T> {
    answer: Result<T, Error>,
    until: Instant,
    failures: u32,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { locks: Locks::default(), answers: Mutex::default() }
    }
}

impl<T: Clone> Recent<T> {
    async fn get<F: Future<Output = Result<T, Error>>>(
        &self,
        name: String,
        fetch: impl FnOnce() -> F,
        lifetime: impl Fn(&Result<T, Error>) -> Duration,
    ) -> Result<T, Error> {
        let _alone = self.locks.lock(&name).await;
        let failures = match self.answers.lock().get(&name) {
            Some(known) if Instant::now() < known.until => return known.answer.clone(),
            known => known.map_or(0, |known| known.failures),
        };
        // Boxed, so that the thousands who only wait above do not each carry a download's state.
        let answer = Box::pin(fetch()).await;
        let (lifetime, failures) = match &answer {
            Err(Error::Unknown(unknown)) => {
                let (first, longest) = if unknown.costly { (2000, 900_000) } else { (200, 15_000) };
                let pause = Duration::from_millis((first << failures.min(16)).min(longest));
                (pause.max(unknown.retry_after.unwrap_or_default()), failures + 1)
            }
            _ => (lifetime(&answer), 0),
        };
        let (mut answers, now) = (self.answers.lock(), Instant::now());
        if answers.len() == answers.capacity() {
            answers.retain(|_, known| now < known.until + Duration::from_secs(600));
        }
        answers.insert(name, Remembered { answer: answer.clone(), until: now + lifetime, failures });
        answer
    }
}

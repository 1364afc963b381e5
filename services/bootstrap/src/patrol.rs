//! Noticing drift between resyncs, at a cost that hardly grows with the number of proxies.
//!
//! A blocking query for each proxy would take a connection each, of the 200 that the agent allows.
//! So every round looks at all the files, but asks the agent about only a few proxies, in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::{Consul, GrpcEndpoint};
use pillion_runtime::Waker;
use pillion_schemas::Key;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Registration, Xds, XdsAddress};
use pillion_sys::{files, sha256};
use tokio::time::{Instant, MissedTickBehavior};

const ROUND: Duration = Duration::from_secs(2);
const PROXIES_A_ROUND: usize = 8;
/// How many [surveys](crate::survey) the proxies that are at rest get in a round, all together.
const SURVEYS_A_ROUND: usize = 16;

/// It changes when a file is replaced, written, removed, or given another owner or mode.
type Stamps = BTreeMap<PathBuf, Option<(u64, i64, i64)>>;

async fn stamps(paths: BTreeSet<PathBuf>) -> Stamps {
    let stamp = |path: PathBuf| {
        let facts = std::fs::metadata(&path).ok();
        (path, facts.map(|facts| (facts.ino(), facts.ctime(), facts.ctime_nsec())))
    };
    files::blocking(move || Ok(paths.into_iter().map(stamp).collect())).await.unwrap_or_default()
}

#[derive(Clone)]
struct Services {
    /// With the proxy's own token.
    consul: Consul,
    /// By identity.
    digests: Vec<(String, String)>,
}

/// It changes with the registration, with its checks, and with the central configuration that is merged into it.
fn digest(found: &Registration) -> String {
    sha256(format!("{:?}", (&found.fields, &found.checks)).as_bytes())
}

impl Services {
    async fn have_changed(&self) -> bool {
        for (identity, known) in &self.digests {
            let (tenancy, id) = Tenancy::split(identity);
            let found = self.consul.within(&tenancy).service_and_checks(id, id).await;
            if !matches!(found, Ok(Some(found)) if digest(&found) == *known) {
                return true;
            }
        }
        false
    }
}

/// That Consul has let a proxy in.
pub(crate) struct Admission {
    /// A digest of all that it rested on.
    pub(crate) inputs: String,
    pub(crate) xds: Xds,
}

/// What one round of a pass leaves for the next, and for no later one. So a round that fails leaves nothing.
#[derive(Default)]
pub(crate) struct Carried {
    /// By identity.
    pub(crate) just_registered: BTreeSet<String>,
    pub(crate) admission: Option<Admission>,
    /// The agent is slow to describe itself, so it is not asked again after a step. With the spec's `xds_address`.
    pub(crate) route: Option<(Option<XdsAddress>, GrpcEndpoint)>,
}

/// What the last pass saw of one proxy.
struct Post {
    waker: Waker,
    files: Stamps,
    /// `None` while a pass is changing them, or cannot read them and so retries anyway.
    services: Option<Services>,
    settled: bool,
    /// Whether the last survey found nothing to mend or to report.
    is_at_rest: bool,
    carried: Carried,
}

#[derive(Default)]
pub(crate) struct Patrol {
    posts: Mutex<BTreeMap<Key, Post>>,
    /// In this round.
    surveys: AtomicUsize,
}

impl Patrol {
    /// Starts a round of a pass. Call this before reading the files, or a change in between is missed.
    pub(crate) async fn begin(&self, key: &Key, waker: &Waker, paths: BTreeSet<PathBuf>) -> Carried {
        let files = stamps(paths).await;
        let mut posts = self.posts.lock();
        let (settled, is_at_rest, carried) = posts
            .remove(key)
            .map(|last| (last.settled, last.is_at_rest && last.services.is_some(), last.carried))
            .unwrap_or_default();
        let post =
            Post { waker: waker.clone(), files, services: None, settled, is_at_rest, carried: Carried::default() };
        posts.insert(key.clone(), post);
        carried
    }

    pub(crate) fn carry(&self, key: &Key, add: impl FnOnce(&mut Carried)) {
        if let Some(post) = self.posts.lock().get_mut(key) {
            add(&mut post.carried);
        }
    }

    /// For registrations that are as they should be, by identity. `is_alone` says that they share no port.
    pub(crate) fn watch_services(
        &self,
        key: &Key,
        consul: &Consul,
        all: &BTreeMap<String, Registration>,
        is_alone: bool,
    ) {
        if let Some(post) = self.posts.lock().get_mut(key) {
            let digests = all.iter().map(|(identity, found)| (identity.clone(), digest(found))).collect();
            post.services = Some(Services { consul: consul.clone(), digests });
            (post.settled, post.is_at_rest) = (true, is_alone);
        }
    }

    /// A `true` for a proxy that is at rest counts against this round's surveys.
    pub(crate) fn is_due_a_survey(&self, key: &Key) -> bool {
        let is_at_rest = self.posts.lock().get(key).is_some_and(|post| post.is_at_rest);
        !is_at_rest || self.surveys.fetch_add(1, Ordering::Relaxed) < SURVEYS_A_ROUND
    }

    /// Whether this process has seen the proxy's registrations as they should be.
    pub(crate) fn has_settled(&self, key: &Key) -> bool {
        self.posts.lock().get(key).is_some_and(|post| post.settled)
    }

    /// Has the proxy look for everything with its mark. Returns whether there is such a proxy.
    pub(crate) fn unsettle(&self, key: &Key) -> bool {
        let mut posts = self.posts.lock();
        let Some(post) = posts.get_mut(key) else { return false };
        post.settled = false;
        post.waker.wake();
        true
    }

    pub(crate) fn forget(&self, key: &Key) {
        self.posts.lock().remove(key);
    }

    pub(crate) async fn run(&self) -> Infallible {
        // Apart, so that an agent which hangs does not hide a rotated token.
        // But in step: an idle runner spends more on waking up than on looking.
        let first = Instant::now() + ROUND;
        let [mut file_rounds, mut service_rounds] = [(); 2].map(|()| {
            let mut rounds = tokio::time::interval_at(first, ROUND);
            rounds.set_missed_tick_behavior(MissedTickBehavior::Skip);
            rounds
        });
        let files = async {
            loop {
                file_rounds.tick().await;
                self.surveys.store(0, Ordering::Relaxed);
                self.check_files().await;
            }
        };
        let services = async {
            let mut last = None;
            loop {
                service_rounds.tick().await;
                last = self.check_services(last).await;
            }
        };
        tokio::select! {
            never = files => never,
            never = services => never,
        }
    }

    async fn check_files(&self) {
        let paths: BTreeSet<_> = self.posts.lock().values().flat_map(|post| post.files.keys().cloned()).collect();
        if paths.is_empty() {
            return;
        }
        let now = stamps(paths).await;
        for post in self.posts.lock().values_mut() {
            for (path, stamp) in &mut post.files {
                if let Some(new) = now.get(path).filter(|new| *new != stamp) {
                    *stamp = *new;
                    post.waker.wake();
                }
            }
        }
    }

    /// Goes on after the proxy `last`, and returns where it stopped.
    async fn check_services(&self, last: Option<Key>) -> Option<Key> {
        let sample: Vec<_> = {
            let posts = self.posts.lock();
            let later = |(key, _): &(&Key, &Post)| Some(*key) > last.as_ref();
            let in_turn = posts.iter().filter(later).chain(posts.iter().filter(|post| !later(post)));
            let watched =
                in_turn.filter_map(|(key, post)| Some((key.clone(), post.waker.clone(), post.services.clone()?)));
            watched.take(PROXIES_A_ROUND).collect()
        };
        let changed = futures::future::join_all(sample.iter().map(|(_, _, services)| services.have_changed())).await;
        let changed: Vec<_> =
            sample.iter().zip(changed).filter_map(|((_, waker, _), changed)| changed.then_some(waker)).collect();
        // A restarted agent or new proxy-defaults touch most proxies, so the rest need not wait for their turn.
        if changed.len() * 2 >= PROXIES_A_ROUND {
            self.posts.lock().values().for_each(|post| post.waker.wake());
        } else {
            changed.into_iter().for_each(Waker::wake);
        }
        sample.last().map(|(key, ..)| key.clone())
    }
}

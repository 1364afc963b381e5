//! Noticing drift between resyncs, at a cost that hardly grows with the number of proxies.
//!
//! A blocking query for each proxy would take a connection each, of the 200 that the agent allows.
//! So every round looks at all the files, but asks the agent about only a few proxies, in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::{Consul, Registration};
use pillion_runtime::{Waker, files};
use pillion_schemas::Key;
use tokio::time::{Instant, MissedTickBehavior};

const ROUND: Duration = Duration::from_secs(2);
const PROXIES_A_ROUND: usize = 8;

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
    /// By id.
    hashes: Vec<(String, String)>,
}

impl Services {
    async fn have_changed(&self) -> bool {
        for (id, hash) in &self.hashes {
            if !matches!(self.consul.service(id, id).await, Ok(Some(found)) if found.content_hash == *hash) {
                return true;
            }
        }
        false
    }
}

/// What the last pass saw of one proxy.
struct Post {
    waker: Waker,
    files: Stamps,
    /// `None` while a pass is changing them, or cannot read them and so retries anyway.
    services: Option<Services>,
    settled: bool,
}

#[derive(Default)]
pub(crate) struct Patrol(Mutex<BTreeMap<Key, Post>>);

impl Patrol {
    /// Call this before reading the files, or a change in between is missed.
    pub(crate) async fn watch_files(&self, key: &Key, waker: &Waker, paths: BTreeSet<PathBuf>) {
        let (files, settled) = (stamps(paths).await, self.has_settled(key));
        self.0.lock().insert(key.clone(), Post { waker: waker.clone(), files, services: None, settled });
    }

    /// For registrations that are as they should be.
    pub(crate) fn watch_services<'a>(&self, key: &Key, consul: &Consul, all: impl Iterator<Item = &'a Registration>) {
        if let Some(post) = self.0.lock().get_mut(key) {
            let hashes = all.map(|found| (found.id.clone(), found.content_hash.clone())).collect();
            (post.services, post.settled) = (Some(Services { consul: consul.clone(), hashes }), true);
        }
    }

    /// Whether this process has seen the proxy's registrations as they should be.
    pub(crate) fn has_settled(&self, key: &Key) -> bool {
        self.0.lock().get(key).is_some_and(|post| post.settled)
    }

    /// Has the proxy look for everything with its mark. Returns whether there is such a proxy.
    pub(crate) fn unsettle(&self, key: &Key) -> bool {
        let mut posts = self.0.lock();
        let Some(post) = posts.get_mut(key) else { return false };
        post.settled = false;
        post.waker.wake();
        true
    }

    pub(crate) fn forget(&self, key: &Key) {
        self.0.lock().remove(key);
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
        let paths: BTreeSet<_> = self.0.lock().values().flat_map(|post| post.files.keys().cloned()).collect();
        if paths.is_empty() {
            return;
        }
        let now = stamps(paths).await;
        for post in self.0.lock().values_mut() {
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
            let posts = self.0.lock();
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
            self.0.lock().values().for_each(|post| post.waker.wake());
        } else {
            changed.into_iter().for_each(Waker::wake);
        }
        sample.last().map(|(key, ..)| key.clone())
    }
}

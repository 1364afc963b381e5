//! Notices drift between resyncs, at a cost that hardly grows with the number of proxies.
//!
//! A blocking query for each proxy would take a connection each, of the 200 that the agent allows.
//! So every tick looks at all the files, but asks the agent about only a few proxies, in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::Waker;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::Registration;
use pillion_sys::{FileWatcher, files, sha256};
use tokio::time::{Instant, MissedTickBehavior};

use super::seen::Registrations;

const TICK: Duration = Duration::from_secs(2);
const PROXIES_PER_TICK: usize = 8;
/// The idle proxies together may read the agent's [lists](super::listing) this often in one tick.
const LISTINGS_PER_TICK: usize = 16;

type FileStamps = BTreeMap<PathBuf, files::Stamp>;

async fn stamp_files(paths: BTreeSet<PathBuf>) -> FileStamps {
    let stamp = |path: PathBuf| (path.clone(), files::stamp(&path));
    files::blocking(move || Ok(paths.into_iter().map(stamp).collect())).await.unwrap_or_default()
}

/// The digest changes with the registration, with its checks, and with the central configuration merged into it.
fn digest(found: &Registration) -> String {
    sha256(format!("{:?}", (&found.fields, &found.checks)).as_bytes())
}

/// A resource's registrations, and a client with its token.
#[derive(Clone)]
struct WatchedServices {
    consul: Consul,
    services: Vec<WatchedService>,
}

#[derive(Clone)]
struct WatchedService {
    identity: String,
    digest: String,
    critical: Vec<String>,
}

#[derive(PartialEq)]
enum Change {
    Drift,
    /// A check has failed or recovered, which only changes a warning.
    Health,
}

impl WatchedServices {
    async fn change(&self) -> Option<Change> {
        let mut change = None;
        for known in &self.services {
            let (tenancy, id) = Tenancy::split(&known.identity);
            match self.consul.within(&tenancy).service_and_checks(id, id).await {
                Ok(Some(found)) if digest(&found) == known.digest => {
                    change = change.or((found.critical != known.critical).then_some(Change::Health));
                }
                _ => return Some(Change::Drift),
            }
        }
        change
    }
}

/// What the last pass saw of one resource.
struct WatchedProxy {
    waker: Waker,
    files: FileStamps,
    /// No services are watched while a pass is changing them, or cannot read them and so retries anyway.
    services: Option<WatchedServices>,
    /// This process has seen the resource's registrations as they should be.
    has_converged: bool,
    /// The last pass found nothing to repair, and no port conflict to report.
    is_idle: bool,
}

#[derive(Default)]
pub(crate) struct DriftPoller {
    watched: Mutex<BTreeMap<String, WatchedProxy>>,
    listings_this_tick: AtomicUsize,
    watcher: FileWatcher,
}

impl DriftPoller {
    /// Each round of a pass calls this before it reads the files, or a change in between would be missed.
    pub(super) async fn watch_files(&self, resource: &str, waker: &Waker, paths: BTreeSet<PathBuf>) {
        let files = stamp_files(paths).await;
        let mut watched = self.watched.lock();
        let has_converged = watched.get(resource).is_some_and(|last| last.has_converged);
        let is_idle = watched.get(resource).is_some_and(|last| last.is_idle && last.services.is_some());
        let proxy = WatchedProxy { waker: waker.clone(), files, services: None, has_converged, is_idle };
        watched.insert(resource.into(), proxy);
    }

    /// Has the files looked at as soon as this one may have changed, and not only at the next tick.
    pub(super) fn watch_closely(&self, path: &Path) {
        self.watcher.add(path);
    }

    pub(super) fn wake(&self, resource: &str) {
        self.watched.lock().get(resource).inspect(|proxy| proxy.waker.wake());
    }

    /// Starts to watch registrations that are as they should be.
    pub(super) fn watch_services(&self, resource: &str, consul: &Consul, all: &Registrations, is_idle: bool) {
        if let Some(proxy) = self.watched.lock().get_mut(resource) {
            let services = all.iter().map(|(identity, found)| WatchedService {
                identity: identity.clone(),
                digest: digest(found),
                critical: found.critical.clone(),
            });
            proxy.services = Some(WatchedServices { consul: consul.clone(), services: services.collect() });
            proxy.has_converged = true;
            proxy.is_idle = is_idle;
        }
    }

    /// Tells whether a pass may read the agent's lists now. Only an idle proxy uses up a turn, or can be refused one.
    pub(super) fn take_listing_turn(&self, resource: &str) -> bool {
        let is_idle = self.watched.lock().get(resource).is_some_and(|proxy| proxy.is_idle);
        !is_idle || self.listings_this_tick.fetch_add(1, Ordering::Relaxed) < LISTINGS_PER_TICK
    }

    pub(super) fn has_converged(&self, resource: &str) -> bool {
        self.watched.lock().get(resource).is_some_and(|proxy| proxy.has_converged)
    }

    /// Asks for a pass that looks for everything with the resource's mark. Returns false if there is no such resource.
    pub(super) fn request_full_read(&self, resource: &str) -> bool {
        let mut watched = self.watched.lock();
        let Some(proxy) = watched.get_mut(resource) else { return false };
        proxy.has_converged = false;
        proxy.waker.wake();
        true
    }

    pub(super) fn forget(&self, resource: &str) {
        self.watched.lock().remove(resource);
    }

    pub(crate) async fn run(&self) -> Infallible {
        // The two loops are apart, so that an agent which hangs does not hide a rotated token.
        // They tick together, since an idle service spends more on waking up than on looking.
        let first = Instant::now() + TICK;
        let [mut file_ticks, mut service_ticks] = [(); 2].map(|()| {
            let mut ticks = tokio::time::interval_at(first, TICK);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            ticks
        });
        let files = async {
            loop {
                tokio::select! {
                    biased;
                    _ = file_ticks.tick() => self.listings_this_tick.store(0, Ordering::Relaxed),
                    () = self.watcher.changed() => {}
                }
                self.check_files().await;
            }
        };
        let services = async {
            let mut last = String::new();
            loop {
                service_ticks.tick().await;
                last = self.check_services(&last).await;
            }
        };
        tokio::select! {
            biased;
            never = files => never,
            never = services => never,
        }
    }

    async fn check_files(&self) {
        let paths: BTreeSet<_> = self.watched.lock().values().flat_map(|proxy| proxy.files.keys().cloned()).collect();
        if paths.is_empty() {
            return;
        }
        let now = stamp_files(paths).await;
        for proxy in self.watched.lock().values_mut() {
            for (path, stamp) in &mut proxy.files {
                if let Some(new) = now.get(path).filter(|new| *new != stamp) {
                    *stamp = *new;
                    proxy.waker.wake();
                }
            }
        }
    }

    /// Checks the next few resources after the one named `last`, and returns the name at which it stopped.
    async fn check_services(&self, last: &str) -> String {
        let sample: Vec<_> = {
            let watched = self.watched.lock();
            let (later, earlier): (Vec<_>, Vec<_>) = watched.iter().partition(|(name, _)| name.as_str() > last);
            let in_turn = later.into_iter().chain(earlier);
            let sample =
                in_turn.filter_map(|(name, one)| Some((name.clone(), one.waker.clone(), one.services.clone()?)));
            sample.take(PROXIES_PER_TICK).collect()
        };
        let checks = sample.iter().map(async |(_, waker, services)| Some((waker, services.change().await?)));
        let changed = Vec::from_iter(futures::future::join_all(checks).await.into_iter().flatten());
        // A restarted agent or new proxy-defaults touch most proxies, so the rest need not wait for their turn.
        if changed.iter().filter(|(_, change)| *change == Change::Drift).count() * 2 >= PROXIES_PER_TICK {
            self.watched.lock().values().for_each(|proxy| proxy.waker.wake());
        } else {
            changed.into_iter().for_each(|(waker, _)| waker.wake());
        }
        sample.last().map(|(name, ..)| name.clone()).unwrap_or_default()
    }
}

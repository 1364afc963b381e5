//! What `run` asks of the source of its bootstrap, and the loop that follows that source while Envoy runs.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pillion_envoy::relay::{Credentials, Relay, State};
use pillion_sys::FileWatcher;
use pillion_sys::files::{Stamp, stamp};
use tokio::time::{Instant, MissedTickBehavior};

use super::health::Health;
use crate::standalone::CommandError;

const TICK: Duration = Duration::from_secs(2);

pub(super) trait Source {
    type Credentials: Credentials;

    fn credentials(&self) -> Arc<Self::Credentials>;

    /// Lists the files that the credentials are read from.
    fn files(&self) -> Vec<PathBuf>;

    /// Takes up the current credentials, and returns the bootstrap. If it fails, those in use stay so.
    async fn refresh(&mut self) -> Result<String, CommandError>;

    /// Fails if the last refresh no longer holds, so that changes would not reach Envoy, or requests its service.
    async fn check(&mut self) -> Result<(), CommandError> {
        Ok(())
    }

    /// Tells whether it is time for a refresh although nothing has changed.
    fn is_due(&self) -> bool {
        false
    }

    /// Gives what is added to the line that says that Envoy has failed.
    fn advice(&self) -> Option<&'static str> {
        None
    }

    async fn deregister(&mut self) -> Result<(), CommandError> {
        Ok(())
    }

    async fn log_out(&mut self) -> Result<(), CommandError> {
        Ok(())
    }
}

pub(super) struct Follower<'a, S> {
    source: &'a mut S,
    health: &'a Health,
    /// The files were like this before the last refresh read them.
    stamps: BTreeMap<PathBuf, Stamp>,
}

impl<'a, S: Source> Follower<'a, S> {
    pub(super) fn new(source: &'a mut S, health: &'a Health) -> Self {
        Self { source, health, stamps: BTreeMap::new() }
    }

    fn current_stamps(&self) -> BTreeMap<PathBuf, Stamp> {
        self.source.files().into_iter().map(|path| (path.clone(), stamp(&path))).collect()
    }

    pub(super) async fn refresh(&mut self) -> Result<String, CommandError> {
        self.stamps = self.current_stamps();
        let refreshed = self.source.refresh().await;
        self.health.refreshed(refreshed.as_ref().err());
        refreshed
    }

    /// Refreshes when a file changes, when the relay runs into trouble, and at each tick that finds something amiss.
    pub(super) async fn follow(&mut self, relay: &Relay<S::Credentials>) -> Infallible {
        let (watcher, mut reports) = (FileWatcher::default(), relay.reports());
        let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut has_failed = false;
        loop {
            self.stamps.keys().for_each(|path| watcher.add(path));
            let is_needed = self.stamps != self.current_stamps()
                || tokio::select! {
                    () = watcher.changed() => false,
                    Ok(()) = reports.changed() => matches!(reports.borrow().state, State::Failing(_) | State::Silent(_)),
                    _ = ticks.tick() => {
                        let checked = self.source.check().await;
                        self.health.checked(checked.as_ref().err());
                        checked.is_err() || has_failed || self.source.is_due()
                    }
                };
            if is_needed {
                has_failed = self.refresh().await.is_err();
                if !has_failed {
                    relay.renew();
                    tracing::info!("the current token and certificates are in use");
                }
            }
        }
    }
}

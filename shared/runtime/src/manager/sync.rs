//! Keeping a manager in step with the bus: load the tables, read a snapshot, follow changes, and start over on any
//! doubt.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{LocalBoxFuture, select_all};
use pillion_bus::{Consumer, Error, Event, Watch};
use tokio::time::Instant;

use super::{Manager, Subscription};
use crate::engine::WatchEvent;
use crate::names;
use crate::queue::backoff;
use crate::store::Table;

/// The buckets are checked this often for having been made anew or put back, when nothing suggests it.
const CHECK_BUCKETS: Duration = Duration::from_secs(30);
/// A finished name stays in memory for one or two resyncs, and no less than this.
const SHORTEST_MEMORY: Duration = Duration::from_secs(5);

impl Manager {
    /// Runs `attempt` again and again, each time on one unbroken connection.
    pub(super) async fn retry_per_connection(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<Infallible, Error>,
    ) -> Infallible {
        let (mut failures, mut rng) = (0, self.runtime.random.fork());
        loop {
            let mut session = self.runtime.bus.session().await;
            let began = Instant::now();
            let Err(error) = tokio::select! {
                biased;
                () = session.ended() => Err(Error::Disconnected),
                ended = attempt() => ended,
            };
            self.is_synced.send_replace(false);
            self.subscriptions.iter().for_each(|subscription| (subscription.take)(WatchEvent::Broken));
            self.runtime.metrics.set_active(&self.scope, false);
            if self.runtime.health.set(&self.scope, Some(error.to_string())) {
                tracing::warn!(scope = self.scope, "{error}; trying again");
            }
            failures = if began.elapsed() > Duration::from_secs(10) { 1 } else { (failures + 1).min(6) };
            tokio::time::sleep(backoff(failures, &mut rng)).await;
        }
    }

    pub(super) async fn load_tables(&self) -> Result<(), Error> {
        let load =
            async |table: &Arc<Table>| table.load(&names::table(self.runtime.name, &self.scope, &table.filter)).await;
        futures::future::join_all(self.tables.iter().map(load)).await.into_iter().collect()
    }

    /// Loads what is stored, then reads every desired message there is.
    pub(super) async fn catch_up(&self) -> Result<Vec<Watch>, Error> {
        self.load_tables().await?;
        let mut watches = Vec::new();
        for Subscription { stream, filter, consumer, take } in &self.subscriptions {
            take(WatchEvent::Begun(self.runtime.bus.ensure(*stream).await?));
            let mut watch = self.runtime.bus.watch(*stream, filter, Consumer::Named(consumer)).await?;
            while let Event::Stored(message) = watch.next().await? {
                take(WatchEvent::Message(message));
            }
            take(WatchEvent::CaughtUp);
            watches.push(watch);
        }
        self.runtime.health.set(&self.scope, None);
        self.runtime.metrics.set_active(&self.scope, true);
        tracing::info!(scope = self.scope, "serving");
        Ok(watches)
    }

    /// Passes on new messages until a watch breaks or a bucket is replaced.
    pub(super) async fn follow(&self, watches: Vec<Watch>) -> Result<Infallible, Error> {
        let mut tasks: Vec<LocalBoxFuture<'_, Result<Infallible, Error>>> = vec![
            Box::pin(self.check_buckets()),
            Box::pin(self.evict_finished_names()),
            Box::pin(self.await_first_passes()),
        ];
        for (subscription, mut watch) in self.subscriptions.iter().zip(watches) {
            tasks.push(Box::pin(async move {
                loop {
                    if let Event::Stored(message) = watch.next().await? {
                        (subscription.take)(WatchEvent::Message(message));
                    }
                }
            }));
        }
        select_all(tasks).await.0
    }

    async fn check_buckets(&self) -> Result<Infallible, Error> {
        loop {
            let _ = tokio::time::timeout(CHECK_BUCKETS, self.recheck.notified()).await;
            // An unanswered question proves nothing, and is asked again.
            if self.tables.iter().any(|table| table.is_suspect()) || self.outlived_a_bucket().await.unwrap_or(false) {
                return Err(Error::WatchBroken("a bucket was removed, or has gone back"));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub(super) async fn outlived_a_bucket(&self) -> Result<bool, Error> {
        for table in &self.tables {
            if table.outlived_its_bucket().await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn evict_finished_names(&self) -> Result<Infallible, Error> {
        loop {
            tokio::time::sleep(self.runtime.resync.max(SHORTEST_MEMORY)).await;
            let mut count = 0;
            for table in &self.tables {
                // While its record cannot be removed, only the `deleted` status says that a tombstone is finished.
                let others = || self.tables.iter().filter(|other| !Arc::ptr_eq(other, table));
                count += table.evict(|key| others().any(|other| other.get(key).is_some()));
            }
            if count > 0 {
                tracing::debug!(count, "forgot names that are over");
            }
        }
    }

    pub(super) async fn drive(&self) -> Infallible {
        let background_tasks = futures::future::join_all(self.background_tasks.iter().map(|task| task()));
        futures::join!(
            background_tasks,
            futures::future::join_all(self.engines.iter().map(|engine| engine.clone().drive()))
        );
        std::future::pending().await
    }
}

//! The work queue runs the passes that the schedule calls for: one for each resource at a time, and many at once.

mod schedule;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use pillion_schemas::State;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::Instant;

use schedule::{Lane, Schedule, Transition};
pub(crate) use schedule::{Requeue, Resync, backoff};
pub use waiters::{Waiters, Waker};

/// This many quick passes may run at once in each lane. A slow one gives up its permit.
const PERMITS: usize = 64;

#[derive(Default)]
pub(crate) struct WorkQueue {
    schedule: Mutex<Schedule>,
    changed: Notify,
}

/// One pass that is due, with the permit to run it.
pub(crate) struct WorkItem {
    pub(crate) id: Arc<str>,
    pub(crate) failing_for: Duration,
    pub(crate) permit: OwnedSemaphorePermit,
}

impl WorkQueue {
    pub(crate) fn wake(&self, id: &Arc<str>) {
        self.schedule.lock().request(id, Lane::Woken, Instant::now());
        self.changed.notify_one();
    }

    pub(crate) fn force_backoff(&self, id: &str) {
        self.schedule.lock().force_backoff(id);
    }

    /// Wakes a resource that has a new message, and so starts with no failures.
    pub(crate) fn wake_for_message(&self, id: &Arc<str>) {
        self.schedule.lock().reset_backoff(id);
        self.wake(id);
    }

    pub(crate) fn resync(&self, ids: impl Iterator<Item = Arc<str>>) {
        let (mut schedule, now) = (self.schedule.lock(), Instant::now());
        schedule.make_room_for(ids.size_hint().1.unwrap_or_default());
        ids.for_each(|id| schedule.resync(&id, now));
        self.changed.notify_one();
    }

    pub(crate) fn is_resyncing(&self) -> bool {
        self.schedule.lock().is_resyncing()
    }

    /// Runs until dropped, which cuts off the passes under way and empties the schedule.
    pub(crate) async fn drive<F>(
        &self,
        resync: Resync,
        mut rng: Rng,
        gauge: impl Fn(State) -> Gauge,
        pass: impl Fn(WorkItem) -> F,
    ) where
        F: Future<Output = Requeue> + Send + 'static,
    {
        let _reset = Reset { queue: self, gauge: &gauge };
        let (woken, timed) = (Arc::new(Semaphore::new(PERMITS)), Arc::new(Semaphore::new(PERMITS)));
        let mut passes = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(joined) = passes.join_next() => {
                    let (id, requeue) = match joined {
                        Ok(ended) => ended,
                        Err(error) => std::panic::resume_unwind(error.into_panic()),
                    };
                    let transition = self.schedule.lock().finish(&id, requeue, resync, Instant::now(), &mut rng);
                    count(transition, &gauge);
                }
                item = async {
                    tokio::select! {
                        biased;
                        item = self.next_item(Lane::Woken, &woken) => item,
                        item = self.next_item(Lane::Timed, &timed) => item,
                    }
                } => {
                    if let Some(item) = item {
                        // The pass is boxed, since it is large and spawning moves it several times.
                        let (id, pass) = (item.id.clone(), Box::pin(pass(item)));
                        passes.spawn(async move { (id, pass.await) });
                    }
                }
                () = self.changed.notified() => {}
            }
        }
    }

    async fn next_item(&self, lane: Lane, permits: &Arc<Semaphore>) -> Option<WorkItem> {
        let now = Instant::now();
        let due = self.schedule.lock().due(lane, now);
        match due {
            None => std::future::pending().await,
            // A timer rounds up to the next millisecond, which is longer than a quick pass takes.
            Some(due) if due <= now => {}
            Some(due) => tokio::time::sleep_until(due).await,
        }
        let permit = permits.clone().acquire_owned().await.ok()?;
        let (id, failing_for) = self.schedule.lock().start(lane, Instant::now())?;
        Some(WorkItem { id, failing_for, permit })
    }
}

fn count(Transition { from, to }: Transition, gauge: impl Fn(State) -> Gauge) {
    if from == to {
        return;
    }
    if let Some(state) = from {
        gauge(state).dec();
    }
    if let Some(state) = to {
        gauge(state).inc();
    }
}

struct Reset<'a, G: Fn(State) -> Gauge> {
    queue: &'a WorkQueue,
    gauge: &'a G,
}

impl<G: Fn(State) -> Gauge> Drop for Reset<'_, G> {
    fn drop(&mut self) {
        for state in std::mem::take(&mut *self.queue.schedule.lock()).states() {
            (self.gauge)(state).dec();
        }
    }
}

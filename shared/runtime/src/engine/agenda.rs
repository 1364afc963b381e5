//! Runs the passes that the schedule calls for: one for each resource at a time, many at once.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_schemas::State;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::schedule::{Ending, Lane, Schedule};

/// Quick passes that may run at once in each lane. A slow one gives up its seat.
const SEATS: usize = 64;

#[derive(Default)]
pub(crate) struct Agenda {
    schedule: Mutex<Schedule>,
    changed: Notify,
}

/// Leave to run one pass.
pub(super) struct Turn {
    pub(super) id: Arc<str>,
    pub(super) failing_for: Duration,
    pub(super) seat: OwnedSemaphorePermit,
}

impl Agenda {
    pub(crate) fn wake(&self, id: &Arc<str>) {
        self.schedule.lock().request(id, Lane::Woken, Instant::now());
        self.changed.notify_one();
    }

    pub(crate) fn hurry(&self, id: &str) {
        self.schedule.lock().hurry(id);
    }

    /// Like `wake`, for a new message.
    pub(super) fn announce(&self, id: &Arc<str>) {
        self.schedule.lock().forgive(id);
        self.wake(id);
    }

    pub(super) fn resync(&self, ids: impl Iterator<Item = Arc<str>>) {
        let (mut schedule, now) = (self.schedule.lock(), Instant::now());
        ids.for_each(|id| schedule.resync(&id, now));
        self.changed.notify_one();
    }

    pub(super) fn is_resyncing(&self) -> bool {
        self.schedule.lock().is_resyncing()
    }

    /// Runs until dropped, which cuts off the passes under way and empties the schedule.
    pub(super) async fn drive<F>(&self, resync: Duration, gauge: impl Fn(State) -> Gauge, pass: impl Fn(Turn) -> F)
    where
        F: Future<Output = Ending> + Send + 'static,
    {
        let _reset = Reset { agenda: self, gauge: &gauge };
        let (woken, timed) = (Arc::new(Semaphore::new(SEATS)), Arc::new(Semaphore::new(SEATS)));
        let mut passes = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(joined) = passes.join_next() => {
                    let (id, ending) = match joined {
                        Ok(ended) => ended,
                        Err(error) => std::panic::resume_unwind(error.into_panic()),
                    };
                    let [before, after] = self.schedule.lock().finish(&id, ending, resync, Instant::now());
                    if before != after {
                        before.map(|state| gauge(state).dec());
                        after.map(|state| gauge(state).inc());
                    }
                }
                turn = async {
                    tokio::select! {
                        biased;
                        turn = self.turn(Lane::Woken, &woken) => turn,
                        turn = self.turn(Lane::Timed, &timed) => turn,
                    }
                } => {
                    if let Some(turn) = turn {
                        let (id, pass) = (turn.id.clone(), pass(turn));
                        passes.spawn(async move { (id, pass.await) });
                    }
                }
                () = self.changed.notified() => {}
            }
        }
    }

    async fn turn(&self, lane: Lane, seats: &Arc<Semaphore>) -> Option<Turn> {
        let now = Instant::now();
        let due = self.schedule.lock().due(lane, now);
        match due {
            None => std::future::pending().await,
            // A timer rounds up to the next millisecond, which is longer than a quick pass takes.
            Some(due) if due <= now => {}
            Some(due) => tokio::time::sleep_until(due).await,
        }
        let seat = seats.clone().acquire_owned().await.ok()?;
        let (id, failing_for) = self.schedule.lock().start(lane, Instant::now())?;
        Some(Turn { id, failing_for, seat })
    }
}

struct Reset<'a, G: Fn(State) -> Gauge> {
    agenda: &'a Agenda,
    gauge: &'a G,
}

impl<G: Fn(State) -> Gauge> Drop for Reset<'_, G> {
    fn drop(&mut self) {
        for state in std::mem::take(&mut *self.agenda.schedule.lock()).states() {
            (self.gauge)(state).dec();
        }
    }
}

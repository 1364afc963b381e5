//! One installation: the bus, a scenario's world, and its services' processes.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use futures::StreamExt;
use parking_lot::Mutex;
use pillion_bus::Stream;
use pillion_bus::fake::{FakeClient, FakeServer};
use pillion_runtime::{Clock, Environment, Random, Runtime};
use pillion_schemas::Status;
use pillion_sys::Secrets;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep};

use crate::ledger::Ledger;
use crate::scenarios::{Scenario, ScenarioName, Stage};
use crate::trace::Trace;

pub(crate) const RESYNC: Duration = Duration::from_secs(30);
/// By then all the tasks of a process that was killed have been dropped, and its state directory is free.
const START: Duration = Duration::from_millis(1);

/// Dropping a running process kills it.
pub(crate) struct Running {
    pub(crate) connection: Arc<FakeClient>,
    task: AbortHandle,
}

impl Running {
    pub(crate) fn has_exited(&self) -> bool {
        self.task.is_finished()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
        self.connection.disconnect();
    }
}

pub(crate) struct Site {
    pub(crate) server: FakeServer,
    pub(crate) stage: Stage,
    pub(crate) scenario: Rc<dyn Scenario>,
    /// This has a place for each of the scenario's processes.
    pub(crate) running: Vec<Option<Running>>,
    true_clock: Clock,
    rng: Rng,
}

impl Site {
    pub(crate) async fn start(name: ScenarioName, directory: &Path, rng: Rng) -> Self {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        let (server, trace) = (FakeServer::start(now), Trace::start());
        let ledger = Arc::new(Mutex::new(Ledger::new(trace.clone(), name.keys_in_ledger())));
        let stage = Stage { bus: server.connect().bus(), trace, ledger, directory: directory.into() };
        let _ = stage.bus.ensure(Stream::Desired).await;
        let scenario = name.set_up(stage.clone());
        spawn_local(follow_statuses(stage.clone(), scenario.clone()));
        let running = Vec::from_iter(scenario.processes().iter().map(|_| None));
        let mut site =
            Self { server, stage, scenario, running, true_clock: Clock::Simulated(now, Instant::now()), rng };
        (0..site.running.len()).for_each(|index| site.start_process(index));
        site
    }

    /// Each start has a clock of its own, which is up to an hour off.
    pub(crate) fn start_process(&mut self, index: usize) {
        let (process, connection) = (self.scenario.processes()[index], self.server.connect());
        connection.link().latency = Duration::from_millis(self.rng.u64(1..=4));
        let now = self.true_clock.now() - Duration::from_secs(3600) + Duration::from_secs(self.rng.u64(..7200));
        let (clock, random) = (Clock::Simulated(now, Instant::now()), Random::with_seed(self.rng.u64(..)));
        let environment = Environment { bus: connection.bus(), clock, random };
        let runtime = Runtime::new(process.service, environment, RESYNC, Secrets::new(None));
        let (serve, trace) = (self.scenario.serve(process, runtime, connection.clone()), self.stage.trace.clone());
        let task = spawn_local(async move {
            sleep(START).await;
            let ended = format!("{:?}", serve.await.map_err(|error| error.to_string()));
            trace.require(ended.contains("no storage space"), || format!("{process} has exited: {ended}"));
        });
        self.running[index] = Some(Running { connection, task: task.abort_handle() });
    }
}

async fn follow_statuses(Stage { bus, trace, ledger, directory }: Stage, scenario: Rc<dyn Scenario>) {
    let Ok(mut bodies) = bus.status_changes(">").await else { return };
    while let Some(body) = bodies.next().await {
        let Ok(status) = serde_json::from_slice::<Status>(&body) else { continue };
        let (key, reason) = (status.key(), status.in_force().fault().or(status.message.clone()).unwrap_or_default());
        let reason = reason.replace(&*directory.to_string_lossy(), "");
        let rewound = if status.is_rewound() { " Rewound" } else { "" };
        trace.note(format_args!("status: {key} #{} {}{rewound} {reason}", status.generation % 1000, status.state));
        ledger.lock().check_status(&status);
        scenario.note_status(&status);
    }
}

//! A fake server, a world of lamps, a publisher, and any number of replicas.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use pillion_bus::fake::{FakeClient, FakeServer};
use pillion_bus::{Bus, Stream};
use pillion_runtime::{Clock, Environment, Manager, Random, Runtime, Selector};
use pillion_schemas::{State, Status};
use pillion_sys::Secrets;
use serde_json::{Value, json};
use tokio::task::{JoinHandle, LocalSet};
use tokio::time::Instant;

use crate::lamp::{Lamp, Switch, World};

pub(crate) const RESYNC: Duration = Duration::from_secs(60);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) struct Harness {
    pub(crate) server: FakeServer,
    pub(crate) bus: Bus,
    pub(crate) clock: Clock,
    random: Random,
    world: Arc<Mutex<World>>,
}

/// Dropping a replica kills it.
pub(crate) struct Replica {
    pub(crate) connection: Arc<FakeClient>,
    runtime: Runtime,
    task: JoinHandle<anyhow::Result<()>>,
}

impl Replica {
    /// Stops it as SIGTERM does.
    pub(crate) async fn stop(self) {
        self.task.abort();
        self.runtime.stop().await;
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(crate) fn run<T>(test: impl AsyncFnOnce(&Harness) -> T) -> T {
    run_with_seed(1, test)
}

pub(crate) fn run_with_seed<T>(seed: u64, test: impl AsyncFnOnce(&Harness) -> T) -> T {
    let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&executor, async {
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        let server = FakeServer::start(start);
        let bus = server.connect().bus();
        bus.ensure(Stream::Desired).await.unwrap();
        let (clock, random) = (Clock::Simulated(start, Instant::now()), Random::with_seed(seed));
        test(&Harness { server, bus, clock, random, world: Arc::default() }).await
    })
}

impl Harness {
    pub(crate) fn start(&self, replica: &'static str) -> Replica {
        self.start_with(replica, |runtime| runtime.cluster_manager("hall"))
    }

    pub(crate) fn start_with(&self, replica: &'static str, manager: impl FnOnce(&Runtime) -> Manager) -> Replica {
        let connection = self.server.connect();
        let environment = Environment { bus: connection.bus(), clock: self.clock, random: self.random.clone() };
        let runtime = Runtime::new("lamps", environment, RESYNC, Secrets::new(None));
        let mut manager = manager(&runtime);
        let lamps = manager.resources::<Lamp>(&Selector::All).unwrap();
        manager.reconcile(lamps, Switch { replica, world: self.world.clone() });
        Replica { connection, runtime, task: tokio::task::spawn_local(manager.run()) }
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    pub(crate) fn colour(&self, name: &str) -> Option<String> {
        self.world().colours.get(name).cloned()
    }

    /// Returns the message's generation.
    pub(crate) async fn send(&self, name: &str, message: Value) -> u64 {
        self.bus.write(Stream::Desired, &key(name), message.to_string().into(), None).await.unwrap()
    }

    pub(crate) async fn set(&self, name: &str, colour: &str) -> u64 {
        self.send(name, json!({"spec": {"colour": colour}})).await
    }

    /// Sets a colour, and waits until that message is `ready`.
    pub(crate) async fn settle(&self, name: &str, colour: &str) -> Status {
        let generation = self.set(name, colour).await;
        self.status_where(name, |status| status.generation == generation && status.state == State::Ready).await
    }

    pub(crate) async fn status(&self, name: &str) -> Option<Status> {
        let body = self.bus.read(Stream::Status, &key(name)).await.ok()??.body?;
        Some(serde_json::from_slice(&body).unwrap())
    }

    pub(crate) async fn in_state(&self, name: &str, state: State) -> Status {
        self.status_where(name, |status| status.state == state).await
    }

    pub(crate) async fn status_where(&self, name: &str, holds: impl Fn(&Status) -> bool) -> Status {
        until(async || self.status(name).await.is_some_and(|status| holds(&status))).await;
        self.status(name).await.unwrap()
    }

    pub(crate) async fn has_record(&self, name: &str) -> bool {
        matches!(self.bus.read(Stream::State, &key(name)).await, Ok(Some(stored)) if stored.body.is_some())
    }

    pub(crate) async fn last_sequence(&self, stream: Stream) -> u64 {
        self.bus.incarnation(stream).await.unwrap().last_sequence
    }
}

fn key(name: &str) -> String {
    format!("lamp.hall.{name}")
}

/// Waits for a condition, and returns how long that took on the paused clock.
pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) -> Duration {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < 5 * RESYNC, "the condition never held");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    began.elapsed()
}

//! One installation: the bus, the world, two replicas of each service, and the nodes' agents.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use futures::StreamExt;
use parking_lot::Mutex;
use pillion_bus::fake::{FakeClient, FakeServer};
use pillion_bus::{Bus, Provider, Stream};
use pillion_runtime::{Clock, Environment, ROLLOUT, Random, Runtime, Selector};
use pillion_schemas::kinds::image::Image;
use pillion_schemas::{State, Status};
use pillion_sys::Secrets;
use serde_json::json;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep};

use crate::trace::Trace;
use crate::world::{DIRECT, Keeper, World};

pub(crate) const RESYNC: Duration = Duration::from_secs(30);
pub(crate) const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
pub(crate) const BATCH: usize = 2;
const KEEPER: &str = "keeper";
const REPLICAS: [&str; 4] = [KEEPER, KEEPER, ROLLOUT, ROLLOUT];

/// Dropping a replica kills it.
pub(crate) struct Replica {
    pub(crate) connection: Arc<FakeClient>,
    task: AbortHandle,
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.task.abort();
        self.connection.disconnect();
    }
}

pub(crate) struct Site {
    pub(crate) server: FakeServer,
    /// The publisher and the agents have a link with no faults.
    pub(crate) bus: Bus,
    pub(crate) world: Arc<Mutex<World>>,
    pub(crate) trace: Trace,
    pub(crate) replicas: [Option<Replica>; REPLICAS.len()],
    pub(crate) true_clock: Clock,
    rng: Rng,
}

impl Site {
    pub(crate) async fn start(rng: Rng) -> Self {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        let (server, trace) = (FakeServer::start(now), Trace::start());
        let (bus, world) = (server.connect().bus(), Arc::new(Mutex::new(World::new(trace.clone()))));
        let true_clock = Clock::Simulated(now, Instant::now());
        let mut site = Self { server, bus, world, trace, replicas: Default::default(), true_clock, rng };
        let _ = site.bus.ensure(Stream::Desired).await;
        spawn_local(run_agents(site.bus.clone()));
        spawn_local(check_statuses(site.bus.clone(), site.world.clone(), site.trace.clone()));
        (0..REPLICAS.len()).for_each(|replica| site.start_replica(replica));
        site
    }

    pub(crate) fn name_of(replica: usize) -> String {
        format!("{}-{}", REPLICAS[replica], replica % 2 + 1)
    }

    /// Each start has a clock of its own, which is up to an hour off.
    pub(crate) fn start_replica(&mut self, replica: usize) {
        let connection = self.server.connect();
        connection.link().latency = Duration::from_millis(self.rng.u64(1..=4));
        let now = self.true_clock.now() - Duration::from_secs(3600) + Duration::from_secs(self.rng.u64(..7200));
        let (clock, random) = (Clock::Simulated(now, Instant::now()), Random::with_seed(self.rng.u64(..)));
        let environment = Environment { bus: connection.bus(), clock, random };
        let runtime = Runtime::new(REPLICAS[replica], environment, RESYNC, Secrets::new(None));
        let (world, trace, own_connection) = (self.world.clone(), self.trace.clone(), connection.clone());
        let task = spawn_local(async move {
            let ended = match REPLICAS[replica] {
                ROLLOUT => pillion_rollout::serve(&runtime).await,
                _ => serve_images(&runtime, world, own_connection).await,
            };
            trace.require(false, || format!("{} has ended: {ended:?}", Self::name_of(replica)));
        });
        self.replicas[replica] = Some(Replica { connection, task: task.abort_handle() });
    }
}

async fn serve_images(runtime: &Runtime, world: Arc<Mutex<World>>, connection: Arc<FakeClient>) -> anyhow::Result<()> {
    let mut manager = runtime.cluster_manager("all");
    let images = manager.resources::<Image>(&Selector::All)?;
    manager.reconcile(images.clone(), Keeper { world, images, connection });
    manager.run().await
}

/// Fake agents answer pings, and write their statuses back when NATS has lost them.
async fn run_agents(bus: Bus) {
    let mut announcements = Vec::new();
    for node in NODES {
        let [service, version, instance, kind, scope] = ["pillion-node", "0.1.0", node, "node", node].map(String::from);
        let provider = Provider { service, version, instance, kind, scope, name_prefix: None, is_standing_by: false };
        announcements.push(bus.announce(provider).await);
    }
    let facts = json!({
        "platform": "linux/arm64", "cpu": {"cores": 1, "source": "detected"}, "memory": {"total_bytes": 1},
        "networks": {}, "meta": {}, "status": "ready", "eligible": true,
    });
    loop {
        for node in NODES {
            let key = format!("node.{node}.agent");
            if let Ok(None) = bus.read(Stream::Status, &key).await {
                let status = json!({
                    "format": 1, "kind": "node", "scope": node, "name": "agent", "generation": 0, "state": "ready",
                    "since": "2001-01-01T00:00:00Z", "result": facts,
                });
                let _ = bus.write(Stream::Status, &key, status.to_string().into(), None).await;
            }
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// Traces each status, and checks that a `ready` speaks of something that the world has held.
async fn check_statuses(bus: Bus, world: Arc<Mutex<World>>, trace: Trace) {
    let Ok(mut bodies) = bus.status_changes(">").await else { return };
    while let Some(body) = bodies.next().await {
        let Ok(status) = serde_json::from_slice::<Status>(&body) else { continue };
        let (key, reason) = (status.key(), status.in_force().fault().or(status.message.clone()).unwrap_or_default());
        let rewound = if status.is_rewound() { " Rewound" } else { "" };
        trace.note(format_args!("status: {key} #{} {}{rewound} {reason}", status.generation % 1000, status.state));
        if status.scope == DIRECT && status.state == State::Ready {
            let serial = status.result.get("image").and_then(|image| image.as_str()?.parse().ok());
            let was_held = key.parse().ok().zip(serial).is_some_and(|held| world.lock().ever.contains(&held));
            trace.require(was_held, || format!("{key} is `ready` with {serial:?}, which the world never had"));
        }
    }
}

//! Two replicas of the rollout service spread an image over four fake nodes, for two replicas of the `keeper` to keep.
//! The publisher also sends some images itself.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use pillion_bus::fake::FakeClient;
use pillion_bus::{Bus, Provider, Stream};
use pillion_runtime::{ROLLOUT, Runtime};
use pillion_schemas::{Reason, State, Status};
use serde_json::json;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::keeper::{self, DIRECT, Version, World};
use super::{Changes, Loss, Process, Scenario, Serving, Stage};
use crate::publisher::Messages;

const PROCESSES: [Process; 4] =
    [Process::new("keeper", "1"), Process::new("keeper", "2"), Process::new(ROLLOUT, "1"), Process::new(ROLLOUT, "2")];
const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
pub(super) const BATCH: usize = 2;
const KEY: &str = "rollout.sim.rolled";

pub(super) struct Rollouts {
    stage: Stage,
    world: Arc<Mutex<World>>,
}

impl Rollouts {
    pub(super) fn new(stage: Stage) -> Self {
        spawn_local(run_agents(stage.bus.clone()));
        Self { world: Arc::new(Mutex::new(World::new(&stage))), stage }
    }
}

impl Scenario for Rollouts {
    fn processes(&self) -> &'static [Process] {
        &PROCESSES
    }

    fn serve(&self, process: Process, runtime: Runtime, connection: Arc<FakeClient>) -> Serving {
        let world = self.world.clone();
        Box::pin(async move {
            match process.service {
                ROLLOUT => pillion_rollout::serve(&runtime).await,
                _ => keeper::serve(&runtime, world, connection).await,
            }
        })
    }

    fn change(&self, serial: u64, _: &Messages, rng: &mut Rng) -> Changes {
        let (index, is_odd) = (rng.u8(..4), rng.u8(..4) == 0);
        if index > 0 {
            return vec![(format!("{DIRECT}r{index}"), (!is_odd).then(|| Version { serial, is_bad: false }.spec()))];
        }
        let template = json!({"kind": "image", "name": "rolled", "spec": Version { serial, is_bad: is_odd }.spec()});
        vec![(KEY.into(), Some(json!({"nodes": {}, "template": template, "batch": BATCH})))]
    }

    fn strike(&self, rng: &mut Rng) {
        self.stage.trace.note("FAULT StopWorld");
        self.world.lock().is_down = rng.u8(..4) > 0;
    }

    fn heal(&self) {
        self.world.lock().is_down = false;
    }

    fn note_loss(&self, _: Loss) {
        self.stage.ledger.lock().forget_absent();
    }

    fn is_met(&self, key: &str, status: &Status, last: &Messages) -> bool {
        let Some(spec) = last[key].spec.as_ref().filter(|_| key == KEY) else {
            return self.stage.is_as_last_sent(key, status, last);
        };
        let wanted = Version::in_text(spec["template"]["spec"]["versions"][0].as_str().unwrap_or_default());
        let on_nodes = NODES.map(|node| self.world.lock().version_of(&format!("image.{node}.rolled")));
        let has = |reason: Reason| status.reason == Some(reason.into());
        if wanted.is_some_and(|version| !version.is_bad) {
            return status.state == State::Ready && on_nodes == [wanted; NODES.len()];
        }
        let is_back = |version: &Option<Version>| *version == on_nodes[0] && version.is_some_and(|it| !it.is_bad);
        // A first version has no way back, and nor has one whose record NATS has lost.
        has(Reason::RolloutHalted) || (has(Reason::RolloutReverted) && on_nodes.iter().all(is_back))
    }

    fn writes(&self) -> u64 {
        self.world.lock().writes
    }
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

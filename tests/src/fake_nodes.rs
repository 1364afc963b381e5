//! Fake node agents, for fleets that are too large to run. Each has a status, and answers pings.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_nats::ConnectOptions;
use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{Client, World};

pub struct FakeNodes {
    running: Arc<Mutex<BTreeSet<String>>>,
    _answers: AbortOnDropHandle<()>,
}

impl FakeNodes {
    pub fn name(index: usize) -> String {
        format!("n{index:04}")
    }

    /// Starts `count` nodes, each with the meta that `meta` gives for its index.
    pub async fn start(world: &World, count: usize, meta: impl Fn(usize) -> Value) -> Self {
        world.cli(&["setup"], "").await.exits(0);
        let bus = ConnectOptions::new().connect(world.nats.url()).await.unwrap();
        let running = Arc::new(Mutex::new(BTreeSet::from_iter((0..count).map(Self::name))));
        let (mut pings, answering) = (bus.subscribe("$SRV.PING").await.unwrap(), running.clone());
        let answers = tokio::spawn(async move {
            while let Some(inbox) = pings.next().await.and_then(|ping| ping.reply) {
                let nodes = answering.lock().clone();
                for node in nodes {
                    let pong = json!({
                        "type": "io.nats.micro.v1.ping_response", "name": "pillion-node", "id": node, "version": "0.1.0",
                        "metadata": {"kind": "node", "scope": node},
                    });
                    bus.publish(inbox.clone(), pong.to_string().into()).await.unwrap();
                }
            }
        });
        let reports = futures::stream::iter(0..count).map(|index| report(&world.bus, Self::name(index), meta(index)));
        reports.buffered(64).count().await;
        Self { running, _answers: AbortOnDropHandle::new(answers) }
    }

    /// The node leaves its last status behind, as a dead one does.
    pub fn kill(&self, index: usize) {
        self.running.lock().remove(&Self::name(index));
    }
}

async fn report(bus: &Client, node: String, meta: Value) {
    let facts = json!({
        "platform": "linux/arm64", "cpu": {"cores": 4, "source": "detected"}, "memory": {"total_bytes": 1 << 30},
        "networks": {"default": ["127.0.0.1"]}, "meta": meta, "status": "ready", "eligible": true,
    });
    let status = json!({
        "format": 1, "kind": "node", "scope": node, "name": "agent", "generation": 0, "state": "ready",
        "since": "2026-01-01T00:00:00Z", "result": facts,
    });
    let ack = bus.request(&format!("$KV.pillion_status.node.{node}.agent"), status.to_string().as_bytes()).await;
    assert!(ack.unwrap()["error"].is_null());
}

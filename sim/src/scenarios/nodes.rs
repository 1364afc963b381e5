//! Two nodes each have a Consul agent, a node agent and a bootstrap runner. Two resolvers choose their images.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use pillion_bus::fake::FakeClient;
use pillion_fakes::fake_consul::ENVOY_VERSION;
use pillion_runtime::Runtime;
use pillion_schemas::{State, Status};
use serde_json::{Value, json};

use super::{Changes, Loss, Process, Scenario, Serving, Stage};
use crate::consul::Agent;
use crate::publisher::Messages;

const NODES: [&str; 2] = ["n1", "n2"];
const PROCESSES: [Process; 6] = [
    Process::new("bootstrap", "n1"),
    Process::new("bootstrap", "n2"),
    Process::new("node", "n1"),
    Process::new("node", "n2"),
    Process::new("resolver", "1"),
    Process::new("resolver", "2"),
];
/// With these, no fact depends on the machine that runs the simulation.
const NODE_FLAGS: &str = "--platform linux/arm64 --cpu-total-compute 1000 --host-network default=127.0.0.0/8";
const IMAGE_META: &str = "connect.sidecar_image";

pub(super) struct Nodes {
    stage: Stage,
    agents: BTreeMap<&'static str, Arc<Agent>>,
    has_damage: Cell<bool>,
    has_lost_messages: Cell<bool>,
}

impl Nodes {
    pub(super) fn new(stage: Stage) -> Self {
        let agent_of = |node: &'static str| {
            let ledger = stage.ledger.clone();
            let agent = Agent::new(move |consul| {
                ledger.lock().show_only(&format!("proxy.{node}."), &newest_of_each(&consul.services()));
            });
            (node, agent)
        };
        Self { agents: NODES.map(agent_of).into(), stage, has_damage: false.into(), has_lost_messages: false.into() }
    }

    /// A service that is renamed has both ids for a moment, and must not keep them.
    fn registrations_of(&self, key: &str) -> usize {
        let all = self.agents.values().flat_map(|agent| agent.consul.services());
        all.filter(|service| service["Meta"]["key"] == key).count()
    }
}

fn newest_of_each(services: &[Value]) -> BTreeMap<String, u64> {
    let mut all = BTreeMap::<String, u64>::new();
    for service in services {
        let newest = all.entry(service["Meta"]["key"].as_str().unwrap_or_default().into()).or_default();
        *newest = service["Port"].as_u64().unwrap_or_default().max(*newest);
    }
    all
}

fn expected_image(node: &str, last: &Messages) -> String {
    let spec = last.get(&format!("node.{node}.agent")).and_then(|message| message.spec.as_ref());
    let template = spec.and_then(|spec| spec["meta"][IMAGE_META].as_str());
    template
        .unwrap_or("docker.io/envoyproxy/envoy:v${NOMAD_envoy_version}")
        .replace("${NOMAD_envoy_version}", ENVOY_VERSION)
}

impl Scenario for Nodes {
    fn processes(&self) -> &'static [Process] {
        &PROCESSES
    }

    fn serve(&self, process: Process, runtime: Runtime, connection: Arc<FakeClient>) -> Serving {
        let agent = self.agents.get(process.place).unwrap_or(&self.agents[NODES[0]]);
        let (stage, agent) = (self.stage.clone(), Some(agent.reached_by(connection)));
        Box::pin(async move {
            match process.service {
                "bootstrap" => pillion_bootstrap::serve(&runtime, &stage.flags(process, ""), agent).await,
                "node" => pillion_node::serve(&runtime, &stage.flags(process, NODE_FLAGS), agent).await,
                _ => pillion_resolver::serve(&runtime, &stage.flags(process, ""), agent).await,
            }
        })
    }

    fn change(&self, serial: u64, _: &Messages, rng: &mut Rng) -> Changes {
        let node = NODES[rng.usize(..NODES.len())];
        let (key, spec) = match rng.u8(..6) {
            0 => {
                let image = format!("registry.test/envoy-{serial}:v${{NOMAD_envoy_version}}");
                (format!("node.{node}.agent"), json!({"meta": {IMAGE_META: image}}))
            }
            1 => (format!("image.{node}.envoy"), json!({"verify": "off"})),
            _ => {
                let name = format!("p{}", rng.u8(..2));
                let (key, id) = (format!("proxy.{node}.{name}"), format!("{name}-{}", rng.u8(..2)));
                let service = json!({"name": name, "id": id, "port": serial, "meta": {"key": key}});
                (key, json!({"services": [service]}))
            }
        };
        vec![(key, (rng.u8(..4) > 0).then_some(spec))]
    }

    fn strike(&self, rng: &mut Rng) {
        let node = NODES[rng.usize(..NODES.len())];
        self.stage.trace.note(format_args!("FAULT {} {node}", self.agents[node].strike(rng)));
    }

    /// This agent keeps no services across a restart.
    fn reboot(&self, node: &str) {
        for service in self.agents[node].consul.services() {
            self.agents[node]
                .meddle("PUT", &["agent", "service", "deregister", service["ID"].as_str().unwrap_or_default()]);
        }
    }

    fn heal(&self) {
        self.agents.values().for_each(|agent| agent.heal());
        self.has_lost_messages.set(false);
    }

    /// A node's own records outlast any loss of NATS. Only if they are damaged too does it take old specs for new.
    fn note_loss(&self, loss: Loss) {
        self.has_damage.set(self.has_damage.get() || loss == Loss::NodeRecord);
        self.has_lost_messages.set(self.has_lost_messages.get() || loss == Loss::Messages);
        if self.has_damage.get() && self.has_lost_messages.get() {
            self.stage.ledger.lock().forget_all();
        }
    }

    fn is_met(&self, key: &str, status: &Status, last: &Messages) -> bool {
        let is_wanted = last[key].spec.is_some();
        match status.kind.as_str() {
            "proxy" => self.stage.is_as_last_sent(key, status, last) && self.registrations_of(key) <= 1,
            "image" if is_wanted => {
                status.state == State::Ready && status.result["image"] == expected_image(&status.scope, last)
            }
            "image" => status.state == State::Deleted,
            _ => {
                let meta = last[key].spec.as_ref().map_or(json!({}), |spec| spec["meta"].clone());
                status.state == State::Ready && status.result["meta"] == meta
            }
        }
    }

    fn writes(&self) -> u64 {
        self.agents.values().map(|agent| agent.writes()).sum()
    }
}

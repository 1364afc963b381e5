//! Two replicas of the writer keep two gateways that manage protocols, and one service's entries that rest on each other.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use pillion_bus::fake::FakeClient;
use pillion_runtime::Runtime;
use pillion_schemas::Status;
use serde_json::{Value, json};

use super::{Changes, Loss, Process, Scenario, Serving, Stage};
use crate::consul::Agent;
use crate::publisher::Messages;

const PROCESSES: [Process; 2] = [Process::new("ingress", "1"), Process::new("ingress", "2")];

pub(super) struct Entries {
    stage: Stage,
    agent: Arc<Agent>,
    has_had_a_loss: Cell<bool>,
}

impl Entries {
    pub(super) fn new(stage: Stage) -> Self {
        let ledger = stage.ledger.clone();
        let agent = Agent::new(move |consul| {
            let all = BTreeMap::from_iter(consul.entries().iter().filter_map(key_and_serial));
            ledger.lock().show_only("", &all);
        });
        Self { stage, agent, has_had_a_loss: false.into() }
    }

    fn delete_by_hand(&self, entry: &Value, why: &str) {
        let [kind, name] = ["Kind", "Name"].map(|field| entry[field].as_str().unwrap_or_default());
        self.stage.trace.note(format_args!("{why} {kind} {name}"));
        self.agent.meddle("DELETE", &["config", kind, name]);
    }
}

/// Defaults that the writer has made for a gateway have no serial.
fn key_and_serial(entry: &Value) -> Option<(String, u64)> {
    Some((entry["Meta"]["key"].as_str()?.into(), entry["Meta"]["serial"].as_str()?.parse().ok()?))
}

/// Each spec has `adopt`, which the manual asks for once NATS and the writer have both lost everything.
fn declare(key: &str, serial: u64, mut entry: Value) -> Value {
    entry["Meta"] = json!({"key": key, "serial": serial.to_string()});
    json!({"entry": entry, "adopt": true})
}

fn gateway(name: &str, service: &str, protocol: &str) -> Value {
    json!({"Name": name, "Listeners": [{"Port": 8080, "Protocol": protocol, "Services": [{"Name": service}]}]})
}

fn managing_gateway(serial: u64, rng: &mut Rng) -> Changes {
    let (name, protocol) = (["g1", "g2"][rng.usize(..2)], ["tcp", "http", "grpc"][rng.usize(..3)]);
    let key = format!("ingress.dc1.{name}");
    let mut spec = declare(&key, serial, gateway(name, &format!("{name}-app"), protocol));
    spec["manage_protocols"] = true.into();
    vec![(key, (rng.u8(..4) > 0).then_some(spec))]
}

/// Going from one such set to another takes an order, and often a staged change.
fn entries_of_web(serial: u64, rng: &mut Rng) -> Changes {
    let (protocol, subset) = (["tcp", "http", "grpc"][rng.usize(..3)], ["blue", "green"][rng.usize(..2)]);
    let (is_routed, has_resolver) = (protocol != "tcp", rng.u8(..4) > 0);
    let of_web = |kind: &str, is_wanted: bool, mut entry: Value| {
        (entry["Kind"], entry["Name"]) = (format!("service-{kind}").into(), "web".into());
        (format!("entry.dc1.{kind}"), is_wanted.then_some(entry))
    };
    let splits = json!({"Splits": [{"Weight": 100, "ServiceSubset": subset}]});
    let entries = [
        of_web("defaults", is_routed || rng.bool(), json!({"Protocol": protocol})),
        of_web("resolver", has_resolver, json!({"Subsets": {subset: {"OnlyPassing": true}}})),
        of_web("splitter", is_routed && has_resolver && rng.bool(), splits),
        of_web("router", is_routed && rng.bool(), json!({})),
        ("ingress.dc1.edge".into(), rng.bool().then(|| gateway("edge", "web", protocol))),
    ];
    entries.into_iter().map(|(key, entry)| (key.clone(), entry.map(|entry| declare(&key, serial, entry)))).collect()
}

impl Scenario for Entries {
    fn processes(&self) -> &'static [Process] {
        &PROCESSES
    }

    fn serve(&self, process: Process, runtime: Runtime, connection: Arc<FakeClient>) -> Serving {
        let (flags, agent) = (self.stage.flags(process, "--datacenter dc1"), self.agent.reached_by(connection));
        Box::pin(async move { pillion_ingress::serve(&runtime, &flags, Some(agent)).await })
    }

    fn change(&self, serial: u64, _: &Messages, rng: &mut Rng) -> Changes {
        if rng.u8(..3) == 0 { entries_of_web(serial, rng) } else { managing_gateway(serial, rng) }
    }

    fn strike(&self, rng: &mut Rng) {
        match rng.choice(self.agent.consul.entries()).filter(|_| rng.u8(..3) == 0) {
            Some(entry) => self.delete_by_hand(&entry, "FAULT DeleteByHand"),
            None => self.stage.trace.note(format_args!("FAULT {}", self.agent.strike(rng))),
        }
    }

    fn heal(&self) {
        self.agent.heal();
    }

    fn note_loss(&self, _: Loss) {
        self.has_had_a_loss.set(true);
        self.stage.ledger.lock().forget_absent();
    }

    /// An entry from before NATS lost all its data may be another installation's, so a tombstone leaves it.
    fn tidy_up(&self, last: &Messages, stream: u64) {
        for entry in self.agent.consul.entries() {
            let is_deleted = key_and_serial(&entry).is_some_and(|(key, _)| last[&key].spec.is_none());
            let mark = entry["Meta"]["pillion-message"].as_str().unwrap_or_default();
            if is_deleted && !mark.starts_with(&format!("{stream}/")) {
                self.delete_by_hand(&entry, "tidied:");
            }
        }
    }

    /// Where another entry shows a rewind, the writer leaves alone what a lost message may have deleted. And it does not
    /// repeat a staged change that Consul has refused, as it may while a former leader still writes.
    fn may_ask_again(&self, status: &Status) -> bool {
        (status.is_rewound() && self.has_had_a_loss.get())
            || status.hint.as_ref().is_some_and(|it| it.contains("--force"))
    }

    fn is_met(&self, key: &str, status: &Status, last: &Messages) -> bool {
        self.stage.is_as_last_sent(key, status, last)
    }

    fn writes(&self) -> u64 {
        self.agent.writes()
    }
}

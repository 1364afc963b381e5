use pillion_consul_config::marks::{Marks, MessageMark, unmarked};
use pillion_consul_config::{ImpliedTenancy, differences};
use pillion_runtime::Want;
use pillion_schemas::kinds::ingress::Protocol;
use pillion_schemas::{Key, Stamp};
use serde_json::json;

use super::simulate::imagine;
use super::*;
use crate::gateway;
use crate::peers::Peer;
use crate::store::StoredState;

const NOW: Stamp = Stamp { generation: 10, stored_at: 100 };
const LATER: Stamp = Stamp { generation: 11, stored_at: 200 };

fn key(name: &str) -> Key {
    format!("ingress.dc1.{name}").parse().unwrap()
}

/// Routes to `cache` with this protocol.
fn spec(protocol: &str) -> IngressSpec {
    let listeners = json!([{"port": 80, "protocol": protocol, "services": [{"name": "cache"}]}]);
    serde_json::from_value(json!({"entry": {"listeners": listeners}, "manage_protocols": true})).unwrap()
}

fn refused() -> Fault {
    Fault::stalled(Reason::ConsulRefused, "refused")
}

/// The resource `edge`, in a world that takes each step as Consul and the store would.
struct Scene {
    goal: Goal<IngressSpec>,
    seen: Seen,
}

impl Scene {
    fn new(protocol: &str) -> Self {
        let message = MessageMark { stream: 1, stamp: NOW };
        let seen = Seen {
            key: key("edge"),
            marks: Marks { owner: "pillion".parse().unwrap(), resource: key("edge").name, message },
            implied: ImpliedTenancy::default(),
            services: Default::default(),
            stored: StoredState::default(),
            reclaimed: Vec::new(),
            current: None,
            is_declared_twice: false,
            others: Vec::new(),
            defaults: Default::default(),
            proxy_defaults: Vec::new(),
            nearby: Nearby::default(),
            peers: Default::default(),
            refusals: Default::default(),
            possible_deletion: None,
            pacing: Pacing::default(),
        };
        Self { goal: Goal { key: key("edge"), want: Want::Gone(None), stale: Default::default() }, seen }
            .wanting(spec(protocol))
    }

    fn converged(protocol: &str) -> Self {
        let mut scene = Self::new(protocol);
        scene.run();
        scene
    }

    /// Stops a change from http to grpc at the point where the service is off the gateway.
    fn with_the_service_off() -> Self {
        let mut scene = Self::converged("http").wanting(spec("grpc"));
        assert_eq!([scene.round(), scene.round()], ["have offer", "store take"]);
        scene
    }

    fn wanting(mut self, spec: IngressSpec) -> Self {
        self.seen.services = gateway::services(Some(&spec), &self.seen.implied);
        self.seen.nearby.gateways = self.seen.current.iter().cloned().collect();
        self.goal.want = Want::Present(spec);
        self
    }

    fn plan(&self) -> Result<Plan<Step, IngressResult>, Fault> {
        plan(&self.goal, &self.seen)
    }

    fn steps(&self) -> Vec<Step> {
        match self.plan() {
            Ok(Plan::Do(steps)) => steps,
            other => panic!("no steps: {other:?}"),
        }
    }

    /// Takes the next steps, and gives the first word of each operation.
    fn round(&mut self) -> String {
        let mut words = Vec::new();
        for step in self.steps() {
            match step {
                Step::RecordOwnership(owned) => self.seen.stored.owned = owned,
                Step::ClearRollback => {
                    self.seen.stored = StoredState { owned: self.seen.owned_entries(), ..Default::default() }
                }
                Step::Run { operation, .. } => {
                    words.extend(operation.to_string().split(' ').next().map(String::from));
                    match operation {
                        Operation::SaveRollback(state) => {
                            (self.seen.stored.rollback, self.seen.stored.has_rollback_row) = (state, true);
                        }
                        operation => drop(imagine(&mut self.seen, operation)),
                    }
                }
                other => panic!("unexpected: {other}"),
            }
        }
        words.join(" ")
    }

    fn run(&mut self) -> Vec<String> {
        let mut rounds = Vec::new();
        while matches!(self.plan(), Ok(Plan::Do(_))) {
            rounds.push(self.round());
            assert!(rounds.len() < 20, "{rounds:?}");
        }
        rounds.retain(|round| !round.is_empty());
        rounds
    }

    fn routes(&self) -> Vec<String> {
        let routes = self.seen.current.iter().flat_map(gateway::routes);
        routes.map(|(service, protocol)| format!("{service}:{protocol}")).collect()
    }
}

#[test]
fn defaults_come_first_and_a_service_leaves_only_when_it_must() {
    assert_eq!(Scene::new("tcp").run(), ["write"]);
    assert_eq!(Scene::converged("tcp").wanting(spec("http")).run(), ["have offer", "write"]);
    let mut scene = Scene::converged("http").wanting(spec("grpc"));
    assert_eq!(scene.run(), ["have offer", "store take", "set", "write"]);
    assert!(is_converged(&scene.goal, &scene.seen) && !scene.seen.stored.has_rollback_row);
    assert_eq!(scene.routes(), ["cache:grpc"]);
}

#[test]
fn a_deletion_takes_the_gateway_then_its_defaults_and_leaves_nothing_stored() {
    let mut scene = Scene::converged("http");
    scene.goal.want = Want::Gone(Some(spec("http")));
    scene.seen.services.clear();
    scene.seen.others.extend(scene.seen.current.take());
    scene.seen.nearby.gateways = scene.seen.others.clone();
    assert_eq!(scene.steps()[0].to_string(), "delete the entry `edge`");
    assert_eq!(scene.run(), ["delete", "delete"]);
    assert!(scene.plan() == Ok(Plan::Gone) && scene.seen.stored.owned.is_empty() && scene.seen.defaults.is_empty());
}

#[test]
fn an_entry_with_no_marks_is_drift_if_it_is_on_record_and_otherwise_needs_adopt() {
    let mut scene = Scene::converged("tcp");
    scene.seen.current = scene.seen.current.as_ref().map(unmarked);
    scene.run();
    assert!(is_converged(&scene.goal, &scene.seen));

    scene.seen.current = scene.seen.current.as_ref().map(unmarked);
    scene.seen.stored.owned.clear();
    assert_eq!(scene.plan().unwrap_err().reason, Reason::NotOwned);
    assert_eq!(scene.wanting(IngressSpec { adopt: true, ..spec("tcp") }).run(), ["write"]);
}

#[test]
fn ownership_is_stored_before_ready_and_again_if_its_row_is_in_doubt() {
    let mut scene = Scene::converged("tcp");
    let owned = std::mem::take(&mut scene.seen.stored.owned);
    assert_eq!(scene.steps(), [Step::RecordOwnership(owned.clone())]);
    scene.seen.stored = StoredState { owned: owned.clone(), is_owned_in_doubt: true, ..Default::default() };
    assert_eq!(scene.steps(), [Step::RecordOwnership(owned)]);
}

#[test]
fn a_mark_of_a_newer_message_stops_everything() {
    let mut scene = Scene::new("tcp");
    scene.seen.marks.message.stamp = LATER;
    scene.run();
    scene.seen.marks.message.stamp = NOW;
    assert!(matches!(scene.steps()[..], [Step::ReportRewind(_)]));
    assert!(matches!(scene.wanting(spec("http")).steps()[..], [Step::ReportRewind(_)]));
}

#[test]
fn after_a_rewind_a_missing_gateway_is_written_only_for_a_newer_message() {
    let mut scene = Scene::new("tcp");
    scene.seen.possible_deletion = Some(LATER);
    assert_eq!(scene.steps(), [Step::ReportRewind(LATER)]);
    scene.seen.marks.message.stamp = LATER.successor();
    assert_eq!(scene.run(), ["write"]);
}

#[test]
fn a_round_is_counted_once_and_waits_alone_at_the_rate_limit() {
    let mut scene = Scene::new("http");
    assert!(matches!(scene.steps()[..], [Step::Run { writes: 2, .. }, Step::Run { writes: 0, .. }]));
    scene.seen.pacing.is_at_limit = true;
    assert_eq!(scene.steps(), [Step::Wait { writes: 2 }]);
    scene.seen.pacing.is_reserved = true;
    assert!(matches!(scene.steps()[..], [Step::Run { writes: 0, .. }, Step::Run { writes: 0, .. }]));
}

#[test]
fn flapping_is_a_warning_and_stalls_only_while_a_repair_waits() {
    let mut scene = Scene::converged("tcp");
    scene.seen.pacing = Pacing { is_flapping: true, delays_repair: true, ..Pacing::default() };
    assert!(matches!(scene.plan(), Ok(Plan::Ready(_, warnings)) if warnings[0].reason == Reason::Contested.into()));
    scene.seen.current = scene.seen.current.as_ref().map(unmarked);
    scene.run();
    assert_eq!(scene.plan().unwrap_err().reason, Reason::Contested);
}

#[test]
fn a_service_that_is_off_waits_for_no_limit() {
    let mut scene = Scene::with_the_service_off();
    scene.seen.pacing = Pacing { is_at_limit: true, delays_repair: true, ..Pacing::default() };
    assert_eq!(scene.run(), ["set", "write"]);
}

#[test]
fn a_refused_protocol_is_reported_once_the_service_is_back() {
    let before = Scene::converged("http").seen.current;
    let mut scene = Scene::with_the_service_off();
    assert_eq!(scene.routes(), [""; 0]);
    scene.seen.refusals.protocol_fault = Some(refused());
    assert_eq!(scene.run(), ["put"]);
    assert_eq!(differences(before.as_ref(), scene.seen.current.as_ref().unwrap()), []);
    assert!(scene.plan() == Err(refused()) && !scene.seen.stored.has_rollback_row);
}

#[test]
fn a_deferred_fault_is_reported_by_a_step_once_the_service_is_back() {
    let mut scene = Scene::with_the_service_off();
    scene.seen.refusals.deferred_fault = Some(refused());
    assert_eq!(scene.round(), "put");
    assert_eq!(scene.steps(), [Step::ClearRollback]);
    scene.round();
    assert_eq!(scene.steps(), [Step::ReportFault(refused())]);
}

#[test]
fn no_service_is_taken_off_until_its_peers_are_prepared_and_no_protocol_is_set_until_they_have_followed() {
    let mut scene = Scene::converged("http").wanting(spec("grpc"));
    let marks = Marks { resource: key("other").name, ..scene.seen.marks.clone() };
    let theirs = marks.put_on(&ConfigEntry { name: "other".into(), ..scene.seen.current.clone().unwrap() });
    let peer = |protocol, is_prepared| {
        [("cache".into(), vec![Peer { resource: key("other").into(), protocol, manages_protocols: true, is_prepared }])]
    };
    scene.seen.nearby.gateways.push(theirs.clone());
    scene.seen.peers = peer(Protocol::Http, false).into();
    assert!(scene.plan().unwrap_err().message().contains("the ingress `other` wants http"));

    scene.seen.peers = peer(Protocol::Grpc, false).into();
    assert_eq!(scene.run(), ["have offer"]);
    scene.seen.peers = peer(Protocol::Grpc, true).into();
    assert_eq!(scene.round(), "store take");
    scene.seen.nearby.gateways.push(theirs);
    assert!(scene.plan().unwrap_err().message().contains("has yet to let go"));

    scene.seen.peers = peer(Protocol::Grpc, false).into();
    assert_eq!(scene.run(), ["put"]);
}

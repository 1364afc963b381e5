use pillion_consul_config::marks::{Marks, MessageMark, resource_mark, unmarked};
use pillion_consul_config::{EntryId, ImpliedTenancy};
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Key, Severity};
use serde_json::{Value, json};

use super::*;
use crate::declaration::{Declaration, Declaring};
use crate::order::{self, Facts, Graph, Verdict};
use crate::store::StoredState;

const NOW: Stamp = Stamp { generation: 10, stored_at: 100 };
const LATER: Stamp = Stamp { generation: 11, stored_at: 200 };

fn key(name: &str) -> Key {
    format!("ingress.dc1.{name}").parse().unwrap()
}

/// Routes to `cache` with this protocol.
fn gateway(name: &str, protocol: &str) -> Declaration {
    let listeners = json!([{"port": 80, "protocol": protocol, "services": [{"name": "cache"}]}]);
    let spec = serde_json::from_value(json!({"entry": {"listeners": listeners}, "manage_protocols": true})).unwrap();
    Ingress::declaration(&key(name), &spec, &ImpliedTenancy::default())
}

fn entry(entry: Value) -> Declaration {
    Entry::declaration(
        &key("any"),
        &serde_json::from_value(json!({"entry": entry})).unwrap(),
        &ImpliedTenancy::default(),
    )
}

/// The resource `edge`, in a world that takes each step as Consul and the store would.
struct Scene {
    seen: Seen,
    graph: Graph,
}

impl Scene {
    fn of(declaration: Declaration) -> Self {
        let message = MessageMark { stream: 1, stamp: NOW };
        let seen = Seen {
            goal: Goal { key: key("edge"), want: Want::Present(declaration), stale: Default::default() },
            marks: Marks { owner: "pillion".parse().unwrap(), resource: resource_mark(&key("edge")), message },
            implied: ImpliedTenancy::default(),
            stored: StoredState::default(),
            reclaimed: Vec::new(),
            current: None,
            is_declared_twice: false,
            others: Vec::new(),
            defaults: Default::default(),
            is_partial: false,
            surroundings: Default::default(),
            turn: Default::default(),
            history: Default::default(),
            possible_deletion: None,
            pacing: Pacing::default(),
        };
        Self { seen, graph: Graph::default() }
    }

    fn new(protocol: &str) -> Self {
        Self::of(gateway("edge", protocol))
    }

    fn converged(protocol: &str) -> Self {
        let mut scene = Self::new(protocol);
        scene.run();
        scene
    }

    fn deleted(mut self) -> Self {
        self.seen.goal.want = Want::Gone(self.seen.goal.wanted().cloned());
        self.seen.others.extend(self.seen.current.take());
        self
    }

    fn store(&mut self, entry: &ConfigEntry) {
        let id = EntryId::of(entry);
        self.graph.set_current(&id, Some((Facts::of(&id, entry), 1)));
    }

    fn plan(&mut self) -> Result<Plan<Step, &ConfigEntry>, Fault> {
        let (seen, graph) = (&mut self.seen, &mut self.graph);
        graph.declare(&seen.goal.key, seen.wishes());
        seen.surroundings = Surroundings::of(graph, seen);
        let own = Needs::of(seen).map(|needs| needs.ordered(seen)).unwrap_or_default();
        let Verdict::Go { entries, opens } = order::next(graph, &seen.goal.key, &own).verdict else {
            panic!("blocked")
        };
        seen.turn = Turn::Go { entries, opens };
        plan(seen)
    }

    fn steps(&mut self) -> Vec<Step> {
        match self.plan() {
            Ok(Plan::Do(steps)) => steps,
            other => panic!("no steps: {other:?}"),
        }
    }

    fn take(&mut self, operation: Operation) {
        let (id, entry) = (EntryId::of(operation.entry()), operation.entry().clone());
        match operation {
            Operation::Check(_) => return,
            Operation::Write(_) | Operation::Prompt(_) => self.seen.current = Some(entry.clone()),
            Operation::SetProtocol(_) => drop(self.seen.defaults.insert(id, entry.clone())),
            Operation::HandOver(_) => self.seen.others = vec![entry.clone()],
            Operation::Delete(_) | Operation::DeleteDefaults(_) => {
                self.seen.others.retain(|other| *other != entry);
                self.seen.defaults.remove(&id);
                return self.graph.set_current(&id, None);
            }
        }
        self.store(&entry);
    }

    /// Gives the first word of each operation, with a text for each round.
    fn run(&mut self) -> Vec<String> {
        let mut rounds = Vec::new();
        while matches!(self.plan(), Ok(Plan::Do(_))) {
            let mut words = Vec::new();
            for step in self.steps() {
                match step {
                    Step::RecordOwnership(owned) => self.seen.stored.owned = owned,
                    Step::Run { operation, .. } => {
                        words.extend(operation.to_string().split(' ').next().map(String::from));
                        self.take(operation);
                    }
                    other => panic!("unexpected: {other}"),
                }
            }
            rounds.push(words.join(" "));
            assert!(rounds.len() < 20, "{rounds:?}");
        }
        rounds.retain(|round| !round.is_empty());
        rounds
    }
}

#[test]
fn defaults_come_first_and_only_when_they_are_needed() {
    assert_eq!(Scene::new("tcp").run(), ["write"]);
    assert_eq!(Scene::new("http").run(), ["have set", "write"]);
}

#[test]
fn a_deletion_takes_the_gateway_then_its_defaults_and_leaves_nothing_stored() {
    let mut scene = Scene::converged("http").deleted();
    assert_eq!(scene.steps()[0].to_string(), "delete the entry `edge`");
    assert_eq!(scene.run(), ["delete", "delete"]);
    assert!(scene.plan() == Ok(Plan::Gone) && scene.seen.stored.owned.is_empty() && scene.seen.defaults.is_empty());
}

#[test]
fn an_entry_that_another_resource_declares_is_handed_over_and_not_deleted() {
    let mut scene = Scene::converged("http").deleted();
    let heir: Key = "entry.dc1.new".parse().unwrap();
    scene.graph.declare(&heir, gateway("edge", "http").wishes(&ImpliedTenancy::default()));
    assert_eq!(scene.run(), ["hand"]);
    let heirs_marks = Marks { resource: resource_mark(&heir), ..scene.seen.marks.clone() };
    assert!(heirs_marks.owns(&scene.seen.others[0], &[]) && scene.plan() == Ok(Plan::Gone));
}

#[test]
fn an_entry_with_no_marks_is_drift_if_it_is_on_record_and_otherwise_needs_adopt() {
    let mut scene = Scene::converged("tcp");
    scene.seen.current = scene.seen.current.as_ref().map(unmarked);
    assert_eq!(scene.run(), ["write"]);

    scene.seen.current = scene.seen.current.as_ref().map(unmarked);
    scene.seen.stored.owned.clear();
    assert_eq!(scene.plan().unwrap_err().reason, Reason::NotOwned);
    scene.seen.goal.want = Want::Present(Declaration { adopt: true, ..gateway("edge", "tcp") });
    assert_eq!(scene.run(), ["write"]);
}

#[test]
fn ownership_is_stored_before_ready_and_again_if_its_row_is_in_doubt() {
    let mut scene = Scene::converged("tcp");
    let owned = std::mem::take(&mut scene.seen.stored.owned);
    assert_eq!(scene.steps(), [Step::RecordOwnership(owned.clone())]);
    scene.seen.stored = StoredState { owned: owned.clone(), is_in_doubt: true };
    assert_eq!(scene.steps(), [Step::RecordOwnership(owned)]);
}

#[test]
fn a_mark_of_a_newer_message_stops_everything() {
    let mut scene = Scene::new("tcp");
    scene.seen.marks.message.stamp = LATER;
    scene.run();
    scene.seen.marks.message.stamp = NOW;
    assert!(matches!(scene.steps()[..], [Step::ReportRewind(_)]));
    scene.seen.goal.want = Want::Present(gateway("edge", "http"));
    assert!(matches!(scene.steps()[..], [Step::ReportRewind(_)]));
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
fn no_protocol_is_changed_while_another_gateway_wants_the_old_one() {
    let mut scene = Scene::converged("http");
    scene.graph.declare(&key("other"), gateway("other", "grpc").wishes(&ImpliedTenancy::default()));
    assert!(scene.plan().unwrap_err().message().contains("the ingress `other` wants grpc"));
}

#[test]
fn good_conditions_count_only_if_the_entries_bear_them_out() {
    let route =
        json!({"Kind": "tcp-route", "Name": "db", "Parents": [{"Name": "front"}], "Services": [{"Name": "db"}]});
    let front = |protocol| {
        entry(json!({"Kind": "api-gateway", "Name": "front", "Listeners": [{"Name": "a", "Protocol": protocol}]}))
    };
    let mut scene = Scene::of(entry(route));
    scene.store(&front("tcp").entry);
    assert_eq!(scene.run(), ["write"]);
    let fault = |scene: &mut Scene| scene.plan().err().map(|fault| (fault.severity, fault.message().to_owned()));
    assert_eq!(
        fault(&mut scene),
        Some((Severity::Passing, "Consul has yet to judge this version of the entry".into()))
    );

    let bound = json!({"Conditions": [{"Type": "Bound", "Status": "True", "Resource": {"Name": "front"}}]});
    scene.seen.current.as_mut().unwrap().fields.insert("Status".into(), bound);
    assert!(fault(&mut scene).unwrap().1.contains("yet to add the route"));
    scene.seen.pacing.doubted_for = MOST_DOUBT;
    assert!(matches!(scene.steps()[..], [Step::Run { operation: Operation::Prompt(_), .. }]));
    scene.seen.history.has_prompted = true;
    assert_eq!(fault(&mut scene).unwrap().0, Severity::Stalled);

    let listeners = json!([{"Name": "a", "Routes": [{"Kind": "tcp-route", "Name": "db"}]}]);
    scene.store(&entry(json!({"Kind": "bound-api-gateway", "Name": "front", "Listeners": listeners})).entry);
    assert_eq!(fault(&mut scene), None);
    scene.store(&front("http").entry);
    assert!(fault(&mut scene).unwrap().1.contains("has no listener that fits"));
}

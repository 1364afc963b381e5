//! The order alone, with resources that take their turns at random and only when the graph wakes them.

#[expect(unreachable_pub, reason = "it is the test kit's too")]
#[path = "../../../../tests/src/entry_sets.rs"]
mod entry_sets;

use std::collections::{BTreeMap, BTreeSet};

use entry_sets::{EntrySet, key_of};
use fastrand::Rng;
use pillion_consul::ConfigEntry;
use pillion_consul_config::EntryId;
use pillion_schemas::Key;
use serde_json::{Value, json};

use super::problem::Problem;
use super::*;

fn parse(entry: &Value) -> (EntryId, ConfigEntry) {
    let entry: ConfigEntry = serde_json::from_value(entry.clone()).unwrap();
    (EntryId::of(&entry), entry)
}

fn resource(id: &EntryId) -> Key {
    let address = id.address();
    Key::new("entry", "dc1", &format!("{}.{}", address.kind, address.name.replace('*', "all"))).unwrap()
}

fn set(entries: impl IntoIterator<Item = Value>) -> EntrySet {
    entries.into_iter().map(|entry| (key_of(&entry), entry)).collect()
}

#[derive(Default)]
struct Mesh {
    graph: Graph,
    stored: BTreeMap<EntryId, ConfigEntry>,
    declared: BTreeMap<EntryId, Option<ConfigEntry>>,
    due: BTreeSet<Key>,
    /// Each state that Consul has been in, with the step that led to it.
    history: Vec<(String, EntrySet)>,
    faults: BTreeMap<String, String>,
}

impl Texts for Mesh {
    fn current(&self, id: &EntryId) -> Option<ConfigEntry> {
        self.stored.get(id).cloned()
    }

    fn wanted(&self, id: &EntryId) -> Option<ConfigEntry> {
        self.declared.get(id)?.clone()
    }
}

impl Mesh {
    fn converged(entries: &EntrySet) -> Self {
        let mut mesh = Self::default();
        entries.values().map(parse).for_each(|(id, entry)| mesh.declare(&id, Some(entry)));
        mesh.run(&mut Rng::with_seed(0));
        assert_eq!(mesh.state(), *entries, "{:?}", mesh.faults);
        mesh.history.clear();
        mesh
    }

    fn state(&self) -> EntrySet {
        set(self.stored.values().map(|entry| json!(entry)))
    }

    fn changes_to(&self, entries: &EntrySet) -> Vec<(EntryId, Option<ConfigEntry>)> {
        let mut changes = BTreeMap::from_iter(self.declared.keys().map(|id| (id.clone(), None)));
        changes.extend(entries.values().map(parse).map(|(id, entry)| (id, Some(entry))));
        changes.into_iter().filter(|(id, entry)| self.declared.get(id) != Some(entry)).collect()
    }

    fn declare(&mut self, id: &EntryId, entry: Option<ConfigEntry>) {
        let wish = entry.as_ref().map_or(Wish::Deletion, |entry| Wish::Entry(Facts::of(id, entry).into()));
        self.graph.declare(&resource(id), vec![(id.clone(), wish)]);
        self.graph.set_progress(&resource(id), Progress::Unchecked);
        self.declared.insert(id.clone(), entry);
        self.due.insert(resource(id));
    }

    fn write(&mut self, id: &EntryId, entry: Option<ConfigEntry>, verb: &str) {
        let facts = entry.as_ref().map(|entry| Facts::of(id, entry));
        let obstacles = rules::effects(View::current(&self.graph), id, facts.clone().map(Into::into)).obstacles;
        assert!(!obstacles.iter().any(Problem::is_consuls), "{verb} {id}: {obstacles:?}");
        self.graph.set_current(id, facts.map(|facts| (facts, self.history.len() as u64 + 1)));
        self.stored.remove(id);
        self.stored.extend(entry.map(|entry| (id.clone(), entry)));
        self.history.push((format!("{verb} {id}"), self.state()));
    }

    /// Returns whether any resource was due.
    fn take_a_turn(&mut self, rng: &mut Rng) -> bool {
        self.due.extend(self.graph.take_woken().iter().map(|key| Key::clone(key)));
        let Some(key) = rng.choice(&self.due).cloned() else { return false };
        self.due.remove(&key);
        self.faults.remove(key.name.as_str());
        let Some(id) = self.graph.entries_of(&key).first().cloned() else { return true };
        if self.current(&id) == self.wanted(&id) {
            self.graph.set_awaited(&key, Vec::new());
            self.graph.set_progress(&key, Progress::Done);
            return true;
        }
        let Decision { verdict, mut awaited } = next(&self.graph, &key, std::slice::from_ref(&id));
        let moves = match verdict {
            Verdict::Go { .. } => Ok(vec![Move::Finish(id)]),
            Verdict::Deadlock(members) => stage(&self.graph, Some(&key), members, self),
            Verdict::Wait(wait) => Err(Obstacle::Wait(wait)),
            Verdict::Invalid { problem, .. } => Err(Obstacle::NoWay(problem.into())),
            Verdict::Busy(_) => unreachable!(),
        };
        if let Err(Obstacle::Wait(wait)) = &moves {
            awaited.insert(wait.entry.clone());
        }
        self.graph.set_awaited(&key, Vec::from_iter(awaited));
        match moves {
            Ok(moves) => moves.into_iter().for_each(|step| match step {
                Move::Finish(id) => self.write(&id, self.wanted(&id), "finish"),
                Move::SetAside(id, entry) => self.write(&id, entry, "set aside"),
            }),
            Err(obstacle) => {
                let progress = if matches!(obstacle, Obstacle::Wait(_)) { Progress::Blocked } else { Progress::Failed };
                self.graph.set_progress(&key, progress);
                self.faults.insert(key.name.to_string(), obstacle.fault().message().into());
            }
        }
        true
    }

    fn run(&mut self, rng: &mut Rng) {
        assert!((0..100_000).any(|_| !self.take_a_turn(rng)), "it never rests");
    }

    fn steps_to(&mut self, entries: &EntrySet) -> Vec<String> {
        self.changes_to(entries).into_iter().for_each(|(id, entry)| self.declare(&id, entry));
        self.run(&mut Rng::with_seed(0));
        self.history.iter().map(|(step, _)| step.clone()).collect()
    }
}

fn pairs() -> impl Iterator<Item = (Rng, EntrySet, EntrySet)> {
    let seeds = std::env::var("PILLION_TEST_SEEDS").map_or(100, |count| count.parse().unwrap());
    (0..seeds).map(|seed| {
        let mut rng = Rng::with_seed(seed);
        println!("seed {seed}");
        let old = entry_sets::random(&mut rng, true);
        let new =
            if seed % 4 == 0 { entry_sets::with_protocols_swapped(&old) } else { entry_sets::random(&mut rng, true) };
        (rng, old, new)
    })
}

#[test]
fn any_set_becomes_any_other_and_no_step_allows_what_both_deny() {
    let mut staged = 0;
    for (mut rng, old, new) in pairs() {
        let mut mesh = Mesh::converged(&old);
        mesh.changes_to(&new).into_iter().for_each(|(id, entry)| mesh.declare(&id, entry));
        mesh.run(&mut rng);
        assert!(mesh.state() == new, "{:#?}\nfrom {}\nto {}", mesh.faults, json!(old), json!(new));
        for (step, state) in &mesh.history {
            assert_eq!(entry_sets::leaks(&old, state, &new), [""; 0], "after: {step}");
        }
        staged += usize::from(mesh.history.iter().any(|(step, _)| step.starts_with("set aside")));
    }
    assert!(staged > 30, "only {staged} changes needed steps");
}

#[test]
fn any_set_becomes_any_other_when_its_messages_come_one_by_one() {
    for (mut rng, old, new) in pairs() {
        let mut mesh = Mesh::converged(&old);
        let mut changes = mesh.changes_to(&new);
        rng.shuffle(&mut changes);
        for (id, entry) in changes {
            mesh.declare(&id, entry);
            for _ in 0..rng.u8(..6) {
                mesh.take_a_turn(&mut rng);
            }
        }
        mesh.run(&mut rng);
        assert!(mesh.state() == new, "{:#?}\nfrom {}\nto {}", mesh.faults, json!(mesh.state()), json!(new));
    }
}

fn defaults(protocol: &str) -> Value {
    json!({"Kind": "service-defaults", "Name": "api", "Protocol": protocol})
}

fn gateway(protocol: &str) -> Value {
    json!({"Kind": "ingress-gateway", "Name": "edge", "Listeners": [{"Port": 80, "Protocol": protocol, "Services": [{"Name": "api"}]}]})
}

#[test]
fn a_subset_is_renamed_with_no_gap_and_with_the_gateway_left_alone() {
    let entries = |subset: &str| {
        let resolver = json!({"Kind": "service-resolver", "Name": "api", "Subsets": {subset: {}}});
        let splitter =
            json!({"Kind": "service-splitter", "Name": "api", "Splits": [{"Weight": 100, "ServiceSubset": subset}]});
        set([defaults("http"), gateway("http"), resolver, splitter])
    };
    let steps = Mesh::converged(&entries("v1")).steps_to(&entries("v2"));
    assert_eq!(
        steps,
        [
            "set aside the service-resolver `api`",
            "finish the service-splitter `api`",
            "finish the service-resolver `api`"
        ]
    );
}

#[test]
fn the_gateway_goes_off_before_a_router_and_comes_back_after_it() {
    let entries = |protocol: &str| {
        let other = json!({"Kind": "service-defaults", "Name": "admin", "Protocol": protocol});
        let router =
            json!({"Kind": "service-router", "Name": "api", "Routes": [{"Destination": {"Service": "admin"}}]});
        set([defaults(protocol), gateway(protocol), other, router])
    };
    let steps = Mesh::converged(&entries("http")).steps_to(&entries("grpc"));
    assert_eq!(steps[..2], ["set aside the ingress-gateway `edge`", "set aside the service-router `api`"]);
    assert_eq!(steps[4..], ["finish the service-router `api`", "finish the ingress-gateway `edge`"]);
}

#[test]
fn an_entry_that_no_resource_declares_is_never_set_aside() {
    let other = |protocol| json!({"Kind": "service-defaults", "Name": "admin", "Protocol": protocol});
    let mut mesh = Mesh::converged(&set([defaults("http"), other("http")]));
    let (id, router) =
        parse(&json!({"Kind": "service-router", "Name": "api", "Routes": [{"Destination": {"Service": "admin"}}]}));
    mesh.write(&id, Some(router), "by hand");
    assert_eq!(mesh.steps_to(&set([defaults("grpc"), other("grpc")])).len(), 1);
    assert!(
        mesh.faults.values().any(|fault| fault.contains("the service-router `api` is set aside")),
        "{:?}",
        mesh.faults
    );
}

#[test]
fn what_a_working_route_needs_is_not_taken_away() {
    let front = json!({"Kind": "api-gateway", "Name": "front", "Listeners": [{"Name": "web", "Protocol": "http"}]});
    let route = json!({"Kind": "http-route", "Name": "shop", "Parents": [{"Name": "front"}], "Rules": [{"Services": [{"Name": "api"}]}]});
    let mut mesh = Mesh::converged(&set([defaults("http"), front.clone(), route.clone()]));
    assert_eq!(mesh.steps_to(&set([front, route])), [""; 0]);
    assert!(mesh.faults.values().any(|fault| fault.contains("the http-route `shop` needs http")), "{:?}", mesh.faults);
    assert_eq!(mesh.steps_to(&set([]))[0], "finish the http-route `shop`");
}

//! The planner, run against a fleet in memory.

use std::collections::BTreeSet;

use pillion_schemas::{Reason, decode};
use serde_json::json;

use super::*;

/// A version is a number. Those above 10 fail on every node that has this number or a higher one, less 10.
fn works(version: usize, node: usize) -> bool {
    version < 10 || node + 10 < version
}

#[derive(Clone, Default)]
struct Node {
    holds: Option<usize>,
    has_answered: bool,
    generation: u64,
    is_silent: bool,
    is_draining: bool,
    is_broken: bool,
    is_unknown: bool,
    is_unselected: bool,
}

struct Fleet {
    nodes: Vec<Node>,
    spec: RolloutSpec,
    progress: Option<Progress>,
    clock: u64,
    stamp: Stamp,
    /// The most nodes that were ever at once without a version that works, though they had had one.
    most_hurt: usize,
    reached: BTreeSet<(usize, usize)>,
}

fn number_of(template: &Template) -> usize {
    template.spec["version"].as_u64().unwrap() as usize
}

impl Fleet {
    /// Makes a fleet on which version 1 is ready.
    fn of(count: usize) -> Self {
        let (nodes, stamp) = (vec![Node::default(); count], Stamp::default());
        let spec = Self::spec(1, "revert");
        let mut fleet = Self { nodes, spec, progress: None, clock: 0, stamp, most_hurt: 0, reached: BTreeSet::new() };
        assert_eq!(fleet.roll(1, "revert"), Ok(count));
        fleet
    }

    fn spec(version: usize, on_failure: &str) -> RolloutSpec {
        let template = json!({"kind": "proxy", "name": "a", "spec": {"version": version}});
        decode::typed(&json!({"nodes": {}, "template": template, "batch": 3, "on_failure": on_failure})).unwrap()
    }

    fn member(&self, at: usize, node: &Node) -> Member {
        let good = self.progress.as_ref().and_then(|it| it.good.as_ref()).map(|good| number_of(&good.template));
        let new = Some(number_of(&self.spec.template));
        let place = |version: Option<usize>| match version {
            _ if node.is_unknown => Placement::Unknown,
            Some(version) if !node.is_unselected => Placement::Spec(version.to_string()),
            _ => Placement::Unselected,
        };
        let holds =
            |version| node.holds.is_some() && node.holds == version && matches!(place(version), Placement::Spec(_));
        Member {
            node: format!("n{at:02}").parse().unwrap(),
            new: place(new),
            good: place(good),
            holds_new: holds(new),
            holds_good: holds(good),
            health: match node.holds {
                None => Health::Absent,
                Some(_) if !node.has_answered => Health::Pending,
                Some(version) if works(version, at) && !node.is_broken => Health::Ready,
                Some(_) => Health::Failed(Fault::stalled(Reason::TokenNotFound, "no such token")),
            },
            generation: node.generation,
            stamp: None,
            owner: None,
            is_leaving: false,
            was_served: true,
            is_draining: node.is_draining,
            is_silent: node.is_silent,
        }
    }

    fn decide(&self) -> Decision {
        let members = self.nodes.iter().enumerate().map(|(at, node)| self.member(at, node)).collect();
        let (key, template) = ("rollout.shop.a".parse().unwrap(), Some(self.spec.template.clone()));
        let seen =
            Seen { key, stamp: self.stamp, template, progress: self.progress.clone(), members, must_report: false };
        plan(Some(&self.spec), &seen)
    }

    /// A kill lets only the first few of a step's messages out.
    fn take(&mut self, step: Step, most: usize) {
        let messages = match step {
            Step::Save(_, progress) => return self.progress = progress.map(|progress| *progress),
            Step::Send(messages) => messages,
        };
        for Outgoing { node, content, replaces } in messages.into_iter().take(most) {
            let at: usize = node.as_str()[1..].parse().unwrap();
            let holds = if let Content::Spec(version) = content { version.parse().ok() } else { None };
            assert_eq!(replaces, self.nodes[at].generation);
            self.clock += 1;
            self.nodes[at] = Node { holds, has_answered: false, generation: self.clock, ..self.nodes[at].clone() };
            self.reached.extend(holds.map(|version| (version, at)));
        }
        let is_hurt = |(at, node): &(usize, &Node)| {
            !node.is_silent && node.holds.is_some_and(|version| !node.has_answered || !works(version, *at))
        };
        self.most_hurt = self.most_hurt.max(self.nodes.iter().enumerate().filter(is_hurt).count());
    }

    fn apply(&mut self, version: usize, on_failure: &str) {
        self.clock += 1;
        (self.spec, self.stamp.generation) = (Self::spec(version, on_failure), self.clock);
    }

    /// Runs until nothing is under way, and gives the count of ready nodes.
    fn settle(&mut self) -> Result<usize, Reason> {
        for _ in 0..500 {
            match self.decide() {
                Ok(Plan::Do(steps)) => steps.into_iter().for_each(|step| self.take(step, usize::MAX)),
                Ok(Plan::Ready(result, _)) => return Ok(result.ready),
                Err(fault) if fault.reason != Reason::RollingOut => return Err(fault.reason),
                _ => self.nodes.iter_mut().for_each(|node| node.has_answered |= !node.is_silent),
            }
        }
        panic!("it never settles");
    }

    fn roll(&mut self, version: usize, on_failure: &str) -> Result<usize, Reason> {
        self.apply(version, on_failure);
        self.settle()
    }

    fn holding(&self, version: usize) -> usize {
        self.nodes.iter().filter(|node| node.holds == Some(version)).count()
    }

    fn reached_by(&self, version: usize) -> usize {
        self.reached.iter().filter(|(its, _)| *its == version).count()
    }

    /// Plans until the next messages have been sent.
    fn send_next(&mut self) {
        while let Ok(Plan::Do(steps)) = self.decide() {
            steps.into_iter().for_each(|step| self.take(step, usize::MAX));
        }
    }
}

#[test]
fn a_bad_change_reaches_one_node_and_a_late_failure_is_reverted_on_all() {
    let mut fleet = Fleet::of(10);
    assert_eq!((fleet.roll(10, "revert"), fleet.reached_by(10)), (Err(Reason::RolloutReverted), 1));
    assert_eq!((fleet.roll(15, "revert"), fleet.reached_by(15)), (Err(Reason::RolloutReverted), 7));
    assert_eq!((fleet.holding(1), fleet.most_hurt), (10, 3));
}

#[test]
fn one_halted_change_after_another_breaks_the_same_node() {
    let mut fleet = Fleet::of(10);
    assert_eq!(fleet.roll(11, "halt"), Err(Reason::RolloutHalted));
    assert_eq!((fleet.roll(10, "halt"), fleet.reached_by(10)), (Err(Reason::RolloutHalted), 1));
    assert!(fleet.reached.contains(&(10, 1)));
    assert_eq!((fleet.roll(2, "halt"), fleet.most_hurt), (Ok(10), 3));
}

#[test]
fn a_first_version_that_fails_is_not_deleted() {
    let mut fleet = Fleet::of(10);
    (fleet.nodes, fleet.progress) = (vec![Node::default(); 10], None);
    assert_eq!((fleet.roll(15, "revert"), fleet.holding(15)), (Err(Reason::RolloutHalted), 7));
}

#[test]
fn a_node_that_was_broken_before_reverts_nothing_and_can_be_cured() {
    let mut fleet = Fleet::of(10);
    fleet.nodes[0].is_broken = true;
    assert_eq!((fleet.roll(2, "revert"), fleet.holding(2)), (Err(Reason::NodeFailed), 10));

    fleet.nodes.iter_mut().for_each(|node| node.is_broken = true);
    fleet.apply(3, "revert");
    fleet.send_next();
    assert_eq!(fleet.holding(3), 1);
}

#[test]
fn silent_and_draining_nodes_are_left_out_and_catch_up() {
    let mut fleet = Fleet::of(10);
    (fleet.nodes[0].is_silent, fleet.nodes[1].is_draining) = (true, true);
    assert_eq!((fleet.roll(2, "revert"), fleet.holding(2)), (Err(Reason::NodeSilent), 8));
    fleet.nodes[0].is_silent = false;
    assert_eq!(fleet.settle(), Ok(9));
    fleet.nodes[1].is_draining = false;
    assert_eq!(fleet.settle(), Ok(10));
}

#[test]
fn a_change_that_silences_each_node_is_taken_back_and_stopped() {
    let mut fleet = Fleet::of(10);
    fleet.apply(2, "revert");
    for _ in 0..10 {
        fleet.send_next();
        fleet.nodes.iter_mut().for_each(|node| node.is_silent |= node.holds == Some(2));
    }
    assert_eq!((fleet.settle(), fleet.reached_by(2), fleet.holding(1)), (Err(Reason::RolloutReverted), 4, 10));
}

#[test]
fn only_facts_that_say_so_remove_a_node() {
    let mut fleet = Fleet::of(10);
    (fleet.nodes[0].is_unknown, fleet.nodes[1].is_unselected) = (true, true);
    assert_eq!(fleet.settle(), Err(Reason::NodeSilent));
    assert_eq!([fleet.nodes[0].holds, fleet.nodes[1].holds], [Some(1), None]);

    fleet.nodes.iter_mut().for_each(|node| node.is_unselected = true);
    assert_eq!((fleet.roll(2, "revert"), fleet.holding(1)), (Err(Reason::NoNodes), 9));
}

#[test]
fn no_order_of_changes_kills_and_answers_hurts_more_than_a_batch() {
    for seed in 0..300 {
        let (mut rng, mut fleet) = (fastrand::Rng::with_seed(seed), Fleet::of(10));
        for _ in 0..150 {
            match (rng.u8(..20), fleet.decide()) {
                (0, _) => fleet.apply(rng.usize(1..20), ["revert", "halt"][rng.usize(..2)]),
                (1..10, Ok(Plan::Do(steps))) => steps.into_iter().for_each(|step| fleet.take(step, rng.usize(1..5))),
                _ => fleet.nodes[rng.usize(..10)].has_answered = true,
            }
        }
        assert!(fleet.most_hurt <= 3, "seed {seed}: {} were hurt at once", fleet.most_hurt);
        assert_eq!(fleet.roll(10, "revert"), Err(Reason::RolloutReverted), "seed {seed}");
        let good = number_of(&fleet.progress.as_ref().unwrap().good.as_ref().unwrap().template);
        assert!(good < 10 && fleet.holding(good) == 10, "seed {seed}");
    }
}

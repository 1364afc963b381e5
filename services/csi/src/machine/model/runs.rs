//! Single runs that need two faults, which CI does not explore.

use super::Scenario;
use super::moves::Action::{
    self, BackUp, Boot, DeclareOff, Deliver, Land, LoseLease, PowerOff, Release, Rewind, Step, Sweep,
};
use super::world::World;
use crate::machine::{Next, Progress};

struct Run {
    scenario: Scenario,
    world: World,
}

impl Run {
    fn of_two_claims_on_one_node() -> Self {
        Self { scenario: Scenario::new("single-node-multi-writer", [0, 0], None), world: World::new(2) }
    }

    #[track_caller]
    fn take(&mut self, actions: &[Action]) {
        for action in actions {
            let Some(next) = self.scenario.make(&self.world, *action) else { panic!("{action:?} is not possible") };
            self.world = next;
        }
    }

    /// Makes a claim's next calls, each to its end.
    #[track_caller]
    fn call(&mut self, claim: usize, count: usize) {
        for _ in 0..count {
            self.take(&[Step(claim)]);
            if !self.world.requests.is_empty() {
                self.take(&[Deliver(0)]);
            }
            self.take(&[Land(*self.world.pending.first().unwrap())]);
        }
    }
}

#[test]
fn a_claim_that_was_written_off_does_not_hide_its_neighbours_mount_after_a_rewind() {
    let mut run = Run::of_two_claims_on_one_node();
    run.take(&[Step(0), Step(1)]);
    run.call(1, 2);
    run.take(&[Step(1), PowerOff(0), Deliver(0), DeclareOff(1), Step(1), BackUp, Step(1), Boot(0), Sweep(0)]);
    run.call(0, 3);
    run.take(&[Rewind(true), Sweep(0)]);
    assert!(matches!(run.scenario.next(&run.world, 0), Some(Next::Published(_))));
}

#[test]
fn a_report_of_what_was_written_off_does_not_vouch_for_a_later_attach() {
    let mut run = Run::of_two_claims_on_one_node();
    run.take(&[Step(0)]);
    run.call(0, 1);
    run.take(&[Step(0), Deliver(0), PowerOff(0), DeclareOff(0), Step(0)]);
    run.call(0, 1);
    run.take(&[Step(0), Boot(0), Step(1)]);
    run.call(1, 1);
    run.take(&[BackUp, Release(1)]);
    run.call(1, 1);
    run.take(&[Rewind(true), Sweep(0)]);
    assert_eq!(run.world.record.unwrap().nodes["a"].attach, Progress::Unsure);
}

#[test]
fn an_attach_that_is_under_way_stays_unsettled_when_the_node_reports_a_departure() {
    let mut run = Run::of_two_claims_on_one_node();
    run.take(&[Step(0)]);
    run.call(0, 2);
    run.take(&[Release(0)]);
    run.call(0, 2);
    run.take(&[Step(0), Step(1)]);
    run.call(1, 1);
    run.take(&[Step(1), BackUp, Rewind(true), Sweep(0), Step(0), Sweep(0), Step(0), Deliver(0), LoseLease, Sweep(0)]);
    assert_eq!(run.world.record.unwrap().nodes["a"].attach, Progress::Raising);
}

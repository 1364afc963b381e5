//! Checks every interleaving of two claims on one volume, within a budget of faults, around the real planner, record
//! and node logic. `PILLION_MODEL_FAULTS` raises the budget. `lifetime` is a second model, of a volume from its create to
//! its destroy, on a plugin that may fail for ever.
//!
//! The model assumes four things. A plugin answers a repeated call only once the first has landed. An operator declares
//! a node off only when it is. If that node returns, and a rewind then loses its return, it answers when it is asked.
//! A controller's own call leaves with its checkpoint, and has ended by the time that NATS and the controller have been
//! restored. `docs/limits.md` states what follows if they do not hold.

mod lifetime;
mod moves;
mod runs;
mod world;

use pillion_schemas::kinds::volume::VolumeSpec;
use pillion_schemas::{Key, Stamp};
use stateright::{Checker, Model, Property};

use super::{HoldOptions, MachineId, Placement, VolumeSettings};
use moves::Action;
use world::{Violation, World};

pub(super) fn volume(access_mode: &str) -> VolumeSettings {
    let spec = serde_json::json!({"external_id": "v", "access_mode": access_mode});
    VolumeSettings::of(&serde_json::from_value::<VolumeSpec>(spec).unwrap(), None)
}

fn machine(node: &str, boot: u8) -> MachineId {
    MachineId { boot: boot.to_string(), state_id: 0, node_id: node.to_owned().try_into().ok() }
}

pub(super) fn placement(claim: &Key, boot: u8) -> Placement {
    let (machine, target_path) = (machine(claim.scope.as_str(), boot), claim.name.to_string());
    Placement { machine, session: 0, staging_path: Some("s".into()), target_path, foreign: None, offer: None }
}

pub(super) fn options(id: u64, read_only: bool) -> HoldOptions {
    HoldOptions {
        id,
        read_only,
        attaches: true,
        can_attach_read_only: false,
        claim_stamp: Stamp::default(),
        volume_stamp: Stamp::default(),
    }
}

/// A safeguard can be taken out, to show that the model needs it.
#[derive(Clone, Copy, PartialEq)]
enum Safeguard {
    Fencing,
    WriteAhead,
    Settling,
    /// After a start, nothing is granted until the other nodes have answered.
    AskingFirst,
    /// A node's first report outranks the record.
    NodeReports,
}

struct Scenario {
    volume: VolumeSettings,
    /// Each claim comes with the index of its node.
    claims: [(Key, usize); 2],
    faults: u8,
    without: Option<Safeguard>,
}

const NODES: [&str; 2] = ["a", "b"];

impl Scenario {
    fn new(access_mode: &str, nodes: [usize; 2], without: Option<Safeguard>) -> Self {
        let claims =
            [0, 1].map(|index| (format!("claim.{}.p.c{index}", NODES[nodes[index]]).parse().unwrap(), nodes[index]));
        let faults = std::env::var("PILLION_MODEL_FAULTS").map_or(1, |count| count.parse().unwrap());
        Self { volume: volume(access_mode), claims, faults, without }
    }
}

impl Model for Scenario {
    type State = World;
    type Action = moves::Action;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(self.faults)]
    }

    fn actions(&self, world: &World, moves: &mut Vec<Action>) {
        self.moves(world, moves);
    }

    fn next_state(&self, world: &World, step: Action) -> Option<World> {
        self.make(world, step)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("exclusion", |_, world: &World| {
                // An attach that no node has heard of can be lost with the records. It mounts nothing.
                world.rewinds > 0 || (0..2).filter(|node| world.may_be_attached(*node)).count() <= 1
            }),
            Property::always("one writer", |_, world: &World| {
                (0..2).filter(|node| world.may_be_staged(*node)).count() <= 1
            }),
            Property::always("order", |scenario: &Self, world| scenario.is_in_order(world)),
            Property::always("nothing in use is undone", |_, world: &World| {
                world.violation != Some(Violation::UndidWhatIsInUse)
            }),
            Property::always("a detach follows a clean node", |_, world: &World| {
                world.violation != Some(Violation::DetachedEarly)
            }),
            Property::always("write-ahead", |scenario: &Self, world: &World| {
                world.rewinds > 0 || scenario.is_covered(world)
            }),
            Property::always("settling", |_, world: &World| world.violation != Some(Violation::Overtook)),
            Property::always("no way back", |_, world: &World| world.violation != Some(Violation::TurnedBack)),
            Property::always("a detach names its node", |_, world: &World| {
                world.violation != Some(Violation::WrongNodeId)
            }),
            // Each move raises the revision or uses something up, so with this bound every run ends...
            Property::always("calls cease", |_, world: &World| {
                world.revision < 120 && world.claims.iter().all(|claim| claim.holds_taken < 8)
            }),
            // ...and where it can end, all is as it was asked for.
            Property::always("liveness", |scenario: &Self, world| scenario.is_done(world) || scenario.can_go_on(world)),
            Property::sometimes("a call outlives its caller", |_, world: &World| world.has_an_abandoned_call()),
            Property::sometimes("two controllers at once", |_, world: &World| {
                world.controllers.iter().all(Option::is_some)
            }),
            Property::sometimes("a request is overtaken", |_, world: &World| world.has_a_stale_request()),
            Property::sometimes("a rewind loses a live mount's record", |_, world: &World| {
                world.record.is_none() && world.claims.iter().any(|claim| claim.task_runs)
            }),
            Property::sometimes("a dead node is written off", |_, world: &World| world.has_a_write_off()),
        ]
    }
}

fn check(scenario: Scenario) -> impl Checker<Scenario> {
    scenario.checker().threads(2).finish_when(stateright::HasDiscoveries::AnyFailures).spawn_dfs().join()
}

fn passes(scenario: Scenario) {
    let checker = check(scenario);
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

fn fails(without: Safeguard, property: &'static str) {
    let scenario = Scenario::new("single-node-writer", [0, 1], Some(without));
    let finish = stateright::HasDiscoveries::AnyOf([property].into());
    scenario.checker().finish_when(finish).spawn_dfs().join().assert_any_discovery(property);
}

#[test]
fn two_nodes_that_want_one_volume_keep_every_invariant() {
    passes(Scenario::new("single-node-writer", [0, 1], None));
}

#[test]
fn two_claims_that_share_a_node_keep_every_invariant() {
    passes(Scenario::new("single-node-multi-writer", [0, 0], None));
}

#[test]
fn without_fencing_an_old_request_mounts_what_was_given_up() {
    fails(Safeguard::Fencing, "order");
}

#[test]
fn without_the_checkpoint_a_call_is_not_on_record() {
    fails(Safeguard::WriteAhead, "write-ahead");
}

#[test]
fn without_settling_a_publish_lands_after_its_unpublish() {
    fails(Safeguard::Settling, "write-ahead");
}

#[test]
fn without_asking_the_nodes_first_a_rewind_lets_a_second_writer_in() {
    fails(Safeguard::AskingFirst, "one writer");
}

#[test]
fn without_trusting_the_nodes_reports_a_rewind_unmounts_what_is_in_use() {
    fails(Safeguard::NodeReports, "nothing in use is undone");
}

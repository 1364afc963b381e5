//! Checks a volume from its create to its destroy, with claims on two nodes, around the real planners and record.
//!
//! The plugin may fail any one call, or all of them, for ever, in any way, and the controller may die in any call. Leases, fences and
//! rewinds are left to the other model. This one assumes that a plugin answers a repeated call only once the first has
//! landed. A call that was overruled can still land after the volume has gone to another node. That is the risk which
//! the override names, so "one writer" judges each grant by what is mounted at that time.

mod controller;
mod plugin;
mod world;

use pillion_schemas::kinds::volume::OnDelete;
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::machine::{Doubts, Growth};
use world::{Action, Violation, World};

/// A guard can be taken out, to show that a property needs it.
#[derive(Clone, Copy, PartialEq)]
enum Guard {
    /// `assume_detached` passes over a failed call.
    Override,
    /// A node unmounts what the plugin will not.
    OwnUnmount,
    /// A volume whose create or destroy fails can be orphaned.
    Orphaning,
    /// A node looks at its mount table after an unmount.
    MountTable,
    /// A node whose release was overruled is asked again before the volume goes elsewhere.
    AskingAgain,
    /// A destroy needs `on_delete: destroy`.
    OnDelete,
    /// A spec that follows a tombstone takes the destroy back.
    TakingBack,
    /// A volume's own steps wait for its holds.
    Holds,
    /// Every create of a volume gives the same name.
    OneName,
    /// A create is on record before it is made.
    WriteAhead,
    /// An expansion goes on to the nodes.
    NodeExpansion,
}

struct Lifetime {
    on_delete: OnDelete,
    growth: Growth,
    faults: u8,
    without: Option<Guard>,
}

impl Lifetime {
    fn has(&self, guard: Guard) -> bool {
        self.without != Some(guard)
    }
}

impl Model for Lifetime {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(self.faults)]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        actions.extend(world.actions());
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        self.after(world, action)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn never(violation: Violation, world: &World) -> bool {
            world.plugin.violation != Some(violation)
        }
        vec![
            Property::always("a way out", |model: &Self, world| model.can_escape(world)),
            Property::always("one writer", |_, world| never(Violation::SecondWriter, world)),
            Property::always("nothing is destroyed unasked", |_, world| never(Violation::DestroyedUnasked, world)),
            Property::always("nothing held is destroyed", |_, world| never(Violation::DestroyedInUse, world)),
            Property::always("offline means offline", |_, world| never(Violation::GrownInUse, world)),
            Property::always("one volume", |_, world: &World| world.plugin.volumes.len() <= 1),
            Property::always("no leak", |_, world| never(Violation::Leaked, world)),
            Property::always("ready is true", |model: &Self, world| model.is_ready_true(world)),
            Property::sometimes("a call is overruled", |_, world: &World| world.doubts != Doubts::default()),
            Property::sometimes("a volume is grown in use", |_, world: &World| {
                world.plugin.volumes.values().any(|volume| volume.usable == world::LARGE)
            }),
        ]
    }
}

fn model(on_delete: OnDelete, growth: Growth, without: Option<Guard>) -> Lifetime {
    let faults = std::env::var("PILLION_MODEL_FAULTS").map_or(1, |count| count.parse().unwrap());
    Lifetime { on_delete, growth, faults, without }
}

fn passes(on_delete: OnDelete, growth: Growth) {
    let checker = model(on_delete, growth, None).checker().threads(2).finish_when(HasDiscoveries::AnyFailures);
    let checker = checker.spawn_bfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn a_volume_that_grows_online_and_is_destroyed_keeps_every_invariant() {
    passes(OnDelete::Destroy, Growth::Online);
}

#[test]
fn a_volume_that_grows_offline_and_is_kept_keeps_every_invariant() {
    passes(OnDelete::Keep, Growth::Offline);
}

#[test]
fn each_property_fails_without_its_guard() {
    for (guard, on_delete, property) in [
        (Guard::Override, OnDelete::Keep, "a way out"),
        (Guard::OwnUnmount, OnDelete::Keep, "a way out"),
        (Guard::Orphaning, OnDelete::Destroy, "a way out"),
        (Guard::MountTable, OnDelete::Keep, "one writer"),
        (Guard::AskingAgain, OnDelete::Keep, "one writer"),
        (Guard::OnDelete, OnDelete::Keep, "nothing is destroyed unasked"),
        (Guard::TakingBack, OnDelete::Destroy, "nothing is destroyed unasked"),
        (Guard::Holds, OnDelete::Destroy, "nothing held is destroyed"),
        (Guard::Holds, OnDelete::Keep, "offline means offline"),
        (Guard::OneName, OnDelete::Keep, "one volume"),
        (Guard::WriteAhead, OnDelete::Destroy, "no leak"),
        (Guard::NodeExpansion, OnDelete::Keep, "ready is true"),
    ] {
        let checker = model(on_delete, Growth::Offline, Some(guard)).checker();
        checker.finish_when(HasDiscoveries::AnyOf([property].into())).spawn_bfs().join().assert_any_discovery(property);
    }
}

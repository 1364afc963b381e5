//! The state of the lifetime model, and what users and faults can do to it.

use pillion_schemas::kinds::Size;

use super::plugin::{Fate, Method, Plugin};
use super::{Guard, Lifetime};
use crate::machine::{Call, Direction, Doubts, Effect, Layer, VolumeRecord};

pub(super) const SMALL: Size = Size(1);
pub(super) const LARGE: Size = Size(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Violation {
    SecondWriter,
    DestroyedUnasked,
    DestroyedInUse,
    GrownInUse,
    Leaked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Resource {
    Live,
    Deleted,
    /// It was deleted, and has been applied again.
    Reapplied,
    Orphaned,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Claim {
    Published,
    Released,
    /// It is released, with `assume_detached`.
    Forced,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct World {
    pub(super) resource: Resource,
    pub(super) capacity: Size,
    /// Each node has one claim.
    pub(super) claims: [Claim; 2],
    pub(super) record: Option<VolumeRecord>,
    pub(super) doubts: Doubts,
    pub(super) plugin: Plugin,
    /// A destroy has been sent since the resource was last live.
    pub(super) is_doomed: bool,
    pub(super) creates: u8,
    faults_left: u8,
}

/// The controller takes a step for the volume, or for the claim on a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Actor {
    Volume,
    Claim(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Step(Actor, Fate),
    /// The controller dies after its call, before it has recorded how that ended.
    StepAndDie(Actor, Fate),
    Land(usize),
    Break(Option<Method>, Fate),
    SetCapacity(Size),
    SetResource(Resource),
    SetClaim(usize, Claim),
}

const ACTORS: [Actor; 3] = [Actor::Volume, Actor::Claim(0), Actor::Claim(1)];
const FAILURES: [Fate; 7] = [
    Fate::Fails(Effect::NotSent),
    Fate::Fails(Effect::Refused),
    Fate::Fails(Effect::NotFound),
    Fate::Fails(Effect::Partial),
    Fate::Fails(Effect::Unknown),
    Fate::ActsAndFails,
    Fate::LandsLate,
];

fn breakages() -> impl Iterator<Item = Action> {
    let calls = |layer| [Direction::Up, Direction::Down].map(|direction| Method::OnNode(Call { layer, direction }));
    let on_nodes = [Layer::Attach, Layer::Stage, Layer::Publish].into_iter().flat_map(calls);
    let methods = [Method::Create, Method::Expand, Method::NodeExpand, Method::Destroy].into_iter().chain(on_nodes);
    let methods = methods.map(Some).chain([None]);
    let failures = methods.flat_map(|method| FAILURES.map(|fate| (method, fate)));
    // NOT_FOUND to a destroy is the plugin's word that the volume is gone, and nothing could show that to be a lie.
    let is_believed = |(method, fate): &(Option<Method>, Fate)| {
        matches!(method, None | Some(Method::Destroy)) && *fate == Fate::Fails(Effect::NotFound)
    };
    let lies = [Layer::Stage, Layer::Publish].map(|layer| (Some(calls(layer)[1]), Fate::Lies));
    failures
        .filter(move |breakage| !is_believed(breakage))
        .chain(lies)
        .map(|(method, fate)| Action::Break(method, fate))
}

impl World {
    pub(super) fn new(faults_left: u8) -> Self {
        let (resource, capacity, claims) = (Resource::Live, SMALL, [Claim::Published; 2]);
        let (record, doubts, plugin) = Default::default();
        Self { resource, capacity, claims, record, doubts, plugin, is_doomed: false, creates: 0, faults_left }
    }

    pub(super) fn actions(&self) -> Vec<Action> {
        let mut actions = Vec::from(ACTORS.map(|actor| Action::Step(actor, Fate::Works)));
        actions.extend((0..self.plugin.pending.len()).map(Action::Land));
        let least =
            self.record.as_ref().and_then(VolumeRecord::made).map_or(SMALL, |made| made.least_after(self.capacity));
        match self.resource {
            Resource::Live => actions.extend(
                [LARGE, least].map(Action::SetCapacity).into_iter().chain([Action::SetResource(Resource::Deleted)]),
            ),
            Resource::Deleted => actions.push(Action::SetResource(Resource::Reapplied)),
            _ => {}
        }
        for (node, claim) in self.claims.iter().enumerate() {
            actions
                .push(Action::SetClaim(node, if *claim == Claim::Published { Claim::Released } else { Claim::Forced }));
        }
        if self.faults_left > 0 {
            for actor in ACTORS {
                let honest = FAILURES.into_iter().filter(|fate| *fate != Fate::Fails(Effect::NotFound));
                actions.extend(honest.map(|fate| Action::Step(actor, fate)));
                actions.extend(
                    [Fate::Works, Fate::LandsLate, Fate::Fails(Effect::NotSent)]
                        .map(|fate| Action::StepAndDie(actor, fate)),
                );
            }
            actions.extend(breakages().filter(|_| self.plugin.broken.is_none()));
        }
        actions
    }
}

impl Lifetime {
    /// Returns `None` if the action changes nothing.
    pub(super) fn after(&self, before: &World, action: Action) -> Option<World> {
        let mut world = before.clone();
        match action {
            Action::Step(actor, fate) => self.step(&mut world, actor, fate, false)?,
            Action::StepAndDie(actor, fate) => self.step(&mut world, actor, fate, true)?,
            Action::Land(index) => drop(world.plugin.land(before.plugin.pending.iter().nth(index)?)),
            Action::Break(method, fate) => world.plugin.broken = Some((method, fate)),
            Action::SetCapacity(size) => world.capacity = size,
            Action::SetResource(resource) => world.resource = resource,
            Action::SetClaim(node, claim) => world.claims[node] = claim,
        }
        if world == *before {
            return None;
        }
        let is_a_fault = match action {
            Action::Step(_, fate) => fate != Fate::Works,
            _ => matches!(action, Action::StepAndDie(..) | Action::Break(..)),
        };
        world.faults_left -= u8::from(is_a_fault);
        Some(world)
    }

    /// Checks that one override frees the claims, whatever the plugin does, and that one more at most ends the resource.
    pub(super) fn can_escape(&self, world: &World) -> bool {
        let mut world = World { claims: [Claim::Forced; 2], ..world.clone() };
        self.retry(&mut world, |world| world.record.as_ref().is_none_or(|record| record.nodes.is_empty())) && {
            let mut is_gone_as = |resource| {
                world.resource = if world.resource == Resource::Gone { Resource::Gone } else { resource };
                self.retry(&mut world, |world| world.resource == Resource::Gone)
            };
            is_gone_as(Resource::Deleted) || (self.has(Guard::Orphaning) && is_gone_as(Resource::Orphaned))
        }
    }

    /// Lets the controller take its steps, with no new fault, until `is_done`.
    fn retry(&self, world: &mut World, is_done: impl Fn(&World) -> bool) -> bool {
        (0..12).any(|_| {
            for actor in ACTORS.into_iter().filter(|_| !is_done(world)).collect::<Vec<_>>() {
                self.step(world, actor, Fate::Works, false);
            }
            is_done(world)
        })
    }
}

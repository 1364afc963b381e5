//! The model's controller and nodes: the real plans and records, with the calls going to the model's plugin.

use pillion_schemas::Key;
use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::volume::{OnDelete, VolumeSpec};

use super::plugin::{Fate, Method, Request};
use super::world::{Actor, Claim, Resource, Violation, World};
use super::{Guard, Lifetime};
use crate::machine::model::{NODES, options, placement};
use crate::machine::{
    Call, Direction, Doubt, Effect, Growth, Intent, Layer, Made, Next, Operation, Order, Progress, Step, Unmount,
    Verdict, VolumeRecord, VolumeSettings, VolumeStep, Wish, overrule, plan, plan_volume,
};

fn key(node: usize) -> Key {
    static KEYS: std::sync::LazyLock<[Key; 2]> =
        std::sync::LazyLock::new(|| NODES.map(|node| format!("claim.{node}.p.c").parse().unwrap()));
    KEYS[node].clone()
}

fn spec(capacity: Size) -> VolumeSpec {
    static SPEC: std::sync::LazyLock<VolumeSpec> = std::sync::LazyLock::new(|| {
        serde_json::from_value(serde_json::json!({"create": {"capacity": "1B"}, "access_mode": "single-node-writer"}))
            .unwrap()
    });
    let mut spec = SPEC.clone();
    spec.create.as_mut().unwrap().capacity = capacity;
    spec
}

fn store(world: &mut World, record: &VolumeRecord) {
    // The count does its job only between controllers, and it would keep equal states apart.
    world.record = Some(VolumeRecord { calls: 0, ..record.clone() }).filter(|record| !record.is_empty());
}

impl Lifetime {
    /// Returns `None` if there is no step to take.
    pub(super) fn step(&self, world: &mut World, actor: Actor, fate: Fate, dies: bool) -> Option<()> {
        let record = match actor {
            Actor::Volume => self.step_volume(world, fate)?,
            Actor::Claim(node) => self.step_claim(world, node, fate)?,
        };
        if !dies {
            store(world, &record);
        }
        Some(())
    }

    fn wish(&self, world: &World) -> Option<Wish> {
        let order = Order::of(&spec(world.capacity))?;
        let destroys = self.on_delete == OnDelete::Destroy || !self.has(Guard::OnDelete);
        Some(match world.resource {
            Resource::Live => Wish::Make(order),
            Resource::Reapplied if self.has(Guard::TakingBack) => Wish::TakeBack,
            Resource::Deleted | Resource::Reapplied if destroys => Wish::Destroy(order),
            Resource::Deleted | Resource::Reapplied | Resource::Orphaned => Wish::Keep,
            Resource::Gone => return None,
        })
    }

    /// A volume that is `ready` exists at its size, and so does its file system wherever a claim has it.
    pub(super) fn is_ready_true(&self, world: &World) -> bool {
        let is_ready = world.resource == Resource::Live
            && self.wish(world).is_some_and(|wish| plan_volume(&wish, world.record.as_ref(), self.growth) == Ok(None));
        let made = world.record.as_ref().and_then(VolumeRecord::made);
        let is_published = (0..2).any(|node| matches!(self.next(world, node), Some(Next::Published(_))));
        let volume = made.and_then(|made| world.plugin.volumes.get(&made.id));
        !is_ready || volume.is_some_and(|it| world.capacity <= if is_published { it.usable } else { it.size })
    }

    /// Returns the record as it is to be stored after the step.
    fn step_volume(&self, world: &mut World, fate: Fate) -> Option<VolumeRecord> {
        let volume = VolumeSettings::of(&spec(world.capacity), world.record.as_ref().and_then(VolumeRecord::made));
        let mut record = VolumeRecord::for_hold(world.record.as_ref(), &volume);
        let mut seen = world.record.clone();
        seen.iter_mut().filter(|_| !self.has(Guard::Holds)).for_each(|record| record.nodes.clear());
        let request = |method, node, size| Request { method, volume: volume.id.clone(), node, size };
        let is_in_use = (0..2).any(|node| world.plugin.is_mounted(node) && record.nodes.contains_key(NODES[node]));
        match plan_volume(&self.wish(world)?, seen.as_ref(), self.growth).ok()? {
            None => self.finish(world)?,
            Some(VolumeStep::Create(order)) => self.create(world, &mut record, order, fate)?,
            Some(VolumeStep::Expand(size)) => {
                world.plugin.note(Violation::GrownInUse, self.growth == Growth::Offline && is_in_use);
                let failure = world.plugin.call(request(Method::Expand, 0, size), fate);
                record.made_mut()?.after_expand(size, failure.map_or(Ok((size, self.has(Guard::NodeExpansion))), Err));
            }
            Some(VolumeStep::ExpandOn { node, .. }) => {
                let failure = world.plugin.call(request(Method::NodeExpand, 0, world.capacity), fate);
                record.made_mut()?.after_expand_on(&node, failure.is_some());
            }
            Some(VolumeStep::Note(made)) => *record.made_mut()? = made,
            Some(VolumeStep::Destroy) => {
                let is_asked =
                    self.on_delete == OnDelete::Destroy && (world.resource == Resource::Deleted || world.is_doomed);
                world.plugin.note(Violation::DestroyedUnasked, !is_asked);
                world.plugin.note(Violation::DestroyedInUse, is_in_use);
                world.is_doomed = true;
                let before = record.begin_destroy()?;
                store(world, &record);
                let failure = world.plugin.call(request(Method::Destroy, 0, Size(0)), fate);
                record.provision = record.provision.take()?.after_destroy(before, failure);
            }
            Some(VolumeStep::Forget) => record.forget(),
        }
        Some(record)
    }

    /// Ends a deletion that has no step left.
    fn finish(&self, world: &mut World) -> Option<()> {
        let plugin = &mut world.plugin;
        let is_left =
            !plugin.volumes.is_empty() || plugin.pending.iter().any(|request| request.method == Method::Create);
        plugin.note(
            Violation::Leaked,
            self.on_delete == OnDelete::Destroy && world.resource == Resource::Deleted && is_left,
        );
        world.resource = match world.resource {
            Resource::Live => return None,
            Resource::Reapplied => Resource::Live,
            _ => Resource::Gone,
        };
        world.is_doomed = false;
        Some(())
    }

    fn create(&self, world: &mut World, record: &mut VolumeRecord, order: Order, fate: Fate) -> Option<()> {
        let size = order.create.capacity;
        let before = record.begin_create("v".into(), order);
        if self.has(Guard::WriteAhead) {
            store(world, record);
        }
        let mut id = record.provision.as_ref()?.name.clone();
        if !self.has(Guard::OneName) {
            world.creates = (world.creates + 1) % 2;
            id += &world.creates.to_string();
        }
        let failure = world.plugin.call(Request { method: Method::Create, volume: id.clone(), node: 0, size }, fate);
        // A volume that was there is taken at the size that its file system has.
        let capacity = world.plugin.volumes.get(&id).map_or(size, |volume| volume.usable);
        let made = Made {
            id,
            context: Default::default(),
            topology: Default::default(),
            asked: size,
            capacity,
            expansion: None,
            is_uneven: false,
        };
        record.provision = record.provision.take()?.after_create(before, failure.map_or(Ok(made), Err));
        Some(())
    }

    fn next(&self, world: &World, node: usize) -> Option<Next> {
        let made = world.record.as_ref().and_then(|record| record.provision.as_ref()?.usable());
        let declared = made
            .filter(|_| world.resource == Resource::Live)
            .map(|made| VolumeSettings::of(&spec(world.capacity), Some(made)));
        let intent =
            if world.claims[node] == Claim::Published { Intent::Publish { read_only: false } } else { Intent::RELEASE };
        plan(&key(node), &intent, declared.as_ref(), world.record.as_ref()).ok()
    }

    fn step_claim(&self, world: &mut World, node: usize, fate: Fate) -> Option<VolumeRecord> {
        let Next::Step(step) = self.next(world, node)? else { return None };
        let (mut record, other) = (world.record.clone()?, 1 - node);
        match step {
            Step::TakeHold(hold) => {
                let is_asked = self.has(Guard::AskingAgain)
                    && world.doubts.about(&hold.volume.id).any(|it| it.node == NODES[other]);
                if is_asked && world.plugin.is_mounted(other) {
                    return None;
                }
                world.plugin.note(Violation::SecondWriter, world.plugin.is_mounted(other));
                record = VolumeRecord::for_hold(Some(&record), &hold.volume);
                if !hold.displaces.is_empty() {
                    record.release_hold(&key(other));
                }
                record.take(&key(node), placement(&key(node), 0), &options(0, false));
            }
            Step::Refresh(volume) => record.volume = *volume,
            Step::ReleaseHold => drop(record.release_hold(&key(node))),
            Step::WriteOff => unreachable!("no node is declared off"),
            Step::Call { call, goal } => {
                let mut operation = record.checkpoint(&key(node), call, goal, None)?;
                operation.is_forced = world.claims[node] == Claim::Forced && self.has(Guard::Override);
                store(world, &record);
                let (failure, is_overruled) = self.call(world, &record.volume.id, node, &operation, fate);
                if is_overruled {
                    world.doubts.raise(Doubt {
                        volume_id: record.volume.id.clone(),
                        node: NODES[node].into(),
                        node_id: None,
                    });
                }
                record.nodes.get_mut(NODES[node])?.record_outcome(&operation, failure);
                record.hold_mut(&key(node))?.waiting = failure.map(|_| String::new());
            }
        }
        Some(record)
    }

    /// Returns how the call counts, and whether that is so only by the override.
    fn call(
        &self,
        world: &mut World,
        id: &str,
        node: usize,
        operation: &Operation,
        fate: Fate,
    ) -> (Option<Effect>, bool) {
        let (call @ Call { layer, direction }, is_forced) = (operation.call, operation.is_forced);
        let failure =
            world.plugin.call(Request { method: Method::OnNode(call), volume: id.into(), node, size: Size(0) }, fate);
        if direction == Direction::Up || layer == Layer::Attach {
            let overruled = failure.filter(|_| is_forced).and_then(|failure| overrule(call, failure));
            return (overruled.unwrap_or(failure), overruled.is_some());
        }
        let looks = self.has(Guard::MountTable);
        let has_unmounted = looks && is_forced && self.has(Guard::OwnUnmount) && world.plugin.up.remove(&(node, layer));
        let unmount = Unmount { leaves_traces: true, is_repeat: operation.before == Progress::Lowering, is_forced };
        match unmount.verdict(failure, looks && world.plugin.up.contains(&(node, layer))) {
            Verdict::Done => (None, has_unmounted),
            Verdict::Overruled => (None, true),
            Verdict::StillMounted => (failure.filter(|effect| !effect.is_an_answer()).or(Some(Effect::Partial)), false),
            Verdict::Failed => (failure, false),
        }
    }
}

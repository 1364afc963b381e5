//! Reconciles `volume`. A pass makes, grows or destroys the volume, checks that it exists, and reports its holds.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_runtime::{Goal, Plan, Reconciler, Waker, Want};
use pillion_schemas::kinds::volume::{OnDelete, Volume, VolumeResult, VolumeSpec};
use pillion_schemas::text::quote;
use pillion_schemas::{Change, Fault, Invalid, Key, Reason, Warning};
use pillion_sys::LockGuard;

use super::{Controller, PLUGIN};
use crate::machine::{Growth, Made, Order, VolumeRecord, VolumeSettings, VolumeStep, Wish, in_use, plan_volume};

pub(super) struct Volumes {
    controller: Arc<Controller>,
    /// Claims are woken once for each generation that they can claim. Waking them at every pass would defeat their backoff.
    announced: Mutex<HashMap<String, u64>>,
    /// Each of these was deleted with `on_delete: destroy` and its data was left, for the reason in the warning.
    spared: Mutex<HashMap<String, Warning>>,
}

pub(super) struct Seen {
    name: String,
    /// The newest spec counts for a deletion too, since it may correct a secret that the deletion needs.
    spec: Option<VolumeSpec>,
    wish: Wish,
    record: Option<VolumeRecord>,
    growth: Growth,
    warnings: Vec<Warning>,
    /// Only a step, or giving up an id, has to wait for the lock. Otherwise a slow call must not delay the status.
    lock: Option<LockGuard>,
}

impl Seen {
    fn next(&self) -> Result<Option<VolumeStep>, Fault> {
        plan_volume(&self.wish, self.record.as_ref(), self.growth)
    }

    fn made(&self) -> Option<&Made> {
        self.record.as_ref()?.made()
    }
}

fn result(spec: &VolumeSpec, record: Option<&VolumeRecord>) -> VolumeResult {
    let result = record.map(VolumeRecord::summary).unwrap_or_default();
    VolumeResult {
        external_id: spec.external_id.clone().unwrap_or(result.external_id),
        on_delete: spec.on_delete,
        ..result
    }
}

/// Checks whether a spec with `external_id` names the very volume that is held.
fn is_given_again(spec: &VolumeSpec, record: &VolumeRecord) -> bool {
    record.provision.is_none()
        && !record.nodes.is_empty()
        && record.volume.is_same_volume(&VolumeSettings::of(spec, None))
}

/// Checks whether `next` names the volume of the record. One that was made keeps its id if its provision is lost.
fn is_same_volume(current: &VolumeSpec, next: &VolumeSpec, record: &VolumeRecord) -> bool {
    let mut settings = VolumeSettings::of(next, record.made());
    if current.create.is_some() && next.create.is_some() {
        settings.id.clone_from(&record.volume.id);
    }
    record.volume.is_same_volume(&settings)
}

/// Refuses what would change a volume that pillion has made into another.
fn check_change(current: &VolumeSpec, next: &VolumeSpec, record: &VolumeRecord) -> Result<(), Invalid> {
    let (Some(order), Some(provision), Some(made)) = (Order::of(next), &record.provision, record.made()) else {
        return Ok(());
    };
    let least = made.least_after(current.create.as_ref().map_or(made.asked, |create| create.capacity));
    Invalid::unless(order.create.capacity >= least, || {
        format!("a volume cannot shrink, so `capacity` must be at least {least}")
    })?;
    Invalid::unless(order.is_alike(&provision.order), || {
        "`parameters`, `topology` and `attachment_mode` cannot change once the volume is made".into()
    })
}

impl Volumes {
    pub(super) fn new(controller: Arc<Controller>) -> Self {
        Self { controller, announced: Mutex::default(), spared: Mutex::default() }
    }

    fn announce(&self, key: &Key) -> Result<(), Fault> {
        let (controller, name) = (&self.controller, key.name.as_str());
        let generation =
            controller.declared(name)?.and(controller.volumes.newest(key)?).map(|(generation, _)| generation);
        let known = match generation {
            Some(generation) => self.announced.lock().insert(name.into(), generation),
            None => self.announced.lock().remove(name),
        };
        if known != generation {
            controller.on_volume.wake(name);
        }
        Ok(())
    }

    /// A goal can say that the resource is gone while a newer message says otherwise, and then nothing is destroyed.
    fn wish(&self, goal: &Goal<VolumeSpec>, record: Option<&VolumeRecord>) -> Result<Wish, Fault> {
        let (name, order) = (goal.key.name.as_str(), goal.last_spec().and_then(Order::of));
        if goal.wanted().is_some() {
            self.spared.lock().remove(name);
            return Ok(order.map_or(Wish::Use, Wish::Make));
        }
        let destroys = goal.last_spec().is_some_and(|spec| spec.on_delete == OnDelete::Destroy)
            && !self.has_accepted_keep(&goal.key);
        // A repeated create finds a volume whose provision was lost with a damaged record.
        let is_lost = record.is_some_and(|record| record.provision.is_none() && !record.nodes.is_empty())
            || self.controller.store.is_damaged(name);
        Ok(match (self.controller.volumes.intent(&goal.key), order) {
            // Claims that hold the volume go on, and a deletion that waited for them would keep the new spec out for ever.
            (Some(Want::Present(next)), _) if record.is_some_and(|record| is_given_again(&next, record)) => Wish::Use,
            (Some(Want::Present(_)), _) => Wish::TakeBack,
            (Some(Want::Gone(_)), Some(order)) if destroys && is_lost => Wish::Make(order),
            (Some(Want::Gone(_)), Some(order)) if destroys && !self.spares(&goal.key, record)? => Wish::Destroy(order),
            _ => Wish::Keep,
        })
    }

    /// The last accepted spec is not yet the one in force while it is taking back a deletion.
    fn has_accepted_keep(&self, key: &Key) -> bool {
        matches!(self.controller.volumes.newest(key), Ok(Some((_, spec))) if spec.on_delete == OnDelete::Keep)
    }

    /// Returns why the volume must not be destroyed, if another resource names it.
    fn objection(&self, key: &Key, made: &Made) -> Result<Option<String>, Fault> {
        let other = self.controller.namesake(key, &made.id)?;
        Ok(other.map(|other| format!("volume {} {} names {} too", other.scope, other.name, quote(&made.id))))
    }

    /// Checks whether the data is to be left after all, and notes why for the last status.
    fn spares(&self, key: &Key, record: Option<&VolumeRecord>) -> Result<bool, Fault> {
        let Some(made) = record.and_then(VolumeRecord::made) else { return Ok(false) };
        let Some(why) = self.objection(key, made)? else {
            self.spared.lock().remove(key.name.as_str());
            return Ok(false);
        };
        let warning = Warning::new(Reason::Conflict, format!("the data was left and not destroyed, since {why}"));
        let (controller, mut spared) = (&self.controller, self.spared.lock());
        // A warning is needed only until its resource has gone.
        spared.retain(|name, _| controller.volume_key(name).is_ok_and(|key| controller.volumes.stamp(&key).is_some()));
        spared.insert(key.name.to_string(), warning);
        Ok(true)
    }

    async fn read(&self, goal: &Goal<VolumeSpec>, lock: Option<LockGuard>) -> Result<Seen, Fault> {
        let (controller, name) = (&self.controller, goal.key.name.as_str());
        let record = if lock.is_some() { controller.store.settled(name).await? } else { controller.store.get(name)? };
        let newest = if goal.wanted().is_some() { None } else { controller.volumes.newest(&goal.key)? };
        let spec =
            newest.map(|(_, spec)| spec).filter(|spec| spec.create.is_some()).or_else(|| goal.last_spec().cloned());
        let (wish, mut growth) = (self.wish(goal, record.as_ref())?, Growth::Never);
        if let (Wish::Make(order), Some(made)) = (&wish, record.as_ref().and_then(VolumeRecord::made))
            && order.create.capacity > made.capacity
        {
            growth = controller.client.announced().await?.growth();
        }
        Ok(Seen { name: name.into(), spec, wish, record, growth, warnings: Vec::new(), lock })
    }

    /// Waits for all that has to come before a step, and so before the volume's lock is taken.
    async fn prepare(&self, seen: &Seen, step: Option<&VolumeStep>, waker: &Waker) -> Result<(), Fault> {
        let controller = &self.controller;
        match (step, &seen.spec) {
            (Some(VolumeStep::Create(_)), _) => controller.ensure_prefix().await,
            (Some(VolumeStep::ExpandOn { node, .. }), _) => {
                controller.on_node.add(node, waker);
                controller.sweep_queue.wait_for(node).await
            }
            (Some(VolumeStep::Destroy), Some(spec)) => {
                let volume = VolumeSettings::of(spec, seen.made());
                controller.check_no_alias_is_held(&seen.name, &volume.id)?;
                controller.check_unused((&seen.name, &volume), |node| controller.on_node.add(node, waker)).await
            }
            _ => Ok(()),
        }
    }

    /// The runtime takes an identity before a pass, so the id of a volume that was made in this one needs another.
    fn check_owner(&self, key: &Key, made: &Made, waker: &Waker) -> Result<(), Fault> {
        match self.controller.volumes.owner_of(&made.id) {
            Some(owner) if owner != *key => {
                let message = format!("{} already belongs to volume {} {}", quote(&made.id), owner.scope, owner.name);
                Err(Fault::stalled(Reason::Conflict, message))
            }
            Some(_) => Ok(()),
            None => {
                waker.wake();
                Ok(())
            }
        }
    }

    async fn warnings(&self, key: &Key, spec: &VolumeSpec, seen: &Seen) -> Result<Vec<Warning>, Fault> {
        let (controller, volume) = (&self.controller, VolumeSettings::of(spec, seen.made()));
        let mut warnings = controller.warnings_about(&volume.id);
        if seen.made().and_then(Made::on_nodes).is_some() {
            warnings.push(Warning::new(
                Reason::ExpansionPending,
                "the file system grows when a claim next mounts it to write",
            ));
        }
        // A spec that takes back a deletion is never rejected, since that would leave the destroy in force.
        if let Some((create, made)) =
            spec.create.as_ref().zip(seen.made()).filter(|(create, made)| create.capacity < made.asked)
        {
            let message = format!("a volume cannot shrink to {}, so it stays at {}", create.capacity, made.capacity);
            warnings.push(Warning::new(Reason::Unsupported, message));
        }
        // A hold that is under way is about to show whether the volume exists.
        let is_new = LazyCell::new(|| !controller.volumes.is_ready(key));
        let is_in_doubt = |record: &VolumeRecord| {
            let has_failed = record.all().any(|(.., hold)| hold.waiting.is_some());
            !record.has_anything_up() && (*is_new || has_failed || record.nodes.is_empty())
        };
        if seen.record.as_ref().is_none_or(is_in_doubt) {
            warnings.extend(Box::pin(controller.validate(&volume, *is_new)).await?);
        }
        Ok(warnings)
    }
}

impl Reconciler for Volumes {
    type Kind = Volume;
    type Seen = Seen;
    type Step = VolumeStep;

    /// An expansion takes a step for each node that has the volume.
    const ROUNDS: usize = 64;

    fn identities(&self, key: &Key, spec: &VolumeSpec) -> BTreeSet<String> {
        self.controller.id_in(key, spec).into_iter().collect()
    }

    fn on_message(&self, key: &Key) {
        self.controller.note_names(key);
    }

    /// A create can give an id that is another resource's.
    fn on_outcome(&self, key: &Key, fault: Option<&Fault>) {
        if fault.is_some_and(|fault| fault.reason == Reason::Conflict) {
            self.controller.note_names(key);
        }
    }

    fn admit(&self, key: &Key, current: &VolumeSpec, next: &Change<VolumeSpec>) -> Result<(), Invalid> {
        let Ok(Some(record)) = self.controller.store.get(key.name.as_str()) else { return Ok(()) };
        let refused = match next {
            Change::Apply(spec) if !is_same_volume(current, spec, &record) => {
                check_change(current, spec, &record)?;
                "`external_id`, `access_mode` and `attachment_mode` cannot change"
            }
            Change::Apply(spec) => return check_change(current, spec, &record),
            Change::Orphan => "it cannot be orphaned",
            // The tombstone would drop the waiting spec, and go by the one before.
            Change::Delete if current.on_delete == OnDelete::Destroy && self.has_accepted_keep(key) => {
                return Err(Invalid::new(
                    "the change to `on_delete: keep` was not in force yet; apply it, and then delete it again",
                ));
            }
            Change::Delete => return Ok(()),
        };
        in_use(record.all()).map_or(Ok(()), |held| Err(Invalid::new(format!("{refused} while {}", held.message()))))
    }

    fn result_so_far(&self, goal: &Goal<VolumeSpec>) -> Option<VolumeResult> {
        Some(result(goal.last_spec()?, self.controller.store.get(goal.key.name.as_str()).ok()?.as_ref()))
    }

    /// The record is gone by now, so only the last status still has the volume's id and size.
    fn final_result(&self, goal: &Goal<VolumeSpec>) -> Option<(VolumeResult, Vec<Warning>)> {
        let volumes = &self.controller.volumes;
        let VolumeResult { external_id, capacity_bytes, overrides, .. } = volumes.last_result(&goal.key)?;
        let spared = self.spared.lock().get(goal.key.name.as_str()).cloned();
        let on_delete = match volumes.intent(&goal.key) {
            Some(Want::Gone(Some(spec))) if spared.is_none() => spec.on_delete,
            _ => OnDelete::Keep,
        };
        let result = VolumeResult { external_id, capacity_bytes, on_delete, overrides, ..VolumeResult::default() };
        Some((result, Vec::from_iter(spared)))
    }

    /// A claim may have been taking its hold while the message was admitted.
    async fn orphan(&self, goal: &Goal<VolumeSpec>) -> Result<(), Fault> {
        let (controller, name) = (&self.controller, goal.key.name.as_str());
        let _lock = controller.locks.lock(name).await;
        let Some(record) = controller.store.settled(name).await? else { return Ok(()) };
        plan_volume(&Wish::Keep, Some(&record), Growth::Never)?;
        controller.forget(name, record).await
    }

    async fn observe(&self, goal: &Goal<VolumeSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let (controller, name) = (&self.controller, goal.key.name.as_str());
        self.announce(&goal.key)?;
        controller.metadata.until_complete().await?;
        let is_leaving = goal.wanted().is_none() || !goal.stale.is_empty();
        if is_leaving {
            controller.grants.until_open().await?;
        }
        controller.on_node.add(PLUGIN, waker);
        let mut seen = self.read(goal, None).await?;
        if let Some(made) = seen.made().filter(|_| matches!(seen.wish, Wish::Make(_))) {
            self.check_owner(&goal.key, made, waker)?;
        }
        // The step may be another once the lock is held, and then that one has to be prepared.
        let mut prepared = None;
        while (is_leaving && seen.lock.is_none()) || seen.next().is_ok_and(|step| step.is_some() && step != prepared) {
            (prepared, seen.lock) = (seen.next().unwrap_or_default(), None);
            // The future is boxed, since most passes take no step and should not carry its state.
            Box::pin(self.prepare(&seen, prepared.as_ref(), waker)).await?;
            let lock = controller.locks.lock(name).await;
            controller.volumes.check_current(&goal.key)?;
            seen = self.read(goal, Some(lock)).await?;
        }
        if seen.next() == Ok(None) {
            if let Some(spec) = goal.wanted() {
                seen.warnings = self.warnings(&goal.key, spec, &seen).await?;
            }
            controller.on_node.remove(PLUGIN, waker);
        }
        Ok(seen)
    }

    fn plan(goal: &Goal<VolumeSpec>, seen: &Seen) -> Result<Plan<VolumeStep, VolumeResult>, Fault> {
        if let Some(step) = seen.next()? {
            return Ok(Plan::Do(vec![step]));
        }
        let Some(spec) = goal.wanted() else { return Ok(Plan::Gone) };
        if let Some(record) = &seen.record
            && !record.volume.is_same_volume(&VolumeSettings::of(spec, record.made()))
            && let Some(held) = in_use(record.all())
        {
            return Err(held);
        }
        Ok(Plan::Ready(result(spec, seen.record.as_ref()), seen.warnings.clone()))
    }

    async fn apply(&self, seen: &mut Seen, step: VolumeStep) -> Result<(), Fault> {
        let (controller, name) = (&self.controller, &seen.name);
        let key = controller.volume_key(name)?;
        // A destroy that has begun is repeated whatever its own resource wants by now, but never at another's cost.
        if let Some(made) = seen.made().filter(|_| step == VolumeStep::Destroy)
            && let Some(why) = self.objection(&key, made)?
        {
            return Err(Fault::awaited(Reason::Conflict, format!("the destroy does not go on, since {why}")));
        }
        let is_ending = controller.volumes.live(&key)?.is_none();
        let done = match (&seen.spec, seen.record.take()) {
            (Some(spec), record) => Box::pin(controller.provide(name, spec, record.as_ref(), step)).await,
            (None, Some(record)) => controller.forget(name, record).await,
            (None, None) => Ok(()),
        };
        done.map_err(|fault| {
            let command = format!("pillion delete volume {} {name} --orphan", controller.plugin);
            let hint =
                format!("{}. Or give up with `{command}`, which may leave the volume in the storage", fault.hint());
            if is_ending { fault.with_hint(hint) } else { fault }
        })
    }
}

//! Reconciles `claim`. A pass moves its volume's state machine, one checkpointed call at a time.
//!
//! `observe` only reads. Where the records may be behind a node, it waits for the background task to sweep that node.

use std::fmt;
use std::sync::Arc;

use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::kinds::claim::{Claim, ClaimResult, ClaimSpec, ClaimStep, Existing, Want};
use pillion_schemas::{Change, Fault, Invalid, Key, Reason, Warning};

use super::grants::UNMOUNT_BY_HAND;
use super::steps::{LockedVolume, Receipt, receipt_name};
use super::{Controller, PLUGIN};
use crate::machine::{Intent, Next, Step, VolumeSettings, plan};

pub(super) struct Claims(pub(super) Arc<Controller>);

pub(super) struct Seen {
    locked: LockedVolume,
    intent: Intent,
    declared: Option<VolumeSettings>,
    /// The volume's spec has `create`, so it is only a matter of time until there is one to claim.
    is_on_order: bool,
    receipt: Option<Receipt>,
    /// The controller has to do this before the state machine can go on.
    prerequisite: Option<Action>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Advance(Step),
    /// The claim has no hold, and its node is declared off and silent. The volume may be attached there under this id.
    PassOver(Option<String>),
    SaveReceipt(Option<Receipt>),
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Advance(step) => step.fmt(f),
            Self::PassOver(_) => Step::WriteOff.fmt(f),
            Self::SaveReceipt(_) => f.write_str("update the receipt of the last release"),
        }
    }
}

impl Seen {
    fn next(&self) -> Result<Next, Fault> {
        let LockedVolume { claim, name, record, .. } = &self.locked;
        plan(claim, &self.intent, self.declared.as_ref(), record.as_ref()).map_err(|fault| match fault.reason {
            Reason::VolumeUnknown if self.is_on_order => {
                Fault::passing(fault.reason, format!("the volume `{name}` has not been made yet"))
                    .with_hint("If this lasts, see the status of the `volume` resource")
            }
            Reason::VolumeUnknown => Fault::awaited(fault.reason, format!("there is no volume `{name}` to claim")),
            _ => fault,
        })
    }
}

impl Reconciler for Claims {
    type Kind = Claim;
    /// There is nothing to see for the tombstone of a claim that holds nothing and is not on record.
    type Seen = Option<Seen>;
    type Step = Action;

    /// One pass may take a whole release and then a whole publish, with a call to settle at each layer.
    const ROUNDS: usize = 16;

    fn admit(&self, key: &Key, current: &ClaimSpec, next: &Change<ClaimSpec>) -> Result<(), Invalid> {
        // A hold that cannot be read, or whose write got no answer, may well be there.
        let (store, volume) = (&self.0.store, current.volume.as_str());
        let is_in_doubt = store.in_doubt(volume) && !self.0.locks.is_locked(volume);
        let held = is_in_doubt || store.has_hold(volume, key) != Ok(false);
        let stays_published = |spec: &ClaimSpec| spec.want == Want::Published && current.want == Want::Published;
        let refused = match next {
            Change::Apply(spec) if spec.volume != current.volume => "`volume` cannot change",
            Change::Apply(spec) if spec.read_only != current.read_only && stays_published(spec) => {
                "`read_only` cannot change"
            }
            Change::Orphan => "it cannot be orphaned",
            _ => return Ok(()),
        };
        Invalid::unless(!held, || format!("{refused} while the claim holds `{}`; release it first", current.volume))
    }

    async fn orphan(&self, goal: &Goal<ClaimSpec>) -> Result<(), Fault> {
        self.0.receipts.put(&receipt_name(&goal.key), None).await
    }

    async fn observe(&self, goal: &Goal<ClaimSpec>, waker: &Waker) -> Result<Option<Seen>, Fault> {
        let (controller, node) = (&self.0, goal.key.scope.as_str());
        if let Some(spec) = goal.last_spec().filter(|_| !controller.nodes.has_reported(node)) {
            controller.note_unreported(&goal.key, spec);
        }
        controller.metadata.until_complete().await?;
        if controller.nodes.is_unasked(node) {
            // If the node is silent, each step that needs its report says so.
            let _ = controller.sweep_queue.wait_for(node).await;
        }
        let Some(name) = self.volume_of(goal)? else {
            controller.on_node.add(node, waker);
            if controller.declared_off(&goal.key).is_none() && !controller.is_confirmed_off(node, None) {
                controller.nodes.check_reported(node)?;
            }
            self.check_nothing_is_left(&goal.key)?;
            controller.on_node.remove(node, waker);
            return Ok(None);
        };
        // The waker is registered before reading, so that no change can slip in unseen.
        controller.on_volume.add(&name, waker);
        [node, PLUGIN].into_iter().for_each(|topic| controller.on_node.add(topic, waker));

        let mut seen = self.read(goal, &name).await?;
        let mut next = seen.next();
        let needs_a_report = next == Ok(Next::Released) && !controller.nodes.has_reported(node);
        if seen.prerequisite.is_none() && (needs_a_report || matches!(next, Ok(Next::Step(_)))) {
            // The future is boxed, since most passes take no step and should not carry its state.
            seen = Box::pin(self.wait_for_nodes(goal, seen, waker)).await?;
            next = seen.next();
        }
        if seen.prerequisite.is_some() {
            return Ok(Some(seen));
        }
        if next == Ok(Next::Released) {
            self.check_nothing_is_left(&goal.key)?;
        }
        // The record may be from before a rewind. A silent node keeps the `ready` that it has, and gets no new one.
        if matches!(next, Ok(Next::Published(_)))
            && !controller.nodes.has_reported(node)
            && !controller.claims.is_ready(&goal.key)
        {
            controller.nodes.check_reported(node)?;
        }
        if matches!(next, Ok(Next::Published(_) | Next::Released)) {
            controller.on_volume.remove(&name, waker);
            [node, PLUGIN].into_iter().for_each(|topic| controller.on_node.remove(topic, waker));
        }
        Ok(Some(seen))
    }

    fn plan(goal: &Goal<ClaimSpec>, seen: &Option<Seen>) -> Result<Plan<Action, ClaimResult>, Fault> {
        let Some(seen) = seen else { return Ok(Plan::Gone) };
        if let Some(action) = &seen.prerequisite {
            return Ok(Plan::Do(vec![action.clone()]));
        }
        Ok(match seen.next()? {
            Next::Step(step) => Plan::Do(vec![Action::Advance(step)]),
            Next::Released if goal.wanted().is_some() => {
                let warnings = seen.receipt.as_ref().map(Receipt::warnings).unwrap_or_default();
                Plan::Ready(ClaimResult { path: None, step: ClaimStep::Released }, warnings)
            }
            _ if seen.receipt.is_some() => Plan::Do(vec![Action::SaveReceipt(None)]),
            Next::Published(path) => {
                let hold = seen.locked.record.as_ref().and_then(|record| record.of(&goal.key));
                let writable = hold.filter(|(_, hold)| hold.is_writable).map(|_| {
                    Warning::new(Reason::NotReadOnly, "the plugin has published the volume, but not read-only")
                });
                Plan::Ready(ClaimResult { path: Some(path), step: ClaimStep::Published }, Vec::from_iter(writable))
            }
            Next::Released => Plan::Gone,
        })
    }

    async fn apply(&self, seen: &mut Option<Seen>, action: Action) -> Result<(), Fault> {
        let Some(Seen { locked, declared, .. }) = seen else { return Ok(()) };
        // The futures are boxed, since most passes take no step and should not carry its calls.
        match action {
            Action::Advance(step) => Box::pin(self.0.carry_out(locked, step)).await,
            Action::PassOver(node_id) => Box::pin(self.0.pass_over(locked, declared.as_ref(), node_id)).await,
            Action::SaveReceipt(receipt) => self.0.receipts.put(&receipt_name(&locked.claim), receipt.as_ref()).await,
        }
    }
}

impl Claims {
    /// Returns the name of the record that has the claim's hold, or else of the volume that it asks for.
    fn volume_of(&self, goal: &Goal<ClaimSpec>) -> Result<Option<String>, Fault> {
        let controller = &self.0;
        // A hold that a node reported may be under another name than the spec now gives.
        let names = match goal.last_spec() {
            Some(_) => controller.metadata.get()?.adopted.values().cloned().collect(),
            None => controller.store.names(),
        };
        let has_it = |name: &String| controller.store.has_hold(name, &goal.key) == Ok(true);
        Ok(names.into_iter().find(has_it).or_else(|| goal.last_spec().map(|spec| spec.volume.to_string())))
    }

    /// A claim with no hold may still have a mount, if both sides have lost their records of it.
    fn check_nothing_is_left(&self, claim: &Key) -> Result<(), Fault> {
        let Some(path) = self.0.nodes.stray_at(claim) else { return Ok(()) };
        Err(Fault::awaited(Reason::StillMounted, format!("{path} is still mounted")).with_hint(UNMOUNT_BY_HAND))
    }

    /// Waits for each node that the next step depends on. A sweep takes volumes' locks, so this one's is given up.
    async fn wait_for_nodes(&self, goal: &Goal<ClaimSpec>, mut seen: Seen, waker: &Waker) -> Result<Seen, Fault> {
        let (controller, claim, node) = (&self.0, &goal.key, goal.key.scope.as_str());
        let (mut is_swept, mut is_granted) = (false, false);
        loop {
            let (name, next) = (seen.locked.name.clone(), seen.next());
            let is_new = matches!(next, Ok(Next::Step(Step::TakeHold(_))));
            match next {
                Ok(Next::Released) if self.may_be_called_released(goal) => return Ok(seen),
                Ok(Next::Step(_) | Next::Released) if !is_swept && controller.nodes.is_due(node, is_new) => {
                    drop(seen);
                    let swept = controller.sweep_queue.wait_for(node).await;
                    // A release must not wait for a node that is dead.
                    if is_new {
                        swept?;
                    }
                    is_swept = true;
                }
                Ok(Next::Released) if controller.declared_off(claim).is_none() => {
                    return controller.nodes.check_reported(node).map(|()| seen);
                }
                Ok(Next::Released) => {
                    return Ok(Seen { prerequisite: self.check_off(&seen).await?, ..seen });
                }
                Ok(Next::Step(step)) if !is_granted => {
                    let Some((volume, read_only)) = step.grant(claim, seen.locked.record.as_ref()) else {
                        return Ok(seen);
                    };
                    drop(seen);
                    let wait_for = |other: &str| controller.on_node.add(other, waker);
                    controller.check_grant(node, (&name, &volume), read_only, wait_for).await?;
                    is_granted = true;
                }
                _ => return Ok(seen),
            }
            seen = self.read(goal, &self.volume_of(goal)?.unwrap_or(name)).await?;
        }
    }

    /// Checks that the node of a claim with no hold is silent, and returns what is left to do about it.
    async fn check_off(&self, Seen { locked, declared, .. }: &Seen) -> Result<Option<Action>, Fault> {
        let (controller, node) = (&self.0, locked.claim.scope.as_str());
        let volume_id = declared.as_ref().map(|volume| volume.id.as_str());
        controller.confirm_off(node, None).await?;
        if controller.is_confirmed_off(node, volume_id) && !controller.metadata.get()?.awaited.contains(node) {
            // Another claim may wait for this one's declaration.
            controller.on_node.wake(node);
            return Ok(None);
        }
        let Some(volume_id) = volume_id else { return Ok(Some(Action::PassOver(None))) };
        let node_id = match controller.id_to_detach_from(node, volume_id).await {
            // The detach that follows is then passed over, and that goes on record.
            Err(_) if locked.assume_detached => {
                controller.metadata.get()?.roster.get(node).filter(|id| !id.is_empty()).cloned()
            }
            found => found.map_err(|fault| controller.with_way_out(locked, fault))?,
        };
        Ok(Some(Action::PassOver(node_id)))
    }

    /// A claim with no hold needs its node's report first, unless it was released before. A `node_is_off` that has yet
    /// to be answered must be acted on, since another claim may wait for it.
    fn may_be_called_released(&self, goal: &Goal<ClaimSpec>) -> bool {
        let (controller, claim) = (&self.0, &goal.key);
        let declares_off = goal.wanted().is_some_and(|spec| spec.node_is_off) && !controller.claims.is_ready(claim);
        controller.nodes.has_reported(claim.scope.as_str())
            || goal.last_spec().is_some_and(|spec| controller.was_released(claim, spec) && !declares_off)
    }

    async fn read(&self, goal: &Goal<ClaimSpec>, name: &str) -> Result<Seen, Fault> {
        let (controller, claim) = (&self.0, &goal.key);
        let _lock = controller.locks.lock(name).await;
        let record = controller.store.settled(name).await?;
        // A sweep may have found the claim's message to be outdated since the pass began.
        controller.claims.check_current(claim)?;
        let existing = goal.wanted().and_then(|spec| spec.existing.as_ref().map(Existing::tidied));
        // A damaged receipt is made anew from the claim's status. To release `existing` a second time could unmount
        // what its program has mounted there since.
        let (receipt, prerequisite) = if controller.receipts.is_damaged(&receipt_name(claim)) {
            let existing = existing.clone().filter(|_| controller.claims.is_ready(claim));
            (None, Some(Action::SaveReceipt(Some(Receipt { existing, ..Receipt::default() }))))
        } else {
            (controller.receipts.settled(&receipt_name(claim)).await?, None)
        };
        let declared = controller.declared(goal.last_spec().map_or(name, |spec| spec.volume.as_str()))?;
        let hold = record.as_ref().and_then(|record| record.of(claim)).map(|(_, hold)| hold);
        let held = record.as_ref().map(|record| &record.volume).zip(hold);
        let is_another = held.zip(declared.as_ref()).is_some_and(|((held, _), declared)| held.id != declared.id);
        // `admit` would have refused this, but a node reported the hold when there was no spec to compare with.
        if let Some((spec, (held, hold))) = goal.wanted().filter(|spec| spec.want == Want::Published).zip(held)
            && hold.is_adopted()
            && (is_another || hold.read_only != (spec.read_only || held.is_read_only()))
        {
            let rule = "its `volume` and `read_only` cannot change until it is released";
            let message = format!("the claim holds `{name}`, and {rule}");
            return Err(Fault::stalled(Reason::Conflict, message).with_hint("Apply it as it was, or release it first"));
        }
        let is_released = receipt.as_ref().is_some_and(|receipt| receipt.existing == existing);
        let intent = match goal.wanted() {
            Some(spec) if spec.want == Want::Published && !is_another => Intent::Publish { read_only: spec.read_only },
            _ => Intent::Release { off: controller.declared_off(claim), existing: existing.filter(|_| !is_released) },
        };
        if let (Intent::Release { .. }, Some(hold)) = (&intent, hold.filter(|hold| !hold.releasing)) {
            controller.claims.check_goal_against(claim, hold.claim_stamp)?;
        }
        // The newest spec counts, since it may be waiting for the very deletion that it is meant to get going.
        let assume_detached = controller.claims.newest(claim)?.is_some_and(|(_, spec)| spec.assume_detached);
        let locked = LockedVolume { claim: claim.clone(), name: name.into(), record, assume_detached, _lock };
        let is_on_order = declared.is_none()
            && controller.volumes.live(&controller.volume_key(name)?)?.is_some_and(|live| live.spec.create.is_some());
        Ok(Seen { locked, intent, declared, is_on_order, receipt, prerequisite })
    }
}

impl Controller {
    /// Returns the generation at which the claim says `node_is_off`, if it does.
    pub(super) fn declared_off(&self, claim: &Key) -> Option<u64> {
        self.claims.newest(claim).ok()?.filter(|(_, spec)| spec.node_is_off).map(|(generation, _)| generation)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use pillion_runtime::Want;
    use pillion_sys::Locks;

    use super::*;

    /// Plans for a released claim that holds nothing.
    fn planned(is_deleted: bool, receipt: Option<Receipt>, prerequisite: Option<Action>) -> Plan<Action, ClaimResult> {
        let key: Key = "claim.a.p.c".parse().unwrap();
        let spec = serde_json::from_value(serde_json::json!({"volume": "v", "want": "released"})).unwrap();
        let want = if is_deleted { Want::Gone(Some(spec)) } else { Want::Present(spec) };
        let _lock = Locks::default().lock("v").now_or_never().unwrap();
        let locked = LockedVolume { claim: key.clone(), name: "v".into(), record: None, assume_detached: false, _lock };
        let seen = Seen { locked, intent: Intent::RELEASE, declared: None, is_on_order: false, receipt, prerequisite };
        Claims::plan(&Goal { key, want, stale: Default::default() }, &Some(seen)).unwrap()
    }

    #[test]
    fn a_receipt_lasts_as_long_as_its_released_claim() {
        let receipt = Some(Receipt { assumed_detached: Some("i-1".into()), ..Receipt::default() });
        let Plan::Ready(_, warnings) = planned(false, receipt.clone(), None) else { panic!("it is not ready") };
        assert_eq!(warnings[0].message, "the plugin never confirmed a detach from `i-1`");
        assert_eq!(planned(true, receipt, None), Plan::Do(vec![Action::SaveReceipt(None)]));
        assert_eq!(planned(true, None, None), Plan::Gone);
    }

    #[test]
    fn a_claim_is_not_released_before_its_silent_node_is_passed_over() {
        let action = Action::PassOver(Some("i-1".into()));
        assert_eq!(planned(false, None, Some(action.clone())), Plan::Do(vec![action]));
    }
}

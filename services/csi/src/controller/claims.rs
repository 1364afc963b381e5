//! A `claim`'s pass: it moves its volume's state machine, one checkpointed call at a time.

use std::sync::Arc;

use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::kinds::claim::{Claim, ClaimResult, ClaimSpec, ClaimStep, Existing, Want};
use pillion_schemas::{Change, Fault, Invalid, Key, Reason, Warning};

use super::grants::UNMOUNT_BY_HAND;
use super::steps::{Receipt, Turn, receipt_name};
use super::{Controller, PLUGIN};
use crate::calls::Volume;
use crate::machine::{Next, Step, Wish, plan};

pub(super) struct Claims(pub(super) Arc<Controller>);

pub(super) struct Seen {
    turn: Turn,
    wish: Wish,
    declared: Option<Volume>,
    receipt: Receipt,
}

impl Seen {
    fn next(&self) -> Result<Next, Fault> {
        let Turn { claim, name, holds, .. } = &self.turn;
        plan(claim, &self.wish, self.declared.as_ref(), holds.as_ref()).map_err(|fault| match fault.reason {
            Reason::VolumeUnknown => Fault::awaited(fault.reason, format!("there is no volume `{name}` to claim")),
            _ => fault,
        })
    }
}

impl Reconciler for Claims {
    type Kind = Claim;
    /// `None` for a tombstone of a claim that holds nothing and is not on record.
    type Seen = Option<Seen>;
    type Step = Step;

    /// A whole release, then a whole publish, with a call to settle at each layer.
    const ROUNDS: usize = 16;

    fn admit(&self, key: &Key, current: &ClaimSpec, next: &Change<ClaimSpec>) -> Result<(), Invalid> {
        // A hold that cannot be read, or whose write got no answer, may well be there.
        let (ledger, volume) = (&self.0.holds, current.volume.as_str());
        let held = (ledger.in_doubt(volume) && !self.0.locks.is_locked(volume))
            || ledger.get(volume).map_or(true, |holds| holds.is_some_and(|holds| holds.of(key).is_some()));
        let refused = match next {
            Change::Apply(spec) if spec.volume != current.volume => "`volume` cannot change",
            Change::Apply(spec)
                if spec.read_only != current.read_only
                    && (spec.want, current.want) == (Want::Published, Want::Published) =>
            {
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
        if let Some(spec) = goal.last_spec().filter(|_| !controller.nodes.is_heard(node)) {
            controller.note_unheard(&goal.key, spec);
        }
        controller.memory.is_complete().await?;
        if controller.nodes.is_unasked(node) {
            // If it is silent, each step that needs its word says so.
            let _ = controller.sweep_if_due(node).await;
        }
        let Some(name) = self.volume_of(goal)? else {
            controller.on_node.add(node, waker);
            if controller.declared_off(&goal.key).is_none() && !controller.is_excused(node) {
                controller.nodes.check_heard(node)?;
            }
            self.check_nothing_is_left(&goal.key)?;
            controller.on_node.remove(node, waker);
            return Ok(None);
        };
        // Before looking, so that no change can slip in unseen.
        controller.on_volume.add(&name, waker);
        [node, PLUGIN].into_iter().for_each(|topic| controller.on_node.add(topic, waker));

        let mut seen = self.look(goal, &name).await?;
        let mut next = seen.next();
        if matches!(next, Ok(Next::Step(_))) || (next == Ok(Next::Released) && !controller.nodes.is_heard(node)) {
            // Boxed, since most passes take no step and should not carry its state.
            seen = Box::pin(self.prepare(goal, seen, waker)).await?;
            next = seen.next();
        }
        if next == Ok(Next::Released) {
            self.check_nothing_is_left(&goal.key)?;
        }
        if matches!(next, Ok(Next::Published(_) | Next::Released)) {
            controller.on_volume.remove(&name, waker);
            [node, PLUGIN].into_iter().for_each(|topic| controller.on_node.remove(topic, waker));
        }
        if matches!((&next, goal.wanted()), (Ok(Next::Published(_)), _) | (Ok(Next::Released), None)) {
            self.orphan(goal).await?;
        }
        Ok(Some(seen))
    }

    fn plan(goal: &Goal<ClaimSpec>, seen: &Option<Seen>) -> Result<Plan<Step, ClaimResult>, Fault> {
        let Some(seen) = seen else { return Ok(Plan::Gone) };
        Ok(match seen.next()? {
            Next::Step(step) => Plan::Do(vec![step]),
            Next::Published(path) => {
                Plan::Ready(ClaimResult { path: Some(path), step: ClaimStep::Published }, Vec::new())
            }
            Next::Released if goal.wanted().is_none() => Plan::Gone,
            Next::Released => {
                let assumed = seen.receipt.assumed_detached.iter().map(|id| {
                    Warning::new(Reason::DetachAssumed, format!("the plugin never confirmed a detach from `{id}`"))
                });
                Plan::Ready(ClaimResult { path: None, step: ClaimStep::Released }, assumed.collect())
            }
        })
    }

    async fn apply(&self, seen: &mut Option<Seen>, step: Step) -> Result<(), Fault> {
        let Some(seen) = seen else { return Ok(()) };
        // Boxed, since most passes take no step and should not carry its calls.
        Box::pin(self.0.carry_out(&seen.turn, step)).await
    }
}

impl Claims {
    /// The name of the record that has the claim's hold, or else of the volume that it asks for.
    fn volume_of(&self, goal: &Goal<ClaimSpec>) -> Result<Option<String>, Fault> {
        let controller = &self.0;
        // A hold that a node reported may be under another name than the spec now gives.
        let names = match goal.last_spec() {
            Some(_) => controller.memory.record()?.adopted.values().cloned().collect(),
            None => controller.holds.names(),
        };
        let has_it = |name: &String| {
            controller.holds.get(name).ok().flatten().is_some_and(|holds| holds.of(&goal.key).is_some())
        };
        Ok(names.into_iter().find(has_it).or_else(|| goal.last_spec().map(|spec| spec.volume.to_string())))
    }

    /// For a claim with no hold. Both sides may have lost their records of its mount.
    fn check_nothing_is_left(&self, claim: &Key) -> Result<(), Fault> {
        self.0.nodes.stray_at(claim).map_or(Ok(()), |path| {
            Err(Fault::awaited(Reason::StillMounted, format!("{path} is still mounted")).with_hint(UNMOUNT_BY_HAND))
        })
    }

    /// Gets the word of each node that the next step depends on. A sweep takes volumes' locks, so this one's is given up meanwhile.
    async fn prepare(&self, goal: &Goal<ClaimSpec>, mut seen: Seen, waker: &Waker) -> Result<Seen, Fault> {
        let (controller, claim, node) = (&self.0, &goal.key, goal.key.scope.as_str());
        let (mut is_swept, mut is_cleared) = (false, false);
        loop {
            let (name, next) = (seen.turn.name.clone(), seen.next());
            let is_new = matches!(next, Ok(Next::Step(Step::Take { .. })));
            match next {
                Ok(Next::Released) if self.may_be_called_released(goal) => return Ok(seen),
                Ok(Next::Step(_) | Next::Released) if !is_swept && controller.nodes.is_due(node, is_new) => {
                    drop(seen);
                    controller.sweep_if_due(node).await.or_else(|fault| if is_new { Err(fault) } else { Ok(()) })?;
                    is_swept = true;
                }
                Ok(Next::Released) if controller.declared_off(claim).is_none() => {
                    return controller.nodes.check_heard(node).map(|()| seen);
                }
                Ok(Next::Released) => {
                    if !controller.pass_over(&seen.turn, seen.declared.as_ref()).await? {
                        return Ok(seen);
                    }
                    drop(seen);
                }
                Ok(Next::Step(step)) if !is_cleared => {
                    let Some((volume, read_only)) = step.grant(claim, seen.turn.holds.as_ref()) else {
                        return Ok(seen);
                    };
                    drop(seen);
                    let wait_for = |other: &str| controller.on_node.add(other, waker);
                    controller.check_grant(claim, (&name, &volume), read_only, wait_for).await?;
                    is_cleared = true;
                }
                _ => return Ok(seen),
            }
            seen = self.look(goal, &self.volume_of(goal)?.unwrap_or(name)).await?;
        }
    }

    /// For a claim with no hold. A declaration that has yet to be answered may be what another claim waits for.
    fn may_be_called_released(&self, goal: &Goal<ClaimSpec>) -> bool {
        let (controller, claim) = (&self.0, &goal.key);
        let declares_off = goal.wanted().is_some_and(|spec| spec.node_is_off) && !controller.claims.is_ready(claim);
        controller.nodes.is_heard(claim.scope.as_str())
            || goal.last_spec().is_some_and(|spec| controller.was_released(claim, spec) && !declares_off)
    }

    async fn look(&self, goal: &Goal<ClaimSpec>, name: &str) -> Result<Seen, Fault> {
        let (controller, claim) = (&self.0, &goal.key);
        let lock = controller.locks.lock(name).await;
        let holds = controller.holds.settled(name).await?;
        // A sweep may have found that since the pass began.
        controller.claims.check_current(claim)?;
        let existing = goal.wanted().and_then(|spec| spec.existing.as_ref().map(Existing::tidied));
        let receipt = controller.receipt(claim, existing.as_ref()).await?;
        let declared = controller.declared(goal.last_spec().map_or(name, |spec| spec.volume.as_str()))?;
        let hold = holds.as_ref().and_then(|holds| holds.of(claim)).map(|(_, hold)| hold);
        let held = holds.as_ref().map(|holds| &holds.volume).zip(hold);
        let is_another = held.zip(declared.as_ref()).is_some_and(|((held, _), declared)| held.id != declared.id);
        // What `admit` refuses, for a hold that a node reported when there was no spec to compare with.
        if let Some((spec, (held, hold))) = goal.wanted().filter(|spec| spec.want == Want::Published).zip(held)
            && hold.is_adopted()
            && (is_another || hold.read_only != (spec.read_only || held.is_read_only()))
        {
            let message = format!(
                "the claim holds `{name}`, and its `volume` and `read_only` cannot change until it is released"
            );
            return Err(Fault::stalled(Reason::Conflict, message).with_hint("Apply it as it was, or release it first"));
        }
        let wish = match goal.wanted() {
            Some(spec) if spec.want == Want::Published && !is_another => Wish::Publish { read_only: spec.read_only },
            _ => Wish::Release {
                off: controller.declared_off(claim),
                existing: existing.filter(|existing| receipt.existing.as_ref() != Some(existing)),
            },
        };
        if let (Wish::Release { .. }, Some(hold)) = (&wish, hold.filter(|hold| !hold.releasing)) {
            controller.claims.world_shows(claim, hold.asked)?;
        }
        // From the newest spec: it may be waiting for the very deletion that it is meant to get going.
        let assume_detached = controller.claims.newest(claim)?.is_some_and(|(_, spec)| spec.assume_detached);
        let turn = Turn { claim: claim.clone(), name: name.into(), holds, assume_detached, _lock: lock };
        Ok(Seen { turn, wish, declared, receipt })
    }
}

impl Controller {
    /// The generation at which the claim says `node_is_off`, if it does.
    pub(super) fn declared_off(&self, claim: &Key) -> Option<u64> {
        self.claims.newest(claim).ok()?.filter(|(_, spec)| spec.node_is_off).map(|(generation, _)| generation)
    }
}

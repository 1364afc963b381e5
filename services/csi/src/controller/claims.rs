//! A `claim`'s pass: it moves its volume's state machine, one checkpointed call at a time.

use std::sync::Arc;

use pillion_runtime::{Goal, Held, Plan, Reconciler, Waker};
use pillion_schemas::kinds::claim::{Claim, ClaimResult, ClaimSpec, Want};
use pillion_schemas::{Change, Fault, Invalid, Key, Name, Reason};

use super::Shared;
use super::caller::Caller;
use super::holds::{Direction, Holds, Layer, Progress};
use super::plan::{Step, plan};
use crate::calls::Volume;

pub(super) struct Claims {
    pub(super) shared: Arc<Shared>,
    pub(super) caller: Caller,
}

/// One volume, locked.
pub(super) struct Seen {
    claim: Key,
    volume: Name,
    declared: Option<Volume>,
    holds: Option<Holds>,
    _turn: Held,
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
        let (ledger, volume) = (&self.shared.holds, current.volume.as_str());
        let held = (ledger.in_doubt(volume) && !self.shared.locks.is_locked(volume))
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

    async fn observe(&self, goal: &Goal<ClaimSpec>, waker: &Waker) -> Result<Option<Seen>, Fault> {
        let (shared, node) = (&self.shared, goal.key.scope.as_str());
        let volume = match goal.last_spec() {
            Some(spec) => spec.volume.clone(),
            None => match self.volume_held_by(&goal.key)? {
                Some(volume) => volume,
                None => return Ok(None),
            },
        };
        let turn = shared.locks.lock(volume.as_str()).await;
        let holds = shared.holds.settled(volume.as_str()).await?;
        let declared = shared.volumes.live(&shared.volume_key(&volume)?)?;
        let declared = declared.filter(|live| live.held.contains(&live.spec.external_id)).map(|live| live.spec.into());

        // Nothing is awaited between the reads and this, so no change can slip in unseen.
        if matches!(plan(goal, declared.as_ref(), holds.as_ref()), Ok(Plan::Ready(..) | Plan::Gone)) {
            shared.on_volume.remove(volume.as_str(), waker);
            shared.on_node.remove(node, waker);
        } else {
            shared.on_volume.add(volume.as_str(), waker);
            shared.on_node.add(node, waker);
        }
        Ok(Some(Seen { claim: goal.key.clone(), volume, declared, holds, _turn: turn }))
    }

    fn plan(goal: &Goal<ClaimSpec>, seen: &Option<Seen>) -> Result<Plan<Step, ClaimResult>, Fault> {
        seen.as_ref().map_or(Ok(Plan::Gone), |seen| plan(goal, seen.declared.as_ref(), seen.holds.as_ref()))
    }

    async fn apply(&self, seen: &mut Option<Seen>, step: Step) -> Result<(), Fault> {
        let Some(seen) = seen else { return Ok(()) };
        let outline = |holds: Option<Holds>| holds.as_ref().map(Holds::summary);
        let before = outline(seen.holds.clone());
        let applied = self.carry_out(seen, step).await;
        // The volume's pass wakes its claims in turn. A retry that changed nothing must not, or it would never back off.
        if outline(self.shared.holds.get(seen.volume.as_str())?) != before {
            self.shared.volumes.wake(&self.shared.volume_key(&seen.volume)?);
        }
        applied
    }
}

impl Claims {
    fn volume_held_by(&self, claim: &Key) -> Result<Option<Name>, Fault> {
        for name in self.shared.holds.names() {
            if self.shared.holds.get(&name)?.is_some_and(|holds| holds.of(claim).is_some()) {
                return Ok(name.parse().ok());
            }
        }
        Ok(None)
    }

    async fn carry_out(&self, seen: &Seen, step: Step) -> Result<(), Fault> {
        let holds = match (step, seen.holds.clone()) {
            (Step::Take { volume, read_only }, holds) => {
                let (placement, attach_read_only) = self.caller.place(&seen.claim, &volume).await?;
                let mut holds = holds.unwrap_or_else(|| Holds::new(volume));
                holds.take(&seen.claim, read_only, placement, attach_read_only);
                holds
            }
            (Step::Refresh(volume), Some(holds)) => Holds { volume, ..holds },
            (Step::LetGo, Some(mut holds)) => {
                holds.let_go(&seen.claim);
                holds
            }
            (Step::Call { layer, call, goal }, Some(holds)) => return self.call(seen, holds, layer, call, goal).await,
            (_, None) => return Err(no_hold()),
        };
        self.shared.holds.put(seen.volume.as_str(), Some(&holds).filter(|holds| !holds.nodes.is_empty())).await
    }

    async fn call(
        &self,
        seen: &Seen,
        mut holds: Holds,
        layer: Layer,
        call: Direction,
        goal: Direction,
    ) -> Result<(), Fault> {
        let (ledger, name, claim) = (&self.shared.holds, seen.volume.as_str(), &seen.claim);
        let before = holds.set(claim, layer, Progress::during(call), goal).ok_or_else(no_hold)?;
        holds.calls += 1;
        ledger.put(name, Some(&holds)).await?;

        let (node, hold) = holds.of(claim).ok_or_else(no_hold)?;
        let outcome = match layer {
            Layer::Attach => self.caller.controller(call, &holds.volume, node).await,
            _ => self
                .caller
                .node(claim, ledger.revision(name), (layer, call), &holds.volume, node, hold)
                .await
                .map(|()| None),
        };
        pillion_runtime::boundary("after a call");

        let after = before.after(call, outcome.as_ref().err().map(|failure| failure.effect));
        holds.set(claim, layer, after, goal);
        if let (Ok(Some(context)), Some(node)) = (&outcome, holds.nodes.get_mut(claim.scope.as_str())) {
            node.publish_context.clone_from(context);
        }
        ledger.put(name, Some(&holds)).await?;
        match outcome {
            // For a call that is only being settled, any answer will do.
            Err(failure) if call == goal || after.is_unsettled() => Err(failure.fault),
            _ => Ok(()),
        }
    }
}

fn no_hold() -> Fault {
    Fault::passing(Reason::StateUnavailable, "the claim's hold is not on record")
}

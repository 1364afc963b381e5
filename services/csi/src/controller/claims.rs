//! A `claim`'s pass: it moves its volume's state machine, one checkpointed call at a time.

use std::sync::Arc;

use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::kinds::claim::{Claim, ClaimResult, ClaimSpec, ClaimStep, Existing, Want};
use pillion_schemas::{Change, Fault, Invalid, Key, Reason, Warning};

use super::steps::{Receipt, Turn, receipt_name};
use super::{Controller, PLUGIN};
use crate::machine::{Next, Step, Wish, plan};

pub(super) struct Claims(pub(super) Arc<Controller>);

pub(super) struct Seen {
    turn: Turn,
    wish: Wish,
    declared: Option<crate::calls::Volume>,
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

    async fn let_go(&self, goal: &Goal<ClaimSpec>) -> Result<(), Fault> {
        self.0.receipts.put(&receipt_name(&goal.key), None).await
    }

    async fn observe(&self, goal: &Goal<ClaimSpec>, waker: &Waker) -> Result<Option<Seen>, Fault> {
        let (controller, node) = (&self.0, goal.key.scope.as_str());
        controller.memory.is_complete().await?;
        if controller.nodes.is_unasked(node) {
            self.ask_before_calling_it_released(goal).await?;
        }
        let Some(name) = self.volume_of(goal)? else { return Ok(None) };
        // Before looking, so that no change can slip in unseen.
        controller.on_volume.add(&name, waker);
        [node, PLUGIN].into_iter().for_each(|topic| controller.on_node.add(topic, waker));

        let mut seen = self.look(goal, &name).await?;
        let mut next = seen.next();
        let is_new = matches!(next, Ok(Next::Step(Step::Take { .. })));
        if matches!(next, Ok(Next::Step(_))) && controller.nodes.is_due(node, is_new) {
            // The sweep takes volumes' locks, so this one's is given up meanwhile.
            drop(seen);
            controller.sweep_if_due(node).await.or_else(|fault| if is_new { Err(fault) } else { Ok(()) })?;
            seen = self.look(goal, &self.volume_of(goal)?.unwrap_or(name.clone())).await?;
            next = seen.next();
        }
        if matches!(next, Ok(Next::Published(_) | Next::Released)) {
            controller.on_volume.remove(&name, waker);
            [node, PLUGIN].into_iter().for_each(|topic| controller.on_node.remove(topic, waker));
        }
        if matches!((&next, goal.wanted()), (Ok(Next::Published(_)), _) | (Ok(Next::Released), None)) {
            self.let_go(goal).await?;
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
        let names =
            if goal.last_spec().is_some() { controller.memory.adopted_names()? } else { controller.holds.names() };
        for name in names {
            if controller.holds.get(&name)?.is_some_and(|holds| holds.of(&goal.key).is_some()) {
                return Ok(Some(name));
            }
        }
        Ok(goal.last_spec().map(|spec| spec.volume.to_string()))
    }

    /// A node that missed the roll call may hold what the records have lost. If it is silent, they are all there is.
    async fn ask_before_calling_it_released(&self, goal: &Goal<ClaimSpec>) -> Result<(), Fault> {
        let holds = self.volume_of(goal)?.map(|name| self.0.holds.get(&name)).transpose()?.flatten();
        let is_wanted = goal.wanted().is_some_and(|spec| spec.want == Want::Published);
        if !is_wanted && holds.is_none_or(|holds| holds.of(&goal.key).is_none()) {
            let _ = self.0.sweep_if_due(goal.key.scope.as_str()).await;
        }
        Ok(())
    }

    async fn look(&self, goal: &Goal<ClaimSpec>, name: &str) -> Result<Seen, Fault> {
        let (controller, claim) = (&self.0, &goal.key);
        let lock = controller.locks.lock(name).await;
        let holds = controller.holds.settled(name).await?;
        let receipt = controller.receipts.settled(&receipt_name(claim)).await?.unwrap_or_default();
        let declared = controller.declared(goal.last_spec().map_or(name, |spec| spec.volume.as_str()))?;
        let is_another = holds
            .as_ref()
            .zip(declared.as_ref())
            .is_some_and(|(holds, declared)| holds.of(claim).is_some() && holds.volume.id != declared.id);
        let wish = match goal.wanted() {
            Some(spec) if spec.want == Want::Published && !is_another => Wish::Publish { read_only: spec.read_only },
            spec => Wish::Release {
                off: controller.declared_off(claim),
                existing: spec
                    .and_then(|spec| spec.existing.as_ref().map(Existing::tidied))
                    .filter(|existing| receipt.existing.as_ref() != Some(existing)),
            },
        };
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

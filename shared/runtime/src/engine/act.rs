//! Letting the reconciler observe, plan and apply, until its plan has no steps.

use std::collections::BTreeSet;

use pillion_schemas::{Fault, Key, Kind, Reason};
use pillion_sys::failpoint;
use serde::Serialize;
use serde_json::{Map, Value};

use super::Engine;
use super::accept::Accepted;
use super::record::Lifecycle;
use super::status::Outcome;
use crate::reconciler::SpecOf;
use crate::store::StoreError;
use crate::{Goal, Plan, Reconciler, Waker, Want};

pub(super) struct Acted {
    pub(super) result: Result<Outcome, Fault>,
    /// These stale identities are now seen to be cleaned up.
    pub(super) cleaned: BTreeSet<String>,
}

pub(super) fn to_object(result: impl Serialize) -> Result<Map<String, Value>, StoreError> {
    match serde_json::to_value(result) {
        Ok(Value::Object(result)) => Ok(result),
        _ => Err(StoreError::Format("a result is not a JSON object".into())),
    }
}

impl<R: Reconciler> Engine<R> {
    pub(super) async fn act(&self, Accepted { record, goal, conflict }: &Accepted<SpecOf<R>>, waker: &Waker) -> Acted {
        if let Some(spec) = goal.wanted()
            && let Err(invalid) = R::Kind::check(&goal.key, spec)
        {
            let fault = Fault::stalled(Reason::SpecOutdated, invalid.within("spec").to_string());
            return Acted { result: Err(fault), cleaned: BTreeSet::new() };
        }
        if let Some(conflict) = conflict {
            return Acted { result: Err(conflict.clone()), cleaned: self.release_contested(goal, waker).await };
        }
        let result = match record.lifecycle {
            Lifecycle::Orphaned => self.reconciler.orphan(goal).await.map(|()| self.gone(goal)),
            // Only the record is left. Looking at the world again could take back a `deleted`.
            Lifecycle::Deleted if self.resources.is_reported_deleted(&waker.id, record.in_force()) => {
                Ok(self.gone(goal))
            }
            Lifecycle::Deleted | Lifecycle::Live => self.converge(goal, waker).await,
        };
        let cleaned = if matches!(result, Ok(Outcome::Ready(..))) { goal.stale.clone() } else { BTreeSet::new() };
        Acted { result, cleaned }
    }

    fn gone(&self, goal: &Goal<SpecOf<R>>) -> Outcome {
        let last = self.reconciler.final_result(goal);
        Outcome::Gone(last.and_then(|(result, warnings)| Some((to_object(result).ok()?, warnings))))
    }

    /// A change that cannot be stored is not acted on, but that is no reason to leave drift alone.
    pub(super) async fn repair_what_is_in_force(&self, waker: &Waker) {
        let (Ok(key), Ok(Some(record))) = (waker.id.parse::<Key>(), self.resources.record(&waker.id)) else { return };
        let Some(spec) = record.spec else { return };
        let is_usable = record.lifecycle == Lifecycle::Live
            && self.resources.check_current(&key).is_ok()
            && R::Kind::check(&key, &spec).is_ok()
            && self.reconciler.identities(&key, &spec).is_subset(&record.held);
        let goal = Goal { key, want: Want::Present(spec), stale: BTreeSet::new() };
        if is_usable && let Err(fault) = self.converge(&goal, waker).await {
            tracing::debug!(%fault, "cannot repair the spec in force");
        }
    }

    /// A resource in conflict keeps its old objects, so that a mistaken rename breaks nothing. But
    /// it gives up those that another waits for, or two that swap theirs would wait for ever.
    async fn release_contested(&self, goal: &Goal<SpecOf<R>>, waker: &Waker) -> BTreeSet<String> {
        let stale = goal.stale.iter().filter(|identity| self.resources.owners.is_awaited(identity)).cloned().collect();
        let goal = Goal { key: goal.key.clone(), want: Want::Gone(goal.last_spec().cloned()), stale };
        if !goal.stale.is_empty() && self.converge(&goal, waker).await.is_ok() { goal.stale } else { BTreeSet::new() }
    }

    async fn converge(&self, goal: &Goal<SpecOf<R>>, waker: &Waker) -> Result<Outcome, Fault> {
        let mut rounds = 0;
        loop {
            let mut seen = self.reconciler.observe(goal, waker).await?;
            let steps = match R::plan(goal, &seen)? {
                Plan::Do(steps) => steps,
                Plan::Gone => return Ok(self.gone(goal)),
                Plan::Ready(result, warnings) => return Ok(Outcome::Ready(to_object(result)?, warnings)),
            };
            rounds += 1;
            for step in steps {
                if rounds > R::ROUNDS {
                    let message = format!("after {} rounds of changes, the next step is still: {step}", R::ROUNDS);
                    return Err(Fault::awaited(Reason::NotConverging, message));
                }
                failpoint("before a step");
                // Leadership is checked as late as it can be, since some outside systems can be neither fenced nor
                // written conditionally.
                if !self.leadership.is_leader().await {
                    return Err(StoreError::NotLeader.into());
                }
                let name = step.to_string();
                let applied = self.reconciler.apply(&mut seen, step).await;
                self.runtime.metrics.step(R::Kind::NAME, applied.is_ok());
                applied.inspect_err(|fault| tracing::debug!(%fault, "failed: {name}"))?;
                tracing::info!("{name}");
                failpoint("after a step");
            }
        }
    }
}

//! What a service supplies for its kind.

use std::collections::BTreeSet;
use std::fmt::Display;

use pillion_schemas::{Change, Fault, Invalid, Key, Kind, Severity, Warning};
use tokio::sync::Semaphore;

use crate::Waker;

pub(crate) type SpecOf<R> = <<R as Reconciler>::Kind as Kind>::Spec;
pub(crate) type ResultOf<R> = <<R as Reconciler>::Kind as Kind>::Result;

/// A pass observes, plans and applies, again and again, until the plan has no steps.
///
/// It is never told why it runs, and it may be dropped at any `await`. None of its methods retries.
pub trait Reconciler: Send + Sync + 'static {
    type Kind: Kind;
    /// This holds all that the planner needs to know of the world.
    type Seen: Send;
    /// A step is one effect. Its text goes into the log, so it must hold no secret.
    type Step: Display + Send;

    /// One pass may apply this many plans before the world counts as not converging.
    const ROUNDS: usize = 4;
    /// Beyond this many, a slow pass holds back new ones. Set it only if all passes wait for one and the same server.
    const MOST_SLOW_PASSES: usize = Semaphore::MAX_PERMITS;
    /// With more resources than this, each waits longer than `--resync`, so that this many have a resync in that time.
    /// Set it only if a resync costs another server something, and drift is also noticed in a cheaper way.
    const MOST_RESYNCS: usize = usize::MAX;
    /// How grave it is that another resource holds an identity which this one wants.
    const CONFLICT: Severity = Severity::Stalled;
    /// A spec that follows an unfinished deletion waits for it. Without this it takes the deletion back, which is needed
    /// where a deletion can be blocked by resources that rely on the new spec.
    const FINISHES_DELETIONS: bool = true;

    /// Names the outside objects that a spec stands for, such as a service's id.
    ///
    /// The runtime lets one resource at a time hold each, and keeps them on record from before the
    /// first effect until clean-up is seen to be done.
    fn identities(&self, _key: &Key, _spec: &SpecOf<Self>) -> BTreeSet<String> {
        BTreeSet::new()
    }

    /// Names a resource that exists with no message, and the spec that it has until one comes, and after a tombstone.
    fn implicit(&self) -> Option<(Key, SpecOf<Self>)> {
        None
    }

    /// Refuses a valid message that must not replace the spec in force.
    fn admit(&self, _key: &Key, _current: &SpecOf<Self>, _next: &Change<SpecOf<Self>>) -> Result<(), Invalid> {
        Ok(())
    }

    /// Tells of a new message before any pass has taken it up. [`crate::Resources::intent`] says what it asks for.
    fn on_message(&self, _key: &Key) {}

    /// Tells how a pass has ended, even one that was stopped before it could observe.
    fn on_outcome(&self, _key: &Key, _fault: Option<&Fault>) {}

    /// Gives the result for the status of a pass that has failed. With none, the status keeps the result that it had.
    fn result_so_far(&self, _goal: &Goal<SpecOf<Self>>) -> Option<ResultOf<Self>> {
        None
    }

    /// Gives the result and the warnings for the `deleted` status. With none, the status keeps the result that it had.
    fn final_result(&self, _goal: &Goal<SpecOf<Self>>) -> Option<(ResultOf<Self>, Vec<Warning>)> {
        None
    }

    /// Runs in place of a pass when the resource is orphaned. A fault keeps it on record.
    fn orphan(&self, _goal: &Goal<SpecOf<Self>>) -> impl Future<Output = Result<(), Fault>> + Send {
        async { Ok(()) }
    }

    /// Reads the world. What cannot be read is a fault, never an absence.
    fn observe(
        &self,
        goal: &Goal<SpecOf<Self>>,
        waker: &Waker,
    ) -> impl Future<Output = Result<Self::Seen, Fault>> + Send;

    /// Makes every decision, with no I/O.
    fn plan(goal: &Goal<SpecOf<Self>>, seen: &Self::Seen) -> Result<Plan<Self::Step, ResultOf<Self>>, Fault>;

    /// Carries out one step. It must be safe to repeat after it has succeeded.
    fn apply(&self, seen: &mut Self::Seen, step: Self::Step) -> impl Future<Output = Result<(), Fault>> + Send;
}

/// What one resource should be.
#[derive(Clone, Debug)]
pub struct Goal<Spec> {
    pub key: Key,
    pub want: Want<Spec>,
    /// The resource holds these identities and no longer wants them. Their objects may never have been made.
    pub stale: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub enum Want<Spec> {
    Present(Spec),
    /// The last spec is kept, unless the tombstone came for a resource that is not on record.
    Gone(Option<Spec>),
}

impl<Spec> Goal<Spec> {
    /// Returns the spec to reach, unless the resource is being deleted.
    pub fn wanted(&self) -> Option<&Spec> {
        match &self.want {
            Want::Present(spec) => Some(spec),
            Want::Gone(_) => None,
        }
    }

    /// Returns the spec to reach, or else the last one.
    pub fn last_spec(&self) -> Option<&Spec> {
        match &self.want {
            Want::Present(spec) => Some(spec),
            Want::Gone(spec) => spec.as_ref(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Plan<Step, Result> {
    /// Apply these in order, then look again.
    Do(Vec<Step>),
    /// The world matches the spec, and nothing stale is left.
    Ready(Result, Vec<Warning>),
    /// Nothing of a deleted resource is left.
    Gone,
}

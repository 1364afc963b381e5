//! The writer as the runtime sees it, once for each kind of resource.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::Arc;

use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::{Fault, Key, Reason, Severity};
use tokio::time::Instant;

use super::Writer;
use crate::declaration::{Declaration, Declaring};
use crate::identity::Identity;
use crate::order::Progress;
use crate::plan::{self, Seen, Step};
use crate::records::declared;

pub(crate) struct EntryReconciler<K>(Arc<Writer>, PhantomData<fn() -> K>);

impl<K: Declaring> EntryReconciler<K> {
    pub(crate) fn new(writer: &Arc<Writer>) -> Self {
        Self(writer.clone(), PhantomData)
    }

    fn goal(&self, Goal { key, want, stale }: &Goal<K::Spec>) -> Goal<Declaration> {
        Goal { key: key.clone(), want: declared::<K>(key, want, &self.0.cache.implied_tenancy()), stale: stale.clone() }
    }
}

// What was seen and the futures are boxed, so that a pass that waits for the rate limit is small.
impl<K: Declaring> Reconciler for EntryReconciler<K> {
    type Kind = K;
    type Seen = Box<Seen>;
    type Step = Step;

    /// A change of protocol under a new name, its clean-up and some lost races take nine rounds. Each of those may
    /// follow a wait for the rate limit, and four more store state.
    const ROUNDS: usize = 2 * 9 + 4;
    /// More would only queue for Consul or for the rate limit, each with its entry in memory.
    const MOST_SLOW_PASSES: usize = 128;
    /// The message that frees the entry may be on its way, as when files are applied together.
    const CONFLICT: Severity = Severity::Awaited;
    const FINISHES_DELETIONS: bool = !K::MAY_BE_NEEDED;

    fn identities(&self, key: &Key, spec: &K::Spec) -> BTreeSet<String> {
        Identity::all(key, &K::declaration(key, spec, &self.0.cache.implied_tenancy()))
    }

    fn on_message(&self, key: &Key) {
        *self.0.last_message.lock() = Some(Instant::now());
        self.0.declare_intent(key);
    }

    fn on_outcome(&self, key: &Key, fault: Option<&Fault>) {
        let progress = match fault.map(|fault| (fault.reason, fault.severity)) {
            None | Some((Reason::NotAccepted, _)) => Progress::Done,
            // The pass has said how far it is.
            Some((Reason::EntryPending, _)) => return,
            Some((Reason::Conflict, _)) => Progress::Displaced,
            Some((_, Severity::Passing)) => Progress::Unchecked,
            Some(_) => Progress::Failed,
        };
        self.0.with_graph(|graph| graph.set_progress(key, progress));
    }

    async fn orphan(&self, goal: &Goal<K::Spec>) -> Result<(), Fault> {
        Box::pin(self.0.orphan(self.goal(goal))).await
    }

    async fn observe(&self, goal: &Goal<K::Spec>, _: &Waker) -> Result<Box<Seen>, Fault> {
        Box::pin(self.0.observe(self.goal(goal))).await
    }

    fn plan(goal: &Goal<K::Spec>, seen: &Box<Seen>) -> Result<Plan<Step, K::Result>, Fault> {
        Ok(match plan::plan(seen)? {
            Plan::Do(steps) => Plan::Do(steps),
            Plan::Gone => Plan::Gone,
            Plan::Ready(entry, mut warnings) => {
                warnings.extend(goal.wanted().into_iter().flat_map(K::warnings));
                Plan::Ready(K::result(entry), warnings)
            }
        })
    }

    async fn apply(&self, seen: &mut Box<Seen>, step: Step) -> Result<(), Fault> {
        self.0.apply(seen, step).await
    }
}

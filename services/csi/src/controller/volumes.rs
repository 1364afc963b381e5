//! A `volume` changes nothing in the world. It reports its holds, and outlasts them.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::kinds::volume::{Volume, VolumeResult, VolumeSpec};
use pillion_schemas::{Change, Fault, Invalid, Key};

use super::Shared;
use super::holds::Holds;
use super::plan::in_use;

pub(super) struct Volumes(pub(super) Arc<Shared>);

impl Volumes {
    /// The holds, once any claim that is just taking one has finished.
    async fn settled_holds(&self, key: &Key) -> Result<Option<Holds>, Fault> {
        let _turn = self.0.locks.lock(key.name.as_str()).await;
        self.0.holds.settled(key.name.as_str()).await
    }
}

impl Reconciler for Volumes {
    type Kind = Volume;
    type Seen = Option<Holds>;
    type Step = Infallible;

    fn identities(_: &Key, spec: &VolumeSpec) -> BTreeSet<String> {
        [spec.external_id.clone()].into()
    }

    fn admit(&self, key: &Key, _: &VolumeSpec, next: &Change<VolumeSpec>) -> Result<(), Invalid> {
        let Ok(Some(holds)) = self.0.holds.get(key.name.as_str()) else { return Ok(()) };
        let refused = match next {
            Change::Apply(spec) if !holds.volume.is_same_thing(&spec.clone().into()) => {
                "`external_id`, `access_mode` and `attachment_mode` cannot change"
            }
            Change::Orphan => "it cannot be orphaned",
            _ => return Ok(()),
        };
        in_use(holds.all()).map_or(Ok(()), |held| Err(Invalid::new(format!("{refused} while {}", held.message()))))
    }

    /// A claim may have been taking its hold while the message was admitted.
    async fn let_go(&self, goal: &Goal<VolumeSpec>) -> Result<(), Fault> {
        Self::plan(goal, &self.settled_holds(&goal.key).await?).map(drop)
    }

    async fn observe(&self, goal: &Goal<VolumeSpec>, _: &Waker) -> Result<Option<Holds>, Fault> {
        self.0.on_volume.wake(goal.key.name.as_str());
        // Only giving up an id has to wait for the lock. Otherwise a slow call must not delay the status.
        if goal.wanted().is_none() || !goal.stale.is_empty() {
            self.settled_holds(&goal.key).await
        } else {
            self.0.holds.get(goal.key.name.as_str())
        }
    }

    fn plan(goal: &Goal<VolumeSpec>, holds: &Option<Holds>) -> Result<Plan<Infallible, VolumeResult>, Fault> {
        let in_the_way =
            |holds: &&Holds| goal.wanted().is_none_or(|spec| !holds.volume.is_same_thing(&spec.clone().into()));
        match (holds.as_ref().filter(in_the_way).and_then(|holds| in_use(holds.all())), goal.wanted()) {
            (Some(held), _) => Err(held),
            (None, Some(_)) => Ok(Plan::Ready(holds.as_ref().map(Holds::summary).unwrap_or_default(), Vec::new())),
            (None, None) => Ok(Plan::Gone),
        }
    }

    async fn apply(&self, _: &mut Option<Holds>, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}

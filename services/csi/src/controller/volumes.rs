//! A `volume` changes nothing in the world. It reports its holds, and outlasts them.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::kinds::volume::{Volume, VolumeResult, VolumeSpec};
use pillion_schemas::{Change, Fault, Invalid, Key, Warning};

use super::Controller;
use crate::machine::{Holds, in_use};

pub(super) struct Volumes {
    controller: Arc<Controller>,
    /// The generation that each volume's claims were last woken for. Waking them at every pass would defeat their backoff.
    announced: Mutex<HashMap<String, u64>>,
}

impl Volumes {
    pub(super) fn new(controller: Arc<Controller>) -> Self {
        Self { controller, announced: Mutex::default() }
    }

    /// The holds, once any claim that is just taking one has finished.
    async fn settled_holds(&self, key: &Key) -> Result<Option<Holds>, Fault> {
        let _turn = self.controller.locks.lock(key.name.as_str()).await;
        self.controller.holds.settled(key.name.as_str()).await
    }
}

impl Reconciler for Volumes {
    type Kind = Volume;
    type Seen = (Option<Holds>, Vec<Warning>);
    type Step = Infallible;

    fn identities(&self, _: &Key, spec: &VolumeSpec) -> BTreeSet<String> {
        [spec.external_id.clone()].into()
    }

    fn admit(&self, key: &Key, _: &VolumeSpec, next: &Change<VolumeSpec>) -> Result<(), Invalid> {
        let Ok(Some(holds)) = self.controller.holds.get(key.name.as_str()) else { return Ok(()) };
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
    async fn orphan(&self, goal: &Goal<VolumeSpec>) -> Result<(), Fault> {
        Self::plan(goal, &(self.settled_holds(&goal.key).await?, Vec::new())).map(drop)
    }

    async fn observe(&self, goal: &Goal<VolumeSpec>, _: &Waker) -> Result<Self::Seen, Fault> {
        let (controller, name) = (&self.controller, goal.key.name.as_str());
        let generation =
            controller.volumes.newest(&goal.key)?.filter(|_| goal.wanted().is_some()).map(|(generation, _)| generation);
        let known = match generation {
            Some(generation) => self.announced.lock().insert(name.into(), generation),
            None => self.announced.lock().remove(name),
        };
        if known != generation {
            controller.on_volume.wake(name);
        }
        controller.memory.is_complete().await?;
        // Only giving up an id has to wait for the lock. Otherwise a slow call must not delay the status.
        let is_leaving = goal.wanted().is_none() || !goal.stale.is_empty();
        if is_leaving {
            controller.grants.until_open().await?;
            controller.volumes.check_current(&goal.key)?;
        }
        let holds = if is_leaving { self.settled_holds(&goal.key).await? } else { controller.holds.get(name)? };
        Ok((holds, goal.wanted().map_or(Vec::new(), |spec| controller.notices.about(&spec.external_id))))
    }

    fn plan(goal: &Goal<VolumeSpec>, (holds, warnings): &Self::Seen) -> Result<Plan<Infallible, VolumeResult>, Fault> {
        let in_the_way =
            |holds: &&Holds| goal.wanted().is_none_or(|spec| !holds.volume.is_same_thing(&spec.clone().into()));
        match (holds.as_ref().filter(in_the_way).and_then(|holds| in_use(holds.all())), goal.wanted()) {
            (Some(held), _) => Err(held),
            (None, Some(_)) => {
                Ok(Plan::Ready(holds.as_ref().map(Holds::summary).unwrap_or_default(), warnings.clone()))
            }
            (None, None) => Ok(Plan::Gone),
        }
    }

    async fn apply(&self, _: &mut Self::Seen, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}

//! Reconciles `volume`, which changes nothing in the world. It reports its holds, and is deleted only after them.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_runtime::{Goal, Plan, Reconciler, Waker};
use pillion_schemas::kinds::volume::{Volume, VolumeResult, VolumeSpec};
use pillion_schemas::{Change, Fault, Invalid, Key, Warning};

use super::Controller;
use crate::machine::{VolumeRecord, in_use};

pub(super) struct Volumes {
    controller: Arc<Controller>,
    /// Claims are woken once for each generation of their volume. Waking them at every pass would defeat their backoff.
    announced: Mutex<HashMap<String, u64>>,
}

impl Volumes {
    pub(super) fn new(controller: Arc<Controller>) -> Self {
        Self { controller, announced: Mutex::default() }
    }

    /// Returns the record, once any claim that is just taking a hold has finished.
    async fn settled_record(&self, key: &Key) -> Result<Option<VolumeRecord>, Fault> {
        let _lock = self.controller.locks.lock(key.name.as_str()).await;
        self.controller.store.settled(key.name.as_str()).await
    }
}

impl Reconciler for Volumes {
    type Kind = Volume;
    type Seen = (Option<VolumeRecord>, Vec<Warning>);
    type Step = Infallible;

    fn identities(&self, _: &Key, spec: &VolumeSpec) -> BTreeSet<String> {
        [spec.external_id.clone()].into()
    }

    fn admit(&self, key: &Key, _: &VolumeSpec, next: &Change<VolumeSpec>) -> Result<(), Invalid> {
        let Ok(Some(record)) = self.controller.store.get(key.name.as_str()) else { return Ok(()) };
        let refused = match next {
            Change::Apply(spec) if !record.volume.is_same_volume(&spec.clone().into()) => {
                "`external_id`, `access_mode` and `attachment_mode` cannot change"
            }
            Change::Orphan => "it cannot be orphaned",
            _ => return Ok(()),
        };
        in_use(record.all()).map_or(Ok(()), |held| Err(Invalid::new(format!("{refused} while {}", held.message()))))
    }

    /// A claim may have been taking its hold while the message was admitted.
    async fn orphan(&self, goal: &Goal<VolumeSpec>) -> Result<(), Fault> {
        Self::plan(goal, &(self.settled_record(&goal.key).await?, Vec::new())).map(drop)
    }

    async fn observe(&self, goal: &Goal<VolumeSpec>, _: &Waker) -> Result<Self::Seen, Fault> {
        let (controller, name) = (&self.controller, goal.key.name.as_str());
        let generation = goal.wanted().and(controller.volumes.newest(&goal.key)?).map(|(generation, _)| generation);
        let known = match generation {
            Some(generation) => self.announced.lock().insert(name.into(), generation),
            None => self.announced.lock().remove(name),
        };
        if known != generation {
            controller.on_volume.wake(name);
        }
        controller.metadata.until_complete().await?;
        // Only giving up an id has to wait for the lock. Otherwise a slow call must not delay the status.
        let is_leaving = goal.wanted().is_none() || !goal.stale.is_empty();
        if is_leaving {
            controller.grants.until_open().await?;
            controller.volumes.check_current(&goal.key)?;
        }
        let record = if is_leaving { self.settled_record(&goal.key).await? } else { controller.store.get(name)? };
        Ok((record, goal.wanted().map_or(Vec::new(), |spec| controller.warnings_about(&spec.external_id))))
    }

    fn plan(goal: &Goal<VolumeSpec>, seen: &Self::Seen) -> Result<Plan<Infallible, VolumeResult>, Fault> {
        let (record, warnings) = seen;
        if let Some(record) = record
            && goal.wanted().is_none_or(|spec| !record.volume.is_same_volume(&spec.clone().into()))
            && let Some(held) = in_use(record.all())
        {
            return Err(held);
        }
        let result = record.as_ref().map(VolumeRecord::summary).unwrap_or_default();
        Ok(if goal.wanted().is_some() { Plan::Ready(result, warnings.clone()) } else { Plan::Gone })
    }

    async fn apply(&self, _: &mut Self::Seen, step: Infallible) -> Result<(), Fault> {
        match step {}
    }
}

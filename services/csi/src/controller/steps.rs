//! Carries out one step of a volume's state machine, with its checkpoints.

use pillion_csi_spec::{PUBLISH_READONLY, PUBLISH_UNPUBLISH_VOLUME};
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::{LockGuard, failpoint};
use serde::{Deserialize, Serialize};

use super::Controller;
use super::client::{Attached, Presence};
use crate::machine::{
    Attachment, AttachmentView, Call, Direction, Effect, FencedRequest, HoldOptions, Layer, MachineId, Operation,
    Placement, Step, VolumeRecord, VolumeSettings, in_use,
};
use crate::plugin::{Failure, Outcome};
use crate::protocol::Request;

/// A receipt is what a release leaves on record beyond its hold. It goes when the claim does, or is published again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Receipt {
    /// This mount was released and must not be again, since the other program may mount there anew.
    pub(super) existing: Option<Existing>,
    /// The plugin never confirmed a detach from the node with this id.
    pub(super) assumed_detached: Option<String>,
}

pub(super) fn receipt_name(claim: &Key) -> String {
    format!("{}.{}", claim.scope, claim.name)
}

/// A claim keeps its volume locked from reading the record until its step has ended.
pub(super) struct LockedVolume {
    pub(super) claim: Key,
    pub(super) name: String,
    pub(super) record: Option<VolumeRecord>,
    pub(super) assume_detached: bool,
    pub(super) _lock: LockGuard,
}

type Done = Result<(), Fault>;

fn no_hold() -> Fault {
    Fault::passing(Reason::StateUnavailable, "the claim's hold is not on record")
}

impl Controller {
    /// Stores the record and wakes the volume. If the holders have changed, it wakes the claims that wait for them too.
    pub(super) async fn save(&self, name: &str, record: &VolumeRecord) -> Done {
        let before = self.store.get(name)?.map(|record| record.summary()).unwrap_or_default();
        let stored = self.store.put(name, Some(record).filter(|record| !record.nodes.is_empty())).await;
        let after = record.summary();
        if after != before {
            self.volumes.wake(&self.volume_key(name)?);
        }
        if after.claims != before.claims {
            self.on_volume.wake(name);
        }
        stored
    }

    pub(super) async fn carry_out(&self, locked: &LockedVolume, step: Step) -> Done {
        match (step, locked.record.clone()) {
            (Step::TakeHold { volume, read_only, existing }, record) => {
                self.take(locked, record.unwrap_or_else(|| VolumeRecord::new(volume)), read_only, existing).await
            }
            (_, None) => Err(no_hold()),
            (Step::Refresh(volume), Some(record)) => self.save(&locked.name, &VolumeRecord { volume, ..record }).await,
            (Step::WriteOff, Some(record)) => self.write_off(locked, record).await,
            (Step::ReleaseHold, Some(record)) => self.release_hold(locked, record).await,
            (Step::Call { call, goal }, Some(record)) => self.call(locked, record, call, goal).await,
        }
    }

    async fn write_off(&self, locked: &LockedVolume, mut record: VolumeRecord) -> Done {
        let LockedVolume { claim, name, .. } = locked;
        let (attachment, _) = record.of(claim).ok_or_else(no_hold)?;
        if let Err(fault) = self.confirm_off(claim.scope.as_str(), Some(attachment)).await {
            // Whoever deletes the claim after this refusal means an ordinary release.
            if fault.reason == Reason::NodeIsUp {
                record.hold_mut(claim).ok_or_else(no_hold)?.lapsed.get_or_insert(0);
            }
            return self.save(name, &record).await.and(Err(fault));
        }
        self.written_off.put(&attachment.id.to_string(), Some(&true)).await?;
        self.stop_waiting_for(claim.scope.as_str(), Some(&record.volume.id)).await?;
        record.write_off(claim);
        self.save(name, &record).await
    }

    /// A node that does not answer gets no hold.
    async fn take(
        &self,
        locked: &LockedVolume,
        mut record: VolumeRecord,
        read_only: bool,
        existing: Option<Existing>,
    ) -> Done {
        let (claim, node) = (&locked.claim, locked.claim.scope.as_str());
        // A node may have reported holds of the same volume under another name.
        if let Some(alias) = self.metadata.get()?.adopted.get(&record.volume.id).filter(|alias| **alias != locked.name)
            && let Some(held) = self.store.get(alias)?.filter(|other| other.volume.id == record.volume.id)
        {
            in_use(held.all()).map_or(Ok(()), Err)?;
        }
        let can = self.client.capabilities().await?;
        let attaches = can.has(PUBLISH_UNPUBLISH_VOLUME);
        let (volume_id, name) = (record.volume.id.clone(), claim.name.to_string());
        let request = Request::Describe { volume_id, claim: name, needs_id: attaches, existing };
        let placement: Placement = self.client.query(node, &request).await?;
        self.nodes.check_session(node, placement.session)?;
        let machine = &placement.machine;
        if let Some(attachment) = record.nodes.get(node).filter(|known| known.machine.boot != machine.boot) {
            return Err(self.other_boot(node, attachment, machine));
        }
        let attach_read_only = record.volume.is_read_only() && can.has(PUBLISH_READONLY);
        record.take(claim, placement, &HoldOptions { read_only, attaches, attach_read_only, ..self.options(locked)? });
        self.save(&locked.name, &record).await
    }

    fn options(&self, locked: &LockedVolume) -> Result<HoldOptions, Fault> {
        let claim_stamp = self.claims.stamp(&locked.claim).unwrap_or_default();
        let volume_stamp = self.volumes.stamp(&self.volume_key(&locked.name)?).unwrap_or_default();
        let id = fastrand::u64(..);
        Ok(HoldOptions { id, read_only: false, attaches: true, attach_read_only: false, claim_stamp, volume_stamp })
    }

    /// Stops waiting for the node of a claim with no hold. With the plugin's id for it, a detach is put on record first.
    pub(super) async fn pass_over(
        &self,
        locked: &LockedVolume,
        volume: Option<&VolumeSettings>,
        id: Option<String>,
    ) -> Done {
        if let (Some(volume), Some(node_id)) = (volume, id) {
            let mut record = locked.record.clone().unwrap_or_else(|| VolumeRecord::new(volume.clone()));
            record.take_for_detach(&locked.claim, node_id.try_into().ok(), &self.options(locked)?);
            self.save(&locked.name, &record).await?;
        }
        self.stop_waiting_for(locked.claim.scope.as_str(), volume.map(|volume| volume.id.as_str())).await
    }

    /// A record may be older than what the node holds, so its report comes before a detach or the end of a hold.
    async fn check_reported_or_off(&self, claim: &Key, attachment: &Attachment) -> Done {
        let node = claim.scope.as_str();
        match self.nodes.check_reported(node) {
            Err(_) if attachment.written_off => Ok(()),
            Err(_) if self.declared_off(claim).is_some() => self.confirm_off(node, Some(attachment)).await,
            reported => reported,
        }
    }

    /// Fails if anything answers that shows the node to be up.
    pub(super) async fn confirm_off(&self, node: &str, attachment: Option<&Attachment>) -> Done {
        let is_up = |who| Fault::stalled(Reason::NodeIsUp, format!("`{node}` was declared off, but its {who} answers"));
        match (self.client.presence(node).await?, attachment) {
            (Presence::Service(_), None) => self.nodes.check_reported(node),
            (Presence::Service(now), Some(old)) if now.boot == old.machine.boot => Err(is_up("CSI service")),
            (Presence::Service(now), Some(old)) if now.is_same(&old.machine) => Err(self.other_boot(node, old, &now)),
            (Presence::AgentOnly, _) => Err(is_up("node agent")
                .with_hint("Start the node's CSI service and remove `node_is_off`, or power the machine off")),
            (Presence::Service(_) | Presence::Silent, _) => Ok(()),
        }
    }

    fn other_boot(&self, node: &str, attachment: &Attachment, now: &MachineId) -> Fault {
        if now.is_same(&attachment.machine) {
            self.nodes.mark_due(node);
            let message = format!("`{node}` has started again, and is looked over first");
            return Fault::passing(Reason::NodeUnreachable, message);
        }
        let message = format!("another machine answers as `{node}`; the one that has the volume does not");
        let hint = "If the old machine is off for certain, release its claims with `node_is_off`";
        Fault::stalled(Reason::NodeUnreachable, message).with_hint(hint)
    }

    async fn release_hold(&self, locked: &LockedVolume, mut record: VolumeRecord) -> Done {
        let (attachment, hold) = record.of(&locked.claim).ok_or_else(no_hold)?;
        self.check_reported_or_off(&locked.claim, attachment).await?;
        if attachment.foreign.is_some() {
            let (target_path, staging_path) = (hold.target_path.clone(), attachment.staging_path.clone());
            let existing = Existing { target_path, staging_path };
            self.update_receipt(&locked.claim, |receipt| receipt.existing = Some(existing)).await?;
        }
        let ended = record.release_hold(&locked.claim);
        self.save(&locked.name, &record).await?;
        if let Some(attachment) = ended.filter(|_| self.nodes.has_reported(locked.claim.scope.as_str())) {
            let view = view(&locked.name, &record.volume, attachment)?.emptied();
            let request = FencedRequest { fence: self.fence(&locked.name)?, view, operation: None };
            self.client.send(locked.claim.scope.as_str(), request).await;
        }
        Ok(())
    }

    async fn update_receipt(&self, claim: &Key, change: impl FnOnce(&mut Receipt)) -> Done {
        let mut receipt = self.receipts.settled(&receipt_name(claim)).await?.unwrap_or_default();
        change(&mut receipt);
        self.receipts.put(&receipt_name(claim), Some(&receipt)).await
    }

    async fn call(&self, locked: &LockedVolume, mut record: VolumeRecord, call: Call, goal: Direction) -> Done {
        let claim = &locked.claim;
        let reported = self.nodes.check_reported(claim.scope.as_str());
        let last_fence = reported.is_ok().then_some(self.last_fence()?);
        let operation = record.checkpoint(claim, call, goal, last_fence).ok_or_else(no_hold)?;
        self.save(&locked.name, &record).await?;

        let outcome = match (call.layer, reported) {
            (Layer::Attach, _) => self.call_controller(locked, call.direction, &record).await,
            (_, Err(fault)) => Err(fault.into()),
            (_, Ok(())) => self.call_node(locked, &operation, &record).await.map(|()| None),
        };
        failpoint("after a call");

        let attachment = record.nodes.get_mut(claim.scope.as_str()).ok_or_else(no_hold)?;
        let after = attachment.record_outcome(&operation, outcome.as_ref().err().map(|failure| failure.effect));
        // For a call that is only being settled, any answer will do.
        let fault = match outcome {
            Ok(None) => None,
            Ok(Some(context)) => {
                attachment.publish_context = context;
                None
            }
            Err(failure) => (call.direction == goal || after.is_unsettled()).then_some(failure.fault),
        };
        record.hold_mut(claim).ok_or_else(no_hold)?.waiting = fault.as_ref().map(Fault::to_string);
        self.save(&locked.name, &record).await?;
        fault.map_or(Ok(()), Err)
    }

    async fn call_controller(&self, locked: &LockedVolume, direction: Direction, record: &VolumeRecord) -> Attached {
        let (volume, (attachment, _)) = (&record.volume, record.of(&locked.claim).ok_or_else(no_hold)?);
        self.check_reported_or_off(&locked.claim, attachment).await?;
        match self.client.attach(direction, volume, attachment).await {
            Err(failure) if (direction, failure.effect) != (Direction::Down, Effect::NotFound) => Err(failure),
            Err(failure) if !locked.assume_detached => {
                let (plugin, name, node) = (&self.plugin, &locked.name, &locked.claim.scope);
                let hint = format!(
                    "It may still be attached. If the machine or the volume no longer exists, \
                     run `pillion volume detach {plugin} {name} {node} --assume-detached`"
                );
                Err(failure.effect.of(failure.fault.with_hint(hint)))
            }
            Err(Failure { effect, fault }) => {
                let (volume, node_id) = (&volume.id, attachment.machine.node_id.as_ref().map(String::from));
                tracing::warn!(volume, node_id, "taking it for detached, as `assume_detached` says: {fault}");
                let noted = self.update_receipt(&locked.claim, |receipt| receipt.assumed_detached = node_id).await;
                noted.map(|()| None).map_err(|fault| effect.of(fault))
            }
            done => done,
        }
    }

    async fn call_node(&self, locked: &LockedVolume, operation: &Operation, record: &VolumeRecord) -> Outcome {
        let (node, (attachment, _)) = (locked.claim.scope.as_str(), record.of(&locked.claim).ok_or_else(no_hold)?);
        let view = view(&locked.name, &record.volume, attachment.clone())?;
        let request = FencedRequest { fence: self.fence(&locked.name)?, view, operation: Some(operation.clone()) };
        match self.client.execute(node, request).await? {
            Some(machine) => Err(self.other_boot(node, attachment, &machine).into()),
            None => Ok(()),
        }
    }
}

fn view(name: &str, volume: &VolumeSettings, attachment: Attachment) -> Result<AttachmentView, Fault> {
    let name =
        name.parse().map_err(|_| Fault::stalled(Reason::StateUnavailable, "the record's name is not a volume's"))?;
    Ok(AttachmentView { name, volume: volume.clone(), attachment })
}

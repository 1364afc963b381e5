//! Carries out the steps that begin and end a hold, which make no call that changes the volume.

use pillion_csi_spec::controller_can;
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::LockGuard;

use super::calls::Announced;
use super::steps::{Done, LockedVolume, no_hold, view};
use super::{Controller, claim_key};
use crate::machine::{
    Attachment, FencedRequest, HoldOptions, NewHold, Placement, VolumeRecord, VolumeSettings, check_mode, in_use,
};
use crate::protocol::Request;

impl Controller {
    /// A node that does not answer, or that cannot take the volume, gets no hold.
    pub(super) async fn take(&self, locked: &LockedVolume, hold: NewHold) -> Done {
        let NewHold { volume, read_only, existing, displaces } = hold;
        let (claim, node) = (&locked.claim, locked.claim.scope.as_str());
        let mut record = VolumeRecord::for_hold(locked.record.as_ref(), &volume);
        self.check_no_alias_is_held(&locked.name, &volume.id)?;
        let can = self.client.announced().await?;
        let attaches = can.controller.has(controller_can::PUBLISH_UNPUBLISH_VOLUME);
        let topology = self.client.topology_of(&volume, &can).await;
        let needs_id = attaches || !topology.0.is_empty();
        let request =
            Request::Describe { volume_id: volume.id.clone(), claim: claim.name.to_string(), needs_id, existing };
        let placement: Placement = self.client.query_plugin(node, &request).await?;
        self.nodes.check_session(node, placement.session)?;
        let machine = &placement.machine;
        if let Some(attachment) = record.nodes.get(node).filter(|known| known.machine.boot != machine.boot) {
            return Err(self.other_boot(node, attachment, machine));
        }
        let _room = self.check_fit(locked, &placement, VolumeSettings { topology, ..volume }, &can).await?;

        let displaced = self.displace(claim, &mut record, &displaces)?;
        let can_attach_read_only = can.controller.has(controller_can::PUBLISH_READONLY);
        record.take(
            claim,
            placement,
            &HoldOptions { read_only, attaches, can_attach_read_only, ..self.options(locked)? },
        );
        self.save(&locked.name, &record).await?;
        for (node, attachment) in displaced {
            self.tell_of_end(&locked.name, &record.volume, node, attachment).await?;
        }
        Ok(())
    }

    /// A node may have reported holds of the same volume under another name.
    pub(super) fn check_no_alias_is_held(&self, name: &str, volume_id: &str) -> Done {
        let metadata = self.metadata.get()?;
        let Some(alias) = metadata.adopted.get(volume_id).filter(|alias| *alias != name) else { return Ok(()) };
        let other = self.store.get(alias)?.filter(|other| other.volume.id == volume_id);
        other.and_then(|other| in_use(other.all())).map_or(Ok(()), Err)
    }

    /// Where the node has a limit, returns a lock that keeps its other claims from counting until this hold is on record.
    async fn check_fit(
        &self,
        locked: &LockedVolume,
        placement: &Placement,
        volume: VolumeSettings,
        can: &Announced,
    ) -> Result<Option<LockGuard>, Fault> {
        let (Some(offer), node) = (&placement.offer, locked.claim.scope.as_str()) else { return Ok(None) };
        if can.controller.has(controller_can::PUBLISH_UNPUBLISH_VOLUME) {
            check_mode(&volume, can.controller.has(controller_can::SINGLE_NODE_MULTI_WRITER))?;
        }
        let is_there = locked.record.as_ref().is_some_and(|record| record.nodes.contains_key(node));
        if offer.max_volumes.is_none() || is_there {
            return offer.check(node, &volume, 0).map(|()| None);
        }
        // No volume's name has a space.
        let room = self.locks.lock(&format!("room on {node}")).await;
        let checked = offer.check(node, &volume, self.store.on_node(node).len());
        if checked.as_ref().is_err_and(|fault| fault.reason == Reason::NodeFull) {
            self.full_nodes.lock().insert(node.into());
        }
        checked.map(|()| Some(room))
    }

    /// Removes the holds from the record, and returns the attachments that end with them.
    fn displace<'a>(
        &self,
        claim: &Key,
        record: &mut VolumeRecord,
        holds: &'a [(String, String)],
    ) -> Result<Vec<(&'a str, Attachment)>, Fault> {
        let is_named =
            |node: &str, name: &str| holds.iter().any(|hold| (hold.0.as_str(), hold.1.as_str()) == (node, name));
        let Some(held) = in_use(record.all().filter(|(node, name, _)| is_named(node, name))) else {
            return Ok(Vec::new());
        };
        // Until a node has reported, it may have more than its hold shows.
        if !holds.iter().all(|(node, _)| self.nodes.has_reported(node)) || !self.displacers.lock().insert(claim.clone())
        {
            return Err(held);
        }
        let mut ended = Vec::new();
        for (node, name) in holds {
            ended.extend(record.release_hold(&claim_key(node, name)?).map(|attachment| (node.as_str(), attachment)));
        }
        Ok(ended)
    }

    fn options(&self, locked: &LockedVolume) -> Result<HoldOptions, Fault> {
        let claim_stamp = self.claims.stamp(&locked.claim).unwrap_or_default();
        let volume_stamp = self.volumes.stamp(&self.volume_key(&locked.name)?).unwrap_or_default();
        let id = fastrand::u64(..);
        Ok(HoldOptions { id, read_only: false, attaches: true, can_attach_read_only: false, claim_stamp, volume_stamp })
    }

    /// Stops waiting for the node of a claim with no hold. With the plugin's id for it, a detach is put on record first.
    pub(super) async fn pass_over(
        &self,
        locked: &LockedVolume,
        volume: Option<&VolumeSettings>,
        id: Option<String>,
    ) -> Done {
        if let (Some(volume), Some(node_id)) = (volume, id) {
            let mut record = VolumeRecord::for_hold(locked.record.as_ref(), volume);
            record.take_for_detach(&locked.claim, node_id.try_into().ok(), &self.options(locked)?);
            self.save(&locked.name, &record).await?;
        }
        self.stop_waiting_for(locked.claim.scope.as_str(), volume.map(|volume| volume.id.as_str())).await
    }

    pub(super) async fn write_off(&self, locked: &LockedVolume, mut record: VolumeRecord) -> Done {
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

    pub(super) async fn release_hold(&self, locked: &LockedVolume, mut record: VolumeRecord) -> Done {
        let (attachment, hold) = record.of(&locked.claim).ok_or_else(no_hold)?;
        self.check_reported_or_off(&locked.claim, attachment).await?;
        if attachment.foreign.is_some() {
            let (target_path, staging_path) = (hold.target_path.clone(), attachment.staging_path.clone());
            let existing = Existing { target_path, staging_path };
            self.update_receipt(&locked.claim, |receipt| receipt.existing = Some(existing)).await?;
        }
        let ended = record.release_hold(&locked.claim);
        self.save(&locked.name, &record).await?;
        let Some(attachment) = ended else { return Ok(()) };
        self.tell_of_end(&locked.name, &record.volume, locked.claim.scope.as_str(), attachment).await
    }

    /// Tells the node that an attachment is over, and the claims that wait for room there.
    async fn tell_of_end(&self, name: &str, volume: &VolumeSettings, node: &str, attachment: Attachment) -> Done {
        if self.full_nodes.lock().remove(node) {
            self.on_node.wake(node);
        }
        if self.nodes.has_reported(node) {
            let view = view(name, volume, attachment)?.emptied();
            self.client.send(node, FencedRequest { fence: self.fence(name)?, view, operation: None }).await;
        }
        Ok(())
    }
}

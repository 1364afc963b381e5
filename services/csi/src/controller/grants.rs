//! Makes sure that no other node may have a volume before it is granted to one.
//!
//! The records may be older than what the nodes hold, and nothing in them tells. So until a node has reported, any sign
//! that it may have the volume is enough to wait for it.

use std::collections::{BTreeSet, HashMap};

use futures::future::join_all;
use parking_lot::Mutex;
use pillion_csi_spec::controller_can::{LIST_VOLUMES_PUBLISHED_NODES, PUBLISH_UNPUBLISH_VOLUME};
use pillion_schemas::kinds::claim::{ClaimSpec, ClaimStep, Want};
use pillion_schemas::kinds::volume::AccessMode;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::Watched;

use super::Controller;
use super::listing::ListedAttachment;
use super::metadata::wait_for_roll_call;
use crate::machine::VolumeSettings;

pub(super) const UNMOUNT_BY_HAND: &str =
    "The node has no record of it. Stop what uses it, and unmount it there by hand";

#[derive(Default)]
struct GrantState {
    /// Each volume has these claims that have no hold on record, and whose node had not reported.
    unreported_claims: HashMap<String, BTreeSet<Key>>,
    has_every_claim: bool,
    /// These nodes were declared off and are silent. Each has the ids of the volumes that it was declared off for.
    confirmed_off: HashMap<String, BTreeSet<String>>,
}

#[derive(Default)]
pub(super) struct GrantGuard {
    /// Grants open once the nodes have had their chance to answer.
    pub(super) is_open: Watched<bool>,
    state: Mutex<GrantState>,
    /// The plugin last listed these attachments that no hold explains.
    attached: Mutex<Option<BTreeSet<ListedAttachment>>>,
    listing: tokio::sync::Mutex<()>,
}

impl GrantGuard {
    pub(super) fn reset(&self) {
        self.is_open.set(false);
        (*self.state.lock(), *self.attached.lock()) = Default::default();
    }

    pub(super) async fn until_open(&self) -> Result<(), Fault> {
        wait_for_roll_call(self.is_open.until(|is_open| is_open.then_some(()))).await
    }
}

impl Controller {
    /// Call this for each claim of a node that has not reported.
    pub(super) fn note_unreported(&self, claim: &Key, spec: &ClaimSpec) {
        let volume = spec.volume.as_str();
        if self.store.has_hold(volume, claim) != Ok(true) {
            self.grants.state.lock().unreported_claims.entry(volume.into()).or_default().insert(claim.clone());
        }
    }

    /// Checks that the claim has been seen to hold nothing, and has not wanted the volume since.
    pub(super) fn was_released(&self, claim: &Key, spec: &ClaimSpec) -> bool {
        spec.want == Want::Released
            && self.claims.last_result(claim).is_some_and(|result| result.step == ClaimStep::Released)
    }

    /// Finds a claim on a node that has not reported, which may hold the volume `name` and exclude a claim on `node`.
    fn unreported_rival(&self, node: &str, name: &str, volume: &VolumeSettings, read_only: bool) -> Option<Key> {
        // The claims' own passes note them, but those need not have begun.
        if !std::mem::replace(&mut self.grants.state.lock().has_every_claim, true) {
            for claim in self.claims.keys().iter().filter(|claim| !self.nodes.has_reported(claim.scope.as_str())) {
                self.claims.newest(claim).ok().flatten().inspect(|(_, spec)| self.note_unreported(claim, spec));
            }
        }
        let open_spec = |claim: &Key| {
            let (_, spec) = self.claims.newest(claim).ok()??;
            let is_open = !self.nodes.has_reported(claim.scope.as_str()) && !self.was_released(claim, &spec);
            if is_open && spec.volume.as_str() == name { Some(spec) } else { None }
        };
        let mut state = self.grants.state.lock();
        let GrantState { unreported_claims, confirmed_off, .. } = &mut *state;
        let is_confirmed_off = |claim: &Key| {
            self.declared_off(claim).is_some()
                && confirmed_off.get(claim.scope.as_str()).is_some_and(|ids| ids.contains(&volume.id))
        };
        let claims = unreported_claims.get_mut(name)?;
        claims.retain(|claim| open_spec(claim).is_some());
        let excludes = |claim: &&Key| open_spec(claim).is_some_and(|spec| volume.excludes([read_only, spec.read_only]));
        claims.iter().filter(|claim| claim.scope.as_str() != node && !is_confirmed_off(claim)).find(excludes).cloned()
    }

    /// Fails if any node may have the volume, although no hold says so.
    pub(super) async fn check_unused(
        &self,
        (name, volume): (&str, &VolumeSettings),
        wait_for: impl Fn(&str),
    ) -> Result<(), Fault> {
        let for_itself = VolumeSettings { access: AccessMode::SingleNodeWriter, ..volume.clone() };
        self.check_grant("", (name, &for_itself), false, wait_for).await
    }

    /// Fails if another node may have the volume, although no hold says so. `wait_for` is told which node that is.
    pub(super) async fn check_grant(
        &self,
        node: &str,
        (name, volume): (&str, &VolumeSettings),
        read_only: bool,
        wait_for: impl Fn(&str),
    ) -> Result<(), Fault> {
        if !volume.excludes([read_only, false]) {
            return Ok(());
        }
        self.grants.until_open().await?;
        let silent = |node: &str, why: String| {
            wait_for(node);
            let command = format!("pillion volume detach {} {name} {node} --node-is-off", self.plugin);
            let hint =
                format!("Start the CSI service on `{node}`. If that machine is off for certain, run `{command}`");
            Err(Fault::awaited(Reason::NodeUnreachable, format!("{why}, and it has not answered")).with_hint(hint))
        };
        let metadata = self.metadata.get()?;
        if let Some(Key { scope, name: rival, .. }) = self.unreported_rival(node, name, volume, read_only) {
            return silent(scope.as_str(), format!("`{scope}` may have the volume for its claim `{rival}`"));
        }
        if let Some(other) = metadata.awaited.iter().find(|other| !self.nodes.has_reported(other)) {
            return silent(other, format!("NATS has gone back in time, so `{other}` may have the volume"));
        }
        // Where a release was overruled, or a mount was left, the node's last report is not recent enough.
        let mut doubted = BTreeSet::from_iter(metadata.doubts.about(&volume.id).map(|doubt| doubt.node.clone()));
        doubted.extend(self.nodes.leftover_of(&volume.id, node));
        join_all(doubted.iter().filter(|other| *other != node).map(|other| self.sweep_again(other))).await;
        if let Some(other) = self.nodes.leftover_of(&volume.id, node) {
            let message = format!("`{other}` was taken for off, and still has the volume mounted");
            let command = format!("pillion volume detach {} {name} {other} --node-is-off", self.plugin);
            let hint = format!("Stop what uses the volume there. Or power that machine off, and run `{command}`");
            return Err(Fault::awaited(Reason::VolumeInUse, message).with_hint(hint));
        }
        if let Some((other, path)) = self.nodes.stray_of(&volume.id, node) {
            let message = format!("the volume is mounted at {path} on `{other}`, where no claim explains it");
            return Err(Fault::awaited(Reason::VolumeInUse, message).with_hint(UNMOUNT_BY_HAND));
        }
        let is_in_force =
            |id: &String| metadata.doubts.about(&volume.id).all(|doubt| doubt.node_id.as_ref() != Some(id));
        let Some(id) = self.attached_to_unreported(&volume.id).await?.into_iter().find(is_in_force) else {
            return Ok(());
        };
        let other = metadata.roster.iter().find(|(_, known)| **known == id).map_or("NODE", |(name, _)| name);
        silent(other, format!("the plugin says that the volume is attached to `{id}`"))
    }

    /// Returns the plugin's ids of the nodes that it lists for the volume, that have no hold and have not reported.
    async fn attached_to_unreported(&self, volume_id: &str) -> Result<Vec<String>, Fault> {
        let found = || {
            let attached = self.grants.attached.lock();
            let ids = attached.as_ref()?.iter().filter(|(volume, _)| volume == volume_id).map(|(_, id)| id.clone());
            let has_reported = |id: &String| self.nodes.reported().iter().any(|(_, reported)| reported == id);
            Some(ids.filter(|id| !has_reported(id)).collect::<Vec<_>>())
        };
        let _lock = self.grants.listing.lock().await;
        let is_confirmed_off = self.grants.state.lock().confirmed_off.values().any(|ids| ids.contains(volume_id));
        if is_confirmed_off || found().is_some_and(|ids| ids.is_empty()) {
            return Ok(Vec::new());
        }
        let listed = match self.unexplained_attachments().await {
            // A plugin whose list fails cannot tell, like one that has none.
            Err(fault) if matches!(fault.reason, Reason::PluginError | Reason::PluginUnable) => {
                tracing::warn!(%fault, "going on without the plugin's list of attachments");
                BTreeSet::new()
            }
            listed => listed?,
        };
        *self.grants.attached.lock() = Some(listed);
        Ok(found().unwrap_or_default())
    }

    /// Returns the plugin's id for a node that is off, if the volume may be attached there although no hold says so.
    pub(super) async fn id_to_detach_from(&self, node: &str, volume_id: &str) -> Result<Option<String>, Fault> {
        if self.is_confirmed_off(node, Some(volume_id)) {
            return Ok(None);
        }
        let (can, known) = (self.client.announced().await?.controller, self.metadata.get()?.roster.get(node).cloned());
        if !can.has(LIST_VOLUMES_PUBLISHED_NODES) {
            return Ok(known.filter(|id| !id.is_empty() && can.has(PUBLISH_UNPUBLISH_VOLUME)));
        }
        let id = known.unwrap_or_else(|| node.into());
        Ok(self.attached_to_unreported(volume_id).await?.contains(&id).then_some(id))
    }

    /// Takes the operator's word that a node is off, and wakes the claims that wait for the node.
    pub(super) async fn stop_waiting_for(&self, node: &str, volume_id: Option<&str>) -> Result<(), Fault> {
        self.metadata.change(|metadata| _ = metadata.awaited.remove(node)).await?;
        self.grants.state.lock().confirmed_off.entry(node.into()).or_default().extend(volume_id.map(Into::into));
        self.nodes.forget_mounts(node);
        self.on_node.wake(node);
        Ok(())
    }

    pub(super) fn is_confirmed_off(&self, node: &str, volume_id: Option<&str>) -> bool {
        let state = self.grants.state.lock();
        state.confirmed_off.get(node).is_some_and(|ids| volume_id.is_none_or(|id| ids.contains(id)))
    }
}

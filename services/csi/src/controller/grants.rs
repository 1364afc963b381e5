//! What must be known before a volume goes to a node, or a claim is called released.
//!
//! The records may be older than what the nodes hold, and nothing in them tells. So until a node has been heard in this
//! term, any sign that it may have the volume is enough to wait for it.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_csi_spec::{LIST_VOLUMES_PUBLISHED_NODES, PUBLISH_UNPUBLISH_VOLUME};
use pillion_schemas::kinds::claim::{ClaimSpec, ClaimStep, Want};
use pillion_schemas::{Fault, Key, Reason};
use tokio::sync::watch;

use super::Controller;
use super::attachments::Attachment;
use crate::calls::Volume;

pub(super) const UNMOUNT_BY_HAND: &str =
    "The node has no record of it. Stop what uses it, and unmount it there by hand";

#[derive(Default)]
struct Term {
    /// By volume, the claims that have no hold on record and whose node had not been heard.
    unheard_claims: HashMap<String, BTreeSet<Key>>,
    has_every_claim: bool,
    /// The nodes that were declared off, each with the ids of the volumes that it was said for.
    excused: HashMap<String, BTreeSet<String>>,
}

#[derive(Default)]
pub(super) struct Grants {
    /// Whether the nodes have had their chance to answer.
    is_open: watch::Sender<bool>,
    term: Mutex<Term>,
    /// What the plugin last listed that no hold explains.
    attached: Mutex<Option<BTreeSet<Attachment>>>,
    listing: tokio::sync::Mutex<()>,
}

impl Grants {
    pub(super) fn begin_term(&self) {
        self.is_open.send_replace(false);
        (*self.term.lock(), *self.attached.lock()) = Default::default();
    }

    pub(super) fn open(&self) {
        self.is_open.send_replace(true);
    }

    pub(super) async fn until_open(&self) -> Result<(), Fault> {
        let mut is_open = self.is_open.subscribe();
        let opened = tokio::time::timeout(Duration::from_secs(15), is_open.wait_for(|is_open| *is_open)).await;
        let late =
            |_| Fault::passing(Reason::StateUnavailable, "the controller is still asking the nodes what they hold");
        opened.map(drop).map_err(late)
    }
}

impl Controller {
    /// Call this for each claim of a node that has not been heard.
    pub(super) fn note_unheard(&self, claim: &Key, spec: &ClaimSpec) {
        let volume = spec.volume.as_str();
        if !self.holds.get(volume).is_ok_and(|holds| holds.is_some_and(|holds| holds.of(claim).is_some())) {
            self.grants.term.lock().unheard_claims.entry(volume.into()).or_default().insert(claim.clone());
        }
    }

    /// Whether the claim has been seen to hold nothing, and has not wanted the volume since.
    pub(super) fn was_released(&self, claim: &Key, spec: &ClaimSpec) -> bool {
        spec.want == Want::Released
            && self.claims.last_result(claim).is_some_and(|result| result.step == ClaimStep::Released)
    }

    /// A claim on a node that has not been heard, which may hold the volume `name` and exclude a claim on `node`.
    fn unheard_rival(&self, node: &str, name: &str, volume: &Volume, read_only: bool) -> Option<Key> {
        // Their passes note them, but need not have begun.
        if !std::mem::replace(&mut self.grants.term.lock().has_every_claim, true) {
            for claim in self.claims.keys().iter().filter(|claim| !self.nodes.is_heard(claim.scope.as_str())) {
                self.claims.newest(claim).ok().flatten().inspect(|(_, spec)| self.note_unheard(claim, spec));
            }
        }
        let open_spec = |claim: &Key| {
            let (_, spec) = self.claims.newest(claim).ok()?.filter(|_| !self.nodes.is_heard(claim.scope.as_str()))?;
            (spec.volume.as_str() == name && !self.was_released(claim, &spec)).then_some(spec)
        };
        let mut term = self.grants.term.lock();
        let Term { unheard_claims, excused, .. } = &mut *term;
        let is_excused = |claim: &Key| {
            self.declared_off(claim).is_some()
                && excused.get(claim.scope.as_str()).is_some_and(|ids| ids.contains(&volume.id))
        };
        let claims = unheard_claims.get_mut(name)?;
        claims.retain(|claim| open_spec(claim).is_some());
        let excludes = |claim: &&Key| open_spec(claim).is_some_and(|spec| volume.excludes([read_only, spec.read_only]));
        claims.iter().filter(|claim| claim.scope.as_str() != node && !is_excused(claim)).find(excludes).cloned()
    }

    /// Fails if another node may have the volume, although no hold says so. `wait_for` is told which node that is.
    pub(super) async fn check_grant(
        &self,
        claim: &Key,
        (name, volume): (&str, &Volume),
        read_only: bool,
        wait_for: impl Fn(&str),
    ) -> Result<(), Fault> {
        if !volume.excludes([read_only, false]) {
            return Ok(());
        }
        self.grants.until_open().await?;
        let silent = |node: &str, why: String| {
            wait_for(node);
            Err(Fault::awaited(Reason::NodeUnreachable, format!("{why}, and it has not answered")).with_hint(format!(
                "Start the CSI service on `{node}`. If that machine is off for certain, run `pillion volume detach {} {name} {node} --node-is-off`",
                self.plugin
            )))
        };
        let (node, memory) = (claim.scope.as_str(), self.memory.record()?);
        if let Some(Key { scope, name: rival, .. }) = self.unheard_rival(node, name, volume, read_only) {
            return silent(scope.as_str(), format!("`{scope}` may have the volume for its claim `{rival}`"));
        }
        if let Some(other) = memory.awaited.iter().find(|other| !self.nodes.is_heard(other)) {
            return silent(other, format!("NATS has gone back in time, so `{other}` may have the volume"));
        }
        if let Some((other, path)) = self.nodes.stray_of(&volume.id, node) {
            let message = format!("the volume is mounted at {path} on `{other}`, where no claim explains it");
            return Err(Fault::awaited(Reason::VolumeInUse, message).with_hint(UNMOUNT_BY_HAND));
        }
        match self.attached_to_the_unheard(&volume.id).await?.first() {
            None => Ok(()),
            Some(id) => {
                let known = memory.roster.iter().find(|(_, known)| *known == id);
                silent(
                    known.map_or("NODE", |(name, _)| name),
                    format!("the plugin says that the volume is attached to `{id}`"),
                )
            }
        }
    }

    /// The plugin's ids of the nodes that it lists for the volume, with no hold to explain it, and that have not been heard.
    async fn attached_to_the_unheard(&self, volume_id: &str) -> Result<Vec<String>, Fault> {
        let found = || {
            let attached = self.grants.attached.lock();
            let ids = attached.as_ref()?.iter().filter(|(volume, _)| volume == volume_id).map(|(_, id)| id.clone());
            let is_heard = |id: &String| self.nodes.heard().iter().any(|(_, heard)| heard == id);
            Some(ids.filter(|id| !is_heard(id)).collect::<Vec<_>>())
        };
        let _alone = self.grants.listing.lock().await;
        let is_excused = self.grants.term.lock().excused.values().any(|ids| ids.contains(volume_id));
        if is_excused || found().is_some_and(|ids| ids.is_empty()) {
            return Ok(Vec::new());
        }
        let listed = match self.unexplained_attachments().await {
            // A plugin whose list fails cannot tell, like one that has none.
            Err(fault) if fault.reason == Reason::PluginError => BTreeSet::new(),
            listed => listed?,
        };
        *self.grants.attached.lock() = Some(listed);
        Ok(found().unwrap_or_default())
    }

    /// The plugin's id for a node that is off, if the volume may be attached there although no hold says so.
    pub(super) async fn id_to_detach_from(&self, node: &str, volume_id: &str) -> Result<Option<String>, Fault> {
        if self.grants.term.lock().excused.get(node).is_some_and(|ids| ids.contains(volume_id)) {
            return Ok(None);
        }
        let (can, known) = (self.caller.capabilities().await?, self.memory.record()?.roster.get(node).cloned());
        if !can.has(LIST_VOLUMES_PUBLISHED_NODES) {
            return Ok(known.filter(|id| !id.is_empty() && can.has(PUBLISH_UNPUBLISH_VOLUME)));
        }
        let id = known.unwrap_or_else(|| node.into());
        Ok(self.attached_to_the_unheard(volume_id).await?.contains(&id).then_some(id))
    }

    /// Takes the word that a node is off.
    pub(super) async fn stop_waiting_for(&self, node: &str, volume_id: Option<&str>) -> Result<(), Fault> {
        self.memory.change(|record| _ = record.awaited.remove(node)).await?;
        self.grants.term.lock().excused.entry(node.into()).or_default().extend(volume_id.map(Into::into));
        self.on_node.wake(node);
        Ok(())
    }

    pub(super) fn is_excused(&self, node: &str) -> bool {
        self.grants.term.lock().excused.contains_key(node)
    }
}

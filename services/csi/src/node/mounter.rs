//! Makes the calls that bring a volume up on a node, and proves what they did. `unmounter` has those that take it down.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_csi_spec::{Capabilities, Capacity, NodeExpand, Nothing, Publish, Stage, node_can};
use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::volume::SecretUse;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, mounts};

use super::targets;
use super::views::{PluginPath, as_plugin_sees};
use crate::machine::{AttachmentView, Direction, Effect, Hold, Layer, Operation, Progress};
use crate::plugin::{NODE_EXPAND, Outcome, Plugin, size_reached};
use crate::protocol::Remark;

pub(super) struct Mounter {
    pub(super) plugin: Plugin,
    /// The root is this plugin's directory in `--root`.
    pub(super) root: PathBuf,
    pub(super) existing_roots: Vec<PathBuf>,
    pub(super) plugin_paths: Vec<PluginPath>,
    /// The plugin said OK about these mounts of another program's and left them, so it may not know them by these paths.
    pub(super) ignored: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
pub(super) struct Done {
    /// These paths are now known to have a mount.
    pub(super) mounted: Vec<String>,
    pub(super) remark: Remark,
}

/// `path` only names the place in an error.
pub(super) async fn mount_table(path: &Path) -> Result<Arc<[mounts::Mount]>, Fault> {
    files::attempt("look for mounts at", path, |_| mounts::table()).await
}

pub(super) async fn has_mount(path: &str) -> Result<bool, Fault> {
    files::attempt("look for mounts at", Path::new(path), mounts::any_under).await
}

pub(super) async fn first_mount(path: &str) -> Result<Option<PathBuf>, Fault> {
    let find = |path: &Path| Ok(if mounts::any_under(path)? { mounts::under(path)?.into_iter().next() } else { None });
    files::attempt("look for mounts at", Path::new(path), find).await
}

/// Checks whether a target leads to the volume: by a mount, a link or a device.
pub(super) async fn is_published(path: &str) -> Result<bool, Fault> {
    let look = |path: &Path| Ok(mounts::any_under(path)? || targets::leads_elsewhere(path));
    files::attempt("look at", Path::new(path), look).await
}

pub(super) fn still_mounted(point: &Path, why: &str) -> Fault {
    Fault::awaited(Reason::StillMounted, format!("{} is still mounted; {why}", point.display()))
}

fn malformed() -> Fault {
    Fault::passing(Reason::StateUnavailable, "the order is malformed")
}

impl Mounter {
    /// Whatever comes over the bus, nothing is touched outside the directories that the flags give.
    pub(super) fn check_paths(&self, view: &AttachmentView) -> Result<(), Fault> {
        for (_, path, _) in view.paths() {
            let below = Path::new(path).strip_prefix(&self.root).unwrap_or(Path::new(""));
            let parts = Vec::from_iter(below.components());
            if view.attachment.foreign.is_some() {
                self.check_foreign(path)?;
            } else if !matches!(parts[..], [Component::Normal(_), Component::Normal(_)]) {
                let message = format!("{path} is not a volume's place under the node's --root");
                let hint = "Start the node's CSI service with the `--root` that it had when the claim was made";
                return Err(Fault::stalled(Reason::FileError, message).with_hint(hint));
            }
        }
        Ok(())
    }

    pub(super) fn plugins_path(&self, path: &str) -> String {
        as_plugin_sees(&self.plugin_paths, path)
    }

    /// The path is empty if the plugin does not stage volumes.
    pub(super) fn plugins_staging_path(&self, view: &AttachmentView) -> String {
        view.attachment.staging_path.as_ref().map(|path| self.plugins_path(path)).unwrap_or_default()
    }

    pub(super) async fn capabilities(&self) -> Result<Capabilities, Fault> {
        self.plugin.ask("NodeGetCapabilities", self.plugin.node().node_get_capabilities(Nothing {})).await
    }

    /// A stage or an unstage is needless if the plugin, since the hold was taken, has stopped announcing them.
    pub(super) async fn unless_staging_is_withdrawn(&self, outcome: Outcome) -> Outcome {
        let is_withdrawn = |can: Capabilities| !can.has(node_can::STAGE_UNSTAGE_VOLUME);
        match outcome {
            Err(failure) if failure.is_unimplemented() && self.capabilities().await.is_ok_and(is_withdrawn) => Ok(()),
            outcome => outcome,
        }
    }

    /// The paths in `mounted` have had a mount before.
    pub(super) async fn carry_out(
        &self,
        view: &AttachmentView,
        operation: &Operation,
        mounted: &BTreeSet<String>,
    ) -> Outcome<Done> {
        let (attachment, layer) = (&view.attachment, operation.call.layer);
        let hold = attachment.claims.get(&operation.claim).ok_or_else(malformed)?;
        let path = if layer == Layer::Publish { Some(&hold.target_path) } else { attachment.staging_path.as_ref() };
        let path = path.filter(|path| view.paths().any(|(_, checked, _)| checked == *path));
        if operation.call.direction == Direction::Down {
            return Ok(Done { remark: self.take_down(view, operation, path).await?, ..Done::default() });
        }
        let path = path.filter(|_| attachment.foreign.is_none()).ok_or_else(malformed)?;
        // A plugin that finds a mount there says OK, whatever volume it is.
        if operation.before == Progress::Down
            && let Some(point) = first_mount(path).await?
        {
            return Err(still_mounted(&point, "no claim explains it, and it is in the way").into());
        }
        if layer == Layer::Stage {
            self.stage(view, path, operation.is_forced).await?;
            let is_mounted = has_mount(path).await.unwrap_or_default();
            return Ok(Done { mounted: Vec::from_iter(is_mounted.then(|| path.clone())), remark: None });
        }
        // Publishing from a staging path that has lost its mount would give an empty directory. Right after its first
        // stage, a path with no mount only shows a plugin that makes none.
        if let Some(staging) = &attachment.staging_path
            && (mounted.contains(staging) || operation.before != Progress::Down || attachment.claims.len() > 1)
            && !has_mount(staging).await?
        {
            self.stage(view, staging, operation.is_forced).await?;
        }
        self.publish(view, hold, operation.is_forced).await?;
        self.prove_published(view, hold).await.map_err(|fault| Effect::Partial.of(fault))
    }

    async fn prove_published(&self, view: &AttachmentView, hold: &Hold) -> Result<Done, Fault> {
        let (path, mut done) = (&hold.target_path, Done::default());
        for path in view.attachment.staging_path.iter().chain([path]) {
            done.mounted.extend(has_mount(path).await?.then(|| path.clone()));
        }
        if !done.mounted.contains(path) && !is_published(path).await? {
            let why = "the plugin's mounts do not propagate, or it sees another path";
            let message = format!("NodePublishVolume said OK, but {path} has no mount on the node; {why}");
            return Err(Fault::stalled(Reason::MountNotShared, message));
        }
        if hold.read_only && files::attempt("look at", Path::new(path), targets::is_read_only).await != Ok(true) {
            done.remark = Some(Fault::stalled(Reason::NotReadOnly, "the target is not read-only"));
        }
        Ok(done)
    }

    async fn stage(&self, view: &AttachmentView, path: &str, is_forced: bool) -> Outcome {
        let (AttachmentView { volume, attachment, .. }, plugin) = (view, &self.plugin);
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::Stage).await?;
        files::attempt("create", Path::new(path), |path| fs::create_dir_all(path)).await?;
        let request = Stage {
            volume_id: volume.id.clone(),
            publish_context: attachment.publish_context.clone(),
            staging_target_path: self.plugins_path(path),
            volume_capability: volume.capability(),
            secrets,
            volume_context: volume.context.clone(),
        };
        let mut node = plugin.node();
        let call = node.node_stage_volume(plugin.timed(request, is_forced));
        let outcome = plugin.send("NodeStageVolume", attachment.id, call).await;
        self.unless_staging_is_withdrawn(outcome.map(drop)).await
    }

    async fn publish(&self, view: &AttachmentView, hold: &Hold, is_forced: bool) -> Outcome {
        let (AttachmentView { volume, attachment, .. }, plugin) = (view, &self.plugin);
        let (secrets, target) =
            (self.plugin.secrets.for_call(volume, SecretUse::Publish).await?, Path::new(&hold.target_path));
        // The target itself is the plugin's to make: it may be a directory or a device.
        files::attempt("create", target.parent().unwrap_or(target), |parent| fs::create_dir_all(parent)).await?;
        let request = Publish {
            volume_id: volume.id.clone(),
            publish_context: attachment.publish_context.clone(),
            staging_target_path: self.plugins_staging_path(view),
            target_path: self.plugins_path(&hold.target_path),
            volume_capability: volume.capability(),
            readonly: hold.read_only,
            secrets,
            volume_context: volume.context.clone(),
        };
        let mut node = plugin.node();
        let call = node.node_publish_volume(plugin.timed(request, is_forced));
        plugin.send("NodePublishVolume", hold.id, call).await.map(drop)
    }

    pub(super) async fn expand(&self, view: &AttachmentView, claim: &str, size: Size) -> Outcome {
        let (AttachmentView { volume, attachment, .. }, plugin) = (view, &self.plugin);
        let hold = attachment.claims.get(claim).filter(|hold| hold.publish == Progress::Up).ok_or_else(malformed)?;
        if !self.capabilities().await?.has(node_can::EXPAND_VOLUME) {
            return Err(Fault::stalled(Reason::PluginUnable, "the plugin cannot grow volumes on the node").into());
        }
        // On a bare target, the plugin would find the node's own file system.
        if !is_published(&hold.target_path).await? {
            return Err(Fault::passing(Reason::ExpansionPending, "the claim's mount is gone for now").into());
        }
        let secrets = self.plugin.secrets.for_call(volume, SecretUse::NodeExpand).await?;
        let request = NodeExpand {
            volume_id: volume.id.clone(),
            volume_path: self.plugins_path(&hold.target_path),
            capacity_range: Capacity::at_least(size.0),
            staging_target_path: self.plugins_staging_path(view),
            volume_capability: volume.capability(),
            secrets,
        };
        let mut node = plugin.node();
        let call = node.node_expand_volume(plugin.timed(request, false));
        let expanded = plugin.send(NODE_EXPAND, hold.id, call).await?;
        size_reached(NODE_EXPAND, expanded.capacity_bytes, size).map(drop)
    }
}

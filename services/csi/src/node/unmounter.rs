//! Makes the calls that take a volume down on a node, and proves that nothing is left.

use std::path::Path;

use pillion_csi_spec::Undo;
use pillion_schemas::kinds::volume::AttachmentMode;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, mounts};

use super::mounter::{Mounter, first_mount, is_published, mount_table, still_mounted};
use super::targets;
use crate::machine::{AttachmentView, Effect, Layer, Leftover, Operation, Progress, Unmount, Verdict};
use crate::plugin::{Failure, Outcome};
use crate::protocol::Remark;

impl Mounter {
    /// There is no `path` for the unstage of another program's mounts by a plugin that does not stage.
    pub(super) async fn take_down(
        &self,
        view: &AttachmentView,
        operation: &Operation,
        path: Option<&String>,
    ) -> Outcome<Remark> {
        let (attachment, layer, is_forced) = (&view.attachment, operation.call.layer, operation.is_forced);
        if let Some(known) = attachment.foreign.as_ref().filter(|_| layer == Layer::Stage) {
            let table = mount_table(&self.root).await?;
            let aliases = known | &self.aliases(&table, path.as_slice());
            let is_alias = |point: &Path| aliases.iter().any(|alias| point == Path::new(alias));
            if let Some(alias) = table.iter().find(|mount| is_alias(&mount.point)) {
                return Err(still_mounted(&alias.point, "it is the same volume, so release or unmount it too").into());
            }
        }
        let Some(path) = path else { return Ok(None) };
        let mut failure = self.undo(view, layer, path, is_forced).await?;
        if attachment.foreign.is_some() && failure.is_none() {
            failure = self.doubt_the_ok(layer, path).await?;
        }
        let is_doubted = self.ignored.lock().contains(path);
        // After a reboot, nothing is left of a stage of any kind.
        let is_visible =
            layer == Layer::Publish || view.volume.attachment_mode == AttachmentMode::FileSystem || attachment.is_idle;
        let unmount = Unmount {
            leaves_traces: is_visible && !is_doubted,
            is_repeat: operation.before == Progress::Lowering,
            is_forced,
        };
        let remark = Undone { layer, path, failure }.conclude(unmount, is_forced).await?;
        self.ignored.lock().remove(path);
        Ok(remark)
    }

    /// The volume may have been detached under the plugin, so any answer will do, and the node unmounts what that leaves.
    pub(super) async fn remove_leftover(&self, view: &AttachmentView, leftover: &Leftover, is_forced: bool) -> Outcome {
        let (layer, path) = (leftover.layer, leftover.path.as_str());
        let failure = self.undo(view, layer, path, is_forced).await?;
        let was_sent = failure.as_ref().is_none_or(|failure| failure.effect != Effect::NotSent);
        let unmount = Unmount { leaves_traces: true, is_repeat: true, is_forced };
        Undone { layer, path, failure }.conclude(unmount, was_sent || is_forced).await.map(drop)
    }

    /// Returns the plugin's failure, if any. The error is for what keeps the plugin from being called.
    async fn undo(&self, view: &AttachmentView, layer: Layer, path: &str, is_forced: bool) -> Outcome<Option<Failure>> {
        let (plugin, mut node) = (&self.plugin, self.plugin.node());
        plugin.secrets.recall(&view.volume).await;
        let request =
            plugin.timed(Undo { volume_id: view.volume.id.clone(), path: self.plugins_path(path) }, is_forced);
        if layer == Layer::Stage {
            let outcome = plugin.send(call_name(layer), path, node.node_unstage_volume(request)).await;
            return Ok(self.unless_staging_is_withdrawn(outcome.map(drop)).await.err());
        }
        // Some plugins delete a target recursively, and would go through a mount inside it.
        let points = files::attempt("look for mounts at", Path::new(path), mounts::under).await?;
        if let Some(inner) = points.iter().find(|point| *point != Path::new(path)) {
            return Err(still_mounted(inner, "it lies inside the target").into());
        }
        if points.is_empty() && Path::new(path).starts_with(&self.root) {
            let rescued = self.root.join("rescued");
            files::attempt("save the files in", Path::new(path), move |path| targets::rescue(path, &rescued)).await?;
        }
        Ok(plugin.send(call_name(layer), path, node.node_unpublish_volume(request)).await.err())
    }

    /// A plugin says OK about a path that it does not know. If it has done so once, then an unmount by hand would pass
    /// for its work, while it still takes the volume for published. A plugin that does know a target removes it.
    async fn doubt_the_ok(&self, layer: Layer, path: &str) -> Result<Option<Failure>, Fault> {
        if first_mount(path).await?.is_some() {
            self.ignored.lock().insert(path.into());
        }
        let is_removed = async || files::attempt("look at", Path::new(path), Path::try_exists).await == Ok(false);
        if !self.ignored.lock().contains(path) || (layer == Layer::Publish && is_removed().await) {
            return Ok(None);
        }
        let message = format!("{} said OK and did nothing, so the plugin may see another path", call_name(layer));
        let hint = "Tell the node's CSI service the plugin's path with `--plugin-path`";
        Ok(Some(Effect::Refused.of(Fault::stalled(Reason::MountNotShared, message).with_hint(hint))))
    }
}

fn call_name(layer: Layer) -> &'static str {
    if layer == Layer::Publish { "NodeUnpublishVolume" } else { "NodeUnstageVolume" }
}

/// The plugin has been asked to take this path down.
struct Undone<'a> {
    layer: Layer,
    path: &'a str,
    failure: Option<Failure>,
}

impl Undone<'_> {
    /// Judges the call by what is left, after unmounting that if the node `may_unmount`.
    async fn conclude(self, unmount: Unmount, may_unmount: bool) -> Outcome<Remark> {
        let (path, effect) = (Path::new(self.path), self.failure.as_ref().map(|failure| failure.effect));
        // A call that got no answer stays unsettled, whatever the node then finds.
        let failed = |fault| effect.filter(|effect| !effect.is_an_answer()).unwrap_or(Effect::Partial).of(fault);
        let (mut left, mut remark) = (self.what_is_left().await.map_err(failed)?, None);
        if may_unmount && left.is_some() {
            let refused = |fault: Fault| failed(still_mounted(path, fault.message()));
            files::attempt("unmount", path, targets::withdraw).await.map_err(refused)?;
            remark = std::mem::replace(&mut left, self.what_is_left().await.map_err(failed)?);
        }
        match (unmount.verdict(effect, left.is_some()), left, self.failure) {
            (Verdict::StillMounted, Some(left), _) => return Err(failed(left)),
            (Verdict::Failed, _, Some(failure)) => return Err(failure),
            (Verdict::Overruled, _, Some(failure)) => remark = Some(failure.fault),
            _ => {}
        }
        files::attempt("remove", path, targets::remove_if_empty).await.map_err(failed)?;
        Ok(remark)
    }

    /// A link or a device counts only if the call has failed, since not every plugin removes one.
    async fn what_is_left(&self) -> Result<Option<Fault>, Fault> {
        let failure = self.failure.as_ref();
        let point = match first_mount(self.path).await? {
            Some(point) => point,
            None if failure.is_some_and(|it| it.effect != Effect::NotFound) && is_published(self.path).await? => {
                self.path.into()
            }
            None => return Ok(None),
        };
        Ok(Some(match failure.map(|failure| &failure.fault) {
            None => still_mounted(&point, &format!("{} said OK", call_name(self.layer))),
            Some(doubt) if doubt.reason == Reason::MountNotShared => {
                still_mounted(&point, doubt.message()).with_hint(doubt.hint())
            }
            Some(fault) => still_mounted(&point, fault.message()),
        }))
    }
}

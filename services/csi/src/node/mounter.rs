//! Makes the calls to a plugin's node service, and looks after the directories around them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use pillion_csi_spec::{Publish, Stage, Undo};
use pillion_schemas::{Fault, Reason};
use pillion_sys::{Secrets, files, mounts};

use super::targets::{self, remove_if_empty};
use crate::machine::{AttachmentView, Call, Context, Direction, Effect, Hold, Layer, Leftover, Operation, Progress};
use crate::plugin::{Outcome, Plugin, timed};

pub(super) struct Mounter {
    pub(super) plugin: Plugin,
    /// The root is this plugin's directory in `--root`.
    pub(super) root: PathBuf,
    pub(super) existing_roots: Vec<PathBuf>,
    pub(super) secrets: Secrets,
}

/// `path` only names the place in an error.
pub(super) async fn mount_table(path: &Path) -> Result<Vec<mounts::Mount>, Fault> {
    files::attempt("look for mounts at", path, |_| mounts::table()).await
}

async fn mounts_under(path: &str) -> Result<Vec<PathBuf>, Fault> {
    files::attempt("look for mounts at", Path::new(path), mounts::under).await
}

fn still_mounted(point: &Path, why: &str) -> Fault {
    Fault::awaited(Reason::StillMounted, format!("{} is still mounted; {why}", point.display()))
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

    /// Returns the paths that now have a mount. Those in `mounted` have had one before.
    pub(super) async fn carry_out(
        &self,
        view: &AttachmentView,
        operation: &Operation,
        mounted: &BTreeSet<String>,
    ) -> Outcome<Vec<String>> {
        let malformed = || Fault::passing(Reason::StateUnavailable, "the order is malformed");
        let (attachment, Call { layer, direction }) = (&view.attachment, operation.call);
        let hold = attachment.claims.get(&operation.claim).ok_or_else(malformed)?;
        let path = if layer == Layer::Publish { Some(&hold.target_path) } else { attachment.staging_path.as_ref() };
        let path = path.filter(|path| view.paths().any(|(_, checked, _)| checked == *path));
        if direction == Direction::Down {
            if let Some(known) = attachment.foreign.as_ref().filter(|_| layer == Layer::Stage) {
                let table = mount_table(&self.root).await?;
                let aliases = known | &self.aliases(&table, path.as_slice());
                let is_alias = |point: &Path| aliases.iter().any(|alias| point == Path::new(alias));
                if let Some(alias) = table.iter().find(|mount| is_alias(&mount.point)) {
                    let why = "it is the same volume, so release or unmount it too";
                    return Err(still_mounted(&alias.point, why).into());
                }
            }
            let Some(path) = path else { return Ok(Vec::new()) };
            return self.undo(&view.volume.id, layer, path).await.map(|()| Vec::new());
        }
        let path = path.filter(|_| attachment.foreign.is_none()).ok_or_else(malformed)?;
        let before = self.mounted_of(view).await?;
        // A plugin that finds a mount there says OK, whatever volume it is.
        if operation.before == Progress::Down
            && before.contains(path)
            && let Some(point) = mounts_under(path).await?.first()
        {
            return Err(still_mounted(point, "no claim explains it, and it is in the way").into());
        }
        if layer == Layer::Stage {
            self.stage(view, path).await?;
            return Ok(self.mounted_of(view).await.unwrap_or_default());
        }
        // Publishing from a staging path that has lost its mount would give an empty directory. Right after its first
        // stage, a path with no mount only shows a plugin that makes none.
        if let Some(staging) = attachment.staging_path.as_ref().filter(|staging| !before.contains(staging))
            && (mounted.contains(staging) || operation.before != Progress::Down || attachment.claims.len() > 1)
        {
            self.stage(view, staging).await?;
        }
        self.publish(view, hold).await?;
        let after = self.mounted_of(view).await.map_err(|fault| Effect::Partial.of(fault))?;
        let leads_elsewhere = files::attempt("look at", Path::new(path), |path| Ok(targets::leads_elsewhere(path)));
        if after.contains(path) || leads_elsewhere.await? {
            return Ok(after);
        }
        let why = "the plugin's mounts do not propagate";
        let message = format!("NodePublishVolume said OK, but {path} has no mount on the node; {why}");
        Err(Effect::Partial.of(Fault::stalled(Reason::MountNotShared, message)))
    }

    /// Returns those of the attachment's paths that have a mount at or below them.
    async fn mounted_of(&self, view: &AttachmentView) -> Result<Vec<String>, Fault> {
        let points = files::attempt("look for mounts at", &self.root, mounts::under).await?;
        let paths = view.paths().filter(|(_, path, _)| points.iter().any(|point| point.starts_with(path)));
        Ok(paths.map(|(_, path, _)| path.into()).collect())
    }

    async fn stage(&self, AttachmentView { volume, attachment, .. }: &AttachmentView, path: &str) -> Outcome {
        let secrets = volume.secrets(&self.secrets).await?;
        files::attempt("create", Path::new(path), |path| fs::create_dir_all(path)).await?;
        let request = Stage {
            volume_id: volume.id.clone(),
            publish_context: attachment.publish_context.clone(),
            staging_target_path: path.into(),
            volume_capability: volume.capability(),
            secrets: secrets.clone(),
            volume_context: volume.context.clone(),
        };
        let answer = self.plugin.node().node_stage_volume(timed(request)).await;
        self.plugin.classify("NodeStageVolume", &secrets, answer).map(drop)
    }

    async fn publish(&self, AttachmentView { volume, attachment, .. }: &AttachmentView, hold: &Hold) -> Outcome {
        let (secrets, target) = (volume.secrets(&self.secrets).await?, Path::new(&hold.target_path));
        // The target itself is the plugin's to make: it may be a directory or a device.
        files::attempt("create", target.parent().unwrap_or(target), |parent| fs::create_dir_all(parent)).await?;
        let request = Publish {
            volume_id: volume.id.clone(),
            publish_context: attachment.publish_context.clone(),
            staging_target_path: attachment.staging_path.clone().unwrap_or_default(),
            target_path: hold.target_path.clone(),
            volume_capability: volume.capability(),
            readonly: hold.read_only,
            secrets: secrets.clone(),
            volume_context: volume.context.clone(),
        };
        let answer = self.plugin.node().node_publish_volume(timed(request)).await;
        self.plugin.classify("NodePublishVolume", &secrets, answer).map(drop)
    }

    /// The volume may have been detached under the plugin, so with a clean mount table any answer will do.
    pub(super) async fn remove_leftover(&self, volume_id: &str, Leftover { layer, path }: &Leftover) -> Outcome {
        match self.undo(volume_id, *layer, path).await {
            Err(failure) if failure.effect.is_an_answer() && failure.fault.reason == Reason::PluginError => {
                Ok(files::attempt("remove", Path::new(path), remove_if_empty).await?)
            }
            ended => ended,
        }
    }

    /// The mount table has the last word: an OK does not prove an unmount, and some plugins answer
    /// NOT_FOUND for ever after one.
    async fn undo(&self, volume_id: &str, layer: Layer, path: &str) -> Outcome {
        let (request, mut node) = (timed(Undo { volume_id: volume_id.into(), path: path.into() }), self.plugin.node());
        let (call, answer) = if layer == Layer::Publish {
            // Some plugins delete a target recursively, and would go through a mount inside it.
            let points = mounts_under(path).await?;
            if let Some(inner) = points.iter().find(|point| *point != Path::new(path)) {
                return Err(still_mounted(inner, "it lies inside the target").into());
            }
            if points.is_empty() && Path::new(path).starts_with(&self.root) {
                let rescued = self.root.join("rescued");
                files::attempt("save the files in", Path::new(path), move |path| targets::rescue(path, &rescued))
                    .await?;
            }
            ("NodeUnpublishVolume", node.node_unpublish_volume(request).await)
        } else {
            ("NodeUnstageVolume", node.node_unstage_volume(request).await)
        };
        let failure = match self.plugin.classify(call, &Context::new(), answer) {
            Err(failure) if !failure.effect.is_an_answer() => return Err(failure),
            answer => answer.err(),
        };
        let partial = |fault| Effect::Partial.of(fault);
        if let Some(point) = mounts_under(path).await.map_err(partial)?.first() {
            let said = failure.map_or_else(|| format!("{call} said OK"), |failure| failure.fault.message().into());
            return Err(partial(still_mounted(point, &said)));
        }
        match failure.filter(|failure| failure.effect != Effect::NotFound) {
            Some(failure) => Err(failure),
            None => files::attempt("remove", Path::new(path), remove_if_empty).await.map_err(partial),
        }
    }
}

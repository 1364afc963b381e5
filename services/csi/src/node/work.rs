//! The calls to a plugin's node service, and the directories around them.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use pillion_csi_spec::{Publish, Stage, Undo};
use pillion_runtime::{Secrets, files, mounts};
use pillion_schemas::{Fault, Reason};

use crate::calls::{Context, Effect, Outcome};
use crate::machine::{Direction, Hold, Layer, Leftover, Progress, Task, Tenancy};
use crate::plugin::{Plugin, timed};

pub(super) struct Worker {
    pub(super) plugin: Plugin,
    /// This plugin's part of `--root`.
    pub(super) root: PathBuf,
    pub(super) existing_roots: Vec<PathBuf>,
    pub(super) secrets: Secrets,
}

async fn mounts_under(path: &str) -> Result<Vec<PathBuf>, Fault> {
    files::attempt("look for mounts at", Path::new(path), mounts::under).await
}

fn still_mounted(point: &Path, why: &str) -> Fault {
    Fault::awaited(Reason::StillMounted, format!("{} is still mounted; {why}", point.display()))
}

impl Worker {
    /// Whatever comes over the bus, nothing is touched outside the directories that the flags give.
    pub(super) fn check_paths(&self, tenancy: &Tenancy) -> Result<(), Fault> {
        for (_, path, _) in tenancy.paths() {
            let below = Path::new(path).strip_prefix(&self.root).unwrap_or(Path::new(""));
            if tenancy.node.foreign.is_some() {
                self.check_foreign(path)?;
            } else if !matches!(
                below.components().collect::<Vec<_>>()[..],
                [Component::Normal(_), Component::Normal(_)]
            ) {
                return Err(Fault::stalled(
                    Reason::FileError,
                    format!("{path} is not a volume's place under the node's --root"),
                )
                .with_hint("Start the node's CSI service with the `--root` that it had when the claim was made"));
            }
        }
        Ok(())
    }

    /// Gives the path that the call has made a mount point, if it has.
    pub(super) async fn carry_out(&self, tenancy: &Tenancy, task: &Task) -> Outcome<Option<String>> {
        let (node, malformed) = (&tenancy.node, || Fault::passing(Reason::StateUnavailable, "the order is malformed"));
        let hold = node.claims.get(&task.claim).ok_or_else(malformed)?;
        let path = if task.call.layer == Layer::Publish { Some(&hold.target_path) } else { node.staging_path.as_ref() };
        let path = path.filter(|path| tenancy.paths().any(|(_, checked, _)| checked == *path));
        if task.call.direction == Direction::Down {
            if let Some(known) = node.foreign.as_ref().filter(|_| task.call.layer == Layer::Stage) {
                let table = files::attempt("look for mounts at", &self.root, |_| mounts::table()).await?;
                let twins = known | &self.twins(&table, path.as_slice());
                if let Some(twin) = table.iter().find(|mount| twins.iter().any(|twin| mount.point == Path::new(twin))) {
                    return Err(
                        still_mounted(&twin.point, "it is the same volume, so release or unmount it too").into()
                    );
                }
            }
            let Some(path) = path else { return Ok(None) };
            return self.undo(&tenancy.volume.id, task.call.layer, path).await.map(|()| None);
        }
        let path = path.filter(|_| node.foreign.is_none()).ok_or_else(malformed)?;
        // A plugin that finds a mount there says OK, whatever volume it is.
        if task.before == Progress::Down
            && let Some(point) = mounts_under(path).await?.first()
        {
            return Err(still_mounted(point, "no claim explains it, and it is in the way").into());
        }
        match task.call.layer {
            Layer::Publish => self.publish(tenancy, hold).await?,
            _ => self.stage(tenancy, path).await?,
        }
        Ok(mounts_under(path)
            .await
            .is_ok_and(|all| all.iter().any(|point| point == Path::new(path)))
            .then(|| path.clone()))
    }

    async fn stage(&self, Tenancy { volume, node, .. }: &Tenancy, path: &str) -> Outcome {
        let secrets = volume.secrets(&self.secrets).await?;
        files::attempt("create", Path::new(path), |path| fs::create_dir_all(path)).await?;
        let request = Stage {
            volume_id: volume.id.clone(),
            publish_context: node.publish_context.clone(),
            staging_target_path: path.into(),
            volume_capability: volume.capability(),
            secrets: secrets.clone(),
            volume_context: volume.context.clone(),
        };
        self.plugin
            .judge("NodeStageVolume", &secrets, self.plugin.node().node_stage_volume(timed(request)).await)
            .map(drop)
    }

    async fn publish(&self, Tenancy { volume, node, .. }: &Tenancy, hold: &Hold) -> Outcome {
        let (secrets, target) = (volume.secrets(&self.secrets).await?, Path::new(&hold.target_path));
        // The target itself is the plugin's to make: it may be a directory or a device.
        files::attempt("create", target.parent().unwrap_or(target), |parent| fs::create_dir_all(parent)).await?;
        let request = Publish {
            volume_id: volume.id.clone(),
            publish_context: node.publish_context.clone(),
            staging_target_path: node.staging_path.clone().unwrap_or_default(),
            target_path: hold.target_path.clone(),
            volume_capability: volume.capability(),
            readonly: hold.read_only,
            secrets: secrets.clone(),
            volume_context: volume.context.clone(),
        };
        let answer = self.plugin.node().node_publish_volume(timed(request)).await;
        self.plugin.judge("NodePublishVolume", &secrets, answer).map(drop)
    }

    /// The volume may have been detached under the plugin, so with a clean mount table any answer will do.
    pub(super) async fn clear_away(&self, volume_id: &str, Leftover { layer, path }: &Leftover) -> Outcome {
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
            if let Some(inner) = mounts_under(path).await?.iter().find(|point| *point != Path::new(path)) {
                return Err(still_mounted(inner, "it lies inside the target").into());
            }
            ("NodeUnpublishVolume", node.node_unpublish_volume(request).await)
        } else {
            ("NodeUnstageVolume", node.node_unstage_volume(request).await)
        };
        let failure = match self.plugin.judge(call, &Context::new(), answer) {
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

/// Files that were written while nothing was mounted are someone's data, and stay.
fn remove_if_empty(path: &Path) -> io::Result<()> {
    match fs::remove_dir(path) {
        Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory) => {
            tracing::warn!(path = %path.display(), "leaving what is not an empty directory");
            Ok(())
        }
        removed => files::ignore_missing(removed),
    }
}

//! The calls to a plugin's node service, and the directories around them.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use pillion_csi_spec::{Nothing, Publish, STAGE_UNSTAGE_VOLUME, Stage, Undo};
use pillion_runtime::{Secrets, files, mounts, sha256};
use pillion_schemas::{Fault, Reason};
use tonic::{Code, Response, Status};

use crate::calls::{Action, Context, Effect, NodeId, Order, Outcome, Placement};
use crate::plugin::{Plugin, timed};

pub(super) struct Worker {
    pub(super) plugin: Plugin,
    /// This plugin's part of `--root`.
    pub(super) root: PathBuf,
    pub(super) secrets: Secrets,
}

/// Volume ids are opaque and may hold slashes, and a plugin need not take a path over 128 bytes.
pub(super) fn short_hash(text: &str) -> String {
    sha256(text.as_bytes())[..24].into()
}

impl Worker {
    pub(super) async fn describe(&self, volume_id: &str, claim: &str, needs_id: bool) -> Result<Placement, Fault> {
        let plugin = &self.plugin;
        plugin.probe().await?;
        let stages = plugin
            .ask("NodeGetCapabilities", plugin.node().node_get_capabilities(Nothing {}))
            .await?
            .has(STAGE_UNSTAGE_VOLUME);
        let mut node_id = None;
        if needs_id {
            let id = plugin.ask("NodeGetInfo", plugin.node().node_get_info(Nothing {})).await?.node_id;
            node_id = Some(NodeId::try_from(id).map_err(|problem| Fault::stalled(Reason::PluginError, problem))?);
        }
        // A claim's name has a dot and a hash has none, so the two cannot meet.
        let target = if claim.len() <= 48 { claim.into() } else { short_hash(claim) };
        let path = |area: &str, name: String| self.root.join(area).join(name).display().to_string();
        Ok(Placement {
            node_id,
            staging_path: stages.then(|| path("staging", short_hash(volume_id))),
            target_path: path("claims", target),
        })
    }

    pub(super) async fn carry_out(&self, order: &Order) -> Outcome {
        let (volume, mut node) = (&order.volume, self.plugin.node());
        let staging = order.staging_path.clone().unwrap_or_default();
        let path = self.inside_root(if matches!(order.action, Action::Stage | Action::Unstage) {
            &staging
        } else {
            &order.target_path
        })?;
        let undo = || timed(Undo { volume_id: volume.id.clone(), path: path.display().to_string() });
        match order.action {
            Action::Stage => {
                let secrets = volume.secrets(&self.secrets).await?;
                files::attempt("create", path, |path| fs::create_dir_all(path)).await?;
                let request = Stage {
                    volume_id: volume.id.clone(),
                    publish_context: order.publish_context.clone(),
                    staging_target_path: staging.clone(),
                    volume_capability: volume.capability(),
                    secrets: secrets.clone(),
                    volume_context: volume.context.clone(),
                };
                self.plugin.judge("NodeStageVolume", &secrets, node.node_stage_volume(timed(request)).await).map(drop)
            }
            Action::Publish => {
                let secrets = volume.secrets(&self.secrets).await?;
                // The target itself is the plugin's to make: it may be a directory or a device.
                files::attempt("create", path.parent().unwrap_or(path), |parent| fs::create_dir_all(parent)).await?;
                let request = Publish {
                    volume_id: volume.id.clone(),
                    publish_context: order.publish_context.clone(),
                    staging_target_path: staging.clone(),
                    target_path: order.target_path.clone(),
                    volume_capability: volume.capability(),
                    readonly: order.read_only,
                    secrets: secrets.clone(),
                    volume_context: volume.context.clone(),
                };
                self.plugin
                    .judge("NodePublishVolume", &secrets, node.node_publish_volume(timed(request)).await)
                    .map(drop)
            }
            Action::Unstage => {
                self.confirm_gone("NodeUnstageVolume", path, node.node_unstage_volume(undo()).await).await
            }
            Action::Unpublish => {
                self.confirm_gone("NodeUnpublishVolume", path, node.node_unpublish_volume(undo()).await).await
            }
        }
    }

    /// Whatever comes over the bus, nothing outside `--root` is touched.
    fn inside_root<'a>(&self, path: &'a str) -> Result<&'a Path, Fault> {
        let below = Path::new(path).strip_prefix(&self.root).unwrap_or(Path::new(""));
        if matches!(below.components().collect::<Vec<_>>()[..], [Component::Normal(_), Component::Normal(_)]) {
            return Ok(Path::new(path));
        }
        Err(Fault::stalled(Reason::FileError, format!("{path} is not a volume's place under the node's --root"))
            .with_hint("Start the node's CSI service with the `--root` that it had when the claim was made"))
    }

    /// The mount table has the last word: an OK does not prove an unmount, and some plugins answer
    /// NOT_FOUND for ever after one.
    async fn confirm_gone(&self, call: &str, path: &Path, answer: Result<Response<Nothing>, Status>) -> Outcome {
        let not_found = answer.as_ref().is_err_and(|status| status.code() == Code::NotFound);
        let answer = self.plugin.judge(call, &Context::new(), answer);
        if answer.as_ref().is_err_and(|failure| matches!(failure.effect, Effect::NotSent | Effect::Unknown)) {
            return answer.map(drop);
        }
        let partial = |fault| Effect::Partial.of(fault);
        if let Some(mount) = files::attempt("look for mounts at", path, mounts::under).await.map_err(partial)?.first() {
            let said = answer.map_or_else(|failure| failure.fault.message().into(), |_| format!("{call} said OK"));
            return Err(partial(Fault::awaited(
                Reason::StillMounted,
                format!("{} is still mounted; {said}", mount.display()),
            )));
        }
        if !not_found {
            answer?;
        }
        files::attempt("remove", path, remove_if_empty).await.map_err(partial)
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

//! Answers the requests that change nothing: who the node is, where a claim would go, and what the node holds.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use pillion_csi_spec::{Nothing, STAGE_UNSTAGE_VOLUME};
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;

use super::executor::NodeExecutor;
use super::mounter::mount_table;
use super::{existing, targets};
use crate::machine::{AttachmentView, Layer, MachineId, NodeId, NodeRecord, Placement, Progress, VolumeReport};
use crate::paths::{short_hash, target_stem, target_suffix};
use crate::protocol::Survey;

/// This many of the largest reports fit into one of NATS's messages.
const PAGE: usize = 32;
const MAX_STRAYS: usize = 100;

fn recorded_paths(records: &[(String, NodeRecord)]) -> BTreeSet<String> {
    let views = records.iter().flat_map(|(_, record)| &record.view);
    views.flat_map(AttachmentView::paths).map(|(_, path, _)| path.into()).collect()
}

/// Compares a record with the mount points. It looks at the paths too, so it may block.
fn report(NodeRecord { fence, view, mounted }: NodeRecord, points: &BTreeSet<PathBuf>) -> Option<VolumeReport> {
    let is_lost = |layer, path: &str| {
        let first = points.range(PathBuf::from(path)..).next();
        match layer {
            // Some plugins stage below the path that they are given, and some mount nothing there.
            Layer::Stage if first.is_some_and(|point| point.starts_with(path)) => false,
            Layer::Stage => mounted.contains(path) || Path::new(path).symlink_metadata().is_err(),
            _ => !points.contains(Path::new(path)) && !targets::leads_elsewhere(Path::new(path)),
        }
    };
    let view = view?;
    let lost = view.paths().filter(|(layer, path, progress)| *progress == Progress::Up && is_lost(*layer, path));
    Some(VolumeReport { fence, lost: lost.map(|(_, path, _)| path.into()).collect(), view })
}

impl NodeExecutor {
    async fn node_id(&self) -> Result<NodeId, Fault> {
        let plugin = &self.mounter.plugin;
        let id = plugin.ask("NodeGetInfo", plugin.node().node_get_info(Nothing {})).await?.node_id;
        NodeId::try_from(id).map_err(|problem| Fault::stalled(Reason::PluginError, problem))
    }

    pub(super) async fn identify(&self) -> MachineId {
        MachineId { node_id: self.node_id().await.ok(), ..self.machine.clone() }
    }

    pub(super) async fn describe(
        &self,
        volume_id: &str,
        claim: &str,
        needs_id: bool,
        existing: Option<&Existing>,
    ) -> Result<Placement, Fault> {
        let (mounter, plugin) = (&self.mounter, &self.mounter.plugin);
        plugin.probe().await?;
        let can = plugin.ask("NodeGetCapabilities", plugin.node().node_get_capabilities(Nothing {})).await?;
        let node_id = if needs_id { Some(self.node_id().await?) } else { None };
        let (machine, session) = (MachineId { node_id, ..self.machine.clone() }, self.session.load(Ordering::Relaxed));
        if let Some(existing) = existing {
            let mut own = self.records();
            own.retain(|(_, record)| record.view.as_ref().is_some_and(|view| view.attachment.foreign.is_none()));
            let ours = recorded_paths(&own);
            let others = existing::examine(mounter, existing, can.has(STAGE_UNSTAGE_VOLUME), &ours).await?;
            let Existing { target_path, staging_path } = existing.clone();
            return Ok(Placement { machine, session, staging_path, target_path, foreign: Some(others) });
        }
        let target = target_stem(claim) + &target_suffix(volume_id);
        let path = |area: &str, name: String| mounter.root.join(area).join(name).display().to_string();
        let staging_path = can.has(STAGE_UNSTAGE_VOLUME).then(|| path("staging", short_hash(volume_id)));
        Ok(Placement { machine, session, staging_path, target_path: path("claims", target), foreign: None })
    }

    pub(super) async fn survey(&self, after: &str) -> Result<Survey, Fault> {
        let session = self.session.load(Ordering::Relaxed);
        // The records are read on both sides of the mount table, so that a mount which comes or goes is no stray.
        let (root, records) = (&self.mounter.root, self.records());
        let points: BTreeSet<_> = mount_table(root).await?.into_iter().map(|mount| mount.point).collect();
        let last_fence = records.iter().map(|(_, record)| record.fence).max().unwrap_or_default();
        let (mut strays, mut departed) = Default::default();
        if after.is_empty() {
            let known = &recorded_paths(&records) | &recorded_paths(&self.records());
            let is_known = |path: &Path| path.to_str().is_some_and(|path| known.contains(path));
            let under_root = points.iter().filter(|point| point.parent().is_some_and(|above| above.starts_with(root)));
            let unknown = under_root.filter(|point| !point.ancestors().any(is_known));
            strays = unknown.take(MAX_STRAYS).map(|point| point.display().to_string()).collect();
            let gone = records.iter().filter(|(_, record)| record.view.is_none());
            departed =
                gone.filter_map(|(name, record)| Some((name.rsplit('.').next()?.into(), record.fence))).collect();
        }

        let mut held = records.into_iter().filter(|(name, record)| name.as_str() > after && record.view.is_some());
        let page: Vec<_> = held.by_ref().take(PAGE).collect();
        let next = held.next().and(page.last()).map(|(name, _)| name.clone());
        let reports = page.into_iter().filter_map(move |(_, record)| report(record, &points));
        let reports = files::attempt("look at", root, |_| Ok(reports.collect())).await?;
        let machine = self.identify().await;
        let connected_for = self.connected_at.lock().elapsed();
        Ok(Survey { machine, session, reports, next, strays, departed, last_fence, connected_for })
    }
}

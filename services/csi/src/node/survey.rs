//! Answers the requests that touch no volume: who the node is, where a claim would go, and what the node holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use pillion_csi_spec::{NodeInfo, Nothing, node_can};
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, mounts};

use super::executor::NodeExecutor;
use super::mounter::mount_table;
use super::{existing, targets};
use crate::machine::{
    AttachmentView, Layer, MachineId, NodeId, NodeOffer, NodeRecord, Placement, Progress, VolumeReport,
};
use crate::paths::{short_hash, target_stem, target_suffix};
use crate::protocol::Survey;

/// This many of the largest reports fit into one of NATS's messages.
const PAGE: usize = 32;
const MAX_STRAYS: usize = 100;
/// A node must say who it is before the controller takes it for silent, however slow its plugin is.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(3);

fn recorded_paths(records: impl Iterator<Item = (String, NodeRecord)>) -> BTreeSet<String> {
    let paths = |view: AttachmentView| Vec::from_iter(view.paths().map(|(_, path, _)| path.to_owned()));
    records.filter_map(|(_, record)| record.view).flat_map(paths).collect()
}

/// Compares a record with the node's mounts, so it may block.
fn report(NodeRecord { fence, view, mounted }: NodeRecord) -> std::io::Result<Option<VolumeReport>> {
    let Some(view) = view else { return Ok(None) };
    let (mut lost, mut is_mounted) = (Vec::new(), false);
    for (layer, name, progress) in view.paths() {
        let path = Path::new(name);
        let is_there = match layer {
            // Some plugins stage below the path that they are given.
            Layer::Stage => mounts::any_under(path)?,
            _ => mounts::is_point(path)? || targets::leads_elsewhere(path),
        };
        // And some mount nothing there.
        let needs_none = || layer == Layer::Stage && !mounted.contains(name) && path.symlink_metadata().is_ok();
        lost.extend((progress == Progress::Up && !is_there && !needs_none()).then(|| name.into()));
        is_mounted |= is_there;
    }
    Ok(Some(VolumeReport { fence, view, lost, is_mounted }))
}

impl NodeExecutor {
    async fn node_info(&self) -> Result<NodeInfo, Fault> {
        let plugin = &self.mounter.plugin;
        plugin.ask("NodeGetInfo", plugin.node().node_get_info(Nothing {})).await
    }

    pub(super) async fn identify(&self) -> MachineId {
        let info = tokio::time::timeout(IDENTIFY_TIMEOUT, self.node_info()).await;
        let node_id = info.ok().and_then(|info| info.ok()?.node_id.try_into().ok());
        MachineId { node_id, ..self.machine.clone() }
    }

    pub(super) async fn describe(
        &self,
        volume_id: &str,
        claim: &str,
        needs_id: bool,
        existing: Option<&Existing>,
    ) -> Result<Placement, Fault> {
        let mounter = &self.mounter;
        let (probed, can, info) = futures::join!(mounter.plugin.probe(), mounter.capabilities(), self.node_info());
        let can = probed.and(can)?;
        // A plugin that attaches nothing need not have NodeGetInfo.
        let info = info.or_else(|fault| if needs_id { Err(fault) } else { Ok(NodeInfo::default()) })?;
        let node_id = needs_id.then(|| NodeId::try_from(info.node_id)).transpose();
        let node_id = node_id.map_err(|problem| Fault::stalled(Reason::PluginError, problem))?;
        let (machine, session) = (MachineId { node_id, ..self.machine.clone() }, self.session.load(Ordering::Relaxed));
        let stages = can.has(node_can::STAGE_UNSTAGE_VOLUME);
        if let Some(existing) = existing {
            let is_own = |record: &NodeRecord| record.view.as_ref().is_some_and(|it| it.attachment.foreign.is_none());
            let ours = recorded_paths(self.records_after("").filter(|(_, record)| is_own(record)));
            let others = existing::examine(mounter, existing, stages, &ours).await?;
            let Existing { target_path, staging_path } = existing.clone();
            return Ok(Placement { machine, session, staging_path, target_path, foreign: Some(others), offer: None });
        }
        let offer = Some(NodeOffer {
            segments: info.accessible_topology.unwrap_or_default().segments,
            max_volumes: usize::try_from(info.max_volumes_per_node).ok().filter(|most| *most > 0),
            has_mount_groups: can.has(node_can::VOLUME_MOUNT_GROUP),
            has_single_node_modes: can.has(node_can::SINGLE_NODE_MULTI_WRITER),
        });
        let target = target_stem(claim) + &target_suffix(volume_id);
        let path = |area: &str, name: String| mounter.root.join(area).join(name).display().to_string();
        let staging_path = stages.then(|| path("staging", short_hash(volume_id)));
        Ok(Placement { machine, session, staging_path, target_path: path("claims", target), foreign: None, offer })
    }

    /// Only the first page speaks of the node as a whole.
    pub(super) async fn survey(&self, after: &str, prefix: Option<String>) -> Result<Survey, Fault> {
        let mut survey = Survey {
            machine: self.machine.clone(),
            session: self.session.load(Ordering::Relaxed),
            reports: Vec::new(),
            next: None,
            strays: Vec::new(),
            departed: BTreeMap::new(),
            last_fence: 0,
            connected_for: Duration::ZERO,
            abnormal: BTreeMap::new(),
            prefix: None,
        };
        if after.is_empty() {
            for (name, record) in self.records_after("") {
                survey.last_fence = survey.last_fence.max(record.fence);
                let hash = name.rsplit('.').next().unwrap_or_default();
                match record.view {
                    None => drop(survey.departed.insert(hash.into(), record.fence)),
                    Some(_) => {
                        survey.abnormal.extend(self.abnormal.lock().get(hash).map(|it| (hash.into(), it.clone())))
                    }
                }
            }
            survey.strays = self.strays().await?;
            survey.prefix = self.keep_prefix(prefix).await?;
        }
        let mut held = self.records_after(after).filter(|(_, record)| record.view.is_some());
        let page: Vec<_> = held.by_ref().take(PAGE).collect();
        survey.next = held.next().and(page.last()).map(|(name, _)| name.clone());
        let reports = page.into_iter().filter_map(|(_, record)| report(record).transpose());
        survey.reports = files::attempt("look at", &self.mounter.root, |_| reports.collect()).await?;
        if after.is_empty() {
            survey.machine = self.identify().await;
            survey.connected_for = self.connected_at.lock().elapsed();
        }
        Ok(survey)
    }

    async fn strays(&self) -> Result<Vec<String>, Fault> {
        // The records are read on both sides of the mount table, so that a mount which comes or goes is no stray.
        let (root, mut known) = (&self.mounter.root, recorded_paths(self.records_after("")));
        let table = mount_table(root).await?;
        let under_root = |point: &&PathBuf| point.parent().is_some_and(|above| above.starts_with(root));
        let mut points = BTreeSet::from_iter(table.iter().map(|mount| &mount.point).filter(under_root));
        let is_in = |known: &BTreeSet<String>, point: &Path| {
            point.ancestors().any(|path| path.to_str().is_some_and(|path| known.contains(path)))
        };
        points.retain(|point| !is_in(&known, point));
        if !points.is_empty() {
            known = recorded_paths(self.records_after(""));
            points.retain(|point| !is_in(&known, point));
        }
        Ok(points.iter().take(MAX_STRAYS).map(|point| point.display().to_string()).collect())
    }

    /// Returns the prefix that the node now knows.
    async fn keep_prefix(&self, told: Option<String>) -> Result<Option<String>, Fault> {
        let plugin = self.mounter.plugin.id.as_str();
        // A full disk must not keep the node from reporting, and the next survey brings the prefix again.
        if told.is_some() && told != self.prefixes.get(plugin)? {
            let _ = self.prefixes.put(plugin, told.as_ref()).await;
        }
        self.prefixes.get(plugin)
    }
}

//! The node's answers that change nothing: who it is, where a claim would go, and what it holds.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::Ordering;

use pillion_csi_spec::{Nothing, STAGE_UNSTAGE_VOLUME};
use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, mounts};

use super::desk::Desk;
use super::existing;
use super::targets;
use crate::calls::{NodeId, Placement, Survey, short_hash, target_stem, target_suffix};
use crate::machine::{Layer, Machine, Progress, Report, Site, Tenancy};

/// So many of the largest reports fit into one of NATS's messages.
const PAGE: usize = 32;
const MAX_STRAYS: usize = 100;

fn recorded_paths(sites: &[(String, Site)]) -> BTreeSet<String> {
    sites.iter().flat_map(|(_, site)| &site.tenancy).flat_map(Tenancy::paths).map(|(_, path, _)| path.into()).collect()
}

impl Desk {
    async fn node_id(&self) -> Result<NodeId, Fault> {
        let plugin = &self.worker.plugin;
        let id = plugin.ask("NodeGetInfo", plugin.node().node_get_info(Nothing {})).await?.node_id;
        NodeId::try_from(id).map_err(|problem| Fault::stalled(Reason::PluginError, problem))
    }

    pub(super) async fn identify(&self) -> Machine {
        Machine { node_id: self.node_id().await.ok(), ..self.machine.clone() }
    }

    pub(super) async fn describe(
        &self,
        volume_id: &str,
        claim: &str,
        needs_id: bool,
        existing: Option<&Existing>,
    ) -> Result<Placement, Fault> {
        let (worker, plugin) = (&self.worker, &self.worker.plugin);
        plugin.probe().await?;
        let can = plugin.ask("NodeGetCapabilities", plugin.node().node_get_capabilities(Nothing {})).await?;
        let node_id = if needs_id { Some(self.node_id().await?) } else { None };
        let (machine, session) = (Machine { node_id, ..self.machine.clone() }, self.session.load(Ordering::Relaxed));
        if let Some(existing) = existing {
            let own = self
                .sites()
                .into_iter()
                .filter(|(_, site)| site.tenancy.as_ref().is_some_and(|stay| stay.node.foreign.is_none()));
            let ours = recorded_paths(&own.collect::<Vec<_>>());
            let others = existing::examine(worker, existing, can.has(STAGE_UNSTAGE_VOLUME), &ours).await?;
            let Existing { target_path, staging_path } = existing.clone();
            return Ok(Placement { machine, session, staging_path, target_path, foreign: Some(others) });
        }
        let target = target_stem(claim) + &target_suffix(volume_id);
        let path = |area: &str, name: String| worker.root.join(area).join(name).display().to_string();
        let staging_path = can.has(STAGE_UNSTAGE_VOLUME).then(|| path("staging", short_hash(volume_id)));
        Ok(Placement { machine, session, staging_path, target_path: path("claims", target), foreign: None })
    }

    pub(super) async fn survey(&self, after: &str) -> Result<Survey, Fault> {
        let session = self.session.load(Ordering::Relaxed);
        // Read on both sides of the mount table, so that a mount which comes or goes meanwhile is no stray.
        let sites = self.sites();
        let table = files::attempt("look for mounts at", &self.worker.root, |_| mounts::table()).await?;
        let points: BTreeSet<_> = table.into_iter().map(|mount| mount.point).collect();
        let mut strays = Vec::new();
        if after.is_empty() {
            let known = &recorded_paths(&sites) | &recorded_paths(&self.sites());
            let is_known =
                |point: &Path| point.ancestors().any(|path| path.to_str().is_some_and(|path| known.contains(path)));
            let under_root = points
                .iter()
                .filter(|point| point.parent().is_some_and(|parent| parent.starts_with(&self.worker.root)));
            strays = under_root
                .filter(|point| !is_known(point))
                .take(MAX_STRAYS)
                .map(|point| point.display().to_string())
                .collect();
        }

        let last_fence = sites.iter().map(|(_, site)| site.fence).max().unwrap_or_default();
        let departed = sites.iter().filter(|(_, site)| after.is_empty() && site.tenancy.is_none());
        let departed =
            departed.filter_map(|(name, site)| Some((name.rsplit('.').next()?.into(), site.fence))).collect();
        let mut held = sites.into_iter().filter(|(name, site)| name.as_str() > after && site.tenancy.is_some());
        let page: Vec<_> = held.by_ref().take(PAGE).collect();
        let next = held.next().and(page.last()).map(|(name, _)| name.clone());
        let report = move |(_, Site { fence, tenancy, mounted }): (String, Site)| {
            let is_lost = |layer, path: &str| {
                let first = points.range(Path::new(path).to_owned()..).next();
                match layer {
                    // Some plugins stage below the path that they are given, and some mount nothing there.
                    Layer::Stage if first.is_some_and(|point| point.starts_with(path)) => false,
                    Layer::Stage => mounted.contains(path) || Path::new(path).symlink_metadata().is_err(),
                    _ => !points.contains(Path::new(path)) && !targets::leads_elsewhere(Path::new(path)),
                }
            };
            let tenancy = tenancy?;
            let lost =
                tenancy.paths().filter(|(layer, path, progress)| *progress == Progress::Up && is_lost(*layer, path));
            Some(Report { fence, lost: lost.map(|(_, path, _)| path.into()).collect(), tenancy })
        };
        let reports =
            files::attempt("look at", &self.worker.root, move |_| Ok(page.into_iter().filter_map(report).collect()));
        let (reports, machine) = (reports.await?, self.identify().await);
        let connected_for = self.connected_at.lock().elapsed();
        Ok(Survey { machine, session, reports, next, strays, departed, last_fence, connected_for })
    }
}

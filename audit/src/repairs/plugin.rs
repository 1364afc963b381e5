//! Frees volumes by starting the plugin's job that was stopped. Nomad then unmounts and detaches them by itself.
//!
//! A node plugin only unmounts, so it can always be started. A job that is a controller too may detach as soon as it is
//! up, even what is still mounted. So it is started only if each claim that is to go is known to be unmounted.

use std::time::Duration;

use pillion_nomad_api::{Job, PluginRole, Volume};
use pillion_schemas::Fault;
use pillion_schemas::text::quote;

use super::{Plan, Prepared, Refusal, spare};
use crate::checks::volumes::find_mounts;
use crate::inventory::Region;

/// Nomad tries again at least once a minute.
const PATIENCE: Duration = Duration::from_secs(90);

pub(super) struct Change<'a> {
    region: &'a Region,
    job: Job,
    plugin: String,
}

pub(super) async fn prepare<'a>(
    plan: &Plan<'_>,
    region: &'a Region,
    namespace: &str,
    id: &str,
    plugin: &str,
) -> Result<Prepared<'a>, Refusal> {
    let Some(job) = region.nomad.job(namespace, id).await?.filter(|job| job.stop) else {
        return spare(format!("the job {} is no longer stopped", quote(id)));
    };
    if let Some(fault) = &plan.inventory.unseen_jobs {
        return Err(fault.clone().into());
    }
    let roles = |job: &Job| Vec::from_iter(job.plugins().filter(|(id, _)| *id == plugin).map(|(_, role)| role));
    let own = roles(&job);
    let overlaps =
        |role: &PluginRole| own.iter().any(|own| own == role || [own, role].contains(&&PluginRole::Monolith));
    let changed = region.changed_jobs().await?;
    if let Some(other) =
        region.jobs.iter().chain(&changed).find(|other| !other.stop && roles(other).iter().any(overlaps))
    {
        return spare(format!("{} runs the plugin {} in its place", region.job_subject(other), quote(plugin)));
    }
    if job.plugins().any(|(_, role)| role != PluginRole::Node) {
        for volume in volumes_of(region, &job).await? {
            check_unmounted(region, &volume, &job).await?;
        }
    }
    let action = format!(
        "start version {} of the stopped {}, which runs the plugin {}",
        job.version,
        region.job_subject(&job),
        quote(plugin)
    );
    let change = super::Change::Plugin(Change { region, job, plugin: plugin.into() });
    Ok(Prepared { action, backups: Vec::new(), change })
}

async fn volumes_of(region: &Region, job: &Job) -> Result<Vec<Volume>, Fault> {
    let mut all = Vec::new();
    for namespace in &region.namespaces {
        all.extend(region.volumes(namespace).await?);
    }
    all.retain(|volume| job.plugins().any(|(id, _)| id == volume.plugin_id));
    Ok(all)
}

async fn check_unmounted(region: &Region, volume: &Volume, job: &Job) -> Result<(), Refusal> {
    for (_, holder) in volume.holders().filter(|(_, holder)| holder.is_none_or(|holder| holder.has_ended())) {
        let node = if let Some(holder) = holder { region.nomad.node(&holder.node_id).await? } else { None };
        if node.is_none_or(|node| node.has_mounted(&volume.id) != Some(false)) {
            let place = holder.map_or("its node", |holder| &holder.node_name);
            return spare(format!(
                "{} may still be mounted. On {place}, unmount what {} lists, and only then start {}",
                quote(&volume.id),
                find_mounts(volume),
                region.job_subject(job)
            ));
        }
    }
    Ok(())
}

impl Change<'_> {
    pub(super) async fn make(&self) -> Result<(), Fault> {
        self.region.nomad.start_job(&self.job.namespace, &self.job.id, self.job.job_modify_index).await
    }

    pub(super) async fn until_shown(&self) {
        let wait = async {
            while self.is_pending().await.unwrap_or(false) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, wait).await;
    }

    /// Tells whether one of the plugin's volumes is still held by an ended allocation, or mounted with no holder.
    async fn is_pending(&self) -> Result<bool, Fault> {
        for volume in volumes_of(self.region, &self.job).await?.iter().filter(|volume| volume.plugin_id == self.plugin)
        {
            if volume.holders().any(|(_, holder)| holder.is_none_or(|holder| holder.has_ended())) {
                return Ok(true);
            }
            let holds =
                |id: &str| volume.holders().any(|(_, holder)| holder.is_some_and(|holder| holder.node_id == id));
            for node in
                self.region.live_nodes().filter(|node| node.has_mounted(&volume.id) == Some(true) && !holds(&node.id))
            {
                if self.region.nomad.node(&node.id).await?.is_some_and(|now| now.has_mounted(&volume.id) == Some(true))
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

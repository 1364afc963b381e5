//! Whether each mesh job is placed, running, registered and healthy. This starts from the outcome, so a failure whose
//! cause has no rule here is still found.

use std::collections::{BTreeMap, BTreeSet};

use pillion_nomad_api::{Allocation, Group, Job};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::allocations::{self, Trouble};
use super::{bootstraps, is_within, scheduling};
use crate::Audit;
use crate::catalog::{Catalog, out_of_reach};
use crate::inventory::{Inventory, Region, read_each};
use crate::report::AuditReport;
use crate::report::Check::{Bootstraps, Jobs};
use crate::words::shell_word;

pub(crate) async fn check(audit: &Audit, inventory: &Inventory, catalog: &Catalog, report: &mut AuditReport) {
    let auth_methods = inventory.near.as_ref().map(|agent| agent.auth_methods.clone()).unwrap_or_default();
    for region in &inventory.regions {
        let explained = bootstraps::wanted_failures(region).into_iter().filter(|_| report.covers(Bootstraps));
        let explained = BTreeSet::from_iter(explained.map(|(allocation, _)| &allocation.id));
        let mut short = Vec::new();
        for (job, group) in region.mesh_groups() {
            let all = region.allocations_of(job, group);
            let (live, failed) =
                (Vec::from_iter(all.iter().copied().filter(|one| one.is_live())), failed(region, job, group, &all));
            for allocation in live.iter().chain(&failed).filter(|allocation| !explained.contains(&allocation.id)) {
                let subject = region.allocation_subject(allocation);
                let trouble = match allocations::not_running(allocation, job, group, &auth_methods) {
                    None => not_serving(region, catalog, job, group, allocation),
                    trouble => Ok(trouble),
                };
                match report.or_unchecked(&[Jobs], &subject, trouble).flatten() {
                    Some(Trouble::Unfinished(fault)) if is_within(audit.grace, allocation.started_at()) => {
                        report.unchecked(&[Jobs], &subject, &still_starting(&fault))
                    }
                    Some(Trouble::Unfinished(fault) | Trouble::Broken(fault)) => report.found(Jobs, &subject, &fault),
                    None => {}
                }
            }
            let shortfall = Shortfall::of(job, group, &live, failed.len(), region.is_queued(job, group));
            short.extend(shortfall.map(|shortfall| (job, group, shortfall, live.len())));
        }
        let reads = read_each(&short, |(job, ..)| region.nomad.placement_failures(job)).await;
        for ((job, group, shortfall, placed), read) in short.into_iter().zip(reads) {
            let subject = region.job_subject(job);
            let failures = report.or_unchecked(&[Jobs], &subject, read).unwrap_or_default();
            let unexplained = || {
                let message = format!(
                    "its group {} has {placed} of {} allocations, and the scheduler gives no reason",
                    quote(&group.name),
                    group.count
                );
                let job = format!("-namespace {} {}", shell_word(&job.namespace), shell_word(&job.id));
                let hint = format!("Run `nomad job eval {job}`. If it is still short, see `nomad job status {job}`");
                Fault::stalled(Reason::JobNotPlaced, message).with_hint(hint)
            };
            match (failures.get(&group.name), shortfall) {
                (Some(failure), _) => report.found(Jobs, &subject, &scheduling::explain(job, group, failure)),
                (None, Shortfall::Missing) if is_within(audit.grace, job.submitted_at()) => {
                    report.unchecked(&[Jobs], &subject, &still_starting(&unexplained()))
                }
                (None, Shortfall::Missing) => report.found(Jobs, &subject, &unexplained()),
                (None, Shortfall::Possible) => {}
            }
        }
    }
}

fn still_starting(fault: &Fault) -> Fault {
    Fault::awaited(Reason::StillStarting, fault.message())
}

fn not_serving(
    region: &Region,
    catalog: &Catalog,
    job: &Job,
    group: &Group,
    allocation: &Allocation,
) -> Result<Option<Trouble>, Fault> {
    // A node that could not be read is listed as unchecked already.
    let Some(node) = region.nodes.get(&allocation.node_id) else { return Ok(None) };
    if !group.services.iter().all(|service| service.is_in_default_cluster()) {
        return Err(out_of_reach());
    }
    let datacenter = catalog.of(node)?;
    let instances = datacenter.instances.get(&allocation.id).map_or(&[][..], Vec::as_slice);
    let lost_agent = node.consul_node().map(|(_, name)| name).filter(|name| !datacenter.nodes.contains(*name));
    Ok(allocations::not_serving(allocation, job, group, instances, lost_agent))
}

/// Returns the allocations of the job's current version that have failed, and that nothing has taken the place of.
fn failed<'a>(region: &Region, job: &Job, group: &Group, oldest_first: &[&'a Allocation]) -> Vec<&'a Allocation> {
    let mut places = BTreeMap::new();
    for allocation in oldest_first.iter().filter(|allocation| allocation.job_version == job.version) {
        let is_on_live_node = || region.nodes.get(&allocation.node_id).is_some_and(|node| !node.is_down());
        let has_place = if job.is_per_node() { is_on_live_node() } else { allocation.index() < group.count };
        if has_place {
            places.insert((&allocation.name, job.is_per_node().then_some(&allocation.node_id)), *allocation);
        }
    }
    let has_failed = |allocation: &&Allocation| match allocation.client_status.as_str() {
        "failed" | "unknown" => true,
        "complete" => allocation.desired_status == "run" && !job.is_batch(),
        _ => false,
    };
    places.into_values().filter(has_failed).collect()
}

#[derive(Debug, PartialEq)]
enum Shortfall {
    /// The group has too few allocations.
    Missing,
    /// It counts only if the scheduler says that it failed, since an update may be under way.
    Possible,
}

impl Shortfall {
    fn of(job: &Job, group: &Group, live: &[&Allocation], failed: usize, is_queued: bool) -> Option<Self> {
        let up_to_date = live.iter().filter(|allocation| allocation.job_version == job.version).count();
        let (is_missing, is_behind) = match (job.is_batch(), job.is_per_node()) {
            (true, _) => (false, false),
            (false, true) => (group.count > 0 && live.len() + failed == 0, false),
            (false, false) => [live.len(), up_to_date].map(|placed| ((placed + failed) as u64) < group.count).into(),
        };
        if is_missing { Some(Self::Missing) } else { (is_behind || is_queued).then_some(Self::Possible) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_shortfall_depends_on_the_type_of_job() {
        let shortfall = |kind: &str, versions: &[u64], failed, is_queued| {
            let job = from_value(json!({"Type": kind, "Version": 2})).unwrap();
            let live: Vec<Allocation> =
                from_value(versions.iter().map(|n| json!({"JobVersion": n})).collect()).unwrap();
            Shortfall::of(&job, &from_value(json!({"Count": 2})).unwrap(), &Vec::from_iter(&live), failed, is_queued)
        };
        assert_eq!(shortfall("service", &[2, 2], 0, false), None);
        assert_eq!(shortfall("service", &[2], 1, false), None);
        assert_eq!(shortfall("service", &[2], 0, false), Some(Shortfall::Missing));
        assert_eq!(shortfall("service", &[1, 2], 0, false), Some(Shortfall::Possible));
        assert_eq!(shortfall("system", &[2], 0, false), None);
        assert_eq!(shortfall("system", &[2], 0, true), Some(Shortfall::Possible));
        assert_eq!(shortfall("system", &[], 0, false), Some(Shortfall::Missing));
        assert_eq!(shortfall("batch", &[], 0, false), None);
    }
}

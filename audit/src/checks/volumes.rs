//! Volumes that ended allocations still hold, or have left mounted.
//!
//! No hint here has Nomad let go of a claim. When its plugin fails or is away, Nomad detaches a volume that is still
//! mounted, and `nomad system gc` only brings that on sooner.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pillion_nomad_api::{Allocation, Node, PluginRole, Volume};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::is_within;
use crate::inventory::{Inventory, Region, read_each};
use crate::repairs::Candidate;
use crate::report::AuditReport;
use crate::report::Check::Volumes;
use crate::words::{shell_word, short_id};

pub(crate) async fn check(inventory: &Inventory, grace: Duration, report: &mut AuditReport) {
    for (index, region) in inventory.regions.iter().enumerate() {
        let mut volumes = Vec::new();
        for namespace in &region.namespaces {
            let read = region.volumes(namespace).await;
            volumes.extend(
                report.or_unchecked(&[Volumes], &region.subject("namespace", namespace), read).unwrap_or_default(),
            );
        }
        let is_overdue = |holder: &Allocation| holder.has_ended() && !is_within(grace, holder.changed_at());
        let mut faults = Vec::new();
        for volume in &volumes {
            for (id, holder) in volume.holders().filter(|(_, holder)| holder.is_none_or(is_overdue)) {
                let node = holder.and_then(|holder| region.nodes.get(&holder.node_id));
                faults.push((volume, stuck(volume, id, holder, node)));
            }
        }
        let suspects = left_mounted(region, &volumes, is_overdue);
        // The node may have unmounted it since it was read.
        for ((volume, _), again) in
            suspects.iter().zip(read_each(&suspects, |(_, node)| region.nomad.node(&node.id)).await)
        {
            let node = again.ok().flatten().filter(|node| node.has_mounted(&volume.id) == Some(true));
            faults.extend(node.map(|node| (*volume, still_mounted(volume, &node))));
        }
        for (volume, fault) in faults {
            let subject = region.subject("volume", format_args!("{}/{}", volume.namespace, volume.id));
            report.found(Volumes, &subject, &fault);
            // A controller cannot unmount, and while it is stopped Nomad does not wait for it.
            let helps = |(id, role)| id == volume.plugin_id && role != PluginRole::Controller;
            for job in region.jobs.iter().filter(|job| job.stop && job.plugins().any(helps)) {
                let (namespace, job, plugin) = (job.namespace.clone(), job.id.clone(), volume.plugin_id.clone());
                report.propose(Volumes, &subject, Candidate::Plugin { region: index, namespace, job, plugin });
            }
        }
    }
}

/// Returns each volume that a node's events show as mounted, although nothing there holds it or has just ended.
fn left_mounted<'a>(
    region: &'a Region,
    volumes: &'a [Volume],
    is_overdue: impl Fn(&Allocation) -> bool,
) -> Vec<(&'a Volume, &'a Node)> {
    let mut by_id = BTreeMap::<_, Vec<_>>::new();
    volumes.iter().for_each(|volume| by_id.entry(volume.id.as_str()).or_default().push(volume));
    let mut excused = BTreeSet::new();
    for (job, group) in region.jobs.iter().flat_map(|job| job.task_groups.iter().map(move |group| (job, group))) {
        for allocation in region.allocations_of(job, group).into_iter().filter(|allocation| !is_overdue(allocation)) {
            excused.extend(group.volume_ids(allocation.index()).map(|id| (id, &allocation.node_id)));
        }
    }
    let mut suspects = Vec::new();
    for node in region.live_nodes() {
        // An event does not name the volume's namespace.
        for namesakes in node.mounted_volumes().into_iter().filter_map(|id| by_id.get(id)) {
            let mut holders = namesakes.iter().flat_map(|volume| volume.holders());
            let is_held = holders.any(|(_, holder)| holder.is_none_or(|holder| holder.node_id == node.id));
            if !is_held && !excused.contains(&(namesakes[0].id.clone(), &node.id)) {
                suspects.push((namesakes[0], node));
            }
        }
    }
    suspects
}

/// Returns the command that lists the volume's mounts. Nomad puts its id into their paths.
pub(crate) fn find_mounts(volume: &Volume) -> String {
    format!("`grep -F {} /proc/mounts`", shell_word(&format!("/{}/", volume.id)))
}

fn stuck(volume: &Volume, id: &str, holder: Option<&Allocation>, node: Option<&Node>) -> Fault {
    let mut state = holder.map_or("which Nomad has forgotten".into(), |holder| {
        format!("which is {}, on {}", holder.client_status, holder.node_name)
    });
    let plugin = quote(&volume.plugin_id);
    if !volume.schedulable {
        state += &format!("; the plugin {plugin} is not healthy");
    }
    let first = match node {
        Some(node) if node.is_down() => format!("Make sure that {} is off, or bring it back. Then", node.name),
        Some(node) if node.has_mounted(&volume.id) == Some(false) => "It is unmounted, so".into(),
        _ => format!(
            "On {}, unmount what {} lists. Only then",
            node.map_or("its node", |node| &node.name),
            find_mounts(volume)
        ),
    };
    Fault::stalled(Reason::ClaimStuck, format!("it is still held by the allocation {}, {state}", short_id(id)))
        .with_hint(format!(
            "{first} start or mend the plugin {plugin}, whose log says why it fails. Nomad keeps trying"
        ))
}

fn still_mounted(volume: &Volume, node: &Node) -> Fault {
    let message = format!("Nomad has let go of it, and {} has not unmounted it", node.name);
    Fault::stalled(Reason::StillMounted, message).with_hint(format!(
        "Start or mend the plugin {} there, and Nomad unmounts it. Until {} on that node lists nothing, let no job use it",
        quote(&volume.plugin_id),
        find_mounts(volume)
    ))
}

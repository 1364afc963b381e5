//! Volumes that Nomad still counts as held by allocations that have ended. The claims are Nomad's, and so is the remedy.

use std::time::Duration;

use pillion_nomad_api::{Allocation, Volume};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::{shell_word, short_id};
use crate::inventory::{Inventory, read_each};
use crate::report::AuditReport;
use crate::report::Check::Volumes;

pub(crate) async fn check(inventory: &Inventory, grace: Duration, report: &mut AuditReport) {
    for region in &inventory.regions {
        for namespace in &region.namespaces {
            let subject = region.subject("namespace", namespace);
            let ids = region.nomad.volume_ids(namespace).await;
            let ids = report.or_unchecked(&[Volumes], &subject, ids).unwrap_or_default();
            for read in read_each(&ids, |id| region.nomad.volume(namespace, id)).await {
                let Some(volume) = report.or_unchecked(&[Volumes], &subject, read).flatten() else { continue };
                let is_overdue = |holder: &Allocation| {
                    holder.has_ended() && holder.changed_at().elapsed().unwrap_or_default() >= grace
                };
                for (id, holder) in volume.holders().filter(|(_, holder)| holder.is_none_or(is_overdue)) {
                    let subject = region.subject("volume", format_args!("{namespace}/{}", volume.id));
                    report.found(Volumes, &subject, &stuck(&volume, id, holder));
                }
            }
        }
    }
}

fn stuck(volume: &Volume, id: &str, holder: Option<&Allocation>) -> Fault {
    let names = format!("-namespace {} {}", shell_word(&volume.namespace), shell_word(&volume.id));
    let (mut state, detach) = match holder {
        None => ("which Nomad has forgotten".into(), String::new()),
        Some(Allocation { client_status, node_name, node_id, .. }) => (
            format!("which is {client_status}, on {node_name}"),
            format!(", or `nomad volume detach {names} {}` (broken in 1.6.3)", shell_word(&short_id(node_id))),
        ),
    };
    if !volume.schedulable {
        state += &format!("; the plugin {} is not healthy", quote(&volume.plugin_id));
    }
    Fault::stalled(Reason::ClaimStuck, format!("it is still held by the allocation {}, {state}", short_id(id))).with_hint(format!(
        "Bring back its plugin and node, then run `nomad system gc`{detach}. Last, once it is detached: `nomad volume deregister -force`, and register it again"
    ))
}

//! Volumes that Nomad still counts as held by allocations that have ended. The claims are Nomad's, and so is the remedy.

use std::time::Duration;

use pillion_nomad_api::{Allocation, Volume};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::each;
use super::report::Check::Volumes;
use super::report::{Report, short, word};
use super::survey::Survey;

pub(super) async fn check(survey: &Survey, grace: Duration, report: &mut Report) {
    for region in &survey.regions {
        for namespace in &region.namespaces {
            let subject = region.subject("namespace", namespace);
            let ids = report
                .unless_failed(&[Volumes], &subject, region.nomad.volume_ids(namespace).await)
                .unwrap_or_default();
            for read in each(&ids, |id| region.nomad.volume(namespace, id)).await {
                let Some(volume) = report.unless_failed(&[Volumes], &subject, read).flatten() else { continue };
                let is_overdue = |holder: &Allocation| {
                    holder.has_ended() && holder.changed_at().elapsed().unwrap_or_default() >= grace
                };
                for (id, holder) in volume.holders().filter(|(_, holder)| holder.is_none_or(is_overdue)) {
                    report.found(
                        Volumes,
                        &region.subject("volume", format_args!("{namespace}/{}", volume.id)),
                        &stuck(&volume, id, holder),
                    );
                }
            }
        }
    }
}

fn stuck(volume: &Volume, id: &str, holder: Option<&Allocation>) -> Fault {
    let fate = holder.map_or("which Nomad has forgotten".into(), |holder| {
        format!("which is {}, on {}", holder.client_status, holder.node_name)
    });
    let plugin = if volume.schedulable {
        String::new()
    } else {
        format!("; the plugin {} is not healthy", quote(&volume.plugin_id))
    };
    let names = format!("-namespace {} {}", word(&volume.namespace), word(&volume.id));
    let detach = holder.map_or(String::new(), |holder| {
        format!(", or `nomad volume detach {names} {}` (broken in 1.6.3)", word(&short(&holder.node_id)))
    });
    Fault::stalled(Reason::ClaimStuck, format!("it is still held by the allocation {}, {fate}{plugin}", short(id))).with_hint(format!(
        "Bring back its plugin and node, then run `nomad system gc`{detach}. Last, once it is detached: `nomad volume deregister -force`, and register it again"
    ))
}

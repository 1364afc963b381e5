//! The fleet on one screen.

use pillion_client::overview::{Cause, Counts, Overview, Urgency};
use pillion_client::text::count;
use pillion_schemas::Timestamp;
use pillion_schemas::text::one_line;

use super::colour::{BAD, STDOUT, UNSETTLED};
use super::{status, table};

/// Beyond this many, rollouts are only counted.
const MAX_ROLLOUTS: usize = 10;

pub(crate) fn text(overview: &Overview, now: Timestamp) -> String {
    if overview.kinds.is_empty() {
        return "There are no resources.".into();
    }
    let mut rows = vec![["KIND", "TOTAL", "READY", "UNDER WAY", "NEED SOMEONE"].map(String::from)];
    for (kind, Counts { total, ready, under_way, need_someone }) in &overview.kinds {
        let [total, ready, under_way, need_someone] = [total, ready, under_way, need_someone].map(ToString::to_string);
        rows.push([one_line(kind, 63), total, ready, under_way, need_someone]);
    }
    let mut parts = vec![table(&rows)];
    if overview.draining_nodes > 0 {
        parts.push(format!("Draining: {}", count(overview.draining_nodes, "node")));
    }
    for (urgency, heading, style) in [
        (Urgency::NeedsSomeone, "Needs someone:", BAD),
        (Urgency::UnderWay, "Under way:", UNSETTLED),
        (Urgency::Warning, "Warnings:", UNSETTLED),
    ] {
        let causes = overview.causes.iter().filter(|cause| cause.urgency == urgency);
        let lines = String::from_iter(causes.map(|cause| lines_of(cause, now)));
        parts.extend((!lines.is_empty()).then(|| STDOUT.paint(style, heading) + &lines));
    }
    // A single rollout has been told of in full, as a cause.
    if overview.rollouts.len() > 1 {
        let lines = overview.rollouts.iter().take(MAX_ROLLOUTS).map(|one| format!("\n  {}", status::line(one)));
        parts.push(format!("Rollouts that are not ready:{}", String::from_iter(lines)));
    }
    if !overview.needs_someone() {
        let has = |urgency| overview.causes.iter().any(|cause| cause.urgency == urgency);
        let verdict = if has(Urgency::UnderWay) {
            "Nothing has stalled. The services go on trying what is under way."
        } else if has(Urgency::Warning) {
            "Nothing has stalled, but see the warnings."
        } else {
            "Nothing needs anyone."
        };
        parts.push(verdict.into());
    }
    parts.join("\n\n")
}

fn lines_of(cause: &Cause, now: Timestamp) -> String {
    let mut lines = format!("\n  {}", one_line(&cause.summary(), 700));
    lines += &format!("\n    {}", one_line(&cause.extent(now), 700));
    if let Some(hint) = cause.hint.as_ref().filter(|_| cause.urgency == Urgency::NeedsSomeone) {
        lines += &format!("\n    hint: {}", one_line(hint, 400));
    }
    lines
}

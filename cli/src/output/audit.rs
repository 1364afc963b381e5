//! An audit's findings and repairs, for people and as JSON.

use std::collections::BTreeSet;

use pillion_audit::{AuditReport, Finding, Outcome, Repair};
use pillion_client::text::count;
use serde_json::{Value, json};

use super::{note, table};

pub(crate) fn json(report: &AuditReport, repairs: &[Repair]) -> Value {
    json!({
        "findings": Vec::from_iter(report.findings.values()),
        "unchecked": Vec::from_iter(report.unchecked.values()),
        "repairs": repairs,
        "skipped": report.skipped,
        "without_proxies": report.without_proxies,
        "seen": {"nodes": report.nodes, "jobs": report.jobs, "allocations": report.allocations},
    })
}

/// With `repairs`, each finding that none of them is planned for is marked as needing a person.
pub(crate) fn findings(report: &AuditReport, repairs: Option<&Vec<Repair>>) -> String {
    const MAX_SUBJECTS: usize = 5;
    let planned = repairs.into_iter().flatten().filter(|repair| repair.outcome == Outcome::Planned);
    let planned = BTreeSet::from_iter(planned.map(|repair| (repair.check, &repair.subject)));
    let mut rows = vec![["RESULT", "CHECK", "DETAIL"].map(String::from)];
    for (is_found, findings) in [(true, &report.findings), (false, &report.unchecked)] {
        for Finding { check, reason, subjects, message, hint } in findings.values() {
            let mut names = Vec::from_iter(subjects.iter().take(MAX_SUBJECTS).cloned());
            if subjects.len() > MAX_SUBJECTS {
                names.push(format!("and {} more", subjects.len() - MAX_SUBJECTS));
            }
            let needs_person =
                repairs.is_some() && subjects.iter().any(|subject| !planned.contains(&(*check, subject)));
            let result = match (is_found, needs_person) {
                (true, true) => "NEEDS A PERSON",
                (true, false) => "FOUND",
                (false, _) => "unchecked",
            };
            rows.push([result.into(), check.to_string(), names.join(", ")]);
            rows.push([String::new(), String::new(), format!("{reason}: {message}")]);
            rows.push([String::new(), String::new(), format!("hint: {hint}")]);
        }
    }
    table(&rows)
}

pub(crate) fn repairs(all: &[Repair]) -> String {
    let mut rows = Vec::new();
    for Repair { subject, outcome, message, undo, .. } in all {
        rows.push([format!("{outcome:?}").to_lowercase(), format!("{subject}: {message}")]);
        rows.extend(undo.iter().map(|command| [String::new(), format!("to undo: {command}")]));
    }
    table(&rows)
}

pub(crate) fn note_summary(report: &AuditReport, is_fixing: bool) {
    if let Some(first) = report.without_proxies.first() {
        let nodes = count(report.without_proxies.len(), "node");
        note(format_args!("{nodes} can run no proxy, such as {first}; those have no Envoy image to check"));
    }
    if report.has_candidates() && !is_fixing {
        note("`pillion audit --fix --dry-run` shows which of these it can repair");
    }
    let skipped: String = report.skipped.iter().map(|check| format!(", {check} skipped")).collect();
    let found = format!("{}, {} unchecked{skipped}", count(report.findings.len(), "finding"), report.unchecked.len());
    let (nodes, jobs) = (count(report.nodes, "node"), count(report.jobs, "job"));
    note(format_args!("{found}; saw {nodes}, {jobs} and {}", count(report.allocations, "allocation")));
}

//! What the audit found, and what it could not check.

use std::collections::{BTreeMap, BTreeSet};

use clap::ValueEnum;
use pillion_schemas::text::one_line;
use pillion_schemas::{Fault, Reason};
use serde::Serialize;
use serde_json::json;

use super::survey::{Sizes, Survey};
use crate::output::{self, Format, count, note};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Check {
    /// Envoy images that will not run, or that Consul does not support
    EnvoyImages,
    /// Pause images that will not run
    PauseImages,
    /// Allocations whose Envoy bootstrap failed
    Bootstraps,
    /// Ingress entries that are undeclared, changed, declared twice or of the wrong protocol
    Ingress,
    /// Volumes that ended allocations still hold
    Volumes,
}

/// One cause, and all that it affects.
#[derive(Serialize)]
struct Item {
    check: Check,
    reason: Reason,
    subjects: BTreeSet<String>,
    message: String,
    hint: String,
}

/// By check, message and hint.
type Items = BTreeMap<(Check, String, String), Item>;

pub(super) struct Report {
    skipped: Vec<Check>,
    findings: Items,
    unchecked: Items,
    /// Nodes on which Nomad would place no proxy.
    left_out: BTreeSet<String>,
}

fn add(items: &mut Items, check: Check, subject: &str, fault: &Fault) {
    let (message, hint) = (fault.message().to_owned(), fault.hint().to_owned());
    let item = items.entry((check, message.clone(), hint.clone()));
    let item = item.or_insert(Item { check, reason: fault.reason, subjects: BTreeSet::new(), message, hint });
    item.subjects.insert(one_line(subject, 300));
}

impl Report {
    pub(super) fn without(skipped: Vec<Check>) -> Self {
        Self { skipped, findings: Items::new(), unchecked: Items::new(), left_out: BTreeSet::new() }
    }

    pub(super) fn covers(&self, check: Check) -> bool {
        !self.skipped.contains(&check)
    }

    pub(super) fn found(&mut self, check: Check, subject: &str, fault: &Fault) {
        add(&mut self.findings, check, subject, fault);
    }

    /// Notes a failure as a gap in each of `checks`.
    pub(super) fn unless_failed<T>(&mut self, checks: &[Check], subject: &str, read: Result<T, Fault>) -> Option<T> {
        read.inspect_err(|fault| checks.iter().for_each(|check| self.could_not(*check, subject, fault))).ok()
    }

    pub(super) fn could_not(&mut self, check: Check, subject: &str, fault: &Fault) {
        if self.covers(check) {
            add(&mut self.unchecked, check, subject, fault);
        }
    }

    pub(super) fn leave_out(&mut self, subject: String) {
        self.left_out.insert(one_line(&subject, 300));
    }

    pub(super) fn passes(&self, allow_unchecked: bool) -> bool {
        self.findings.is_empty() && (allow_unchecked || self.unchecked.is_empty())
    }

    pub(super) fn print(&self, format: Format, survey: &Survey) -> anyhow::Result<()> {
        let Sizes { nodes, jobs, allocations } = survey.sizes();
        let printed = match format {
            Format::Json => output::print(format_args!(
                "{:#}",
                json!({
                    "findings": Vec::from_iter(self.findings.values()),
                    "unchecked": Vec::from_iter(self.unchecked.values()),
                    "skipped": self.skipped,
                    "without_proxies": self.left_out,
                    "seen": {"nodes": nodes, "jobs": jobs, "allocations": allocations},
                })
            )),
            Format::Text if self.passes(false) => Ok(()),
            Format::Text => output::print(self.table()),
        };
        let skipped = self.skipped.iter().map(|check| format!(", {} skipped", name(*check))).collect::<String>();
        if let Some(first) = self.left_out.first() {
            note(format_args!(
                "{} can run no proxy, such as {first}; those have no Envoy image to check",
                count(self.left_out.len(), "node")
            ));
        }
        note(format_args!(
            "{}, {} unchecked{skipped}; saw {}, {} and {}",
            count(self.findings.len(), "finding"),
            self.unchecked.len(),
            count(nodes, "node"),
            count(jobs, "job"),
            count(allocations, "allocation"),
        ));
        printed
    }

    fn table(&self) -> String {
        const MOST: usize = 5;
        let mut rows = vec![["RESULT", "CHECK", "DETAIL"].map(String::from)];
        for (result, items) in [("FOUND", &self.findings), ("unchecked", &self.unchecked)] {
            for Item { check, reason, subjects, message, hint } in items.values() {
                let mut names = Vec::from_iter(subjects.iter().take(MOST).cloned());
                names.extend((subjects.len() > MOST).then(|| format!("and {} more", subjects.len() - MOST)));
                rows.push([result.into(), name(*check), names.join(", ")]);
                rows.extend(
                    [format!("{reason}: {message}"), format!("hint: {hint}")]
                        .map(|text| [String::new(), String::new(), text]),
                );
            }
        }
        output::table(&rows)
    }
}

fn name(check: Check) -> String {
    check.to_possible_value().unwrap_or_default().get_name().into()
}

/// A word of a command that a hint offers, safe to paste into a shell.
pub(super) fn word(text: &str) -> String {
    if !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-./:@".contains(&b)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// An id as the `nomad` command shows it.
pub(super) fn short(id: &str) -> String {
    id.chars().take(8).collect()
}

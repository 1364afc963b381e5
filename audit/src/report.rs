//! What the audit found, and what it could not check.

use std::collections::{BTreeMap, BTreeSet};

use clap::ValueEnum;
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Fault, Reason};
use serde::Serialize;

use crate::repairs::Candidate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// Mesh jobs that are not placed, running, registered and healthy
    Jobs,
    /// Upstreams that have no healthy instance, or that intentions deny
    Upstreams,
    /// Envoy images that will not run, or that Consul does not support or is about to drop
    EnvoyImages,
    /// Pause images that will not run
    PauseImages,
    /// Allocations whose Envoy bootstrap failed
    Bootstraps,
    /// Ingress entries that are undeclared, changed, declared twice or of the wrong protocol
    Ingress,
    /// Services in Consul whose allocation has ended or is gone
    Registrations,
    /// Volumes that ended allocations still hold, or left mounted
    Volumes,
    /// Sidecars whose token is gone, and tokens and certificates near their end
    Credentials,
}

impl std::fmt::Display for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.to_possible_value().unwrap_or_default().get_name())
    }
}

/// One cause, and all the subjects that it affects.
#[derive(Serialize)]
pub struct Finding {
    pub check: Check,
    pub reason: Reason,
    pub subjects: BTreeSet<String>,
    pub message: String,
    pub hint: String,
}

/// Findings with the same check, message and hint are merged.
pub(crate) type Findings = BTreeMap<(Check, String, String), Finding>;

#[derive(Default)]
pub struct AuditReport {
    pub skipped: Vec<Check>,
    pub findings: Findings,
    pub unchecked: Findings,
    /// Nomad would place no proxy on these nodes.
    pub without_proxies: BTreeSet<String>,
    /// `--fix` may be able to mend these subjects.
    pub(crate) candidates: Vec<(Check, String, Candidate)>,
    pub regions: usize,
    pub nodes: usize,
    pub jobs: usize,
    pub allocations: usize,
}

fn add(findings: &mut Findings, check: Check, subject: &str, fault: &Fault) {
    let (message, hint) = (fault.message().to_owned(), fault.hint().to_owned());
    let entry = findings.entry((check, message.clone(), hint.clone()));
    let finding = entry.or_insert(Finding { check, reason: fault.reason, subjects: BTreeSet::new(), message, hint });
    finding.subjects.insert(one_line(subject, LINE_LIMIT));
}

impl AuditReport {
    /// An audit that did not reach Nomad never passes, since it has checked nothing.
    pub fn passes(&self, allow_unchecked: bool) -> bool {
        self.findings.is_empty() && (self.unchecked.is_empty() || (allow_unchecked && self.regions > 0))
    }

    pub fn has_candidates(&self) -> bool {
        !self.candidates.is_empty()
    }

    pub(crate) fn covers(&self, check: Check) -> bool {
        !self.skipped.contains(&check)
    }

    pub(crate) fn found(&mut self, check: Check, subject: &str, fault: &Fault) {
        add(&mut self.findings, check, subject, fault);
    }

    pub(crate) fn propose(&mut self, check: Check, subject: &str, candidate: Candidate) {
        self.candidates.push((check, one_line(subject, LINE_LIMIT), candidate));
    }

    pub(crate) fn unchecked(&mut self, checks: &[Check], subject: &str, fault: &Fault) {
        for check in checks.iter().filter(|check| !self.skipped.contains(check)) {
            add(&mut self.unchecked, *check, subject, fault);
        }
    }

    /// Returns what was read. If the read failed, the subject is noted as unchecked in each of `checks`.
    pub(crate) fn or_unchecked<T>(&mut self, checks: &[Check], subject: &str, read: Result<T, Fault>) -> Option<T> {
        read.inspect_err(|fault| self.unchecked(checks, subject, fault)).ok()
    }
}

//! A report as Prometheus's text, for a collector that reads files.

use std::time::UNIX_EPOCH;

use clap::ValueEnum;

use crate::report::{AuditReport, Check, Findings};

impl AuditReport {
    pub fn metrics(&self) -> String {
        let gauge = |name: &str, help: &str| format!("# HELP {name} {help}\n# TYPE {name} gauge\n");
        let by_check = |name: &str, help: &str, findings: &Findings| {
            let checks = Check::value_variants().iter().filter(|check| self.covers(**check));
            let lines = checks.map(|check| {
                let of_check = findings.values().filter(|finding| finding.check == *check);
                // An allocation that is only starting is no gap that anyone could close.
                let lasting = of_check.filter(|finding| finding.reason != pillion_schemas::Reason::StillStarting);
                format!(
                    "{name}{{check=\"{check}\"}} {}\n",
                    lasting.map(|finding| finding.subjects.len()).sum::<usize>()
                )
            });
            gauge(name, help) + &String::from_iter(lines)
        };
        let (time, now) =
            ("pillion_audit_last_run_timestamp_seconds", UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        by_check("pillion_audit_findings", "Subjects that the last audit found fault with", &self.findings)
            + &by_check("pillion_audit_unchecked", "Subjects that the last audit could not check", &self.unchecked)
            + &gauge(time, "When the last audit ended")
            + &format!("{time} {now}\n")
    }
}

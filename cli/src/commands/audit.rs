//! `pillion audit`.

use std::time::Duration;

use clap::ValueEnum;
use pillion_audit::{AuditReport, Check, Finding};
use pillion_client::text::count;
use pillion_consul::{Consul, ConsulArgs};
use pillion_nomad::versions::{VersionArgs, Versions};
use pillion_nomad_api::{Nomad, NomadArgs};
use pillion_oci::RegistryArgs;
use pillion_sys::UsageError;
use serde_json::json;

use crate::output::{self, Findings, Format, Output, note};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pillion audit\n  pillion audit --skip pause-images,volumes -o json\n\n\
    It exits with 1 if it finds something, or could not check something. `pillion permissions audit` prints what its tokens need.")]
pub(crate) struct Audit {
    /// Audit only this namespace's jobs, allocations and volumes [default: all]
    #[arg(long, env = "NOMAD_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,
    /// Leave out these checks
    #[arg(long, env = "PILLION_SKIP", value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<Check>,
    /// Exit with 0 if there is no finding, even when something could not be checked; Nomad must answer
    #[arg(long, env = "PILLION_ALLOW_UNCHECKED", value_parser = pillion_sys::boolean)]
    allow_unchecked: bool,
    /// How long a volume may stay with an allocation that has ended
    #[arg(long, env = "PILLION_GRACE", value_name = "DURATION", default_value = "2m", value_parser = pillion_sys::span)]
    grace: Duration,
    /// The nodes' `infra_image`, so that their agents need not be asked. It takes a job's variables; `default` is Nomad's own
    #[arg(long, env = "PILLION_PAUSE_IMAGE", value_name = "IMAGE")]
    pause_image: Option<String>,
    #[command(flatten)]
    versions: VersionArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    nomad: NomadArgs,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    registries: RegistryArgs,
}

impl Audit {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let Self { namespace, skip, grace, pause_image, registries, .. } = self;
        let nomad = Nomad::new(&self.nomad).map_err(UsageError)?;
        let consul = Consul::new(&self.consul).map_err(UsageError)?;
        let versions = Versions::new(&self.consul, self.versions).map_err(UsageError)?;
        let audit = pillion_audit::Audit { nomad, consul, versions, registries, namespace, skip, grace, pause_image };
        let report = audit.run().await;
        let printed = match self.output.format {
            Format::Json => output::print_json(&json!({
                "findings": Vec::from_iter(report.findings.values()),
                "unchecked": Vec::from_iter(report.unchecked.values()),
                "skipped": report.skipped,
                "without_proxies": report.without_proxies,
                "seen": {"nodes": report.nodes, "jobs": report.jobs, "allocations": report.allocations},
            })),
            Format::Text if report.passes(false) => Ok(()),
            Format::Text => output::print(table(&report)),
        };
        note_summary(&report);
        if report.passes(self.allow_unchecked) { printed } else { Err(Findings.into()) }
    }
}

fn table(report: &AuditReport) -> String {
    const MAX_SUBJECTS: usize = 5;
    let mut rows = vec![["RESULT", "CHECK", "DETAIL"].map(String::from)];
    for (result, findings) in [("FOUND", &report.findings), ("unchecked", &report.unchecked)] {
        for Finding { check, reason, subjects, message, hint } in findings.values() {
            let mut names = Vec::from_iter(subjects.iter().take(MAX_SUBJECTS).cloned());
            if subjects.len() > MAX_SUBJECTS {
                names.push(format!("and {} more", subjects.len() - MAX_SUBJECTS));
            }
            rows.push([result.into(), name(*check), names.join(", ")]);
            rows.push([String::new(), String::new(), format!("{reason}: {message}")]);
            rows.push([String::new(), String::new(), format!("hint: {hint}")]);
        }
    }
    output::table(&rows)
}

fn note_summary(report: &AuditReport) {
    if let Some(first) = report.without_proxies.first() {
        let nodes = count(report.without_proxies.len(), "node");
        note(format_args!("{nodes} can run no proxy, such as {first}; those have no Envoy image to check"));
    }
    let skipped: String = report.skipped.iter().map(|check| format!(", {} skipped", name(*check))).collect();
    let found = format!("{}, {} unchecked{skipped}", count(report.findings.len(), "finding"), report.unchecked.len());
    let (nodes, jobs) = (count(report.nodes, "node"), count(report.jobs, "job"));
    note(format_args!("{found}; saw {nodes}, {jobs} and {}", count(report.allocations, "allocation")));
}

fn name(check: Check) -> String {
    check.to_possible_value().unwrap_or_default().get_name().into()
}

//! `pillion audit`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use pillion_audit::{AuditReport, Check, Outcome, Repair};
use pillion_client::text::count;
use pillion_consul::{Consul, ConsulArgs};
use pillion_nomad::versions::{VersionArgs, Versions};
use pillion_nomad_api::{Nomad, NomadArgs};
use pillion_oci::RegistryArgs;
use pillion_sys::UsageError;

use crate::args::{Confirm, DryRun};
use crate::output::audit::{findings, json, note_summary, repairs};
use crate::output::{self, Findings, Format, Output, note};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  pillion audit\n  pillion audit --fix\n  pillion audit --skip pause-images,volumes -o json\n\n\
    It exits with 1 if it finds something, or could not check something. `pillion permissions audit` prints what its tokens need."
)]
pub(crate) struct Audit {
    /// Show what can be repaired, ask, repair it, and audit again
    #[arg(long, env = "PILLION_FIX", value_parser = pillion_sys::boolean)]
    fix: bool,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    confirm: Confirm,
    /// Where --fix saves what it removes or replaces
    #[arg(long, env = "PILLION_BACKUP_DIR", value_name = "DIR", default_value = "pillion-backups")]
    backup_dir: PathBuf,
    /// Audit only this namespace's jobs, allocations and volumes [default: all]
    #[arg(long, env = "NOMAD_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,
    /// Leave out these checks
    #[arg(long, env = "PILLION_SKIP", value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<Check>,
    /// Exit with 0 if there is no finding, even when something could not be checked; Nomad must answer
    #[arg(long, env = "PILLION_ALLOW_UNCHECKED", value_parser = pillion_sys::boolean)]
    allow_unchecked: bool,
    /// How long an allocation may take to start, and keep its services and volumes once it has ended
    #[arg(long, env = "PILLION_GRACE", value_name = "DURATION", default_value = "2m", value_parser = pillion_sys::span)]
    grace: Duration,
    /// The nodes' `infra_image`, so that their agents need not be asked. It takes a job's variables; `default` is Nomad's own
    #[arg(long, env = "PILLION_PAUSE_IMAGE", value_name = "IMAGE")]
    pause_image: Option<String>,
    /// Also write the counts to this file, for node_exporter's textfile collector
    #[arg(long, env = "PILLION_METRICS_FILE", value_name = "PATH")]
    metrics_file: Option<PathBuf>,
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
        let namespace = namespace.filter(|name| !matches!(name.as_str(), "" | "*"));
        let nomad = Nomad::new(&self.nomad).map_err(UsageError)?;
        let consul = Consul::new(&self.consul).map_err(UsageError)?;
        let versions = Versions::new(&self.consul, self.versions).map_err(UsageError)?;
        let audit = pillion_audit::Audit { nomad, consul, versions, registries, namespace, skip, grace, pause_image };
        let (report, made) = match self.fix {
            true => fix(&audit, self.dry_run, &self.confirm, &self.backup_dir).await?,
            false => (audit.run().await, Vec::new()),
        };
        let printed = match self.output.format {
            Format::Json => output::print_json(&json(&report, &made)),
            Format::Text if report.passes(false) => Ok(()),
            Format::Text => output::print(findings(&report, self.fix.then_some(&made))),
        };
        note_summary(&report, self.fix);
        if let Some(path) = &self.metrics_file {
            write_metrics(path, &report).with_context(|| format!("cannot write {}", path.display()))?;
        }
        if report.passes(self.allow_unchecked) { printed } else { Err(Findings.into()) }
    }
}

/// Returns the last audit, and what became of each repair.
async fn fix(
    audit: &pillion_audit::Audit,
    dry_run: DryRun,
    confirm: &Confirm,
    backups: &Path,
) -> anyhow::Result<(AuditReport, Vec<Repair>)> {
    let mut plan = audit.plan().await;
    let planned = plan.repairs.iter().filter(|repair| repair.outcome == Outcome::Planned).count();
    if !plan.repairs.is_empty() {
        repairs(&plan.repairs).lines().for_each(note);
    }
    if planned == 0 || dry_run.is_on {
        return Ok((plan.report, plan.repairs));
    }
    confirm.ask(&format!("This makes {}.", count(planned, "repair")), "fix")?;
    plan.carry_out(backups, |repair| repairs(std::slice::from_ref(repair)).lines().for_each(note)).await;
    Ok((audit.run().await, plan.repairs))
}

/// The collector runs as another user, and must never see half of the file.
fn write_metrics(path: &Path, report: &AuditReport) -> std::io::Result<()> {
    pillion_sys::files::replace_with(path, |file| {
        file.set_permissions(std::fs::Permissions::from_mode(0o644))?;
        std::io::Write::write_all(file, report.metrics().as_bytes())
    })
}

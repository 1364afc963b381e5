//! `pillion doctor`.

use anyhow::ensure;
use pillion_bootstrap::doctor::{self, Verdict};
use pillion_client::text::count;
use pillion_schemas::rules_beyond;

use crate::output::{self, Format, Output};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  CONSUL_HTTP_TOKEN_FILE=web.token pillion doctor --proxy-id web-sidecar-proxy")]
pub(crate) struct Doctor {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    checks: doctor::Args,
}

impl Doctor {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let findings = self.checks.examine().await?;
        let mut rows = Vec::new();
        for finding in &findings {
            let verdict = match finding.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Failed => "FAILED",
                Verdict::Skipped => "skipped",
            };
            let reason = finding.reason.as_ref().map_or(String::new(), |reason| format!("{reason}: "));
            rows.push([verdict.into(), finding.check.into(), format!("{reason}{}", finding.message)]);
            rows.extend(finding.hint.as_ref().map(|hint| [String::new(), String::new(), format!("hint: {hint}")]));
            let rules = finding.hint.iter().flat_map(|hint| rules_beyond(hint, finding.policy.as_deref()));
            rows.extend(rules.map(|rule| [String::new(), String::new(), format!("policy: {rule}")]));
        }
        let printed = output::print(match self.output.format {
            Format::Text => output::table(&rows),
            Format::Json => serde_json::to_string_pretty(&findings)?,
        });
        let failed = findings.iter().filter(|finding| finding.verdict == Verdict::Failed).count();
        ensure!(failed == 0, "{} failed", count(failed, "check"));
        printed
    }
}

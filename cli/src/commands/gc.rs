//! `pillion gc`.

use std::time::Duration;

use pillion_bus::NatsArgs;
use pillion_client::operations::gc;
use pillion_client::text::{count, words};

use crate::args::DryRun;
use crate::output::{Format, Output, note, print, print_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion gc --dry-run
  pillion gc --older-than 7d")]
pub(crate) struct Gc {
    /// Keep deletions that finished less than this long ago
    #[arg(long, env = "PILLION_OLDER_THAN", value_name = "DURATION", value_parser = pillion_sys::span, default_value = "24h")]
    older_than: Duration,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    output: Output,
}

impl Gc {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let removed = gc::collect(&super::connect(nats).await?, self.older_than, self.dry_run.is_on).await?;
        let verb = if self.dry_run.is_on { "would be removed" } else { "removed" };
        note(format_args!("{} {verb}", count(removed.len(), "tombstone")));
        match self.output.format {
            Format::Json => print_json(&removed),
            Format::Text => removed.iter().try_for_each(|status| print(words(status.key()))),
        }
    }
}

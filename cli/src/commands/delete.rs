//! `pillion delete`.

use std::collections::HashMap;
use std::path::PathBuf;

use pillion_bus::NatsArgs;
use pillion_client::Selection;
use pillion_client::operations::delete::{Deletion, Mode};
use pillion_client::text::{count, words};
use pillion_sys::UsageError;

use crate::args::{Confirm, FileOptions, Sending};
use crate::output::{messages, print};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion delete -f web.yaml --wait
  pillion delete ingress dc1 edge --orphan
  pillion delete image pi4 --all --dry-run")]
pub(crate) struct Delete {
    #[command(flatten)]
    selection: Selection,
    /// Delete the resources in this file or directory instead; - is standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with_all = ["kind", "pairs"], required_unless_present_any = ["kind", "all", "pairs"])]
    paths: Vec<PathBuf>,
    /// With no NAME and no selector, delete everything that is selected
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    /// Stop managing them: the ownership marks go, and what they made stays
    #[arg(long)]
    orphan: bool,
    /// Take back messages that no service serves or has ever answered, as for a misspelt scope
    #[arg(long, conflicts_with = "orphan")]
    withdraw: bool,
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    files: FileOptions,
}

impl Delete {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let is_named = !self.paths.is_empty() || self.selection.key().is_some();
        if !is_named && self.selection.labels.is_empty() && !self.all {
            let problem = "give KIND SCOPE NAME or -l, or add --all to delete everything that is selected";
            return Err(UsageError(problem.into()).into());
        }
        let declared =
            if self.paths.is_empty() { Vec::new() } else { self.files.load(&self.paths, &Default::default())? };
        let (mode, verb) = match (self.orphan, self.withdraw) {
            (true, _) => (Mode::Orphan, "orphan"),
            (_, true) => (Mode::Withdraw, "withdraw"),
            _ => (Mode::Delete, "delete"),
        };
        let client = super::connect(nats).await?;
        let mut deletion = Deletion::plan(&client, &declared, &self.selection, mode).await?;
        let is_dry_run = self.sending.dry_run.is_on;
        let mut tombstones = deletion.tombstones(&client).await?;
        if !is_named && !deletion.keys.is_empty() && !is_dry_run {
            let fates: HashMap<_, _> = tombstones.iter().map(|one| (&one.key, messages::data_fate(one))).collect();
            let line = |key| format!("\n  {}{}", words(key), fates.get(key).map_or("", String::as_str));
            let list: String = deletion.keys.iter().map(line).collect();
            self.confirm
                .ask(&format!("This would {verb} {}:{list}\n", count(deletion.keys.len(), "resource")), verb)?;
        }
        if self.withdraw && !is_dry_run {
            deletion.remove_messages(&client, |key| print(format_args!("{} withdrawn", words(key)))).await?;
            tombstones = deletion.tombstones(&client).await?;
        }
        if self.withdraw && tombstones.is_empty() { Ok(()) } else { self.sending.publish(&client, &tombstones).await }
    }
}

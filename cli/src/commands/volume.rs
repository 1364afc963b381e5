//! `pillion volume detach`.

use std::time::Duration;

use pillion_bus::NatsArgs;
use pillion_client::operations::volume::Detachment;

use crate::args::{Confirm, DryRun};
use crate::output::{Output, messages, status};

#[derive(clap::Subcommand)]
pub(crate) enum Volume {
    /// Release a node's claims on a volume, and wait for it. Stop what uses the volume first
    Detach(Detach),
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion volume detach disk shop-db pi4
  pillion volume detach disk shop-db pi4 --node-is-off
  pillion volume detach disk shop-db pi4 --assume-detached")]
pub(crate) struct Detach {
    #[command(flatten)]
    detachment: Detachment,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait [default: 5m]
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_sys::span)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

impl Detach {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let client = super::connect(nats).await?;
        let claims = self.detachment.claims(&client).await?;
        let releases = self.detachment.plan(&client, &claims).await?;
        if self.dry_run.is_on {
            return messages::print_dry_run(&releases, self.output.format);
        }
        let Detachment { volume, node, .. } = &self.detachment;
        if self.detachment.node_is_off {
            let risk = format!("it may go on writing beside the next node, which corrupts `{volume}`");
            self.confirm.ask(&format!("If `{node}` is still running, {risk}."), node.as_str())?;
        } else if self.detachment.assume_detached {
            let risk = "It may stay attached there, and a call that is still under way may yet mount it";
            let warning =
                format!("`{volume}` will be taken for detached from `{node}`, whatever the plugin says. {risk}.");
            self.confirm.ask(&warning, node.as_str())?;
        }
        let applied = self.detachment.apply(&client, &claims, &releases, self.timeout).await;
        let after = self.detachment.claims(&client).await?;
        let statuses = releases.iter().filter_map(|release| after.get(&release.key)?.current_status());
        applied.and(status::print_all(statuses, self.output.format))
    }
}

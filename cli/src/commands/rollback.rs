//! `pillion rollback`.

use pillion_bus::NatsArgs;
use pillion_client::operations::rollback::rollback;

use crate::args::{Resource, Sending};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion rollback proxy pi4 web --wait
  pillion rollback rollout shop web --to 1798185600000042")]
pub(crate) struct Rollback {
    #[command(flatten)]
    resource: Resource,
    /// Send the spec of this generation, which `pillion history` lists [default: the last other one that was ready]
    #[arg(long, value_name = "GENERATION")]
    to: Option<u64>,
    #[command(flatten)]
    sending: Sending,
}

impl Rollback {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let client = super::connect(nats).await?;
        let message = rollback(&client, &self.resource.key(), self.to).await?;
        self.sending.publish(&client, &[message]).await
    }
}

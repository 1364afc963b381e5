//! `pillion apply`.

use pillion_bus::NatsArgs;
use pillion_client::operations::apply::ApplyOptions;

use crate::args::{Files, Sending};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion apply -f web.yaml --wait
  pillion apply -f . --prune -l repo=shop --timeout 2m")]
pub(crate) struct Apply {
    /// Send every resource, changed or not, without reading what is stored
    #[arg(long, conflicts_with_all = ["prune", "pairs"])]
    force: bool,
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    options: ApplyOptions,
    #[command(flatten)]
    files: Files,
}

impl Apply {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let mut messages = self.files.load(&self.options)?;
        let client = super::connect(nats).await?;
        if !self.force
            && let Some(refusal) = self.options.compare(&client, &mut messages).await?.refusal
        {
            anyhow::bail!("nothing was sent, since {refusal}");
        }
        self.sending.publish(&client, &messages).await
    }
}

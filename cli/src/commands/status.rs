//! `pillion status`.

use std::time::SystemTime;

use pillion_bus::NatsArgs;
use pillion_client::overview::Overview;

use crate::output::{self, Findings, Format, Output};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion status
  pillion status -o json")]
pub(crate) struct Status {
    #[command(flatten)]
    output: Output,
}

impl Status {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let client = super::connect(nats).await?;
        // The process ends here, and does so sooner if the fleet is not freed piece by piece.
        let fleet = Box::leak(Box::new(client.list([">"]).await?));
        let stuck = client.stuck(fleet).await?;
        let now = SystemTime::now().into();
        let overview = Overview::of(fleet, &stuck, now);
        let printed = match self.output.format {
            Format::Json => output::print_json(&overview),
            Format::Text => output::print(output::overview::text(&overview, now)),
        };
        if overview.needs_someone() { Err(Findings.into()) } else { printed }
    }
}

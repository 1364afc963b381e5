//! `pillion setup`.

use anyhow::Context;
use pillion_bus::{Bus, Error, NatsArgs, Stream};

use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion setup
  pillion setup --replicas 5")]
pub(crate) struct Setup {
    /// Copies of each stream, in a NATS cluster [default: 3 where there are three servers, or what was chosen before]
    #[arg(long, env = "PILLION_REPLICAS", value_name = "N", value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
}

impl Setup {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = super::connect(nats).await?.bus;
        let outcome = self.make_streams(&bus).await;
        // The limits are most wanted when a stream was refused.
        match bus.account().await {
            Ok(account) => account.describe().into_iter().try_for_each(output::print)?,
            Err(Error::Denied(denial)) => {
                output::note(format_args!("note: the account's limits are unknown: {denial}"))
            }
            Err(error) if outcome.is_ok() => return Err(error).context("cannot read the account's limits"),
            Err(_) => {}
        }
        outcome
    }

    async fn make_streams(&self, bus: &Bus) -> anyhow::Result<()> {
        let mut lines = Vec::new();
        for stream in Stream::REQUIRED.into_iter().chain([Stream::History]) {
            match bus.set_up(stream, self.replicas.map(Into::into)).await {
                Ok(changed) => {
                    lines.push(format!("{} {}", stream.name(), if changed { "set up" } else { "unchanged" }))
                }
                Err(error) if stream == Stream::History => {
                    output::note(format_args!(
                        "warning: no history is kept, since {} cannot be set up: {error}",
                        stream.name()
                    ));
                }
                Err(error) => return Err(error).with_context(|| format!("cannot set up {}", stream.name())),
            }
        }
        output::print(lines.join("\n"))
    }
}

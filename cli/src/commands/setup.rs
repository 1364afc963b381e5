//! `pillion setup`.

use anyhow::Context;
use pillion_bus::{NatsArgs, Stream};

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
        let mut lines = Vec::new();
        for stream in Stream::ALL {
            let changed = bus.set_up(stream, self.replicas.map(Into::into)).await;
            let changed = changed.with_context(|| format!("cannot set up {}", stream.name()))?;
            lines.push(format!("{} {}", stream.name(), if changed { "set up" } else { "unchanged" }));
        }
        output::print(lines.join("\n"))
    }
}

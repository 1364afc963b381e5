//! `pillion node drain`, `undrain` and `forget`.

use std::time::Duration;

use pillion_bus::NatsArgs;
use pillion_client::Client;
use pillion_client::operations::node::{self, DeadNode};
use pillion_client::text::{count, words};
use pillion_schemas::{Key, Segment};
use serde_json::{Value, json};

use crate::args::{Confirm, DryRun, Sending};
use crate::output::{Format, Output, note, print, print_json, status};

#[derive(clap::Subcommand)]
pub(crate) enum Node {
    /// Mark a node as draining, and change nothing else in its spec; --wait also waits for its workloads to stop
    #[command(after_help = "Example:\n  pillion node drain pi4 --wait")]
    Drain(Drain),
    /// Take that mark away
    #[command(after_help = "Example:\n  pillion node undrain pi4")]
    Undrain(Drain),
    /// Retire a dead node's resources and statuses
    Forget(Forget),
}

#[derive(clap::Args)]
pub(crate) struct Drain {
    /// The node's name
    name: Segment,
    #[command(flatten)]
    sending: Sending,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion node forget pi4")]
pub(crate) struct Forget {
    /// The node's name
    name: Segment,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait for the resolver and the CSI controllers to let go
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_sys::span, default_value = "1m")]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

impl Node {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let client = super::connect(nats).await?;
        match self {
            Self::Drain(command) => command.set(&client, true).await,
            Self::Undrain(command) => command.set(&client, false).await,
            Self::Forget(command) => command.run(&client).await,
        }
    }
}

impl Drain {
    async fn set(self, client: &Client, drain: bool) -> anyhow::Result<()> {
        self.sending.publish(client, &[node::set_drain(client, &self.name, drain).await?]).await?;
        if drain
            && let Some(limit) = self.sending.wait_limit()
            && let Some(running) = node::until_drained(client, &self.name, limit).await?
        {
            anyhow::bail!("timed out waiting for its groups to stop: {}", status::line(&running));
        }
        Ok(())
    }
}

impl Forget {
    async fn run(self, client: &Client) -> anyhow::Result<()> {
        let dead = DeadNode::find(client, &self.name).await?;
        let abandoned = dead.abandoned();
        if self.dry_run.is_on {
            note("this is a dry run, so nothing is changed");
            return self.print(&abandoned, "would be abandoned");
        }
        let list: String = abandoned.iter().map(|key| format!("\n  {}", words(key))).collect();
        let warning = format!(
            "This declares that the machine is off, and abandons {}; what they made on it or in its Consul agent stays there:{list}\n",
            count(abandoned.len(), "resource")
        );
        if self.confirm.ask(&warning, self.name.as_str())? {
            // The node may have come back while the question was open.
            node::refuse_unless_dead(client, &self.name).await?;
        }
        dead.forget(self.timeout).await?;
        note(format_args!("the node `{}` is forgotten", self.name));
        self.print(&abandoned, "abandoned")
    }

    fn print(&self, keys: &[&str], verb: &str) -> anyhow::Result<()> {
        let object = |(kind, scope, name)| json!({"kind": kind, "scope": scope, "name": name});
        match self.output.format {
            Format::Json => print_json(&Value::from_iter(keys.iter().copied().filter_map(Key::split).map(object))),
            Format::Text => keys.iter().try_for_each(|key| print(format_args!("{} {verb}", words(key)))),
        }
    }
}

//! `--wait`, `--timeout` and `--dry-run`, for the commands that publish messages.

use std::time::Duration;

use pillion_client::{Client, DEFAULT_TIMEOUT, Message};

use super::DryRun;
use crate::output::{Output, messages, status};

#[derive(clap::Args)]
pub(crate) struct Sending {
    /// Wait until every resource is ready or deleted; stop early if one is stalled or rejected
    #[arg(long, env = "PILLION_WAIT", value_parser = pillion_sys::boolean)]
    wait: bool,
    /// How long to wait; implies --wait [default: 5m, or 10s for a scope that no service serves]
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_sys::span)]
    timeout: Option<Duration>,
    /// Who the history names as the sender [default: $USER]
    #[arg(long, env = "PILLION_AUTHOR", value_name = "NAME")]
    author: Option<String>,
    #[command(flatten)]
    pub(crate) dry_run: DryRun,
    #[command(flatten)]
    output: Output,
}

impl Sending {
    /// Returns how long the command waits, if it does.
    pub(crate) fn wait_limit(&self) -> Option<Duration> {
        if self.dry_run.is_on { None } else { self.timeout.or(self.wait.then_some(DEFAULT_TIMEOUT)) }
    }

    pub(crate) async fn publish(&self, client: &Client, messages: &[Message]) -> anyhow::Result<()> {
        if self.dry_run.is_on {
            return messages::print_dry_run(messages, self.output.format);
        }
        let client = self.author.iter().fold(client.clone(), |client, author| client.signed(author));
        if self.wait_limit().is_none() {
            return messages::print_published(messages, &client.publish_all(messages).await?, self.output.format);
        }
        let mut wait = client.publish_for_wait(messages).await?;
        let settled = wait.until_settled(self.timeout).await;
        // A reader that has left must not turn a failed wait into a success.
        settled.and(status::print_all(wait.statuses(), self.output.format))
    }
}

//! `pillion get` and `pillion watch`.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use pillion_bus::NatsArgs;
use pillion_client::text::{count, words};
use pillion_client::{Client, Fleet, Selection};
use pillion_schemas::{Status, Timestamp};

use crate::output::{Findings, Format, Output, note, print, print_json, status};

#[derive(clap::Args)]
pub(crate) struct Query {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion get
  pillion get proxy pi4 web -o json
  pillion get --stuck 10m")]
pub(crate) struct Get {
    /// List only what has not been ready for this long, or whose service has stopped; exit 1 if there is any
    #[arg(long, value_name = "DURATION", value_parser = pillion_sys::span)]
    stuck: Option<Duration>,
    #[command(flatten)]
    query: Query,
}

impl Get {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let client = super::connect(nats).await?;
        let fleet = client.list([self.query.selection.filter()]).await?;
        match self.stuck {
            Some(limit) => self.query.print_stuck(&client, &fleet, limit).await,
            None => self.query.print(&client, fleet).await,
        }
    }
}

impl Query {
    async fn print_stuck(self, client: &Client, fleet: &Fleet, limit: Duration) -> anyhow::Result<()> {
        let mut stuck = client.stuck(fleet).await?;
        fleet.ensure_has(&self.selection)?;
        let now = Timestamp::from(SystemTime::now());
        stuck.retain(|one| one.is_undated || now.after(one.status.since) >= limit);
        stuck.retain(|one| self.selection.labels.matches(&one.status.labels));
        let printed = status::print_all(stuck.iter().map(|one| &one.status), self.output.format);
        if !stuck.is_empty() {
            return Err(Findings.into());
        }
        note("nothing is stuck");
        printed
    }

    async fn print(self, client: &Client, mut fleet: Fleet) -> anyhow::Result<()> {
        let unanswered = fleet.unanswered(&self.selection.labels);
        fleet.retain_labelled(&self.selection.labels);
        // The process ends here, and does so sooner if the fleet is not freed piece by piece.
        let found = client.effective_statuses(Box::leak(fleet.into())).await?;
        match (self.selection.key(), found.first()) {
            (Some(key), None) if !unanswered.is_empty() => {
                bail!("{} was applied, but no service has reported on it", words(key))
            }
            (Some(key), None) => bail!("{} was not found", words(key)),
            (Some(_), Some(status)) if self.output.format == Format::Json => return print_json(status),
            (None, _) if !unanswered.is_empty() => note(format_args!(
                "no service has reported on {}, such as {}; see `pillion status`",
                count(unanswered.len(), "resource"),
                words(&unanswered[0])
            )),
            (None, None) => match &self.selection.scope {
                Some(scope) => {
                    note(format_args!("no statuses found in the scope `{scope}`; a name comes after its scope"))
                }
                None => note("no statuses found"),
            },
            _ => {}
        }
        status::print_all(found.iter().map(Cow::as_ref), self.output.format)
    }

    pub(crate) async fn watch(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let show = |status: &Status| match self.output.format {
            Format::Json => print(serde_json::to_string(status)?),
            Format::Text => print(status::line(status)),
        };
        let client = super::connect(nats).await?;
        client.watch(&self.selection.filter(), &self.selection.labels, &Fleet::default(), show).await
    }
}

//! `get` and `watch`.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use anyhow::bail;
use pillion_bus::{Bus, Consumer, Error, Event, NatsArgs, Stored, Stream};
use pillion_schemas::{Status, Timestamp};

use crate::labels::Selector;
use crate::output::{self, Findings, Format, Output, Row, note, words};
use crate::selection::Selection;
use crate::stuck;

const NOTHING: &str = "no statuses found";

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
    #[arg(long, value_name = "DURATION", value_parser = pillion_runtime::span)]
    stuck: Option<Duration>,
    #[command(flatten)]
    query: Query,
}

pub(crate) fn status_in(stored: &Stored) -> Option<Status> {
    let read = serde_json::from_slice(stored.body.as_ref()?);
    read.inspect_err(|error| note(format_args!("{}: its status cannot be read: {error}", words(&stored.key)))).ok()
}

/// The statuses that match `filter`, by key.
pub(crate) async fn statuses(bus: &Bus, filter: &str) -> Result<BTreeMap<String, Status>, Error> {
    statuses_as(bus, filter, |status| status).await
}

async fn statuses_as<T>(bus: &Bus, filter: &str, keep: impl Fn(Status) -> T) -> Result<BTreeMap<String, T>, Error> {
    let mut all = BTreeMap::new();
    bus.replay(Stream::Status, filter, Consumer::Throwaway, |stored| match status_in(&stored) {
        Some(status) => drop(all.insert(stored.key, keep(status))),
        None => drop(all.remove(&stored.key)),
    })
    .await?;
    Ok(all)
}

impl Get {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        match self.stuck {
            Some(limit) => self.query.stuck(&bus, limit).await,
            None if self.query.is_for_a_table() => self.query.table(&bus).await,
            None => self.query.get(&bus).await,
        }
    }
}

impl Query {
    async fn stuck(self, bus: &Bus, limit: Duration) -> anyhow::Result<()> {
        let (fleet, mut troubles) = stuck::survey(bus, &self.selection.filter()).await?;
        if let Some(key) = self.selection.key().filter(|key| fleet.get(key).is_none()) {
            bail!("{} was not found", words(key));
        }
        let now = Timestamp::from(SystemTime::now());
        troubles.retain(|trouble| {
            (trouble.is_undated || now.after(trouble.status.since) >= limit)
                && self.selection.labels.matches(&trouble.status.labels)
        });
        let printed =
            output::statuses(&troubles.iter().map(|trouble| &trouble.status).collect::<Vec<_>>(), self.output.format);
        if !troubles.is_empty() {
            return Err(Findings.into());
        }
        note("nothing is stuck");
        printed
    }

    fn is_for_a_table(&self) -> bool {
        self.output.format == Format::Text && self.selection.key().is_none()
    }

    /// Keeps only each status's row: holding thousands of whole ones costs more than reading them.
    async fn table(self, bus: &Bus) -> anyhow::Result<()> {
        let now = Timestamp::from(SystemTime::now());
        let row = |status: Status| self.selection.labels.matches(&status.labels).then(|| Row::of(&status, now));
        let rows = Vec::from_iter(statuses_as(bus, &self.selection.filter(), row).await?.into_values().flatten());
        if rows.is_empty() {
            note(NOTHING);
        }
        output::rows(rows)
    }

    async fn get(self, bus: &Bus) -> anyhow::Result<()> {
        let mut found = statuses(bus, &self.selection.filter()).await?;
        let is_unknown = found.is_empty();
        found.retain(|_, status| self.selection.labels.matches(&status.labels));
        match (self.selection.key(), found.values().next()) {
            (Some(key), None)
                if is_unknown && bus.read(Stream::Desired, &key.to_string()).await.is_ok_and(|sent| sent.is_some()) =>
            {
                bail!("{} was applied, but no service has reported on it", words(key))
            }
            (Some(key), None) => bail!("{} was not found", words(key)),
            (Some(_), Some(status)) if self.output.format == Format::Json => {
                return output::print(serde_json::to_string_pretty(status)?);
            }
            (None, None) => note(NOTHING),
            _ => {}
        }
        output::statuses(&found.values().collect::<Vec<_>>(), self.output.format)
    }

    pub(crate) async fn watch(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        follow(&bus, &self.selection.filter(), &self.selection.labels, HashMap::new(), self.output.format).await
    }
}

/// Prints every status that differs from the one last `shown`, for ever, through any loss of NATS.
pub(crate) async fn follow(
    bus: &Bus,
    filter: &str,
    labels: &Selector,
    mut shown: HashMap<String, Status>,
    format: Format,
) -> anyhow::Result<()> {
    let mut complaint = None;
    loop {
        bus.session().await;
        let error = match bus.watch(Stream::Status, filter, Consumer::Throwaway).await {
            Err(error @ Error::Denied(_)) => return Err(error.into()),
            Err(error) => error,
            Ok(mut watch) => loop {
                match watch.next().await {
                    Err(error) => break error,
                    Ok(Event::CaughtUp) => complaint = None,
                    Ok(Event::Stored(stored)) => {
                        let Some(status) = status_in(&stored)
                            .filter(|status| labels.matches(&status.labels) && shown.get(&stored.key) != Some(status))
                        else {
                            continue;
                        };
                        output::print(if format == Format::Json {
                            serde_json::to_string(&status)?
                        } else {
                            output::line(&status)
                        })?;
                        shown.insert(stored.key, status);
                    }
                }
            },
        };
        if complaint.replace(error.to_string()) != complaint {
            note(format_args!("{error}; still watching"));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

//! `get` and `watch`.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::bail;
use pillion_bus::{Bus, Error, Event, NatsArgs, Stored, Stream};
use pillion_schemas::Status;

use crate::output::{self, Format, Output, note, words};
use crate::selection::{Selection, consumer_name};

#[derive(clap::Args)]
pub(crate) struct Query {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    output: Output,
}

fn status_in(stored: &Stored) -> Option<Status> {
    let read = serde_json::from_slice(stored.body.as_ref()?);
    read.inspect_err(|error| note(format_args!("{}: its status cannot be read: {error}", words(&stored.key)))).ok()
}

/// The statuses that match `filter`, by key.
pub(crate) async fn statuses(bus: &Bus, filter: &str) -> Result<BTreeMap<String, Status>, Error> {
    let mut all = BTreeMap::new();
    bus.replay(Stream::Status, filter, &consumer_name(), |stored| match status_in(&stored) {
        Some(status) => drop(all.insert(stored.key, status)),
        None => drop(all.remove(&stored.key)),
    })
    .await?;
    Ok(all)
}

impl Query {
    pub(crate) async fn get(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        let found = statuses(&bus, &self.selection.filter()).await?;
        match (self.selection.key(), found.values().next()) {
            (Some(key), None) if bus.read(Stream::Desired, &key.to_string()).await.is_ok_and(|sent| sent.is_some()) => {
                bail!("{} was applied, but no service has reported on it", words(key))
            }
            (Some(key), None) => bail!("{} was not found", words(key)),
            (Some(_), Some(status)) if self.output.format == Format::Json => {
                return output::print(serde_json::to_string_pretty(status)?);
            }
            (None, None) => note("no statuses found"),
            _ => {}
        }
        output::statuses(&found.values().collect::<Vec<_>>(), self.output.format)
    }

    pub(crate) async fn watch(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        follow(&bus, &self.selection.filter(), HashMap::new(), self.output.format).await
    }
}

/// Prints every status that differs from the one last `shown`, for ever, through any loss of NATS.
pub(crate) async fn follow(
    bus: &Bus,
    filter: &str,
    mut shown: HashMap<String, Status>,
    format: Format,
) -> anyhow::Result<()> {
    let (name, mut complaint) = (consumer_name(), None);
    loop {
        bus.session().await;
        let error = match bus.watch(Stream::Status, filter, &name).await {
            Err(error @ Error::Denied(_)) => return Err(error.into()),
            Err(error) => error,
            Ok(mut watch) => loop {
                match watch.next().await {
                    Err(error) => break error,
                    Ok(Event::CaughtUp) => complaint = None,
                    Ok(Event::Stored(stored)) => {
                        let Some(status) = status_in(&stored).filter(|status| shown.get(&stored.key) != Some(status))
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

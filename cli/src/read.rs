//! `get` and `watch`.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use pillion_bus::{Bus, Consumer, Error, Event, NatsArgs, Stored, Stream, Watch};
use pillion_schemas::{Reason, Status, Timestamp};

use crate::fleet::Fleet;
use crate::labels::Selector;
use crate::output::{self, Findings, Format, Output, note, words};
use crate::selection::Selection;
use crate::stuck;

const NOTHING: &str = "no statuses found";
/// How often `watch` asks whether the services still run. It is longer than a broken watch takes to show.
const ROLL_CALL: Duration = Duration::from_secs(15);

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

pub(crate) fn status_in(stored: &Stored) -> Option<Status> {
    let read = serde_json::from_slice(stored.body.as_ref()?);
    read.inspect_err(|error| note(format_args!("{}: its status cannot be read: {error}", words(&stored.key)))).ok()
}

/// The statuses that match `filter`, by key.
pub(crate) async fn statuses(bus: &Bus, filter: &str) -> Result<BTreeMap<String, Status>, Error> {
    let mut all = BTreeMap::new();
    bus.replay(Stream::Status, filter, Consumer::Throwaway, |stored| match status_in(&stored) {
        Some(status) => drop(all.insert(stored.key, status)),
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

    async fn get(self, bus: &Bus) -> anyhow::Result<()> {
        let mut fleet = Fleet::read(bus, &self.selection.filter()).await?;
        let is_unanswered = fleet.entries().any(|entry| entry.report.is_none() && !entry.is_withdrawn());
        fleet.retain(|entry| entry.status().is_some_and(|status| self.selection.labels.matches(&status.labels)));
        let (served, now) = (stuck::services_of(bus, fleet.entries()).await?, SystemTime::now().into());
        let found = Vec::from_iter(fleet.entries().filter_map(|entry| stuck::shown(entry, &served, now)));
        match (self.selection.key(), found.first()) {
            (Some(key), None) if is_unanswered => {
                bail!("{} was applied, but no service has reported on it", words(key))
            }
            (Some(key), None) => bail!("{} was not found", words(key)),
            (Some(_), Some(status)) if self.output.format == Format::Json => {
                return output::print(serde_json::to_string_pretty(status)?);
            }
            (None, None) => note(NOTHING),
            _ => {}
        }
        let printed = output::statuses(&Vec::from_iter(found.iter().map(Cow::as_ref)), self.output.format);
        // The process ends here, and does so sooner if these are not freed piece by piece.
        drop(found);
        std::mem::forget(fleet);
        printed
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
    shown: HashMap<String, Status>,
    format: Format,
) -> anyhow::Result<()> {
    let (mut screen, mut complaint) = (Screen { labels, shown, format }, None);
    loop {
        bus.session().await;
        let Err(error) = match bus.watch(Stream::Status, filter, Consumer::Throwaway).await {
            Ok(watch) => screen.follow(bus, watch, &mut complaint).await,
            Err(error) => Err(error.into()),
        };
        if matches!(error.downcast_ref::<Error>(), None | Some(Error::Denied(_))) {
            return Err(error);
        }
        if complaint.replace(error.to_string()) != complaint {
            note(format_args!("{error}; still watching"));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

struct Screen<'a> {
    labels: &'a Selector,
    shown: HashMap<String, Status>,
    format: Format,
}

impl Screen<'_> {
    async fn follow(
        &mut self,
        bus: &Bus,
        mut watch: Watch,
        complaint: &mut Option<String>,
    ) -> anyhow::Result<Infallible> {
        let mut fleet = Fleet::default();
        while let Event::Stored(stored) = watch.next().await? {
            fleet.add_status(stored);
        }
        *complaint = None;
        loop {
            fleet.retain(|entry| entry.status().is_some_and(|status| self.labels.matches(&status.labels)));
            let (served, now) = (stuck::services_of(bus, fleet.entries()).await?, SystemTime::now().into());
            for status in fleet.entries().filter_map(|entry| stuck::shown(entry, &served, now)) {
                self.show(&status)?;
            }
            let next_call = tokio::time::Instant::now() + ROLL_CALL;
            while let Ok(event) = tokio::time::timeout_at(next_call, watch.next()).await {
                if let Event::Stored(stored) = event?
                    && let Some(status) = fleet.add_status(stored)
                {
                    self.show(status)?;
                }
            }
        }
    }

    fn show(&mut self, status: &Status) -> anyhow::Result<()> {
        // That one is made anew each time, and differs in `since`.
        let is_stopped = |status: &Status| status.reason == Some(Reason::ServiceStopped.into());
        let is_shown = |shown: &Status| shown == status || (is_stopped(shown) && is_stopped(status));
        if !self.labels.matches(&status.labels) || self.shown.get(&status.key()).is_some_and(is_shown) {
            return Ok(());
        }
        self.shown.insert(status.key(), status.clone());
        output::print(if self.format == Format::Json { serde_json::to_string(status)? } else { output::line(status) })
    }
}

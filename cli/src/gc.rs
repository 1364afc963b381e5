//! `gc`.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt};
use pillion_bus::{Bus, NatsArgs, Stream};
use pillion_schemas::{State, Timestamp};

use crate::confirm::DryRun;
use crate::fleet::{Entry, Fleet};
use crate::output::{self, Format, Output, count, note, words};
use crate::served::{Need, Served};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion gc --dry-run
  pillion gc --older-than 7d")]
pub(crate) struct Gc {
    /// Keep deletions that finished less than this long ago
    #[arg(long, env = "PILLION_OLDER_THAN", value_name = "DURATION", value_parser = pillion_sys::span, default_value = "24h")]
    older_than: Duration,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    output: Output,
}

/// A `deleted` with no message beside it is what a run that was cut short leaves, or a loss of NATS's data.
fn is_garbage(entry: &Entry, older_than: Duration, now: Timestamp) -> bool {
    entry.is_in(State::Deleted)
        && (entry.message.is_none() || entry.is_tombstone())
        && entry.report.as_ref().is_some_and(|report| now.after(report.at) >= older_than)
}

/// Removes the very message and status that were read. Returns false if the message has been replaced.
///
/// The message goes first: left alone, it would be acted on again.
pub(crate) async fn remove(bus: &Bus, entry: &Entry) -> anyhow::Result<bool> {
    let failure = || format!("cannot remove {} (it is safe to run this again)", words(&entry.key));
    if let Some(message) = &entry.message
        && !bus.remove(Stream::Desired, message.id.generation).await.with_context(failure)?
    {
        return Ok(false);
    }
    if let Some(report) = &entry.report {
        bus.remove(Stream::Status, report.revision).await.with_context(failure)?;
    }
    Ok(true)
}

impl Gc {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let bus = Bus::connect(nats, "pillion").await?;
        let (fleet, now) = (Fleet::read(&bus, ">").await?, SystemTime::now().into());
        let garbage = fleet.entries().filter(|entry| is_garbage(entry, self.older_than, now));
        // If NATS has lost a tombstone, its status may be all that tells a service so. One that runs has seen it.
        let witness = |entry: &Entry| Need::of(entry).filter(|_| entry.message.is_none());
        let served = Served::ask(&bus, garbage.clone().filter_map(witness)).await?;
        let garbage = garbage.filter(|entry| witness(entry).is_none_or(|need| served.lack(&need).is_none()));
        let collect = async |entry: &Entry| anyhow::Ok(self.dry_run.is_on || remove(&bus, entry).await?);
        let were_removed: Vec<_> =
            futures::stream::iter(garbage.clone()).map(collect).buffered(16).try_collect().await?;
        let removed: Vec<_> =
            garbage.zip(were_removed).filter_map(|(entry, was)| entry.status().filter(|_| was)).collect();
        let verb = if self.dry_run.is_on { "would be removed" } else { "removed" };
        note(format_args!("{} {verb}", count(removed.len(), "tombstone")));
        match self.output.format {
            Format::Json => output::statuses(&removed, Format::Json),
            Format::Text => removed.iter().try_for_each(|status| output::print(words(status.key()))),
        }
    }
}

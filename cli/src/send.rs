//! `apply` and `delete`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use pillion_bus::{Bus, Error, NatsArgs, Stream};
use pillion_runtime::WrongCall;
use pillion_schemas::{Key, State};
use serde_json::json;

use crate::files::{self, Files, Resource};
use crate::output::{self, Format, Output, note, words};
use crate::selection::{Selection, consumer_name};
use crate::wait::Wait;

/// Every message is acknowledged: a newer nats-server drops bursts that are not.
const IN_FLIGHT: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Apply {
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    files: Files,
}

#[derive(clap::Args)]
pub(crate) struct Delete {
    #[command(flatten)]
    selection: Selection,
    /// Delete the resources in this file or directory instead; - is standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with = "kind", required_unless_present_any = ["kind", "all"])]
    paths: Vec<PathBuf>,
    /// With no NAME, delete everything that is selected
    #[arg(long, conflicts_with = "paths")]
    all: bool,
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    entries: crate::entry_files::EntryArgs,
}

#[derive(clap::Args)]
struct Sending {
    /// Wait until every resource is ready or deleted; stop early if one is stalled or rejected
    #[arg(long, env = "PILLION_WAIT")]
    wait: bool,
    /// How long to wait; implies --wait [default: 5m, or 10s for a scope that no service serves]
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

impl Apply {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let resources = self.files.load()?;
        self.sending.run(&Bus::connect(nats, "pillion").await?, &resources, "applied").await
    }
}

impl Delete {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        if self.paths.is_empty() && self.selection.key().is_none() && !self.all {
            return Err(
                WrongCall("give KIND SCOPE NAME, or add --all to delete everything that is selected".into()).into()
            );
        }
        let from_files = if self.paths.is_empty() { None } else { Some(files::load(&self.paths, &self.entries)?) };
        let bus = Bus::connect(nats, "pillion").await?;
        let keys = match from_files {
            Some(resources) => resources.into_iter().map(|resource| resource.key).collect(),
            None => self.selected(&bus).await?,
        };
        // Claims go before their volumes.
        let tombstones: Vec<_> = keys.into_iter().rev().map(|key| Resource::tombstone(key, None)).collect();
        self.sending.run(&bus, &tombstones, "marked for deletion").await
    }

    async fn selected(&self, bus: &Bus) -> anyhow::Result<Vec<Key>> {
        let filter = self.selection.filter();
        // Both are needed: a resource may have no status yet, or after a loss of NATS's data, nothing else.
        let statuses = crate::read::statuses(bus, &filter).await?;
        let mut generations: std::collections::BTreeMap<_, _> =
            statuses.iter().map(|(key, status)| (key.clone(), status.generation)).collect();
        bus.replay(Stream::Desired, &filter, &consumer_name(), |sent| {
            generations.insert(sent.key, sent.revision);
        })
        .await?;
        if let Some(key) = self.selection.key() {
            return if generations.is_empty() { bail!("{} was not found", words(key)) } else { Ok(vec![key]) };
        }
        generations.retain(|key, last| {
            statuses.get(key).is_none_or(|status| status.state != State::Deleted || status.generation < *last)
        });
        if generations.is_empty() {
            note("nothing to delete");
        }
        let mut keys: Vec<Key> = generations.keys().filter_map(|key| key.parse().ok()).collect();
        keys.sort_by_key(files::rank);
        Ok(keys)
    }
}

impl Sending {
    async fn run(&self, bus: &Bus, resources: &[Resource], verb: &str) -> anyhow::Result<()> {
        if self.wait || self.timeout.is_some() {
            let mut wait = Wait::send(bus, resources).await?;
            let ended = wait.until_settled(self.timeout).await;
            // A reader that has left must not turn a failed wait into a success.
            let printed = output::statuses(&wait.statuses(), self.output.format);
            return ended.and(printed);
        }
        let sent = resources.iter().map(|resource| &resource.key).zip(send(bus, resources).await?);
        if self.output.format == Format::Json {
            let entry = |(key, generation): (&Key, u64)| json!({"kind": key.kind, "scope": key.scope, "name": key.name, "generation": generation});
            return output::print(serde_json::to_string_pretty(&sent.map(entry).collect::<Vec<_>>())?);
        }
        sent.into_iter().try_for_each(|(key, generation)| {
            output::print(format_args!("{} {verb} (generation {generation})", words(key)))
        })
    }
}

/// Sends the messages in order, and returns their generations.
pub(crate) async fn send(bus: &Bus, resources: &[Resource]) -> anyhow::Result<Vec<u64>> {
    let one = async |resource: &Resource| {
        bus.write(Stream::Desired, &resource.key.to_string(), resource.body.clone().into(), resource.replaces).await
    };
    let Some((first, rest)) = resources.split_first() else { return Ok(Vec::new()) };
    // Only a missing stream is looked into, so a publisher needs no right but to publish. With a
    // subscriber on the subject, a missing stream shows as a timeout.
    let mut acknowledged = one(first).await;
    if matches!(acknowledged, Err(Error::NoStream | Error::Timeout)) {
        bus.ensure(Stream::Desired).await?;
        acknowledged = one(first).await;
    }
    let mut acknowledgements =
        futures::stream::iter([acknowledged]).chain(futures::stream::iter(rest).map(one).buffered(IN_FLIGHT));
    let mut generations = Vec::new();
    while let Some(acknowledged) = acknowledgements.next().await {
        let (done, total) = (generations.len(), resources.len());
        let failure = || {
            format!(
                "cannot send {} (after {done} of {total}; it is safe to run this again)",
                words(&resources[done].key)
            )
        };
        generations.push(acknowledged.with_context(failure)?);
    }
    Ok(generations)
}

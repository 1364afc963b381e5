//! Sending messages, and saying what became of them.

use std::time::Duration;

use anyhow::anyhow;
use futures::StreamExt;
use pillion_bus::{Bus, Error, Stream};
use pillion_schemas::{Change, Key};
use serde_json::json;

use crate::confirm::DryRun;
use crate::files::Resource;
use crate::fleet::MessageId;
use crate::output::{self, Format, Output, words};
use crate::wait::Wait;

/// Every message is acknowledged: a newer nats-server drops bursts that are not.
const IN_FLIGHT: usize = 64;

/// What a message may replace.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Over {
    Anything,
    /// This generation; 0 for none. A write that is delayed then cannot replace a newer one.
    Only(u64),
    /// It is stored already, as this message, and is not sent.
    Itself(MessageId),
}

#[derive(clap::Args)]
pub(crate) struct Sending {
    /// Wait until every resource is ready or deleted; stop early if one is stalled or rejected
    #[arg(long, env = "PILLION_WAIT", value_parser = pillion_consul::boolean)]
    wait: bool,
    /// How long to wait; implies --wait [default: 5m, or 10s for a scope that no service serves]
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", value_parser = pillion_sys::span)]
    timeout: Option<Duration>,
    #[command(flatten)]
    pub(crate) dry_run: DryRun,
    #[command(flatten)]
    output: Output,
}

impl Sending {
    /// How long it waits, if it does.
    pub(crate) fn patience(&self) -> Option<Duration> {
        self.timeout.or(self.wait.then_some(crate::wait::DEFAULT_TIMEOUT)).filter(|_| !self.dry_run.is_on)
    }

    pub(crate) async fn run(&self, bus: &Bus, resources: &[Resource]) -> anyhow::Result<()> {
        if self.dry_run.is_on {
            return rehearse(resources, self.output.format);
        }
        if self.wait || self.timeout.is_some() {
            let mut wait = Wait::send(bus, resources).await?;
            let ended = wait.until_settled(self.timeout).await;
            // A reader that has left must not turn a failed wait into a success.
            let printed = output::statuses(&wait.statuses(), self.output.format);
            return ended.and(printed);
        }
        let sent = resources.iter().zip(send(bus, resources).await?);
        if self.output.format == Format::Json {
            let entry = |(resource, generation): (&Resource, u64)| {
                let Key { kind, scope, name } = &resource.key;
                json!({"kind": kind, "scope": scope, "name": name, "generation": generation, "sent": !resource.is_stored()})
            };
            return output::print(serde_json::to_string_pretty(&sent.map(entry).collect::<Vec<_>>())?);
        }
        let line = |(resource, generation): (&Resource, u64)| {
            format!("{} {} (generation {generation})", words(&resource.key), outcome(resource))
        };
        if resources.is_empty() { Ok(()) } else { output::print(sent.map(line).collect::<Vec<_>>().join("\n")) }
    }
}

fn outcome(resource: &Resource) -> &'static str {
    match resource.desired.change {
        Change::Apply(()) if resource.is_stored() => "unchanged",
        Change::Apply(()) => "applied",
        _ if resource.is_withdrawal() => "withdrawn",
        Change::Delete => "marked for deletion",
        Change::Orphan => "marked for orphaning",
    }
}

/// Says what would be sent.
pub(crate) fn rehearse(resources: &[Resource], format: Format) -> anyhow::Result<()> {
    output::note("this is a dry run, so nothing is changed");
    let mut changed = resources.iter().filter(|resource| !resource.is_stored());
    let entry = |resource: &Resource| {
        let Key { kind, scope, name } = &resource.key;
        json!({"kind": kind, "scope": scope, "name": name, "sent": false, "would_be": outcome(resource)})
    };
    match format {
        Format::Json => output::print(format_args!("{:#}", changed.map(entry).collect::<serde_json::Value>())),
        Format::Text => changed.try_for_each(|resource| {
            output::print(format_args!("{} would be {}", words(&resource.key), outcome(resource)))
        }),
    }
}

/// Sends the messages in order, and returns their generations.
pub(crate) async fn send(bus: &Bus, resources: &[Resource]) -> anyhow::Result<Vec<u64>> {
    let one = async |resource: &Resource| {
        let expected = match &resource.over {
            Over::Itself(stored) => return Ok(stored.generation),
            Over::Only(generation) => Some(*generation),
            Over::Anything => None,
        };
        bus.write(Stream::Desired, &resource.key.to_string(), resource.body.clone().into(), expected).await
    };
    let Some((first, rest)) = resources.split_first() else { return Ok(Vec::new()) };
    // Only a missing stream is looked into, so that `--force` needs no right but to publish. With a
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
        generations.push(acknowledged.map_err(|error| {
            let name = words(&resources[done].key);
            match error {
                Error::Conflict => anyhow!(
                    "{name} was changed after it was read, and was left as it is (after {done} of {total}); see `pillion diff`, then run this again"
                ),
                error => anyhow!("cannot send {name} (after {done} of {total}; it is safe to run this again): {error}"),
            }
        })?);
    }
    Ok(generations)
}

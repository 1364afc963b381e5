//! Which earlier spec `rollback` sends again.

use anyhow::{Context, bail};
use pillion_schemas::{Change, Desired, HistoryEntry, Key, State, kinds};

use super::owners::refuse_owned;
use crate::text::words;
use crate::{Client, History, Message, body_of};

/// Returns the message, and the generation whose spec it has. With no generation given, that is the last spec which
/// was `ready` and differs from the current one.
pub async fn rollback(client: &Client, key: &Key, to: Option<u64>) -> anyhow::Result<(Message, u64)> {
    let History { entries, current } = client.history(&key.to_string()).await?;
    if entries.is_empty() {
        bail!("{} was not found", words(key));
    }
    refuse_owned(client, &current).await?;
    let see = format!("see `pillion history {}`", words(key));
    let current_spec = match current.change() {
        // A spec that is rejected, or that NATS has gone back to, is not the one in force.
        Some(Change::Apply(spec)) if !current.is_in(State::Rejected) && !current.is_rewound() => Some(spec),
        _ => None,
    };
    let is_other_good_spec =
        |entry: &HistoryEntry| entry.outcome == State::Ready && entry.spec.is_some() && entry.spec != current_spec;
    let HistoryEntry { stamp, spec, labels, .. } = match to {
        Some(generation) => entries
            .into_iter()
            .find(|entry| entry.stamp.generation == generation)
            .with_context(|| format!("generation {generation} is not kept; {see}"))?,
        None => entries
            .into_iter()
            .find(is_other_good_spec)
            .with_context(|| format!("no other spec of {} is known to have been ready; {see}", words(key)))?,
    };
    let generation = stamp.generation;
    let spec = spec.with_context(|| format!("generation {generation} has no spec: it was rejected, or a deletion"))?;
    let desired = Desired { change: Change::Apply(spec), labels };
    (kinds::find(key.kind.as_str())?.validate)(key, &body_of(&desired))
        .with_context(|| format!("this version refuses the spec of generation {generation}"))?;
    Ok((Message::replacing(Some(&current), key.clone(), desired), generation))
}

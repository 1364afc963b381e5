//! Reading a resource's history: the entries that its service has kept, and the message that is current.

use std::cmp::Reverse;

use pillion_bus::{Consumer, Error, Stream};
use pillion_schemas::{Change, Desired, HistoryEntry, HistoryKey, Stamp, State, Status};

use crate::{Client, StoredResource};

pub struct History {
    /// The newest comes first.
    pub entries: Vec<HistoryEntry>,
    pub current: StoredResource,
}

impl Client {
    pub async fn history(&self, key: &str) -> anyhow::Result<History> {
        // The current message is read first. If it is replaced meanwhile, it is then seen twice and not missed.
        let current = self.list([key]).await?.0.remove(key).unwrap_or_else(|| StoredResource::new(key.into()));
        let mut kept = Vec::new();
        let take = |stored: pillion_bus::Stored| {
            kept.extend(stored.body.and_then(|json| serde_json::from_slice::<HistoryEntry>(&json).ok()));
        };
        match self.bus.replay(Stream::History, &HistoryKey::Any.of(key), Consumer::Throwaway, take).await {
            Err(Error::NoStream) => anyhow::bail!(
                "this installation keeps no history yet; run `pillion setup`, and give each NATS user what `pillion permissions` now prints"
            ),
            replayed => replayed?,
        }
        Ok(History { entries: merge(kept, &current), current })
    }
}

/// Makes the entry for the message that the stream holds.
fn current_entry(stored: &StoredResource) -> Option<HistoryEntry> {
    let desired = stored.desired()?;
    let status = stored.current_status();
    let outcome = match &desired {
        Ok(_) => status.map_or(State::Reconciling, |status| status.state),
        Err(_) => State::Rejected,
    };
    let message = desired.as_ref().err().map(ToString::to_string).or_else(|| status.and_then(Status::fault));
    let (spec, labels) = match desired {
        Ok(Desired { change: Change::Apply(spec), labels }) if outcome != State::Rejected => (Some(spec), labels),
        _ => Default::default(),
    };
    let stamp = Stamp::new(stored.generation(), stored.published_at);
    Some(HistoryEntry { stamp, author: stored.author.clone(), outcome, message, spec, labels })
}

/// Gives one entry for each message. Of several, a final outcome wins, then `ready`, and then the last to be written.
fn merge(kept: Vec<HistoryEntry>, current: &StoredResource) -> Vec<HistoryEntry> {
    let weight = |entry: &HistoryEntry| match entry.outcome {
        State::Deleted | State::Rejected => 2,
        State::Ready => 1,
        State::Reconciling | State::Stalled => 0,
    };
    let mut merged = Vec::<HistoryEntry>::new();
    for entry in kept.into_iter().chain(current_entry(current)) {
        match merged.iter_mut().find(|known| known.stamp.is_same(entry.stamp)) {
            Some(known) if weight(&entry) >= weight(known) => *known = entry,
            Some(_) => {}
            None => merged.push(entry),
        }
    }
    // Time comes first, since a NATS that has gone back gives out lower generations again.
    merged.sort_by_key(|entry| Reverse((entry.stamp.stored_at, entry.stamp.generation)));
    merged
}

//! What NATS holds for each resource: its last message and its status, side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use pillion_bus::{Bus, Consumer, Error, Stored, Stream};
use pillion_schemas::kinds::node::Node;
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, Labels, State, Status, Timestamp};
use serde_json::Value;

use crate::files::meaning;
use crate::read::status_in;

pub(crate) struct Message {
    pub(crate) generation: u64,
    pub(crate) at: Timestamp,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct Report {
    pub(crate) revision: u64,
    pub(crate) at: Timestamp,
    pub(crate) status: Status,
}

/// Either half can be missing: a status before a service has answered, a message after NATS lost its data.
#[derive(Default)]
pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) message: Option<Message>,
    pub(crate) report: Option<Box<Report>>,
}

impl Entry {
    pub(crate) fn status(&self) -> Option<&Status> {
        self.report.as_ref().map(|report| &report.status)
    }

    /// What a conditional write has to expect.
    pub(crate) fn generation(&self) -> u64 {
        self.message.as_ref().map_or(0, |message| message.generation)
    }

    /// The status, if it answers the last message.
    pub(crate) fn answer(&self) -> Option<&Status> {
        self.status().filter(|status| status.generation >= self.generation())
    }

    pub(crate) fn is_in(&self, state: State) -> bool {
        self.answer().is_some_and(|status| status.state == state)
    }

    /// The last message, as its service reads it.
    pub(crate) fn desired(&self) -> Option<Result<Desired<Value>, Invalid>> {
        self.message.as_ref().map(|message| meaning(&self.key.parse()?, &message.body))
    }

    pub(crate) fn change(&self) -> Option<Change<Value>> {
        Some(self.desired()?.ok()?.change)
    }

    pub(crate) fn is_tombstone(&self) -> bool {
        matches!(self.change(), Some(Change::Delete | Change::Orphan))
    }

    /// Nothing is declared, and nothing is left to clean up. A node's tombstone only resets its spec.
    pub(crate) fn is_over(&self) -> bool {
        self.is_in(State::Deleted)
            || self.answer().is_some_and(|status| status.kind == Node::NAME && self.is_tombstone())
    }

    /// A service keeps a spec in force that NATS no longer has.
    pub(crate) fn is_lost(&self) -> bool {
        self.message.is_none()
            && self.status().is_some_and(|status| status.generation > 0 && status.state != State::Deleted)
    }

    /// A bare tombstone, and a message that is invalid or lost, leave the labels as they were.
    pub(crate) fn labels(&self) -> Labels {
        match self.desired() {
            Some(Ok(Desired { change, labels })) if matches!(change, Change::Apply(_)) || !labels.is_empty() => labels,
            _ => self.status().map(|status| status.labels.clone()).unwrap_or_default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Fleet(BTreeMap<String, Entry>);

impl Fleet {
    /// Statuses come first, so that none is newer than the message beside it.
    pub(crate) async fn read(bus: &Bus, filter: &str) -> Result<Self, Error> {
        let mut fleet = Self::default();
        fleet.read_statuses(bus, filter).await?;
        fleet.read_messages(bus, filter).await?;
        Ok(fleet)
    }

    pub(crate) async fn read_statuses(&mut self, bus: &Bus, filter: &str) -> Result<(), Error> {
        bus.replay(Stream::Status, filter, Consumer::Throwaway, |stored| {
            if let Some(status) = status_in(&stored) {
                let report = Report { revision: stored.revision, at: time_of(&stored), status };
                self.entry(stored.key).report = Some(report.into());
            }
        })
        .await
    }

    pub(crate) async fn read_messages(&mut self, bus: &Bus, filter: &str) -> Result<(), Error> {
        bus.replay(Stream::Desired, filter, Consumer::Throwaway, |stored| {
            let (generation, at) = (stored.revision, time_of(&stored));
            let body = stored.body.as_deref().unwrap_or_default().to_vec();
            self.entry(stored.key).message = Some(Message { generation, at, body });
        })
        .await
    }

    pub(crate) fn entry(&mut self, key: String) -> &mut Entry {
        self.0.entry(key).or_insert_with_key(|key| Entry { key: key.clone(), ..Entry::default() })
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Entry> {
        self.0.get(&key.to_string())
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.0.values()
    }

    /// Those with valid names, each after those that it refers to.
    pub(crate) fn in_order(&self) -> Vec<(Key, &Entry)> {
        let mut all: Vec<_> = self.entries().filter_map(|entry| Some((entry.key.parse().ok()?, entry))).collect();
        all.sort_by_key(|(key, _)| crate::files::rank(key));
        all
    }
}

fn time_of(stored: &Stored) -> Timestamp {
    stored.at.unwrap_or_else(SystemTime::now).into()
}

/// A few filters that cover `keys`. They are narrow where they can be, since permissions go by kind and scope.
pub(crate) fn filters<'a>(keys: impl Iterator<Item = &'a Key>) -> BTreeSet<String> {
    const MOST: usize = 8;
    let scopes: BTreeSet<_> = keys.map(|key| (key.kind.as_str(), key.scope.as_str())).collect();
    let filter = |(kind, scope): &(&str, &str)| {
        if scopes.len() > MOST { format!("{kind}.>") } else { format!("{kind}.{scope}.>") }
    };
    scopes.iter().map(filter).collect()
}

//! What NATS holds for each resource: its last message and its status, side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pillion_bus::{Bus, Consumer, Error, Stored, Stream};
use pillion_schemas::kinds::node::Node;
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, Labels, Stamp, State, Status, Timestamp};
use serde_json::Value;

use crate::files::meaning;
use crate::output::{note, words};
use crate::read::status_in;
use crate::send::Over;

const RECONNECT: Duration = Duration::from_secs(5);

/// The only label of a tombstone that nobody is expected to answer.
pub(crate) const WITHDRAWN: &str = "pillion-withdrawn";

/// Names one message. A generation alone does not: a NATS that has gone back in time gives it out again.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MessageId {
    pub(crate) generation: u64,
    pub(crate) body: Arc<[u8]>,
}

impl MessageId {
    /// No command judges that in any other way.
    pub(crate) fn is_answered_by(&self, status: &Status) -> bool {
        status.answers(self.generation, &self.body)
    }
}

pub(crate) struct Message {
    pub(crate) id: MessageId,
    pub(crate) at: SystemTime,
}

impl Message {
    fn stamp(&self) -> Stamp {
        Stamp::new(self.id.generation, Some(self.at))
    }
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

    /// Stands for a message that is stored already.
    pub(crate) fn itself(&self) -> Option<Over> {
        self.message.as_ref().map(|message| Over::Itself(message.id.clone()))
    }

    /// What a conditional write has to expect.
    pub(crate) fn generation(&self) -> u64 {
        self.message.as_ref().map_or(0, |message| message.id.generation)
    }

    /// The status, if it answers the last message.
    pub(crate) fn answer(&self) -> Option<&Status> {
        self.status().filter(|status| self.message.as_ref().is_none_or(|last| last.id.is_answered_by(status)))
    }

    /// NATS has lost its newest message, as its service says, or as a status for a later one shows.
    pub(crate) fn is_rewound(&self) -> bool {
        let Some(status) = self.status() else { return false };
        (status.is_rewound() && self.answer().is_some())
            || self.message.as_ref().is_some_and(|last| last.stamp().precedes(status.stamp()))
    }

    /// It was taken back, and no service has ever answered it.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.report.is_none() && self.is_tombstone() && self.labels().contains_key(WITHDRAWN)
    }

    pub(crate) fn is_in(&self, state: State) -> bool {
        self.answer().is_some_and(|status| status.state == state)
    }

    /// The last message, as its service reads it.
    pub(crate) fn desired(&self) -> Option<Result<Desired<Value>, Invalid>> {
        self.message.as_ref().map(|message| meaning(&self.key.parse()?, &message.id.body))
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
            || self.is_withdrawn()
            || self
                .answer()
                .is_some_and(|status| status.kind == Node::NAME && !status.is_rewound() && self.is_tombstone())
    }

    /// A service keeps a spec in force that NATS no longer has.
    pub(crate) fn is_lost(&self) -> bool {
        self.message.is_none()
            && self.status().is_some_and(|status| status.generation > 0 && status.state != State::Deleted)
    }

    /// A bare tombstone, and a message that is invalid, lost or outdated, leave the labels as they were.
    pub(crate) fn labels(&self) -> Labels {
        let is_outdated = self.is_rewound() && self.status().is_some_and(|status| !status.labels.is_empty());
        match self.desired().filter(|_| !is_outdated) {
            Some(Ok(Desired { change, labels })) if matches!(change, Change::Apply(_)) || !labels.is_empty() => labels,
            _ => self.status().map(|status| status.labels.clone()).unwrap_or_default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Fleet(BTreeMap<String, Entry>);

impl Fleet {
    /// Names the resources that no selector finds, since NATS has lost their labels with their messages.
    pub(crate) fn note_lost_labels(&self) {
        for (key, _) in self.in_order().iter().filter(|(_, entry)| entry.is_rewound() && entry.labels().is_empty()) {
            note(format_args!(
                "{} is Rewound and has no labels, so it is not selected; apply it, or delete it by name",
                words(key)
            ));
        }
    }

    /// Statuses come first, so that none is newer than the message beside it.
    pub(crate) async fn read(bus: &Bus, filter: &str) -> Result<Self, Error> {
        let mut fleet = Self::default();
        fleet.read_statuses(bus, filter).await?;
        fleet.read_messages(bus, filter).await?;
        Ok(fleet)
    }

    pub(crate) async fn read_statuses(&mut self, bus: &Bus, filter: &str) -> Result<(), Error> {
        bus.replay(Stream::Status, filter, Consumer::Throwaway, |stored| {
            self.add_status(stored);
        })
        .await
    }

    pub(crate) fn add_status(&mut self, stored: Stored) -> Option<&Status> {
        let report = Report { revision: stored.revision, at: time_of(&stored).into(), status: status_in(&stored)? };
        Some(&self.entry(stored.key).report.insert(report.into()).status)
    }

    pub(crate) async fn read_messages(&mut self, bus: &Bus, filter: &str) -> Result<(), Error> {
        let mut tries = 0;
        loop {
            let mut all = Vec::new();
            let replayed = bus.replay(Stream::Desired, filter, Consumer::Throwaway, |stored| {
                let id =
                    MessageId { generation: stored.revision, body: stored.body.as_deref().unwrap_or_default().into() };
                all.push((Message { id, at: time_of(&stored) }, stored.key));
            });
            match replayed.await {
                // A malformed header ends the connection. The next reading goes around it.
                Err(Error::Disconnected) if tries < 3 => {
                    tokio::time::timeout(RECONNECT, bus.session()).await.map_err(|_| Error::Disconnected)?;
                    tries += 1;
                }
                replayed => {
                    replayed?;
                    all.into_iter().for_each(|(message, key)| self.entry(key).message = Some(message));
                    return Ok(());
                }
            }
        }
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&Entry) -> bool) {
        self.0.retain(|_, entry| keep(entry));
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

fn time_of(stored: &Stored) -> SystemTime {
    stored.at.unwrap_or_else(SystemTime::now)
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

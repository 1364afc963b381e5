//! Reading resources from NATS.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use pillion_bus::{Consumer, Error, Stored, Stream};
use pillion_schemas::{Key, Status, kinds};

use crate::client::Client;
use crate::selection::{LabelSelector, Selection};
use crate::stored::{StoredResource, StoredStatus};
use crate::text::words;

const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RECONNECTS: usize = 3;

/// The resources that were read, by key.
#[derive(Default)]
pub struct Fleet(pub BTreeMap<String, StoredResource>);

impl Fleet {
    pub fn get(&self, key: &Key) -> Option<&StoredResource> {
        self.0.get(&key.to_string())
    }

    pub fn resources(&self) -> impl Iterator<Item = &StoredResource> {
        self.0.values()
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.resources().filter_map(StoredResource::status)
    }

    /// Returns the keys of the messages with these labels that no service has answered.
    pub fn unanswered(&self, labels: &LabelSelector) -> Vec<String> {
        let waiting = self.resources().filter(|stored| stored.status().is_none() && !stored.is_withdrawn());
        waiting.filter(|stored| labels.matches(&stored.labels())).map(|stored| stored.key.clone()).collect()
    }

    /// Keeps only the resources that have a status with these labels.
    pub fn retain_labelled(&mut self, labels: &LabelSelector) {
        self.0.retain(|_, stored| stored.status().is_some_and(|status| labels.matches(&status.labels)));
    }

    /// Fails if `selection` names one resource, and that is not here.
    pub fn ensure_has(&self, selection: &Selection) -> anyhow::Result<()> {
        match selection.key() {
            Some(key) if self.get(&key).is_none() => anyhow::bail!("{} was not found", words(key)),
            _ => Ok(()),
        }
    }

    /// Returns the resources with valid names, each after those that it refers to.
    pub fn in_order(&self) -> Vec<(Key, &StoredResource)> {
        let mut all: Vec<_> = self.resources().filter_map(|stored| Some((stored.key.parse().ok()?, stored))).collect();
        all.sort_by_key(|(key, _)| rank(key));
        all
    }

    fn entry(&mut self, key: String) -> &mut StoredResource {
        self.0.entry(key).or_insert_with_key(|key| StoredResource::new(key.clone()))
    }

    fn add_message(&mut self, half: StoredResource) {
        let resource = self.entry(half.key.clone());
        *resource = StoredResource { stored_status: resource.stored_status.take(), ..half };
    }
}

fn message_in(mut stored: Stored) -> StoredResource {
    let mut half = StoredResource::new(std::mem::take(&mut stored.key));
    half.set_message(stored);
    half
}

/// Sorting by rank puts each resource after those that it refers to.
pub(crate) fn rank(key: &Key) -> Option<usize> {
    kinds::ALL.iter().position(|kind| kind.name == key.kind.as_str())
}

/// Returns a few filters that cover `keys`. They are narrow where they can be, since permissions go by kind and scope.
pub(crate) fn filters<'a>(keys: impl IntoIterator<Item = &'a Key>) -> BTreeSet<String> {
    const MAX_SCOPES: usize = 8;
    let scopes: BTreeSet<_> = keys.into_iter().map(|key| (key.kind.as_str(), key.scope.as_str())).collect();
    let filter = |(kind, scope): &(&str, &str)| {
        if scopes.len() > MAX_SCOPES { format!("{kind}.>") } else { format!("{kind}.{scope}.>") }
    };
    scopes.iter().map(filter).collect()
}

impl Client {
    /// Lists the resources that match any of `filters`. Statuses are read first, so that none is newer than the
    /// message beside it.
    pub async fn list(&self, filters: impl IntoIterator<Item: AsRef<str>>) -> Result<Fleet, Error> {
        let mut fleet = Fleet::default();
        for filter in filters {
            self.replay(&mut fleet, Stream::Status, filter.as_ref()).await?;
            self.replay(&mut fleet, Stream::Desired, filter.as_ref()).await?;
        }
        Ok(fleet)
    }

    /// Lists statuses without their messages.
    pub async fn list_statuses(&self, filters: impl IntoIterator<Item: AsRef<str>>) -> Result<Fleet, Error> {
        let mut fleet = Fleet::default();
        for filter in filters {
            self.replay(&mut fleet, Stream::Status, filter.as_ref()).await?;
        }
        Ok(fleet)
    }

    /// Reads one resource. That is cheaper than a listing, but in a cluster either half can be out of date.
    pub async fn get(&self, key: &str) -> Result<StoredResource, Error> {
        let (message, status) =
            futures::try_join!(self.bus.read(Stream::Desired, key), self.bus.read(Stream::Status, key))?;
        let stored_status = status.and_then(|stored| self.status_in(&stored));
        Ok(StoredResource { key: key.into(), stored_status, ..message.map(message_in).unwrap_or_default() })
    }

    /// Follows the statuses that change from now on. What changes during a disconnect is missed.
    pub async fn status_changes(
        &self,
        filters: &[String],
    ) -> Result<impl futures::Stream<Item = Status> + use<>, Error> {
        let each = futures::future::try_join_all(filters.iter().map(|filter| self.bus.status_changes(filter))).await?;
        Ok(futures::stream::select_all(each).filter_map(|body| std::future::ready(serde_json::from_slice(&body).ok())))
    }

    /// Adds one stream's half of the resources that match `filter`.
    pub async fn replay(&self, fleet: &mut Fleet, stream: Stream, filter: &str) -> Result<(), Error> {
        let consumer = self.consumer.as_deref().map_or(Consumer::Throwaway, Consumer::Named);
        if stream == Stream::Status {
            return self.bus.replay(stream, filter, consumer, |stored| _ = self.add_status(fleet, stored)).await;
        }
        // A malformed header ends the connection, and the next replay goes around it. A service retries by itself.
        let mut reconnects_left = if self.consumer.is_some() { 0 } else { MAX_RECONNECTS };
        loop {
            let mut read = Vec::new();
            match self.bus.replay(stream, filter, consumer, |stored| read.push(message_in(stored))).await {
                Err(Error::Disconnected) if reconnects_left > 0 => reconnects_left -= 1,
                replayed => return replayed.map(|()| read.into_iter().for_each(|half| fleet.add_message(half))),
            }
            tokio::time::timeout(RECONNECT_TIMEOUT, self.bus.session()).await.map_err(|_| Error::Disconnected)?;
        }
    }

    /// Adds what a watch of the desired messages, or of the statuses, has given.
    pub fn add(&self, fleet: &mut Fleet, stream: Stream, stored: Stored) {
        match stream {
            Stream::Status => _ = self.add_status(fleet, stored),
            _ => fleet.add_message(message_in(stored)),
        }
    }

    pub(crate) fn add_status<'a>(&self, fleet: &'a mut Fleet, stored: Stored) -> Option<&'a Status> {
        let status = self.status_in(&stored)?;
        Some(&fleet.entry(stored.key).stored_status.insert(status).status)
    }

    fn status_in(&self, stored: &Stored) -> Option<Box<StoredStatus>> {
        let unreadable =
            |error: &_| self.note(format_args!("{}: its status cannot be read: {error}", words(&stored.key)));
        StoredStatus::read(stored).inspect_err(unreadable).ok()?
    }

    /// Names the resources that no selector finds, since NATS has lost their labels with their messages.
    pub(crate) fn note_lost_labels(&self, fleet: &Fleet) {
        let fix = "apply it, or delete it by name";
        for (key, stored) in fleet.in_order() {
            if stored.is_rewound() && stored.labels().is_empty() {
                self.note(format_args!("{} is Rewound and has no labels, so it is not selected; {fix}", words(key)));
            }
        }
    }
}

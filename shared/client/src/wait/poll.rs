//! Polling for what a wait's subscription misses: statuses from before it or from during a disconnect, and services
//! that are gone.

use std::borrow::Cow;
use std::time::SystemTime;

use futures::StreamExt;
use pillion_bus::{Error, Stream};
use pillion_schemas::{Key, State, Status};

use super::AwaitedMessage;
use crate::client::Client;
use crate::fleet::{Fleet, filters};
use crate::liveness::{Dependent, MissingService};
use crate::stored::StoredResource;
use crate::stuck::effective_status;
use crate::text::words;

pub(super) enum Polled {
    Status(Status),
    /// NATS has gone back to before the message.
    Lost,
    /// `stopped` stands in for a `ready` that no service keeps true any longer.
    Unserved {
        problem: String,
        stopped: Option<Status>,
    },
}

/// Reads what is stored for the awaited messages. A stored `ready` counts only if it answers that very message and the
/// service then answers a ping, since one that has stopped no longer keeps it true.
///
/// The first poll reads only what is unchanged, since the statuses of the rest are on their way.
pub(super) async fn poll(
    client: &Client,
    awaited: &[AwaitedMessage],
    is_first: bool,
) -> Result<Vec<(Key, Polled)>, Error> {
    let worth_reading = if is_first {
        awaited.iter().filter(|one| one.is_unchanged).collect()
    } else {
        with_news(client, awaited).await
    };
    let mut fleet = client.list_statuses(filters(worth_reading.iter().map(|one| &one.key))).await?;
    let unclear =
        worth_reading.iter().filter(|one| fleet.get(&one.key).is_some_and(|stored| !one.is_answered_in(stored)));
    for filter in filters(unclear.map(|one| &one.key)) {
        client.replay(&mut fleet, Stream::Desired, &filter).await?;
    }
    // Only half may have been read of the other resources that share a filter, so they are dropped.
    let fleet = Fleet(worth_reading.iter().filter_map(|one| fleet.0.remove_entry(&one.key.to_string())).collect());

    let mut found = Vec::new();
    let mut need_a_service = Vec::new();
    for one in awaited {
        let stored = fleet.get(&one.key);
        match stored.and_then(|stored| one.judge(stored)) {
            Some(Polled::Status(status)) if status.state == State::Ready => need_a_service.push((&one.key, stored)),
            Some(polled) => found.push((one.key.clone(), polled)),
            None => need_a_service.push((&one.key, None)),
        }
    }
    // The ping comes after the reading, so that a service which answers ran later than its status was read.
    let dependent = |key, ready: Option<&StoredResource>| Dependent::new(key, ready.and_then(StoredResource::status));
    let liveness = match client.ping(1, need_a_service.iter().map(|(key, ready)| dependent(key, *ready))).await {
        Err(_) if need_a_service.iter().all(|(_, ready)| ready.is_none()) => return Ok(found),
        liveness => liveness?,
    };
    for (key, ready) in need_a_service {
        let dependent = dependent(key, ready);
        let polled = match (liveness.missing_for(&dependent), ready) {
            _ if liveness.is_unconfirmed(&dependent) => None,
            (None, _) => ready.and_then(StoredResource::status).cloned().map(Polled::Status),
            (Some(MissingService { cause, fix }), None) => {
                Some(Polled::Unserved { problem: format!("{cause}; {fix}"), stopped: None })
            }
            (Some(MissingService { cause, fix }), Some(stored)) => Some(Polled::Unserved {
                problem: format!("{} was ready, but its service has stopped: {cause}; {fix}", words(key)),
                stopped: effective_status(stored, &liveness, SystemTime::now().into()).map(Cow::into_owned),
            }),
        };
        found.extend(polled.map(|polled| (key.clone(), polled)));
    }
    Ok(found)
}

impl AwaitedMessage {
    fn is_answered_in(&self, stored: &StoredResource) -> bool {
        stored.status().is_some_and(|status| self.message.is_answered_by(status))
    }

    fn judge(&self, stored: &StoredResource) -> Option<Polled> {
        match &stored.message {
            None if !self.is_answered_in(stored) => stored.is_rewound().then_some(Polled::Lost),
            Some(last) if last.generation <= self.message.generation && *last != self.message => Some(Polled::Lost),
            _ => stored.current_status().cloned().map(Polled::Status),
        }
    }
}

/// A read of one key is cheap, but may be stale. So it only tells which resources are worth a listing.
async fn with_news<'a>(client: &Client, awaited: &'a [AwaitedMessage]) -> Vec<&'a AwaitedMessage> {
    let has_news = async |one: &'a AwaitedMessage| {
        let stored = client.bus.read(Stream::Status, &one.key.to_string()).await.ok()??;
        let status: Status = serde_json::from_slice(&stored.body?).ok()?;
        let is_about_it = status.generation >= one.message.generation || status.is_rewound();
        (is_about_it && one.status.as_ref() != Some(&status)).then_some(one)
    };
    futures::stream::iter(awaited).map(has_news).buffer_unordered(16).filter_map(std::future::ready).collect().await
}

//! What a wait does not hear: statuses from before it or from during a disconnect, and services that are gone.

use std::time::SystemTime;

use futures::StreamExt;
use pillion_bus::{Bus, Error, Stream};
use pillion_schemas::{Key, State, Status};

use crate::fleet::{self, Entry, Fleet, MessageId};
use crate::output::words;
use crate::served::{Need, Served};
use crate::stuck;

/// A message that has no verdict yet.
pub(crate) struct Awaited {
    pub(crate) key: Key,
    pub(crate) message: MessageId,
    /// It was stored before, so it gets no new status.
    pub(crate) is_unchanged: bool,
    pub(crate) known: Option<Status>,
}

pub(crate) enum Finding {
    /// It answers the message, or one that has replaced it.
    Status(Status),
    /// NATS has gone back to before the message.
    Lost,
    /// With the cause and the fix, and what stands in place of a status that nobody keeps true.
    Unserved(String, Option<Status>),
}

/// The first look reads only what is unchanged, since the answers to the rest are on their way.
pub(crate) async fn look(bus: &Bus, awaited: &[Awaited], is_first: bool) -> Result<Vec<(Key, Finding)>, Error> {
    let worth_reading =
        if is_first { awaited.iter().filter(|one| one.is_unchanged).collect() } else { with_news(bus, awaited).await };
    let fleet = read(bus, &worth_reading).await?;
    let mut findings = Vec::new();
    let mut open = Vec::new();
    for one in awaited {
        let entry = fleet.get(&one.key).filter(|entry| entry.message.is_some() || one.is_answered_in(entry));
        let stored = entry.and_then(|entry| one.judge(entry));
        let is_gone = fleet.get(&one.key).is_some_and(|entry| entry.message.is_none() && entry.is_rewound());
        match stored.or(is_gone.then_some(Finding::Lost)) {
            Some(Finding::Status(status)) if status.state == State::Ready => open.push((one, entry, Some(status))),
            Some(finding) => findings.push((one.key.clone(), finding)),
            None => open.push((one, None, None)),
        }
    }
    // After the reading, so that a service which answers ran later than its status was read.
    let need = |one: &Awaited, ready: &Option<Status>| Need::new(one.key.clone(), ready.as_ref());
    let served = match Served::ask_within(1, bus, open.iter().map(|(one, _, ready)| need(one, ready)).collect()).await {
        Err(_) if open.iter().all(|(.., ready)| ready.is_none()) => return Ok(findings),
        served => served?,
    };
    for (one, entry, ready) in open {
        let finding = match (served.lack(&need(one, &ready)), entry) {
            _ if served.is_about_to_look(&need(one, &ready)) => None,
            (None, _) => ready.map(Finding::Status),
            (Some((cause, fix)), None) => Some(Finding::Unserved(format!("{cause}; {fix}"), None)),
            (Some((cause, fix)), Some(entry)) => Some(Finding::Unserved(
                format!("{} was ready, but its service has stopped: {cause}; {fix}", words(&one.key)),
                stuck::shown(entry, &served, SystemTime::now().into()).map(std::borrow::Cow::into_owned),
            )),
        };
        findings.extend(finding.map(|finding| (one.key.clone(), finding)));
    }
    Ok(findings)
}

impl Awaited {
    fn is_answered_in(&self, entry: &Entry) -> bool {
        entry.status().is_some_and(|status| self.message.is_answered_by(status))
    }

    /// No I/O.
    fn judge(&self, entry: &Entry) -> Option<Finding> {
        match &entry.message {
            Some(last) if last.id.generation <= self.message.generation && last.id != self.message => {
                Some(Finding::Lost)
            }
            _ => entry.answer().cloned().map(Finding::Status),
        }
    }
}

/// A read of one key is cheap, but may be stale. So it only tells what is worth a proper look.
async fn with_news<'a>(bus: &Bus, awaited: &'a [Awaited]) -> Vec<&'a Awaited> {
    let has_news = async |one: &'a Awaited| {
        let stored = bus.read(Stream::Status, &one.key.to_string()).await.ok()??;
        let status: Status = serde_json::from_slice(&stored.body?).ok()?;
        let is_about_it = status.generation >= one.message.generation || status.is_rewound();
        (is_about_it && one.known.as_ref() != Some(&status)).then_some(one)
    };
    futures::stream::iter(awaited).map(has_news).buffer_unordered(16).filter_map(std::future::ready).collect().await
}

/// Their statuses, and the messages too where a status is about another.
async fn read(bus: &Bus, awaited: &[&Awaited]) -> Result<Fleet, Error> {
    let mut fleet = Fleet::default();
    for filter in fleet::filters(awaited.iter().map(|one| &one.key)) {
        fleet.read_statuses(bus, &filter).await?;
    }
    let is_unclear = |one: &&&Awaited| fleet.get(&one.key).is_some_and(|entry| !one.is_answered_in(entry));
    for filter in fleet::filters(awaited.iter().filter(is_unclear).map(|one| &one.key)) {
        fleet.read_messages(bus, &filter).await?;
    }
    // Of the others that share a filter, only half may have been read.
    let wanted = std::collections::HashSet::<String>::from_iter(awaited.iter().map(|one| one.key.to_string()));
    fleet.retain(|entry| wanted.contains(&entry.key));
    Ok(fleet)
}

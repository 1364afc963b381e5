//! Which resources need someone, including those that no service can speak for.

use std::borrow::Cow;
use std::time::SystemTime;

use pillion_bus::{Bus, Error};
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Code, Key, Reason, State, Status, Timestamp};

use crate::fleet::{Entry, Fleet};
use crate::served::{Need, Served};

/// Why a resource is not as it should be, as a status.
pub(crate) struct Trouble {
    pub(crate) status: Status,
    /// It was ready when its service stopped, and nothing records when that was.
    pub(crate) is_undated: bool,
}

fn need(entry: &Entry) -> Option<Need> {
    Need::of(entry).filter(|_| !entry.is_in(State::Deleted) && !entry.is_withdrawn())
}

/// Asks for the services that `trouble` and `shown` look for.
pub(crate) async fn services_of<'a>(bus: &Bus, entries: impl Iterator<Item = &'a Entry>) -> Result<Served, Error> {
    Served::ask(bus, entries.filter_map(need)).await
}

/// `None` if it is ready or deleted, and its service runs. No I/O.
fn trouble(entry: &Entry, served: &Served, now: Timestamp) -> Option<Trouble> {
    let lack = served.lack(&need(entry)?);
    let unready = entry.status().filter(|status| !matches!(status.state, State::Ready | State::Deleted));
    let unanswered = entry.message.as_ref().filter(|_| entry.answer().is_none());
    // A status is written back when NATS comes back empty, which dates the loss.
    let lost = entry.report.as_ref().filter(|_| entry.is_lost()).map(|report| report.at);
    let since = unready.map(|status| status.since).or(unanswered.map(|message| message.at.into())).or(lost);
    let usual = |reason: Reason, cause: &str| (reason, (cause.to_owned(), reason.fix().to_owned()));
    let (reason, (cause, fix)) = match (lack, entry.status()) {
        (Some((cause, fix)), None) => {
            (Reason::NotServed, (cause, format!("{fix}; `pillion delete --withdraw` takes the message back")))
        }
        (Some((cause, fix)), Some(_)) => (Reason::ServiceStopped, (format!("its service has stopped: {cause}"), fix)),
        (None, _) if unanswered.is_some() && entry.is_rewound() => {
            usual(Reason::Rewound, "NATS has lost the message that its status answers")
        }
        (None, _) if unanswered.is_some() => {
            usual(Reason::NotPickedUp, "its service runs, but has not answered the last message")
        }
        (None, _) if unready.is_none() && entry.is_lost() => {
            usual(Reason::SpecLost, "it is kept as it was, but NATS no longer has its spec")
        }
        (None, _) => return unready.map(|status| Trouble { status: status.clone(), is_undated: false }),
    };
    let (kind, scope, name) = Key::split(&entry.key)?;
    let status = Status {
        format: Status::FORMAT,
        kind: kind.into(),
        scope: scope.into(),
        name: name.into(),
        generation: entry.answer().map_or(entry.generation(), |status| status.generation),
        digest: None,
        stored_at: None,
        state: State::Stalled,
        reason: Some(reason.into()),
        since: since.unwrap_or(now),
        message: Some(one_line(&cause, LINE_LIMIT)),
        hint: Some(one_line(&(fix[..1].to_uppercase() + &fix[1..]), LINE_LIMIT)),
        policy: None,
        docs: Some(format!("pillion explain {reason}")),
        enforced: None,
        labels: entry.labels(),
        warnings: Vec::new(),
        result: entry.status().map(|status| status.result.clone()).unwrap_or_default(),
    };
    // A new message must not hide a stopped service for as long again.
    Some(Trouble { status, is_undated: reason == Reason::ServiceStopped })
}

/// Its status, or what is true in its place: one that nobody keeps up, or that is about another message, is not.
pub(crate) fn shown<'a>(entry: &'a Entry, served: &Served, now: Timestamp) -> Option<Cow<'a, Status>> {
    let stored = entry.status()?;
    let Some(Trouble { status, .. }) = trouble(entry, served, now) else { return Some(Cow::Borrowed(stored)) };
    Some(match status.reason {
        Some(Code::Known(Reason::ServiceStopped | Reason::Rewound)) => Cow::Owned(status),
        Some(Code::Known(Reason::NotPickedUp)) if matches!(stored.state, State::Ready | State::Deleted) => {
            Cow::Owned(Status { state: State::Reconciling, ..status })
        }
        _ => Cow::Borrowed(stored),
    })
}

pub(crate) async fn survey(bus: &Bus, filter: &str) -> Result<(Fleet, Vec<Trouble>), Error> {
    let fleet = Fleet::read(bus, filter).await?;
    let (served, now) = (services_of(bus, fleet.entries()).await?, SystemTime::now().into());
    let troubles = fleet.entries().filter_map(|entry| trouble(entry, &served, now)).collect();
    Ok((fleet, troubles))
}

//! Publishing messages, and waiting for the statuses that answer them.

mod poll;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::pin;
use std::time::Duration;

use anyhow::bail;
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::LocalBoxStream;
use pillion_bus::Error;
use pillion_schemas::{Key, State, Status};
use tokio::time::{Instant, sleep, sleep_until};

use crate::client::{Client, Notice};
use crate::message::{Message, Precondition};
use crate::stored::StoredMessage;
use crate::text::{count, words};
use poll::{Polled, poll};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// This is long enough for a service that is just starting, and short enough for a misspelt scope.
const UNSERVED_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After the first failure the other messages get this long, so that one run shows every failure.
const FAILURE_GRACE: Duration = Duration::from_millis(300);
/// New messages get this long to end a stall that an unchanged resource had before them, or that a renamed one has
/// until its old name is gone.
const STALL_GRACE: Duration = Duration::from_secs(5);
/// One poll names at most this many missing services.
const MAX_NOTES: usize = 20;

/// A message that was published, and what is known of its fate.
#[derive(Clone)]
struct AwaitedMessage {
    key: Key,
    message: StoredMessage,
    /// The message was stored before, so it gets no new status.
    is_unchanged: bool,
    /// This is the latest status that answers the message, or a message that has replaced it.
    status: Option<Status>,
    stall_grace_until: Option<Instant>,
    /// A status has come since the last poll began, so that poll may have read an older one.
    is_just_heard: bool,
    is_lost: bool,
    /// This status is shown while the resource's service is stopped.
    stopped: Option<Status>,
}

impl AwaitedMessage {
    /// Returns `None` while the message is under way.
    fn verdict(&self) -> Option<Result<(), &'static str>> {
        if self.is_lost {
            return Some(Err("was lost, since NATS has gone back in time; run this again"));
        }
        let status = self.status.as_ref()?;
        match status.state {
            _ if status.generation > self.message.generation => Some(Err("was replaced by a newer message")),
            State::Reconciling => None,
            State::Ready | State::Deleted => Some(Ok(())),
            State::Stalled => Some(Err("is stalled")),
            State::Rejected => Some(Err("was rejected")),
        }
    }
}

pub struct Wait {
    client: Client,
    changes: LocalBoxStream<'static, Status>,
    published: Vec<AwaitedMessage>,
    /// This gives each key's position in `published`.
    index: HashMap<String, usize>,
    pending: usize,
    failure: Option<String>,
}

impl Client {
    pub async fn publish_for_wait(&self, messages: &[Message]) -> anyhow::Result<Wait> {
        // The subscription comes first, so that no status can come before it.
        let scopes: BTreeSet<_> = messages.iter().map(|one| format!("{}.{}.>", one.key.kind, one.key.scope)).collect();
        let changes = self.status_changes(&Vec::from_iter(scopes)).await?.boxed_local();
        let generations = self.publish_all(messages).await?;
        let has_changes = !messages.iter().all(Message::is_unchanged);
        let has_tombstones = messages.iter().any(Message::is_tombstone);
        let grace_end = Instant::now() + STALL_GRACE;
        let mut published = Vec::new();
        for (sent, generation) in messages.iter().zip(generations) {
            if sent.is_withdrawal() {
                let name = words(&sent.key);
                self.note(format_args!("{name} withdrawn: no service serves it, or has ever answered it"));
                continue;
            }
            let message = match &sent.precondition {
                Precondition::AlreadyStored(stored) => stored.clone(),
                _ => StoredMessage { generation, body: sent.body.as_bytes().into() },
            };
            let may_be_renamed = has_tombstones && !sent.is_tombstone();
            published.push(AwaitedMessage {
                key: sent.key.clone(),
                message,
                is_unchanged: sent.is_unchanged(),
                status: None,
                stall_grace_until: (has_changes && (sent.is_unchanged() || may_be_renamed)).then_some(grace_end),
                is_just_heard: false,
                is_lost: false,
                stopped: None,
            });
        }
        let index = published.iter().enumerate().map(|(at, one)| (one.key.to_string(), at)).collect();
        Ok(Wait { client: self.clone(), changes, pending: published.len(), published, index, failure: None })
    }
}

impl Wait {
    pub(crate) fn generations(&self) -> impl Iterator<Item = (&Key, u64)> {
        self.published.iter().map(|one| (&one.key, one.message.generation))
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.published.iter().filter_map(|one| one.status.as_ref().or(one.stopped.as_ref()))
    }

    /// Succeeds once every resource is ready or deleted. With no `timeout`, a missing service ends the wait early.
    pub async fn until_settled(&mut self, timeout: Option<Duration>) -> anyhow::Result<()> {
        let limit = timeout.unwrap_or(DEFAULT_TIMEOUT);
        let mut deadline = pin!(sleep(limit));
        let mut next_poll = self.poll_at(None);
        let (mut polled_at, mut all_served_at) = (Instant::now(), Instant::now());
        let mut unserved = BTreeMap::new();
        while self.pending > 0 {
            let had_failed = self.failure.is_some();
            tokio::select! {
                // Statuses go first, because a service publishes what it has found before it vouches for the rest.
                biased;
                Some(status) = self.changes.next() => self.hear(status),
                polled = &mut next_poll => {
                    let missing = match polled {
                        Err(denied @ Error::Denied(_)) => return Err(denied.into()),
                        // With NATS away, nothing is known about services.
                        polled => self.take_polled(polled.unwrap_or_default()),
                    };
                    let news = missing.keys().filter(|problem| !unserved.contains_key(*problem));
                    news.take(MAX_NOTES).for_each(|problem| self.client.note(problem));
                    unserved = missing;
                    if unserved.is_empty() {
                        all_served_at = Instant::now();
                    } else if timeout.is_none() && all_served_at.elapsed() >= UNSERVED_TIMEOUT {
                        break;
                    }
                    polled_at = Instant::now().max(polled_at + POLL_INTERVAL);
                    next_poll = self.poll_at(Some(polled_at));
                }
                () = &mut deadline => break,
            }
            if self.failure.is_some() && !had_failed {
                deadline.set(sleep(FAILURE_GRACE));
            }
        }
        if let Some(failure) = self.failure.take() {
            bail!(failure);
        }
        let Some(first) = self.published.iter().find(|one| one.verdict().is_none()) else { return Ok(()) };
        let (limit, pending) = (humantime::format_duration(limit), count(self.pending, "resource"));
        match unserved.first_key_value() {
            Some((problem, true)) => bail!("{problem}"),
            Some((problem, false)) => bail!(
                "{problem}. The message is stored, and takes effect when a service starts; `pillion delete --withdraw` takes it back"
            ),
            None => bail!("after {limit}, still waiting for {pending}, starting with {}", words(&first.key)),
        }
    }

    /// Only the first poll has no `start`, and runs at once.
    fn poll_at(&mut self, start: Option<Instant>) -> LocalBoxFuture<'static, Result<Vec<(Key, Polled)>, Error>> {
        let mut awaited = Vec::new();
        for one in self.published.iter_mut().filter(|one| one.verdict().is_none()) {
            one.is_just_heard = false;
            awaited.push(one.clone());
        }
        let client = self.client.clone();
        Box::pin(async move {
            if let Some(start) = start {
                sleep_until(start).await;
            }
            poll(&client, &awaited, start.is_none()).await
        })
    }

    /// Returns what to say of each missing service, and whether that service left a `ready` behind.
    fn take_polled(&mut self, polled: Vec<(Key, Polled)>) -> BTreeMap<String, bool> {
        let mut missing = BTreeMap::new();
        for (key, polled) in polled {
            let at = self.index[&key.to_string()];
            let published = &mut self.published[at];
            match polled {
                _ if published.is_just_heard || published.verdict().is_some() => {}
                Polled::Status(status) => self.take_status(at, &status),
                Polled::Lost => {
                    published.is_lost = true;
                    self.count_verdict(at);
                }
                Polled::Unserved { problem, stopped } => {
                    missing.insert(problem, stopped.is_some());
                    published.stopped = stopped;
                }
            }
        }
        missing
    }

    /// A status that is published now needs no ping: its service runs, and has read the stream as it is now.
    fn hear(&mut self, status: Status) {
        let Some(&at) = self.index.get(&status.key()) else { return };
        let message = &self.published[at].message;
        if message.is_answered_by(&status) || status.generation > message.generation {
            self.published[at].is_just_heard = true;
            self.take_status(at, &status);
        }
    }

    fn take_status(&mut self, at: usize, status: &Status) {
        let published = &mut self.published[at];
        let is_in_grace = published.stall_grace_until.is_some_and(|end| Instant::now() < end);
        if (status.state == State::Stalled && is_in_grace) || published.status.as_ref() == Some(status) {
            return;
        }
        let is_same_verdict = |known: &Status| (known.generation, known.state) == (status.generation, status.state);
        if published.verdict().is_none() {
            published.status = Some(status.clone());
            self.count_verdict(at);
            let total = self.published.len();
            (self.client.notify)(Notice::Progress { settled: total - self.pending, total, status });
        } else if published.status.as_ref().is_some_and(is_same_verdict) {
            // The verdict stands, but the final table should show the newest word on it.
            published.status = Some(status.clone());
        }
    }

    fn count_verdict(&mut self, at: usize) {
        let Some(verdict) = self.published[at].verdict() else { return };
        self.pending -= 1;
        if let Err(what) = verdict {
            self.failure.get_or_insert(format!("{} {what}", words(&self.published[at].key)));
        }
    }
}

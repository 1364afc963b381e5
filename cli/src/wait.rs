//! Waiting for the statuses that answer the messages just sent.

use std::collections::{BTreeSet, HashMap};
use std::pin::pin;
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use pillion_bus::{Bus, Stream};
use pillion_schemas::{Change, Key, State, Status};
use tokio::time::{Instant, sleep, sleep_until};

use crate::files::Resource;
use crate::output::{self, count, note, words};
use crate::services::nobody_serves;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Long enough for a service that is just starting; short enough for a misspelt scope.
const UNSERVED_TIMEOUT: Duration = Duration::from_secs(10);
/// How long services get to answer a ping, and the pause between looks at the bucket.
const ROUND: Duration = Duration::from_secs(1);
/// After the first failure, how long the others get, so that one run shows them all.
const STRAGGLERS: Duration = Duration::from_millis(300);
/// How long the new messages get to cure a stall that an unchanged resource had before them, or that a
/// renamed one has until its old name is gone.
const CURE: Duration = Duration::from_secs(5);

struct Sent {
    key: Key,
    generation: u64,
    /// Until then, a stall is not its verdict.
    may_heal_until: Option<Instant>,
    /// The latest that is not older than the message.
    status: Option<Status>,
}

impl Sent {
    /// `None` while it is under way.
    fn verdict(&self) -> Option<Result<(), &'static str>> {
        let status = self.status.as_ref()?;
        match status.state {
            _ if status.generation > self.generation => Some(Err("was replaced by a newer message")),
            State::Reconciling => None,
            State::Ready | State::Deleted => Some(Ok(())),
            State::Stalled => Some(Err("is stalled")),
            State::Rejected => Some(Err("was rejected")),
        }
    }
}

pub(crate) struct Wait {
    bus: Bus,
    changes: LocalBoxStream<'static, Status>,
    sent: Vec<Sent>,
    index: HashMap<String, usize>,
    pending: usize,
    failure: Option<String>,
}

impl Wait {
    pub(crate) async fn send(bus: &Bus, resources: &[Resource]) -> anyhow::Result<Self> {
        // Subscribed first, so that no answer can come before it.
        let scopes: BTreeSet<_> =
            resources.iter().map(|resource| format!("{}.{}.>", resource.key.kind, resource.key.scope)).collect();
        let changes = futures::future::try_join_all(scopes.iter().map(|filter| bus.status_changes(filter))).await?;
        let changes = futures::stream::select_all(changes)
            .filter_map(async |body| serde_json::from_slice(&body).ok())
            .boxed_local();
        let generations = crate::send::send(bus, resources).await?;
        let is_tombstone = |resource: &Resource| !matches!(resource.desired.change, Change::Apply(_));
        let is_pruning = resources.iter().any(is_tombstone);
        let cure = resources.iter().any(|resource| !resource.is_stored()).then(|| Instant::now() + CURE);
        let sent = resources.iter().zip(generations).map(|(resource, generation)| Sent {
            key: resource.key.clone(),
            generation,
            may_heal_until: cure.filter(|_| resource.is_stored() || (is_pruning && !is_tombstone(resource))),
            status: None,
        });
        let sent: Vec<_> = sent.collect();
        let index = sent.iter().enumerate().map(|(at, sent)| (sent.key.to_string(), at)).collect();
        let mut wait = Self { bus: bus.clone(), changes, pending: sent.len(), sent, index, failure: None };
        // What was not sent gets no new status.
        let unchanged = resources.iter().filter(|resource| resource.is_stored());
        for filter in crate::fleet::filters(unchanged.map(|resource| &resource.key)) {
            crate::read::statuses(bus, &filter).await?.into_values().for_each(|status| wait.take(status));
        }
        Ok(wait)
    }

    /// Each message's generation.
    pub(crate) fn sent(&self) -> impl Iterator<Item = (&Key, u64)> {
        self.sent.iter().map(|sent| (&sent.key, sent.generation))
    }

    pub(crate) fn statuses(&self) -> Vec<&Status> {
        self.sent.iter().filter_map(|sent| sent.status.as_ref()).collect()
    }

    pub(crate) async fn until_settled(&mut self, timeout: Option<Duration>) -> anyhow::Result<()> {
        let limit = timeout.unwrap_or(DEFAULT_TIMEOUT);
        let mut deadline = pin!(sleep(if self.failure.is_some() { STRAGGLERS } else { limit }));
        let mut round = Box::pin(look_around(self.bus.clone(), Vec::new(), self.pending_keys()));
        let (mut unserved, mut all_served_at) = (BTreeSet::new(), Instant::now());
        while self.pending > 0 {
            let had_failed = self.failure.is_some();
            tokio::select! {
                Some(status) = self.changes.next() => self.take(status),
                (stored, missing) = &mut round => {
                    stored.into_iter().for_each(|status| self.take(status));
                    let still_pending = |key: &Key| self.sent[self.index[&key.to_string()]].verdict().is_none();
                    let missing: BTreeSet<_> = missing.into_iter().filter(still_pending).map(|key| nobody_serves(&key)).map(|(cause, fix)| format!("{cause}; {fix}")).collect();
                    missing.difference(&unserved).for_each(note);
                    unserved = missing;
                    if unserved.is_empty() {
                        all_served_at = Instant::now();
                    } else if timeout.is_none() && all_served_at.elapsed() >= UNSERVED_TIMEOUT {
                        break;
                    }
                    round.set(look_around(self.bus.clone(), self.pending_keys(), self.pending_keys()));
                }
                () = &mut deadline => break,
            }
            if self.failure.is_some() && !had_failed {
                deadline.set(sleep_until(Instant::now() + STRAGGLERS));
            }
        }
        match (self.failure.take(), self.pending_keys().first(), unserved.first()) {
            (Some(failure), ..) => Err(anyhow!(failure)),
            (None, None, _) => Ok(()),
            (None, Some(_), Some(unserved)) => {
                bail!(
                    "{unserved}. The message is stored, and takes effect when a service starts; `pillion delete --withdraw` takes it back"
                )
            }
            (None, Some(first), None) => {
                let limit = humantime::format_duration(limit);
                bail!(
                    "after {limit}, still waiting for {}, starting with {}",
                    count(self.pending, "resource"),
                    words(first)
                )
            }
        }
    }

    fn pending_keys(&self) -> Vec<Key> {
        self.sent.iter().filter(|sent| sent.verdict().is_none()).map(|sent| sent.key.clone()).collect()
    }

    fn take(&mut self, status: Status) {
        let total = self.sent.len();
        let Some(sent) = self.index.get(&status.key()).map(|&at| &mut self.sent[at]) else { return };
        let may_heal = status.state == State::Stalled && sent.may_heal_until.is_some_and(|end| Instant::now() < end);
        if may_heal || status.generation < sent.generation || sent.status.as_ref() == Some(&status) {
            return;
        }
        if sent.verdict().is_some() {
            // The verdict stands, but the table should show the newest word on it.
            if sent
                .status
                .as_ref()
                .is_some_and(|known| (known.generation, known.state) == (status.generation, status.state))
            {
                sent.status = Some(status);
            }
            return;
        }
        let line = output::line(&status);
        sent.status = Some(status);
        if let Some(verdict) = sent.verdict() {
            self.pending -= 1;
            self.failure = self.failure.take().or(verdict.err().map(|what| format!("{} {what}", words(&sent.key))));
        }
        note(format_args!("[{}/{total}] {line}", total - self.pending));
    }
}

/// Reads some statuses from the bucket, in case a disconnect hid their change, and finds which keys no service answers for.
async fn look_around(bus: Bus, to_read: Vec<Key>, mut unserved: Vec<Key>) -> (Vec<Status>, Vec<Key>) {
    let end = Instant::now() + ROUND;
    match bus.providers(ROUND, |_| false).await {
        Ok(providers) => unserved.retain(|key| !providers.iter().any(|provider| provider.serves(key))),
        // With NATS away, nothing is known about services.
        Err(_) => unserved.clear(),
    }
    sleep_until(end).await;
    let read =
        async |key: Key| serde_json::from_slice(&bus.read(Stream::Status, &key.to_string()).await.ok()??.body?).ok();
    let stored = futures::stream::iter(to_read).map(read).buffer_unordered(16).filter_map(std::future::ready);
    (stored.collect().await, unserved)
}

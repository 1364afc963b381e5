//! Waiting for the statuses that answer the messages just sent.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::pin;
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::LocalBoxStream;
use pillion_bus::{Bus, Error};
use pillion_schemas::{Change, Key, State, Status};
use tokio::time::{Instant, sleep, sleep_until};

use crate::files::Resource;
use crate::fleet::MessageId;
use crate::look::{Awaited, Finding, look};
use crate::output::{self, count, note, words};
use crate::send::Over;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Long enough for a service that is just starting; short enough for a misspelt scope.
const UNSERVED_TIMEOUT: Duration = Duration::from_secs(10);
/// From one look at the bucket and the services to the next.
const ROUND: Duration = Duration::from_secs(1);
/// After the first failure, how long the others get, so that one run shows them all.
const STRAGGLERS: Duration = Duration::from_millis(300);
/// How long the new messages get to cure a stall that an unchanged resource had before them, or that a
/// renamed one has until its old name is gone.
const CURE: Duration = Duration::from_secs(5);
/// Of missing services, at a time.
const MOST_NOTES: usize = 20;

struct Sent {
    key: Key,
    message: MessageId,
    is_unchanged: bool,
    /// Until then, a stall is not its verdict.
    may_heal_until: Option<Instant>,
    /// The latest that answers the message, or one that has replaced it.
    status: Option<Status>,
    /// A status has come since the last look began, which may then have read an older one.
    is_just_heard: bool,
    is_lost: bool,
    /// What is shown while its service is stopped.
    stopped: Option<Status>,
}

impl Sent {
    /// `None` while it is under way.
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
        let mut sent = Vec::new();
        for (resource, generation) in resources.iter().zip(generations) {
            if resource.is_withdrawal() {
                note(format_args!("{} withdrawn: no service serves it, or has ever answered it", words(&resource.key)));
                continue;
            }
            sent.push(Sent {
                key: resource.key.clone(),
                message: match &resource.over {
                    Over::Itself(stored) => stored.clone(),
                    _ => MessageId { generation, body: resource.body.as_bytes().into() },
                },
                is_unchanged: resource.is_stored(),
                may_heal_until: cure.filter(|_| resource.is_stored() || (is_pruning && !is_tombstone(resource))),
                status: None,
                is_just_heard: false,
                is_lost: false,
                stopped: None,
            });
        }
        let index = sent.iter().enumerate().map(|(at, sent)| (sent.key.to_string(), at)).collect();
        Ok(Self { bus: bus.clone(), changes, pending: sent.len(), sent, index, failure: None })
    }

    /// Each message's generation.
    pub(crate) fn sent(&self) -> impl Iterator<Item = (&Key, u64)> {
        self.sent.iter().map(|sent| (&sent.key, sent.message.generation))
    }

    pub(crate) fn statuses(&self) -> Vec<&Status> {
        self.sent.iter().filter_map(|sent| sent.status.as_ref().or(sent.stopped.as_ref())).collect()
    }

    pub(crate) async fn until_settled(&mut self, timeout: Option<Duration>) -> anyhow::Result<()> {
        let limit = timeout.unwrap_or(DEFAULT_TIMEOUT);
        let mut deadline = pin!(sleep(limit));
        let (mut round, mut began) = (self.look_after(None), Instant::now());
        let (mut unserved, mut all_served_at) = (BTreeMap::new(), Instant::now());
        while self.pending > 0 {
            let had_failed = self.failure.is_some();
            tokio::select! {
                // A service publishes what it has found before it vouches for the rest.
                biased;
                Some(status) = self.changes.next() => self.hear(status),
                findings = &mut round => {
                    let missing = match findings {
                        Err(denied @ Error::Denied(_)) => return Err(denied.into()),
                        // With NATS away, nothing is known about services.
                        findings => self.weigh(findings.unwrap_or_default()),
                    };
                    let news = missing.keys().filter(|problem| !unserved.contains_key(*problem));
                    news.take(MOST_NOTES).for_each(note);
                    unserved = missing;
                    if unserved.is_empty() {
                        all_served_at = Instant::now();
                    } else if timeout.is_none() && all_served_at.elapsed() >= UNSERVED_TIMEOUT {
                        break;
                    }
                    began = Instant::now().max(began + ROUND);
                    round = self.look_after(Some(began));
                }
                () = &mut deadline => break,
            }
            if self.failure.is_some() && !had_failed {
                deadline.set(sleep_until(Instant::now() + STRAGGLERS));
            }
        }
        match (self.failure.take(), self.sent.iter().find(|sent| sent.verdict().is_none()), unserved.first_key_value())
        {
            (Some(failure), ..) => Err(anyhow!(failure)),
            (None, None, _) => Ok(()),
            (None, Some(_), Some((stopped, true))) => bail!("{stopped}"),
            (None, Some(_), Some((unserved, false))) => {
                bail!(
                    "{unserved}. The message is stored, and takes effect when a service starts; `pillion delete --withdraw` takes it back"
                )
            }
            (None, Some(first), None) => {
                let limit = humantime::format_duration(limit);
                bail!(
                    "after {limit}, still waiting for {}, starting with {}",
                    count(self.pending, "resource"),
                    words(&first.key)
                )
            }
        }
    }

    fn look_after(&mut self, start: Option<Instant>) -> LocalBoxFuture<'static, Result<Vec<(Key, Finding)>, Error>> {
        let awaited = self.sent.iter_mut().filter(|sent| sent.verdict().is_none()).map(|sent| {
            sent.is_just_heard = false;
            let (key, message, known) = (sent.key.clone(), sent.message.clone(), sent.status.clone());
            Awaited { key, message, is_unchanged: sent.is_unchanged, known }
        });
        let (bus, awaited) = (self.bus.clone(), Vec::from_iter(awaited));
        Box::pin(async move {
            if let Some(start) = start {
                sleep_until(start).await;
            }
            look(&bus, &awaited, start.is_none()).await
        })
    }

    /// Gives what to say of the services that are missing, and of each, whether it left a `ready` behind.
    fn weigh(&mut self, findings: Vec<(Key, Finding)>) -> BTreeMap<String, bool> {
        let mut missing = BTreeMap::new();
        for (key, finding) in findings {
            let sent = &mut self.sent[self.index[&key.to_string()]];
            match finding {
                _ if sent.is_just_heard || sent.verdict().is_some() => {}
                Finding::Status(status) => self.take(status),
                Finding::Lost => {
                    sent.is_lost = true;
                    self.count_verdict(&key.to_string());
                }
                Finding::Unserved(problem, stopped) => {
                    missing.insert(problem, stopped.is_some());
                    sent.stopped = stopped;
                }
            }
        }
        missing
    }

    fn count_verdict(&mut self, key: &str) {
        if let Some(verdict) = self.sent[self.index[key]].verdict() {
            self.pending -= 1;
            self.failure = self.failure.take().or(verdict.err().map(|what| format!("{} {what}", words(key))));
        }
    }

    /// A status that is published now is from a service that runs, and that has read the stream as it is now.
    fn hear(&mut self, status: Status) {
        let Some(sent) = self.index.get(&status.key()).map(|&at| &mut self.sent[at]) else { return };
        if sent.message.is_answered_by(&status) || status.generation > sent.message.generation {
            sent.is_just_heard = true;
            self.take(status);
        }
    }

    fn take(&mut self, status: Status) {
        let (key, total) = (status.key(), self.sent.len());
        let Some(sent) = self.index.get(&key).map(|&at| &mut self.sent[at]) else { return };
        let may_heal = status.state == State::Stalled && sent.may_heal_until.is_some_and(|end| Instant::now() < end);
        if may_heal || sent.status.as_ref() == Some(&status) {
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
        self.count_verdict(&key);
        note(format_args!("[{}/{total}] {line}", total - self.pending));
    }
}

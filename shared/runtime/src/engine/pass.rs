//! One pass over one resource: accept, act, report, and only then forget.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use pillion_schemas::{Fault, Key, Kind, Labels, Reason, State, Status};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tracing::Instrument;

use super::agenda::Turn;
use super::record::{Fate, Record, accept};
use super::report::{Outcome, Report};
use super::schedule::Ending;
use super::{Engine, Resources};
use crate::reconciler::SpecOf;
use crate::store::{StoreError, encode};
use crate::{Goal, Plan, Reconciler, Waker, Want, boundary};

/// A pass that takes longer says `reconciling`, and stops counting against the limit on passes.
const SLOW: Duration = Duration::from_millis(500);

struct Accepted<Spec> {
    record: Record<Spec>,
    goal: Goal<Spec>,
    /// Another resource holds an identity that this one wants.
    conflict: Option<Fault>,
}

impl<R: Reconciler> Engine<R> {
    pub(super) async fn pass(self: Arc<Self>, Turn { id, failing_for, seat }: Turn) -> Ending {
        let began = Instant::now();
        let span = tracing::info_span!("pass", resource = &*id);
        let waker = Waker { id, agenda: self.resources.agenda.clone() };
        let ending = self.accept_and_act(&waker, failing_for, seat).instrument(span).await;
        self.host.metrics.pass(R::Kind::NAME, began.elapsed());
        ending
    }

    async fn accept_and_act(&self, waker: &Waker, failing_for: Duration, seat: OwnedSemaphorePermit) -> Ending {
        let (resources, id) = (&self.resources, &waker.id);
        let Accepted { mut record, goal, conflict } = match self.accept(waker).await {
            Ok(Some(accepted)) => accepted,
            Ok(None) => {
                let Some(rejection) = resources.inbox.peek(id).rejected else { return Ending::Forgotten };
                return resources
                    .publish(id, Report { id, accepted: None, rejected: Some(&rejection), new_life: false })
                    .await
                    .ending;
            }
            Err(fault) => {
                let known =
                    resources.status(id).map_or((0, Labels::new()), |status| (status.generation, status.labels));
                let generation = resources.inbox.peek(id).generation().max(known.0);
                let accepted = Some((generation, &known.1, &Outcome::Failed(fault, failing_for)));
                return resources.publish(id, Report { id, accepted, rejected: None, new_life: false }).await.ending;
            }
        };

        let (outcome, cleaned) = {
            let mut work = pin!(self.act(&record, &goal, conflict, waker));
            let (acted, cleaned) = match tokio::time::timeout(SLOW, &mut work).await {
                Ok(done) => done,
                Err(_) => {
                    drop(seat);
                    futures::join!(work, resources.report_working(id, &record)).0
                }
            };
            (acted.unwrap_or_else(|fault| Outcome::Failed(fault, failing_for)), cleaned)
        };
        let gone = matches!(outcome, Outcome::Gone);

        if gone && let Some(successor) = record.clone().successor() {
            resources.publish(id, record.report(id, &Outcome::Working)).await;
            return resources.start_over(waker, &record.held, &successor).await;
        }
        let Published { ending, stored } = resources.publish(id, record.report(id, &outcome)).await;
        let held = record.held.clone();
        let tidied = match &outcome {
            // The record goes last, so that a crash cannot leave a deletion unreported.
            Outcome::Gone if stored => match self.standing(&goal.key, record.generation) {
                None => resources.store(id, &held, None).await,
                Some(standing) => {
                    let standing = Record { rejected: record.rejected, ..standing };
                    return resources.start_over(waker, &held, &standing).await;
                }
            },
            _ if !cleaned.is_empty() => {
                record.held = &held - &cleaned;
                resources.store(id, &held, Some(&record)).await
            }
            _ => return ending,
        };
        match (tidied, record.rejected) {
            (Err(_), _) => Ending::Failed(State::Reconciling),
            (Ok(()), None) if gone => Ending::Forgotten,
            (Ok(()), Some(rejection)) if gone => {
                resources.inbox.add(id, rejection.generation, Err(rejection.message));
                ending
            }
            (Ok(()), _) => ending,
        }
    }

    /// Puts the news, and the duty to clean up, on record.
    async fn accept(&self, waker: &Waker) -> Result<Option<Accepted<SpecOf<R>>>, Fault> {
        let (resources, id) = (&self.resources, &waker.id);
        // A name that is not valid has had nothing but rejections.
        let Ok(key) = id.parse::<Key>() else { return Ok(None) };
        let stored = resources.record(id)?;
        let news = resources.inbox.peek(id);
        let admit = |current: &_, next: &_| self.reconciler.admit(&key, current, next);
        let Some(mut record) = accept(stored.clone().or_else(|| self.standing(&key, 0)), news, admit) else {
            return Ok(None);
        };

        let want = match (record.fate, record.spec.clone()) {
            (Fate::Live, Some(spec)) => Want::Present(spec),
            (Fate::Live, None) => return Err(StoreError::Format("it has no spec".into()).into()),
            (_, last) => Want::Gone(last),
        };
        let wanted = match &want {
            Want::Present(spec) => self.reconciler.identities(&key, spec),
            Want::Gone(_) => BTreeSet::new(),
        };
        let taken = resources.owners.take(waker, &mut record.held, &wanted);
        if stored.as_ref() != Some(&record)
            && let Err(error) = resources.store(id, &BTreeSet::new(), Some(&record)).await
        {
            resources.owners.release(id, record.held.difference(&stored.map(|stored| stored.held).unwrap_or_default()));
            return Err(error.into());
        }
        resources.inbox.settle(id, record.latest());
        let goal = Goal { key, want, stale: &record.held - &wanted };
        Ok(Some(Accepted { record, goal, conflict: taken.err() }))
    }

    fn standing(&self, key: &Key, generation: u64) -> Option<Record<SpecOf<R>>> {
        let (_, spec) = self.reconciler.standing().filter(|(standing, _)| standing == key)?;
        Some(Record::new(generation, Labels::new(), Some(spec), Fate::Live))
    }

    /// Also returns the stale identities that are now seen to be clean.
    async fn act(
        &self,
        record: &Record<SpecOf<R>>,
        goal: &Goal<SpecOf<R>>,
        conflict: Option<Fault>,
        waker: &Waker,
    ) -> (Result<Outcome, Fault>, BTreeSet<String>) {
        let acted = match (conflict, record.fate) {
            (Some(conflict), _) => return (Err(conflict), self.make_way(goal, waker).await),
            (None, Fate::Orphaned) => self.reconciler.let_go(goal).await.map(|()| Outcome::Gone),
            // Only the record is left. Looking at the world again could take back a `deleted`.
            (None, Fate::Deleted) if self.resources.deleted_at(&waker.id) == Some(record.generation) => {
                Ok(Outcome::Gone)
            }
            (None, _) => self.converge(goal, waker).await,
        };
        let cleaned = if matches!(acted, Ok(Outcome::Ready(..))) { goal.stale.clone() } else { BTreeSet::new() };
        (acted, cleaned)
    }

    /// A resource in conflict keeps its old objects, so that a mistaken rename breaks nothing. But
    /// it gives up those that another waits for, or two that swap theirs would wait for ever.
    async fn make_way(&self, goal: &Goal<SpecOf<R>>, waker: &Waker) -> BTreeSet<String> {
        let stale = goal.stale.iter().filter(|identity| self.resources.owners.is_awaited(identity)).cloned().collect();
        let goal = Goal { key: goal.key.clone(), want: Want::Gone(goal.last_spec().cloned()), stale };
        if !goal.stale.is_empty() && self.converge(&goal, waker).await.is_ok() { goal.stale } else { BTreeSet::new() }
    }

    async fn converge(&self, goal: &Goal<SpecOf<R>>, waker: &Waker) -> Result<Outcome, Fault> {
        let mut rounds = 0;
        loop {
            let mut seen = self.reconciler.observe(goal, waker).await?;
            let steps = match R::plan(goal, &seen)? {
                Plan::Do(steps) => steps,
                Plan::Gone => return Ok(Outcome::Gone),
                Plan::Ready(result, warnings) => {
                    let Ok(Value::Object(result)) = serde_json::to_value(result) else {
                        return Err(StoreError::Format("a result is not a JSON object".into()).into());
                    };
                    return Ok(Outcome::Ready(result, warnings));
                }
            };
            rounds += 1;
            for step in steps {
                if rounds > R::ROUNDS {
                    let message = format!("after {} rounds of changes, the next step is still: {step}", R::ROUNDS);
                    return Err(Fault::awaited(Reason::NotConverging, message));
                }
                boundary("before a step");
                // As late as it can be: some outside systems can be neither fenced nor written conditionally.
                if !self.tenure.holds() {
                    return Err(StoreError::Deposed.into());
                }
                let name = step.to_string();
                let applied = self.reconciler.apply(&mut seen, step).await;
                self.host.metrics.step(R::Kind::NAME, applied.is_ok());
                applied.inspect_err(|fault| tracing::debug!(%fault, "failed: {name}"))?;
                tracing::info!("{name}");
                boundary("after a step");
            }
        }
    }
}

impl<Spec> Record<Spec> {
    fn report<'a>(&'a self, id: &'a str, outcome: &'a Outcome) -> Report<'a> {
        let (generation, labels) = self.accepted();
        Report {
            id,
            accepted: Some((generation, labels, outcome)),
            rejected: self.rejected.as_ref(),
            new_life: self.next.is_some(),
        }
    }
}

struct Published {
    ending: Ending,
    stored: bool,
}

impl<K: Kind> Resources<K> {
    pub(super) fn status(&self, id: &str) -> Option<Status> {
        serde_json::from_slice(&self.statuses.get(id)?).ok()
    }

    /// The generation of the tombstone that the status reports as finished.
    pub(super) fn deleted_at(&self, id: &str) -> Option<u64> {
        self.status(id).filter(|status| status.state == State::Deleted).map(|status| status.generation)
    }

    /// Replaces the record, then frees the identities in `held` that it no longer holds.
    async fn store(
        &self,
        id: &Arc<str>,
        held: &BTreeSet<String>,
        record: Option<&Record<K::Spec>>,
    ) -> Result<(), StoreError> {
        self.records.put(id, record.map(encode).transpose()?.as_deref()).await?;
        self.owners
            .release(id, held.iter().filter(|identity| record.is_none_or(|record| !record.held.contains(*identity))));
        Ok(())
    }

    /// Puts a new life in place of a finished tombstone, and asks for its first pass.
    async fn start_over(&self, waker: &Waker, held: &BTreeSet<String>, record: &Record<K::Spec>) -> Ending {
        if self.store(&waker.id, held, Some(record)).await.is_err() {
            return Ending::Failed(State::Reconciling);
        }
        waker.wake();
        Ending::Settled(State::Reconciling)
    }

    /// Says that a new message is being worked on. A slow resync of an old one is no news.
    async fn report_working(&self, id: &Arc<str>, record: &Record<K::Spec>) {
        if self.status(id).is_none_or(|status| status.generation < record.latest()) {
            self.publish(id, record.report(id, &Outcome::Working)).await;
        }
    }

    async fn publish(&self, id: &Arc<str>, report: Report<'_>) -> Published {
        let failed = matches!(report.accepted, Some((_, _, Outcome::Failed(..))));
        let mut conflicts = 0;
        loop {
            let previous = self.status(id);
            let mut status = report.status(previous.as_ref(), SystemTime::now().into());
            if let Some(previous) = previous.as_ref().filter(|_| K::OUTLIVES_DELETION && status.result.is_empty()) {
                status.result.clone_from(&previous.result);
            }
            let written = match serde_json::to_vec(&status) {
                // Generations only rise: the message behind the stored status is yet to be read.
                _ if previous.as_ref().is_some_and(|previous| previous.generation > status.generation) => Ok(()),
                Ok(json) => self.statuses.put(id, Some(&json)).await,
                Err(error) => Err(StoreError::Format(error.to_string())),
            };
            let retry = match &written {
                Err(StoreError::Changed) if conflicts < 2 => {
                    conflicts += 1;
                    continue;
                }
                // Every resource gets a pass when NATS is back, so there is no need to keep trying.
                Ok(()) | Err(StoreError::Unloaded | StoreError::Bus(pillion_bus::Error::Disconnected)) => failed,
                Err(error) => {
                    tracing::warn!(%error, "cannot write the status");
                    true
                }
            };
            log_change(previous.as_ref(), &status);
            let ending = if retry { Ending::Failed(status.state) } else { Ending::Settled(status.state) };
            return Published { ending, stored: written.is_ok() };
        }
    }
}

fn log_change(previous: Option<&Status>, status: &Status) {
    let (state, generation) = (status.state, status.generation);
    match (&status.reason, &status.message) {
        _ if previous.is_some_and(|previous| (previous.state, &previous.message) == (state, &status.message)) => {}
        (Some(reason), Some(cause)) => tracing::warn!(generation, %reason, "{state}: {cause}"),
        _ => tracing::info!(generation, "{state}"),
    }
}

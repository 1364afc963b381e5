//! One pass over one resource: accept, act, report, and only then forget.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pillion_schemas::{Fault, Key, Kind, Labels, Reason, State};
use pillion_sys::failpoint;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tracing::Instrument;

use super::agenda::Turn;
use super::publish::Published;
use super::record::{Fate, MessageId, Record, accept};
use super::report::{Outcome, Report};
use super::schedule::Ending;
use super::{Engine, Resources};
use crate::reconciler::SpecOf;
use crate::store::{StoreError, encode};
use crate::{Goal, Plan, Reconciler, Waker, Want};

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
        if *id == resources.horizon_key {
            return resources
                .pull_horizon_back()
                .await
                .map_or(Ending::Failed(State::Reconciling), |()| Ending::Forgotten);
        }
        let on_hold =
            resources.rewind(id).is_some_and(|rewind| rewind.is_on_hold) && resources.inbox.cures(id).is_none();
        let accepted = if on_hold { Ok(None) } else { self.accept(waker).await };
        let Accepted { mut record, goal, conflict } = match accepted {
            Ok(Some(accepted)) => accepted,
            Ok(None) => {
                let rejected = resources.inbox.peek(id).rejected;
                if rejected.is_none() && resources.rewind(id).is_none() {
                    return resources.keep_status(id).await;
                }
                let report = Report { id, accepted: None, rejected: rejected.as_ref(), new_life: false };
                return resources.publish(id, report).await.ending;
            }
            Err(error) => {
                let is_full = matches!(error, StoreError::Disk(_) | StoreError::Bus(pillion_bus::Error::Refused(_)));
                let (answered, labels) =
                    resources.status(id).map(|status| (MessageId::of(&status), status.labels)).unwrap_or_default();
                let outcome = Outcome::Failed(error.into(), failing_for);
                let accepted = Some((resources.inbox.latest(id).unwrap_or(answered), &labels, &outcome));
                let published = resources.publish(id, Report { id, accepted, rejected: None, new_life: false }).await;
                if is_full {
                    drop(seat);
                    // Boxed, since a pass hardly ever gets here and should not carry its state twice.
                    Box::pin(self.repair_what_is_in_force(waker)).await;
                }
                return published.ending;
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
            Outcome::Gone if stored => match self.standing(&goal.key, record.in_force()) {
                None => resources.remove(id, &record).await,
                Some(mut standing) => {
                    standing.rejected = record.rejected;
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
            (Ok(()), None) if gone && !resources.hold_if_rewound(id) => Ending::Forgotten,
            (Ok(()), Some(rejection)) if gone => {
                resources.inbox.keep(id, rejection);
                ending
            }
            (Ok(()), _) => ending,
        }
    }

    /// A change that cannot be stored is not acted on, but that is no reason to leave drift alone.
    async fn repair_what_is_in_force(&self, waker: &Waker) {
        let (Ok(key), Ok(Some(record))) = (waker.id.parse::<Key>(), self.resources.record(&waker.id)) else { return };
        let is_usable = |spec: &SpecOf<R>| {
            R::Kind::check(&key, spec).is_ok() && self.reconciler.identities(&key, spec).is_subset(&record.held)
        };
        let is_live = record.fate == Fate::Live && self.resources.check_current(&key).is_ok();
        if let Some(spec) = record.spec.clone().filter(|spec| is_live && is_usable(spec)) {
            let repaired = self.converge(&Goal { key, want: Want::Present(spec), stale: BTreeSet::new() }, waker).await;
            let _ = repaired.inspect_err(|fault| tracing::debug!(%fault, "cannot repair the spec in force"));
        }
    }

    /// Puts the news, and the duty to clean up, on record.
    async fn accept(&self, waker: &Waker) -> Result<Option<Accepted<SpecOf<R>>>, StoreError> {
        let (resources, id) = (&self.resources, &waker.id);
        // A name that is not valid has had nothing but rejections.
        let Ok(key) = id.parse::<Key>() else { return Ok(None) };
        let news = resources.inbox.peek(id);
        let (is_cure, standing) = (news.cures.is_some(), self.standing(&key, MessageId::default()));
        let (stored, start) = match resources.record(id) {
            Ok(stored) => (stored.clone(), stored),
            // A message replaces a spec that cannot be read. What the record holds is kept, if that can be.
            Err(error) => match (resources.summary(id), error) {
                (Some(summary), _) if news.valid.is_some() => (None, Some(summary.without_spec())),
                (None, StoreError::Damaged) if news.valid.is_some() || standing.is_some() => (None, None),
                (_, error) => return Err(error),
            },
        };
        let admit = |current: &_, next: &_| self.reconciler.admit(&key, current, next);
        let Some(mut record) = accept(start.or(standing), news, admit) else { return Ok(None) };

        let want = match (record.fate, record.spec.clone()) {
            (Fate::Live, Some(spec)) => Want::Present(spec),
            (Fate::Live, None) => return Err(StoreError::Damaged),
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
            return Err(error);
        }
        if is_cure {
            resources.cured(id);
        }
        resources.inbox.settle(id, record.latest());
        let goal = Goal { key, want, stale: &record.held - &wanted };
        Ok(Some(Accepted { record, goal, conflict: taken.err() }))
    }

    fn standing(&self, key: &Key, message: MessageId) -> Option<Record<SpecOf<R>>> {
        let (_, spec) = self.reconciler.implicit().filter(|(standing, _)| standing == key)?;
        Some(Record::new(message, Labels::new(), Some(spec)))
    }

    /// Also returns the stale identities that are now seen to be clean.
    async fn act(
        &self,
        record: &Record<SpecOf<R>>,
        goal: &Goal<SpecOf<R>>,
        conflict: Option<Fault>,
        waker: &Waker,
    ) -> (Result<Outcome, Fault>, BTreeSet<String>) {
        if let Some(Err(invalid)) = goal.wanted().map(|spec| R::Kind::check(&goal.key, spec)) {
            return (Err(Fault::stalled(Reason::SpecOutdated, invalid.within("spec").to_string())), BTreeSet::new());
        }
        let acted = match (conflict, record.fate) {
            (Some(conflict), _) => return (Err(conflict), self.make_way(goal, waker).await),
            (None, Fate::Orphaned) => self.reconciler.orphan(goal).await.map(|()| Outcome::Gone),
            // Only the record is left. Looking at the world again could take back a `deleted`.
            (None, Fate::Deleted) if self.resources.is_reported_deleted(&waker.id, record.in_force()) => {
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
                failpoint("before a step");
                // As late as it can be: some outside systems can be neither fenced nor written conditionally.
                if !self.tenure.holds() {
                    return Err(StoreError::Deposed.into());
                }
                let name = step.to_string();
                let applied = self.reconciler.apply(&mut seen, step).await;
                self.host.metrics.step(R::Kind::NAME, applied.is_ok());
                applied.inspect_err(|fault| tracing::debug!(%fault, "failed: {name}"))?;
                tracing::info!("{name}");
                failpoint("after a step");
            }
        }
    }
}

impl<K: Kind> Resources<K> {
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

    async fn remove(&self, id: &Arc<str>, record: &Record<K::Spec>) -> Result<(), StoreError> {
        self.pass_horizon(record.in_force().stamp()).await?;
        self.store(id, &record.held, None).await
    }

    /// Puts a new life in place of a finished tombstone, and asks for its first pass.
    async fn start_over(&self, waker: &Waker, held: &BTreeSet<String>, record: &Record<K::Spec>) -> Ending {
        if self.store(&waker.id, held, Some(record)).await.is_err() {
            return Ending::Failed(State::Reconciling);
        }
        waker.wake();
        Ending::Settled(State::Reconciling)
    }
}

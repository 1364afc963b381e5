//! The reconciler: it surveys the nodes, waits a little for those that are changing, and carries out the plan.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_runtime::{Goal, Reconciler, Resources, Store, Waker};
use pillion_schemas::kinds::rollout::{DEFAULT_DEADLINE, Rollout, RolloutResult, RolloutSpec};
use pillion_schemas::{Change, Fault, Invalid, Key, Reason};
use tokio::time::{Instant, timeout_at};

use crate::cache::{Cache, Known, NODES, RECOVERY, topic};
use crate::child::{Health, Timing};
use crate::plan::{self, Decision, Seen, Step};
use crate::progress::{Progress, Version};
use crate::sender::Sender;
use crate::survey::Placement;

/// A pass goes on from batch to batch for this long. It then reports its progress, and the next pass starts at once.
const PASS: Duration = Duration::from_secs(1);

/// The nodes that are left out are read this often.
const REREAD: Duration = Duration::from_secs(4);

/// What is remembered of a rollout from one round, or pass, to the next.
#[derive(Default)]
struct Notes {
    pass_ends_at: Option<Instant>,
    read_at: Option<Instant>,
    result: Option<RolloutResult>,
}

pub(crate) struct RolloutReconciler {
    rollouts: Arc<Resources<Rollout>>,
    progress: Store<Progress>,
    cache: Arc<Cache>,
    sender: Sender,
    resync: Duration,
    notes: Mutex<HashMap<Key, Notes>>,
}

fn name_in_store(Key { scope, name, .. }: &Key) -> String {
    format!("{scope}.{name}")
}

fn timing(goal: &Goal<RolloutSpec>, progress: Option<&Progress>) -> Timing {
    // In a revert, a node that is ready with the change waits for its batch, however short a time it has been so.
    let on_trial = goal.wanted().filter(|_| progress.is_none_or(|progress| progress.failure.is_none()));
    Timing {
        deadline: goal.last_spec().map_or(DEFAULT_DEADLINE, RolloutSpec::deadline),
        min_ready: on_trial.map_or(Duration::ZERO, RolloutSpec::min_ready),
    }
}

impl RolloutReconciler {
    pub(crate) fn new(
        rollouts: Arc<Resources<Rollout>>,
        progress: Store<Progress>,
        sender: Sender,
        resync: Duration,
    ) -> Self {
        Self { rollouts, progress, cache: sender.cache.clone(), sender, resync, notes: Mutex::default() }
    }

    fn notes<T>(&self, key: &Key, read: impl FnOnce(&mut Notes) -> T) -> T {
        read(self.notes.lock().entry(key.clone()).or_default())
    }

    /// Waits until the last snapshot can be believed, and returns since when it can.
    async fn until_confirmed(&self) -> Instant {
        self.cache.until(|known| known.confirmed_at.is_some()).await;
        self.cache.known.lock().confirmed_at.unwrap_or_else(Instant::now)
    }

    fn survey(&self, goal: &Goal<RolloutSpec>, progress: Option<Progress>) -> Seen {
        let (key, known) = (&goal.key, self.cache.known.lock());
        let template = match goal.wanted() {
            Some(spec) => Some(spec.template.clone()),
            None => known.template_of(key),
        };
        let new = goal.wanted().map(Version::from);
        let good = progress.as_ref().and_then(|progress| progress.good.as_ref()).filter(|_| new.is_some());
        let timing = timing(goal, progress.as_ref());
        let members = template.as_ref().map(|template| known.survey(key, template, [new.as_ref(), good], timing));
        let stamp = self.rollouts.stamp(key).unwrap_or_default();
        Seen { key: key.clone(), stamp, template, progress, members: members.unwrap_or_default(), must_report: false }
    }

    /// Lists the children of the nodes that may have been forgotten, unless they were read a moment ago.
    fn due_for_reading(&self, seen: &Seen) -> Vec<Key> {
        let is_due =
            self.notes(&seen.key, |notes| notes.read_at.is_none_or(|at| at.elapsed() >= self.resync.min(REREAD)));
        let Some(template) = seen.template.as_ref().filter(|_| is_due) else { return Vec::new() };
        self.notes(&seen.key, |notes| notes.read_at = Some(Instant::now()));
        let doubtful = seen.members.iter().filter(|member| {
            let is_left_out = matches!(member.new, Placement::Unfit(_) | Placement::Unknown);
            is_left_out || member.is_silent || member.is_draining || member.health == Health::Taken
        });
        doubtful.map(|member| template.key_on(&member.node)).collect()
    }

    async fn until_answered(&self, rollout: &Key, mut children: Vec<Key>, timing: Timing) {
        let is_pending = |known: &Known, key: &Key| {
            known.child(key).is_some_and(|child| child.health(rollout, timing) == Health::Pending)
        };
        let have_all_answered = |known: &Known| {
            while children.pop_if(|key| !is_pending(known, key)).is_some() {}
            children.is_empty()
        };
        self.cache.until(have_all_answered).await;
    }
}

impl Reconciler for RolloutReconciler {
    type Kind = Rollout;
    type Seen = Seen;
    type Step = Step;

    /// Each batch is a round, and it is time that ends a pass.
    const ROUNDS: usize = 10_000;

    fn admit(&self, _: &Key, current: &RolloutSpec, next: &Change<RolloutSpec>) -> Result<(), Invalid> {
        let Change::Apply(RolloutSpec { template, .. }) = next else { return Ok(()) };
        Invalid::unless((&template.kind, &template.name) == (&current.template.kind, &current.template.name), || {
            "its kind and name cannot change; make a new rollout, and delete this one".into()
        })
        .map_err(|e| e.within("spec.template"))
    }

    /// No further batch may go out for a spec that has been replaced.
    fn on_message(&self, key: &Key) {
        if let Some(end) = self.notes.lock().get_mut(key).and_then(|notes| notes.pass_ends_at.as_mut()) {
            *end = Instant::now();
        }
    }

    fn on_outcome(&self, key: &Key, fault: Option<&Fault>) {
        self.notes(key, |notes| notes.pass_ends_at = None);
        if fault.is_none() && matches!(self.rollouts.live(key), Ok(None)) {
            self.notes.lock().remove(key);
        }
    }

    fn result_so_far(&self, goal: &Goal<RolloutSpec>) -> Option<RolloutResult> {
        self.notes.lock().get(&goal.key)?.result
    }

    fn final_result(&self, _: &Goal<RolloutSpec>) -> Option<(RolloutResult, Vec<pillion_schemas::Warning>)> {
        Some(Default::default())
    }

    async fn orphan(&self, goal: &Goal<RolloutSpec>) -> Result<(), Fault> {
        self.until_confirmed().await;
        let marked = || {
            let known = self.cache.known.lock();
            let own = known.all_children().filter(|child| child.owner.as_ref() == Some(&goal.key));
            Vec::from_iter(
                own.filter_map(|it| Some((it.stored.key.parse().ok()?, it.orphaned()?, it.stored.generation()))),
            )
        };
        self.sender.send_all(&goal.key, marked()).await?;
        if !marked().is_empty() {
            return Err(Fault::passing(
                Reason::RollingOut,
                "a node's resource was changed while its marks were removed",
            ));
        }
        self.progress.put(&name_in_store(&goal.key), None).await
    }

    async fn observe(&self, goal: &Goal<RolloutSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let (key, name) = (&goal.key, name_in_store(&goal.key));
        let confirmed_at = self.until_confirmed().await;
        let is_recovering = self.cache.known.lock().is_recovering();
        let damaged = self.progress.is_damaged(&name).then(Progress::default);
        let mut seen = self.survey(goal, self.progress.settled(&name).await?.or(damaged));
        let template = seen.template.clone();
        self.cache.rollouts.add(NODES, waker);
        if let Some(template) = &template {
            self.cache.rollouts.add(&topic(&template.key_on(&key.scope)), waker);
        }
        if let Some(stamp) = seen.members.iter().filter_map(|member| member.stamp).max_by_key(|it| it.generation) {
            self.rollouts.check_goal_against(key, stamp)?;
        }

        let doubtful = if is_recovering { Vec::new() } else { self.due_for_reading(&seen) };
        let was_read = !doubtful.is_empty();
        self.sender.read_all(doubtful).await?;

        // A rollout that was ready stays so while it sends again what NATS has lost.
        let length = if is_recovering && self.rollouts.is_ready(key) { RECOVERY } else { PASS };
        let ends_at = self.notes(key, |notes| {
            // An end from before the snapshot is that of a pass which was cut off.
            let current = notes.pass_ends_at.filter(|end| *end > confirmed_at);
            *notes.pass_ends_at.insert(current.unwrap_or(Instant::now() + length))
        });
        let phase = seen.phase(goal.wanted());
        let in_flight = seen.in_flight(phase).filter_map(|member| Some(template.as_ref()?.key_on(&member.node)));
        let in_flight = Vec::from_iter(in_flight);
        if was_read || !in_flight.is_empty() {
            let timing = timing(goal, seen.progress.as_ref());
            let _ = timeout_at(ends_at, self.until_answered(key, in_flight, timing)).await;
            seen = self.survey(goal, seen.progress);
        }
        seen.must_report = self.notes(key, |notes| {
            notes.result = Some(seen.result(phase));
            notes.pass_ends_at.is_some_and(|end| end <= Instant::now())
        });
        if seen.must_report {
            waker.wake();
        }
        Ok(seen)
    }

    fn plan(goal: &Goal<RolloutSpec>, seen: &Seen) -> Decision {
        plan::plan(goal.wanted(), seen)
    }

    async fn apply(&self, seen: &mut Seen, step: Step) -> Result<(), Fault> {
        match step {
            Step::Save(_, progress) => self.progress.put(&name_in_store(&seen.key), progress.as_deref()).await,
            Step::Send(messages) => {
                let replacements = messages.into_iter().filter_map(|message| {
                    let key = seen.template.as_ref()?.key_on(&message.node);
                    Some((key, message.content.body(&seen.key, seen.stamp), message.replaces))
                });
                let replacements = Vec::from_iter(replacements);
                let children = replacements.iter().map(|(key, ..)| key.clone()).collect();
                self.sender.send_all(&seen.key, replacements).await?;
                // To wait here spares the next round a survey that would only find the batch in flight.
                let ends_at = self.notes(&seen.key, |notes| notes.pass_ends_at).unwrap_or_else(Instant::now);
                let any_answer = Timing { deadline: Duration::MAX, min_ready: Duration::ZERO };
                let _ = timeout_at(ends_at, self.until_answered(&seen.key, children, any_answer)).await;
                Ok(())
            }
        }
    }
}

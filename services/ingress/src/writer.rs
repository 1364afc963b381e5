//! The passes over an `ingress`: when they read afresh, when they may write, and what they learn.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_bus::Bus;
use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Plan, Reconciler, Resources, Waker};
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressResult, IngressSpec};
use pillion_schemas::{Fault, Key, Kind, Name, Reason, Segment, Severity};
use tokio::time::Instant;

use crate::address::{Address, id};
use crate::checkpoints::Checkpoints;
use crate::entries::{DEFAULTS, PROXY_DEFAULTS};
use crate::look::{Duty, Source};
use crate::memo::{Lessons, Memo};
use crate::mirror::Mirror;
use crate::ownership::Owned;
use crate::pace::RateLimit;
use crate::plan::{Seen, Step, contested, handed_back, plan};
use crate::protocols;
use crate::survey::Surveys;
use crate::undo::{self, Undo};
use crate::wants::Wants;

pub(crate) struct Writer {
    pub(crate) resources: Arc<Resources<Ingress>>,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) surveys: Surveys,
    pub(crate) mirror: Mirror,
    pub(crate) owner: Segment,
    pub(crate) wants: Wants,
    /// By the resource's name.
    pub(crate) memos: Mutex<HashMap<Name, Box<Memo>>>,
    pub(crate) limit: RateLimit,
}

impl Writer {
    /// For as long as this replica serves. What it knew in an earlier term, another may have changed.
    pub(crate) fn attend(self: Arc<Self>, bus: Bus) -> impl Future<Output = Infallible> {
        self.mirror.clear();
        self.wants.clear();
        self.surveys.clear();
        let mut recorded = HashMap::new();
        for key in self.resources.keys() {
            let spec = self.resources.live(&key).ok().flatten().map(|live| live.spec);
            // A spec that is not acted on must not hold up those who share its services. Its entry still does.
            let spec =
                spec.filter(|spec| Ingress::check(&key, spec).is_ok() && self.resources.check_current(&key).is_ok());
            self.wants.set(&key, spec.as_ref(), &self.mirror.fallback(), None);
            recorded.extend(self.resources.stamp(&key).map(|stamp| (key.name, stamp)));
        }
        async move {
            tokio::select! {
                never = self.run_survey(&bus, recorded) => never,
                never = self.mirror.follow(|| self.resources.wake_all()) => never,
                never = self.answer_previews(&bus) => never,
            }
        }
    }

    fn memo<T>(&self, key: &Key, work: impl FnOnce(&mut Memo) -> T) -> T {
        work(self.memos.lock().entry(key.name.clone()).or_default())
    }

    fn announce(&self, key: &Key, spec: Option<&IngressSpec>, is_poised: Option<bool>) {
        self.wants
            .set(key, spec, &self.mirror.fallback(), is_poised)
            .iter()
            .for_each(|other| self.resources.wake(other));
    }

    fn announce_moving(&self, key: &Key, services: Vec<String>) {
        self.wants.set_moving(key, services).iter().for_each(|other| self.resources.wake(other));
    }

    pub(crate) fn withdraw(&self, key: &Key) {
        self.announce(key, None, None);
        self.announce_moving(key, Vec::new());
    }

    /// Has the resource woken by a change to whatever its plan rests on.
    fn subscribe(&self, goal: &Goal<IngressSpec>, waker: &Waker) {
        let Some(spec) = goal.wanted() else { return };
        self.mirror.wake_on(ENTRY_KIND, spec.entry_name(&goal.key), waker);
        self.mirror.wake_on(PROXY_DEFAULTS, "global", waker);
        spec.entry.routes().for_each(|(_, route)| self.mirror.wake_on(DEFAULTS, route.name.as_str(), waker));
    }

    async fn see(&self, goal: &Goal<IngressSpec>, source: Source) -> Result<Seen, Fault> {
        let (lessons, is_contested) =
            self.memo(&goal.key, |memo| (memo.lessons.clone(), memo.fight.is_on(Instant::now())));
        // Boxed, so that the thousands that may wait for the rate limit do not each carry its requests.
        let seen = Box::pin(self.look(goal, source, lessons)).await?;
        self.check_record_is_current(&goal.key, &seen)?;
        Ok(Seen { is_contested, ..seen })
    }

    /// From the mirror if that shows nothing to do, and otherwise from Consul.
    async fn see_enough(&self, goal: &Goal<IngressSpec>) -> Result<Seen, Fault> {
        let address = goal.wanted().map(|spec| self.mirror.fallback().gateway(&goal.key, spec));
        let is_known = address.is_some_and(|address| matches!(self.mirror.known(ENTRY_KIND, &address), Some(Some(_))));
        if is_known {
            let seen = self.see(goal, Source::Mirror).await?;
            if matches!(plan(goal, &seen), Ok(Plan::Ready(..))) {
                return Ok(seen);
            }
        }
        self.see(goal, Source::Consul).await
    }

    /// Waits until the steps may be taken. That is done here, so that the read and the lease are fresh when they are.
    async fn pace(&self, goal: &Goal<IngressSpec>, seen: Seen, steps: Vec<Step>) -> Result<Seen, Fault> {
        let now = Instant::now();
        // A service that is off its gateway waits for nothing.
        let is_urgent = !seen.undo.entries.is_empty();
        let repair = steps
            .iter()
            .find_map(|step| if let Step::Write(entry) | Step::Offer(entry) = step { Some(entry) } else { None });
        if let Some(entry) = repair.filter(|_| !is_urgent && self.memo(&goal.key, |memo| memo.fight.must_wait(now))) {
            return Err(Fault::stalled(Reason::Contested, contested(entry)));
        }
        let wait = self.limit.book(steps.len() as u32, now);
        if is_urgent || wait.is_zero() {
            return Ok(seen);
        }
        drop((seen, steps));
        tokio::time::sleep(wait).await;
        self.see(goal, Source::Consul).await
    }

    async fn remember_ownership(&self, key: &Key, seen: &Seen) -> Result<(), Fault> {
        let ours = seen.entries().filter(|entry| seen.is_ours(key, entry));
        self.checkpoints.set_owned(&key.name, ours.map(Owned::of).collect()).await
    }

    async fn forget_undo(&self, key: &Key) -> Result<(), Fault> {
        self.checkpoints.set_undo(&key.name, Undo::default()).await
    }

    /// Writes what `entries` makes of the resource's entries, for an orphan.
    async fn rewrite(
        &self,
        goal: &Goal<IngressSpec>,
        entries: fn(&Key, &Seen) -> Vec<ConfigEntry>,
    ) -> Result<(), Fault> {
        for entry in entries(&goal.key, &self.see(goal, Source::Consul).await?) {
            tokio::time::sleep(self.limit.book(1, Instant::now())).await;
            if !Box::pin(self.mirror.write(&entry)).await? {
                return Err(Fault::passing(Reason::Contested, "the entry changed while it was being handed back"));
            }
        }
        Ok(())
    }

    fn tidy(&self, goal: &Goal<IngressSpec>, waker: &Waker) {
        let forget = |kind, address: &Address, is_name_in_use: bool| {
            self.mirror.forget(kind, address);
            if !is_name_in_use {
                self.mirror.stop_waking(kind, &address.name, waker);
            }
        };
        // After a move to another namespace, the resource still has to be woken under the same name.
        for identity in &goal.stale {
            match Duty::of(identity) {
                Duty::Entry(old) => {
                    let name = goal.wanted().map(|spec| fold_name(spec.entry_name(&goal.key)));
                    forget(ENTRY_KIND, &old, name.as_ref() == Some(&old.name));
                }
                Duty::Defaults(old) => {
                    let mut routes = goal.wanted().into_iter().flat_map(|spec| spec.entry.routes());
                    forget(DEFAULTS, &old, routes.any(|(_, route)| fold_name(route.name.as_str()) == old.name));
                }
            }
        }
        // Consul itself refuses defaults that would break a gateway, so they matter only to one that writes them.
        if let Some(spec) = goal.last_spec().filter(|_| goal.wanted().is_none_or(|spec| !spec.manage_protocols)) {
            let fallback = self.mirror.fallback();
            spec.entry.routes().for_each(|(_, route)| forget(DEFAULTS, &fallback.service(spec, route), false));
            self.mirror.stop_waking(PROXY_DEFAULTS, "global", waker);
        }
        let is_blank = self.memo(&goal.key, |memo| {
            memo.lessons = Lessons { needed: std::mem::take(&mut memo.lessons.needed), ..Lessons::default() };
            memo.is_blank()
        });
        if is_blank || goal.wanted().is_none() {
            self.memos.lock().remove(&goal.key.name);
        }
    }

    /// Returns whether it was written. A lost race needs no report: the next round reads what won.
    async fn write(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let is_written = self.mirror.write(entry).await?;
        if is_written {
            self.memo(key, |memo| {
                memo.fight.wrote(format!("{} {}", entry.kind, Address::of(entry).identity()), Instant::now())
            });
        }
        Ok(is_written)
    }

    /// A failure that needs someone to act is held back until the services that are off have been put back.
    async fn carry_out_or_turn_back(&self, key: &Key, seen: &Seen, step: Step) -> Result<(), Fault> {
        if matches!(step, Step::PutBack(_)) {
            return self.carry_out(key, seen, step).await;
        }
        if self.memo(key, |memo| memo.lessons.setback.is_some()) {
            return Ok(());
        }
        let may_turn_back = !matches!(step, Step::Delete(_));
        match self.carry_out(key, seen, step).await {
            Err(fault)
                if may_turn_back && fault.severity == Severity::Stalled && !undo::restored(key, seen).is_empty() =>
            {
                self.memo(key, |memo| (memo.lessons.setback, memo.lessons.blocked) = (Some(fault), BTreeSet::new()));
                Ok(())
            }
            done => done,
        }
    }

    async fn carry_out(&self, key: &Key, seen: &Seen, step: Step) -> Result<(), Fault> {
        let learn = |lesson: &dyn Fn(&mut Lessons)| {
            self.memo(key, |memo| lesson(&mut memo.lessons));
            Ok(())
        };
        let is_about_the_mesh =
            |fault: &Fault| matches!(fault.reason, Reason::ProtocolMismatch | Reason::ConsulRefused);
        match step {
            Step::Write(entry) => {
                if self.write(key, &entry).await.map_err(|fault| protocols::place_mismatch(fault, &entry))? {
                    self.forget_undo(key).await?;
                }
                learn(&|lessons| lessons.blocked.clear())
            }
            Step::Check(entry) => self.mirror.check(&entry).await,
            Step::Offer(entry) => match self.write(key, &entry).await {
                Err(fault) if fault.reason == Reason::ProtocolMismatch => {
                    learn(&|lessons| lessons.blocked.extend([seen.id_of(&entry)]))
                }
                written => written.map(drop),
            },
            Step::Store(undo) => self.checkpoints.set_undo(&key.name, undo).await,
            Step::TakeOff(entry) | Step::PutBack(entry) => self.mirror.write(&entry).await.map(drop),
            Step::SetProtocol(entry) => match self.write(key, &entry).await {
                Err(fault) if is_about_the_mesh(&fault) && !seen.undo.entries.is_empty() => {
                    learn(&|lessons| lessons.refusal = Some(protocols::explain_refusal(&fault)))
                }
                written => written.map(drop),
            },
            Step::Delete(entry) => match self.mirror.delete(&entry).await {
                Err(fault) if entry.kind == DEFAULTS && is_about_the_mesh(&fault) => {
                    tracing::info!("leaving the defaults, which are still needed: {}", fault.message());
                    learn(&|lessons| lessons.needed.extend([id(&entry)]))
                }
                deleted => deleted,
            },
        }
    }
}

pub(crate) struct Passes(pub(crate) Arc<Writer>);

impl Reconciler for Passes {
    type Kind = Ingress;
    type Seen = (Key, Seen);
    type Step = Step;

    /// A change of protocol under a new name, and its clean-up, with room for lost races.
    const ROUNDS: usize = 9;

    fn identities(&self, key: &Key, spec: &IngressSpec) -> BTreeSet<String> {
        Duty::all(key, spec, &self.0.mirror.fallback())
    }

    async fn orphan(&self, goal: &Goal<IngressSpec>) -> Result<(), Fault> {
        let (writer, key) = (&self.0, &goal.key);
        writer.withdraw(key);
        if !writer.checkpoints.undo(&key.name)?.entries.is_empty() {
            Box::pin(writer.rewrite(goal, undo::restored)).await?;
        }
        Box::pin(writer.rewrite(goal, handed_back)).await?;
        writer.memos.lock().remove(&key.name);
        writer.forget_undo(key).await?;
        writer.checkpoints.set_owned(&key.name, Vec::new()).await
    }

    async fn observe(&self, goal: &Goal<IngressSpec>, waker: &Waker) -> Result<Self::Seen, Fault> {
        let (writer, key, spec) = (&self.0, &goal.key, goal.wanted());
        let generation = writer.resources.newest(key)?.map_or(0, |(generation, _)| generation);
        writer.memo(key, |memo| memo.renew(generation, writer.mirror.index(), Instant::now()));
        writer.announce(key, spec, None);
        writer.subscribe(goal, waker);

        let mut seen = writer.see_enough(goal).await?;
        if let Ok(Plan::Do(steps)) = plan(goal, &seen) {
            if spec.is_some() {
                writer.check_was_not_deleted(key, &seen).await?;
            }
            seen = writer.pace(goal, seen, steps).await?;
        }
        let poised = spec.filter(|spec| protocols::is_poised(key, spec, &seen));
        writer.announce(key, spec, Some(poised.is_some()));
        writer.announce_moving(key, poised.map_or(Vec::new(), |spec| protocols::pending_services(spec, &seen)));
        writer.remember_ownership(key, &seen).await?;
        match plan(goal, &seen) {
            Ok(Plan::Do(_)) => {}
            Ok(Plan::Ready(..) | Plan::Gone) => {
                writer.forget_undo(key).await?;
                writer.surveys.get().await?.strays.lock().remove(&key.name);
                writer.tidy(goal, waker);
            }
            Err(_) => {
                writer.memo(key, |memo| memo.lessons.setback = None);
                if undo::restored(key, &seen).is_empty() {
                    writer.forget_undo(key).await?;
                }
                // It may be waiting for another gateway to let go.
                for gateway in seen.gateways.iter().filter(|gateway| protocols::concerns(spec, &seen, gateway)) {
                    writer.mirror.wake_on(ENTRY_KIND, &gateway.name, waker);
                }
            }
        }
        Ok((key.clone(), seen))
    }

    fn plan(goal: &Goal<IngressSpec>, (_, seen): &Self::Seen) -> Result<Plan<Step, IngressResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, (key, seen): &mut Self::Seen, step: Step) -> Result<(), Fault> {
        Box::pin(self.0.carry_out_or_turn_back(key, seen, step)).await
    }
}

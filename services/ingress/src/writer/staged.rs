//! Carrying out a staged change. There is one at a time, and whichever pass finds it interrupted goes on with it.

use std::collections::HashMap;

use parking_lot::Mutex;
use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{OwnedEntry, marked_key};
use pillion_consul_config::{Address, EntryId, is_same};
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::{Fault, Key, Reason, Severity};
use pillion_sys::failpoint;
use tokio::time::Instant;

use super::Writer;
use super::read::Source;
use crate::change::{Change, ChangeStep};
use crate::order::Progress;

/// Consul's own writes of conditions can win the race for an entry.
const MOST_TRIES: usize = 4;
const MOST_REFUSALS: usize = 1000;

#[derive(Default)]
pub(super) struct Staged {
    running: tokio::sync::Mutex<()>,
    /// These entries are busy until the change ends.
    members: Mutex<Vec<EntryId>>,
    /// Each try disturbs traffic, so a change that was undone is not tried again for the same messages.
    refusals: Mutex<HashMap<u64, Fault>>,
}

impl Staged {
    pub(super) fn is_running(&self) -> bool {
        self.running.try_lock().is_err()
    }

    pub(super) fn first_member(&self) -> Option<EntryId> {
        self.members.lock().first().cloned()
    }

    pub(super) fn refusal(&self, messages: u64) -> Option<Fault> {
        self.refusals.lock().get(&messages).cloned()
    }
}

impl Writer {
    pub(super) async fn start_change(&self, key: &Key, change: Change) -> Result<(), Fault> {
        let Ok(_running) = self.staged.running.try_lock() else { return Ok(()) };
        self.set_members(&change.steps);
        let ended = async {
            if self.is_acceptable(key, &change).await? {
                self.store.set_change(&change).await?;
                self.carry_out(change).await?;
            }
            Ok(())
        };
        let ended = ended.await;
        self.release_members();
        ended
    }

    /// Returns once no change is stored.
    pub(super) async fn resume_change(&self) -> Result<(), Fault> {
        let _running = self.staged.running.lock().await;
        let ended = match self.store.change().await? {
            // After a rewind, the steps could undo what a lost message did.
            Some(change) if !change.steps.iter().any(|step| self.is_on_hold(step)) => {
                self.set_members(&change.steps);
                self.carry_out(change).await
            }
            _ => self.store.clear_change().await,
        };
        self.release_members();
        ended
    }

    fn resource_of(&self, step: &ChangeStep) -> Option<Key> {
        marked_key(&step.resource, &self.cache.primary)
    }

    fn is_on_hold(&self, step: &ChangeStep) -> bool {
        self.resource_of(step).is_none_or(|key| self.records.of(&key).check_current(&key).is_err())
    }

    pub(super) fn set_members(&self, steps: &[ChangeStep]) {
        let implied = self.cache.implied_tenancy();
        let new = Vec::from_iter(steps.iter().map(|step| implied.id(&step.address())));
        let old = std::mem::replace(&mut *self.staged.members.lock(), new.clone());
        self.with_graph(|graph| {
            old.iter().for_each(|id| graph.set_busy(id, false));
            new.iter().for_each(|id| graph.set_busy(id, true));
        });
    }

    fn release_members(&self) {
        if !self.store.may_have_change() {
            self.set_members(&[]);
        }
    }

    /// Has Consul judge each entry by itself, so that a change which it would refuse sets nothing aside.
    async fn is_acceptable(&self, asker: &Key, change: &Change) -> Result<bool, Fault> {
        for step in change.steps.iter().filter(|step| step.is_final) {
            let Some(entry) = self.with_secrets(step.after()).await? else { continue };
            // HTTP intentions would keep a service from tcp, and a list does not show those that the token cannot read.
            if entry.fields.get("Protocol").is_some_and(|protocol| protocol == "tcp") {
                let intentions = Address { kind: EntryKind::Intentions.name().into(), ..step.address() };
                self.get_old(Source::Consul, &intentions).await?;
            }
            let Err(fault) = self.without_secrets(self.cache.check(&entry).await, Some(&entry)).await else { continue };
            let owner = self.resource_of(step).filter(|owner| owner != asker && fault.severity != Severity::Passing);
            match owner {
                // That resource reports the fault as its own.
                Some(owner) if self.with_graph(|graph| graph.progress(&owner)) == Progress::Blocked => {
                    self.with_history(&owner, |history| history.is_suspect = true);
                    self.with_graph(|graph| graph.recheck(&owner.into()));
                    return Ok(false);
                }
                Some(owner) => {
                    return Err(fault.with_prefix(&format!("the {} `{}` has to take part", owner.kind, owner.name)));
                }
                None => return Err(fault),
            }
        }
        Ok(true)
    }

    /// A fault that should pass leaves the change stored. Any other turns it round.
    async fn carry_out(&self, Change { steps, mut position }: Change) -> Result<(), Fault> {
        while let Some(step) = steps.get(position.done).filter(|_| position.refusal.is_none()) {
            match self.put(step, step.after()).await {
                Ok(()) => {
                    tracing::info!("{step}");
                    position.done += 1;
                }
                Err(fault) if fault.severity == Severity::Passing => return Err(fault),
                Err(fault) => position.refusal = Some(step.refusal(&fault)),
            }
            failpoint("in a staged change");
            self.store.set_position(&position).await?;
        }
        if let Some(refusal) = position.refusal.clone() {
            while let Some(step) = position.done.checked_sub(1).and_then(|last| steps.get(last)) {
                match self.undo(step).await {
                    Ok(()) => tracing::info!("undo the step for {}", self.cache.implied_tenancy().id(&step.address())),
                    Err(fault) if fault.severity == Severity::Passing => return Err(fault),
                    Err(fault) => tracing::warn!(%fault, "cannot undo a step of a staged change"),
                }
                position.done -= 1;
                failpoint("in a staged change");
                self.store.set_position(&position).await?;
            }
            let mut refusals = self.staged.refusals.lock();
            if refusals.len() >= MOST_REFUSALS {
                refusals.clear();
            }
            refusals.insert(position.messages, refusal);
        }
        self.store.clear_change().await
    }

    /// An entry that comes back has a new `CreateIndex`. Its marks alone may not prove whose it is, so its record follows.
    async fn undo(&self, step: &ChangeStep) -> Result<(), Fault> {
        self.put(step, step.before()).await?;
        let Some(key) = self.resource_of(step).filter(|_| step.after().is_none()) else { return Ok(()) };
        let Some(back) = self.get(Source::Consul, &step.address()).await? else { return Ok(()) };
        let mut owned = self.store.get(&key)?.owned;
        let was_owned = step.may_replace(&back, &self.owner) && owned.iter().any(|one| one.has_name_of(&back));
        if !was_owned || owned.iter().any(|one| one.is(&back)) {
            return Ok(());
        }
        owned.push(OwnedEntry::of(&back));
        self.store.set_owned(&key, owned).await
    }

    async fn with_secrets(&self, entry: Option<ConfigEntry>) -> Result<Option<ConfigEntry>, Fault> {
        let Some(mut entry) = entry else { return Ok(None) };
        self.fill_in_secrets(&mut entry).await?;
        Ok(Some(entry))
    }

    /// Makes the step's entry be `wanted`. It is safe to repeat.
    async fn put(&self, step: &ChangeStep, wanted: Option<ConfigEntry>) -> Result<(), Fault> {
        let (address, wanted) = (step.address(), self.with_secrets(wanted).await?);
        let mut stored = self.get(Source::Consul, &address).await?;
        for _ in 0..MOST_TRIES {
            if stored.as_ref().is_some_and(|stored| !step.may_replace(stored, &self.owner)) {
                return Err(Fault::stalled(Reason::Contested, "something else has written it meanwhile"));
            }
            let is_done = match (&stored, &wanted) {
                (None, None) => return Ok(()),
                (Some(stored), Some(wanted)) if is_same(stored, wanted) => return Ok(()),
                (Some(stored), _) if step.is_overtaken_by(stored) => return Ok(()),
                (Some(stored), None) => self.cache.delete(stored).await.map(|()| false),
                (_, Some(wanted)) => {
                    let modify_index = stored.as_ref().map_or(0, |stored| stored.modify_index);
                    self.cache.write(&ConfigEntry { modify_index, ..wanted.clone() }).await
                }
            };
            // Nothing waits for the rate limit while entries are set aside, but later writes make up for it.
            self.limit.reserve(1, Instant::now());
            let is_done = self.without_secrets(is_done, wanted.as_ref()).await?;
            stored = self.get(Source::Consul, &address).await?;
            if is_done {
                return Ok(());
            }
        }
        Err(Fault::passing(Reason::Contested, "an entry keeps changing during a staged change"))
    }
}

//! Carrying out the planner's steps, and letting go of an orphan.

use std::time::Duration;

use pillion_consul::ConfigEntry;
use pillion_consul_config::fields::{items, text};
use pillion_consul_config::marks::{Echo, MessageMark, secret_fields};
use pillion_consul_config::secrets;
use pillion_consul_config::{Address, EntryId, Freshness, fingerprint, is_same};
use pillion_runtime::{Goal, outdated_goal};
use pillion_schemas::{Fault, Key, Reason, Stamp};
use secrecy::ExposeSecret;
use tokio::time::{Instant, sleep, sleep_until};

use super::Writer;
use super::observe::QUIET_TIME;
use super::read::Source;
use crate::declaration::Declaration;
use crate::plan::{Operation, Seen, Step};

/// The round after a wait begins at once. A later one waits again, or all that a fault had stopped would write together.
const RESERVATION: Duration = Duration::from_secs(1);
/// Messages that never stop coming hold a change back for this long.
const LONGEST_SETTLING: Duration = Duration::from_secs(5);

const MOST_SURPRISES: u8 = 2;

/// Marks an entry as being written, until it is dropped.
struct Busy<'a>(&'a Writer, EntryId);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.with_graph(|graph| graph.set_busy(&self.1, false));
    }
}

/// Tells whether Consul has refused a change because of the other entries.
fn is_refusal(fault: &Fault) -> bool {
    fault.reason == Reason::ProtocolMismatch || fault.message().starts_with("Consul answered 500")
}

impl Writer {
    pub(super) async fn apply(&self, seen: &mut Seen, step: Step) -> Result<(), Fault> {
        let key = &seen.goal.key;
        match step {
            Step::ReportRewind(shown) => Err(self.report_rewind(key, shown)),
            Step::RecordOwnership(owned) => self.store.set_owned(key, owned).await,
            Step::Wait { writes } => {
                sleep(self.limit.reserve(writes, Instant::now())).await;
                self.with_history(key, |history| history.reserved_until = Some(Instant::now() + RESERVATION));
                Ok(())
            }
            Step::Settle => {
                self.settle().await;
                self.with_history(key, |history| history.has_settled = true);
                Ok(())
            }
            Step::Run { operation, writes } => Box::pin(self.run_or_look_again(seen, operation, writes)).await,
            Step::Try(operation, cause) => {
                let writes = u32::from(!seen.pacing.is_reserved);
                Box::pin(self.run(seen, operation, writes)).await.map_err(|fault| match is_refusal(&fault) {
                    true => Fault::awaited(cause.reason, format!("{}; {}", cause.message(), fault.message())),
                    false => fault,
                })
            }
            Step::Stage(change) => Box::pin(self.start_change(key, change)).await,
            Step::Resume => Box::pin(self.resume_change()).await,
        }
    }

    async fn settle(&self) {
        let deadline = Instant::now() + LONGEST_SETTLING;
        let quiet_at = || self.last_message.lock().map(|last| deadline.min(last + QUIET_TIME));
        while let Some(later) = quiet_at().filter(|at| *at > Instant::now()) {
            sleep_until(later).await;
        }
    }

    fn report_rewind(&self, key: &Key, shown: Stamp) -> Fault {
        self.withdraw(key);
        self.records.of(key).world_shows(key, shown).err().unwrap_or_else(outdated_goal)
    }

    /// Consul may refuse a write because of one that was made just before it, which the graph has yet to show.
    async fn run_or_look_again(&self, seen: &mut Seen, operation: Operation, writes: u32) -> Result<(), Fault> {
        let is_ordered = matches!(operation, Operation::Write(_) | Operation::SetProtocol(_) | Operation::Delete(_));
        match self.run(seen, operation, writes).await {
            Err(fault) if is_ordered && is_refusal(&fault) && seen.history.surprises < MOST_SURPRISES => {
                self.with_history(&seen.goal.key, |history| history.surprises += 1);
                self.read_surroundings(seen, Freshness::Current).await
            }
            ran => ran,
        }
    }

    async fn run(&self, seen: &mut Seen, operation: Operation, writes: u32) -> Result<(), Fault> {
        self.limit.reserve(writes, Instant::now());
        self.with_history(&seen.goal.key, |history| history.reserved_until = None);
        let id = seen.id_of_operation(&operation);
        // Another resource may have begun to write it since this round's first step. The next round waits for that.
        if self.with_graph(|graph| graph.is_busy(&id)) {
            return Ok(());
        }
        self.with_graph(|graph| graph.set_busy(&id, true));
        let _busy = Busy(self, id);
        let ran = self.run_operation(seen, &operation).await;
        self.without_secrets(ran, Some(operation.entry()).filter(|_| !operation.is_deletion())).await
    }

    async fn run_operation(&self, seen: &mut Seen, operation: &Operation) -> Result<(), Fault> {
        let (key, address) = (&seen.goal.key.clone(), Address::of(operation.entry()));
        match operation {
            Operation::Check(entry) => {
                let checked = self.cache.check(entry).await;
                self.with_history(key, |history| history.is_suspect &= checked.is_err());
                return checked;
            }
            Operation::Write(entry) => return self.write_own(seen, entry).await,
            Operation::SetProtocol(entry) => drop(self.write(key, entry).await?),
            Operation::HandOver(entry) => drop(self.cache.write(entry).await?),
            Operation::Prompt(entry) => {
                self.cache.write(entry).await?;
                self.with_history(key, |history| history.has_prompted = true);
            }
            Operation::Delete(entry) => self.cache.delete(entry).await?,
            Operation::DeleteDefaults(entry) => match self.cache.delete(entry).await {
                Err(fault) if is_refusal(&fault) => {
                    tracing::info!("leaving the defaults, which are still needed: {}", fault.message());
                    self.with_history(key, |history| history.needed_defaults.insert(EntryId::of(entry)));
                }
                deleted => deleted?,
            },
        }
        // Those who wait for the entry go on at once, and not only when the next list comes.
        self.get_old(Source::Consul, &address).await.map(drop)
    }

    async fn write_own(&self, seen: &mut Seen, entry: &ConfigEntry) -> Result<(), Fault> {
        let key = &seen.goal.key.clone();
        if !self.write(key, entry).await.map_err(|fault| with_listener(fault, entry))? {
            return Ok(());
        }
        // Only a read gives a new entry's `CreateIndex`. If it fails, a later round records the entry.
        let Ok(Some(stored)) = self.get(Source::Consul, &Address::of(entry)).await else { return Ok(()) };
        // What comes back different twice in the same way, with this message's mark, is Consul's doing and no rival's.
        let is_altered = !is_same(&stored, entry) && MessageMark::of(&stored) == Some(seen.marks.message);
        let echo = is_altered.then(|| Echo { sent: fingerprint(entry), stored: fingerprint(&stored) });
        let is_repeated = self.with_history(key, |history| std::mem::replace(&mut history.echo, echo) == echo);
        seen.current = Some(stored.clone());
        let mut owned = seen.owned_entries();
        owned.iter_mut().filter(|one| one.is(&stored)).for_each(|one| one.echo = echo.filter(|_| is_repeated));
        self.store.set_owned(key, owned).await
    }

    /// Returns whether the entry was written. A lost race needs no report: the next round reads what won.
    async fn write(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let is_written = self.cache.write(entry).await?;
        if is_written {
            self.with_history(key, |history| history.flaps.record_write(fingerprint(entry), Instant::now()));
        }
        Ok(is_written)
    }

    /// Consul may quote a field that it refuses, and a status is no place for a secret.
    pub(super) async fn without_secrets<T>(
        &self,
        result: Result<T, Fault>,
        sent: Option<&ConfigEntry>,
    ) -> Result<T, Fault> {
        let fault = match result {
            Err(fault) if matches!(fault.reason, Reason::ConsulRefused | Reason::ProtocolMismatch) => fault,
            other => return other,
        };
        for name in sent.map(secret_fields).unwrap_or_default().values() {
            if secrets::is_quoted_in(fault.message(), self.secrets.read(name).await?.expose_secret()) {
                let problem = format!("Consul refused the entry, in words that quote the secret `{name}`");
                return Err(Fault::stalled(fault.reason, problem).with_hint("Check what that file holds"));
            }
        }
        Err(fault)
    }

    /// Lets any staged change end, takes the marks off the entries, and forgets the resource.
    pub(super) async fn orphan(&self, goal: Goal<Declaration>) -> Result<(), Fault> {
        let key = &goal.key.clone();
        self.scan.get().await?;
        self.withdraw(key);
        if self.store.may_have_change() || self.staged.is_running() {
            self.resume_change().await?;
        }
        let seen = self.read(goal, Source::Consul).await?;
        if let Some(shown) = seen.newer_message() {
            return Err(self.report_rewind(key, shown));
        }
        for entry in self.with_graph(|graph| seen.orphaned_entries(|id| !graph.wishes(id).is_empty())) {
            sleep(self.limit.reserve(1, Instant::now())).await;
            if !self.cache.write(&entry).await? {
                return Err(Fault::passing(Reason::Contested, "the entry changed while it was being handed back"));
            }
        }
        self.histories.lock().remove(key);
        self.store.set_owned(key, Vec::new()).await
    }
}

/// Adds the listener to a mismatch, in which Consul names only the service and both protocols.
fn with_listener(fault: Fault, gateway: &ConfigEntry) -> Fault {
    let is_named = |service| fault.message().contains(&format!("service {:?} has", text(service, "Name")));
    match items(gateway.fields.get("Listeners")).find(|listener| items(listener.get("Services")).any(is_named)) {
        Some(listener) => {
            Fault::stalled(fault.reason, format!("on the listener on port {}, {}", listener["Port"], fault.message()))
        }
        None => fault,
    }
}

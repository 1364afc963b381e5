//! Carrying out the planner's steps, and letting go of an orphan. These are the only effects of a pass.

use std::time::Duration;

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::{Address, entry_id};
use pillion_runtime::Goal;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, IngressSpec, Listener, Route};
use pillion_schemas::{Fault, Key, Reason, Severity, Stamp, decode};
use tokio::time::Instant;

use super::Writer;
use super::read::Source;
use crate::history::Refusals;
use crate::plan::{Operation, Seen, Step, rollback};

/// The round after a wait begins at once. A later one waits again, or all that a fault had stopped would write together.
const RESERVATION: Duration = Duration::from_secs(1);

impl Writer {
    pub(super) async fn apply(&self, seen: &mut Seen, step: Step) -> Result<(), Fault> {
        let key = &seen.key;
        match step {
            Step::ReportRewind(shown) => Err(self.report_rewind(key, shown)),
            Step::RecordOwnership(owned) => self.store.set_owned(&key.name, owned).await,
            Step::ClearRollback => self.store.clear_rollback(&key.name).await,
            Step::ReportFault(fault) => {
                self.with_history(key, |history| history.refusals.deferred_fault = None);
                Err(fault)
            }
            Step::Wait { writes } => {
                // Thousands may wait at once, and these parts grow with the number of gateways.
                (seen.nearby, seen.peers) = Default::default();
                tokio::time::sleep(self.limit.reserve(writes, Instant::now())).await;
                self.with_history(key, |history| history.reserved_until = Some(Instant::now() + RESERVATION));
                Ok(())
            }
            Step::Run { operation, writes } => {
                self.limit.reserve(writes, Instant::now());
                self.with_history(key, |history| history.reserved_until = None);
                Box::pin(self.run_or_defer_fault(seen, operation)).await
            }
        }
    }

    fn report_rewind(&self, key: &Key, shown: Stamp) -> Fault {
        self.leave_peers(key);
        self.resources.world_shows(key, shown).err().unwrap_or_else(|| {
            Fault::passing(Reason::Rewound, "its record is older than what Consul has, and a new message is waiting")
                .with_hint("The new message is acted on next")
        })
    }

    /// A fault that needs someone to act is deferred until the services that are off have been put back.
    async fn run_or_defer_fault(&self, seen: &mut Seen, operation: Operation) -> Result<(), Fault> {
        let is_rollback = matches!(operation, Operation::PutBack(_));
        if !is_rollback && self.with_history(&seen.key, |history| history.refusals.deferred_fault.is_some()) {
            return Ok(());
        }
        let may_defer = !is_rollback && !matches!(operation, Operation::Delete(_));
        match self.run(seen, operation).await {
            Err(fault) if may_defer && fault.severity == Severity::Stalled && !rollback::restored(seen).is_empty() => {
                self.learn(&seen.key, |refusals| {
                    refusals.deferred_fault = Some(fault);
                    refusals.blocked_services.clear();
                })
            }
            done => done,
        }
    }

    /// Takes an answer of Consul's as input for the next round, and not as a failure.
    fn learn(&self, key: &Key, update: impl FnOnce(&mut Refusals)) -> Result<(), Fault> {
        self.with_history(key, |history| update(&mut history.refusals));
        Ok(())
    }

    async fn run(&self, seen: &mut Seen, operation: Operation) -> Result<(), Fault> {
        let key = &seen.key.clone();
        let is_refusal = |fault: &Fault| matches!(fault.reason, Reason::ProtocolMismatch | Reason::ConsulRefused);
        match operation {
            Operation::Write(entry) => {
                if self.write(key, &entry).await.map_err(|fault| with_listener(fault, &entry))? {
                    self.store.clear_rollback(&key.name).await?;
                    // Only a read gives a new entry's `CreateIndex`. If it fails, a later round records the entry.
                    if let Ok(written) = self.cache.read(ENTRY_KIND, &Address::of(&entry)).await {
                        seen.current = written;
                        self.store.set_owned(&key.name, seen.owned_entries()).await?;
                    }
                }
                self.learn(key, |refusals| refusals.blocked_services.clear())
            }
            Operation::Check(entry) => self.cache.check(&entry).await,
            Operation::OfferProtocol(entry) => match self.write(key, &entry).await {
                Err(fault) if fault.reason == Reason::ProtocolMismatch => {
                    self.learn(key, |refusals| refusals.blocked_services.extend([seen.id_of(&entry)]))
                }
                written => written.map(drop),
            },
            Operation::SaveRollback(state) => self.store.set_rollback(&key.name, state).await,
            Operation::TakeOff(entry) | Operation::PutBack(entry) => self.cache.write(&entry).await.map(drop),
            Operation::SetProtocol(entry) => match self.write(key, &entry).await {
                Err(fault) if is_refusal(&fault) && !seen.stored.rollback.entries.is_empty() => {
                    self.learn(key, |refusals| refusals.protocol_fault = Some(explain_refusal(&fault)))
                }
                written => written.map(drop),
            },
            Operation::Delete(entry) => match self.cache.delete(&entry).await {
                Err(fault) if entry.kind == SERVICE_DEFAULTS && is_refusal(&fault) => {
                    tracing::info!("leaving the defaults, which are still needed: {}", fault.message());
                    self.learn(key, |refusals| refusals.needed_defaults.extend([entry_id(&entry)]))
                }
                deleted => deleted,
            },
        }
    }

    /// Returns whether the entry was written. A lost race needs no report: the next round reads what won.
    async fn write(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let is_written = self.cache.write(entry).await?;
        if is_written {
            let entry = format!("{} {}", entry.kind, Address::of(entry).identity());
            self.with_history(key, |history| history.flaps.record_write(entry, Instant::now()));
        }
        Ok(is_written)
    }

    /// Puts back any services that are off, takes the marks off the entries, and forgets the resource.
    pub(super) async fn orphan(&self, goal: &Goal<IngressSpec>) -> Result<(), Fault> {
        let name = &goal.key.name;
        self.leave_peers(&goal.key);
        if !self.store.get(name)?.rollback.entries.is_empty() {
            self.rewrite(goal, rollback::restored).await?;
        }
        self.rewrite(goal, Seen::orphaned_entries).await?;
        self.histories.lock().remove(name);
        self.store.clear_rollback(name).await?;
        self.store.set_owned(name, Vec::new()).await
    }

    async fn rewrite(&self, goal: &Goal<IngressSpec>, entries: fn(&Seen) -> Vec<ConfigEntry>) -> Result<(), Fault> {
        let seen = Box::pin(self.read(goal, Source::Consul, &Refusals::default())).await?;
        if let Some(shown) = seen.newer_message() {
            return Err(self.report_rewind(&goal.key, shown));
        }
        for entry in entries(&seen) {
            tokio::time::sleep(self.limit.reserve(1, Instant::now())).await;
            if !Box::pin(self.cache.write(&entry)).await? {
                return Err(Fault::passing(Reason::Contested, "the entry changed while it was being handed back"));
            }
        }
        Ok(())
    }
}

/// Explains defaults that Consul has refused although the service is off every gateway that was seen.
fn explain_refusal(fault: &Fault) -> Fault {
    // Only this reason stands for words about a listener.
    let (cause, hint) = if fault.reason == Reason::ProtocolMismatch {
        (
            "a gateway that the token cannot read, or that was just written, keeps the protocol from changing",
            "Give the token service:read on every gateway to see which, remove that obstacle, and run `pillion apply --force`",
        )
    } else {
        ("the protocol cannot change", "Remove what Consul's answer names, and run `pillion apply --force`")
    };
    Fault::stalled(fault.reason, format!("{cause}: {}", fault.message())).with_hint(hint)
}

/// Adds the listener to a mismatch, in which Consul names only the service and both protocols.
fn with_listener(fault: Fault, gateway: &ConfigEntry) -> Fault {
    let listeners = gateway.fields.get("Listeners").and_then(|all| decode::typed::<Vec<Listener>>(all).ok());
    let is_named = |route: &Route| fault.message().contains(&format!("service {:?} has", route.name.as_str()));
    match listeners.iter().flatten().find(|listener| listener.services.iter().any(is_named)) {
        Some(Listener { port, .. }) => {
            Fault::stalled(fault.reason, format!("on the listener on port {port}, {}", fault.message()))
        }
        None => fault,
    }
}

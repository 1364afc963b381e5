//! The invariants that hold at every moment. Each message has a serial number, which rises, and which shows in whatever
//! is made for it. So the ledger can see a resource go back.

use std::collections::{BTreeMap, BTreeSet};

use pillion_schemas::{State, Status};

use crate::trace::Trace;

#[derive(Default)]
struct Account {
    /// The world now has what the message with this serial asked for.
    shown: Option<u64>,
    ever_shown: BTreeSet<u64>,
    /// A status has said that the message with this serial is done, so the world must show no lower one.
    floor: u64,
}

pub(crate) struct Ledger {
    trace: Trace,
    /// Only resources whose keys start with one of these show their serial in the world.
    prefixes: &'static [&'static str],
    accounts: BTreeMap<String, Account>,
    /// What is absent leaves no mark, so until the next judgement it may come back from an older message.
    forgets_absent: bool,
    /// Nothing is left to tell an old message from a new one, until the next judgement.
    forgets_all: bool,
    pub(crate) changes: u64,
}

pub(crate) fn serial_of(status: &Status) -> Option<u64> {
    status.labels.get("serial")?.parse().ok()
}

impl Ledger {
    pub(crate) fn new(trace: Trace, prefixes: &'static [&'static str]) -> Self {
        Self { trace, prefixes, accounts: BTreeMap::new(), forgets_absent: false, forgets_all: false, changes: 0 }
    }

    pub(crate) fn shown(&self, key: &str) -> Option<u64> {
        self.accounts.get(key)?.shown
    }

    pub(crate) fn forget_absent(&mut self) {
        self.forgets_absent = true;
        self.accounts.values_mut().filter(|account| account.shown.is_none()).for_each(|account| account.floor = 0);
    }

    pub(crate) fn forget_all(&mut self) {
        self.forgets_all = true;
    }

    pub(crate) fn remember_again(&mut self) {
        (self.forgets_absent, self.forgets_all) = (false, false);
    }

    /// Takes all that the world now has, by the keys of its resources.
    pub(crate) fn show_only(&mut self, prefix: &str, all: &BTreeMap<String, u64>) {
        let known = self.accounts.keys().filter(|key| key.starts_with(prefix));
        for key in BTreeSet::from_iter(known.chain(all.keys()).cloned()) {
            self.show(&key, all.get(&key).copied());
        }
    }

    pub(crate) fn show(&mut self, key: &str, shown: Option<u64>) {
        let account = self.accounts.entry(key.into()).or_default();
        if std::mem::replace(&mut account.shown, shown) == shown {
            return;
        }
        self.changes += 1;
        let Some(serial) = shown else {
            self.trace.note(format_args!("world: {key} is removed"));
            account.floor = if self.forgets_absent || self.forgets_all { 0 } else { account.floor };
            return;
        };
        self.trace.note(format_args!("world: {key} is {serial}"));
        let floor = account.floor;
        self.trace.require(serial >= floor || self.forgets_all, || format!("{key} has gone back from {floor}"));
        account.floor = floor.min(serial);
        account.ever_shown.insert(serial);
    }

    pub(crate) fn check_status(&mut self, status: &Status) {
        let key = status.key();
        let Some(serial) = serial_of(status) else { return };
        if !self.prefixes.iter().any(|prefix| key.starts_with(prefix)) {
            return;
        }
        let account = self.accounts.entry(key.clone()).or_default();
        match status.state {
            State::Ready => {
                let was_shown = account.ever_shown.contains(&serial);
                self.trace.require(was_shown, || format!("{key} is `ready` with {serial}, which the world never had"));
                if account.shown == Some(serial) {
                    account.floor = serial;
                }
            }
            State::Deleted if !self.forgets_absent && !self.forgets_all => {
                let is_gone = account.shown.is_none_or(|shown| shown > serial);
                self.trace.require(is_gone, || format!("{key} is `deleted` with {serial}, and the world has it"));
                account.floor = account.floor.max(serial);
            }
            _ => {}
        }
    }
}

//! Remembers that ACLs are off or an entry is absent, because the agent logs an error each time that it says so.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// Nothing says when a gateway has gone. Forgetting costs only a line in the agent's log for each entry.
const MOST_ABSENT: usize = 1000;

#[derive(Default)]
pub(crate) struct NegativeCache(Mutex<State>);

#[derive(Default)]
struct State {
    acls_are_off: bool,
    /// The agent's last response gave this default ACL policy. Consul gives it from 1.9.
    default_policy: String,
    /// These config entries were not there when they were last asked for.
    absent: BTreeSet<String>,
}

impl NegativeCache {
    pub(crate) fn acls_are_off(&self) -> bool {
        self.0.lock().acls_are_off
    }

    pub(crate) fn note_acls_are_off(&self) {
        self.0.lock().acls_are_off = true;
    }

    /// Only a restart of the agent turns ACLs on. A denial, a lost connection or another default policy shows one.
    pub(crate) fn forget_acls_are_off(&self) {
        self.0.lock().acls_are_off = false;
    }

    pub(crate) fn note_default_policy(&self, policy: &str) {
        let mut state = self.0.lock();
        if state.default_policy != policy {
            state.default_policy = policy.into();
            state.acls_are_off = false;
        }
    }

    pub(crate) fn was_absent(&self, entry: &str) -> bool {
        self.0.lock().absent.contains(entry)
    }

    pub(crate) fn note_absent(&self, entry: String, is_absent: bool) {
        let absent = &mut self.0.lock().absent;
        if !is_absent {
            absent.remove(&entry);
        } else if absent.insert(entry) && absent.len() > MOST_ABSENT {
            absent.clear();
        }
    }
}

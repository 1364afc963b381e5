//! Answers that are remembered, because the agent logs an error each time that it gives them.

use std::collections::BTreeSet;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Known(Mutex<Facts>);

#[derive(Default)]
struct Facts {
    acls_are_off: bool,
    /// What the agent's last answer gave as its default ACL policy. It says so from 1.9.
    default_policy: String,
    /// Config entries that were not there when they were last asked for.
    absent: BTreeSet<String>,
}

impl Known {
    pub(crate) fn acls_are_off(&self) -> bool {
        self.0.lock().acls_are_off
    }

    pub(crate) fn note_acls_are_off(&self) {
        self.0.lock().acls_are_off = true;
    }

    /// Only a restart of the agent turns ACLs on. A denial, a lost connection or another default policy shows one.
    pub(crate) fn doubt_acls(&self) {
        self.0.lock().acls_are_off = false;
    }

    pub(crate) fn note_default_policy(&self, policy: &str) {
        let mut facts = self.0.lock();
        if facts.default_policy != policy {
            (facts.default_policy, facts.acls_are_off) = (policy.into(), false);
        }
    }

    pub(crate) fn was_absent(&self, entry: &str) -> bool {
        self.0.lock().absent.contains(entry)
    }

    pub(crate) fn note_absent(&self, entry: String, is_absent: bool) {
        let absent = &mut self.0.lock().absent;
        if is_absent {
            absent.insert(entry);
        } else {
            absent.remove(&entry);
        }
    }
}

//! What `/readyz` reports.

use std::collections::BTreeMap;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Health {
    starting: Mutex<Option<String>>,
    /// Each scope has the reason why it is not being served, or none.
    scopes: Mutex<BTreeMap<String, Option<String>>>,
}

impl Health {
    /// Returns whether this is a change.
    pub(crate) fn set_starting(&self, why: &str) -> bool {
        self.starting.lock().replace(why.into()).as_deref() != Some(why)
    }

    /// Returns whether this is a change.
    pub(crate) fn set(&self, scope: &str, problem: Option<String>) -> bool {
        self.scopes.lock().insert(scope.into(), problem.clone()) != Some(problem)
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let scopes = self.scopes.lock();
        if scopes.is_empty() {
            return Some(self.starting.lock().clone().unwrap_or_else(|| "starting".into()));
        }
        scopes.iter().find_map(|(scope, problem)| Some(format!("{scope}: {}", problem.as_ref()?)))
    }
}

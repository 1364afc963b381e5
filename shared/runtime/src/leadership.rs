//! Whether this replica may act now, by its own clock.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone)]
pub(crate) struct Leadership(Arc<Mutex<Term>>);

#[derive(Clone, Copy)]
pub(crate) enum Term {
    /// A node's service has no replicas.
    Unlimited,
    Standby,
    Until(Instant),
}

impl Leadership {
    pub(crate) fn new(term: Term) -> Self {
        Self(Arc::new(Mutex::new(term)))
    }

    pub(crate) fn set(&self, term: Term) {
        *self.0.lock() = term;
    }

    pub(crate) fn is_leader(&self) -> bool {
        match *self.0.lock() {
            Term::Unlimited => true,
            Term::Standby => false,
            Term::Until(end) => Instant::now() < end,
        }
    }
}

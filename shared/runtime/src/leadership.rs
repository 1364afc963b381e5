//! Whether this replica may act now, by its own clock.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

#[derive(Clone)]
pub(crate) struct Leadership {
    term: Arc<Mutex<Term>>,
    doubted_at: Arc<Mutex<Option<Instant>>>,
    changed: Arc<Notify>,
}

#[derive(Clone, Copy)]
pub(crate) enum Term {
    /// A node's service has no replicas.
    Unlimited,
    Standby,
    /// No standby takes over before this instant.
    Until(Instant),
}

impl Leadership {
    pub(crate) fn new(term: Term) -> Self {
        Self { term: Arc::new(Mutex::new(term)), doubted_at: Arc::default(), changed: Arc::default() }
    }

    pub(crate) fn set(&self, term: Term) {
        *self.term.lock() = term;
        self.changed.notify_waiters();
    }

    /// Ends the term, since another replica seems to be writing. NATS expires a lease early if its clock jumps ahead.
    pub(crate) fn doubt(&self) {
        let now = Instant::now();
        *self.doubted_at.lock() = Some(now);
        if let Term::Until(end) = &mut *self.term.lock() {
            *end = now;
        }
    }

    /// Starts a term, for a write of the lease that was `sent` then. One from before a doubt does not answer that.
    pub(crate) fn extend(&self, sent: Instant, end: Instant) {
        let is_answer = self.doubted_at.lock().is_none_or(|doubted_at| doubted_at <= sent);
        self.set(Term::Until(if is_answer { end } else { sent }));
    }

    /// If the term has run out, this waits for the renewal that tells whether another replica has taken over.
    pub(crate) async fn is_leader(&self) -> bool {
        loop {
            let changed = self.changed.notified();
            let term = *self.term.lock();
            match term {
                Term::Until(end) if Instant::now() >= end => changed.await,
                Term::Until(_) | Term::Unlimited => return true,
                Term::Standby => return false,
            }
        }
    }
}

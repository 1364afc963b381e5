//! The lease that picks the leader among a service's replicas.
//!
//! It only keeps replicas out of each other's way. A frozen holder can wake after its time, so
//! safety rests on conditional writes, and on their revisions as fencing tokens.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pillion_bus::{Bus, Calls, Error, Stored, Stream, Write};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::leadership::{Leadership, Term};
use crate::names;
use crate::store::{decode, encode};

const RENEW_RETRY: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Holder {
    instance: String,
    /// The holder had the records when NATS lost them, and writes them back itself.
    survivor: bool,
}

pub(crate) enum Acquisition {
    Won(HeldLease),
    Taken { by_a_survivor: bool },
    Wait,
}

/// Dropping a held lease ends the leadership.
pub(crate) struct HeldLease {
    leadership: Leadership,
    body: Bytes,
    revision: u64,
    period: Duration,
    /// The last successful write was sent at this instant. The server's count began no earlier.
    sent: Instant,
}

impl HeldLease {
    /// The term ends a tenth short of the server's period, for clocks that run at different speeds.
    fn end(&self) -> Instant {
        self.sent + self.period.mul_f64(0.9)
    }

    fn extend(&mut self, revision: u64, sent: Instant) {
        (self.revision, self.sent) = (revision, sent);
        self.leadership.set(Term::Until(self.end()));
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        self.leadership.set(Term::Standby);
    }
}

#[derive(Default)]
struct Observations {
    /// This replica began to serve in this incarnation of the state bucket.
    records_from: Option<u64>,
    /// A rival last held the lease at this revision.
    rival: Option<u64>,
    /// A rival whose lease NATS has lost may come back for it until this instant.
    reserved_until: Option<Instant>,
}

#[derive(Clone)]
pub(crate) struct Lease {
    bus: Bus,
    key: String,
    instance: Arc<str>,
    leadership: Leadership,
    observed: Arc<Mutex<Observations>>,
}

impl Lease {
    pub(crate) fn new(bus: Bus, key: String, instance: Arc<str>, leadership: Leadership) -> Self {
        Self { bus, key, instance, leadership, observed: Arc::default() }
    }

    pub(crate) async fn handovers(&self) -> Result<Calls, Error> {
        self.bus.listen(&names::handover(&self.key)).await
    }

    /// Tries once to take the lease.
    pub(crate) async fn acquire(&self) -> Result<Acquisition, Error> {
        let stored = match self.read().await {
            Err(Error::NoStream) => None,
            read => read?,
        };
        if let Some(Stored { revision, body: Some(body), .. }) = &stored
            && !self.is_mine(body)
        {
            let mut observed = self.observed.lock();
            (observed.rival, observed.reserved_until) = (Some(*revision), None);
            return Ok(Acquisition::Taken {
                by_a_survivor: decode::<Holder>(body).is_ok_and(|holder| holder.survivor),
            });
        }

        let bucket = self.bus.ensure(Stream::Leases).await?;
        let records = self.bus.ensure(Stream::State).await?.id;
        let survivor = {
            let mut observed = self.observed.lock();
            // The rival may not know yet that its lease is gone, and only it can write the records back.
            let known_to_nats = bucket.id..=bucket.last_sequence;
            if observed.rival.take().is_some_and(|revision| !known_to_nats.contains(&revision)) {
                observed.reserved_until = Some(Instant::now() + bucket.max_age);
            }
            if stored.is_none() && observed.reserved_until.is_some_and(|end| Instant::now() < end) {
                return Ok(Acquisition::Wait);
            }
            observed.records_from.is_some_and(|from| from != records)
        };

        let holder = Holder { instance: self.instance.to_string(), survivor };
        let body = Bytes::from(encode(&holder).map_err(|error| Error::Other(error.to_string()))?);
        let sent = Instant::now();
        let revision = match self.write(&body, stored.map_or(0, |stored| stored.revision)).await {
            Err(Error::Conflict) => return Ok(Acquisition::Wait),
            written => written?,
        };
        self.observed.lock().records_from.get_or_insert(records);
        let mut held = HeldLease { leadership: self.leadership.clone(), body, revision, period: bucket.max_age, sent };
        held.extend(revision, sent);
        Ok(Acquisition::Won(held))
    }

    /// Renews the lease until it is lost.
    pub(crate) async fn renew(&self, mut held: HeldLease) -> Result<Infallible, Error> {
        loop {
            tokio::time::sleep_until(held.sent + held.period / 5).await;
            let sent = Instant::now();
            match tokio::time::timeout_at(held.end(), self.write(&held.body, held.revision)).await {
                Ok(Ok(revision)) => held.extend(revision, sent),
                // This also happens when a renewal that timed out has landed. The next attempt finds out whose it is.
                Ok(Err(Error::Conflict | Error::NoStream)) => return Err(Error::Other("the lease has changed".into())),
                Ok(Err(denied @ Error::Denied(_))) => return Err(denied),
                Ok(Err(_)) if Instant::now() < held.end() => tokio::time::sleep(RENEW_RETRY).await,
                _ => return Err(Error::Other("the lease ran out before it could be renewed".into())),
            }
        }
    }

    /// Hands the lease over, if this process has it.
    pub(crate) async fn release(&self) {
        // A read can be stale, or overtaken by a renewal that was already on its way.
        for _ in 0..3 {
            let Ok(Some(Stored { revision, body: Some(body), .. })) = self.read().await else { return };
            if !self.is_mine(&body) {
                return;
            }
            if self
                .bus
                .put(Stream::Leases, &self.key, Write { expected: Some(revision), ..Write::default() })
                .await
                .is_ok()
            {
                return self.bus.nudge(&names::handover(&self.key)).await;
            }
        }
    }

    pub(crate) fn forget_records(&self) {
        self.observed.lock().records_from = None;
    }

    /// Writes the holder's own lease again. Its next renewal conflicts, so it starts a new term and loads anew.
    pub(crate) async fn make_holder_reload(&self) -> Result<(), Error> {
        if let Some(Stored { revision, body: Some(body), .. }) = self.read().await? {
            self.write(&body, revision).await?;
        }
        Ok(())
    }

    fn is_mine(&self, body: &[u8]) -> bool {
        decode::<Holder>(body).is_ok_and(|holder| *holder.instance == *self.instance)
    }

    async fn read(&self) -> Result<Option<Stored>, Error> {
        self.bus.read(Stream::Leases, &self.key).await
    }

    async fn write(&self, body: &Bytes, expected: u64) -> Result<u64, Error> {
        self.bus.write(Stream::Leases, &self.key, body.clone(), Some(expected)).await
    }
}

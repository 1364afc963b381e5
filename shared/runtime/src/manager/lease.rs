//! The lease that picks the active replica.
//!
//! It only keeps replicas out of each other's way. A frozen holder can wake after its time, so
//! safety rests on conditional writes, and on their revisions as fencing tokens.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pillion_bus::{Bus, Calls, Error, Stored, Stream};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::store::{decode, encode};
use crate::{Runtime, names};

const RENEW_RETRY: Duration = Duration::from_millis(500);

/// The right to act, as the holder's own clock sees it.
#[derive(Clone)]
pub(crate) struct Tenure(Arc<Mutex<Right>>);

enum Right {
    Unlimited,
    Vacant,
    Until(Instant),
}

impl Tenure {
    pub(super) fn unlimited() -> Self {
        Self(Arc::new(Mutex::new(Right::Unlimited)))
    }

    pub(super) fn vacant() -> Self {
        Self(Arc::new(Mutex::new(Right::Vacant)))
    }

    pub(crate) fn holds(&self) -> bool {
        match *self.0.lock() {
            Right::Unlimited => true,
            Right::Vacant => false,
            Right::Until(end) => Instant::now() < end,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Holder {
    instance: String,
    /// It held the records when NATS lost them, and writes them back itself.
    survivor: bool,
}

pub(super) enum Bid {
    Won(Grant),
    Taken { by_a_survivor: bool },
    Wait,
}

/// Dropping it ends the tenure.
pub(super) struct Grant {
    tenure: Tenure,
    body: Bytes,
    revision: u64,
    period: Duration,
    /// When the last successful write was sent. The server's count began no earlier.
    sent: Instant,
}

impl Grant {
    /// A tenth short of the server's period, for clocks that run at different speeds.
    fn end(&self) -> Instant {
        self.sent + self.period.mul_f64(0.9)
    }

    fn extend(&mut self, revision: u64, sent: Instant) {
        (self.revision, self.sent) = (revision, sent);
        *self.tenure.0.lock() = Right::Until(self.end());
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        *self.tenure.0.lock() = Right::Vacant;
    }
}

#[derive(Default)]
struct Memory {
    /// The life of the state bucket in which this replica began to serve.
    records_from: Option<u64>,
    /// The revision at which a rival last held the lease.
    rival: Option<u64>,
    /// Until when a rival whose lease NATS has lost may come back for it.
    reserved_until: Option<Instant>,
}

#[derive(Clone)]
pub(crate) struct Lease {
    bus: Bus,
    key: String,
    instance: Arc<str>,
    tenure: Tenure,
    memory: Arc<Mutex<Memory>>,
}

impl Lease {
    pub(super) fn new(host: &Runtime, scope: &str, tenure: Tenure) -> Self {
        let key = names::lease(host.name, scope);
        Self { bus: host.bus.clone(), key, instance: host.instance.clone(), tenure, memory: Arc::default() }
    }

    pub(super) async fn handovers(&self) -> Result<Calls, Error> {
        self.bus.listen(&names::handover(&self.key)).await
    }

    /// Tries once to take the lease.
    pub(super) async fn bid(&self) -> Result<Bid, Error> {
        let stored = match self.read().await {
            Err(Error::NoStream) => None,
            read => read?,
        };
        if let Some(Stored { revision, body: Some(body), .. }) = &stored
            && !self.is_mine(body)
        {
            let mut memory = self.memory.lock();
            (memory.rival, memory.reserved_until) = (Some(*revision), None);
            return Ok(Bid::Taken { by_a_survivor: decode::<Holder>(body).is_ok_and(|holder| holder.survivor) });
        }

        let bucket = self.bus.ensure(Stream::Leases).await?;
        let records = self.bus.ensure(Stream::State).await?.id;
        let survivor = {
            let mut memory = self.memory.lock();
            // The rival may not know yet that its lease is gone, and only it can write the records back.
            if memory.rival.take().is_some_and(|revision| !(bucket.id..=bucket.last_sequence).contains(&revision)) {
                memory.reserved_until = Some(Instant::now() + bucket.max_age);
            }
            if stored.is_none() && memory.reserved_until.is_some_and(|end| Instant::now() < end) {
                return Ok(Bid::Wait);
            }
            memory.records_from.is_some_and(|from| from != records)
        };

        let holder = Holder { instance: self.instance.to_string(), survivor };
        let body = Bytes::from(encode(&holder).map_err(|error| Error::Other(error.to_string()))?);
        let sent = Instant::now();
        let revision = match self.write(&body, stored.map_or(0, |stored| stored.revision)).await {
            Err(Error::Conflict) => return Ok(Bid::Wait),
            written => written?,
        };
        self.memory.lock().records_from.get_or_insert(records);
        let mut grant = Grant { tenure: self.tenure.clone(), body, revision, period: bucket.max_age, sent };
        grant.extend(revision, sent);
        Ok(Bid::Won(grant))
    }

    /// Renews the lease until it is lost.
    pub(super) async fn keep(&self, mut grant: Grant) -> Result<Infallible, Error> {
        loop {
            tokio::time::sleep_until(grant.sent + grant.period / 5).await;
            let sent = Instant::now();
            match tokio::time::timeout_at(grant.end(), self.write(&grant.body, grant.revision)).await {
                Ok(Ok(revision)) => grant.extend(revision, sent),
                // Also when a renewal that timed out has landed. The next bid finds out whose it is.
                Ok(Err(Error::Conflict | Error::NoStream)) => return Err(Error::Other("the lease has changed".into())),
                Ok(Err(denied @ Error::Denied(_))) => return Err(denied),
                Ok(Err(_)) if Instant::now() < grant.end() => tokio::time::sleep(RENEW_RETRY).await,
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
            if self.bus.erase(Stream::Leases, &self.key, revision).await.is_ok() {
                return self.bus.nudge(&names::handover(&self.key)).await;
            }
        }
    }

    pub(super) fn forget_the_records(&self) {
        self.memory.lock().records_from = None;
    }

    /// Writes the holder's own lease again. Its next renewal conflicts, so it starts a new term and loads anew.
    pub(super) async fn make_holder_reload(&self) -> Result<(), Error> {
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

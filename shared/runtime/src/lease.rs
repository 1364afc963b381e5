//! The lease that picks the leader among a service's replicas.
//!
//! It only keeps replicas out of each other's way. A frozen holder can wake after its time, so
//! safety rests on conditional writes, and on their revisions as fencing tokens.
//!
//! A lease that is not renewed expires in NATS. A standby takes it sooner if the holder has also lost its connection, as
//! a killed process does at once. A holder that is only slow stays connected, and so keeps the lease.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use pillion_bus::{Bus, Calls, Error, Stored, Stream, Write};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::leadership::{Leadership, Term};
use crate::names;
use crate::store::{decode, encode};

const RENEW_INTERVAL: Duration = Duration::from_secs(1);
const RENEW_RETRY: Duration = Duration::from_millis(500);
/// A holder acts for no longer than this after a renewal, so after that a standby may replace one that is gone.
const TERM: Duration = Duration::from_secs(3);
/// NATS says at once if nobody listens. A holder that does listen never answers.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
struct Holder {
    instance: String,
    /// The holder had the records when NATS lost them, and writes them back itself.
    survivor: bool,
    /// The holder keeps to [`TERM`], and listens for probes. One of the first release does neither.
    #[serde(default)]
    probed: bool,
    /// NATS has lost records, and the leader whose term began at this time has written them back.
    #[serde(default)]
    restored: Option<SystemTime>,
}

pub(crate) enum Acquisition {
    Won(HeldLease),
    /// The holder knows better if all that this replica remembers has been written back, or is outdated.
    Taken {
        knows_better: bool,
    },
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
    /// A period ends a tenth short here, for clocks that run at different speeds.
    fn end_of(&self, period: Duration) -> Instant {
        self.sent + period.mul_f64(0.9)
    }

    fn extend(&mut self, revision: u64, sent: Instant) {
        (self.revision, self.sent) = (revision, sent);
        self.leadership.extend(sent, self.end_of(TERM.min(self.period)));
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
    /// Its last term began at this time, by NATS's clock, and its last write of the lease had this revision.
    term_began: Option<SystemTime>,
    own_revision: u64,
    /// This is the newest [`Holder::restored`] that is known.
    restored: Option<SystemTime>,
    /// A rival last held the lease at this revision.
    rival: Option<u64>,
    /// On this connection, the lease was first seen with this revision at this instant.
    unchanged_since: Option<(u64, Instant)>,
    /// A rival whose lease NATS has lost may come back for it until this instant.
    reserved_until: Option<Instant>,
}

impl Observations {
    /// Returns whether the rival knows better. A former leader that was cut off has only an old copy of the records,
    /// and must not write that over what a later leader has written back.
    fn note_rival(&mut self, revision: u64, holder: Option<&Holder>) -> bool {
        (self.rival, self.reserved_until) = (Some(revision), None);
        let Some(holder) = holder else { return false };
        self.restored = self.restored.max(holder.restored);
        match holder.restored {
            Some(_) => holder.restored >= self.term_began,
            None => holder.survivor,
        }
    }

    fn note_write_back(&mut self) {
        self.restored = self.restored.max(self.term_began);
    }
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

    /// Shows standbys that this process is connected, for as long as the result is polled.
    pub(crate) async fn listen_for_probes(&self) -> Result<impl Future<Output = Infallible> + use<>, Error> {
        let mut probes = self.bus.listen(&names::probe(&self.key, &self.instance)).await?;
        Ok(async move {
            loop {
                probes.next().await;
            }
        })
    }

    /// After a break, the holder gets a whole term to find its way back too.
    pub(crate) fn note_new_connection(&self) {
        self.observed.lock().unchanged_since = None;
    }

    /// Says whether the holder has stopped acting, and is not connected.
    async fn is_abandoned(&self, revision: u64, holder: &Holder) -> bool {
        let seen_at = {
            let seen = &mut self.observed.lock().unchanged_since;
            seen.take_if(|(known, _)| *known != revision);
            seen.get_or_insert((revision, Instant::now())).1
        };
        let probe = async || self.bus.call::<()>(&names::probe(&self.key, &holder.instance), &(), PROBE_TIMEOUT).await;
        holder.probed && seen_at.elapsed() >= TERM && matches!(probe().await, Err(Error::NoResponders))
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
            let holder = decode::<Holder>(body).ok();
            let knows_better = self.observed.lock().note_rival(*revision, holder.as_ref());
            match holder {
                Some(holder) if self.is_abandoned(*revision, &holder).await => {}
                _ => return Ok(Acquisition::Taken { knows_better }),
            }
        }

        let bucket = self.bus.ensure(Stream::Leases).await?;
        let records = self.bus.ensure(Stream::State).await?.id;
        let (survivor, restored) = {
            let mut observed = self.observed.lock();
            // The rival may not know yet that its lease is gone, and only it can write the records back.
            let known_to_nats = bucket.id..=bucket.last_sequence;
            let was_overdue = observed.unchanged_since.is_some_and(|(_, since)| since.elapsed() >= TERM);
            match observed.rival.take() {
                Some(revision) if !known_to_nats.contains(&revision) => {
                    observed.reserved_until = Some(Instant::now() + bucket.max_age)
                }
                // NATS expires a lease early if its clock jumps ahead, and the rival's term has yet to run out.
                Some(_) if !was_overdue => observed.reserved_until = Some(Instant::now() + TERM),
                _ => {}
            }
            if stored.is_none() && observed.reserved_until.is_some_and(|end| Instant::now() < end) {
                return Ok(Acquisition::Wait);
            }
            let survivor = observed.records_from.is_some_and(|from| from != records);
            if survivor || bucket.last_sequence < observed.own_revision {
                observed.note_write_back();
            }
            (survivor, observed.restored)
        };

        let holder = Holder { instance: self.instance.to_string(), survivor, probed: true, restored };
        let body = Bytes::from(encode(&holder).map_err(|error| Error::Other(error.to_string()))?);
        let sent = Instant::now();
        let revision = match self.write(&body, stored.map_or(0, |stored| stored.revision)).await {
            Err(Error::Conflict) => return Ok(Acquisition::Wait),
            written => written?,
        };
        {
            let mut observed = self.observed.lock();
            observed.records_from.get_or_insert(records);
            (observed.term_began, observed.own_revision) = (Some(bucket.now), revision);
        }
        let mut held = HeldLease { leadership: self.leadership.clone(), body, revision, period: bucket.max_age, sent };
        held.extend(revision, sent);
        Ok(Acquisition::Won(held))
    }

    /// Renews the lease until it is lost.
    pub(crate) async fn renew(&self, mut held: HeldLease) -> Result<Infallible, Error> {
        loop {
            tokio::time::sleep_until(held.sent + RENEW_INTERVAL).await;
            let (sent, expiry) = (Instant::now(), held.end_of(held.period));
            match tokio::time::timeout_at(expiry, self.write(&held.body, held.revision)).await {
                Ok(Ok(revision)) => {
                    self.observed.lock().own_revision = revision;
                    held.extend(revision, sent);
                }
                // This also happens when a renewal that timed out has landed. The next attempt finds out whose it is.
                Ok(Err(Error::Conflict | Error::NoStream)) => return Err(Error::Other("the lease has changed".into())),
                Ok(Err(denied @ Error::Denied(_))) => return Err(denied),
                Ok(Err(_)) if Instant::now() < expiry => tokio::time::sleep(RENEW_RETRY).await,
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
        let mut observed = self.observed.lock();
        (observed.records_from, observed.term_began) = (None, None);
    }

    /// Writes the holder's own lease again. Its next renewal conflicts, so it starts a new term and loads anew.
    pub(crate) async fn make_holder_reload(&self) -> Result<(), Error> {
        self.observed.lock().note_write_back();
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

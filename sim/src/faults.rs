//! What goes wrong. A fault lasts until another of its kind ends it, or until all are healed, so they pile up.

use std::time::Duration;

use fastrand::Rng;
use pillion_bus::Stream;
use pillion_bus::fake::{Backup, Link};
use tokio::time::{Instant, sleep};

use crate::pause;
use crate::site::Site;

#[derive(Clone, Copy, Debug)]
enum OfReplica {
    Kill,
    Restart,
    Pause,
    Disconnect,
    HalfOpen,
    Reconnect,
    LoseAnswers,
    DelayWrites,
    ReadStale,
}

#[derive(Clone, Copy, Debug)]
enum OfSite {
    RestartNats,
    Rewind,
    LoseAllData,
    FillDisk,
    DamageRecord,
    ShiftClock,
    StopWorld,
}

pub(crate) struct Faults {
    rng: Rng,
    /// These were taken since NATS last lost something. An older copy can hold messages that look newer than any since.
    copies: Vec<Backup>,
}

impl Faults {
    pub(crate) fn new(rng: Rng) -> Self {
        Self { rng, copies: Vec::new() }
    }

    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())].clone()
    }

    pub(crate) async fn strike(&mut self, site: &mut Site) {
        use {OfReplica::*, OfSite::*};
        self.copies.push(site.server.backup());
        if self.rng.u8(..3) == 0 {
            let fault =
                self.pick(&[RestartNats, Rewind, Rewind, LoseAllData, FillDisk, DamageRecord, ShiftClock, StopWorld]);
            site.trace.note(format_args!("FAULT {fault:?}"));
            return self.strike_site(site, fault).await;
        }
        let all = [Kill, Restart, Restart, Pause, Disconnect, HalfOpen, Reconnect, LoseAnswers, DelayWrites, ReadStale];
        let (fault, replica) = (self.pick(&all), self.rng.usize(..site.replicas.len()));
        site.trace.note(format_args!("FAULT {fault:?} {}", Site::name_of(replica)));
        self.strike_replica(site, replica, fault);
    }

    fn strike_replica(&mut self, site: &mut Site, replica: usize, fault: OfReplica) {
        let Some(connection) = site.replicas[replica].as_ref().map(|running| running.connection.clone()) else {
            return site.start_replica(replica);
        };
        match fault {
            OfReplica::Kill => site.replicas[replica] = None,
            OfReplica::Restart => site.start_replica(replica),
            OfReplica::Pause => connection.link().held_until = Some(Instant::now() + 2 * pause(&mut self.rng)),
            OfReplica::Disconnect => connection.disconnect(),
            OfReplica::HalfOpen => connection.link().is_half_open = true,
            OfReplica::Reconnect => {
                connection.link().is_half_open = false;
                connection.reconnect();
            }
            OfReplica::LoseAnswers => connection.link().lost_answers = self.rng.u32(1..6),
            OfReplica::DelayWrites => connection.link().late_writes = self.rng.u32(1..4),
            OfReplica::ReadStale => connection.link().stale = Some(self.pick(&self.copies.clone())),
        }
    }

    async fn strike_site(&mut self, site: &mut Site, fault: OfSite) {
        match fault {
            OfSite::RestartNats => self.restart_nats(site, site.server.backup()).await,
            OfSite::Rewind | OfSite::LoseAllData => {
                let copies = std::mem::take(&mut self.copies);
                let data = if matches!(fault, OfSite::Rewind) { self.pick(&copies) } else { Backup::default() };
                site.world.lock().note_loss();
                self.restart_nats(site, data).await;
            }
            OfSite::FillDisk => site.server.set_full(self.rng.u8(..4) > 0),
            OfSite::DamageRecord => {
                let records = site.server.contents(Stream::State);
                let Some(record) = self.rng.choice(records) else { return };
                let Some(body) = record.body.filter(|body| !body.is_empty()) else { return };
                let mut bytes = body.to_vec();
                bytes[self.rng.usize(..body.len())] ^= 1;
                site.trace.note(format_args!("{} is damaged", record.key));
                site.world.lock().note_loss();
                site.server.damage(Stream::State, &record.key, bytes.into());
            }
            OfSite::ShiftClock => site.server.set_clock(site.server.now() + Duration::from_secs(self.rng.u64(..3600))),
            OfSite::StopWorld => site.world.lock().is_down = self.rng.u8(..4) > 0,
        }
    }

    /// Each replica comes back in its own time.
    async fn restart_nats(&mut self, site: &Site, data: Backup) {
        let mut connections = Vec::from_iter(site.replicas.iter().flatten().map(|replica| &replica.connection));
        for connection in &connections {
            connection.link().stale = None;
            connection.disconnect();
        }
        site.server.restore(data);
        self.rng.shuffle(&mut connections);
        for connection in connections {
            sleep(Duration::from_millis(self.rng.u64(1..200))).await;
            connection.reconnect();
        }
    }

    pub(crate) fn heal_all(&mut self, site: &mut Site) {
        site.trace.note("all faults end");
        site.server.set_full(false);
        site.world.lock().is_down = false;
        for replica in 0..site.replicas.len() {
            let Some(running) = &site.replicas[replica] else {
                site.start_replica(replica);
                continue;
            };
            let before = std::mem::take(&mut *running.connection.link());
            *running.connection.link() =
                Link { latency: before.latency, held_until: before.held_until, ..Link::default() };
            if before.is_half_open || running.connection.bus().problem().is_some() {
                running.connection.reconnect();
            }
        }
    }
}

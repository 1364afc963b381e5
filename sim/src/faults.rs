//! What goes wrong. A fault lasts until another of its kind ends it, or until all are healed, so they pile up.

use std::fs;
use std::time::Duration;

use fastrand::Rng;
use pillion_bus::Stream;
use pillion_bus::fake::{Backup, Link};
use pillion_sys::simulated_disk;
use tokio::time::{Instant, sleep};

use crate::pause;
use crate::scenarios::Loss;
use crate::site::{Running, Site};

#[derive(Clone, Copy, Debug)]
enum OfProcess {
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
enum OfNode {
    FillStateDirectory,
    DamageStateFile,
    Reboot,
}

#[derive(Clone, Copy, Debug)]
enum OfNats {
    RestartNats,
    Rewind,
    LoseAllData,
    FillDisk,
    DamageRecord,
    ClockAhead,
    ClockBack,
}

pub(crate) struct Faults {
    rng: Rng,
    /// These were taken since NATS last lost something. An older copy can hold messages that look newer than any since.
    copies: Vec<Backup>,
    /// NATS's clock is this far behind the latest time that it has shown.
    clock_is_back_by: Duration,
    has_ever_lost_messages: bool,
    round: Round,
}

/// What has happened since the faults were last healed.
#[derive(Default)]
struct Round {
    has_lost_messages: bool,
    has_damaged_a_record: bool,
    has_damaged_a_node: bool,
}

impl Faults {
    pub(crate) fn new(rng: Rng) -> Self {
        let (copies, clock_is_back_by, has_ever_lost_messages, round) = Default::default();
        Self { rng, copies, clock_is_back_by, has_ever_lost_messages, round }
    }

    /// A mark from before a rewind may have a higher sequence than a new message. Only the clock then tells their order.
    pub(crate) fn may_have_lost_the_order(&self) -> bool {
        self.has_ever_lost_messages && !self.clock_is_back_by.is_zero()
    }

    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())].clone()
    }

    pub(crate) async fn strike(&mut self, site: &mut Site) {
        use {OfNats::*, OfNode::*, OfProcess::*};
        self.copies.push(site.server.backup());
        let index = self.rng.usize(..site.running.len());
        let (process, trace) = (site.scenario.processes()[index], site.stage.trace.clone());
        let may_lose_both = site.scenario.may_lose_both_sides();
        match self.rng.u8(..10) {
            0..3 => {
                let all =
                    [RestartNats, Rewind, Rewind, Rewind, LoseAllData, FillDisk, DamageRecord, ClockAhead, ClockBack];
                let fault = match self.pick(&all) {
                    // If both the sequence and the clock go back, nothing can put messages in order.
                    Rewind | LoseAllData if !self.clock_is_back_by.is_zero() => RestartNats,
                    Rewind | LoseAllData | DamageRecord if !may_lose_both && self.round.has_damaged_a_node => {
                        RestartNats
                    }
                    ClockBack if self.round.has_lost_messages => ClockAhead,
                    // A jump ahead ends a lease early, and the two leaders would have only that clock to go by.
                    ClockAhead if !self.clock_is_back_by.is_zero() => RestartNats,
                    fault => fault,
                };
                trace.note(format_args!("FAULT {fault:?}"));
                self.strike_nats(site, fault).await;
            }
            3 => site.scenario.strike(&mut self.rng),
            4 | 5 if process.is_on_a_node() => {
                let fault = match self.pick(&[FillStateDirectory, DamageStateFile, Reboot]) {
                    DamageStateFile
                        if !may_lose_both && (self.round.has_lost_messages || self.round.has_damaged_a_record) =>
                    {
                        Reboot
                    }
                    fault => fault,
                };
                trace.note(format_args!("FAULT {fault:?} {process}"));
                self.strike_node(site, index, fault);
            }
            _ => {
                let all = [
                    Kill,
                    Restart,
                    Restart,
                    Pause,
                    Disconnect,
                    HalfOpen,
                    Reconnect,
                    LoseAnswers,
                    DelayWrites,
                    ReadStale,
                ];
                let fault = if site.running[index].is_some() { self.pick(&all) } else { Restart };
                trace.note(format_args!("FAULT {fault:?} {process}"));
                self.strike_process(site, index, fault);
            }
        }
    }

    fn strike_process(&mut self, site: &mut Site, index: usize, fault: OfProcess) {
        let Some(connection) = site.running[index].as_ref().map(|running| running.connection.clone()) else {
            return site.start_process(index);
        };
        match fault {
            OfProcess::Kill => site.running[index] = None,
            OfProcess::Restart => site.start_process(index),
            OfProcess::Pause => connection.link().held_until = Some(Instant::now() + 2 * pause(&mut self.rng)),
            OfProcess::Disconnect => connection.disconnect(),
            OfProcess::HalfOpen => connection.link().is_half_open = true,
            OfProcess::Reconnect => {
                connection.link().is_half_open = false;
                connection.reconnect();
            }
            OfProcess::LoseAnswers => connection.link().lost_answers = self.rng.u32(1..6),
            OfProcess::DelayWrites => connection.link().late_writes = self.rng.u32(1..4),
            OfProcess::ReadStale => connection.link().stale = Some(self.pick(&self.copies.clone())),
        }
    }

    fn strike_node(&mut self, site: &mut Site, index: usize, fault: OfNode) {
        let process = site.scenario.processes()[index];
        let directory = site.stage.state_directory(process);
        match fault {
            OfNode::FillStateDirectory => simulated_disk::set_full(&directory, self.rng.u8(..4) > 0),
            OfNode::DamageStateFile => {
                let records = fs::read_dir(directory.join(process.service).join("records")).into_iter().flatten();
                let mut records = Vec::from_iter(records.flatten().map(|record| record.path()));
                records.sort();
                let Some(path) = self.rng.choice(records) else { return };
                let bytes = self.flip_a_bit(&fs::read(&path).expect("a record can be read"));
                fs::write(&path, bytes).expect("a record can be written");
                site.stage.trace.note(format_args!("{} is damaged", path.file_name().unwrap_or_default().display()));
                self.round.has_damaged_a_node = true;
                site.scenario.note_loss(Loss::NodeRecord);
                // A service reads its files only when it starts.
                site.start_process(index);
            }
            OfNode::Reboot => {
                let on_the_node = |index: &usize| site.scenario.processes()[*index].place == process.place;
                let indexes = Vec::from_iter((0..site.running.len()).filter(on_the_node));
                site.scenario.reboot(process.place);
                indexes.into_iter().for_each(|index| site.start_process(index));
            }
        }
    }

    /// Where the bit is does not depend on the length, since a record may name the machine or a directory.
    fn flip_a_bit(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        let at = (self.rng.f64() * bytes.len() as f64) as usize;
        bytes[at] ^= 1;
        bytes
    }

    async fn strike_nats(&mut self, site: &mut Site, fault: OfNats) {
        let up_to_an_hour = Duration::from_secs(self.rng.u64(1..3600));
        match fault {
            OfNats::RestartNats => self.restart_nats(site, site.server.backup()).await,
            OfNats::Rewind | OfNats::LoseAllData => {
                let copies = std::mem::take(&mut self.copies);
                let data = if matches!(fault, OfNats::Rewind) { self.pick(&copies) } else { Backup::default() };
                (self.round.has_lost_messages, self.has_ever_lost_messages) = (true, true);
                site.scenario.note_loss(Loss::Messages);
                self.restart_nats(site, data).await;
            }
            OfNats::FillDisk => site.server.set_full(self.rng.u8(..4) > 0),
            OfNats::DamageRecord => {
                let records = site.server.contents(Stream::State);
                let Some(record) = self.rng.choice(records) else { return };
                let Some(body) = record.body.filter(|body| !body.is_empty()) else { return };
                site.stage.trace.note(format_args!("{} is damaged", record.key));
                self.round.has_damaged_a_record = true;
                site.scenario.note_loss(Loss::ClusterRecord);
                site.server.damage(Stream::State, &record.key, self.flip_a_bit(&body).into());
            }
            OfNats::ClockAhead => {
                site.server.set_clock(site.server.now() + up_to_an_hour);
                // A replica that starts now has not seen the lease that has just expired, and would lead beside its holder.
                sleep(Duration::from_secs(3)).await;
            }
            OfNats::ClockBack => {
                self.clock_is_back_by += up_to_an_hour;
                site.server.set_clock(site.server.now() - up_to_an_hour);
            }
        }
    }

    /// Each process comes back in its own time.
    async fn restart_nats(&mut self, site: &Site, data: Backup) {
        let mut connections = Vec::from_iter(site.running.iter().flatten().map(|running| &running.connection));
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

    /// Returns once no process is paused any more.
    pub(crate) async fn heal_all(&mut self, site: &mut Site) {
        site.stage.trace.note("all faults end");
        site.server.set_full(false);
        site.scenario.heal();
        for process in site.scenario.processes() {
            simulated_disk::set_full(&site.stage.state_directory(*process), false);
        }
        self.round = Round::default();
        if !self.clock_is_back_by.is_zero() {
            site.server.set_clock(site.server.now() + std::mem::take(&mut self.clock_is_back_by));
            self.copies.clear();
            self.restart_nats(site, site.server.backup()).await;
        }
        // By then a process that started on a full disk has exited.
        sleep(Duration::from_millis(10)).await;
        for index in 0..site.running.len() {
            match &site.running[index] {
                Some(running) if !running.has_exited() => heal_link(running),
                _ => site.start_process(index),
            }
        }
        for running in site.running.iter().flatten() {
            running.connection.until_released().await;
        }
    }
}

fn heal_link(Running { connection, .. }: &Running) {
    let before = std::mem::take(&mut *connection.link());
    *connection.link() = Link { latency: before.latency, held_until: before.held_until, ..Link::default() };
    if before.is_half_open || connection.bus().problem().is_some() {
        connection.reconnect();
    }
}

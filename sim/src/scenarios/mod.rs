//! A scenario is a few services, the world that they act on, and the resources that the publisher changes.

mod entries;
mod keeper;
mod nodes;
mod rollouts;
mod volumes;

use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use clap::{Command, FromArgMatches};
use fastrand::Rng;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use pillion_bus::Bus;
use pillion_bus::fake::FakeClient;
use pillion_runtime::Runtime;
use pillion_schemas::{State, Status};
use serde_json::Value;

use crate::ledger::Ledger;
use crate::publisher::Messages;
use crate::trace::Trace;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum ScenarioName {
    Rollouts,
    Entries,
    Nodes,
    Volumes,
}

impl ScenarioName {
    pub(crate) fn set_up(self, stage: Stage) -> Rc<dyn Scenario> {
        match self {
            Self::Rollouts => Rc::new(rollouts::Rollouts::new(stage)),
            Self::Entries => Rc::new(entries::Entries::new(stage)),
            Self::Nodes => Rc::new(nodes::Nodes::new(stage)),
            Self::Volumes => Rc::new(volumes::Volumes::new(stage)),
        }
    }

    pub(crate) fn keys_in_ledger(self) -> &'static [&'static str] {
        match self {
            Self::Rollouts => &[keeper::DIRECT],
            Self::Entries => &["entry.", "ingress."],
            Self::Nodes => &["proxy."],
            Self::Volumes => &[],
        }
    }
}

/// What every scenario is given.
#[derive(Clone)]
pub(crate) struct Stage {
    /// This link to the bus has no faults.
    pub(crate) bus: Bus,
    pub(crate) trace: Trace,
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    pub(crate) directory: PathBuf,
}

impl Stage {
    pub(crate) fn state_directory(&self, process: Process) -> PathBuf {
        self.directory.join(process.to_string())
    }

    /// Reads a service's flags. One on a node is also given its node and its state directory.
    fn flags<A: clap::Args + FromArgMatches>(&self, process: Process, flags: &str) -> A {
        let mut line = format!("{} {flags}", process.service);
        if process.is_on_a_node() {
            line += &format!(" --node {} --state-dir {}", process.place, self.state_directory(process).display());
        }
        let matches = A::augment_args(Command::new("")).get_matches_from(line.split_whitespace());
        A::from_arg_matches(&matches).expect("the flags are the service's own")
    }

    /// Says whether the status and the world are as the last message of `key` asks, for a resource in the ledger.
    fn is_as_last_sent(&self, key: &str, status: &Status, last: &Messages) -> bool {
        let wanted = last[key].spec.as_ref().map(|_| last[key].serial);
        let state = if wanted.is_some() { State::Ready } else { State::Deleted };
        status.state == state && self.ledger.lock().shown(key) == wanted
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Process {
    pub(crate) service: &'static str,
    /// This is a node's name, or a replica's number.
    pub(crate) place: &'static str,
}

impl Process {
    const fn new(service: &'static str, place: &'static str) -> Self {
        Self { service, place }
    }

    pub(crate) fn is_on_a_node(self) -> bool {
        self.place.starts_with('n')
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.service, self.place)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    /// NATS has gone back in time, or has lost all its data.
    Messages,
    ClusterRecord,
    NodeRecord,
}

/// Each is a key with its new spec, or with `None` for a tombstone.
pub(crate) type Changes = Vec<(String, Option<Value>)>;
pub(crate) type Serving = LocalBoxFuture<'static, anyhow::Result<()>>;

pub(crate) trait Scenario {
    fn processes(&self) -> &'static [Process];
    fn serve(&self, process: Process, runtime: Runtime, connection: Arc<FakeClient>) -> Serving;

    /// Chooses the next messages, which are sent in any order. With those before, they must make a set that can be met.
    fn change(&self, serial: u64, last: &Messages, rng: &mut Rng) -> Changes;

    /// Makes a fault in the world, and notes it in the trace.
    fn strike(&self, rng: &mut Rng);
    fn reboot(&self, _node: &str) {}
    fn heal(&self);
    /// Says whether a node's records and those in NATS may be lost together.
    fn may_lose_both_sides(&self) -> bool {
        true
    }
    /// Relaxes the invariants as far as the manual's limits say that this loss requires.
    fn note_loss(&self, loss: Loss);

    /// Does by hand what the manual's limits leave to an operator. `stream` is the id of the stream of desired messages.
    fn tidy_up(&self, _last: &Messages, _stream: u64) {}

    /// Says whether this status may ask for a message again, although NATS has it.
    fn may_ask_again(&self, _status: &Status) -> bool {
        false
    }

    fn note_status(&self, _status: &Status) {}
    /// Judges the status of the last message of `key`, and the world, once all should have come to rest.
    fn is_met(&self, key: &str, status: &Status, last: &Messages) -> bool;
    /// Counts the calls that could change the world.
    fn writes(&self) -> u64;
}

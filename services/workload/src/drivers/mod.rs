//! Running tasks. They outlive the runner, which finds them again by name.

mod bundle;
mod docker;
mod exec;
mod holder;
mod shim;
mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::Driver;
use serde::{Deserialize, Serialize};

pub(crate) use docker::Engine;
pub(crate) use exec::logs as exec_logs;
pub use shim::run_as_shim;
pub(crate) use trial::Trial;

use crate::group::{Group, Home};
use crate::launch::Launch;
use crate::settings::Settings;

/// The container that holds a group's network. No task can have this name.
pub(crate) const HOLDER: &str = "_network";
/// The container in which an image is looked at.
const TRIAL: &str = "_trial";
/// Of each of a task's two log files.
const LOG_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Instance {
    pub(crate) driver: Driver,
    pub(crate) signature: String,
    pub(crate) state: State,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum State {
    Created,
    /// With its address on Docker's own bridge.
    Running(Option<IpAddr>),
    Ended(Exit),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Exit {
    /// 128 and more for a signal.
    pub(crate) code: Option<i64>,
    pub(crate) is_out_of_memory: bool,
}

/// How a command inside a task ended.
pub(crate) struct Ran {
    /// With none, it was killed for taking too long.
    pub(crate) code: Option<i64>,
    pub(crate) output: Tail,
}

/// The last 4 KiB.
#[derive(Default)]
pub(crate) struct Tail(pub(crate) Vec<u8>);

impl Tail {
    fn push(&mut self, more: &[u8]) {
        self.0.extend(more);
        self.0.drain(..self.0.len().saturating_sub(4096));
    }
}

pub(crate) struct Drivers {
    pub(crate) engine: Engine,
    runc: exec::Runc,
}

impl Drivers {
    pub(crate) fn new(settings: &Settings, home: &Home) -> Self {
        Self {
            engine: Engine::new(settings.docker.clone()),
            runc: exec::Runc { settings: settings.exec.clone(), root: home.path.join("runc") },
        }
    }

    /// By task.
    pub(crate) async fn list(
        &self,
        group: &Group,
        drivers: &BTreeSet<Driver>,
    ) -> Result<BTreeMap<String, Instance>, Fault> {
        let mut all = exec::list(group).await?;
        if drivers.contains(&Driver::Docker) {
            all.extend(self.engine.list(group).await?);
        }
        Ok(all)
    }

    /// Fails if such a task is sure not to start. Nothing is run.
    pub(crate) async fn try_out(&self, group: &Group, driver: Driver, trial: &Trial<'_>) -> Result<(), Fault> {
        match driver {
            Driver::Docker => self.engine.try_out(group, trial).await,
            Driver::Exec => self.runc.try_out(trial).await,
        }
    }

    /// With `exists`, there is one already, which was made for this launch and is not running.
    pub(crate) async fn start(&self, group: &Group, launch: &Launch, exists: bool) -> Result<(), Fault> {
        match launch.driver {
            Driver::Docker => self.engine.start(group, launch, exists).await,
            Driver::Exec => self.runc.start(group, launch).await,
        }
    }

    /// Returns only once it has exited. One that is gone is no error.
    pub(crate) async fn remove(
        &self,
        group: &Group,
        task: &str,
        driver: Driver,
        patience: Duration,
    ) -> Result<(), Fault> {
        match driver {
            Driver::Docker => self.engine.remove(&group.container(task), patience).await,
            Driver::Exec => self.runc.remove(group, task, patience).await,
        }
    }

    /// Returns when the task has ended, or that can no longer be told.
    pub(crate) async fn wait(&self, group: &Group, task: &str, driver: Driver) {
        match driver {
            Driver::Docker => self.engine.wait(&group.container(task)).await,
            Driver::Exec => exec::watch(group, task).await,
        }
    }

    pub(crate) async fn run_inside(
        &self,
        group: &Group,
        task: &str,
        driver: Driver,
        command: &[String],
        timeout: Duration,
    ) -> Result<Ran, Fault> {
        match driver {
            Driver::Docker => self.engine.run_inside(&group.container(task), command, timeout).await,
            Driver::Exec => self.runc.run_inside(group, task, command, timeout).await,
        }
    }
}

/// Ends a command that runs inside a task, with its children. A runtime gives it a session of its own.
/// `mark` must be in the name of its cgroup: the number may be another process's by now, or in another PID namespace.
fn kill_inside(pid: i64, mark: &str) {
    let is_inside = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|groups| groups.contains(mark));
    if let Some(pid) =
        i32::try_from(pid).ok().filter(|pid| *pid > 1 && is_inside).and_then(rustix::process::Pid::from_raw)
    {
        let _ = rustix::process::kill_process_group(pid, rustix::process::Signal::KILL);
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
    }
}

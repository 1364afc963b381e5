//! The drivers run tasks. A task outlives the runner, which finds it again by name.

mod bundle;
mod docker;
mod exec;
mod output;
mod pause;
mod preflight;
mod shim;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::Driver;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};

pub(crate) use docker::DockerDriver;
pub(crate) use output::{DockerOutput, ExecOutput, unix_seconds};
pub(crate) use preflight::{Preflight, PreflightResults};
pub use shim::run_as_shim;

use crate::group::{Group, RunnerDir};
use crate::settings::Settings;
use crate::task::Launch;

/// The pause container keeps a group's network namespace for Docker. No task can have this name.
pub(crate) const PAUSE: &str = "_network";
/// A preflight looks into an image through a container of this name.
const PREFLIGHT: &str = "_trial";
/// Each of a task's two log files grows to this size.
const LOG_BYTES: u64 = 4 << 20;

/// An instance is a task as its driver has it.
#[derive(Clone, Debug)]
pub(crate) struct Instance {
    pub(crate) driver: Driver,
    pub(crate) signature: String,
    pub(crate) state: State,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum State {
    Created,
    /// The address is the one on Docker's own bridge.
    Running(Option<IpAddr>),
    Ended(Exit),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Exit {
    /// A signal gives 128 and more.
    pub(crate) code: Option<i64>,
    pub(crate) is_out_of_memory: bool,
}

/// A script is a command to run inside a task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Script {
    pub(crate) task: String,
    pub(crate) driver: Driver,
    pub(crate) words: Vec<String>,
    pub(crate) timeout: Duration,
}

#[derive(Default)]
pub(crate) struct ScriptOutput {
    /// A script with no code was killed for taking too long.
    pub(crate) code: Option<i64>,
    /// Only the last 4 KiB are kept.
    pub(crate) tail: Vec<u8>,
}

impl ScriptOutput {
    fn push(&mut self, more: &[u8]) {
        self.tail.extend(more);
        self.tail.drain(..self.tail.len().saturating_sub(4096));
    }
}

pub(crate) struct Drivers {
    pub(crate) docker: DockerDriver,
    pub(crate) exec: exec::ExecDriver,
    pub(crate) is_docker_enabled: bool,
}

impl Drivers {
    pub(crate) fn new(settings: &Settings, runner_dir: &RunnerDir) -> Self {
        Self {
            is_docker_enabled: settings.driver.contains(&Driver::Docker),
            docker: DockerDriver::new(settings.docker.clone()),
            exec: exec::ExecDriver { settings: settings.exec.clone(), root: runner_dir.path.join("runc") },
        }
    }

    pub(crate) async fn list(&self, group: &Group, ask_docker: bool) -> Result<BTreeMap<String, Instance>, Fault> {
        let mut all = exec::list(group).await?;
        if ask_docker {
            all.extend(self.docker.list(group).await?);
        }
        Ok(all)
    }

    /// With `exists`, the task has an instance already, which was made for this launch and is not running.
    pub(crate) async fn start(&self, group: &Group, launch: &Launch, exists: bool) -> Result<(), Fault> {
        match launch.driver {
            Driver::Docker => self.docker.start(group, launch, exists).await,
            Driver::Exec => self.exec.start(group, launch).await,
        }
    }

    /// Returns only once the task has exited. One that is gone is no error.
    pub(crate) async fn remove(&self, group: &Group, task: &str, driver: Driver, grace: Duration) -> Result<(), Fault> {
        match driver {
            Driver::Docker => self.docker.remove(&group.container(task), grace).await,
            Driver::Exec => self.exec.remove(group, task, grace).await,
        }
    }

    /// Returns when the task has ended, or that can no longer be told.
    pub(crate) async fn wait(&self, group: &Group, task: &str, driver: Driver) {
        match driver {
            Driver::Docker => self.docker.wait(&group.container(task)).await,
            Driver::Exec => exec::watch(group, task).await,
        }
    }

    pub(crate) async fn run_script(&self, group: &Group, script: &Script) -> Result<ScriptOutput, Fault> {
        match script.driver {
            Driver::Docker => self.docker.run_script(group, script).await,
            Driver::Exec => self.exec.run_script(group, script).await,
        }
    }
}

/// Ends a command that runs inside a task, with its children. A runtime gives it a session of its own.
/// `mark` must be in the name of its cgroup: the number may be another process's by now, or in another PID namespace.
fn kill_inside(pid: i64, mark: &str) {
    let is_inside = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|groups| groups.contains(mark));
    if is_inside
        && let Ok(pid @ 2..) = i32::try_from(pid)
        && let Some(pid) = Pid::from_raw(pid)
    {
        let _ = kill_process_group(pid, Signal::KILL);
        let _ = kill_process(pid, Signal::KILL);
    }
}

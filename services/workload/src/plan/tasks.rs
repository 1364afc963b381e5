//! Starts, replaces and restarts a group's tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pillion_schemas::kinds::workload::WorkloadSpec;
use pillion_schemas::{Fault, Reason};

use super::{Planner, Seen, Step, WantedChildren};
use crate::drivers::{Exit, State};
use crate::faults::pending;
use crate::record::TaskRecord;
use crate::supervisor::Worker;
use crate::task::{Launch, TaskSpec};

type Launches = BTreeMap<String, Launch>;

/// A task is ready after this long, so one that ends at once, as with a wrong argument, never is.
const MIN_UPTIME: Duration = Duration::from_millis(300);
/// A task that keeps failing must not be called ready between its failures.
const MIN_UPTIME_AFTER_FAILURE: Duration = Duration::from_secs(3);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

impl Planner<'_> {
    /// Plans to stop the tasks that `must_stop` picks, the proxies last. Returns whether there are any.
    pub(super) fn stop_tasks(&mut self, must_stop: impl Fn(&str) -> bool) -> bool {
        let seen = self.seen;
        let tasks = BTreeSet::from_iter(seen.tasks().filter(|task| must_stop(task)));
        let is_proxy = |task: &String| seen.record.tasks.get(task).is_some_and(|record| record.is_proxy);
        let (proxies, others): (Vec<_>, Vec<_>) = tasks.iter().copied().cloned().partition(is_proxy);
        self.steps.extend([others, proxies].into_iter().filter(|tasks| !tasks.is_empty()).map(Step::Stop));
        !tasks.is_empty()
    }

    /// A task that has no launch yet, or could not be started just now, is left as it is.
    pub(super) fn run_tasks(&mut self, spec: &WorkloadSpec, launches: &Launches, children: &WantedChildren) {
        let (seen, tasks) = (self.seen, TaskSpec::all(spec));
        let has_lost_a_volume = |task: &TaskRecord| task.volumes.values().any(|path| !seen.mount_points.contains(path));
        for task in self.record.tasks.values_mut().filter(|task| has_lost_a_volume(task)) {
            // The task still writes through its own mount, while the volume may be on its way to another writer.
            task.kill_timeout = Duration::ZERO;
        }
        let is_outdated = |name: &str| {
            let both = seen.record.tasks.get(name).zip(launches.get(name));
            both.is_some_and(|(record, next)| next.signature() != record.signature && can_start(seen, next).is_ok())
        };
        let must_stop = |name: &str| {
            let Some(record) = seen.record.tasks.get(name) else { return true };
            !tasks.iter().any(|task| task.name == name)
                || has_lost_a_volume(record)
                || record.volumes.keys().any(|claim| !children.contains_key(claim))
                || (is_outdated(name) && !(record.is_proxy && seen.is_running(name)))
        };
        let is_stopping = self.stop_tasks(must_stop);
        if self.restart_proxies_in_turn(&tasks, is_outdated) || is_stopping {
            return;
        }
        let proxies_run = tasks.iter().all(|task| task.proxy_of.is_none() || seen.is_running(&task.name));
        for TaskSpec { name, proxy_of, .. } in &tasks {
            let Some(launch) = launches.get(name) else {
                self.faults.push(pending(format!("the task `{name}` waits for its parts")));
                continue;
            };
            let startable = can_start(seen, launch);
            let is_first_start = !seen.record.tasks.contains_key(name);
            if is_first_start && proxy_of.is_none() && !proxies_run {
                self.faults.push(pending(format!("the task `{name}` waits for its proxies")));
            } else if is_first_start && startable.is_ok() {
                let restarts = self.record.restarting.remove(name).unwrap_or(0);
                self.record.tasks.insert(name.clone(), TaskRecord { restarts, ..launch.record(proxy_of.is_some()) });
            } else if self.track(spec, launch) && startable.is_ok() {
                self.steps.push(Step::Start(launch.clone().into()));
            }
            self.faults.extend(startable.err());
        }
        self.await_envoys(&tasks);
        if self.steps.is_empty() && self.faults.is_empty() {
            let running = seen.record.tasks.iter().filter(|(name, _)| seen.is_running(name));
            let until_ready = running.filter_map(|(_, task)| task.started_at.left_of(MIN_UPTIME, seen.now)).max();
            self.steps.extend(until_ready.map(Step::Wait));
        }
    }

    /// Watches a task that runs, and records the end of one that does not. Returns whether it is time to start it.
    fn track(&mut self, spec: &WorkloadSpec, launch: &Launch) -> bool {
        let (seen, task) = (self.seen, &launch.task);
        let Some(record) = self.record.tasks.get_mut(task) else { return false };
        record.kill_timeout = launch.kill_timeout;
        if record.signature == launch.signature() {
            record.volumes.clone_from(&launch.volumes);
        }
        let (since, span) = match (seen.instances.get(task).map(|instance| instance.state), record.failed_at) {
            (Some(State::Running(_)), _) => {
                let since = record.started_at;
                self.workers.insert(Worker::WakeOnExit { task: task.clone(), driver: launch.driver, since });
                (since, if record.failures > 0 { MIN_UPTIME_AFTER_FAILURE } else { Duration::ZERO })
            }
            (_, Some(failed_at)) => (failed_at, backoff(spec, record.failures)),
            (Some(State::Ended(exit)), None) => {
                record.fail(exit_fault(launch, seen.group.name.as_str(), exit, record.failures), seen.now);
                return false;
            }
            (Some(State::Created) | None, None) => return true,
        };
        if since.left_of(span, seen.now).is_none() {
            return !seen.is_running(task);
        }
        self.workers.insert(Worker::WakeAfter { since, span });
        self.faults.extend(record.last_failure.clone());
        false
    }
}

fn can_start(seen: &Seen, launch: &Launch) -> Result<(), Fault> {
    match seen.files.unavailable.get(&launch.task) {
        Some(fault) => Err(fault.clone()),
        None => launch.volumes.values().try_for_each(|path| seen.check_mounted(path)),
    }
}

fn backoff(spec: &WorkloadSpec, failures: u32) -> Duration {
    let first = spec.restart_delay.map_or(Duration::from_secs(1), |span| span.0).max(Duration::from_millis(100));
    let doublings = failures.saturating_sub(1).min(10);
    (first * (1 << doublings)).min(first.max(MAX_BACKOFF))
}

fn exit_fault(Launch { task, memory, .. }: &Launch, group: &str, exit: Exit, failures: u32) -> Fault {
    if exit.is_out_of_memory {
        let message = format!("the task `{task}` was killed at its limit of {memory} MiB");
        return Fault::stalled(Reason::OutOfMemory, message);
    }
    let message = match exit.code {
        Some(code) => format!("the task `{task}` ended with the code {code}"),
        None => format!("the task `{task}` has ended, with the machine or its runtime"),
    };
    let fault = if failures >= 2 { Fault::stalled } else { Fault::passing };
    fault(Reason::TaskFailed, message)
        .with_hint(format!("On the node, run `pillion serve workload logs {group} {task}`"))
}

//! Starting, replacing and restarting a group's tasks.

use std::collections::BTreeSet;
use std::time::Duration;

use pillion_schemas::kinds::workload::WorkloadSpec;
use pillion_schemas::{Fault, Reason};

use super::{Draft, Step, WantedParts};
use crate::drivers::{Exit, HOLDER, State};
use crate::duties::Duty;
use crate::launch::{Launch, Member};
use crate::memory::{Attempt, Time};

/// A task that ends at once, as with a wrong argument, is never called ready.
const SETTLING: Duration = Duration::from_millis(300);
/// And one that keeps failing is not called ready between its failures.
const RECOVERY: Duration = Duration::from_secs(3);
/// After this long, its earlier failures no longer count.
const STEADY: Duration = Duration::from_secs(60);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// Puts a failure on record.
pub(crate) fn failure(attempt: &mut Attempt, fault: Fault, now: Time) {
    let was_steady = attempt.started_at.left_of(STEADY, now).is_none() && attempt.started_at != Time::default();
    attempt.failures = if was_steady { 1 } else { attempt.failures.saturating_add(1) };
    (attempt.last_failure, attempt.failed_at) = (Some(fault), Some(now));
}

fn ending(launch: &Launch, group: &str, exit: Exit, failures: u32) -> Fault {
    let task = &launch.task;
    if exit.is_out_of_memory {
        return Fault::stalled(
            Reason::OutOfMemory,
            format!("the task `{task}` was killed at its limit of {} MiB", launch.memory),
        );
    }
    let how = exit
        .code
        .map_or("has ended, with the machine or its runtime".into(), |code| format!("ended with the code {code}"));
    let fault = if failures >= 2 { Fault::stalled } else { Fault::passing };
    fault(Reason::TaskFailed, format!("the task `{task}` {how}"))
        .with_hint(format!("On the node, run `pillion serve workload logs {group} {task}`"))
}

impl Draft<'_> {
    /// Plans to stop the tasks that `is_over` picks, the proxies last. Returns whether there are any.
    pub(super) fn retire(&mut self, is_over: impl Fn(&str) -> bool) -> bool {
        let seen = self.seen;
        let all = BTreeSet::from_iter(
            seen.memory
                .tasks
                .keys()
                .chain(seen.instances.keys())
                .filter(|task| *task != HOLDER && is_over(task))
                .cloned(),
        );
        let (proxies, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|task| seen.memory.tasks.get(task).is_some_and(|attempt| attempt.is_proxy));
        let before = self.steps.len();
        self.steps.extend([others, proxies].into_iter().filter(|tasks| !tasks.is_empty()).map(Step::Retire));
        self.steps.len() > before
    }

    /// A task whose launch is not known, or could not be started just now, is left as it is.
    pub(super) fn run_tasks(
        &mut self,
        spec: &WorkloadSpec,
        launches: &[(&Member<'_>, Option<Launch>)],
        parts: &WantedParts,
    ) {
        let seen = self.seen;
        let has_lost_a_volume = |attempt: &Attempt| attempt.volumes.values().any(|path| !seen.mounted.contains(path));
        // It still writes through its own mount, while the volume may be on its way to another writer.
        self.memory
            .tasks
            .values_mut()
            .filter(|attempt| has_lost_a_volume(attempt))
            .for_each(|attempt| attempt.kill_timeout = Duration::ZERO);
        let can_start = Vec::from_iter(
            launches.iter().filter_map(|(_, launch)| launch.as_ref()).filter(|launch| self.obstacle(launch).is_none()),
        );
        let is_over = |task: &str| {
            let is_a_member = launches.iter().any(|(member, _)| member.name == task);
            let Some(attempt) = seen.memory.tasks.get(task).filter(|_| is_a_member) else { return true };
            let is_unwanted = |claim| !parts.contains_key(claim);
            has_lost_a_volume(attempt)
                || attempt.volumes.keys().any(is_unwanted)
                || can_start.iter().any(|launch| launch.task == task && launch.signature() != attempt.signature)
        };
        let is_retiring = self.retire(is_over);
        let proxies_run = launches.iter().all(|(member, _)| member.proxy_of.is_none() || seen.is_running(&member.name));
        for (member, launch) in launches.iter().filter(|_| !is_retiring) {
            let Some(launch) = launch else {
                self.faults.push(Fault::passing(
                    Reason::PartPending,
                    format!("the task `{}` waits for its parts", member.name),
                ));
                continue;
            };
            let obstacle = self.obstacle(launch);
            let is_first_start = !seen.memory.tasks.contains_key(&member.name);
            if is_first_start && member.proxy_of.is_none() && !proxies_run {
                self.faults.push(Fault::passing(
                    Reason::PartPending,
                    format!("the task `{}` waits for its proxies", member.name),
                ));
            } else if is_first_start && obstacle.is_none() {
                let attempt = Attempt {
                    driver: launch.driver,
                    signature: launch.signature(),
                    is_proxy: member.proxy_of.is_some(),
                    kill_timeout: launch.kill_timeout,
                    volumes: launch.volumes.clone(),
                    ..Attempt::default()
                };
                self.memory.tasks.insert(member.name.clone(), attempt);
            } else if self.keep_running(spec, launch) && obstacle.is_none() {
                self.steps.push(Step::Start(launch.clone().into()));
            }
            self.faults.extend(obstacle);
        }
        let youngest = seen
            .memory
            .tasks
            .iter()
            .filter(|(task, _)| seen.is_running(task))
            .filter_map(|(_, attempt)| attempt.started_at.left_of(SETTLING, seen.now))
            .max();
        self.steps.extend(youngest.filter(|_| self.steps.is_empty() && self.faults.is_empty()).map(Step::Wait));
    }

    /// Why a task cannot be started just now.
    fn obstacle(&self, launch: &Launch) -> Option<Fault> {
        let lacking = self.seen.lacking.get(&launch.task).cloned();
        lacking.or_else(|| launch.volumes.values().find_map(|path| self.seen.unmounted(path)))
    }

    /// Returns whether it is time to start the task.
    fn keep_running(&mut self, spec: &WorkloadSpec, launch: &Launch) -> bool {
        let (seen, task) = (self.seen, &launch.task);
        let Some(attempt) = self.memory.tasks.get_mut(task) else { return false };
        attempt.kill_timeout = launch.kill_timeout;
        if attempt.signature == launch.signature() {
            attempt.volumes.clone_from(&launch.volumes);
        }
        let (since, span) = match (seen.instances.get(task).map(|instance| instance.state), attempt.failed_at) {
            (Some(State::Running(_)), _) => {
                self.duties.insert(Duty::Watch {
                    task: task.clone(),
                    driver: launch.driver,
                    since: attempt.started_at,
                });
                (attempt.started_at, if attempt.failures > 0 { RECOVERY } else { Duration::ZERO })
            }
            (_, Some(failed_at)) => {
                let first =
                    spec.restart_delay.map_or(Duration::from_secs(1), |span| span.0).max(Duration::from_millis(100));
                (failed_at, (first * (1 << attempt.failures.saturating_sub(1).min(10))).min(first.max(LONGEST_DELAY)))
            }
            (Some(State::Ended(exit)), None) => {
                let fault = ending(launch, seen.group.name.as_str(), exit, attempt.failures);
                failure(attempt, fault, seen.now);
                return false;
            }
            (Some(State::Created) | None, None) => return true,
        };
        if since.left_of(span, seen.now).is_none() {
            return !seen.is_running(task);
        }
        self.duties.insert(Duty::Alarm { since, span });
        self.faults.extend(attempt.last_failure.clone());
        false
    }
}

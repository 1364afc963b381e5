//! The planner decides what to do next for a group. It does no I/O.
//!
//! A plan first brings the group's record up to date, and acts only on a record that is stored.

mod children;
mod down;
mod proxies;
mod seen;
mod tasks;
#[cfg(test)]
mod tests;
mod up;

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::workload::{WorkloadResult, WorkloadSpec};
use pillion_schemas::{Fault, Reason};

pub(crate) use children::children_ahead;
pub(crate) use seen::Seen;

use crate::faults::most_severe;
use crate::network::NetworkRequest;
use crate::ports::Requests;
use crate::record::{GroupRecord, NodeFacts};
use crate::supervisor::Worker;
use crate::task::{Launch, TaskFile};
use children::WantedChildren;

pub(crate) enum Step {
    SaveRecord(Box<GroupRecord>),
    ReplaceDamagedRecord,
    SaveNodeFacts,
    /// This step ends the pass, so that the status says `reconciling` before anything starts.
    Admit,
    RunPreflights,
    ReservePorts(Requests),
    Connect(NetworkRequest),
    Disconnect,
    Write(TaskFile),
    Start(Box<Launch>),
    /// The tasks are stopped together, and what is left of them is removed.
    Stop(Vec<String>),
    /// This is as `Stop`, but the task keeps its count of restarts, with one more.
    StopForRestart(String),
    Supervise(BTreeSet<Worker>),
    Publish {
        key: String,
        expected_generation: u64,
    },
    Wait(Duration),
    Remove(PathBuf),
    RemoveGroup,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SaveRecord(_) | Self::ReplaceDamagedRecord => f.write_str("update the record"),
            Self::SaveNodeFacts => f.write_str("note the node's facts"),
            Self::Admit => f.write_str("admit the group"),
            Self::RunPreflights => f.write_str("look into the new tasks' images"),
            Self::ReservePorts(_) => f.write_str("reserve ports"),
            Self::Connect(_) => f.write_str("set up the network"),
            Self::Disconnect => f.write_str("tear down the network"),
            Self::Write(file) => write!(f, "write {} for {}", file.name, file.task),
            Self::Start(launch) => write!(f, "start {}", launch.task),
            Self::Stop(tasks) => write!(f, "stop {}", tasks.join(", ")),
            Self::StopForRestart(task) => write!(f, "stop {task}, to restart it"),
            Self::Supervise(_) => f.write_str("update the sockets, checks and watches"),
            Self::Publish { key, .. } => write!(f, "publish {key}"),
            Self::Wait(_) => f.write_str("wait"),
            Self::Remove(path) => write!(f, "remove {}", path.display()),
            Self::RemoveGroup => f.write_str("remove the group's files"),
        }
    }
}

type Outcome = Result<Plan<Step, WorkloadResult>, Fault>;

pub(crate) fn plan(goal: &Goal<WorkloadSpec>, seen: &Seen) -> Outcome {
    if seen.is_record_rebuilt {
        return Ok(Plan::Do(vec![Step::ReplaceDamagedRecord]));
    }
    if seen.is_node_unsaved {
        return Ok(Plan::Do(vec![Step::SaveNodeFacts]));
    }
    let mut planner =
        Planner { seen, record: seen.record.clone(), steps: Vec::new(), workers: BTreeSet::new(), faults: Vec::new() };
    let Some(spec) = goal.wanted() else { return planner.down(goal.last_spec(), None) };
    let Some(node) = &seen.node else {
        let unknown = Fault::awaited(Reason::NodeUnknown, "the node's networks and its eligibility are not known");
        return Err(unknown.with_hint("Run `pillion-node` on this node"));
    };
    if node.is_draining {
        let cause = Fault::stalled(Reason::NodeDraining, "the group is stopped, because its node is draining");
        return planner.down(Some(spec), Some(cause));
    }
    if !seen.record.is_admitted {
        let cause = Fault::stalled(Reason::NodeIneligible, "the group is not started, because its node is ineligible");
        return if node.is_eligible { Ok(Plan::Do(vec![Step::Admit])) } else { planner.down(Some(spec), Some(cause)) };
    }
    if seen.preflights.iter().any(|preflight| !seen.preflight_results.contains_key(&preflight.task)) {
        return Ok(Plan::Do(vec![Step::RunPreflights]));
    }
    planner.workers.extend(seen.missing_images.keys().map(|image| Worker::Pull { image: image.clone() }));
    if let Some(blocker) = &seen.blocker {
        return planner.keep_old_spec(spec, node, blocker.clone());
    }
    let result = planner.up(spec, node, WantedChildren::new())?;
    planner.finish(Ok(Plan::Ready(result, up::warnings(seen))))
}

/// The planner collects the record and the workers that the group should have, and the steps and faults on the way.
struct Planner<'a> {
    seen: &'a Seen,
    record: GroupRecord,
    steps: Vec<Step>,
    workers: BTreeSet<Worker>,
    faults: Vec<Fault>,
}

impl Planner<'_> {
    /// Keeps the group running as it was while `blocker` holds up `next`, and publishes what `next` waits for.
    fn keep_old_spec(mut self, next: &WorkloadSpec, node: &NodeFacts, blocker: Fault) -> Outcome {
        let seen = self.seen;
        let ahead = children_ahead(seen, next);
        let is_kept_up = match &seen.record.spec {
            Some(running) if running == next => return Err(blocker),
            None if seen.record.tasks.is_empty() => return Err(blocker),
            Some(running) => self.up(running, node, ahead.clone()).is_ok(),
            None => false,
        };
        // Tasks whose spec is lost, or cannot be had any more either, can only be left alone.
        if !is_kept_up {
            self.keep_workers(|worker| !matches!(worker, Worker::Pull { .. }));
            for (key, spec) in ahead {
                self.want_child(&key, spec);
            }
            self.follow_children(|_| true);
        }
        // The status is about the newest spec, not about how the one before it is doing.
        self.faults.clear();
        self.finish(Err(blocker))
    }

    fn keep_workers(&mut self, is_kept: impl Fn(&Worker) -> bool) {
        self.workers.extend(self.seen.workers.keys().filter(|worker| is_kept(worker)).cloned());
    }

    /// Returns `if_idle` when there is nothing to store, to do or to report.
    fn finish(mut self, if_idle: Outcome) -> Outcome {
        if self.record != self.seen.record {
            return Ok(Plan::Do(vec![Step::SaveRecord(self.record.into())]));
        }
        if !self.workers.iter().eq(self.seen.workers.keys()) {
            // Workers start after the files, among which their sockets go, and before any task that uses them.
            let writes = self.steps.iter().take_while(|step| matches!(step, Step::Write(_))).count();
            self.steps.insert(writes, Step::Supervise(self.workers));
        }
        if !self.steps.is_empty() {
            return Ok(Plan::Do(self.steps));
        }
        most_severe(self.faults).map_or(if_idle, Err)
    }
}

//! What to do next for a group. No I/O.
//!
//! A plan first brings the group's memory up to date, and acts only on a memory that is stored.

mod down;
mod tasks;
mod up;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::workload::{WorkloadResult, WorkloadSpec};
use pillion_schemas::{Fault, Reason};
use serde_json::Value;

pub(crate) use tasks::failure;

use crate::children::{Progress, progress};
use crate::duties::Duty;
use crate::inputs::Input;
use crate::launch::Launch;
use crate::memory::{Memory, Part};
use crate::network::Wanted;
use crate::observe::{Seen, gravest};
use crate::ports::Requests;
use crate::prepare::parts_ahead;

pub(crate) enum Step {
    Remember(Box<Memory>),
    /// Ends the pass, so that the status says `reconciling` before anything starts.
    Admit,
    Reserve(Requests),
    Connect(Wanted),
    Disconnect,
    /// With its task's name.
    Write(String, Input),
    Start(Box<Launch>),
    /// Stops these tasks together, and removes what is left of them.
    Retire(Vec<String>),
    Tend(BTreeSet<Duty>),
    /// A part, with the generation to expect.
    Send(String, u64),
    Wait(Duration),
    /// A secret or a task's directory that is no longer wanted.
    Discard(PathBuf),
    RemoveFiles,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remember(_) => f.write_str("update the record"),
            Self::Admit => f.write_str("admit the group"),
            Self::Discard(path) => write!(f, "remove {}", path.display()),
            Self::Reserve(_) => f.write_str("reserve ports"),
            Self::Connect(_) => f.write_str("set up the network"),
            Self::Disconnect => f.write_str("tear down the network"),
            Self::Write(task, input) => {
                write!(f, "write {} for {task}", input.path.file_name().unwrap_or_default().display())
            }
            Self::Start(launch) => write!(f, "start {}", launch.task),
            Self::Retire(tasks) => write!(f, "stop {}", tasks.join(", ")),
            Self::Tend(_) => f.write_str("update the sockets, checks and watches"),
            Self::Send(key, _) => write!(f, "publish {key}"),
            Self::Wait(_) => f.write_str("wait"),
            Self::RemoveFiles => f.write_str("remove the group's files"),
        }
    }
}

type Outcome = Result<Plan<Step, WorkloadResult>, Fault>;

pub(crate) fn plan(goal: &Goal<WorkloadSpec>, seen: &Seen) -> Outcome {
    let mut draft =
        Draft { seen, memory: seen.memory.clone(), steps: Vec::new(), duties: BTreeSet::new(), faults: Vec::new() };
    let stopped = |reason, message| Some(Fault::stalled(reason, message));
    match (goal.wanted(), &seen.node) {
        (None, _) => draft.down(goal.last_spec(), None),
        (Some(_), None) => {
            Err(Fault::awaited(Reason::NodeUnknown, "the node's networks and its eligibility are not known")
                .with_hint("Run `pillion-node` on this node"))
        }
        (spec, Some(node)) if node.is_draining => {
            draft.down(spec, stopped(Reason::NodeDraining, "the group is stopped, because its node is draining"))
        }
        (spec, Some(node)) if !node.is_eligible && !seen.memory.is_admitted => draft
            .down(spec, stopped(Reason::NodeIneligible, "the group is not started, because its node is ineligible")),
        (Some(_), Some(_)) if !seen.memory.is_admitted => Ok(Plan::Do(vec![Step::Admit])),
        (Some(wanted), Some(node)) => {
            draft.duties.extend(seen.missing.keys().cloned().map(Duty::Pull));
            let Some(obstacle) = &seen.obstacle else {
                let result = draft.up(wanted, node, WantedParts::new())?;
                return draft.conclude(|| Ok(Plan::Ready(result, seen.warnings.clone())));
            };
            let ahead: WantedParts =
                parts_ahead(seen, wanted).into_iter().map(|(key, spec)| (key, Some(spec))).collect();
            let running = seen.memory.spec.as_ref();
            if running == Some(wanted) || (running.is_none() && seen.memory.tasks.is_empty()) {
                return Err(obstacle.clone());
            }
            // Tasks whose spec is lost, or cannot be had any more either, can only be left alone.
            if running.is_none_or(|running| draft.up(running, node, ahead.clone()).is_err()) {
                draft.duties.extend(seen.duties.iter().filter(|duty| !matches!(duty, Duty::Pull(_))).cloned());
                ahead.into_iter().for_each(|(key, spec)| draft.want_part(&key, spec));
                draft.follow_parts(|_| true);
            }
            // The status is about the newest spec, not about how the one before it is doing.
            draft.faults.clear();
            draft.conclude(|| Err(obstacle.clone()))
        }
    }
}

/// A plan in the making.
struct Draft<'a> {
    seen: &'a Seen,
    memory: Memory,
    steps: Vec<Step>,
    duties: BTreeSet<Duty>,
    faults: Vec<Fault>,
}

/// By key. With no spec, a part stays as it is.
type WantedParts = BTreeMap<String, Option<Value>>;

impl Draft<'_> {
    fn want_part(&mut self, key: &str, spec: Option<Value>) {
        let part = self.memory.parts.entry(key.into()).or_default();
        if part.spec != spec {
            let was_served = part.was_served || part.result.is_some();
            // A proxy's image stays in force until Docker has the next one.
            let result = part.result.take().filter(|_| spec.is_some() && key.starts_with("image."));
            *part = Part { spec, result, was_served, ..Part::default() };
        }
    }

    /// Deletes the parts that are not in `wanted`. A claim waits until no task can have it mounted.
    fn want_parts(&mut self, wanted: &WantedParts) {
        let is_mounted = |key: &&String| self.memory.tasks.values().any(|task| task.volumes.contains_key(*key));
        let unwanted = Vec::from_iter(
            self.memory.parts.keys().filter(|key| !wanted.contains_key(*key) && !is_mounted(key)).cloned(),
        );
        unwanted.iter().for_each(|key| self.want_part(key, None));
        for (key, spec) in wanted.iter().filter(|(_, spec)| spec.is_some()) {
            self.want_part(key, spec.clone());
        }
    }

    /// Takes in what the parts have answered. It comes last, so that NATS's absence holds up no repair.
    fn follow_parts(&mut self, matters: impl Fn(&Part) -> bool) {
        let seen = self.seen;
        self.memory.parts.retain(|key, part| {
            // One that has just changed is read once the change is stored.
            let Some(reading) =
                seen.parts.get(key).filter(|_| seen.memory.parts.get(key) == Some(part) && matters(part))
            else {
                return true;
            };
            match reading.as_ref().map_or_else(
                |fault| Progress::Held(fault.clone()),
                |reading| progress(&seen.group.name, key, part, reading, seen.now),
            ) {
                Progress::Send(expected) => self.steps.push(Step::Send(key.clone(), expected)),
                Progress::Ready(result, _) if part.result.as_ref() == Some(&result) && part.revision > 0 => {}
                Progress::Ready(result, revision) => {
                    let image = result.get("image").and_then(Value::as_str);
                    match image.and_then(|image| seen.missing.get(image).or(seen.obstacle.as_ref())) {
                        Some(fault) => self.faults.push(fault.clone()),
                        None => (part.result, part.revision) = (Some(result), revision),
                    }
                }
                Progress::Deleted => return part.spec.is_some(),
                Progress::Held(fault) => self.faults.push(fault),
            }
            true
        });
    }

    fn conclude(mut self, otherwise: impl FnOnce() -> Outcome) -> Outcome {
        if self.memory != self.seen.memory {
            return Ok(Plan::Do(vec![Step::Remember(self.memory.into())]));
        }
        if self.duties != self.seen.duties {
            // After the files, among which the sockets go, and before any task that uses them.
            let at = self.steps.iter().position(|step| !matches!(step, Step::Write(..))).unwrap_or(self.steps.len());
            self.steps.insert(at, Step::Tend(self.duties));
        }
        if !self.steps.is_empty() {
            return Ok(Plan::Do(self.steps));
        }
        gravest(self.faults).map_or_else(otherwise, Err)
    }
}

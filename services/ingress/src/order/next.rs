//! Whether a resource can make its changes now, has to wait, or never will.

use std::collections::BTreeSet;
use std::sync::Arc;

use pillion_consul_config::EntryId;
use pillion_schemas::{Fault, Key, Reason};

use super::problem::Problem;
use super::rules::{effects, lasting_problems};
use super::view::Changes;
use super::{Graph, Progress, View};

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// These changes can be made now, in this order. One of them `opens` if it lets someone in who is kept out now.
    Go { entries: Vec<EntryId>, opens: bool },
    /// Another resource has to go first.
    Wait(Wait),
    /// This entry is being written.
    Busy(EntryId),
    /// The declared entries do not fit together. If Consul would refuse `entry` by itself, it may be asked for its words.
    Invalid { entry: EntryId, problem: Problem, may_try: bool },
    /// These entries all wait for each other, so no order will do.
    Deadlock(BTreeSet<EntryId>),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Wait {
    pub(crate) entry: EntryId,
    pub(crate) resource: Arc<Key>,
    pub(crate) progress: Progress,
    is_deletion: bool,
}

impl Wait {
    pub(super) fn on(graph: &Graph, entry: &EntryId) -> Option<Self> {
        let (resource, _) = graph.driver(entry)?;
        let (progress, is_deletion) = (graph.progress(resource), graph.target(entry).is_none());
        Some(Self { entry: entry.clone(), resource: resource.clone(), progress, is_deletion })
    }

    pub(crate) fn fault(&self) -> Fault {
        let (entry, Key { kind, scope, name }) = (&self.entry, &*self.resource);
        let what = format!(
            "it waits until the {kind} `{name}` has {} {entry}",
            if self.is_deletion { "deleted" } else { "written" }
        );
        let fault = match self.progress {
            Progress::Failed | Progress::Displaced => {
                Fault::awaited(Reason::EntryPending, format!("{what}, which it cannot do"))
            }
            _ => Fault::passing(Reason::EntryPending, what),
        };
        fault.with_hint(format!("See `pillion get {kind} {scope} {name}`"))
    }
}

pub(crate) struct Decision {
    pub(crate) verdict: Verdict,
    /// The verdict can change when one of these entries does.
    pub(crate) awaited: BTreeSet<EntryId>,
}

/// Decides on the entries that the resource wants to bring to their targets, which are given in a sensible order.
pub(crate) fn next(graph: &Graph, resource: &Key, own: &[EntryId]) -> Decision {
    let now = View::current(graph);
    let (mut done, mut entries, mut opens, mut blocked) = (Changes::new(), Vec::new(), false, Vec::new());
    for id in own {
        let effects = effects(now.with(&done), id, graph.target(id));
        if !effects.obstacles.is_empty() {
            blocked.push((id, effects.obstacles));
        } else if let Some(busy) = effects.access.races_with {
            return Decision { awaited: [busy.clone()].into(), verdict: Verdict::Busy(busy) };
        } else {
            opens |= effects.access.opens;
            done.insert(id.clone(), graph.target(id));
            entries.push(id.clone());
        }
    }
    let problems = blocked.iter().flat_map(|(_, obstacles)| obstacles);
    let mut awaited = BTreeSet::from_iter(problems.flat_map(|problem| &problem.involved).cloned());
    for (id, obstacles) in &blocked {
        if let Some(problem) = lasting_problems(now, id).into_iter().next() {
            awaited.extend(problem.involved.iter().cloned());
            let may_try = obstacles.iter().all(Problem::is_consuls);
            return Decision { verdict: Verdict::Invalid { entry: (*id).clone(), problem, may_try }, awaited };
        }
    }
    let verdict = if blocked.is_empty() || !entries.is_empty() {
        Verdict::Go { entries, opens }
    } else {
        who_goes_first(graph, resource, &awaited)
    };
    if let Verdict::Wait(wait) = &verdict {
        awaited.insert(wait.entry.clone());
    }
    Decision { verdict, awaited }
}

/// Follows what the changes wait for, and what those wait for, until it finds a resource that is not blocked itself.
fn who_goes_first(graph: &Graph, resource: &Key, involved: &BTreeSet<EntryId>) -> Verdict {
    let mut members = BTreeSet::new();
    let mut found = Vec::from_iter(involved.iter().chain(graph.entries_of(resource)).cloned());
    while !found.is_empty() {
        found.retain(|id| graph.is_pending(id) && members.insert(id.clone()));
        let waits = found.iter().filter(|id| !graph.is_driven_by(id, resource)).filter_map(|id| Wait::on(graph, id));
        let (blocked, moving): (Vec<_>, Vec<_>) = waits.partition(|wait| wait.progress == Progress::Blocked);
        if let Some(wait) = moving.into_iter().min_by_key(|wait| wait.progress != Progress::Failed) {
            return Verdict::Wait(wait);
        }
        let problems = found.iter().flat_map(|id| effects(View::current(graph), id, graph.target(id)).obstacles);
        let siblings = blocked.iter().flat_map(|wait| graph.entries_of(&wait.resource)).cloned();
        found = problems.flat_map(|problem| problem.involved).chain(siblings).collect();
    }
    Verdict::Deadlock(members)
}

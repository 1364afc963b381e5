//! Finding the steps for a change that Consul refuses in every order, by setting some entries aside for a moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pillion_consul::ConfigEntry;
use pillion_consul_config::EntryId;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::{Fault, Key, Reason};

use super::problem::{Cause, Problem};
use super::rules::effects;
use super::view::Changes;
use super::{Facts, Graph, Progress, View, Wait, aside};

/// Setting one entry aside can call for setting aside those in front of it, to this depth.
const MOST_DEPTH: usize = 8;
/// No entry is moved more often than this, apart from once for each service that it loses.
const MOST_ROUNDS_FOR_EACH: usize = 4;

/// The whole entries, for the few that are set aside.
pub(crate) trait Texts {
    fn current(&self, id: &EntryId) -> Option<ConfigEntry>;
    fn wanted(&self, id: &EntryId) -> Option<ConfigEntry>;
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Move {
    /// Bring the entry to its target.
    Finish(EntryId),
    /// Put this in the entry's place, or nothing, until it is finished.
    SetAside(EntryId, Option<ConfigEntry>),
}

impl Move {
    pub(crate) fn id(&self) -> &EntryId {
        match self {
            Self::Finish(id) | Self::SetAside(id, _) => id,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Obstacle {
    Wait(Wait),
    /// This entry would have to be set aside, and no resource declares it.
    Foreign(EntryId),
    NoWay(Box<Problem>),
}

impl Obstacle {
    pub(crate) fn fault(&self) -> Fault {
        match self {
            Self::Wait(wait) => wait.fault(),
            Self::Foreign(id) => {
                let problem = format!(
                    "Consul takes this change only while {id} is set aside, and no resource declares that entry"
                );
                Fault::awaited(Reason::EntryBlocked, problem).with_hint(
                    "Declare that entry with `adopt: true`, as `pillion export --from consul` prints it, or delete it",
                )
            }
            Self::NoWay(problem) => Fault::awaited(Reason::EntryBlocked, format!("no order was found: {problem}"))
                .with_hint("Make the change in two parts"),
        }
    }
}

/// Gives the moves that bring the `members` to their targets. With no `asker` it is a rehearsal, in which every resource
/// is taken to be willing.
pub(crate) fn stage(
    graph: &Graph,
    asker: Option<&Key>,
    members: BTreeSet<EntryId>,
    texts: &dyn Texts,
) -> Result<Vec<Move>, Obstacle> {
    let (facts, aside, moves) = Default::default();
    let mut plan = Planner { graph, asker, texts, open: members, facts, aside, moves };
    let (mut rounds, mut most_open) = (0, 0);
    while !plan.open.is_empty() {
        (rounds, most_open) = (rounds + 1, most_open.max(plan.open.len()));
        if !plan.finish_what_fits()? && !plan.widen_a_resolver() {
            plan = plan.force_one(rounds > MOST_ROUNDS_FOR_EACH * most_open + MOST_DEPTH)?;
        }
    }
    Ok(plan.moves)
}

#[derive(Clone)]
struct Planner<'a> {
    graph: &'a Graph,
    asker: Option<&'a Key>,
    texts: &'a dyn Texts,
    /// These entries are not at their targets yet.
    open: BTreeSet<EntryId>,
    facts: Changes,
    aside: BTreeMap<EntryId, Option<ConfigEntry>>,
    moves: Vec<Move>,
}

/// These let requests in from outside, so they go off first and come back last.
fn is_front(id: &EntryId) -> bool {
    id.kind.is_route() || id.kind == EntryKind::IngressGateway
}

fn is_defaults(id: &EntryId) -> bool {
    matches!(id.kind, EntryKind::ProxyDefaults | EntryKind::ServiceDefaults)
}

impl Planner<'_> {
    fn look<T>(&self, work: impl FnOnce(View) -> T) -> T {
        work(View::current(self.graph).with(&self.facts))
    }

    fn facts_after(&self, step: &Move) -> Option<Arc<Facts>> {
        match step {
            Move::Finish(id) => self.graph.target(id),
            Move::SetAside(id, entry) => entry.as_ref().map(|entry| Facts::of(id, entry).into()),
        }
    }

    fn obstacles(&self, step: &Move) -> Vec<Problem> {
        self.look(|view| effects(view, step.id(), self.facts_after(step)).obstacles)
    }

    fn text(&self, id: &EntryId) -> Option<ConfigEntry> {
        match self.aside.get(id) {
            Some(entry) => entry.clone(),
            None if self.facts.contains_key(id) => self.texts.wanted(id),
            None => self.texts.current(id),
        }
    }

    fn make(&mut self, step: Move) {
        let (id, facts) = (step.id().clone(), self.facts_after(&step));
        let is_gone_already = facts.is_none() && self.look(|view| view.get(&id).is_none());
        match &step {
            Move::Finish(_) => drop((self.open.remove(&id), self.aside.remove(&id))),
            Move::SetAside(_, entry) => {
                drop((self.open.insert(id.clone()), self.aside.insert(id.clone(), entry.clone())))
            }
        }
        self.facts.insert(id, facts);
        self.moves.extend((!is_gone_already).then_some(step));
    }

    fn check_willing(&self, id: &EntryId) -> Result<(), Obstacle> {
        let wait = Wait::on(self.graph, id).ok_or_else(|| Obstacle::Foreign(id.clone()))?;
        let is_willing = match wait.progress {
            _ if self.asker.is_none_or(|asker| self.graph.is_driven_by(id, asker)) => true,
            Progress::Blocked => true,
            Progress::Done => !self.graph.is_pending(id),
            Progress::Unchecked | Progress::Failed | Progress::Displaced => false,
        };
        if is_willing { Ok(()) } else { Err(Obstacle::Wait(wait)) }
    }

    /// Tells whether it is too early to finish the entry, even if Consul would take it.
    fn is_held_back(&self, id: &EntryId) -> bool {
        if self.graph.target(id).is_none() {
            // A renamed entry's old name goes only once the new one is there.
            let siblings = self.graph.driver(id).map_or(&[][..], |(resource, _)| self.graph.entries_of(resource));
            return siblings.iter().any(|other| self.open.contains(other) && self.graph.target(other).is_some());
        }
        match is_front(id) {
            true => {
                !self.aside.is_empty() && self.open.iter().any(|other| !is_front(other) && self.is_needed_first(other))
            }
            false => self.aside.contains_key(id) && self.open.iter().any(is_defaults),
        }
    }

    /// What is only deleted cannot be what a gateway waits for, and may itself wait for the gateway.
    fn is_needed_first(&self, id: &EntryId) -> bool {
        is_defaults(id) || self.graph.target(id).is_some()
    }

    /// Returns whether that has changed anything.
    fn finish_what_fits(&mut self) -> Result<bool, Obstacle> {
        let mut has_changed = false;
        for id in self.open.clone() {
            let step = Move::Finish(id.clone());
            let obstacles = self.obstacles(&step);
            if obstacles.is_empty() && !self.is_held_back(&id) {
                self.make(step);
                has_changed = true;
            }
            for other in obstacles.into_iter().flat_map(|problem| problem.involved) {
                if !self.open.contains(&other) && self.look(|view| view.is_pending(&other)) {
                    self.check_willing(&other)?;
                    has_changed |= self.open.insert(other);
                }
            }
        }
        Ok(has_changed)
    }

    fn widen_a_resolver(&mut self) -> bool {
        let widened = |id: &EntryId| {
            let current = self.text(id).filter(|entry| entry.fields.get("Redirect").is_none_or(|to| to.is_null()))?;
            let step = Move::SetAside(id.clone(), Some(aside::with_both_subsets(current, &self.texts.wanted(id)?)));
            (self.facts_after(&step) != self.look(|view| view.get(id)) && self.obstacles(&step).is_empty())
                .then_some(step)
        };
        let step = self.open.iter().filter(|id| id.kind == EntryKind::Resolver).find_map(widened);
        step.map(|step| self.make(step)).is_some()
    }

    /// Finishes the first entry that can be finished by setting others aside.
    fn force_one(&self, is_out_of_rounds: bool) -> Result<Self, Obstacle> {
        let (mut candidates, mut first_obstacle) = (Vec::from_iter(&self.open), None);
        candidates.sort_by_key(|id| self.is_held_back(id));
        for id in candidates {
            let mut trial = self.clone();
            match trial.force(Move::Finish(id.clone()), if is_out_of_rounds { MOST_DEPTH } else { 0 }) {
                Ok(()) => return Ok(trial),
                Err(obstacle @ Obstacle::Wait(_)) => return Err(obstacle),
                Err(obstacle) => drop(first_obstacle.get_or_insert(obstacle)),
            }
        }
        first_obstacle.map_or_else(|| Ok(self.clone()), Err)
    }

    fn force(&mut self, mut step: Move, depth: usize) -> Result<(), Obstacle> {
        loop {
            let obstacles = self.obstacles(&step);
            let Some(first) = obstacles.first().cloned() else { break };
            if let Some(smaller) = obstacles.iter().find_map(|problem| self.without_own_problem(&step, problem)) {
                step = smaller;
                continue;
            }
            // The gateways all go in one sweep. Behind them, one entry at a time may be enough.
            let (fronts, others): (Vec<_>, Vec<_>) =
                obstacles.iter().filter(|_| depth < MOST_DEPTH).partition(|problem| is_front(&problem.subject));
            let moves_before = self.moves.len();
            for problem in fronts.into_iter().chain(others) {
                if self.moves.len() > moves_before && !is_front(&problem.subject) {
                    break;
                }
                if let Some(remedy) = self.remedy(problem, step.id())? {
                    self.force(remedy, depth + 1)?;
                }
            }
            if self.moves.len() == moves_before {
                return Err(Obstacle::NoWay(first.into()));
            }
        }
        self.make(step);
        Ok(())
    }

    /// Consul is stricter with a gateway that is written, so one that loses a service may have to lose another too.
    fn without_own_problem(&self, step: &Move, problem: &Problem) -> Option<Move> {
        let Move::SetAside(id, entry @ Some(_)) = step else { return None };
        let smaller = (problem.subject == *id).then(|| aside::without_problem(id, problem, entry.clone(), None))?;
        let smaller = Move::SetAside(id.clone(), smaller);
        (self.facts_after(&smaller) != self.facts_after(step)).then_some(smaller)
    }

    /// Finds the move that takes the problem out of the way of the entry `forced`.
    fn remedy(&self, problem: &Problem, forced: &EntryId) -> Result<Option<Move>, Obstacle> {
        let id = match &problem.cause {
            Cause::Clash(other) => other,
            _ => &problem.subject,
        };
        if id == forced || is_defaults(id) || id.kind == EntryKind::ApiGateway {
            return Ok(None);
        }
        let entry = aside::without_problem(id, problem, self.text(id), self.texts.wanted(id));
        let step = Move::SetAside(id.clone(), entry);
        if self.facts_after(&step) == self.look(|view| view.get(id)) {
            return Ok(None);
        }
        self.check_willing(id).map(|()| Some(step))
    }
}

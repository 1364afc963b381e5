//! Asking the graph what a resource may do now, and telling it what the resource waits for.

use std::collections::BTreeSet;

use pillion_consul_config::EntryId;
use pillion_runtime::Want;
use pillion_schemas::{Fault, Key, Reason, digest};
use tokio::time::Instant;

use super::Writer;
use super::texts::Sources;
use crate::change::{self, Change, Position};
use crate::identity::Identity;
use crate::order::{self, Decision, Graph, Obstacle, Progress, Verdict, Wait, Wish};
use crate::plan::{Needs, Seen, Surroundings, Turn, lost_message};

fn busy(id: &EntryId) -> Fault {
    Fault::passing(Reason::EntryPending, format!("it waits for a change of {id} to end"))
}

impl Writer {
    pub(super) fn take_turn(&self, seen: &mut Seen, began: Instant) {
        let key = seen.goal.key.clone();
        seen.history = self.with_history(&key, |history| history.clone());
        let wishes = self.wishes(seen);
        self.with_graph(|graph| {
            graph.declare(&key, wishes);
            seen.surroundings = Surroundings::of(graph, seen);
            // The other side of a disagreement may not know of it yet.
            let peer = seen.surroundings.disagreement.as_ref().and_then(|disagreement| disagreement.resource.as_ref());
            if let Some(peer) = peer.filter(|peer| peer.kind == key.kind && graph.progress(peer) == Progress::Done) {
                graph.recheck(peer);
            }
            let mut awaited = BTreeSet::from_iter(seen.surroundings.awaited.iter().cloned());
            seen.turn = self.decide(graph, seen, &mut awaited);
            graph.set_awaited(&key, Vec::from_iter(awaited));
        });
        self.take_pace(seen, began);
    }

    /// A resource that gives up an old entry while it waits for its new one still wants that, and may inherit it.
    fn wishes(&self, seen: &Seen) -> Vec<(EntryId, Wish)> {
        let (key, mut wishes) = (&seen.goal.key, seen.wishes());
        if seen.goal.wanted().is_none()
            && let Some(Want::Present(next)) = self.records.of(key).intent(key, &seen.implied)
        {
            let mut more = next.wishes(&seen.implied);
            more.retain(|(id, _)| wishes.iter().all(|(other, _)| other != id));
            wishes.extend(more);
        }
        wishes
    }

    fn decide(&self, graph: &mut Graph, seen: &Seen, awaited: &mut BTreeSet<EntryId>) -> Turn {
        let key = &seen.goal.key;
        if self.store.may_have_change() && !self.staged.is_running() {
            return Turn::Resume;
        }
        // An entry that a staged change has deleted comes back if that is undone, so it is not yet gone.
        let old = Vec::from_iter(seen.goal.stale.iter().filter_map(|stale| match Identity::parse(key, stale) {
            Identity::Entry(address) => Some(seen.implied.id(&address)),
            Identity::Defaults(_) => None,
        }));
        if let Some(id) =
            graph.entries_of(key).iter().chain(&old).chain(seen.defaults.keys()).find(|id| graph.is_busy(id))
        {
            awaited.insert(id.clone());
            return Turn::Busy(busy(id));
        }
        let Ok(needs) = Needs::of(seen) else { return Turn::default() };
        if graph.progress(key) == Progress::Displaced {
            graph.set_progress(key, Progress::Unchecked);
        }
        let Decision { verdict, awaited: involved } = order::next(graph, key, &needs.ordered(seen));
        awaited.extend(involved);
        let is_blocked = matches!(verdict, Verdict::Wait(_) | Verdict::Deadlock(_));
        let turn = match verdict {
            Verdict::Go { entries, opens } => Turn::Go { entries, opens },
            Verdict::Busy(id) => Turn::Stop(busy(&id)),
            Verdict::Wait(wait) => wait_for(graph, &wait, awaited),
            Verdict::Invalid { entry, problem, may_try: true } => Turn::Try(entry, problem.fault()),
            Verdict::Invalid { problem, .. } => Turn::Stop(problem.fault()),
            Verdict::Deadlock(members) => self.stage(graph, seen, members, awaited),
        };
        // A resource that is about to fail, or to ask Consul about its entry, must not be taken along by another.
        let fails = matches!(&turn, Turn::Stop(fault) if fault.reason != Reason::EntryPending);
        if is_blocked && !fails && !seen.history.is_suspect && lost_message(seen, true).is_none() {
            graph.set_progress(key, Progress::Blocked);
        }
        turn
    }

    fn stage(
        &self,
        graph: &mut Graph,
        seen: &Seen,
        members: BTreeSet<EntryId>,
        awaited: &mut BTreeSet<EntryId>,
    ) -> Turn {
        if let Some(id) = self.staged.first_member() {
            awaited.insert(id.clone());
            return Turn::Stop(busy(&id));
        }
        let sources = Sources::new(self, graph, seen.marks.message.stream);
        let moves = match order::stage(graph, Some(&seen.goal.key), members, &sources) {
            Ok(moves) => moves,
            Err(Obstacle::Wait(wait)) => return wait_for(graph, &wait, awaited),
            Err(obstacle) => {
                awaited.extend(match &obstacle {
                    Obstacle::Foreign(id) => Some(id.clone()),
                    _ => None,
                });
                return Turn::Stop(obstacle.fault());
            }
        };
        if let Some(id) = moves.iter().map(order::Move::id).find(|id| graph.is_busy(id)) {
            awaited.insert(id.clone());
            return Turn::Stop(busy(id));
        }
        let resources =
            BTreeSet::from_iter(moves.iter().filter_map(|step| graph.driver(step.id())).map(|(key, _)| key));
        let stamps = Vec::from_iter(resources.into_iter().map(|key| (key, self.records.of(key).stamp(key))));
        let messages = digest(format!("{stamps:?}").as_bytes());
        if let Some(refusal) = self.staged.refusal(messages) {
            return Turn::Stop(refusal);
        }
        let steps = change::steps(moves, &sources, |id| Some(Key::clone(&graph.driver(id)?.0)));
        Turn::Stage(Change { position: Position { steps: steps.len(), done: 0, messages, refusal: None }, steps })
    }
}

fn wait_for(graph: &mut Graph, wait: &Wait, awaited: &mut BTreeSet<EntryId>) -> Turn {
    // A resource that thinks itself done has yet to learn that something is asked of it.
    if wait.progress == Progress::Done && !graph.is_busy(&wait.entry) {
        graph.recheck(&wait.resource);
    }
    awaited.insert(wait.entry.clone());
    Turn::Stop(wait.fault())
}

//! What can happen next in the model.

use super::world::{Breach, Calling, Node, Pending, World};
use super::{NODES, Safeguard, Setting, machine, placement, terms};
use crate::calls::Effect;
use crate::machine::{
    Admission, Call, Direction, Findings, FirstWord, Holds, Layer, Next, Order, Progress, Report, Review, Step,
    Tenancy, Wish,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Move {
    /// The controller takes a claim's next step.
    Step(usize),
    /// The controller reviews a node.
    Sweep(usize),
    Deliver(usize),
    Land(Pending),
    Boot(usize),
    // What users do.
    StartTask(usize),
    Release(usize),
    DeclareOff(usize),
    // Faults.
    /// The controller gives up on its call, which stays under way. A lost reply looks the same.
    TimeOut,
    ControllerCrashes,
    /// The controller loses its lease in the middle of a call, and goes on with it.
    Depose,
    LoseOrder(usize),
    RepeatOrder(usize),
    /// The plugin answers with an error, having acted or not.
    Fail(Pending, bool),
    /// The plugin is killed, and the call with it.
    PluginCrashes(Pending),
    /// The node's service gives up on a call that stays under way, as it does when it is killed.
    NodeServiceCrashes(usize),
    PowerOff(usize),
    /// A copy of NATS is taken. It is this that counts as the fault, so that no run takes one in vain.
    BackUp,
    Rewind(bool),
}

impl Move {
    fn is_a_fault(self) -> bool {
        use Move::{Boot, DeclareOff, Deliver, Land, Release, Rewind, StartTask, Step, Sweep};
        !matches!(
            self,
            Rewind(_) | Step(_) | Sweep(_) | Deliver(_) | Land(_) | Boot(_) | StartTask(_) | Release(_) | DeclareOff(_)
        )
    }
}

impl Setting {
    pub(super) fn moves(&self, world: &World, moves: &mut Vec<Move>) {
        for index in 0..2 {
            moves.extend(
                [Move::Step, Move::Sweep, Move::Boot, Move::StartTask, Move::Release, Move::DeclareOff]
                    .map(|of| of(index)),
            );
        }
        moves.extend((0..world.orders.len()).map(Move::Deliver).chain(world.pending.iter().copied().map(Move::Land)));
        moves.extend([false, true].map(Move::Rewind));
        if world.faults_left > 0 {
            moves.extend([Move::BackUp, Move::TimeOut, Move::ControllerCrashes, Move::Depose]);
            moves.extend((0..world.orders.len()).flat_map(|at| [Move::LoseOrder(at), Move::RepeatOrder(at)]));
            let failures = |&call| [Move::Fail(call, true), Move::Fail(call, false), Move::PluginCrashes(call)];
            moves.extend(world.pending.iter().flat_map(failures));
            moves.extend(
                self.claims.iter().flat_map(|(_, node)| [Move::NodeServiceCrashes(*node), Move::PowerOff(*node)]),
            );
        }
    }

    /// Whether anything happens with no fault, and nothing more from a user.
    pub(super) fn can_go_on(&self, world: &World) -> bool {
        let moves = (0..2).flat_map(|index| [Move::Boot(index), Move::Step(index), Move::Sweep(index)]);
        !world.orders.is_empty()
            || !world.pending.is_empty()
            || moves.into_iter().any(|step| self.make(world, step).is_some())
    }

    /// `None` if the move cannot be made now.
    pub(super) fn make(&self, before: &World, step: Move) -> Option<World> {
        if !self.is_possible(before, step) {
            return None;
        }
        let mut world = before.clone();
        world.faults_left -= u8::from(step.is_a_fault());
        match step {
            Move::Step(claim) => self.step(&mut world, claim)?,
            Move::Sweep(node) => self.sweep(&mut world, node)?,
            Move::Deliver(at) | Move::RepeatOrder(at) => {
                let (node, order) =
                    if step == Move::Deliver(at) { world.orders.remove(at) } else { world.orders[at].clone() };
                self.deliver(&mut world, node, &order)?;
            }
            Move::LoseOrder(at) => {
                let (_, order) = world.orders.remove(at);
                self.answer(&mut world, order.fence, Some(Effect::Unknown));
            }
            Move::Land(call) => self.end(&mut world, call, true, None),
            Move::Fail(call, acted) => self.end(&mut world, call, acted, Some(Effect::Partial)),
            Move::PluginCrashes(call) => self.end(&mut world, call, false, Some(Effect::Unknown)),
            Move::Boot(node) => {
                (world.nodes[node].is_dead, world.nodes[node].boot) = (false, world.nodes[node].boot + 1)
            }
            Move::StartTask(claim) => world.claims[claim].task_runs = true,
            Move::Release(claim) => (world.claims[claim].task_runs, world.claims[claim].wish) = (false, Wish::RELEASE),
            Move::DeclareOff(claim) => {
                let off = Some(u64::from(world.nodes[self.claims[claim].1].boot) + 1);
                world.claims[claim].wish = Wish::Release { off, existing: None };
            }
            Move::TimeOut => {
                let fence = world.controllers[0].as_ref()?.fence;
                self.answer(&mut world, fence, Some(Effect::Unknown));
            }
            Move::ControllerCrashes => {
                world.controllers[0] = None;
                world.begin_term();
            }
            Move::Depose => {
                world.controllers = [None, world.controllers[0].take()];
                world.begin_term();
            }
            Move::BackUp => world.back_up(),
            Move::Rewind(loses_releases) => world.rewind(loses_releases)?,
            Move::NodeServiceCrashes(node) => self.abandon(&mut world, node),
            Move::PowerOff(node) => {
                self.abandon(&mut world, node);
                (world.nodes[node].is_dead, world.nodes[node].staged) = (true, false);
                world.pending.retain(|call| call.node != node || call.call.layer == Layer::Attach);
                for (claim, _) in world.claims.iter_mut().zip(&self.claims).filter(|(_, (_, at))| *at == node) {
                    (claim.published, claim.task_runs) = (false, false);
                }
            }
        }
        let turned_back = |(key, _): &(_, _)| {
            let hold = |world: &World| world.holds.as_ref()?.of(key).map(|(_, hold)| (hold.id, hold.releasing));
            hold(before).is_some_and(|(id, releasing)| releasing && hold(&world) == Some((id, false)))
        };
        if world.rewinds == before.rewinds && self.claims.iter().any(turned_back) {
            world.breach = Some(Breach::TurnedBack);
        }
        // Only at what cannot go on for ever, so that calls which do still show in the revision.
        let milestone = |world: &World| (world.unheard, world.holds.as_ref().map(|holds| holds.all().count()));
        let is_routine = matches!(step, Move::Step(_) | Move::Sweep(_) | Move::Deliver(_) | Move::Land(_));
        if world == *before {
            return None;
        }
        if !is_routine || milestone(&world) != milestone(before) {
            world.renumber();
        }
        Some(world)
    }

    fn is_possible(&self, world: &World, step: Move) -> bool {
        let node_of = |claim: usize| &world.nodes[self.claims[claim].1];
        match step {
            // The two claims are alike, so it is enough that the first is the one to take a hold first.
            Move::Step(1) | Move::Release(0) | Move::DeclareOff(0) if world.claims[0].holds_taken == 0 => false,
            Move::Step(claim) => {
                world.controllers[0].is_none() && matches!(self.next(world, claim), Some(Next::Step(_)))
            }
            Move::Sweep(node) => {
                // Otherwise it finds nothing that matters.
                let is_of_use = world.nodes[node].boot > 0
                    || world.unheard[node].is_some()
                    || world.backup.is_some()
                    || world.rewinds > 0;
                world.controllers[0].is_none() && !world.nodes[node].is_dead && is_of_use
            }
            Move::BackUp => world.backup.is_none(),
            Move::Rewind(_) => {
                world.backup.is_some() && world.pending.iter().all(|sent| sent.call.layer != Layer::Attach)
            }
            Move::TimeOut | Move::ControllerCrashes | Move::Depose => world.controllers[0].is_some(),
            Move::Boot(node) => world.nodes[node].is_dead,
            Move::PowerOff(node) => !world.nodes[node].is_dead,
            Move::NodeServiceCrashes(node) => world.nodes[node].busy.is_some(),
            // A task starts on the controller's word, for this very boot.
            Move::StartTask(claim) => {
                let stay = world.holds.as_ref().and_then(|holds| holds.of(&self.claims[claim].0));
                let is_fresh = stay.is_some_and(|(stay, _)| stay.machine.boot == node_of(claim).boot.to_string());
                !world.claims[claim].task_runs
                    && !node_of(claim).is_dead
                    && is_fresh
                    && world.unheard[self.claims[claim].1].is_none()
                    && matches!(self.next(world, claim), Some(Next::Published(_)))
            }
            Move::Release(claim) => matches!(world.claims[claim].wish, Wish::Publish { .. }),
            Move::DeclareOff(claim) => node_of(claim).is_dead,
            _ => true,
        }
    }

    fn store(world: &mut World, holds: Holds) {
        world.holds = Some(holds).filter(|holds| !holds.nodes.is_empty());
        world.revision += 1;
    }

    fn step(&self, world: &mut World, claim: usize) -> Option<()> {
        let (key, node) = &self.claims[claim];
        let Next::Step(step) = self.next(world, claim)? else { return None };
        let mut holds = world.holds.clone().unwrap_or_else(|| Holds::new(self.volume.clone()));
        let Node { is_dead, boot, .. } = world.nodes[*node];
        // A call to a node that is away, or whose reboot is not on record yet, changes nothing. It is left out, so that runs end.
        let is_in_touch =
            !is_dead && holds.nodes.get(NODES[*node]).is_none_or(|stay| stay.machine.boot == boot.to_string());
        if !self.has_asked_enough(world, claim, &step) {
            return None;
        }
        match step {
            Step::Take { read_only, .. } if is_in_touch => {
                world.claims[claim].holds_taken += 1;
                let id = 2 * world.claims[claim].holds_taken + claim as u64;
                holds.take(key, placement(key, boot), &terms(id, read_only))
            }
            // Even a node that is up may seem silent.
            Step::WriteOff => {
                world.written_off.insert(holds.of(key)?.0.id);
                holds.write_off(key)
            }
            Step::LetGo => drop(holds.let_go(key)),
            Step::Call { call, goal } if is_in_touch || call.layer == Layer::Attach => {
                let (task, fence) = (holds.announce(key, call, goal, Some(world.revision))?, world.revision + 1);
                // The revision does its job here, and it would only tell equal states apart.
                holds.calls = 0;
                world.controllers[0] = Some(Calling { claim, task: task.clone(), holds: holds.clone(), fence });
                let stay = holds.nodes[NODES[*node]].clone();
                if call.layer != Layer::Attach {
                    world.orders.push((*node, Order { fence, tenancy: self.tenancy(stay), task: Some(task) }));
                } else if stay.machine.node_id == machine(NODES[*node], 0).node_id {
                    self.send(world, Pending { call, node: *node, claim: 0 });
                } else {
                    world.breach = Some(Breach::WrongNodeId);
                }
                if self.without == Some(Safeguard::WriteAhead) {
                    holds = world.holds.clone()?;
                }
            }
            _ => return None,
        }
        Self::store(world, holds);
        Some(())
    }

    /// Whether each node that the step depends on has answered since the controller started, or is declared off.
    fn has_asked_enough(&self, world: &World, claim: usize, step: &Step) -> bool {
        let is_heard = |claim: usize| world.unheard[self.claims[claim].1].is_none();
        let is_off = |claim: usize| matches!(world.claims[claim].wish, Wish::Release { off: Some(_), .. });
        let is_grant = step.grant(&self.claims[claim].0, world.holds.as_ref()).is_some();
        let stay = world.holds.as_ref().and_then(|holds| holds.of(&self.claims[claim].0));
        let needs_no_node = match step {
            Step::Call { call, .. } => call.layer == Layer::Attach,
            step => matches!(step, Step::WriteOff | Step::LetGo),
        };
        (is_heard(claim) || (needs_no_node && (is_off(claim) || stay.is_some_and(|(stay, _)| stay.written_off))))
            && (!is_grant || is_heard(1 - claim) || is_off(1 - claim) || self.without == Some(Safeguard::AskingFirst))
    }

    fn tenancy(&self, node: crate::machine::OnNode) -> Tenancy {
        Tenancy { name: "v".parse().unwrap(), volume: self.volume.clone(), node }
    }

    fn sweep(&self, world: &mut World, node: usize) -> Option<()> {
        let Node { site, boot, .. } = &world.nodes[node];
        let report = site.tenancy.clone().map(|tenancy| Report { fence: site.fence, tenancy, lost: Vec::new() });
        let declared_off = |name: &str| match world.claims[usize::from(name.ends_with('1'))].wish {
            Wish::Release { off, .. } => off,
            Wish::Publish { .. } => None,
        };
        let (machine, last_fence) = (&machine(NODES[node], *boot), site.fence);
        let first = world.unheard[node].map(|known_up_to| FirstWord {
            is_beyond_the_records: report.is_some() && last_fence > known_up_to,
            departed: Some(last_fence).filter(|_| report.is_none()),
            has_stray: false,
        });
        let review = Review {
            node: NODES[node],
            machine,
            report: report.as_ref(),
            first: first.filter(|_| self.without != Some(Safeguard::NodesWord)),
            is_written_off: site.tenancy.as_ref().is_some_and(|own| world.written_off.contains(&own.node.id)),
            is_current: true,
            declared_off: &declared_off,
        };
        let Findings { holds, tidy, .. } = review.of(world.holds.as_ref());
        let tidy = tidy.filter(|_| first.is_none() && world.orders.iter().all(|(_, order)| order.task.is_some()));
        // Later orders outrank those that the records have lost.
        (world.unheard[node], world.revision) = (None, world.revision.max(last_fence));
        if holds.is_none() && tidy.is_none() {
            return Some(());
        }
        (world.holds, world.revision) = (holds.or(world.holds.take()), world.revision + 1);
        world.orders.extend(tidy.map(|tenancy| (node, Order { fence: world.revision, tenancy, task: None })));
        Some(())
    }

    fn deliver(&self, world: &mut World, node: usize, order: &Order) -> Option<()> {
        let Node { is_dead, boot, site, busy, .. } = &world.nodes[node];
        let admission = match site.admit(order, &boot.to_string()) {
            _ if *is_dead => Admission::Repeated,
            // Asking again joins the order under way. Another waits for its turn.
            _ if busy.is_some() => return (busy.as_ref()?.0 == order.fence).then_some(()),
            Admission::Stale if self.without == Some(Safeguard::Fencing) => Admission::Obey,
            admission => admission,
        };
        if admission != Admission::Obey {
            let effect = if admission == Admission::Repeated { Effect::Unknown } else { Effect::NotSent };
            self.answer(world, order.fence, Some(effect));
            return Some(());
        }
        let pending = |call: Call, claim: &str| Pending {
            call,
            node,
            claim: usize::from(call.layer == Layer::Publish && claim.ends_with('1')),
        };
        for leftover in site.leftovers(order) {
            let call = pending(Call { layer: leftover.layer, direction: Direction::Down }, &leftover.path);
            self.send(world, call);
            self.end(world, call, true, None);
        }
        world.nodes[node].site.accept(order);
        if let Some(task) = &order.task {
            let call = pending(task.call, &task.claim);
            self.send(world, call);
            world.nodes[node].busy = Some((order.fence, call, task.clone()));
        }
        Some(())
    }

    /// Hands a call to the plugin, and judges it by what is really there.
    fn send(&self, world: &mut World, sent: Pending) {
        let Pending { call: Call { layer, direction }, node, claim } = sent;
        let is_published = (0..2).any(|claim| self.claims[claim].1 == node && world.may_be_published(node, claim));
        let opposite = if direction == Direction::Up { Direction::Down } else { Direction::Up };
        let breach = match (layer, direction) {
            _ if world.pending.contains(&Pending { call: Call { layer, direction: opposite }, ..sent }) => {
                Some(Breach::Overtook)
            }
            (Layer::Publish, Direction::Down) if world.claims[claim].task_runs => Some(Breach::UndidWhatIsInUse),
            (Layer::Stage, Direction::Down) if is_published => Some(Breach::UndidWhatIsInUse),
            (Layer::Attach, Direction::Down) if is_published || world.may_be_staged(node) => {
                Some(Breach::DetachedEarly)
            }
            _ => None,
        };
        world.breach = world.breach.or(breach);
        world.pending.insert(sent);
    }

    /// The plugin is done with a call, and whoever still waits for it hears so.
    fn end(&self, world: &mut World, ended: Pending, acted: bool, failure: Option<Effect>) {
        let Pending { call, node, claim } = ended;
        world.pending.remove(&ended);
        if acted {
            *match call.layer {
                Layer::Attach => &mut world.nodes[node].attached,
                Layer::Stage => &mut world.nodes[node].staged,
                Layer::Publish => &mut world.claims[claim].published,
            } = call.direction == Direction::Up;
        }
        if let Some((fence, _, task)) = world.nodes[node].busy.take_if(|(_, busy, _)| *busy == ended) {
            world.nodes[node].site.tenancy.as_mut().map(|own| own.node.conclude(&task, failure));
            self.answer(world, fence, failure);
        }
        let waits = |calling: &&Calling| {
            call.layer == Layer::Attach && calling.task.call == call && self.claims[calling.claim].1 == node
        };
        for fence in world.controllers.iter().flatten().filter(waits).map(|calling| calling.fence).collect::<Vec<_>>() {
            self.answer(world, fence, failure);
        }
    }

    fn abandon(&self, world: &mut World, node: usize) {
        if let Some((fence, ..)) = world.nodes[node].busy.take() {
            self.answer(world, fence, Some(Effect::Unknown));
        }
    }

    /// The controller that waits on `fence`, if one does, records the outcome by compare-and-set.
    fn answer(&self, world: &mut World, fence: u64, failure: Option<Effect>) {
        let waiting = world.controllers.iter_mut().find_map(|slot| slot.take_if(|calling| calling.fence == fence));
        let Some(Calling { claim, mut task, mut holds, .. }) = waiting.filter(|_| world.revision == fence) else {
            return;
        };
        let is_hasty = self.without == Some(Safeguard::Settling) && failure == Some(Effect::Unknown);
        if is_hasty {
            task.before = Progress::Raising;
        }
        let failure = if is_hasty { Some(Effect::Partial) } else { failure };
        holds.nodes.get_mut(NODES[self.claims[claim].1]).map(|stay| stay.conclude(&task, failure));
        // A write that changes nothing is not made.
        if Some(&holds) != world.holds.as_ref() {
            Self::store(world, holds);
        }
    }
}

//! The actions that can happen next in the model.

use super::world::{CallInFlight, Node, PendingCall, Violation, World};
use super::{NODES, Safeguard, Scenario, machine, options, placement};
use crate::machine::{
    Admission, AttachmentView, Call, Comparison, Corrections, Direction, Effect, FencedRequest, FirstReport, Intent,
    Layer, Next, Progress, Step, VolumeRecord, VolumeReport,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// The controller takes a claim's next step.
    Step(usize),
    /// The controller compares a node's report with the record.
    Sweep(usize),
    Deliver(usize),
    Land(PendingCall),
    Boot(usize),
    // Users take the next three actions.
    StartTask(usize),
    Release(usize),
    DeclareOff(usize),
    // The other actions are faults.
    /// The controller gives up on its call, which stays under way. A lost reply looks the same.
    TimeOut,
    ControllerCrashes,
    /// The controller loses its lease in the middle of a call, and goes on with it.
    LoseLease,
    LoseRequest(usize),
    RepeatRequest(usize),
    /// The plugin answers with an error, having acted or not.
    Fail(PendingCall, bool),
    /// The plugin is killed, and the call with it.
    PluginCrashes(PendingCall),
    /// The node's service gives up on a call that stays under way, as it does when it is killed.
    NodeServiceCrashes(usize),
    PowerOff(usize),
    /// A copy of NATS is taken. It is this that counts as the fault, so that no run takes one in vain.
    BackUp,
    Rewind(bool),
}

impl Action {
    fn is_a_fault(self) -> bool {
        use Action::{Boot, DeclareOff, Deliver, Land, Release, Rewind, StartTask, Step, Sweep};
        !matches!(
            self,
            Rewind(_) | Step(_) | Sweep(_) | Deliver(_) | Land(_) | Boot(_) | StartTask(_) | Release(_) | DeclareOff(_)
        )
    }
}

impl Scenario {
    pub(super) fn moves(&self, world: &World, moves: &mut Vec<Action>) {
        for index in 0..2 {
            moves.extend(
                [Action::Step, Action::Sweep, Action::Boot, Action::StartTask, Action::Release, Action::DeclareOff]
                    .map(|of| of(index)),
            );
        }
        moves.extend(
            (0..world.requests.len()).map(Action::Deliver).chain(world.pending.iter().copied().map(Action::Land)),
        );
        moves.extend([false, true].map(Action::Rewind));
        if world.faults_left > 0 {
            moves.extend([Action::BackUp, Action::TimeOut, Action::ControllerCrashes, Action::LoseLease]);
            moves.extend((0..world.requests.len()).flat_map(|at| [Action::LoseRequest(at), Action::RepeatRequest(at)]));
            let failures = |&call| [Action::Fail(call, true), Action::Fail(call, false), Action::PluginCrashes(call)];
            moves.extend(world.pending.iter().flat_map(failures));
            moves.extend(
                self.claims.iter().flat_map(|(_, node)| [Action::NodeServiceCrashes(*node), Action::PowerOff(*node)]),
            );
        }
    }

    /// Checks whether anything happens with no fault, and nothing more from a user.
    pub(super) fn can_go_on(&self, world: &World) -> bool {
        let moves = (0..2).flat_map(|index| [Action::Boot(index), Action::Step(index), Action::Sweep(index)]);
        !world.requests.is_empty()
            || !world.pending.is_empty()
            || moves.into_iter().any(|step| self.make(world, step).is_some())
    }

    /// Returns `None` if the action cannot be taken now.
    pub(super) fn make(&self, before: &World, step: Action) -> Option<World> {
        if !self.is_possible(before, step) {
            return None;
        }
        let mut world = before.clone();
        world.faults_left -= u8::from(step.is_a_fault());
        match step {
            Action::Step(claim) => self.step(&mut world, claim)?,
            Action::Sweep(node) => self.sweep(&mut world, node)?,
            Action::Deliver(at) | Action::RepeatRequest(at) => {
                let (node, request) =
                    if step == Action::Deliver(at) { world.requests.remove(at) } else { world.requests[at].clone() };
                self.deliver(&mut world, node, &request)?;
            }
            Action::LoseRequest(at) => {
                let (_, request) = world.requests.remove(at);
                self.answer(&mut world, request.fence, Some(Effect::Unknown));
            }
            Action::Land(call) => self.end(&mut world, call, true, None),
            Action::Fail(call, acted) => self.end(&mut world, call, acted, Some(Effect::Partial)),
            Action::PluginCrashes(call) => self.end(&mut world, call, false, Some(Effect::Unknown)),
            Action::Boot(node) => {
                (world.nodes[node].is_dead, world.nodes[node].boot) = (false, world.nodes[node].boot + 1)
            }
            Action::StartTask(claim) => world.claims[claim].task_runs = true,
            Action::Release(claim) => {
                (world.claims[claim].task_runs, world.claims[claim].intent) = (false, Intent::RELEASE)
            }
            Action::DeclareOff(claim) => {
                let off = Some(u64::from(world.nodes[self.claims[claim].1].boot) + 1);
                world.claims[claim].intent = Intent::Release { off, existing: None };
            }
            Action::TimeOut => {
                let fence = world.controllers[0].as_ref()?.fence;
                self.answer(&mut world, fence, Some(Effect::Unknown));
            }
            Action::ControllerCrashes => {
                world.controllers[0] = None;
                world.restart_controller();
            }
            Action::LoseLease => {
                world.controllers = [None, world.controllers[0].take()];
                world.restart_controller();
            }
            Action::BackUp => world.back_up(),
            Action::Rewind(loses_releases) => world.rewind(loses_releases)?,
            Action::NodeServiceCrashes(node) => self.abandon(&mut world, node),
            Action::PowerOff(node) => {
                self.abandon(&mut world, node);
                (world.nodes[node].is_dead, world.nodes[node].staged) = (true, false);
                world.pending.retain(|call| call.node != node || call.call.layer == Layer::Attach);
                for (claim, _) in world.claims.iter_mut().zip(&self.claims).filter(|(_, (_, at))| *at == node) {
                    (claim.published, claim.task_runs) = (false, false);
                }
            }
        }
        let turned_back = |(key, _): &(_, _)| {
            let hold = |world: &World| world.record.as_ref()?.of(key).map(|(_, hold)| (hold.id, hold.releasing));
            hold(before).is_some_and(|(id, releasing)| releasing && hold(&world) == Some((id, false)))
        };
        if world.rewinds == before.rewinds && self.claims.iter().any(turned_back) {
            world.violation = Some(Violation::TurnedBack);
        }
        // Revisions are renumbered only at events that cannot go on for ever, so that calls which do still show.
        let milestone = |world: &World| (world.unreported, world.record.as_ref().map(|record| record.all().count()));
        let is_routine = matches!(step, Action::Step(_) | Action::Sweep(_) | Action::Deliver(_) | Action::Land(_));
        if world == *before {
            return None;
        }
        if !is_routine || milestone(&world) != milestone(before) {
            world.renumber();
        }
        Some(world)
    }

    fn is_possible(&self, world: &World, step: Action) -> bool {
        let node_of = |claim: usize| &world.nodes[self.claims[claim].1];
        match step {
            // The two claims are alike, so it is enough that the first is the one to take a hold first.
            Action::Step(1) | Action::Release(0) | Action::DeclareOff(0) if world.claims[0].holds_taken == 0 => false,
            Action::Step(claim) => {
                world.controllers[0].is_none() && matches!(self.next(world, claim), Some(Next::Step(_)))
            }
            Action::Sweep(node) => {
                // Any other sweep finds nothing that matters.
                let is_of_use = world.nodes[node].boot > 0
                    || world.unreported[node].is_some()
                    || world.backup.is_some()
                    || world.rewinds > 0;
                world.controllers[0].is_none() && !world.nodes[node].is_dead && is_of_use
            }
            Action::BackUp => world.backup.is_none(),
            Action::Rewind(_) => {
                world.backup.is_some() && world.pending.iter().all(|sent| sent.call.layer != Layer::Attach)
            }
            Action::TimeOut | Action::ControllerCrashes | Action::LoseLease => world.controllers[0].is_some(),
            Action::Boot(node) => world.nodes[node].is_dead,
            Action::PowerOff(node) => !world.nodes[node].is_dead,
            Action::NodeServiceCrashes(node) => world.nodes[node].busy.is_some(),
            // A task starts on the controller's word, for this very boot.
            Action::StartTask(claim) => {
                let attachment = world.record.as_ref().and_then(|record| record.of(&self.claims[claim].0));
                let is_fresh = attachment
                    .is_some_and(|(attachment, _)| attachment.machine.boot == node_of(claim).boot.to_string());
                !world.claims[claim].task_runs
                    && !node_of(claim).is_dead
                    && is_fresh
                    && world.unreported[self.claims[claim].1].is_none()
                    && matches!(self.next(world, claim), Some(Next::Published(_)))
            }
            Action::Release(claim) => matches!(world.claims[claim].intent, Intent::Publish { .. }),
            Action::DeclareOff(claim) => node_of(claim).is_dead,
            _ => true,
        }
    }

    fn store(world: &mut World, record: VolumeRecord) {
        world.record = Some(record).filter(|record| !record.nodes.is_empty());
        world.revision += 1;
    }

    fn step(&self, world: &mut World, claim: usize) -> Option<()> {
        let (key, node) = &self.claims[claim];
        let Next::Step(step) = self.next(world, claim)? else { return None };
        let mut record = world.record.clone().unwrap_or_else(|| VolumeRecord::new(self.volume.clone()));
        let Node { is_dead, boot, .. } = world.nodes[*node];
        // A call to a node that is away, or whose reboot is not on record yet, changes nothing. It is left out, so that runs end.
        let is_in_touch = !is_dead
            && record.nodes.get(NODES[*node]).is_none_or(|attachment| attachment.machine.boot == boot.to_string());
        if !self.has_asked_enough(world, claim, &step) {
            return None;
        }
        match step {
            Step::TakeHold(hold) if is_in_touch => {
                world.claims[claim].holds_taken += 1;
                let id = 2 * world.claims[claim].holds_taken + claim as u64;
                record.take(key, placement(key, boot), &options(id, hold.read_only))
            }
            // Even a node that is up may seem silent.
            Step::WriteOff => {
                world.written_off.insert(record.of(key)?.0.id);
                record.write_off(key)
            }
            Step::ReleaseHold => drop(record.release_hold(key)),
            Step::Call { call, goal } if is_in_touch || call.layer == Layer::Attach => {
                let (operation, fence) =
                    (record.checkpoint(key, call, goal, Some(world.revision))?, world.revision + 1);
                // The revision does its job here, and it would only tell equal states apart.
                record.calls = 0;
                world.controllers[0] =
                    Some(CallInFlight { claim, operation: operation.clone(), record: record.clone(), fence });
                let attachment = record.nodes[NODES[*node]].clone();
                if call.layer != Layer::Attach {
                    world.requests.push((
                        *node,
                        FencedRequest { fence, view: self.view(attachment), operation: Some(operation) },
                    ));
                } else if attachment.machine.node_id == machine(NODES[*node], 0).node_id {
                    self.send(world, PendingCall { call, node: *node, claim: 0 });
                } else {
                    world.violation = Some(Violation::WrongNodeId);
                }
                if self.without == Some(Safeguard::WriteAhead) {
                    record = world.record.clone()?;
                }
            }
            _ => return None,
        }
        Self::store(world, record);
        Some(())
    }

    /// Checks that each node the step depends on has answered since the controller started, or is declared off.
    fn has_asked_enough(&self, world: &World, claim: usize, step: &Step) -> bool {
        let has_reported = |claim: usize| world.unreported[self.claims[claim].1].is_none();
        let may_be_silent = |claim: usize| !world.has_lost_the_return_of(self.claims[claim].1);
        let is_off = |claim: usize| {
            may_be_silent(claim) && matches!(world.claims[claim].intent, Intent::Release { off: Some(_), .. })
        };
        let is_grant = step.grant(&self.claims[claim].0, world.record.as_ref()).is_some();
        let attachment = world.record.as_ref().and_then(|record| record.of(&self.claims[claim].0));
        let needs_no_node = match step {
            Step::Call { call, .. } => call.layer == Layer::Attach,
            step => matches!(step, Step::WriteOff | Step::ReleaseHold),
        };
        let is_written_off = may_be_silent(claim) && attachment.is_some_and(|(attachment, _)| attachment.written_off);
        (has_reported(claim) || (needs_no_node && (is_off(claim) || is_written_off)))
            && (!is_grant
                || has_reported(1 - claim)
                || is_off(1 - claim)
                || self.without == Some(Safeguard::AskingFirst))
    }

    fn view(&self, attachment: crate::machine::Attachment) -> AttachmentView {
        AttachmentView { name: "v".parse().unwrap(), volume: self.volume.clone(), attachment }
    }

    fn sweep(&self, world: &mut World, node: usize) -> Option<()> {
        let Node { node_record, boot, .. } = &world.nodes[node];
        let report = node_record.view.clone().map(|view| VolumeReport {
            fence: node_record.fence,
            view,
            lost: Vec::new(),
            is_mounted: false,
        });
        let declared_off = |name: &str| match world.claims[usize::from(name.ends_with('1'))].intent {
            Intent::Release { off, .. } => off,
            Intent::Publish { .. } => None,
        };
        let (machine, last_fence) = (&machine(NODES[node], *boot), node_record.fence);
        let first = world.unreported[node].map(|known_up_to| FirstReport {
            is_unknown_to_records: report.is_some() && last_fence > known_up_to,
            departed: Some(last_fence).filter(|_| report.is_none()),
            has_stray: false,
        });
        let review = Comparison {
            node: NODES[node],
            machine,
            report: report.as_ref(),
            first: first.filter(|_| self.without != Some(Safeguard::NodeReports)),
            is_written_off: node_record.view.as_ref().is_some_and(|own| world.written_off.contains(&own.attachment.id)),
            is_current: true,
            declared_off: &declared_off,
        };
        let Corrections { record, cleanup, .. } = review.of(world.record.as_ref());
        let cleanup = cleanup
            .filter(|_| first.is_none() && world.requests.iter().all(|(_, request)| request.operation.is_some()));
        // Later requests outrank those that the records have lost.
        (world.unreported[node], world.revision) = (None, world.revision.max(last_fence));
        if record.is_none() && cleanup.is_none() {
            return Some(());
        }
        (world.record, world.revision) = (record.or(world.record.take()), world.revision + 1);
        world
            .requests
            .extend(cleanup.map(|view| (node, FencedRequest { fence: world.revision, view, operation: None })));
        Some(())
    }

    fn deliver(&self, world: &mut World, node: usize, request: &FencedRequest) -> Option<()> {
        let Node { is_dead, boot, node_record, busy, .. } = &world.nodes[node];
        let admission = match node_record.admit(request, &boot.to_string()) {
            _ if *is_dead => Admission::Repeated,
            // Asking again joins the request under way. Another request waits.
            _ if busy.is_some() => return (busy.as_ref()?.0 == request.fence).then_some(()),
            Admission::Stale if self.without == Some(Safeguard::Fencing) => Admission::Accept,
            admission => admission,
        };
        if admission != Admission::Accept {
            let effect = if admission == Admission::Repeated { Effect::Unknown } else { Effect::NotSent };
            self.answer(world, request.fence, Some(effect));
            return Some(());
        }
        let pending = |call: Call, claim: &str| PendingCall {
            call,
            node,
            claim: usize::from(call.layer == Layer::Publish && claim.ends_with('1')),
        };
        for leftover in node_record.leftovers(request) {
            let call = pending(Call { layer: leftover.layer, direction: Direction::Down }, &leftover.path);
            self.send(world, call);
            self.end(world, call, true, None);
        }
        world.nodes[node].node_record.accept(request);
        if let Some(operation) = &request.operation {
            let call = pending(operation.call, &operation.claim);
            self.send(world, call);
            world.nodes[node].busy = Some((request.fence, call, operation.clone()));
        }
        Some(())
    }

    /// Hands a call to the plugin, and judges it by what is really there.
    fn send(&self, world: &mut World, sent: PendingCall) {
        let PendingCall { call: Call { layer, direction }, node, claim } = sent;
        let is_published = (0..2).any(|claim| self.claims[claim].1 == node && world.may_be_published(node, claim));
        let opposite = if direction == Direction::Up { Direction::Down } else { Direction::Up };
        let violation = match (layer, direction) {
            _ if world.pending.contains(&PendingCall { call: Call { layer, direction: opposite }, ..sent }) => {
                Some(Violation::Overtook)
            }
            (Layer::Publish, Direction::Down) if world.claims[claim].task_runs => Some(Violation::UndidWhatIsInUse),
            (Layer::Stage, Direction::Down) if is_published => Some(Violation::UndidWhatIsInUse),
            (Layer::Attach, Direction::Down) if is_published || world.may_be_staged(node) => {
                Some(Violation::DetachedEarly)
            }
            _ => None,
        };
        world.violation = world.violation.or(violation);
        world.pending.insert(sent);
    }

    /// The plugin is done with a call, and whoever still waits for it hears so.
    fn end(&self, world: &mut World, ended: PendingCall, acted: bool, failure: Option<Effect>) {
        let PendingCall { call, node, claim } = ended;
        world.pending.remove(&ended);
        if acted {
            *match call.layer {
                Layer::Attach => &mut world.nodes[node].attached,
                Layer::Stage => &mut world.nodes[node].staged,
                Layer::Publish => &mut world.claims[claim].published,
            } = call.direction == Direction::Up;
        }
        if let Some((fence, _, operation)) = world.nodes[node].busy.take_if(|(_, busy, _)| *busy == ended) {
            world.nodes[node].node_record.view.as_mut().map(|own| own.attachment.record_outcome(&operation, failure));
            self.answer(world, fence, failure);
        }
        let waits = |calling: &&CallInFlight| {
            call.layer == Layer::Attach && calling.operation.call == call && self.claims[calling.claim].1 == node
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
        let Some(CallInFlight { claim, mut operation, mut record, .. }) = waiting.filter(|_| world.revision == fence)
        else {
            return;
        };
        let is_hasty = self.without == Some(Safeguard::Settling) && failure == Some(Effect::Unknown);
        if is_hasty {
            operation.before = Progress::Raising;
        }
        let failure = if is_hasty { Some(Effect::Partial) } else { failure };
        record
            .nodes
            .get_mut(NODES[self.claims[claim].1])
            .map(|attachment| attachment.record_outcome(&operation, failure));
        // A write that changes nothing is not made.
        if Some(&record) != world.record.as_ref() {
            Self::store(world, record);
        }
    }
}

//! The model's state, and what can be said of it.

use std::collections::BTreeSet;

use super::{NODES, Scenario};
use crate::machine::{
    AttachmentView, Call, Direction, FencedRequest, Intent, Layer, Next, NodeRecord, Operation, Progress, VolumeRecord,
    plan,
};

/// The plugin has been sent this call, and has yet to carry it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PendingCall {
    pub(super) call: Call,
    pub(super) node: usize,
    /// The claim is 0 unless the call is a publish or an unpublish.
    pub(super) claim: usize,
}

/// A controller keeps this between a checkpoint and the end of its call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct CallInFlight {
    pub(super) claim: usize,
    pub(super) operation: Operation,
    pub(super) record: VolumeRecord,
    pub(super) fence: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub(super) is_dead: bool,
    pub(super) boot: u8,
    pub(super) node_record: NodeRecord,
    /// The node's service is carrying out the request with this fence and call.
    pub(super) busy: Option<(u64, PendingCall, Operation)>,
    pub(super) attached: bool,
    pub(super) staged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Claim {
    pub(super) intent: Intent,
    pub(super) published: bool,
    pub(super) task_runs: bool,
    pub(super) holds_taken: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Violation {
    UndidWhatIsInUse,
    DetachedEarly,
    Overtook,
    TurnedBack,
    WrongNodeId,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Backup {
    pub(super) record: Option<VolumeRecord>,
    pub(super) written_off: BTreeSet<u64>,
    pub(super) revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct World {
    pub(super) record: Option<VolumeRecord>,
    /// The attachments with these ids were ended without their nodes.
    pub(super) written_off: BTreeSet<u64>,
    pub(super) revision: u64,
    pub(super) backup: Option<Backup>,
    pub(super) rewinds: u8,
    /// Each node that has not answered since the controller started has the revision of that start here.
    pub(super) unreported: [Option<u64>; 2],
    /// The first controller has the lease, and the second has lost it in the middle of a call.
    pub(super) controllers: [Option<CallInFlight>; 2],
    /// Each request is on its way to a node.
    pub(super) requests: Vec<(usize, FencedRequest)>,
    pub(super) pending: BTreeSet<PendingCall>,
    pub(super) nodes: [Node; 2],
    pub(super) claims: [Claim; 2],
    pub(super) faults_left: u8,
    pub(super) violation: Option<Violation>,
}

impl World {
    pub(super) fn new(faults_left: u8) -> Self {
        let claims = [(); 2].map(|()| Claim {
            intent: Intent::Publish { read_only: false },
            published: false,
            task_runs: false,
            holds_taken: 0,
        });
        let (record, controllers, requests, pending, nodes) = Default::default();
        let (written_off, backup, rewinds, unreported) = Default::default();
        Self {
            record,
            written_off,
            revision: 1,
            backup,
            rewinds,
            unreported,
            controllers,
            requests,
            pending,
            nodes,
            claims,
            faults_left,
            violation: None,
        }
    }

    /// A controller takes over, and knows only what is stored.
    pub(super) fn restart_controller(&mut self) {
        self.unreported = [Some(self.revision); 2];
    }

    pub(super) fn back_up(&mut self) {
        let (record, written_off, revision) = (self.record.clone(), self.written_off.clone(), self.revision);
        self.backup = Some(Backup { record, written_off, revision });
    }

    /// The records and the controller go back together. With `loses_releases`, so do the claims' messages.
    pub(super) fn rewind(&mut self, loses_releases: bool) -> Option<()> {
        let Backup { record, written_off, revision } = self.backup.take()?;
        (self.record, self.written_off, self.revision, self.rewinds) =
            (record, written_off, revision, self.rewinds + 1);
        self.claims
            .iter_mut()
            .filter(|_| loses_releases)
            .for_each(|claim| claim.intent = Intent::Publish { read_only: false });
        (self.controllers, self.requests) = Default::default();
        // A call that is under way goes on, but nobody waits for its answer.
        self.nodes.iter_mut().flat_map(|node| &mut node.busy).for_each(|(fence, ..)| *fence = 0);
        self.restart_controller();
        Some(())
    }

    /// Only the order of revisions matters. Closing the gaps between them lets many histories end in one state.
    pub(super) fn renumber(&mut self) {
        let (mut all, mut records, mut views) =
            (vec![&mut self.revision], Vec::from_iter(&mut self.record), Vec::new());
        all.extend(self.unreported.iter_mut().flatten());
        if let Some(Backup { revision, record, .. }) = &mut self.backup {
            all.push(revision);
            records.extend(record);
        }
        for CallInFlight { fence, record, .. } in self.controllers.iter_mut().flatten() {
            all.push(fence);
            records.push(record);
        }
        for (_, FencedRequest { fence, view, .. }) in &mut self.requests {
            all.push(fence);
            views.push(view);
        }
        for Node { node_record, busy, .. } in &mut self.nodes {
            all.extend(busy.iter_mut().map(|(fence, ..)| fence).chain([&mut node_record.fence]));
            views.extend(&mut node_record.view);
        }
        let attachments = records.into_iter().flat_map(|record| record.nodes.values_mut());
        all.extend(
            attachments
                .chain(views.into_iter().map(|view| &mut view.attachment))
                .map(|attachment| &mut attachment.requested_after),
        );
        let used: BTreeSet<u64> = all.iter().map(|fence| **fence).chain([0]).collect();
        all.into_iter().for_each(|fence| *fence = used.range(..*fence).count() as u64);
    }

    fn may_rise(&self, layer: Layer, node: usize, claim: usize) -> bool {
        self.pending.contains(&PendingCall { call: Call { layer, direction: Direction::Up }, node, claim })
    }

    pub(super) fn may_be_attached(&self, node: usize) -> bool {
        self.nodes[node].attached || self.may_rise(Layer::Attach, node, 0)
    }

    pub(super) fn may_be_staged(&self, node: usize) -> bool {
        self.nodes[node].staged || self.may_rise(Layer::Stage, node, 0)
    }

    pub(super) fn may_be_published(&self, node: usize, claim: usize) -> bool {
        self.claims[claim].published || self.may_rise(Layer::Publish, node, claim)
    }

    /// Says whether a rewind may have lost that this node came back and obeyed a request. Such a node is taken to
    /// answer when it is asked. If it were silent, nothing would tell it from one that is still off.
    pub(super) fn has_lost_the_return_of(&self, node: usize) -> bool {
        let Node { is_dead, boot, node_record, .. } = &self.nodes[node];
        let has_obeyed = |view: &AttachmentView| view.attachment.machine.boot == boot.to_string();
        self.rewinds > 0 && !is_dead && node_record.view.as_ref().is_some_and(has_obeyed)
    }

    pub(super) fn has_an_abandoned_call(&self) -> bool {
        !self.pending.is_empty() && self.controllers.iter().all(Option::is_none)
    }

    pub(super) fn has_a_stale_request(&self) -> bool {
        self.requests.iter().any(|(node, request)| request.fence < self.nodes[*node].node_record.fence)
    }

    pub(super) fn has_a_write_off(&self) -> bool {
        self.record.iter().flat_map(|record| record.nodes.values()).any(|attachment| attachment.written_off)
    }
}

impl Scenario {
    pub(super) fn next(&self, world: &World, claim: usize) -> Option<Next> {
        plan(&self.claims[claim].0, &world.claims[claim].intent, Some(&self.volume), world.record.as_ref()).ok()
    }

    pub(super) fn is_in_order(&self, world: &World) -> bool {
        self.claims.iter().zip(&world.claims).all(|((_, node), claim)| {
            let node = &world.nodes[*node];
            [claim.task_runs, claim.published, node.staged, node.attached].is_sorted()
        })
    }

    /// Checks that the record covers all that is in the plugin, or may yet be.
    pub(super) fn is_covered(&self, world: &World) -> bool {
        self.claims.iter().enumerate().all(|(claim, (key, node))| {
            let attachment = world.record.as_ref().and_then(|record| record.nodes.get(NODES[*node]));
            let hold = attachment.and_then(|attachment| attachment.claims.get(key.name.as_str()));
            let layers = [
                (world.may_be_attached(*node), attachment.map(|attachment| attachment.attach)),
                (world.may_be_staged(*node), attachment.map(|attachment| attachment.stage)),
                (world.may_be_published(*node, claim), hold.map(|hold| hold.publish)),
            ];
            layers
                .iter()
                .all(|(may_be, recorded)| !may_be || recorded.is_some_and(|progress| progress != Progress::Down))
        })
    }

    /// Every claim is as it was asked to be, or waits for one that is published.
    pub(super) fn is_done(&self, world: &World) -> bool {
        let is_met = |claim: usize| match (self.next(world, claim), world.claims[claim].published) {
            (Some(Next::Published(_)), published) => published,
            (Some(Next::Released), published) => !published,
            (Some(Next::Step(_)), _) => false,
            (None, _) => world.claims[1 - claim].published && world.claims[1 - claim].intent != Intent::RELEASE,
        };
        (0..2).all(is_met) && world.pending.is_empty()
    }
}

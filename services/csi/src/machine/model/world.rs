//! The model's state, and what can be said of it.

use std::collections::BTreeSet;

use super::{NODES, Setting};
use crate::machine::{Call, Direction, Holds, Layer, Next, Order, Progress, Site, Task, Wish, plan};

/// A call that the plugin has been sent, and has yet to carry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Pending {
    pub(super) call: Call,
    pub(super) node: usize,
    /// 0 but for a publish or an unpublish.
    pub(super) claim: usize,
}

/// A controller between a checkpoint and the end of its call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Calling {
    pub(super) claim: usize,
    pub(super) task: Task,
    pub(super) holds: Holds,
    pub(super) fence: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub(super) is_dead: bool,
    pub(super) boot: u8,
    pub(super) site: Site,
    /// The fence, and the call, of the order that its service is carrying out.
    pub(super) busy: Option<(u64, Pending, Task)>,
    pub(super) attached: bool,
    pub(super) staged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Claim {
    pub(super) wish: Wish,
    pub(super) published: bool,
    pub(super) task_runs: bool,
    pub(super) holds_taken: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Breach {
    UndidWhatIsInUse,
    DetachedEarly,
    Overtook,
    TurnedBack,
    WrongNodeId,
}

/// A copy of the records.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Backup {
    pub(super) holds: Option<Holds>,
    pub(super) written_off: BTreeSet<u64>,
    pub(super) revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct World {
    pub(super) holds: Option<Holds>,
    /// The ids of the stays that were ended without their nodes.
    pub(super) written_off: BTreeSet<u64>,
    pub(super) revision: u64,
    pub(super) backup: Option<Backup>,
    pub(super) rewinds: u8,
    /// For each node that has not answered since the controller started, the revision at that start.
    pub(super) unheard: [Option<u64>; 2],
    /// The one with the lease, and one that has lost it in the middle of a call.
    pub(super) controllers: [Option<Calling>; 2],
    /// On their way, each to a node.
    pub(super) orders: Vec<(usize, Order)>,
    pub(super) pending: BTreeSet<Pending>,
    pub(super) nodes: [Node; 2],
    pub(super) claims: [Claim; 2],
    pub(super) faults_left: u8,
    pub(super) breach: Option<Breach>,
}

impl World {
    pub(super) fn new(faults_left: u8) -> Self {
        let claims = [(); 2].map(|()| Claim {
            wish: Wish::Publish { read_only: false },
            published: false,
            task_runs: false,
            holds_taken: 0,
        });
        let (holds, controllers, orders, pending, nodes) = Default::default();
        let (written_off, backup, rewinds, unheard) = Default::default();
        Self {
            holds,
            written_off,
            revision: 1,
            backup,
            rewinds,
            unheard,
            controllers,
            orders,
            pending,
            nodes,
            claims,
            faults_left,
            breach: None,
        }
    }

    /// A controller takes over, and knows only what is stored.
    pub(super) fn begin_term(&mut self) {
        self.unheard = [Some(self.revision); 2];
    }

    pub(super) fn back_up(&mut self) {
        let (holds, written_off, revision) = (self.holds.clone(), self.written_off.clone(), self.revision);
        self.backup = Some(Backup { holds, written_off, revision });
    }

    /// The records and the controller go back together. With `loses_releases`, so do the claims' messages.
    pub(super) fn rewind(&mut self, loses_releases: bool) -> Option<()> {
        let Backup { holds, written_off, revision } = self.backup.take()?;
        (self.holds, self.written_off, self.revision, self.rewinds) = (holds, written_off, revision, self.rewinds + 1);
        self.claims
            .iter_mut()
            .filter(|_| loses_releases)
            .for_each(|claim| claim.wish = Wish::Publish { read_only: false });
        (self.controllers, self.orders) = Default::default();
        // A call that is under way goes on, but nobody waits for its answer.
        self.nodes.iter_mut().flat_map(|node| &mut node.busy).for_each(|(fence, ..)| *fence = 0);
        self.begin_term();
        Some(())
    }

    /// Only the order of revisions matters. Closing the gaps between them lets many histories end in one state.
    pub(super) fn renumber(&mut self) {
        let (mut all, mut records, mut tenancies) =
            (vec![&mut self.revision], Vec::from_iter(&mut self.holds), Vec::new());
        all.extend(self.unheard.iter_mut().flatten());
        if let Some(Backup { revision, holds, .. }) = &mut self.backup {
            all.push(revision);
            records.extend(holds);
        }
        for Calling { fence, holds, .. } in self.controllers.iter_mut().flatten() {
            all.push(fence);
            records.push(holds);
        }
        for (_, Order { fence, tenancy, .. }) in &mut self.orders {
            all.push(fence);
            tenancies.push(tenancy);
        }
        for Node { site, busy, .. } in &mut self.nodes {
            all.extend(busy.iter_mut().map(|(fence, ..)| fence).chain([&mut site.fence]));
            tenancies.extend(&mut site.tenancy);
        }
        let stays = records.into_iter().flat_map(|holds| holds.nodes.values_mut());
        all.extend(
            stays.chain(tenancies.into_iter().map(|tenancy| &mut tenancy.node)).map(|stay| &mut stay.ordered_after),
        );
        let used: BTreeSet<u64> = all.iter().map(|fence| **fence).chain([0]).collect();
        all.into_iter().for_each(|fence| *fence = used.range(..*fence).count() as u64);
    }

    fn may_rise(&self, layer: Layer, node: usize, claim: usize) -> bool {
        self.pending.contains(&Pending { call: Call { layer, direction: Direction::Up }, node, claim })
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

    pub(super) fn has_an_abandoned_call(&self) -> bool {
        !self.pending.is_empty() && self.controllers.iter().all(Option::is_none)
    }

    pub(super) fn has_a_stale_order(&self) -> bool {
        self.orders.iter().any(|(node, order)| order.fence < self.nodes[*node].site.fence)
    }

    pub(super) fn has_a_write_off(&self) -> bool {
        self.holds.iter().flat_map(|holds| holds.nodes.values()).any(|stay| stay.written_off)
    }
}

impl Setting {
    pub(super) fn next(&self, world: &World, claim: usize) -> Option<Next> {
        plan(&self.claims[claim].0, &world.claims[claim].wish, Some(&self.volume), world.holds.as_ref()).ok()
    }

    pub(super) fn is_in_order(&self, world: &World) -> bool {
        self.claims.iter().zip(&world.claims).all(|((_, node), claim)| {
            let node = &world.nodes[*node];
            [claim.task_runs, claim.published, node.staged, node.attached].is_sorted()
        })
    }

    /// Whether the record owns up to all that is in the plugin, or may yet be.
    pub(super) fn is_covered(&self, world: &World) -> bool {
        self.claims.iter().enumerate().all(|(claim, (key, node))| {
            let stay = world.holds.as_ref().and_then(|holds| holds.nodes.get(NODES[*node]));
            let hold = stay.and_then(|stay| stay.claims.get(key.name.as_str()));
            let layers = [
                (world.may_be_attached(*node), stay.map(|stay| stay.attach)),
                (world.may_be_staged(*node), stay.map(|stay| stay.stage)),
                (world.may_be_published(*node, claim), hold.map(|hold| hold.publish)),
            ];
            layers.iter().all(|(may_be, record)| !may_be || record.is_some_and(|progress| progress != Progress::Down))
        })
    }

    /// Every claim is as it was asked to be, or waits for one that is published.
    pub(super) fn is_done(&self, world: &World) -> bool {
        let is_met = |claim: usize| match (self.next(world, claim), world.claims[claim].published) {
            (Some(Next::Published(_)), published) => published,
            (Some(Next::Released), published) => !published,
            (Some(Next::Step(_)), _) => false,
            (None, _) => world.claims[1 - claim].published && world.claims[1 - claim].wish != Wish::RELEASE,
        };
        (0..2).all(is_met) && world.pending.is_empty()
    }
}

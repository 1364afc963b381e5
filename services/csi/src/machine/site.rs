//! A node's own record of one volume, and what it makes of an order.

use std::collections::BTreeSet;

use pillion_schemas::Name;
use serde::{Deserialize, Serialize};

use super::{Call, Layer, OnNode, Progress};
use crate::calls::Volume;

/// A volume's stay on one node, as the controller has it on record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Tenancy {
    /// Of the `volume` resource.
    pub(crate) name: Name,
    pub(crate) volume: Volume,
    pub(crate) node: OnNode,
}

/// One call, for one claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) claim: String,
    pub(crate) call: Call,
    /// Where the call's layer stood before it.
    pub(crate) before: Progress,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Order {
    /// The revision of the checkpoint that announced it.
    pub(crate) fence: u64,
    pub(crate) tenancy: Tenancy,
    /// With none, the node only clears away what `tenancy` no longer has.
    pub(crate) task: Option<Task>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    /// The highest obeyed. A stale order may come at any time, so it is kept for good, or [folded](Site::fold).
    pub(crate) fence: u64,
    /// From the last order, with its outcome. It is what the node reports if the controller's record is lost.
    pub(crate) tenancy: Option<Tenancy>,
    /// The paths that were seen to have a mount at or below them. Not every plugin mounts.
    pub(crate) mounted: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Admission {
    Obey,
    /// It is about a stay that the node has already put behind it.
    Moot,
    /// The node has had a newer order.
    Stale,
    /// The node has had this very order, and has been restarted since.
    Repeated,
    /// After a reboot, nothing is mounted but on the controller's fresh word.
    OtherBoot,
}

/// A mount that the controller has given up, on someone's word that the node was off.
#[derive(Debug, PartialEq)]
pub(crate) struct Leftover {
    pub(crate) layer: Layer,
    pub(crate) path: String,
}

impl Tenancy {
    /// The same stay, ended.
    pub(crate) fn vacated(mut self) -> Self {
        self.node.claims.clear();
        (self.node.stage, self.node.attach) = (Progress::Down, Progress::Down);
        self
    }

    /// What may be mounted, targets first.
    pub(crate) fn paths(&self) -> impl Iterator<Item = (Layer, &str, Progress)> {
        let targets = self.node.claims.values().map(|hold| (Layer::Publish, hold.target_path.as_str(), hold.publish));
        let staging = self.node.staging_path.as_deref().map(|path| (Layer::Stage, path, self.node.stage));
        targets.chain(staging).filter(|(_, _, progress)| *progress != Progress::Down)
    }

    /// What this has and `newer` has not, in the order in which to undo it.
    pub(crate) fn leftovers(&self, newer: &OnNode) -> Vec<Leftover> {
        let id_at = |node: &OnNode, path: &str| {
            node.claims
                .values()
                .find(|hold| hold.target_path == path && hold.publish != Progress::Down)
                .map(|hold| hold.id)
        };
        let stays = |layer, path| match layer {
            _ if newer.id != self.node.id => false,
            Layer::Publish => id_at(newer, path) == id_at(&self.node, path),
            _ => newer.stage != Progress::Down,
        };
        let left = self.paths().filter(|(layer, path, _)| !stays(*layer, path));
        left.map(|(layer, path, _)| Leftover { layer, path: path.into() }).collect()
    }
}

impl Site {
    /// Of the sites that hold nothing, all but the newest `keep`, and one fence to stand for them all.
    ///
    /// It also refuses another volume's first order if that is older, and the controller then sends a new one.
    pub(crate) fn fold(mut sites: Vec<(String, Self)>, keep: usize) -> Option<(u64, Vec<String>)> {
        sites.retain(|(_, site)| site.tenancy.is_none());
        sites.sort_by_key(|(_, site)| site.fence);
        sites.truncate(sites.len().saturating_sub(keep));
        Some((sites.last()?.1.fence, sites.into_iter().map(|(name, _)| name).collect()))
    }

    pub(crate) fn admit(&self, order: &Order, boot: &str) -> Admission {
        let node = &order.tenancy.node;
        match &order.task {
            Some(_) if node.machine.boot != boot => Admission::OtherBoot,
            _ if order.fence < self.fence => Admission::Stale,
            _ if order.fence == self.fence => Admission::Repeated,
            None if self.tenancy.as_ref().is_none_or(|own| own.node.id != node.id) => Admission::Moot,
            _ => Admission::Obey,
        }
    }

    pub(crate) fn leftovers(&self, order: &Order) -> Vec<Leftover> {
        self.tenancy.as_ref().map_or(Vec::new(), |own| own.leftovers(&order.tenancy.node))
    }

    /// Puts the order on record, once the leftovers are gone and before its call is made.
    pub(crate) fn accept(&mut self, order: &Order) {
        self.fence = order.fence;
        self.tenancy = Some(order.tenancy.clone()).filter(|tenancy| !tenancy.node.claims.is_empty());
        self.mounted.retain(|path| order.tenancy.paths().any(|(_, kept, _)| kept == path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fold_takes_the_oldest_and_keeps_their_highest_fence() {
        let sites = || Vec::from([7, 3, 9, 5].map(|fence| (format!("s{fence}"), Site { fence, ..Site::default() })));
        assert_eq!(Site::fold(sites(), 2), Some((5, vec!["s3".into(), "s5".into()])));
        assert_eq!(Site::fold(sites(), 4), None);
    }
}

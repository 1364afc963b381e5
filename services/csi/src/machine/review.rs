//! Comparing what a node reports of one volume with the controller's record.

use serde::{Deserialize, Serialize};

use super::{FirstWord, Holds, Machine, Superseded, Tenancy};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Of the last order.
    pub(crate) fence: u64,
    pub(crate) tenancy: Tenancy,
    /// Paths that should be mounted, and are not.
    pub(crate) lost: Vec<String>,
}

pub(crate) struct Review<'a> {
    pub(crate) node: &'a str,
    pub(crate) machine: &'a Machine,
    pub(crate) report: Option<&'a Report>,
    /// If the node's word outranks the record.
    pub(crate) first: Option<FirstWord>,
    /// Whether the reported stay was ended without the node, and so with no order that it would remember.
    pub(crate) is_written_off: bool,
    /// Whether the record has stayed as it was since before the node was asked.
    pub(crate) is_current: bool,
    /// The generation at which a claim of the node says `node_is_off`, if it does.
    pub(crate) declared_off: &'a (dyn Fn(&str) -> Option<u64> + Sync),
}

#[derive(Default, PartialEq)]
pub(crate) struct Findings {
    /// The record, if it has to change.
    pub(crate) holds: Option<Holds>,
    /// The change brings back holds that the controller had lost.
    pub(crate) adopted: bool,
    pub(crate) superseded: Vec<Superseded>,
    /// What to tell the node, if it has more than this.
    pub(crate) tidy: Option<Tenancy>,
}

impl Review<'_> {
    pub(crate) fn of(&self, stored: Option<&Holds>) -> Findings {
        let (mut holds, mut findings) = (stored.cloned(), Findings::default());
        if let Some(first) = self.first.filter(|_| !self.is_written_off) {
            findings.adopted = self.merge(&mut holds, first);
        }
        if let Some(Report { tenancy, .. }) = self.report {
            findings.tidy = match holds.as_ref().and_then(|holds| holds.nodes.get(self.node)) {
                Some(stay) if stay.id == tenancy.node.id => {
                    (!tenancy.leftovers(stay).is_empty()).then(|| Tenancy { node: stay.clone(), ..tenancy.clone() })
                }
                _ => Some(tenancy.clone().vacated()),
            };
        }
        let stay = holds.as_mut().and_then(|holds| holds.nodes.get_mut(self.node));
        match stay.filter(|stay| stay.machine.is_same(self.machine)) {
            Some(stay) if stay.machine.boot != self.machine.boot => {
                stay.machine.boot.clone_from(&self.machine.boot);
                stay.attach.doubt();
                stay.stage.lose_track();
                stay.is_idle = true;
                for (name, hold) in &mut stay.claims {
                    hold.publish.lose_track();
                    hold.lapsed = (self.declared_off)(name).max(hold.lapsed);
                }
            }
            Some(stay) if self.is_current || findings.adopted => {
                // A node that has lost its state directory learns of the stay again from the calls.
                let report = self.report.filter(|report| report.tenancy.node.id == stay.id);
                let is_lost = |path: &String| report.is_none_or(|report| report.lost.contains(path));
                if stay.staging_path.as_ref().is_some_and(is_lost) {
                    stay.stage.doubt();
                }
                stay.claims
                    .values_mut()
                    .filter(|hold| is_lost(&hold.target_path))
                    .for_each(|hold| hold.publish.doubt());
            }
            _ => {}
        }
        let mut holds = holds.filter(|holds| Some(holds) != stored);
        if let Some(holds) = &mut holds {
            holds.end_idle_rivals();
            findings.superseded = holds.superseded(stored.unwrap_or(&Holds::new(holds.volume.clone())));
        }
        Findings { holds, ..findings }
    }

    /// Returns whether the node has told of holds that the record lacked.
    fn merge(&self, holds: &mut Option<Holds>, first: FirstWord) -> bool {
        let stay = holds.as_ref().and_then(|holds| holds.nodes.get(self.node));
        let is_its_own = stay.is_none_or(|stay| stay.machine.is_same(self.machine));
        let Some(Report { tenancy, .. }) = self.report else {
            holds.as_mut().filter(|_| is_its_own).into_iter().for_each(|holds| holds.take_silence(self.node, first));
            return false;
        };
        let mut merged = holds.clone().unwrap_or_else(|| Holds::new(tenancy.volume.clone()));
        let knew_more = merged.take_report(self.node, &tenancy.node, first);
        let unsettled = stay.map(|stay| stay.attach).filter(|attach| attach.is_unsettled());
        if let Some(stay) = merged.nodes.get_mut(self.node).filter(|_| knew_more) {
            // A node that was declared off may have a detach under way. With its mounts gone, that is safe to repeat.
            stay.attach = unsettled.filter(|_| stay.machine.boot != self.machine.boot).unwrap_or(stay.attach);
            stay.is_idle = false;
            // The node answers, so whatever says that it is off speaks of another time.
            stay.claims.iter_mut().for_each(|(name, hold)| hold.lapsed = (self.declared_off)(name).or(Some(0)));
        }
        if knew_more || (is_its_own && holds.is_some()) {
            *holds = Some(merged);
        }
        knew_more
    }
}

//! Comparing what a node reports of one volume with the controller's record.

use serde::{Deserialize, Serialize};

use super::{Holds, Machine, Tenancy};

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
    /// The controller's records reach back to this revision. Of earlier orders, it knows nothing.
    pub(crate) memory: u64,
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
    /// The change brings back a stay that the controller had lost.
    pub(crate) adopted: bool,
    /// What to tell the node, if it has more than this.
    pub(crate) tidy: Option<Tenancy>,
}

impl Review<'_> {
    pub(crate) fn of(&self, stored: Option<&Holds>) -> Findings {
        let (mut holds, mut findings) = (stored.cloned(), Findings::default());
        let stay = stored.and_then(|holds| holds.nodes.get(self.node));
        if let Some(Report { fence, tenancy, .. }) = self.report {
            match stay {
                None if *fence < self.memory && !self.is_written_off => {
                    let holds = holds.get_or_insert_with(|| Holds::new(tenancy.volume.clone()));
                    holds.nodes.insert(self.node.into(), tenancy.node.clone());
                    findings.adopted = true;
                }
                Some(stay) if stay.id == tenancy.node.id => {
                    let has_more = !tenancy.leftovers(stay).is_empty();
                    findings.tidy = has_more.then(|| Tenancy { node: stay.clone(), ..tenancy.clone() });
                }
                _ => findings.tidy = Some(tenancy.clone().vacated()),
            }
        }
        let stay = holds.as_mut().and_then(|holds| holds.nodes.get_mut(self.node));
        match stay.filter(|stay| stay.machine.is_same(self.machine)) {
            Some(stay) if stay.machine.boot != self.machine.boot => {
                stay.machine.boot.clone_from(&self.machine.boot);
                stay.attach.doubt();
                stay.stage.reboot();
                for (name, hold) in &mut stay.claims {
                    hold.publish.reboot();
                    hold.lapsed = (self.declared_off)(name).max(hold.lapsed);
                }
            }
            Some(stay) if self.is_current => {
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
        Findings { holds: holds.filter(|holds| Some(holds) != stored), ..findings }
    }
}

//! Tracks which nodes have been swept, and have reported, since the records were last loaded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::Locks;
use tokio::time::Instant;

use crate::paths::{belongs_to_volume, is_target_of};
use crate::protocol::Survey;

enum SweepState {
    /// The node was swept in this session of its connection.
    Swept(u64),
    /// The node has been out of touch, so it cleans up before anything else.
    Due(Instant),
    Failed(Instant, Fault),
}

/// A node has a last report only once its first is on record.
struct LastReport {
    at: Instant,
    /// The plugin's id for the node is empty if it has given none.
    id: String,
    strays: Vec<String>,
    /// The node has the volumes with these ids mounted, although the controller has given that up.
    leftovers: BTreeSet<String>,
}

struct Fleet {
    began: Instant,
    /// No request that came from these records has a higher fence.
    known_up_to: u64,
    /// NATS is known to have been up since this time.
    connected_since: Instant,
    sweeps: HashMap<String, SweepState>,
    reported: BTreeMap<String, LastReport>,
}

impl Default for Fleet {
    fn default() -> Self {
        let began = Instant::now();
        Self { began, known_up_to: 0, connected_since: began, sweeps: HashMap::new(), reported: BTreeMap::new() }
    }
}

#[derive(Default)]
pub(super) struct NodeTracker {
    fleet: Mutex<Fleet>,
    pub(super) locks: Locks,
}

impl NodeTracker {
    pub(super) fn reset(&self, known_up_to: u64) {
        *self.fleet.lock() = Fleet { known_up_to, ..Fleet::default() };
    }

    pub(super) fn known_up_to(&self) -> u64 {
        self.fleet.lock().known_up_to
    }

    pub(super) fn mark_due(&self, node: &str) {
        self.fleet.lock().sweeps.insert(node.into(), SweepState::Due(Instant::now()));
    }

    /// A new hold is never taken without a sweep. A release must not wait for one of a node that is dead.
    pub(super) fn is_due(&self, node: &str, for_a_new_hold: bool) -> bool {
        let fleet = self.fleet.lock();
        match fleet.sweeps.get(node) {
            Some(SweepState::Swept(_)) => false,
            Some(SweepState::Failed(..)) => for_a_new_hold || !fleet.reported.contains_key(node),
            Some(SweepState::Due(_)) | None => true,
        }
    }

    /// A node is unasked until a sweep of it has been tried.
    pub(super) fn is_unasked(&self, node: &str) -> bool {
        let fleet = self.fleet.lock();
        !fleet.reported.contains_key(node) && matches!(fleet.sweeps.get(node), None | Some(SweepState::Due(_)))
    }

    /// Returns the outcome of a sweep that makes one which was asked for at this time needless.
    pub(super) fn swept_since(&self, node: &str, asked: Instant) -> Option<Result<(), Fault>> {
        match self.fleet.lock().sweeps.get(node)? {
            SweepState::Swept(_) => Some(Ok(())),
            SweepState::Failed(at, fault) if *at >= asked => Some(Err(fault.clone())),
            _ => None,
        }
    }

    /// A sweep that went well gives the node's session.
    pub(super) fn end_sweep(&self, node: &str, began: Instant, swept: Result<u64, Fault>) {
        let sweeps = &mut self.fleet.lock().sweeps;
        // A node that has come back again meanwhile is still due.
        if !matches!(sweeps.get(node), Some(SweepState::Due(since)) if *since > began) {
            let state = swept.map_or_else(|fault| SweepState::Failed(Instant::now(), fault), SweepState::Swept);
            sweeps.insert(node.into(), state);
        }
    }

    pub(super) fn check_session(&self, node: &str, session: u64) -> Result<(), Fault> {
        if matches!(self.fleet.lock().sweeps.get(node), Some(SweepState::Swept(swept)) if *swept == session) {
            return Ok(());
        }
        self.mark_due(node);
        Err(just_back(node))
    }

    /// Call this once what the node has said is on record.
    pub(super) fn note_report(&self, node: &str, survey: &Survey) {
        let (mut fleet, at) = (self.fleet.lock(), Instant::now());
        fleet.connected_since = fleet.connected_since.min(at.checked_sub(survey.connected_for).unwrap_or(at));
        let id = survey.machine.node_id.as_ref().map(String::from);
        let id = id.or_else(|| fleet.reported.get(node).map(|reported| reported.id.clone())).unwrap_or_default();
        let mut leftovers = fleet.reported.remove(node).map(|reported| reported.leftovers).unwrap_or_default();
        leftovers.retain(|id| survey.reports.iter().any(|report| report.view.volume.id == *id));
        fleet.reported.insert(node.into(), LastReport { at, id, strays: survey.strays.clone(), leftovers });
    }

    pub(super) fn note_leftover(&self, node: &str, volume_id: &str, is_mounted: bool) {
        let mut fleet = self.fleet.lock();
        let Some(LastReport { leftovers, .. }) = fleet.reported.get_mut(node) else { return };
        if is_mounted {
            leftovers.insert(volume_id.into())
        } else {
            leftovers.remove(volume_id)
        };
    }

    /// Finds a node other than `besides` that has yet to clear away a mount of the volume.
    pub(super) fn leftover_of(&self, volume_id: &str, besides: &str) -> Option<String> {
        let fleet = self.fleet.lock();
        let mut others = fleet.reported.iter().filter(|(node, _)| *node != besides);
        others.find(|(_, report)| report.leftovers.contains(volume_id)).map(|(node, _)| node.clone())
    }

    /// Call this for a node that is off, and so has nothing mounted.
    pub(super) fn forget_mounts(&self, node: &str) {
        if let Some(report) = self.fleet.lock().reported.get_mut(node) {
            (report.strays, report.leftovers) = Default::default();
        }
    }

    pub(super) fn has_reported(&self, node: &str) -> bool {
        self.fleet.lock().reported.contains_key(node)
    }

    /// Until a node has reported, its part of the records may be out of date. The fault says why it has not.
    pub(super) fn check_reported(&self, node: &str) -> Result<(), Fault> {
        let fleet = self.fleet.lock();
        match fleet.sweeps.get(node) {
            _ if fleet.reported.contains_key(node) => Ok(()),
            Some(SweepState::Failed(_, fault)) => Err(fault.clone()),
            _ => Err(just_back(node)),
        }
    }

    /// Checks whether a node has said that it is back, and has yet to report.
    pub(super) fn is_greeting_anyone(&self) -> bool {
        let fleet = self.fleet.lock();
        let mut due = fleet.sweeps.iter().filter(|(_, state)| matches!(state, SweepState::Due(_)));
        due.any(|(node, _)| !fleet.reported.contains_key(node))
    }

    pub(super) fn nats_uptime(&self) -> Duration {
        self.fleet.lock().connected_since.elapsed()
    }

    pub(super) fn silent_for(&self, node: &str) -> Duration {
        let fleet = self.fleet.lock();
        fleet.reported.get(node).map_or(fleet.began, |reported| reported.at).elapsed()
    }

    /// Returns the nodes that have reported, each with the plugin's id for it.
    pub(super) fn reported(&self) -> Vec<(String, String)> {
        self.fleet.lock().reported.iter().map(|(node, reported)| (node.clone(), reported.id.clone())).collect()
    }

    /// Finds a mount at a target of the claim that its node has no record of.
    pub(super) fn stray_at(&self, claim: &Key) -> Option<String> {
        let fleet = self.fleet.lock();
        let strays = &fleet.reported.get(claim.scope.as_str())?.strays;
        strays.iter().find(|path| is_target_of(claim.name.as_str(), path)).cloned()
    }

    /// Finds a node other than `besides` that has a mount of the volume and no record of it, and that mount.
    pub(super) fn stray_of(&self, volume_id: &str, besides: &str) -> Option<(String, String)> {
        let fleet = self.fleet.lock();
        fleet.reported.iter().filter(|(node, _)| *node != besides).find_map(|(node, report)| {
            let path = report.strays.iter().find(|path| belongs_to_volume(volume_id, path))?;
            Some((node.clone(), path.clone()))
        })
    }
}

fn just_back(node: &str) -> Fault {
    Fault::passing(Reason::NodeUnreachable, format!("`{node}` has only just come back, and is looked over first"))
}

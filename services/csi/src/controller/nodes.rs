//! How each node stands in this term, which begins whenever the records have been loaded.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pillion_schemas::{Fault, Key, Reason};
use pillion_sys::Locks;

use crate::calls::{Survey, is_place_of, is_target_of};

enum Standing {
    /// In this session of the node's.
    Swept(u64),
    /// It has been out of touch, so it cleans up before anything else.
    Due(Instant),
    Failed(Instant, Fault),
}

/// The last word of a node whose first is on record.
struct Heard {
    at: Instant,
    /// The plugin's id for it, or nothing.
    id: String,
    strays: Vec<String>,
}

struct Term {
    began: Instant,
    /// No order of these records has a higher fence.
    known_up_to: u64,
    /// Since when NATS is known to have been up.
    connected_since: Instant,
    standings: HashMap<String, Standing>,
    heard: HashMap<String, Heard>,
}

impl Term {
    fn new(known_up_to: u64) -> Self {
        let (began, (standings, heard)) = (Instant::now(), Default::default());
        Self { began, known_up_to, connected_since: began, standings, heard }
    }
}

pub(super) struct Nodes {
    term: Mutex<Term>,
    pub(super) locks: Locks,
}

impl Nodes {
    pub(super) fn new() -> Self {
        Self { term: Mutex::new(Term::new(0)), locks: Locks::default() }
    }

    pub(super) fn begin_term(&self, known_up_to: u64) {
        *self.term.lock() = Term::new(known_up_to);
    }

    pub(super) fn known_up_to(&self) -> u64 {
        self.term.lock().known_up_to
    }

    pub(super) fn needs_a_sweep(&self, node: &str) {
        self.term.lock().standings.insert(node.into(), Standing::Due(Instant::now()));
    }

    /// A new hold is never taken without a sweep. A release must not wait for one of a node that is dead.
    pub(super) fn is_due(&self, node: &str, for_a_new_hold: bool) -> bool {
        let term = self.term.lock();
        match term.standings.get(node) {
            Some(Standing::Swept(_)) => false,
            Some(Standing::Failed(..)) => for_a_new_hold || !term.heard.contains_key(node),
            Some(Standing::Due(_)) | None => true,
        }
    }

    /// Whether nobody has tried to sweep it in this term.
    pub(super) fn is_unasked(&self, node: &str) -> bool {
        let term = self.term.lock();
        !term.heard.contains_key(node) && matches!(term.standings.get(node), None | Some(Standing::Due(_)))
    }

    /// How the sweep ended that has made one which was asked for at this time needless, if there is one.
    pub(super) fn swept_since(&self, node: &str, asked: Instant) -> Option<Result<(), Fault>> {
        match self.term.lock().standings.get(node)? {
            Standing::Swept(_) => Some(Ok(())),
            Standing::Failed(at, fault) if *at >= asked => Some(Err(fault.clone())),
            _ => None,
        }
    }

    /// With the node's session, if it went well.
    pub(super) fn end_sweep(&self, node: &str, began: Instant, swept: Result<u64, Fault>) {
        let standings = &mut self.term.lock().standings;
        // If it has come back again meanwhile, it is still due.
        if !matches!(standings.get(node), Some(Standing::Due(since)) if *since > began) {
            let standing = swept.map_or_else(|fault| Standing::Failed(Instant::now(), fault), Standing::Swept);
            standings.insert(node.into(), standing);
        }
    }

    pub(super) fn check_session(&self, node: &str, session: u64) -> Result<(), Fault> {
        if matches!(self.term.lock().standings.get(node), Some(Standing::Swept(swept)) if *swept == session) {
            return Ok(());
        }
        self.needs_a_sweep(node);
        Err(just_back(node))
    }

    /// Call this once what the node has said is on record.
    pub(super) fn hear(&self, node: &str, survey: &Survey) {
        let (mut term, at) = (self.term.lock(), Instant::now());
        term.connected_since = term.connected_since.min(at.checked_sub(survey.connected_for).unwrap_or(at));
        let id = survey.machine.node_id.as_ref().map(String::from);
        let id = id.or_else(|| term.heard.get(node).map(|heard| heard.id.clone())).unwrap_or_default();
        term.heard.insert(node.into(), Heard { at, id, strays: survey.strays.clone() });
    }

    pub(super) fn is_heard(&self, node: &str) -> bool {
        self.term.lock().heard.contains_key(node)
    }

    /// Until a node has been heard, its part of the records may be out of date. Fails with why it has not been.
    pub(super) fn check_heard(&self, node: &str) -> Result<(), Fault> {
        let term = self.term.lock();
        match term.standings.get(node) {
            _ if term.heard.contains_key(node) => Ok(()),
            Some(Standing::Failed(_, fault)) => Err(fault.clone()),
            _ => Err(just_back(node)),
        }
    }

    /// Whether a node has greeted the controller, and has yet to be heard.
    pub(super) fn is_greeting_anyone(&self) -> bool {
        let term = self.term.lock();
        term.standings
            .iter()
            .any(|(node, standing)| matches!(standing, Standing::Due(_)) && !term.heard.contains_key(node))
    }

    pub(super) fn nats_uptime(&self) -> Duration {
        self.term.lock().connected_since.elapsed()
    }

    pub(super) fn silent_for(&self, node: &str) -> Duration {
        let term = self.term.lock();
        term.heard.get(node).map_or(term.began, |heard| heard.at).elapsed()
    }

    /// The nodes that have been heard, each with its id.
    pub(super) fn heard(&self) -> Vec<(String, String)> {
        self.term.lock().heard.iter().map(|(node, heard)| (node.clone(), heard.id.clone())).collect()
    }

    /// A mount that the node has no record of, at a target of the claim.
    pub(super) fn stray_at(&self, claim: &Key) -> Option<String> {
        let term = self.term.lock();
        term.heard
            .get(claim.scope.as_str())?
            .strays
            .iter()
            .find(|path| is_target_of(claim.name.as_str(), path))
            .cloned()
    }

    /// Another node than `besides` that has a mount of the volume and no record of it, and that mount.
    pub(super) fn stray_of(&self, volume_id: &str, besides: &str) -> Option<(String, String)> {
        let term = self.term.lock();
        let mut strays = term.heard.iter().flat_map(|(node, heard)| heard.strays.iter().map(move |path| (node, path)));
        let found = strays.find(|(node, path)| *node != besides && is_place_of(volume_id, path));
        found.map(|(node, path)| (node.clone(), path.clone()))
    }
}

fn just_back(node: &str) -> Fault {
    Fault::passing(Reason::NodeUnreachable, format!("`{node}` has only just come back, and is looked over first"))
}

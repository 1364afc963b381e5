//! Plans the next step of a volume's state machine, on behalf of one claim.

use std::fmt;

use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::kinds::volume::AccessMode;
use pillion_schemas::{Fault, Key, Reason};

use super::{Attachment, Call, Direction, Hold, Layer, NamedHold, Progress, VolumeRecord, VolumeSettings};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Intent {
    /// The volume is to be mounted for the claim.
    Publish { read_only: bool },
    /// `off` is the generation that says `node_is_off`. `existing` is another program's mount, until it is released.
    Release { off: Option<u64>, existing: Option<Existing> },
}

impl Intent {
    pub(crate) const RELEASE: Self = Self::Release { off: None, existing: None };
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    /// The controller asks the node where the claim would go, then records the hold.
    TakeHold(Box<NewHold>),
    /// The controller records the volume's corrected settings.
    Refresh(Box<VolumeSettings>),
    /// The controller checkpoints, calls and records the outcome. A call against the `goal` settles an earlier one.
    Call { call: Call, goal: Direction },
    /// If the node is silent, the controller takes the operator's word for the node's part of the release.
    WriteOff,
    /// The controller removes the hold, which has nothing left to undo.
    ReleaseHold,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NewHold {
    pub(crate) volume: VolumeSettings,
    pub(crate) read_only: bool,
    pub(crate) existing: Option<Existing>,
    /// These holds, by node and claim, make way. The plugin has refused them, perhaps because of their nodes.
    pub(crate) displaces: Vec<(String, String)>,
}

impl Step {
    /// Returns the volume, and whether the claim is read-only, if the step brings it to a node that is not using it.
    pub(crate) fn grant(&self, claim: &Key, record: Option<&VolumeRecord>) -> Option<(VolumeSettings, bool)> {
        let attachment = record.and_then(|record| record.nodes.get(claim.scope.as_str()));
        match self {
            _ if attachment.is_some_and(|attachment| !attachment.is_idle) => None,
            Self::TakeHold(hold) if hold.existing.is_none() => Some((hold.volume.clone(), hold.read_only)),
            Self::Call { call, .. } if call.direction == Direction::Up => {
                Some((record?.volume.clone(), record?.of(claim)?.1.read_only))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TakeHold(_) => "take a hold",
            Self::Refresh(_) => "take the volume's new settings",
            Self::Call { call, .. } => return call.fmt(f),
            Self::WriteOff => "pass over the node, which was declared off",
            Self::ReleaseHold => "let go of the volume",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Next {
    Step(Step),
    /// The volume is published at this path.
    Published(String),
    Released,
}

/// `declared` is the `volume` resource, if it is there and may be claimed.
pub(crate) fn plan(
    claim: &Key,
    intent: &Intent,
    declared: Option<&VolumeSettings>,
    record: Option<&VolumeRecord>,
) -> Result<Next, Fault> {
    let Some((record, (attachment, hold))) = record.and_then(|record| Some((record, record.of(claim)?))) else {
        return match intent {
            Intent::Release { existing: None, .. } => Ok(Next::Released),
            Intent::Release { existing, .. } => take(claim, false, existing.as_ref(), declared, record).map(Next::Step),
            Intent::Publish { read_only } => take(claim, *read_only, None, declared, record).map(Next::Step),
        };
    };
    let step = match intent {
        // A release that was asked for and taken back can have changed `read_only` on the way.
        Intent::Publish { read_only }
            if !hold.releasing && hold.read_only == (*read_only || record.volume.is_read_only()) =>
        {
            // Holds can clash only if they were brought back from the nodes' reports.
            if let Some(clash) = in_use(rivals(claim, hold.read_only, record).filter(|(.., other)| !other.releasing)) {
                return Err(Fault::stalled(Reason::Conflict, format!("against its access mode, {} too", clash.message()))
                    .with_hint("The controller's records were lost while a holder was away. Stop all users but one, and release their claims"));
            }
            let Some(step) = first_call(attachment.layers(hold), Direction::Up) else {
                if hold.is_writable && record.volume.access == AccessMode::MultiNodeSingleWriter {
                    let message = "the plugin has published the volume writable, and only one node may write to it";
                    return Err(Fault::stalled(Reason::NotReadOnly, message));
                }
                return Ok(Next::Published(hold.target_path.clone()));
            };
            in_use(rivals(claim, hold.read_only, record)).map_or(Ok(step), Err)?
        }
        Intent::Publish { .. } => next_release_step(attachment, hold, None),
        Intent::Release { off, .. } => next_release_step(attachment, hold, *off),
    };
    Ok(Next::Step(declared.and_then(|declared| refresh(record, declared)).unwrap_or(step)))
}

fn first_call(mut layers: impl Iterator<Item = (Layer, Progress)>, goal: Direction) -> Option<Step> {
    layers.find_map(|(layer, progress)| {
        Some(Step::Call { call: Call { layer, direction: progress.next_call(goal)? }, goal })
    })
}

fn next_release_step(attachment: &Attachment, hold: &Hold, off: Option<u64>) -> Step {
    // Only a node's last claim unstages and detaches.
    let is_last_claim = attachment.claims.len() == 1;
    let layers = attachment.layers(hold).rev().filter(|(layer, _)| is_last_claim || *layer == Layer::Publish);
    match first_call(layers, Direction::Down) {
        // The node is declared off, and has not been seen alive since. `None` is less than any generation.
        Some(Step::Call { call, .. }) if call.layer != Layer::Attach && off > hold.lapsed => Step::WriteOff,
        step => step.unwrap_or(Step::ReleaseHold),
    }
}

/// Lets a corrected volume heal its claims. Mount settings change only while nothing is mounted with the old ones.
fn refresh(record: &VolumeRecord, declared: &VolumeSettings) -> Option<Step> {
    let at_rest = |progress| matches!(progress, Progress::Down | Progress::Unsure);
    let unmounted = record.nodes.values().all(|attachment| at_rest(attachment.stage))
        && record.all().all(|(_, _, hold)| at_rest(hold.publish));
    let mut next = if unmounted { declared } else { &record.volume }.clone();
    (next.secret, next.secrets) = (declared.secret.clone(), declared.secrets.clone());
    (declared.is_same_volume(&record.volume) && next != record.volume).then_some(Step::Refresh(next.into()))
}

/// Returns the holds that the access mode forbids beside this one, however little they are known to have done.
fn rivals<'a>(claim: &'a Key, read_only: bool, record: &'a VolumeRecord) -> impl Iterator<Item = NamedHold<'a>> {
    record.all().filter(move |(node, name, hold)| {
        let elsewhere = *node != claim.scope.as_str();
        match record.volume.access {
            AccessMode::SingleNodeWriter | AccessMode::SingleNodeReaderOnly | AccessMode::SingleNodeSingleWriter => {
                elsewhere || *name != claim.name.as_str()
            }
            // An attachment keeps the mode that it was made with, whichever claims are left on it.
            AccessMode::MultiNodeSingleWriter if !read_only => match &record.nodes[*node] {
                attachment if elsewhere => !hold.read_only || attachment.attach_writable,
                attachment => attachment.attach_read_only,
            },
            _ => elsewhere && record.volume.excludes([read_only, hold.read_only]),
        }
    })
}

fn take(
    claim: &Key,
    read_only: bool,
    existing: Option<&Existing>,
    declared: Option<&VolumeSettings>,
    record: Option<&VolumeRecord>,
) -> Result<Step, Fault> {
    let volume = declared.ok_or_else(|| Fault::awaited(Reason::VolumeUnknown, "there is no such volume to claim"))?;
    let read_only = read_only || volume.is_read_only();
    let shares = |attachment: &Attachment| match existing {
        _ if attachment.written_off => false,
        Some(existing) => attachment.foreign.is_some() && attachment.staging_path == existing.staging_path,
        None => attachment.foreign.is_none(),
    };
    let mut hold = NewHold { volume: volume.clone(), read_only, existing: existing.cloned(), displaces: Vec::new() };
    let Some(record) = record else { return Ok(Step::TakeHold(hold.into())) };
    if let Some(why) = record.busy_with() {
        return Err(Fault::passing(Reason::VolumeInUse, why).with_hint("See the status of the `volume` resource"));
    }
    let obstacle = match record.nodes.get(claim.scope.as_str()) {
        _ if !record.volume.is_same_volume(volume) => in_use(record.all()),
        Some(attachment) if !shares(attachment) => {
            in_use(record.all().filter(|(node, ..)| *node == claim.scope.as_str()))
        }
        // Releasing adds no writer, and may be just what a claim elsewhere waits for.
        _ if existing.is_some() => None,
        _ => {
            let (refused, others): (Vec<_>, Vec<_>) =
                rivals(claim, read_only, record).partition(|(node, _, hold)| record.nodes[*node].is_refused(hold));
            hold.displaces = refused.iter().map(|(node, name, _)| (node.to_string(), name.to_string())).collect();
            in_use(others.into_iter())
        }
    };
    obstacle.map_or(Ok(Step::TakeHold(hold.into())), Err)
}

/// Returns the fault of waiting for these holds, if there are any.
pub(crate) fn in_use<'a>(holds: impl Iterator<Item = NamedHold<'a>>) -> Option<Fault> {
    let name = |node, name, hold: &Hold| match hold.waiting.as_ref().and_then(|fault| fault.split(':').next()) {
        Some(reason) if hold.releasing => format!("`{name}` on `{node}` (its release waits: {reason})"),
        _ => format!("`{name}` on `{node}`"),
    };
    let (names, leaving): (Vec<_>, Vec<_>) =
        holds.map(|(node, claim, hold)| (name(node, claim, hold), hold.releasing)).unzip();
    let fault = if leaving.contains(&false) { Fault::awaited } else { Fault::passing };
    (!names.is_empty()).then(|| fault(Reason::VolumeInUse, format!("the volume is held by {}", names.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::Effect;
    use crate::machine::model::{options, placement, volume};

    /// Applies plans to the record as the controller does, with calls that end as the test says.
    struct Harness(VolumeRecord);

    impl Harness {
        fn new(access_mode: &str) -> Self {
            Self(VolumeRecord::new(volume(access_mode)))
        }

        /// Runs until the plan is empty or waits, or until `failing` is reached. Returns the calls.
        fn run(&mut self, claim: &str, intent: Intent, failing: Option<(&str, Effect)>) -> String {
            let (claim, mut calls): (Key, _) = (format!("claim.{claim}").parse().unwrap(), Vec::new());
            loop {
                match plan(&claim, &intent, Some(&self.0.volume), Some(&self.0)) {
                    Ok(Next::Step(Step::TakeHold(hold))) => {
                        self.0.take(&claim, placement(&claim, 0), &options(0, hold.read_only))
                    }
                    Ok(Next::Step(Step::Call { call, goal })) => {
                        calls.push(call.to_string());
                        let failure = failing.filter(|(name, _)| *name == call.to_string()).map(|(_, effect)| effect);
                        let operation = self.0.checkpoint(&claim, call, goal, None).unwrap();
                        self.0.nodes.get_mut(claim.scope.as_str()).unwrap().record_outcome(&operation, failure);
                        if failure.is_some() {
                            return calls.join(" ");
                        }
                    }
                    Ok(Next::Step(Step::WriteOff)) => self.0.write_off(&claim),
                    Ok(Next::Step(Step::ReleaseHold)) => drop(self.0.release_hold(&claim)),
                    Ok(_) => return calls.join(" "),
                    Err(fault) => return fault.message().into(),
                }
            }
        }

        fn claim(&mut self, claim: &str, failing: Option<(&str, Effect)>) -> String {
            self.run(claim, Intent::Publish { read_only: false }, failing)
        }

        fn release(&mut self, claim: &str, failing: Option<(&str, Effect)>) -> String {
            self.run(claim, Intent::RELEASE, failing)
        }
    }

    #[test]
    fn a_node_that_is_off_is_detached_only_when_each_of_its_claims_says_so() {
        let (mut harness, off) =
            (Harness::new("single-node-multi-writer"), Intent::Release { off: Some(7), existing: None });
        harness.claim("a.p.one", None);
        harness.claim("a.p.two", Some(("publish", Effect::Unknown)));
        assert_eq!(harness.run("a.p.one", off.clone(), None), "");
        assert_eq!(harness.run("a.p.two", off, Some(("detach", Effect::NotFound))), "detach");
        assert_eq!(harness.claim("a.p.one", None), "the volume is held by `p.two` on `a`");
    }

    #[test]
    fn only_a_nodes_last_claim_unstages_and_detaches() {
        let mut harness = Harness::new("single-node-multi-writer");
        assert_eq!(harness.claim("a.p.one", None), "attach stage publish");
        assert_eq!(harness.claim("a.p.two", None), "publish");
        assert_eq!(harness.claim("b.p.one", None), "the volume is held by `p.one` on `a`, `p.two` on `a`");
        assert_eq!(harness.release("a.p.one", None), "unpublish");
        assert_eq!(harness.release("a.p.two", None), "unpublish unstage detach");
        assert!(harness.0.nodes.is_empty());
    }

    #[test]
    fn a_publish_that_timed_out_is_settled_and_then_undone() {
        let mut harness = Harness::new("single-node-writer");
        harness.claim("a.p.c", Some(("publish", Effect::Unknown)));
        assert_eq!(harness.release("a.p.c", Some(("detach", Effect::Refused))), "publish unpublish unstage detach");
        assert_eq!(harness.claim("b.p.c", None), "the volume is held by `p.c` on `a`");
        assert_eq!(harness.release("a.p.c", None), "detach");
        assert_eq!(harness.claim("b.p.c", None), "attach stage publish");
    }

    #[test]
    fn a_claim_that_arrives_during_an_unstage_stages_again() {
        let mut harness = Harness::new("multi-node-multi-writer");
        harness.claim("a.p.one", None);
        harness.release("a.p.one", Some(("unstage", Effect::Unknown)));
        assert_eq!(harness.claim("a.p.two", None), "unstage stage publish");
        assert_eq!(harness.release("a.p.one", None), "");
    }

    #[test]
    fn a_release_that_has_begun_ends_before_the_claim_is_published_again() {
        let mut harness = Harness::new("single-node-writer");
        harness.claim("a.p.c", None);
        harness.release("a.p.c", Some(("unstage", Effect::Partial)));
        assert_eq!(harness.claim("a.p.c", None), "unstage detach attach stage publish");
    }

    #[test]
    fn a_writable_mount_never_passes_for_a_read_only_one() {
        let mut harness = Harness::new("single-node-writer");
        harness.claim("a.p.c", None);
        let steps = harness.run("a.p.c", Intent::Publish { read_only: true }, None);
        assert_eq!(steps, "unpublish unstage detach attach stage publish");
    }

    #[test]
    fn a_volume_that_the_plugin_never_knew_needs_no_detach() {
        let mut harness = Harness::new("single-node-writer");
        harness.claim("a.p.c", Some(("attach", Effect::Refused)));
        assert_eq!(harness.release("a.p.c", None), "");
    }

    #[test]
    fn one_node_writes_and_others_read() {
        let mut harness = Harness::new("multi-node-single-writer");
        harness.claim("a.p.c", None);
        assert_eq!(harness.run("b.p.c", Intent::Publish { read_only: true }, None), "attach stage publish");
        assert_eq!(harness.claim("c.p.c", None), "the volume is held by `p.c` on `a`");
    }
}

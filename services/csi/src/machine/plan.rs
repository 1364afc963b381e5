//! The next move of a volume's state machine, on behalf of one claim. No I/O.

use std::fmt;

use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::kinds::volume::AccessMode;
use pillion_schemas::{Fault, Key, Reason};

use super::{Call, Direction, Hold, Holds, Layer, OnNode, Progress};
use crate::calls::Volume;

/// What is asked of a claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wish {
    Publish {
        read_only: bool,
    },
    Release {
        /// The generation that says `node_is_off`.
        off: Option<u64>,
        /// Unless it has been released already.
        existing: Option<Existing>,
    },
}

impl Wish {
    pub(crate) const RELEASE: Self = Self::Release { off: None, existing: None };
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    /// Ask the node where the claim would go, then record the hold.
    Take {
        volume: Volume,
        read_only: bool,
        existing: Option<Existing>,
    },
    /// Record the volume's corrected settings.
    Refresh(Volume),
    /// Checkpoint, call, and record how it ended. A call against the `goal` only settles an earlier one.
    Call {
        call: Call,
        goal: Direction,
    },
    /// If the node is silent, take the operator's word for its part of the release.
    WriteOff,
    LetGo,
}

impl Step {
    /// The volume, and whether the claim is read-only, if this brings it to a node that is not using it.
    pub(crate) fn grant(&self, claim: &Key, holds: Option<&Holds>) -> Option<(Volume, bool)> {
        let stay = holds.and_then(|holds| holds.nodes.get(claim.scope.as_str()));
        match self {
            _ if stay.is_some_and(|stay| !stay.is_idle) => None,
            Self::Take { volume, read_only, existing: None } => Some((volume.clone(), *read_only)),
            Self::Call { call, .. } if call.direction == Direction::Up => {
                Some((holds?.volume.clone(), holds?.of(claim)?.1.read_only))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Take { .. } => "take a hold",
            Self::Refresh(_) => "take the volume's new settings",
            Self::Call { call, .. } => return call.fmt(f),
            Self::WriteOff => "pass over the node, which was declared off",
            Self::LetGo => "let go of the volume",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Next {
    Step(Step),
    /// At this path.
    Published(String),
    Released,
}

/// `declared` is the `volume` resource, if it is there and may be claimed.
pub(crate) fn plan(claim: &Key, wish: &Wish, declared: Option<&Volume>, holds: Option<&Holds>) -> Result<Next, Fault> {
    let Some((holds, (node, hold))) = holds.and_then(|holds| Some((holds, holds.of(claim)?))) else {
        return match wish {
            Wish::Release { existing: None, .. } => Ok(Next::Released),
            Wish::Release { existing, .. } => take(claim, false, existing.as_ref(), declared, holds).map(Next::Step),
            Wish::Publish { read_only } => take(claim, *read_only, None, declared, holds).map(Next::Step),
        };
    };
    let step = match wish {
        // A release that was asked for and taken back can have changed `read_only` on the way.
        Wish::Publish { read_only }
            if !hold.releasing && hold.read_only == (*read_only || holds.volume.is_read_only()) =>
        {
            // Holds can clash only if they were brought back from the nodes' reports.
            if let Some(clash) = in_use(rivals(claim, hold.read_only, holds).filter(|(.., other)| !other.releasing)) {
                return Err(Fault::stalled(Reason::Conflict, format!("against its access mode, {} too", clash.message()))
                    .with_hint("The controller's records were lost while a holder was away. Stop all users but one, and release their claims"));
            }
            let Some(step) = first_call(node.layers(hold), Direction::Up) else {
                return Ok(Next::Published(hold.target_path.clone()));
            };
            in_use(rivals(claim, hold.read_only, holds)).map_or(Ok(step), Err)?
        }
        Wish::Publish { .. } => lower(node, hold, None),
        Wish::Release { off, .. } => lower(node, hold, *off),
    };
    Ok(Next::Step(declared.and_then(|declared| refresh(holds, declared)).unwrap_or(step)))
}

fn first_call(mut layers: impl Iterator<Item = (Layer, Progress)>, goal: Direction) -> Option<Step> {
    layers.find_map(|(layer, progress)| {
        Some(Step::Call { call: Call { layer, direction: progress.next_call(goal)? }, goal })
    })
}

fn lower(node: &OnNode, hold: &Hold, off: Option<u64>) -> Step {
    // Only a node's last claim unstages and detaches.
    let count = if node.claims.len() == 1 { 3 } else { 1 };
    match first_call(node.layers(hold).rev().take(count), Direction::Down) {
        Some(Step::Call { call, .. }) if call.layer != Layer::Attach && off > hold.lapsed => Step::WriteOff,
        step => step.unwrap_or(Step::LetGo),
    }
}

/// Lets a corrected volume heal its claims. Mount settings change only while nothing is mounted with the old ones.
fn refresh(holds: &Holds, declared: &Volume) -> Option<Step> {
    let at_rest = |progress| matches!(progress, Progress::Down | Progress::Unsure);
    let unmounted =
        holds.nodes.values().all(|node| at_rest(node.stage)) && holds.all().all(|(_, _, hold)| at_rest(hold.publish));
    let next =
        if unmounted { declared.clone() } else { Volume { secret: declared.secret.clone(), ..holds.volume.clone() } };
    (declared.is_same_thing(&holds.volume) && next != holds.volume).then_some(Step::Refresh(next))
}

/// The other holds that the access mode does not allow beside this one. Each counts, however little it is known to have done.
fn rivals<'a>(claim: &'a Key, read_only: bool, holds: &'a Holds) -> impl Iterator<Item = (&'a str, &'a str, &'a Hold)> {
    holds.all().filter(move |(node, name, hold)| {
        let elsewhere = *node != claim.scope.as_str();
        match holds.volume.access {
            AccessMode::SingleNodeWriter | AccessMode::SingleNodeReaderOnly | AccessMode::SingleNodeSingleWriter => {
                elsewhere || *name != claim.name.as_str()
            }
            _ => elsewhere && holds.volume.excludes([read_only, hold.read_only]),
        }
    })
}

fn take(
    claim: &Key,
    read_only: bool,
    existing: Option<&Existing>,
    declared: Option<&Volume>,
    holds: Option<&Holds>,
) -> Result<Step, Fault> {
    let volume = declared.ok_or_else(|| Fault::awaited(Reason::VolumeUnknown, "there is no such volume to claim"))?;
    let read_only = read_only || volume.is_read_only();
    let shares = |stay: &OnNode| match existing {
        _ if stay.written_off => false,
        Some(existing) => stay.foreign.is_some() && stay.staging_path == existing.staging_path,
        None => stay.foreign.is_none(),
    };
    let obstacle = holds.and_then(|holds| match holds.nodes.get(claim.scope.as_str()) {
        _ if !holds.volume.is_same_thing(volume) => in_use(holds.all()),
        Some(stay) if !shares(stay) => in_use(holds.all().filter(|(node, ..)| *node == claim.scope.as_str())),
        // Releasing adds no writer, and may be just what a claim elsewhere waits for.
        _ if existing.is_some() => None,
        _ => in_use(rivals(claim, read_only, holds)),
    });
    obstacle.map_or_else(|| Ok(Step::Take { volume: volume.clone(), read_only, existing: existing.cloned() }), Err)
}

/// The fault of waiting for these holds, if there are any.
pub(crate) fn in_use<'a>(holds: impl Iterator<Item = (&'a str, &'a str, &'a Hold)>) -> Option<Fault> {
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
    use crate::calls::Effect;
    use crate::machine::model::{placement, terms, volume};

    /// Applies plans to the record as the controller does, with calls that end as the test says.
    struct Bench(Holds);

    impl Bench {
        fn new(access_mode: &str) -> Self {
            Self(Holds::new(volume(access_mode)))
        }

        /// Runs until the plan is empty or waits, or until `failing` is reached. Returns the calls.
        fn run(&mut self, claim: &str, wish: Wish, failing: Option<(&str, Effect)>) -> String {
            let (claim, mut calls): (Key, _) = (format!("claim.{claim}").parse().unwrap(), Vec::new());
            loop {
                match plan(&claim, &wish, Some(&self.0.volume), Some(&self.0)) {
                    Ok(Next::Step(Step::Take { read_only, .. })) => {
                        self.0.take(&claim, placement(&claim, 0), &terms(0, read_only))
                    }
                    Ok(Next::Step(Step::Call { call, goal })) => {
                        calls.push(call.to_string());
                        let failure = failing.filter(|(name, _)| *name == call.to_string()).map(|(_, effect)| effect);
                        let task = self.0.announce(&claim, call, goal, None).unwrap();
                        self.0.nodes.get_mut(claim.scope.as_str()).unwrap().conclude(&task, failure);
                        if failure.is_some() {
                            return calls.join(" ");
                        }
                    }
                    Ok(Next::Step(Step::WriteOff)) => self.0.write_off(&claim),
                    Ok(Next::Step(Step::LetGo)) => drop(self.0.let_go(&claim)),
                    Ok(_) => return calls.join(" "),
                    Err(fault) => return fault.message().into(),
                }
            }
        }

        fn claim(&mut self, claim: &str, failing: Option<(&str, Effect)>) -> String {
            self.run(claim, Wish::Publish { read_only: false }, failing)
        }

        fn release(&mut self, claim: &str, failing: Option<(&str, Effect)>) -> String {
            self.run(claim, Wish::RELEASE, failing)
        }
    }

    #[test]
    fn a_node_that_is_off_is_detached_only_when_each_of_its_claims_says_so() {
        let (mut bench, off) = (Bench::new("single-node-multi-writer"), Wish::Release { off: Some(7), existing: None });
        bench.claim("a.p.one", None);
        bench.claim("a.p.two", Some(("publish", Effect::Unknown)));
        assert_eq!(bench.run("a.p.one", off.clone(), None), "");
        assert_eq!(bench.run("a.p.two", off, Some(("detach", Effect::NotFound))), "detach");
        assert_eq!(bench.claim("a.p.one", None), "the volume is held by `p.two` on `a`");
    }

    #[test]
    fn only_a_nodes_last_claim_unstages_and_detaches() {
        let mut bench = Bench::new("single-node-multi-writer");
        assert_eq!(bench.claim("a.p.one", None), "attach stage publish");
        assert_eq!(bench.claim("a.p.two", None), "publish");
        assert_eq!(bench.claim("b.p.one", None), "the volume is held by `p.one` on `a`, `p.two` on `a`");
        assert_eq!(bench.release("a.p.one", None), "unpublish");
        assert_eq!(bench.release("a.p.two", None), "unpublish unstage detach");
        assert!(bench.0.nodes.is_empty());
    }

    #[test]
    fn a_publish_that_timed_out_is_settled_and_then_undone() {
        let mut bench = Bench::new("single-node-writer");
        bench.claim("a.p.c", Some(("publish", Effect::Unknown)));
        assert_eq!(bench.release("a.p.c", Some(("detach", Effect::Refused))), "publish unpublish unstage detach");
        assert_eq!(bench.claim("b.p.c", None), "the volume is held by `p.c` on `a`");
        assert_eq!(bench.release("a.p.c", None), "detach");
        assert_eq!(bench.claim("b.p.c", None), "attach stage publish");
    }

    #[test]
    fn a_claim_that_arrives_during_an_unstage_stages_again() {
        let mut bench = Bench::new("multi-node-multi-writer");
        bench.claim("a.p.one", None);
        bench.release("a.p.one", Some(("unstage", Effect::Unknown)));
        assert_eq!(bench.claim("a.p.two", None), "unstage stage publish");
        assert_eq!(bench.release("a.p.one", None), "");
    }

    #[test]
    fn a_release_that_has_begun_ends_before_the_claim_is_published_again() {
        let mut bench = Bench::new("single-node-writer");
        bench.claim("a.p.c", None);
        bench.release("a.p.c", Some(("unstage", Effect::Partial)));
        assert_eq!(bench.claim("a.p.c", None), "unstage detach attach stage publish");
    }

    #[test]
    fn a_writable_mount_never_passes_for_a_read_only_one() {
        let mut bench = Bench::new("single-node-writer");
        bench.claim("a.p.c", None);
        let steps = bench.run("a.p.c", Wish::Publish { read_only: true }, None);
        assert_eq!(steps, "unpublish unstage detach attach stage publish");
    }

    #[test]
    fn a_volume_that_the_plugin_never_knew_needs_no_detach() {
        let mut bench = Bench::new("single-node-writer");
        bench.claim("a.p.c", Some(("attach", Effect::Refused)));
        assert_eq!(bench.release("a.p.c", None), "");
    }

    #[test]
    fn one_node_writes_and_others_read() {
        let mut bench = Bench::new("multi-node-single-writer");
        bench.claim("a.p.c", None);
        assert_eq!(bench.run("b.p.c", Wish::Publish { read_only: true }, None), "attach stage publish");
        assert_eq!(bench.claim("c.p.c", None), "the volume is held by `p.c` on `a`");
    }
}

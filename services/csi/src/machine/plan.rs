//! The next move of a volume's state machine, on behalf of one claim. No I/O.

use std::fmt;

use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::claim::{ClaimResult, ClaimSpec, ClaimStep, Want};
use pillion_schemas::kinds::volume::AccessMode;
use pillion_schemas::{Fault, Key, Reason};

use super::holds::{Direction, Hold, Holds, Layer, OnNode, Progress};
use crate::calls::Volume;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    /// Ask the node where the claim would go, then record the hold.
    Take {
        volume: Volume,
        read_only: bool,
    },
    /// Record the volume's corrected settings.
    Refresh(Volume),
    /// Checkpoint, call, and record how it ended. A call against the `goal` only settles an earlier one.
    Call {
        layer: Layer,
        call: Direction,
        goal: Direction,
    },
    LetGo,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Take { .. } => "take a hold",
            Self::Refresh(_) => "take the volume's new settings",
            Self::LetGo => "let go of the volume",
            Self::Call { layer: Layer::Attach, call: Direction::Up, .. } => "attach",
            Self::Call { layer: Layer::Attach, call: Direction::Down, .. } => "detach",
            Self::Call { layer: Layer::Stage, call: Direction::Up, .. } => "stage",
            Self::Call { layer: Layer::Stage, call: Direction::Down, .. } => "unstage",
            Self::Call { layer: Layer::Publish, call: Direction::Up, .. } => "publish",
            Self::Call { layer: Layer::Publish, call: Direction::Down, .. } => "unpublish",
        })
    }
}

/// `declared` is the `volume` resource, if it is there and may be claimed.
pub(super) fn plan(
    goal: &Goal<ClaimSpec>,
    declared: Option<&Volume>,
    holds: Option<&Holds>,
) -> Result<Plan<Step, ClaimResult>, Fault> {
    let unsupported = |field| Fault::stalled(Reason::Unsupported, format!("`{field}` cannot be met by this version"));
    if goal.wanted().is_some_and(|spec| spec.existing.is_some()) {
        return Err(unsupported("existing"));
    }
    let publish = goal.wanted().filter(|spec| spec.want == Want::Published);
    let Some((holds, (node, hold))) = holds.and_then(|holds| Some((holds, holds.of(&goal.key)?))) else {
        return Ok(match (publish, goal.wanted()) {
            (Some(spec), _) => Plan::Do(vec![take(&goal.key, spec, declared, holds)?]),
            (None, Some(_)) => Plan::Ready(ClaimResult { path: None, step: ClaimStep::Released }, Vec::new()),
            (None, None) => Plan::Gone,
        });
    };
    if goal.wanted().is_some_and(|spec| spec.node_is_off) {
        return Err(unsupported("node_is_off"));
    }

    let step = match publish {
        // A release that was asked for and taken back can have changed `read_only` on the way.
        Some(spec) if !hold.releasing && hold.read_only == (spec.read_only || holds.volume.is_read_only()) => {
            raise(node, hold)
        }
        _ => Some(lower(node, hold)),
    };
    Ok(match step {
        Some(step) => Plan::Do(vec![declared.and_then(|declared| refresh(holds, declared)).unwrap_or(step)]),
        None => {
            Plan::Ready(ClaimResult { path: Some(hold.target_path.clone()), step: ClaimStep::Published }, Vec::new())
        }
    })
}

/// The layers that apply, in the order of going up.
fn layers(node: &OnNode, hold: &Hold) -> impl DoubleEndedIterator<Item = (Layer, Progress)> {
    let attach = node.node_id.as_ref().map(|_| (Layer::Attach, node.attach));
    let stage = node.staging_path.as_ref().map(|_| (Layer::Stage, node.stage));
    [attach, stage, Some((Layer::Publish, hold.publish))].into_iter().flatten()
}

fn first_call(mut layers: impl Iterator<Item = (Layer, Progress)>, goal: Direction) -> Option<Step> {
    layers.find_map(|(layer, progress)| Some(Step::Call { layer, call: progress.next_call(goal)?, goal }))
}

fn raise(node: &OnNode, hold: &Hold) -> Option<Step> {
    first_call(layers(node, hold), Direction::Up)
}

/// Only a node's last claim unstages and detaches.
fn lower(node: &OnNode, hold: &Hold) -> Step {
    let count = if node.claims.len() == 1 { 3 } else { 1 };
    first_call(layers(node, hold).rev().take(count), Direction::Down).unwrap_or(Step::LetGo)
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

fn take(claim: &Key, spec: &ClaimSpec, declared: Option<&Volume>, holds: Option<&Holds>) -> Result<Step, Fault> {
    let volume = declared.ok_or_else(|| {
        Fault::awaited(Reason::VolumeUnknown, format!("there is no volume `{}` to claim", spec.volume))
    })?;
    let read_only = spec.read_only || volume.is_read_only();
    let same_thing = holds.is_none_or(|holds| holds.volume.is_same_thing(volume));
    // Every hold counts, however little it is known to have done.
    let in_the_way = |(node, _, hold): &(&str, &str, &Hold)| {
        let elsewhere = *node != claim.scope.as_str();
        !same_thing
            || match volume.access {
                AccessMode::SingleNodeWriter
                | AccessMode::SingleNodeReaderOnly
                | AccessMode::SingleNodeSingleWriter => true,
                AccessMode::SingleNodeMultiWriter => elsewhere,
                AccessMode::MultiNodeSingleWriter => elsewhere && !read_only && !hold.read_only,
                AccessMode::MultiNodeReaderOnly | AccessMode::MultiNodeMultiWriter => false,
            }
    };
    match holds.and_then(|holds| in_use(holds.all().filter(in_the_way))) {
        Some(fault) => Err(fault),
        None => Ok(Step::Take { volume: volume.clone(), read_only }),
    }
}

/// The fault of waiting for these holds, if there are any.
pub(super) fn in_use<'a>(holds: impl Iterator<Item = (&'a str, &'a str, &'a Hold)>) -> Option<Fault> {
    let (names, leaving): (Vec<_>, Vec<_>) =
        holds.map(|(node, name, hold)| (format!("`{name}` on `{node}`"), hold.releasing)).unzip();
    let fault = if leaving.contains(&false) { Fault::awaited } else { Fault::passing };
    (!names.is_empty()).then(|| fault(Reason::VolumeInUse, format!("the volume is held by {}", names.join(", "))))
}

#[cfg(test)]
mod tests {
    use pillion_runtime::Want::{Gone, Present};
    use serde_json::json;

    use super::*;
    use crate::calls::{Effect, Placement};

    /// Applies plans to the record as the controller does, with calls that end as the test says.
    struct Bench(Holds);

    impl Bench {
        fn new(access_mode: &str) -> Self {
            let spec = serde_json::from_value::<pillion_schemas::kinds::volume::VolumeSpec>(
                json!({"external_id": "v", "access_mode": access_mode}),
            );
            Self(Holds::new(spec.unwrap().into()))
        }

        /// Runs until the plan is empty or waits, or until `failing` is reached. Returns the steps.
        fn run(&mut self, claim: &str, spec: Option<serde_json::Value>, failing: Option<(&str, Effect)>) -> String {
            let want = spec.map_or(Gone(None), |spec| Present(serde_json::from_value(spec).unwrap()));
            let goal = Goal { key: format!("claim.{claim}").parse().unwrap(), want, stale: Default::default() };
            let mut steps = Vec::new();
            loop {
                let step = match plan(&goal, Some(&self.0.volume), Some(&self.0)) {
                    Ok(Plan::Do(mut steps)) => steps.remove(0),
                    Ok(_) => return steps.join(" "),
                    Err(fault) => return fault.message().into(),
                };
                let failure = failing.filter(|(name, _)| *name == step.to_string()).map(|(_, effect)| effect);
                match step {
                    Step::Take { read_only, .. } => {
                        let node_id = "id".to_owned().try_into().ok();
                        self.0.take(
                            &goal.key,
                            read_only,
                            Placement { node_id, staging_path: Some("/s".into()), target_path: "/t".into() },
                            false,
                        );
                    }
                    Step::Call { layer, call, goal: towards } => {
                        steps.push(step.to_string());
                        let before = self.0.set(&goal.key, layer, Progress::during(call), towards).unwrap();
                        self.0.set(&goal.key, layer, before.after(call, failure), towards);
                    }
                    Step::LetGo => self.0.let_go(&goal.key),
                    Step::Refresh(_) => unreachable!("the volume never changes here"),
                }
                if failure.is_some() {
                    return steps.join(" ");
                }
            }
        }

        fn claim(&mut self, claim: &str, failing: Option<(&str, Effect)>) -> String {
            self.run(claim, Some(json!({"volume": "v"})), failing)
        }

        fn release(&mut self, claim: &str, failing: Option<(&str, Effect)>) -> String {
            self.run(claim, None, failing)
        }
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
        let steps = bench.run("a.p.c", Some(json!({"volume": "v", "read_only": true})), None);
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
        assert_eq!(bench.run("b.p.c", Some(json!({"volume": "v", "read_only": true})), None), "attach stage publish");
        assert_eq!(bench.claim("c.p.c", None), "the volume is held by `p.c` on `a`");
    }
}

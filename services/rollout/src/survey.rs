//! Where each node stands in one rollout. No I/O.

use std::collections::BTreeSet;
use std::time::Duration;

use pillion_schemas::kinds::rollout::{Renderer, Template};
use pillion_schemas::{Key, Reason, Segment, Stamp};

use crate::cache::{Known, NodeFacts};
use crate::child::{Child, Health, Timing};
use crate::pings::agent_of;
use crate::progress::Version;

/// What one version wants on a node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Placement {
    /// The spec is JSON.
    Spec(String),
    /// The node is selected, but its meta lacks this key.
    Unfit(String),
    Unselected,
    /// There are no facts about the node.
    Unknown,
}

/// A node that a version selects, or that has a child.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) node: Segment,
    pub(crate) new: Placement,
    pub(crate) good: Placement,
    pub(crate) holds_new: bool,
    pub(crate) holds_good: bool,
    pub(crate) health: Health,
    /// The child's last message has this generation, and was sent for the rollout's message with this stamp.
    pub(crate) generation: u64,
    pub(crate) stamp: Option<Stamp>,
    /// This rollout has made the resource that has the child's name.
    pub(crate) owner: Option<Key>,
    /// The child's last message is a tombstone.
    pub(crate) is_leaving: bool,
    /// A service has answered for the child at some time.
    pub(crate) was_served: bool,
    pub(crate) is_draining: bool,
    pub(crate) is_silent: bool,
}

struct Placer<'a> {
    version: &'a Version,
    renderer: Renderer,
}

impl<'a> Placer<'a> {
    fn new(version: &'a Version) -> Self {
        Self { version, renderer: version.template.renderer() }
    }

    fn place(&self, node: &Segment, facts: Option<&NodeFacts>) -> Placement {
        let Some(NodeFacts { meta, .. }) = facts else { return Placement::Unknown };
        if !self.version.nodes.iter().all(|(key, value)| meta.get(key) == Some(value)) {
            return Placement::Unselected;
        }
        self.renderer.render(node.as_str(), meta).map_or_else(|key| Placement::Unfit(key.into()), Placement::Spec)
    }
}

impl Known {
    /// Lists the members in the order of their names. With no `new` version, those are the nodes that have a child.
    pub(crate) fn survey(
        &self,
        rollout: &Key,
        template: &Template,
        [new, good]: [Option<&Version>; 2],
        timing: Timing,
    ) -> Vec<Member> {
        let children = self.children.get(&(template.kind.clone(), template.name.clone()));
        let nodes = BTreeSet::from_iter(self.nodes.keys().chain(children.into_iter().flat_map(|all| all.keys())));
        let placers = [new, good].map(|version| version.map(Placer::new));
        let member = |node: &Segment| {
            let (facts, child) = (self.nodes.get(node), children.and_then(|all| all.get(node)));
            let place = |placer: &Option<Placer<'_>>| placer.as_ref().map(|placer| placer.place(node, facts));
            let [new, good] = placers.each_ref().map(|placer| place(placer).unwrap_or(Placement::Unselected));
            let is_on_trial = |child: &Child| new != good && matches!(&new, Placement::Spec(spec) if child.holds(spec));
            let timing_of =
                |child| if is_on_trial(child) { timing } else { Timing { min_ready: Duration::ZERO, ..timing } };
            let health = child.map_or(Health::Absent, |child| child.health(rollout, timing_of(child)));
            let own = child.filter(|_| !matches!(health, Health::Absent | Health::Taken));
            let is_selected = |placement: &Placement| matches!(placement, Placement::Spec(_) | Placement::Unfit(_));
            if own.is_none() && !is_selected(&new) && !is_selected(&good) {
                return None;
            }
            let holds = |placement: &Placement| match (placement, own) {
                (Placement::Spec(spec), Some(child)) => health != Health::Lost && child.holds(spec),
                _ => false,
            };
            // A workload may say so before the node's own status has arrived.
            let says_draining = matches!(&health, Health::Failed(fault) if fault.reason == Reason::NodeDraining);
            Some(Member {
                node: node.clone(),
                holds_new: holds(&new),
                holds_good: holds(&good),
                generation: child.map_or(0, |child| child.stored.generation()),
                stamp: own.and_then(|child| child.stamp),
                owner: child.and_then(|child| child.owner.clone()),
                is_leaving: own.is_some_and(|child| child.is_leaving) && health != Health::Lost,
                was_served: own.is_some_and(|child| child.stored.status().is_some()),
                is_draining: says_draining || facts.is_some_and(|facts| facts.is_draining),
                is_silent: health == Health::Unanswered
                    || facts.is_some_and(|facts| self.is_silent(template, node, facts)),
                new,
                good,
                health,
            })
        };
        nodes.into_iter().filter_map(member).collect()
    }

    fn is_silent(&self, template: &Template, node: &Segment, facts: &NodeFacts) -> bool {
        let needed = || agent_of(node).into_iter().chain([template.key_on(node)]);
        self.pings.can_tell() && needed().any(|resource| self.pings.have_missed(&resource, facts.heard_at))
    }

    /// Finds the kind and name of a rollout's children, for one whose spec is not known.
    pub(crate) fn template_of(&self, rollout: &Key) -> Option<Template> {
        let is_its = |child: &&Child| child.owner.as_ref() == Some(rollout);
        let Key { kind, name, .. } = self.all_children().find(is_its)?.stored.key.parse().ok()?;
        Some(Template { kind, name, spec: Default::default() })
    }
}

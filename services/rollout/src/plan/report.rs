//! What a rollout's status says.

use pillion_client::text::{count, words};
use pillion_schemas::kinds::rollout::RolloutResult;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Segment, Warning};

use super::{Phase, Seen};
use crate::child::Health;
use crate::progress::Failure;
use crate::survey::{Member, Placement};

/// Names the first few nodes, and counts the rest.
pub(super) fn names<'a>(mut nodes: impl Iterator<Item = &'a Segment>) -> String {
    let first = Vec::from_iter(nodes.by_ref().take(3).map(|node| format!("`{node}`"))).join(", ");
    match nodes.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Tells of a node's own fault, and keeps its hint and its policy.
fn because_of(reason: Reason, lead: &str, fix: &str, cause: &Fault) -> Fault {
    let hint = match cause.reason {
        // The node's own hint is to correct its message, which is the rollout's to send.
        Reason::InvalidMessage => "Correct the template, or the node's meta that it uses".into(),
        Reason::NodeFailed => fix.into(),
        _ => format!("{fix}. Its hint was: {}", cause.hint()),
    };
    Fault::stalled(reason, format!("{lead}: {cause}")).with_hint(hint).with_policy(cause.policy())
}

pub(super) fn halted(node: &Segment, cause: &Fault) -> Fault {
    let lead = format!("halted, since the node `{node}` failed");
    because_of(Reason::RolloutHalted, &lead, "Correct the spec, or mend the node and the rollout goes on", cause)
}

impl Seen {
    pub(crate) fn result(&self, phase: Phase) -> RolloutResult {
        let selected = Vec::from_iter(self.members.iter().filter(|member| member.is_selected()));
        let count = |holds: &dyn Fn(&Member) -> bool| selected.iter().filter(|member| holds(member)).count();
        let cause = self.progress.as_ref().and_then(|it| it.failure.as_ref()).filter(|_| phase == Phase::Reverting);
        let has_failed = |member: &Member| {
            let cannot_take_it = member.health == Health::Taken || matches!(member.new, Placement::Unfit(_));
            let is_cause = cause.is_some_and(|failure| failure.node == member.node);
            cannot_take_it || is_cause || (member.fault().is_some() && member.is_available())
        };
        RolloutResult {
            nodes: selected.len(),
            updated: count(&|member| member.holds_new),
            ready: count(&Member::is_ready),
            failed: count(&has_failed),
        }
    }

    pub(super) fn warnings(&self) -> Vec<Warning> {
        let draining = self.members.iter().filter(|member| member.is_selected() && member.is_draining);
        let nodes = names(draining.map(|member| &member.node));
        let warning = Warning::new(Reason::NodeDraining, format!("left as they are while they drain: {nodes}"));
        Vec::from_iter((!nodes.is_empty()).then_some(warning))
    }

    pub(super) fn under_way(&self, phase: Phase) -> Fault {
        let RolloutResult { nodes, ready, .. } = self.result(phase);
        let mut message = match (phase, self.progress.as_ref().and_then(|progress| progress.failure.as_ref())) {
            (Phase::Deleting, _) => format!("{} left to clean up", count(self.members.len(), "node")),
            (Phase::Reverting, Some(Failure { node, fault, .. })) => {
                format!("reverting, since the node `{node}` failed with {}", fault.reason)
            }
            _ => format!("{ready} of {} ready", count(nodes, "node")),
        };
        let awaited = names(self.in_flight(phase).map(|member| &member.node));
        if !awaited.is_empty() {
            message += &format!("; waiting for {awaited}");
        }
        let hint =
            format!("Follow its nodes with `pillion watch -l pillion-rollout={}.{}`", self.key.scope, self.key.name);
        Fault::passing(Reason::RollingOut, message).with_hint(hint)
    }

    pub(super) fn reverted(&self, Failure { node, fault, .. }: &Failure) -> Fault {
        let is_not_back = |member: &&Member| member.has_child() && member.holds_new && !member.holds_good;
        let is_not_well = |member: &&Member| member.holds_good && member.is_changed() && member.health != Health::Ready;
        let left =
            names(self.members.iter().filter(|it| is_not_back(it) || is_not_well(it)).map(|member| &member.node));
        let exception = if left.is_empty() { left } else { format!(" (but not seen to work on {left})") };
        let lead = format!("reverted{exception}, since the node `{node}` failed");
        because_of(
            Reason::RolloutReverted,
            &lead,
            "Correct the spec, or mend the node and run `pillion apply --force`",
            fault,
        )
    }

    pub(super) fn no_nodes(&self) -> Fault {
        match self.members.iter().any(Member::is_selected) {
            true => Fault::stalled(Reason::NoNodes, "every node that it concerns is draining"),
            false => Fault::awaited(Reason::NoNodes, "no node's meta matches `nodes`"),
        }
    }

    /// Names what keeps some nodes from their version, once nothing is left to send or to wait for.
    pub(super) fn trouble(&self, phase: Phase) -> Option<Fault> {
        let concerns = |member: &&Member| match member.new {
            Placement::Spec(_) | Placement::Unfit(_) => !member.is_draining,
            Placement::Unselected | Placement::Unknown => member.has_child() && phase != Phase::Trial,
        };
        let those = |holds: &dyn Fn(&Member) -> bool| {
            let found = Vec::from_iter(self.members.iter().filter(concerns).filter(|member| holds(member)));
            Some((*found.first()?, names(found.iter().map(|member| &member.node))))
        };
        if let Some((first, nodes)) = those(&|member| member.fault().is_some() && !member.is_silent) {
            let fix = "Mend the node, or take it out of the rollout";
            return first
                .fault()
                .map(|fault| because_of(Reason::NodeFailed, &format!("failed on {nodes}"), fix, fault));
        }
        let child = |member: &Member| Some(words(self.template.as_ref()?.key_on(&member.node)));
        if let Some((first, nodes)) = those(&|member| member.health == Health::Taken) {
            let (message, hint) = match &first.owner {
                Some(other) => (
                    format!("{} has the name", words(other)),
                    "Give one template another name, or other `nodes`".into(),
                ),
                None => (
                    "a resource that it did not make has the name".into(),
                    format!("Run `pillion delete {}`, or give the template another name", child(first)?),
                ),
            };
            return Some(Fault::stalled(Reason::Conflict, format!("{message} on {nodes}")).with_hint(hint));
        }
        if let Some((Member { new: Placement::Unfit(key), .. }, nodes)) =
            those(&|it| matches!(it.new, Placement::Unfit(_)))
        {
            let fault = Fault::stalled(Reason::NodeFailed, format!("the meta of {nodes} lacks {}", quote(key)));
            return Some(fault.with_hint("Set it in the node's `meta`, or take the variable out of the template"));
        }
        if let Some((first, nodes)) = those(&|member| member.is_silent) {
            let message = format!("no answer from {nodes}: from its agent, or from the service of {}", child(first)?);
            return Some(Fault::stalled(Reason::NodeSilent, message));
        }
        let (_, nodes) = those(&|member| member.new == Placement::Unknown)?;
        Some(Fault::awaited(Reason::NodeSilent, format!("there are no facts about {nodes}, so what is there is left")))
    }
}

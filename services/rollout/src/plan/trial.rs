//! Trying a new version: on one node, then in batches.

use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::image::Image;
use pillion_schemas::kinds::rollout::{OnFailure, RolloutSpec};
use pillion_schemas::{Fault, Kind, Reason};

use super::{Decision, Phase, Seen, report, save, send};
use crate::child::Health;
use crate::progress::{Failure, Progress};
use crate::survey::{Member, Placement};

pub(super) fn plan(spec: &RolloutSpec, seen: &Seen, progress: &Progress) -> Decision {
    let batch = seen.batch(spec);
    if let Some((member, fault)) = failure(seen, progress, batch) {
        if spec.on_failure == OnFailure::Halt || progress.good.is_none() {
            return Err(report::halted(&member.node, &fault));
        }
        let generation = seen.members.iter().map(|member| member.generation).max().unwrap_or_default();
        let failure = Some(Failure { node: member.node.clone(), fault, generation });
        return save("the change has failed; revert it", Progress { failure, ..progress.clone() });
    }
    if let Some(decision) = take_back_from_silent_nodes(seen, progress) {
        return decision;
    }
    if seen.in_flight(Phase::Trial).next().is_some() {
        return Err(seen.under_way(Phase::Trial));
    }

    let has_canary = seen.members.iter().any(|member| member.is_changed() && member.is_ready());
    let (unwell, well) = candidates(seen, progress, has_canary);
    if !unwell.is_empty() || !well.is_empty() {
        // Nodes that an earlier message has broken, or is still changing, take up places in the batch. They also go
        // first, so that a second bad change breaks no more.
        let is_disturbed = |member: &&Member| {
            let was_broken_before = member.holds_good && member.fault().is_some();
            is_unwell(member) && member.is_available() && !was_broken_before
        };
        let room = batch.saturating_sub(seen.members.iter().filter(is_disturbed).count());
        let next = unwell.into_iter().chain(well.into_iter().take(room)).take(if has_canary { batch } else { 1 });
        let messages = Vec::from_iter(next.filter_map(|member| member.message_for(&member.new)));
        return if seen.must_report || messages.is_empty() {
            Err(seen.under_way(Phase::Trial))
        } else {
            send(messages)
        };
    }
    // A version that only selects fewer nodes has nothing to show. One that selects none is more likely a mistake.
    let changes_no_spec = seen.members.iter().any(|member| matches!(member.new, Placement::Spec(_)))
        && !seen.members.iter().any(Member::is_changed);
    if has_canary || changes_no_spec {
        return save(
            "the change is good",
            Progress { stamp: seen.stamp, good: Some(spec.into()), ..Progress::default() },
        );
    }
    Err(seen.trouble(Phase::Trial).unwrap_or_else(|| seen.no_nodes()))
}

fn has_change(member: &Member) -> bool {
    member.holds_new && member.is_changed()
}

fn failure<'a>(seen: &'a Seen, progress: &Progress, batch: usize) -> Option<(&'a Member, Fault)> {
    let tried = seen.members.iter().filter(|member| has_change(member) && member.is_available());
    if let Some((member, fault)) = tried.filter_map(|member| Some((member, member.fault()?))).next() {
        return Some((member, fault.clone()));
    }
    // The change itself may be what silences a node, and must not go on to silence them all. But the cluster's own
    // services answer for images and claims, and their absence says nothing of a change.
    if seen.template.as_ref().is_some_and(|template| [Image::NAME, Claim::NAME].contains(&template.kind.as_str())) {
        return None;
    }
    let was_sent = |member: &Member| has_change(member) || progress.passed_over.contains(&member.node);
    let silenced = Vec::from_iter(seen.members.iter().filter(|member| member.is_silent && was_sent(member)));
    let message = format!("{} nodes have fallen silent since they were sent the change", silenced.len());
    silenced.get(batch).map(|member| (*member, Fault::stalled(Reason::NodeSilent, message)))
}

/// A silent node gives up its place in the batch, so it must not find the change waiting when it comes back.
fn take_back_from_silent_nodes(seen: &Seen, progress: &Progress) -> Option<Decision> {
    progress.good.as_ref()?;
    let is_waiting = |member: &&Member| has_change(member) && member.is_silent && member.health != Health::Ready;
    let messages = seen.members.iter().filter(is_waiting).filter_map(|member| member.message_for(&member.good));
    let messages = Vec::from_iter(messages);
    let mut next = progress.clone();
    next.passed_over.extend(messages.iter().map(|message| message.node.clone()));
    if next != *progress {
        return Some(save("pass over the nodes that are silent", next));
    }
    (!messages.is_empty()).then(|| send(messages))
}

fn is_unwell(member: &Member) -> bool {
    matches!(member.health, Health::Pending | Health::Failed(_))
}

/// Lists the nodes that are still to be tried: those that are unwell, and the others.
fn candidates<'a>(seen: &'a Seen, progress: &Progress, has_canary: bool) -> (Vec<&'a Member>, Vec<&'a Member>) {
    let is_outdated = |member: &&Member| {
        member.is_changed() && !member.holds_new && member.health != Health::Taken && member.is_available()
    };
    // A node that fails with the good version would blame the new one, so it gets that only once it has proved itself.
    let (unwell_before, others): (Vec<_>, Vec<_>) =
        seen.members.iter().filter(is_outdated).partition(|member| member.holds_good && is_unwell(member));
    if others.is_empty() && !has_canary {
        // With no healthy node to try it on, the change may well be the cure.
        let has_answered = |member: &&Member| member.fault().is_some() || !progress.passed_over.contains(&member.node);
        return (unwell_before.into_iter().filter(has_answered).collect(), Vec::new());
    }
    others.into_iter().partition(|member| is_unwell(member))
}

//! Bringing every node to the good version: one that has joined, changed or left, or all of them after a failure.

use pillion_runtime::Plan;
use pillion_schemas::kinds::rollout::RolloutSpec;

use super::{Decision, Outgoing, Phase, Seen, send};
use crate::child::Health;
use crate::progress::Progress;
use crate::survey::{Member, Placement};

pub(super) fn plan(spec: &RolloutSpec, seen: &Seen, progress: &Progress, phase: Phase) -> Decision {
    if phase == Phase::Reverting {
        // These nodes have the change and are not ready, so nothing is lost by changing them all at once.
        let is_hurt = |member: &&Member| member.holds_new && !member.holds_good && member.health != Health::Ready;
        let urgent = seen.members.iter().filter(is_hurt).filter_map(|member| member.message_for(&member.good));
        let urgent = Vec::from_iter(urgent);
        if !urgent.is_empty() {
            return send(urgent);
        }
    }
    if seen.in_flight(phase).next().is_some() {
        return Err(seen.under_way(phase));
    }
    let batch = seen.batch(spec);
    let mut messages = updates(seen, progress, phase, batch);
    if messages.is_empty() {
        let unselected = seen.members.iter().filter(|member| *member.target(phase) == Placement::Unselected);
        messages.extend(unselected.filter_map(|member| member.message_for(&Placement::Unselected)).take(batch));
    }
    if !messages.is_empty() {
        return if seen.must_report { Err(seen.under_way(phase)) } else { send(messages) };
    }

    if let Some(failure) = progress.failure.as_ref().filter(|_| phase == Phase::Reverting) {
        return Err(seen.reverted(failure));
    }
    match seen.trouble(phase) {
        Some(fault) => Err(fault),
        None if !seen.members.iter().any(Member::is_ready) => Err(seen.no_nodes()),
        None => Ok(Plan::Ready(seen.result(phase), seen.warnings())),
    }
}

/// Picks the next batch. Each failed node takes a place from those that work, so no more than a batch ever breaks.
fn updates(seen: &Seen, progress: &Progress, phase: Phase, batch: usize) -> Vec<Outgoing> {
    // A node that was broken before a revert began must not hold the revert up.
    let since = progress.failure.as_ref().map_or(0, |failure| failure.generation);
    let has_failed = |member: &&Member| {
        member.holds_target(phase) && member.fault().is_some() && member.is_available() && member.generation > since
    };
    let room = batch.saturating_sub(seen.members.iter().filter(has_failed).count());

    let is_outdated = |member: &&Member| {
        let has_failed_change = phase == Phase::Reverting && member.holds_new;
        let can_take_it = !member.is_silent && (!member.is_draining || has_failed_change);
        matches!(member.target(phase), Placement::Spec(_)) && !member.holds_target(phase) && can_take_it
    };
    let (working, others): (Vec<_>, Vec<_>) =
        seen.members.iter().filter(is_outdated).partition(|member| member.health == Health::Ready);
    let in_order = others.into_iter().chain(working.into_iter().take(room));
    in_order.filter_map(|member| member.message_for(member.target(phase))).take(batch).collect()
}

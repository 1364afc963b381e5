//! Every decision about one resource, as pure functions of what was [`Seen`].
//!
//! [`Needs`] says what Consul lacks. [`plan`] puts the guards around that: rewinds, stored state, pacing, and the
//! [`Turn`] that the order across resources gives it.

pub(crate) mod conditions;
mod needs;
mod ownership;
pub(crate) mod protocols;
pub(crate) mod rehearse;
mod seen;
mod step;
mod surroundings;
#[cfg(test)]
mod tests;

use std::time::Duration;

use pillion_consul::ConfigEntry;
use pillion_runtime::Plan;
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Kind, Reason, Stamp, Warning};

use conditions::Judgement;
pub(crate) use needs::Needs;
pub(crate) use seen::{Pacing, Seen, Turn};
pub(crate) use step::{Operation, Step};
pub(crate) use surroundings::Surroundings;

/// Consul does not always judge a gateway or a route again when something near it changes. A write makes it.
const PROMPT_AFTER: Duration = Duration::from_secs(3);
const MOST_DOUBT: Duration = Duration::from_secs(30);

/// A resource is ready with the entry that Consul has.
pub(crate) fn plan(seen: &Seen) -> Result<Plan<Step, &ConfigEntry>, Fault> {
    let only = |step| Ok(Plan::Do(vec![step]));
    match &seen.turn {
        Turn::Resume => return only(Step::Resume),
        Turn::Busy(fault) => return Err(fault.clone()),
        _ => {}
    }
    let needs = Needs::of(seen);
    if let Some(newer) = lost_message(seen, needs.as_ref().is_ok_and(|needs| !needs.is_empty())) {
        return only(Step::ReportRewind(newer));
    }
    let owned = seen.owned_entries();
    if owned != seen.stored.owned || seen.stored.is_in_doubt {
        return only(Step::RecordOwnership(owned));
    }
    match (needs?.next(), &seen.current) {
        (([], _), Some(current)) => at_rest(current, seen),
        (([], _), None) => Ok(Plan::Gone),
        ((operations, false), _) => paced(operations.to_vec(), seen).map(Plan::Do),
        ((operations, true), _) => in_turn(operations, seen).map(Plan::Do),
    }
}

/// Finds a message that NATS has lost, and that acting on the record would undo.
pub(crate) fn lost_message(seen: &Seen, has_needs: bool) -> Option<Stamp> {
    // A deletion leaves no mark. So where other entries prove a rewind, a missing one is not taken for drift.
    let would_repair = seen.goal.wanted().is_some() && has_needs;
    let deletion = seen.possible_deletion.filter(|lost| would_repair && seen.marks.message.stamp.precedes(*lost));
    seen.newer_message().or(deletion)
}

fn in_turn(operations: &[Operation], seen: &Seen) -> Result<Vec<Step>, Fault> {
    let checks = || operations.iter().filter(|one| !one.is_deletion()).map(|one| Operation::Check(one.entry().clone()));
    if seen.history.is_suspect && checks().next().is_some() {
        return paced(checks().collect(), seen);
    }
    match &seen.turn {
        Turn::Go { opens: true, .. } if seen.pacing.is_unsettled && may_undo_a_denial(seen) => Ok(vec![Step::Settle]),
        Turn::Go { entries, .. } => {
            let allowed = operations.iter().filter(|one| entries.contains(&seen.id_of_operation(one))).cloned();
            let (protocols, rest): (Vec<_>, _) = allowed.partition(|one| matches!(one, Operation::SetProtocol(_)));
            // No protocol is changed for a gateway that Consul would refuse anyway.
            let gateway = checks().filter(|check| check.entry().kind != protocols[0].entry().kind);
            paced(if protocols.is_empty() { rest } else { gateway.chain(protocols.iter().cloned()).collect() }, seen)
        }
        Turn::Try(id, fault) => {
            let operation = operations.iter().find(|one| seen.id_of_operation(one) == *id);
            let step =
                operation.map(|operation| Step::Try(operation.clone(), fault.clone())).ok_or_else(|| fault.clone())?;
            Ok(vec![unless_at_limit(step, seen)])
        }
        Turn::Stage(_) if seen.pacing.is_unsettled => Ok(vec![Step::Settle]),
        Turn::Stage(change) => Ok(vec![unless_at_limit(Step::Stage(change.clone()), seen)]),
        Turn::Stop(fault) | Turn::Busy(fault) => Err(fault.clone()),
        Turn::Resume => Ok(vec![Step::Resume]),
    }
}

/// A new entry that is no wildcard takes nothing away, so it need not wait to see what comes with it.
fn may_undo_a_denial(seen: &Seen) -> bool {
    let is_wildcard = seen.goal.wanted().is_some_and(|wanted| wanted.entry.name == "*");
    seen.goal.key.kind.as_str() == Entry::NAME && (is_wildcard || seen.entries().next().is_some())
}

fn unless_at_limit(step: Step, seen: &Seen) -> Step {
    if seen.pacing.is_at_limit && !seen.pacing.is_reserved { Step::Wait { writes: 1 } } else { step }
}

/// Holds the operations back for the flap detector or the rate limit.
fn paced(operations: Vec<Operation>, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let repair = operations.iter().find(|one| matches!(one, Operation::Write(_) | Operation::SetProtocol(_)));
    if let Some(repair) = repair.filter(|_| seen.pacing.delays_repair) {
        return Err(Fault::stalled(Reason::Contested, contested(repair.entry())));
    }
    let mut writes = if seen.pacing.is_reserved { 0 } else { operations.len() as u32 };
    if seen.pacing.is_at_limit && writes > 0 {
        return Ok(vec![Step::Wait { writes }]);
    }
    Ok(operations.into_iter().map(|operation| Step::Run { operation, writes: std::mem::take(&mut writes) }).collect())
}

/// Consul has the entry as it is declared, which is not yet to say that it works.
fn at_rest<'a>(current: &'a ConfigEntry, seen: &Seen) -> Result<Plan<Step, &'a ConfigEntry>, Fault> {
    if let Some(disagreement) = &seen.surroundings.disagreement {
        return Err(disagreement.fault.clone());
    }
    let doubted_for = seen.pacing.doubted_for;
    match (&seen.surroundings.judgement, seen.goal.wanted()) {
        (Judgement::Working, _) => {
            let flapping = seen.pacing.is_flapping.then(|| Warning::new(Reason::Contested, contested(current)));
            Ok(Plan::Ready(current, Vec::from_iter(flapping)))
        }
        (Judgement::Broken(words), _) => Err(Fault::awaited(Reason::NotAccepted, words)),
        (Judgement::Doubtful(_), Some(wanted)) if doubted_for >= PROMPT_AFTER && !seen.history.has_prompted => {
            paced(vec![Operation::Prompt(seen.marked(wanted))], seen).map(Plan::Do)
        }
        (Judgement::Doubtful(words), _) if doubted_for < MOST_DOUBT => Err(Fault::passing(Reason::NotAccepted, words)),
        (Judgement::Doubtful(words), _) => Err(Fault::stalled(Reason::NotAccepted, words)),
    }
}

fn contested(entry: &ConfigEntry) -> String {
    format!("{}{} keeps being changed after it is written", quote(&entry.name), entry.tenancy)
}

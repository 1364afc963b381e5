//! Every decision about a resource, as pure functions of what was [`Seen`].
//!
//! [`operations`] says what Consul needs next. [`plan`] puts the guards around that: rewinds, stored state and pacing.

pub(crate) mod dependents;
mod ownership;
pub(crate) mod protocols;
pub(crate) mod rollback;
mod seen;
pub(crate) mod simulate;
mod step;
#[cfg(test)]
mod tests;

use pillion_consul::ConfigEntry;
use pillion_consul_config::is_same;
use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::ingress::{Ingress, IngressResult, IngressSpec};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Kind, Reason, Warning};

pub(crate) use seen::{Nearby, Pacing, Seen};
pub(crate) use step::{Operation, Step};

pub(crate) fn plan(goal: &Goal<IngressSpec>, seen: &Seen) -> Result<Plan<Step, IngressResult>, Fault> {
    let only = |step| Ok(Plan::Do(vec![step]));
    let operations = operations(goal.wanted(), seen);
    // A deletion leaves no mark. So where other gateways prove a rewind, a missing one is not taken for drift.
    let would_repair = goal.wanted().is_some() && operations.as_ref().is_ok_and(|all| !all.is_empty());
    let deletion = seen.possible_deletion.filter(|lost| would_repair && seen.marks.message.stamp.precedes(*lost));
    if let Some(newer) = seen.newer_message().or(deletion) {
        return only(Step::ReportRewind(newer));
    }
    let owned = seen.owned_entries();
    if owned != seen.stored.owned || seen.stored.is_owned_in_doubt {
        return only(Step::RecordOwnership(owned));
    }
    match operations {
        Ok(operations) if !operations.is_empty() => paced(operations, seen).map(Plan::Do),
        Ok(_) if seen.stored.has_rollback_row => only(Step::ClearRollback),
        Ok(_) => Ok(goal.wanted().map_or(Plan::Gone, |spec| ready(spec, seen))),
        Err(_) if seen.stored.has_rollback_row && rollback::restored(seen).is_empty() => only(Step::ClearRollback),
        Err(fault) if seen.refusals.deferred_fault.is_some() => only(Step::ReportFault(fault)),
        Err(fault) => Err(fault),
    }
}

/// Tells whether the resource has nothing left to do or to wait for.
pub(crate) fn is_converged(goal: &Goal<IngressSpec>, seen: &Seen) -> bool {
    matches!(plan(goal, seen), Ok(Plan::Ready(..) | Plan::Gone))
}

/// Returns no operations once Consul matches the spec, and nothing stale is left.
fn operations(spec: Option<&IngressSpec>, seen: &Seen) -> Result<Vec<Operation>, Fault> {
    let writes = spec.map_or(Ok(Vec::new()), |spec| gateway_operations(spec, seen))?;
    if !writes.is_empty() {
        return Ok(writes);
    }
    // A renamed gateway's old entry goes only once the new one has been seen, and defaults only after gateways.
    let mut stale = Vec::from_iter(seen.left_behind());
    if stale.is_empty() {
        stale.extend(protocols::unneeded_defaults(seen));
    }
    if let Some(spec) = spec.filter(|_| stale.is_empty()) {
        protocols::check_peers_agree(spec, seen)?;
    }
    Ok(stale.into_iter().cloned().map(Operation::Delete).collect())
}

fn gateway_operations(spec: &IngressSpec, seen: &Seen) -> Result<Vec<Operation>, Fault> {
    let adopts = spec.adopt && !seen.is_declared_twice;
    if let Some(foreign) = seen.current.as_ref().filter(|entry| !seen.is_ours(entry) && !adopts) {
        return rollback::put_back_or(seen.not_ours(foreign), seen);
    }
    if let Some(fault) = &seen.refusals.deferred_fault {
        return rollback::put_back_or(fault.clone(), seen);
    }
    let pending = protocols::pending(spec, seen);
    if !pending.is_empty() {
        return protocols::change(spec, seen, &pending);
    }
    let wanted = seen.gateway(spec, spec.entry.clone());
    let is_written = seen.current.as_ref().is_some_and(|current| is_same(current, &wanted));
    Ok(if is_written { Vec::new() } else { vec![Operation::Write(wanted)] })
}

/// Holds the operations back for the flap detector or the rate limit. A service that is off its gateway waits for neither.
fn paced(operations: Vec<Operation>, seen: &Seen) -> Result<Vec<Step>, Fault> {
    let may_wait = seen.stored.rollback.entries.is_empty();
    let repair = operations.iter().find_map(|operation| match operation {
        Operation::Write(entry) | Operation::OfferProtocol(entry) => Some(entry),
        _ => None,
    });
    if let Some(entry) = repair.filter(|_| may_wait && seen.pacing.delays_repair) {
        return Err(Fault::stalled(Reason::Contested, contested(entry)));
    }
    let mut writes = if seen.pacing.is_reserved { 0 } else { operations.len() as u32 };
    if may_wait && seen.pacing.is_at_limit && writes > 0 {
        return Ok(vec![Step::Wait { writes }]);
    }
    Ok(operations.into_iter().map(|operation| Step::Run { operation, writes: std::mem::take(&mut writes) }).collect())
}

fn ready(spec: &IngressSpec, seen: &Seen) -> Plan<Step, IngressResult> {
    let mut warnings = Ingress::warnings(spec);
    if seen.pacing.is_flapping {
        warnings.push(Warning::new(Reason::Contested, contested(&seen.gateway(spec, spec.entry.clone()))));
    }
    let modify_index = seen.current.as_ref().map_or(0, |entry| entry.modify_index);
    Plan::Ready(IngressResult { modify_index }, warnings)
}

fn contested(entry: &ConfigEntry) -> String {
    format!("{}{} keeps being changed after it is written", quote(&entry.name), entry.tenancy)
}

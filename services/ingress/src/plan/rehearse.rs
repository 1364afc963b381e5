//! What the writer would do for a spec, for `pillion diff`.

use std::collections::{BTreeMap, BTreeSet};

use pillion_consul::ConfigEntry;
use pillion_consul_config::secrets;
use pillion_consul_config::{EntryId, differences};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::{Fault, Reason};

use super::{Needs, Seen};
use crate::order::{self, Graph, Move, Texts, Verdict, View, rules};
use crate::preview::{Action, Preview, Write};

/// Lists the writes to the resource's own entries.
pub(crate) fn rehearse(graph: &Graph, seen: &Seen, texts: &dyn Texts) -> Preview {
    let needs = match Needs::of(seen) {
        Ok(needs) => needs,
        Err(fault) => return Preview { writes: Vec::new(), obstacle: Some(fault) },
    };
    let operations = [&needs.writes, &needs.handovers, &needs.deletions, &needs.unneeded_defaults];
    let operations = Vec::from_iter(operations.into_iter().flatten().map(|one| (seen.id_of_operation(one), one)));
    let ordered = needs.writes.iter().chain(&needs.deletions).map(|one| seen.id_of_operation(one));
    let (moves, obstacle) = match moves(graph, seen, &Vec::from_iter(ordered), texts) {
        Ok(moves) => (moves, lasting_fault(graph, seen)),
        Err(fault) => (Vec::new(), Some(fault)),
    };

    // An entry that is to be set aside is shown so first. Each is finished where the moves say, or else at the end.
    let mut images = Vec::new();
    let mut unfinished = operations;
    let finished = |operation: &super::Operation| (!operation.is_deletion()).then(|| operation.entry().clone());
    for step in moves {
        match (unfinished.iter().position(|(id, _)| id == step.id()), step) {
            (Some(_), Move::SetAside(id, entry)) => images.push((id, entry)),
            (Some(at), Move::Finish(id)) => images.push((id, finished(unfinished.remove(at).1))),
            (None, _) => {}
        }
    }
    images.extend(unfinished.into_iter().map(|(id, operation)| (id, finished(operation))));

    let stored = seen.entries().chain(seen.defaults.values());
    let mut latest = BTreeMap::from_iter(stored.map(|entry| (EntryId::of(entry), entry.clone())));
    let write = |(id, after): (EntryId, Option<ConfigEntry>)| {
        let before = latest.remove(&id);
        latest.extend(after.clone().map(|after| (id, after)));
        describe(before, after)
    };
    Preview { writes: images.into_iter().filter_map(write).collect(), obstacle }
}

fn moves(graph: &Graph, seen: &Seen, own: &[EntryId], texts: &dyn Texts) -> Result<Vec<Move>, Fault> {
    match order::next(graph, &seen.goal.key, own).verdict {
        Verdict::Invalid { problem, .. } if seen.is_partial => {
            Err(problem.fault().with_prefix("as far as the token can read"))
        }
        Verdict::Invalid { problem, .. } => Err(problem.fault()),
        Verdict::Go { entries, .. } if entries.len() == own.len() => Ok(Vec::new()),
        _ => order::stage(graph, None, BTreeSet::from_iter(own.iter().cloned()), texts)
            .map_err(|obstacle| obstacle.fault()),
    }
}

/// Finds what would keep the resource from being ready once it is written.
fn lasting_fault(graph: &Graph, seen: &Seen) -> Option<Fault> {
    let id = seen.id_of(&seen.goal.wanted()?.entry);
    let is_judged_later = (id.kind.is_route() || id.kind == EntryKind::ApiGateway) && !seen.is_partial;
    let problem = rules::problems(View::target(graph), &id, false).into_iter().find(|_| is_judged_later);
    let disagreement = seen.surroundings.disagreement.as_ref().map(|disagreement| disagreement.fault.clone());
    disagreement.or_else(|| Some(Fault::stalled(Reason::NotAccepted, problem?.to_string())))
}

fn describe(before: Option<ConfigEntry>, after: Option<ConfigEntry>) -> Option<Write> {
    let (action, mut fields) = match (&before, &after) {
        (_, None) => (Action::Delete, Vec::new()),
        (None, Some(after)) => (Action::Create, differences(None, after)),
        (Some(before), Some(after)) => (Action::Update, differences(Some(before), after)),
    };
    secrets::hide(before.iter().chain(&after), &mut fields);
    let ConfigEntry { kind, name, tenancy: Tenancy { namespace, partition }, .. } = after.or(before)?;
    Some(Write { action, kind, name, namespace, partition, fields })
}

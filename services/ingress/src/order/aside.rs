//! What an entry is turned into while it is in the way of a change. None of these forms allows more than the entry did.

use pillion_consul::ConfigEntry;
use pillion_consul_config::fields::items;
use pillion_consul_config::{EntryId, essentials};
use pillion_schemas::kinds::entry::EntryKind;
use serde_json::{Value, json};

use super::facts::Names;
use super::problem::{Cause, Problem};

/// Gives the entry without the part that has this problem. With `None`, all of it has to go.
pub(super) fn without_problem(
    id: &EntryId,
    problem: &Problem,
    current: Option<ConfigEntry>,
    wanted: Option<ConfigEntry>,
) -> Option<ConfigEntry> {
    if id.kind == EntryKind::Intentions {
        return guarded(id, current, wanted);
    }
    let mut entry = current?;
    let (names, service) = (Names::within(id), problem.service());
    let is_other = |one: &Value| {
        let named = names.service(one);
        Some(&named) != service && !(named.is_wildcard() && matches!(problem.cause, Cause::Opens(_)))
    };
    let keep_others = |block: Option<&mut Value>| {
        let Some(services) = block.and_then(Value::as_array_mut) else { return false };
        services.retain(is_other);
        !services.is_empty()
    };
    match id.kind {
        EntryKind::IngressGateway if service.is_some() => {
            let listeners = entry.fields.get_mut("Listeners").and_then(Value::as_array_mut)?;
            listeners.retain_mut(|listener| keep_others(listener.get_mut("Services")));
            Some(entry)
        }
        EntryKind::ExportedServices => keep_others(entry.fields.get_mut("Services")).then_some(entry),
        EntryKind::Resolver => {
            entry.fields.retain(|key, _| key != "Redirect" && key != "Failover");
            Some(entry)
        }
        _ => None,
    }
}

/// Gives a resolver that has the wanted subsets beside its own, so that what names them can move with no gap.
pub(super) fn with_both_subsets(mut current: ConfigEntry, wanted: &ConfigEntry) -> ConfigEntry {
    let subsets = |entry: &ConfigEntry| entry.fields.get("Subsets").and_then(Value::as_object).cloned();
    let both = subsets(wanted).into_iter().chain(subsets(&current)).flatten().collect();
    current.fields.insert("Subsets".into(), Value::Object(both));
    current
}

/// Gives intentions that need no protocol and no provider. They name every source of either side, and deny all but
/// those that both sides allow outright. Deleting the entry would leave the decision to a wildcard or to the default.
fn guarded(id: &EntryId, current: Option<ConfigEntry>, wanted: Option<ConfigEntry>) -> Option<ConfigEntry> {
    let names = Names::within(id);
    let sides = [&current, &wanted].map(|side| Value::from(side.as_ref().map(essentials)));
    let allows = |side: &Value, source: &Value| {
        let is_it = |other: &&Value| names.source(other) == names.source(source);
        side.get("JWT").is_none() && items(side.get("Sources")).find(is_it).is_some_and(|one| one["Action"] == "allow")
    };
    let mut sources = Vec::from_iter(sides.iter().flat_map(|side| items(side.get("Sources"))).cloned());
    sources.sort_by_cached_key(|source| names.source(source));
    sources.dedup_by_key(|source| names.source(source));
    for source in &mut sources {
        source["Action"] = if sides.iter().all(|side| allows(side, source)) { "allow" } else { "deny" }.into();
        source.as_object_mut()?.remove("Permissions");
    }
    let mut entry = current.or(wanted)?;
    entry.fields.remove("JWT");
    entry.fields.insert("Sources".into(), json!(sources));
    Some(entry)
}

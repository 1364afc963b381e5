//! consul-k8s's custom resources. Their `spec` is the entry in camelCase, but for what is moved here.

use pillion_consul_config::fields::{Fields, items};
use pillion_schemas::Invalid;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::{field, fold_key};
use pillion_schemas::text::nearest;
use serde_json::Value;

use super::Placed;

const GROUP: &str = "consul.hashicorp.com/";
/// This kind is newer than those that pillion knows.
const RATE_LIMIT: &str = "rate-limit";

/// Returns `None` for an object that is no entry, and for a list that has none.
pub(super) fn entries_in(object: &Fields) -> Option<Vec<Placed<Fields>>> {
    let text = |key| field(object, key).and_then(Value::as_str).unwrap_or_default().to_lowercase();
    if text("kind").ends_with("list") {
        let lists = items(field(object, "items"))
            .enumerate()
            .filter_map(|(at, item)| Some((at, entries_in(item.as_object()?)?)));
        let all = lists
            .flat_map(|(at, list)| list.into_iter().map(move |(path, entry)| (format!("items[{at}].{path}"), entry)));
        return Some(Vec::from_iter(all)).filter(|all| !all.is_empty());
    }
    // A slip in the rest of the group's name must not make an entry pass for another program's object.
    if !text("apiversion").starts_with("consul") {
        return None;
    }
    let kinds = || EntryKind::KNOWN.iter().map(|kind| kind.name()).chain([RATE_LIMIT]);
    let given = text("kind");
    let placed = match kinds().find(|kind| kind.replace('-', "") == given) {
        Some(kind) => ("spec".into(), entry(kind, object)),
        None if is_something_else(&given) || !text("apiversion").starts_with(GROUP) => return None,
        None => {
            let meant = nearest(&given, kinds()).map(|kind| format!("; is it a {kind}?")).unwrap_or_default();
            ("kind".into(), Err(Invalid::new(format!("no config entry has this kind{meant}"))))
        }
    };
    Some(vec![placed])
}

/// The group also has peerings, registrations, and parts of Kubernetes's own Gateway API.
fn is_something_else(kind: &str) -> bool {
    ["peering", "registration", "gatewayclass", "meshservice", "gatewaypolicy", "customgateway", "route"]
        .iter()
        .any(|start| kind.starts_with(start))
}

fn take(fields: &mut Fields, folded: &str) -> Option<Value> {
    let key = fields.keys().find(|key| fold_key(key) == folded)?.clone();
    fields.remove(&key)
}

fn inner(block: Option<&Value>, folded: &str) -> Option<Value> {
    field(block?.as_object()?, folded).filter(|value| !value.is_null() && *value != "").cloned()
}

fn entry(kind: &str, object: &Fields) -> Result<Fields, Invalid> {
    let is_usual =
        |key: &&String| ["apiversion", "kind", "metadata", "spec", "status"].contains(&fold_key(key).as_str());
    if let Some(stray) = object.keys().find(|key| !is_usual(key)) {
        return Err(Invalid::new(format!("{} is outside `spec`", pillion_schemas::text::quote(stray))));
    }
    let mut entry = match field(object, "spec") {
        None | Some(Value::Null) => Fields::new(),
        Some(Value::Object(spec)) => spec.clone(),
        Some(_) => return Err(Invalid::new("expected a map")),
    };
    let mut name = inner(field(object, "metadata"), "name");
    match EntryKind::of(kind) {
        EntryKind::Intentions => {
            let destination = take(&mut entry, "destination");
            name =
                Some(inner(destination.as_ref(), "name").ok_or_else(|| Invalid::new("it needs `destination.name`"))?);
            entry.extend(inner(destination.as_ref(), "namespace").map(|namespace| ("Namespace".into(), namespace)));
        }
        // The rest of `deployment`, and a `secretRef`, only tell Kubernetes how to run the gateway.
        EntryKind::TerminatingGateway => {
            name = inner(take(&mut entry, "deployment").as_ref(), "gatewayname").or(name);
            let lists = entry.iter_mut().filter(|(key, _)| fold_key(key) == "services");
            let services = lists.filter_map(|(_, list)| list.as_array_mut()).flatten().filter_map(Value::as_object_mut);
            services.for_each(|service| drop(take(service, "secretref")));
        }
        _ => {}
    }
    let name = name.ok_or_else(|| Invalid::new("the resource needs `metadata.name`"))?;
    entry.extend([("Kind".into(), kind.into()), ("Name".into(), name)]);
    Ok(entry)
}

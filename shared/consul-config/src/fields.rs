//! Reading and tidying the fields of one of Consul's shapes, in whatever spelling they come.

use pillion_schemas::kinds::{Tenancy, fold_key, is_zero, parse_bool};
use serde_json::{Map, Value};

pub type Fields = Map<String, Value>;

/// Returns the items of a list, which Consul may have left out or printed as null.
pub fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

/// One level of the path to a value.
#[derive(Clone, Copy)]
pub enum PathPart<'a> {
    Key(&'a str),
    Index(usize),
}

/// Calls `visit` with each value, at any depth, that is neither a block nor a list.
pub fn each_leaf(fields: &Fields, mut visit: impl FnMut(&[PathPart], &Value)) {
    fn walk<'a>(
        path: &mut Vec<PathPart<'a>>,
        part: PathPart<'a>,
        value: &'a Value,
        visit: &mut impl FnMut(&[PathPart], &Value),
    ) {
        path.push(part);
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, inner)| walk(path, PathPart::Key(key), inner, visit))
            }
            Value::Array(items) => (0..).zip(items).for_each(|(at, item)| walk(path, PathPart::Index(at), item, visit)),
            leaf => visit(path, leaf),
        }
        path.pop();
    }
    fields.iter().for_each(|(key, value)| walk(&mut Vec::new(), PathPart::Key(key), value, &mut visit));
}

/// Gives the `scalars` and the `lists` Consul's own spelling, here and in the items of those fields.
///
/// Consul's command takes keys in any case, and one item in place of a list.
pub fn respell(value: &mut Value, scalars: &[&str], lists: &[&str]) {
    let Some(fields) = value.as_object_mut() else { return };
    for &name in scalars.iter().chain(lists) {
        let spellings: Vec<_> = fields.keys().filter(|key| fold_key(key) == fold_key(name)).cloned().collect();
        // A key in two spellings is left for validation to name.
        let [spelling] = &spellings[..] else { continue };
        let Some(mut inner) = fields.remove(spelling) else { continue };
        if lists.contains(&name) && (inner.is_object() || inner.is_string()) {
            inner = Value::Array(vec![inner]);
        }
        inner.as_array_mut().into_iter().flatten().for_each(|item| respell(item, scalars, lists));
        fields.insert(name.into(), inner);
    }
}

/// Tells whether Consul itself keeps this field. It is in every answer, and so in any output of `consul config read`.
pub fn is_bookkeeping(key: &str) -> bool {
    matches!(fold_key(key).as_str(), "createindex" | "modifyindex" | "hash")
}

/// Tells whether the keys inside this field are the user's own words, such as header names, and not Consul's fields.
pub(crate) fn has_free_keys(folded_key: &str) -> bool {
    matches!(folded_key, "add" | "set" | "meta")
}

/// Leaves out Consul's bookkeeping, and the zero values that Consul cannot tell from a field that was left out.
pub fn pruned(fields: &Fields) -> Fields {
    let field = |(key, value): (&String, &Value)| {
        let value = match (fold_key(key).as_str(), value) {
            _ if is_bookkeeping(key) => None,
            // For these, 0 means never, and leaving the field out means always.
            ("enforcingconsecutive5xx" | "maxejectionpercent", Value::Number(_)) => Some(value.clone()),
            (folded, Value::Object(words)) if has_free_keys(folded) => (!words.is_empty()).then(|| value.clone()),
            // A service may well be called `0`.
            ("name" | "hosts" | "namespace" | "partition", Value::String(text)) if !text.is_empty() => {
                Some(value.clone())
            }
            ("hosts", Value::Array(hosts)) if !hosts.is_empty() => Some(value.clone()),
            _ => prune(value),
        };
        Some((key.clone(), value?))
    };
    fields.iter().filter_map(field).collect()
}

fn prune(value: &Value) -> Option<Value> {
    match value {
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(prune).collect();
            items.iter().any(Option::is_some).then(|| items.into_iter().map(Option::unwrap_or_default).collect())
        }
        Value::Object(map) => Some(pruned(map)).filter(|map| !map.is_empty()).map(Value::Object),
        // Consul reads quoted booleans, numbers and durations as such.
        Value::String(text) if text == "0s" || parse_bool(text) == Some(false) => None,
        _ => (!is_zero(value)).then(|| value.clone()),
    }
}

/// Sets the `Namespace` and `Partition` that `tenancy` has, in place of any other spelling.
pub fn set_tenancy(fields: &mut Fields, tenancy: &Tenancy) {
    for (key, name) in [("Namespace", &tenancy.namespace), ("Partition", &tenancy.partition)] {
        if let Some(name) = name {
            fields.retain(|other, _| fold_key(other) != fold_key(key));
            fields.insert(key.into(), name.as_str().into());
        }
    }
}

/// Leaves out an entry's namespace and partition where they are `implied`, and a service's where they are the entry's.
pub fn without_implied_tenancy(fields: &Fields, implied: &Tenancy) -> Fields {
    let mut fields = fields.clone();
    let own = Tenancy::of(&fields).or(implied);
    remove_tenancy(&mut fields, implied);
    remove_tenancy_of_services(&mut fields, &own);
    fields
}

/// Entries name services in lists called `Services`, either at the top or in the items of another list.
fn remove_tenancy_of_services(fields: &mut Fields, tenancy: &Tenancy) {
    for (key, value) in fields {
        for item in value.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            if key == "Services" { remove_tenancy(item, tenancy) } else { remove_tenancy_of_services(item, tenancy) }
        }
    }
}

fn remove_tenancy(fields: &mut Fields, tenancy: &Tenancy) {
    fields.retain(|key, value| {
        let implied = match fold_key(key).as_str() {
            "namespace" => tenancy.namespace.as_deref(),
            "partition" => tenancy.partition.as_deref(),
            _ => None,
        };
        !implied.zip(value.as_str()).is_some_and(|(implied, name)| implied.eq_ignore_ascii_case(name))
    });
}

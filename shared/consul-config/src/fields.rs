//! Reading the fields of one of Consul's shapes.

use pillion_schemas::kinds::{Tenancy, fold_key};
use serde_json::{Map, Value};

pub type Fields = Map<String, Value>;

/// Returns the items of a list, which Consul may have left out or printed as null.
pub fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

/// Returns a field's text. Consul takes an empty one for none.
pub fn text<'a>(block: &'a Value, key: &str) -> &'a str {
    block[key].as_str().unwrap_or_default()
}

/// A path is copied for each value below it, so it is cut after this many bytes. No secret's path is longer.
const LONGEST_PATH: usize = 512;

/// Gives the path of the field `key` in the block at `path`.
pub fn path_to(path: &str, key: &str) -> String {
    let mut joined = if path.is_empty() { key.into() } else { format!("{path}.{key}") };
    if joined.len() > LONGEST_PATH {
        joined.truncate(joined.floor_char_boundary(LONGEST_PATH));
        joined.push_str("...");
    }
    joined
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

/// Sets the `Namespace` and `Partition` that `tenancy` has, in place of any other spelling.
pub fn set_tenancy(fields: &mut Fields, tenancy: &Tenancy) {
    for (key, name) in [("Namespace", &tenancy.namespace), ("Partition", &tenancy.partition)] {
        if let Some(name) = name {
            fields.retain(|other, _| fold_key(other) != fold_key(key));
            fields.insert(key.into(), name.as_str().into());
        }
    }
}

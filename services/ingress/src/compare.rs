//! Whether a stored entry says what a wanted one does, allowing for what Consul fills in.

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::fold_key;
use serde_json::{Map, Value};

pub(crate) fn same(a: &ConfigEntry, b: &ConfigEntry) -> bool {
    a.name == b.name && a.meta == b.meta && fields(&a.fields) == fields(&b.fields)
}

fn fields(map: &Map<String, Value>) -> Map<String, Value> {
    let field = |(key, value): (&String, &Value)| {
        let key = fold_key(key);
        let value = match (key.as_str(), value) {
            ("createindex" | "modifyindex" | "hash", _) => None,
            ("namespace" | "partition", Value::String(name)) if name == "default" => None,
            // The keys of these maps are users' header names, not Consul's fields.
            ("add" | "set", Value::Object(headers)) => (!headers.is_empty()).then(|| value.clone()),
            _ => normal(value),
        };
        Some((key, value?))
    };
    map.iter().filter_map(field).collect()
}

/// `None` for Go's zero values, which Consul cannot tell from a field that was left out.
fn normal(value: &Value) -> Option<Value> {
    match value {
        Value::Null | Value::Bool(false) => None,
        Value::Number(number) if number.as_f64() == Some(0.0) => None,
        Value::String(text) if text.is_empty() => None,
        // Consul reads quoted booleans and numbers as such.
        Value::String(text) if let Ok(plain @ (Value::Bool(_) | Value::Number(_))) = serde_json::from_str(text) => {
            normal(&plain)
        }
        // HCL that was turned into JSON has each block as a list of one.
        Value::Array(items) if let [block @ Value::Object(_)] = &items[..] => normal(block),
        Value::Array(items) => {
            (!items.is_empty()).then(|| items.iter().map(|item| normal(item).unwrap_or_default()).collect())
        }
        Value::Object(map) => Some(fields(map)).filter(|map| !map.is_empty()).map(Value::Object),
        _ => Some(value.clone()),
    }
}

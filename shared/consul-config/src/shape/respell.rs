//! From an entry as people write it to the same entry in Consul's own spelling.
//!
//! Consul takes keys in any case, one item for a list, a list of one for a block, and numbers and booleans for text. But
//! it takes snake_case only for some fields, so everything is sent in CamelCase. What does not fit is left for it to refuse.

use pillion_schemas::kinds::parse_bool;
use serde_json::Value;

use super::{Members, Shape};
use crate::fields::Fields;

/// The result lacks the fields that Consul works out by itself.
pub fn respell(kind: &str, fields: Fields) -> Fields {
    block(Members::of_entry(kind), fields)
}

/// Gives the keys of a path with dots, each in the spelling that [`respell`] gives it.
pub(crate) fn respell_path(kind: &str, path: &str) -> Vec<String> {
    let mut members = Some(Members::of_entry(kind));
    let key = |key: &str| {
        let Some(known) = members.take() else { return key.into() };
        let Some((name, shape)) = known.find(key) else { return camel_case(key) };
        members = matches!(shape.bare(), Shape::Block(_)).then(|| Members::of_block(shape.bare()));
        name.into()
    };
    path.split('.').map(key).collect()
}

fn block(members: Members, fields: Fields) -> Fields {
    let mut respelt = Fields::new();
    // Keys that have Consul's spelling come first, so that a second spelling stays as it is, and is refused.
    let found = fields.into_iter().map(|(key, given)| (members.find(&key), key, given));
    let (exact, others): (Vec<_>, Vec<_>) =
        found.partition(|(found, key, _)| found.is_some_and(|(name, _)| name == key));
    for (found, key, given) in exact.into_iter().chain(others) {
        let (name, given) = match found {
            Some((_, Shape::Computed)) => continue,
            // The open-source build refuses even an empty one.
            Some(("Namespace" | "Partition", _)) if given.is_null() || given == "" => continue,
            Some((name, shape)) => (name.into(), value(shape, given)),
            None => (camel_case(&key), given),
        };
        respelt.insert(if respelt.contains_key(&name) { key } else { name }, given);
    }
    respelt
}

fn camel_case(key: &str) -> String {
    if !key.contains('_') {
        return key.into();
    }
    let word = |word: &str| {
        let mut letters = word.chars();
        String::from_iter(letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters))
    };
    key.split('_').map(word).collect()
}

fn value(shape: &'static Shape, given: Value) -> Value {
    use Shape::*;
    match (shape.bare(), given) {
        (_, Value::Null) => Value::Null,
        (List(item) | Unordered(item), Value::Array(items)) => items.into_iter().map(|one| value(item, one)).collect(),
        (List(_) | Unordered(_), Value::Object(nothing)) if nothing.is_empty() => Value::Array(Vec::new()),
        (List(item) | Unordered(item), one) => Value::Array(vec![value(item, one)]),
        // HCL gives a block for each label.
        (Words | Opaque | Map(_), Value::Array(blocks)) if blocks.iter().all(Value::is_object) => {
            let pairs = blocks.iter().filter_map(Value::as_object).flat_map(Fields::clone);
            value(shape, Value::Object(pairs.collect()))
        }
        (_, Value::Array(mut only)) if only.len() == 1 => value(shape, only.remove(0)),
        (Words, Value::Object(pairs)) => pairs.into_iter().map(|(key, one)| (key, value(&Text, one))).collect(),
        (Map(item), Value::Object(pairs)) => pairs.into_iter().map(|(key, one)| (key, value(item, one))).collect(),
        (Opaque, Value::Object(pairs)) => pairs.into_iter().map(|(key, one)| (key, unlisted(one))).collect(),
        (own @ Block(_), Value::Object(fields)) => block(Members::of_block(own), fields).into(),
        (Text | Lower | Upper, Value::Bool(flag)) => u8::from(flag).to_string().into(),
        (Text | Lower | Upper, Value::Number(number)) => number.to_string().into(),
        (Flag, Value::String(text)) => parse_bool(&text).map_or(text.into(), Value::from),
        (Flag, Value::Number(number)) => (number.as_f64() != Some(0.0)).into(),
        (Number | Percentage, Value::String(text)) => text.parse().map_or(text.into(), Value::Number),
        (_, other) => other,
    }
}

/// Where Consul does not know a value's type, it takes a list of one for that one.
fn unlisted(given: Value) -> Value {
    match given {
        Value::Array(mut only) if only.len() == 1 => unlisted(only.remove(0)),
        Value::Object(pairs) => pairs.into_iter().map(|(key, one)| (key, unlisted(one))).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn respelt(kind: &str, entry: Value) -> Value {
        respell(kind, entry.as_object().unwrap().clone()).into()
    }

    #[test]
    fn fields_get_consuls_spelling_and_the_users_own_keys_keep_theirs() {
        let given = json!({"default_subset": 1, "SUBSETS": [{"only_passing": {"only_passing": "true"}}, {"v2": [{}]}],
            "meta": {"a_b": true}, "namespace": "", "ModifyIndex": 7, "new_field": {"in_it": 1},
            "failover": {"*": {"datacenters": "dc2"}}});
        let expected = json!({"DefaultSubset": "1", "Subsets": {"only_passing": {"OnlyPassing": true}, "v2": {}},
            "Meta": {"a_b": "1"}, "NewField": {"in_it": 1}, "Failover": {"*": {"Datacenters": ["dc2"]}}});
        assert_eq!(respelt("service-resolver", given), expected);
        assert_eq!(respell_path("proxy-defaults", "config.envoy_x.y_z"), ["Config", "envoy_x", "y_z"]);
        assert_eq!(respell_path("jwt-provider", "json_web_key_set.local.jwks"), ["JSONWebKeySet", "Local", "JWKS"]);
    }

    #[test]
    fn a_field_in_two_spellings_loses_neither_value() {
        let given = json!({"Splits": [{"SERVICE": "a", "Service": "b"}]});
        assert_eq!(respelt("service-splitter", given.clone()), given);
    }
}

//! The fields in which two messages differ, for `diff` to print.

use std::collections::BTreeSet;

use pillion_consul_config::Difference;
use pillion_consul_config::fields::path_to;
use serde_json::Value;

pub(crate) fn differences(before: &Value, after: &Value) -> Vec<Difference> {
    let mut all = Vec::new();
    walk(&mut all, "", before, after);
    all
}

fn walk(all: &mut Vec<Difference>, path: &str, before: &Value, after: &Value) {
    let found = all.len();
    match (before, after) {
        _ if before == after => return,
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
            let keys: BTreeSet<_> =
                [before, after].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys()).collect();
            for key in keys {
                walk(all, &path_to(path, key), &before[key], &after[key]);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            (0..old.len().max(new.len())).for_each(|at| walk(all, &format!("{path}[{at}]"), &before[at], &after[at]));
        }
        _ => {}
    }
    // An empty block has no fields, and may still mean something.
    if all.len() == found {
        all.push(Difference { path: path.into(), before: before.clone(), after: after.clone() });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_differs_is_named_even_an_empty_block() {
        let before = json!({"a": [1, {"b": 2, "c": 3}], "gone": true});
        let after = json!({"a": [1, {"b": 4, "c": 3}, 5], "connect": {"sidecar_service": {}}});
        let paths: Vec<_> = differences(&before, &after).into_iter().map(|field| field.path).collect();
        assert_eq!(paths, ["a[1].b", "a[2]", "connect.sidecar_service", "gone"]);
    }
}

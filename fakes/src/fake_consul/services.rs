//! The services that are registered with the fake agent. They have no checks and no sidecars.

use std::collections::BTreeMap;

use http::StatusCode;
use serde_json::{Value, json};

use super::{Outcome, text};

#[derive(Default)]
pub(super) struct Services(BTreeMap<String, Value>);

impl Services {
    pub(super) fn all(&self) -> impl Iterator<Item = &Value> {
        self.0.values()
    }

    pub(super) fn list(&self, filter: Option<&str>) -> Value {
        let listed = self.0.iter().filter(|(_, service)| filter.is_none_or(|filter| matches(service, filter)));
        listed.map(|(id, service)| (id.clone(), service.clone())).collect()
    }

    pub(super) fn get(&self, id: &str) -> Outcome {
        self.0.get(id).cloned().ok_or_else(|| (StatusCode::NOT_FOUND, format!("unknown service ID: {id}")))
    }

    pub(super) fn health(&self, id: &str) -> Outcome {
        let absent = json!({"AggregatedStatus": "critical", "Service": null, "Checks": null});
        let service = self.0.get(id).ok_or_else(|| (StatusCode::NOT_FOUND, absent.to_string()))?;
        Ok(json!({"AggregatedStatus": "passing", "Service": service, "Checks": []}))
    }

    pub(super) fn register(&mut self, definition: &Value) -> Outcome {
        let name = text(definition, "Name");
        let id = definition["ID"].as_str().unwrap_or(name);
        let service = json!({"ID": id, "Service": name, "Port": definition["Port"], "Meta": definition["Meta"]});
        self.0.insert(id.into(), service);
        Ok(Value::Null)
    }

    pub(super) fn deregister(&mut self, id: &str) -> Outcome {
        self.0.remove(id).map(|_| Value::Null).ok_or_else(|| (StatusCode::NOT_FOUND, format!("Unknown service {id:?}")))
    }
}

/// Takes comparisons such as `Port == "80"` or `Meta["a"] == "b"`, joined by `or`.
fn matches(service: &Value, filter: &str) -> bool {
    filter.split(" or ").filter_map(|comparison| comparison.split_once(" == ")).any(|(selector, wanted)| {
        let value = match selector.strip_prefix("Meta[") {
            Some(key) => &service["Meta"][key.trim_matches(['"', ']'])],
            None => &service[selector],
        };
        value.to_string().trim_matches('"') == wanted.trim_matches('"')
    })
}

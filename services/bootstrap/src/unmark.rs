//! Definitions that take the marks off registrations whose spec is lost. No I/O.

use std::collections::BTreeMap;

use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::Registration;
use serde_json::{Value, json};

/// What the agent shows of a service and also takes in a definition.
const FIELDS: [&str; 13] = [
    "ID",
    "Kind",
    "Tags",
    "Meta",
    "Port",
    "Address",
    "SocketPath",
    "TaggedAddresses",
    "Weights",
    "EnableTagOverride",
    "Locality",
    "Proxy",
    "Connect",
];

fn definition(found: &Registration) -> Value {
    let kept = found.fields.iter().filter(|(key, value)| FIELDS.contains(&key.as_str()) && !value.is_null());
    let mut definition = Value::Object(kept.map(|(key, value)| (key.clone(), value.clone())).collect());
    definition["Name"] = found.name.as_str().into();
    for (field, prefix) in [("Meta", "pillion-"), ("TaggedAddresses", "consul-")] {
        if let Some(Value::Object(all)) = definition.get_mut(field) {
            all.retain(|key, _| !key.starts_with(prefix));
        }
    }
    if let Some(Value::Array(upstreams)) = definition.pointer_mut("/Proxy/Upstreams") {
        upstreams.retain(|upstream| upstream["CentrallyConfigured"] != true);
    }
    definition
}

/// The agent never shows a check's definition, so these have none, and must be sent so that the checks stay.
///
/// A sidecar that is nested in its service later goes with it. But Consul then gives it the usual checks, so one that
/// has others is registered by itself.
pub(crate) fn definitions(marked: &BTreeMap<String, Registration>) -> Vec<(Tenancy, &Registration, Value)> {
    let sidecar_of = |identity: &str| {
        let (tenancy, id) = Tenancy::split(identity);
        let has_usual_checks =
            |sidecar: &&Registration| sidecar.checks.iter().any(|check| check.name == "Connect Sidecar Listening");
        marked.get(&tenancy.qualify(&format!("{id}-sidecar-proxy"))).filter(has_usual_checks)
    };
    let nested = Vec::from_iter(marked.keys().filter_map(|identity| sidecar_of(identity)));
    let whole = marked.iter().filter(|(_, found)| !nested.contains(found)).map(|(identity, found)| {
        let mut service = definition(found);
        if let Some(mut sidecar) = sidecar_of(identity).map(definition) {
            sidecar["ID"] = "".into();
            service["Connect"] = json!({"SidecarService": sidecar});
        }
        (Tenancy::split(identity).0, found, service)
    });
    whole.collect()
}

//! The writer's rules, for judging entries that others write. No I/O.

use pillion_consul::ConfigEntry;
use serde_json::Value;

pub use crate::compare::Difference;
use crate::entries::{self, OWNER};

/// The installation of pillion that declares the entry, if one does.
pub fn owner(entry: &ConfigEntry) -> Option<&str> {
    entry.meta(OWNER)
}

/// Their Meta aside, and the case of their names.
pub fn differences(stored: &ConfigEntry, declared: &ConfigEntry) -> Vec<Difference> {
    let like_stored = ConfigEntry { name: stored.name.clone(), meta: stored.meta.clone(), ..declared.clone() };
    crate::compare::differences(Some(stored), Some(&like_stored))
}

pub struct Mismatch {
    pub service: String,
    pub listener_speaks: String,
    pub service_speaks: String,
}

/// `defaults` are all the service-defaults, and `global` the proxy-defaults.
pub fn mismatches(gateway: &ConfigEntry, defaults: &[ConfigEntry], global: Option<&ConfigEntry>) -> Vec<Mismatch> {
    let listeners = gateway.fields.get("Listeners").and_then(Value::as_array).into_iter().flatten();
    let routes = listeners.flat_map(|listener| listener["Services"].as_array()).flatten();
    let names = routes.filter_map(|route| route["Name"].as_str()).filter(|name| *name != "*");
    let mismatch = |service: String| {
        let service_speaks =
            entries::protocol(defaults.iter().find(|entry| entry.name.to_lowercase() == service), global);
        let listener_speaks = entries::protocols_for(gateway, &service)
            .map(str::to_lowercase)
            .find(|spoken| *spoken != service_speaks)?;
        Some(Mismatch { service, listener_speaks, service_speaks })
    };
    std::collections::BTreeSet::from_iter(names.map(str::to_lowercase)).into_iter().filter_map(mismatch).collect()
}

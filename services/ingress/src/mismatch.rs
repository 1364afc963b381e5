//! Finding listeners that differ from their services' protocols, for the audit of gateways that others write.

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::service_protocol;
use pillion_consul_config::{Address, EntryId};

use crate::order::Facts;

pub struct Mismatch {
    pub service: String,
    pub namespace: Option<String>,
    pub listener_speaks: String,
    pub service_speaks: String,
}

/// `defaults` are all the service-defaults, and `global` the proxy-defaults.
pub fn mismatches(gateway: &ConfigEntry, defaults: &[ConfigEntry], global: Option<&ConfigEntry>) -> Vec<Mismatch> {
    let mut mismatches = std::collections::BTreeMap::new();
    let Facts::Ingress(routes) = Facts::of(&EntryId::of(gateway), gateway) else { return Vec::new() };
    for (id, listener_speaks) in routes {
        let Address { tenancy, name, .. } = id.address();
        let service_speaks = service_protocol(defaults.iter().find(|entry| EntryId::of(entry) == id), global);
        if name != "*" && listener_speaks != service_speaks {
            let mismatch = Mismatch { service: name, namespace: tenancy.namespace, listener_speaks, service_speaks };
            mismatches.entry(id).or_insert(mismatch);
        }
    }
    mismatches.into_values().collect()
}

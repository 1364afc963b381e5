//! Finding listeners that differ from their services' protocols, for the audit of gateways that others write.

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::service_protocol;
use pillion_consul_config::entry_id;
use pillion_schemas::kinds::Tenancy;

use crate::gateway::routes;

pub struct Mismatch {
    pub service: String,
    pub namespace: Option<String>,
    pub listener_speaks: String,
    pub service_speaks: String,
}

/// `defaults` are all the service-defaults, and `global` the proxy-defaults.
pub fn mismatches(gateway: &ConfigEntry, defaults: &[ConfigEntry], global: Option<&ConfigEntry>) -> Vec<Mismatch> {
    let mut mismatches = std::collections::BTreeMap::new();
    for (id, listener_speaks) in routes(gateway) {
        let (tenancy, name) = Tenancy::split(&id);
        let service_speaks = service_protocol(defaults.iter().find(|entry| entry_id(entry) == id), global);
        let listener_speaks = listener_speaks.to_lowercase();
        if name != "*" && listener_speaks != service_speaks {
            let mismatch =
                Mismatch { service: name.into(), namespace: tenancy.namespace, listener_speaks, service_speaks };
            mismatches.entry(id).or_insert(mismatch);
        }
    }
    mismatches.into_values().collect()
}

//! The service-defaults and proxy-defaults entries, which decide a service's protocol.

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::{Tenancy, field};
use serde_json::Value;

use crate::address::{Address, DEFAULT_TENANCY, ImpliedTenancy};

pub const SERVICE_DEFAULTS: &str = EntryKind::ServiceDefaults.name();
pub const PROXY_DEFAULTS: &str = EntryKind::ProxyDefaults.name();
/// The only name that a proxy-defaults entry can have.
pub const GLOBAL: &str = "global";

/// Addresses the proxy-defaults of `service`. A partition has one such entry, in its namespace `default`.
pub fn proxy_defaults_address(service: &Address, implied: &ImpliedTenancy) -> Address {
    let chooses_default = implied.chosen.namespace.as_deref().is_none_or(|name| name == DEFAULT_TENANCY);
    let must_name_it = service.tenancy.namespace.is_some() || !chooses_default;
    let tenancy = Tenancy::new(service.tenancy.partition.as_deref(), must_name_it.then_some(DEFAULT_TENANCY));
    Address { kind: PROXY_DEFAULTS.into(), tenancy, name: GLOBAL.into() }
}

/// A service's protocol comes from its own defaults if it has any, even ones that name none. Otherwise it comes from the
/// proxy-defaults. With no name in that place, it is tcp.
pub fn service_protocol(service_defaults: Option<&ConfigEntry>, proxy_defaults: Option<&ConfigEntry>) -> String {
    let named = match service_defaults {
        Some(own) => own.fields.get("Protocol"),
        None => proxy_defaults.and_then(|entry| field(entry.fields.get("Config")?.as_object()?, "protocol")),
    };
    named.and_then(Value::as_str).filter(|name| !name.is_empty()).unwrap_or("tcp").to_lowercase()
}

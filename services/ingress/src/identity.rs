//! The identities that the runtime keeps on record for a resource, so that its entries are cleaned up whatever happens.

use std::collections::BTreeSet;

use pillion_consul_config::{Address, ImpliedTenancy};
use pillion_schemas::Key;
use pillion_schemas::kinds::ingress::IngressSpec;

use crate::gateway;

/// No entry's name holds this text.
const SEPARATOR: &str = "//";

#[derive(Clone)]
pub(crate) enum Identity {
    Gateway(Address),
    Defaults(Address),
}

impl Identity {
    /// A gateway is one resource's alone. Defaults are shared, so their identities start with the resource's name.
    pub(crate) fn all(key: &Key, spec: &IngressSpec, implied: &ImpliedTenancy) -> BTreeSet<String> {
        let managed = spec.entry.routes().filter(|_| spec.manage_protocols);
        let services = managed.map(|(_, route)| gateway::service_address(spec, route, implied).identity());
        let defaults = services.map(|service| format!("{}{SEPARATOR}{service}", key.name));
        defaults.chain([gateway::address(key, spec, implied).identity()]).collect()
    }

    pub(crate) fn parse(identity: &str) -> Self {
        let address = Address::parse(identity);
        match address.name.split_once(SEPARATOR) {
            Some((_, service)) => Self::Defaults(Address { name: service.into(), ..address }),
            None => Self::Gateway(address),
        }
    }
}

//! The identities that the runtime keeps on record for a resource, so that its entries are cleaned up whatever happens.

use std::collections::BTreeSet;

use pillion_consul_config::Address;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress};
use pillion_schemas::{Key, Kind};

use crate::declaration::Declaration;

/// No entry's name holds this text.
const SEPARATOR: &str = "//";

#[derive(Clone)]
pub(crate) enum Identity {
    /// The entry is one resource's alone. An `ingress` has its name on record, and an `entry` has `KIND/NAME`.
    Entry(Address),
    /// These defaults are shared, so their identity starts with the name of the `ingress` that manages them.
    Defaults(Address),
}

impl Identity {
    pub(crate) fn all(key: &Key, declaration: &Declaration) -> BTreeSet<String> {
        let Address { kind, .. } = &declaration.address();
        let name = declaration.address().qualified_name();
        let own = if key.kind.as_str() == Ingress::NAME { name } else { format!("{kind}/{name}") };
        let services = declaration.managed.iter().map(|service| service.address.qualified_name());
        services.map(|service| format!("{}{SEPARATOR}{service}", key.name)).chain([own]).collect()
    }

    pub(crate) fn parse(key: &Key, identity: &str) -> Self {
        if let Some((kind, name)) = identity.split_once('/').filter(|_| key.kind.as_str() != Ingress::NAME) {
            return Self::Entry(Address::parse(kind, name));
        }
        let address = Address::parse(ENTRY_KIND, identity);
        match address.name.split_once(SEPARATOR) {
            Some((_, name)) => Self::Defaults(Address { kind: SERVICE_DEFAULTS.into(), name: name.into(), ..address }),
            None => Self::Entry(address),
        }
    }
}

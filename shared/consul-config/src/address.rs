//! Which namespace and partition an entry is in.
//!
//! An entry has an address, which is what calls about it send, and an id, which says where it really is. Two addresses
//! can have one id, since Consul Enterprise chooses the token's namespace and partition when none is sent.

use pillion_consul::{ConfigEntry, Listing};
use pillion_schemas::kinds::{Tenancy, fold_name};
use serde_json::Value;

/// The name of the namespace and of the partition that always exist.
pub const DEFAULT_TENANCY: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub tenancy: Tenancy,
    pub name: String,
}

impl Address {
    pub fn of(entry: &ConfigEntry) -> Self {
        Self { tenancy: entry.tenancy.clone(), name: entry.name.clone() }
    }

    pub fn parse(identity: &str) -> Self {
        let (tenancy, name) = Tenancy::split(identity);
        Self { tenancy, name: name.into() }
    }

    pub fn identity(&self) -> String {
        qualified(&self.tenancy, &self.name)
    }
}

/// Joins a name and its tenancy in lower case, since Consul compares names without regard to case.
pub fn qualified(tenancy: &Tenancy, name: &str) -> String {
    fold_name(&tenancy.qualify(name))
}

/// Returns the id of an entry that Consul has sent. On the open-source build, it is the name alone.
pub fn entry_id(entry: &ConfigEntry) -> String {
    qualified(&Tenancy::of(&entry.fields), &entry.name)
}

/// Returns the id of a service that `entry` names. The service is in the entry's namespace unless it names another.
pub fn service_id(entry: &ConfigEntry, service: &Value) -> Option<String> {
    let tenancy = Tenancy::of(service.as_object()?).or(&Tenancy::of(&entry.fields));
    Some(qualified(&tenancy, service["Name"].as_str()?))
}

/// Returns the tenancy to send for a list that covers `tenancy`. All named namespaces of a partition share one list.
pub fn list_scope(tenancy: &Tenancy) -> Tenancy {
    Tenancy::new(tenancy.partition.as_deref(), tenancy.namespace.as_ref().map(|_| Listing::ALL_NAMESPACES))
}

/// Where an entry is when its spec does not say.
#[derive(Clone, Default)]
pub struct ImpliedTenancy {
    /// The program's `--namespace` and `--partition`, which are sent.
    pub flags: Tenancy,
    /// What Consul's answers show that it chooses when nothing is sent.
    pub chosen: Tenancy,
}

impl ImpliedTenancy {
    /// Returns the id of the entry that `address` leads to.
    pub fn id(&self, address: &Address) -> String {
        qualified(&address.tenancy.clone().or(&self.chosen), &address.name)
    }
}

//! Which entry is meant, and which namespace and partition it is in.
//!
//! An entry has an address, which is what calls about it send, and an id, which says where it really is. Two addresses
//! can have one id, since Consul Enterprise chooses the token's namespace and partition when none is sent.

use std::fmt;
use std::sync::Arc;

use pillion_consul::{ConfigEntry, Listing};
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::{Tenancy, fold_name};
use pillion_schemas::text::quote;

/// The name of the namespace and of the partition that always exist.
pub const DEFAULT_TENANCY: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub kind: String,
    pub tenancy: Tenancy,
    pub name: String,
}

impl Address {
    pub fn of(entry: &ConfigEntry) -> Self {
        Self { kind: entry.kind.clone(), tenancy: entry.tenancy.clone(), name: entry.name.clone() }
    }

    /// Undoes [`Self::qualified_name`].
    pub fn parse(kind: &str, qualified_name: &str) -> Self {
        let (tenancy, name) = Tenancy::split(qualified_name);
        Self { kind: kind.into(), tenancy, name: name.into() }
    }

    pub fn qualified_name(&self) -> String {
        qualified(&self.tenancy, &self.name)
    }
}

/// Joins a name and its tenancy in lower case, since Consul compares names without regard to case.
pub fn qualified(tenancy: &Tenancy, name: &str) -> String {
    fold_name(&tenancy.qualify(name))
}

/// Ids sort by kind, in an order in which Consul takes the kinds. A service is known by the id of its service-defaults.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId {
    pub kind: EntryKind,
    /// This is the [`qualified`] name. For a kind that pillion does not know, the kind and a slash come first.
    name: Arc<str>,
}

impl EntryId {
    pub fn new(kind: &str, tenancy: &Tenancy, name: &str) -> Self {
        let known = EntryKind::of(kind);
        let namespace = tenancy.namespace.as_deref().filter(|_| !known.is_partition_wide());
        let name = qualified(&Tenancy::new(tenancy.partition.as_deref(), namespace), name);
        Self { kind: known, name: if known == EntryKind::Other { format!("{kind}/{name}") } else { name }.into() }
    }

    /// Returns the id of an entry that Consul has sent.
    pub fn of(entry: &ConfigEntry) -> Self {
        Self::new(&entry.kind, &Tenancy::of(&entry.fields), &entry.name)
    }

    /// No id of this kind sorts before this one.
    pub fn first(kind: EntryKind) -> Self {
        Self { kind, name: Arc::default() }
    }

    /// Gives the entry of another kind that has the same name and place.
    pub fn of_kind(&self, kind: EntryKind) -> Self {
        Self { kind, name: self.name.clone() }
    }

    /// Gives the service that the entry is named after.
    pub fn service(&self) -> Self {
        self.of_kind(EntryKind::ServiceDefaults)
    }

    /// Gives another entry in the same place.
    pub fn beside(&self, kind: EntryKind, name: &str) -> Self {
        Self::new(kind.name(), &self.address().tenancy, name)
    }

    /// Gives the proxy-defaults or the mesh entry that applies here.
    pub fn global(&self, kind: EntryKind) -> Self {
        self.beside(kind, kind.only_name().unwrap_or_default())
    }

    pub fn is_wildcard(&self) -> bool {
        Tenancy::split(&self.name).1 == "*"
    }

    /// Gives the address that leads to this entry whatever the token is.
    pub fn address(&self) -> Address {
        let mut address = match self.name.split_once('/') {
            Some((kind, name)) if self.kind == EntryKind::Other => Address::parse(kind, name),
            _ => Address::parse(self.kind.name(), &self.name),
        };
        if self.kind.is_partition_wide() && address.tenancy.partition.is_some() {
            address.tenancy.namespace = Some(DEFAULT_TENANCY.into());
        }
        address
    }

    /// Gives the name in quotes, and the place unless it is `default`.
    pub fn quoted(&self) -> String {
        let Address { tenancy, name, .. } = self.address();
        format!("{}{}", quote(&name), without_default(&tenancy))
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.address().kind, self.quoted())
    }
}

pub fn without_default(tenancy: &Tenancy) -> Tenancy {
    let [partition, namespace] = [&tenancy.partition, &tenancy.namespace]
        .map(|name| name.as_deref().filter(|name| !name.eq_ignore_ascii_case(DEFAULT_TENANCY)));
    Tenancy::new(partition, namespace)
}

/// Returns the tenancy to send for a list that covers `tenancy`. All named namespaces of a partition share one list.
pub fn list_scope(tenancy: &Tenancy) -> Tenancy {
    Tenancy::new(tenancy.partition.as_deref(), tenancy.namespace.as_ref().map(|_| Listing::ALL_NAMESPACES))
}

/// Where an entry is when its spec does not say.
#[derive(Clone, Default, PartialEq)]
pub struct ImpliedTenancy {
    /// The program's `--namespace` and `--partition`, which are sent.
    pub flags: Tenancy,
    /// What Consul's answers show that it chooses when nothing is sent.
    pub chosen: Tenancy,
}

impl ImpliedTenancy {
    /// Addresses an entry that names the tenancy `own`.
    pub fn address(&self, kind: &str, own: Tenancy, name: &str) -> Address {
        let mut flags = self.flags.clone();
        if EntryKind::of(kind).is_partition_wide() {
            flags.namespace = flags.namespace.map(|_| DEFAULT_TENANCY.into());
        }
        Address { kind: kind.into(), tenancy: own.or(&flags), name: name.into() }
    }

    /// Lists the addresses that may have been used for an entry, the most explicit first.
    pub fn addresses(&self, id: &EntryId) -> Vec<Address> {
        let explicit = id.address();
        let (partition, namespace) = (explicit.tenancy.partition.as_deref(), explicit.tenancy.namespace.as_deref());
        let forms = [(partition, namespace), (None, namespace), (partition, None), (None, None)];
        let all = forms
            .map(|(partition, namespace)| Address { tenancy: Tenancy::new(partition, namespace), ..explicit.clone() });
        all.into_iter().filter(|address| self.id(address) == *id).collect()
    }

    /// Returns the id of the entry that `address` leads to.
    pub fn id(&self, address: &Address) -> EntryId {
        EntryId::new(&address.kind, &address.tenancy.clone().or(&self.chosen), &address.name)
    }
}

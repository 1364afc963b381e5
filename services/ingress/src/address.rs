//! Which namespace and partition an entry is in. No I/O.
//!
//! An entry has an address, which is what calls about it send, and an id, which says where it really is. Two addresses
//! can have one id, since Consul Enterprise chooses the token's namespace and partition when none is sent.

use pillion_consul::ConfigEntry;
use pillion_schemas::Key;
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::{IngressSpec, Route};
use pillion_schemas::kinds::{Tenancy, fold_key};
use serde_json::{Map, Value};

pub(crate) const DEFAULT: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub(crate) tenancy: Tenancy,
    pub(crate) name: String,
}

impl Address {
    pub(crate) fn of(entry: &ConfigEntry) -> Self {
        Self { tenancy: entry.tenancy.clone(), name: entry.name.clone() }
    }

    pub(crate) fn parse(identity: &str) -> Self {
        let (tenancy, name) = Tenancy::split(identity);
        Self { tenancy, name: name.into() }
    }

    pub(crate) fn identity(&self) -> String {
        qualified(&self.tenancy, &self.name)
    }
}

/// The text is in lower case, since Consul compares names without regard to case.
pub(crate) fn qualified(tenancy: &Tenancy, name: &str) -> String {
    fold_name(&tenancy.qualify(name))
}

/// The id of an entry that Consul has sent. On the open-source build, it is the name alone.
pub(crate) fn id(entry: &ConfigEntry) -> String {
    qualified(&Tenancy::of(&entry.fields), &entry.name)
}

/// Where an entry is when its spec does not say.
#[derive(Clone, Default)]
pub(crate) struct Fallback {
    /// The writer's `--namespace` and `--partition`, which are sent.
    pub(crate) flags: Tenancy,
    /// What Consul's answers show that it chooses when nothing is sent.
    pub(crate) chosen: Tenancy,
}

impl Fallback {
    pub(crate) fn gateway(&self, key: &Key, spec: &IngressSpec) -> Address {
        Address { tenancy: Tenancy::of(&spec.entry.rest).or(&self.flags), name: spec.entry_name(key).into() }
    }

    /// The address of a service's defaults. A service is beside its gateway unless it says otherwise.
    pub(crate) fn service(&self, spec: &IngressSpec, route: &Route) -> Address {
        let tenancy = Tenancy::of(&route.rest).or(&Tenancy::of(&spec.entry.rest)).or(&self.flags);
        Address { tenancy, name: route.name.as_str().into() }
    }

    /// A partition has one proxy-defaults entry, in its namespace `default`.
    pub(crate) fn proxy_defaults(&self, service: &Address) -> Address {
        let is_implied =
            service.tenancy.namespace.is_none() && self.chosen.namespace.as_deref().is_none_or(|name| name == DEFAULT);
        let namespace = (!is_implied).then(|| DEFAULT.into());
        Address { tenancy: Tenancy { namespace, ..service.tenancy.clone() }, name: "global".into() }
    }

    pub(crate) fn id(&self, address: &Address) -> String {
        qualified(&address.tenancy.clone().or(&self.chosen), &address.name)
    }
}

/// Sets the `Namespace` and `Partition` among `fields` that `tenancy` has, in place of any other spelling.
pub(crate) fn set_tenancy(fields: &mut Map<String, Value>, tenancy: &Tenancy) {
    for (key, name) in [("Namespace", &tenancy.namespace), ("Partition", &tenancy.partition)] {
        if let Some(name) = name {
            fields.retain(|other, _| fold_key(other) != fold_key(key));
            fields.insert(key.into(), name.as_str().into());
        }
    }
}

/// Leaves out an entry's namespace and partition where they are `implied`, and a service's where they are the entry's.
pub(crate) fn without_implied(fields: &Map<String, Value>, implied: &Tenancy) -> Map<String, Value> {
    let mut fields = fields.clone();
    let own = Tenancy::of(&fields).or(implied);
    remove_tenancy(&mut fields, implied);
    let listeners = fields.get_mut("Listeners").and_then(Value::as_array_mut).into_iter().flatten();
    let routes = listeners.filter_map(|listener| listener.get_mut("Services")?.as_array_mut()).flatten();
    for route in routes.filter_map(Value::as_object_mut) {
        remove_tenancy(route, &own);
    }
    fields
}

fn remove_tenancy(fields: &mut Map<String, Value>, tenancy: &Tenancy) {
    fields.retain(|key, value| {
        let implied = match fold_key(key).as_str() {
            "namespace" => tenancy.namespace.as_deref(),
            "partition" => tenancy.partition.as_deref(),
            _ => None,
        };
        !implied.zip(value.as_str()).is_some_and(|(implied, name)| implied.eq_ignore_ascii_case(name))
    });
}

/// Where an entry is, going by what it says and taking `default` for the rest.
pub(crate) fn tenancy_or_default(entry: Option<&ConfigEntry>) -> Tenancy {
    let own = entry.map(|entry| Tenancy::of(&entry.fields)).unwrap_or_default();
    own.or(&Tenancy::new(Some(DEFAULT), Some(DEFAULT)))
}

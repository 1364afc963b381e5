//! `ingress`: one of Consul's ingress-gateway configuration entries.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::consul_shape::{Rest, check_meta, check_spelling, or_default};
use super::{ConsulName, Kind, is_default};
use crate::{Invalid, Key};

pub struct Ingress;

/// What Consul calls this kind of entry.
pub const ENTRY_KIND: &str = "ingress-gateway";

impl Kind for Ingress {
    const NAME: &'static str = "ingress";
    const SUMMARY: &'static str = "An ingress-gateway entry in Consul, kept as declared.";
    const SCOPE: &'static str = "primary datacenter";
    const SERVED_BY: &'static str = "pillion serve ingress --datacenter {scope}";

    type Spec = IngressSpec;
    type Result = IngressResult;

    fn check(_: &Key, spec: &IngressSpec) -> Result<(), Invalid> {
        spec.entry.check().map_err(|e| e.within("entry"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IngressSpec {
    /// The entry, in Consul's own shape, in snake_case or CamelCase. Its name defaults to the resource's.
    #[schemars(with = "Rest")]
    pub entry: Entry,
    /// Take over an entry that was written by hand or by another installation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adopt: bool,
    /// Write the service-defaults entries that the listeners' protocols need.
    #[serde(default, skip_serializing_if = "is_default")]
    pub manage_protocols: bool,
}

impl IngressSpec {
    pub fn entry_name<'a>(&'a self, key: &'a Key) -> &'a str {
        self.entry.name.as_ref().map_or(key.name.as_str(), ConsulName::as_str)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct IngressResult {
    /// The entry's `ModifyIndex` in Consul.
    pub modify_index: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "Kind", alias = "kind", default, skip_serializing_if = "is_default")]
    pub kind: Option<String>,
    #[serde(rename = "Name", alias = "name", default, skip_serializing_if = "is_default")]
    pub name: Option<ConsulName>,
    #[serde(
        rename = "Meta",
        alias = "meta",
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "is_default"
    )]
    pub meta: BTreeMap<String, String>,
    #[serde(
        rename = "Listeners",
        alias = "listeners",
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "is_default"
    )]
    pub listeners: Vec<Listener>,
    #[serde(flatten)]
    pub rest: Rest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    #[serde(rename = "Port", alias = "port")]
    pub port: u16,
    #[serde(rename = "Protocol", alias = "protocol", default, deserialize_with = "or_default")]
    pub protocol: Protocol,
    #[serde(rename = "Services", alias = "services", default, deserialize_with = "or_default")]
    pub services: Vec<Route>,
    #[serde(flatten)]
    pub rest: Rest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    #[serde(alias = "")]
    Tcp,
    Http,
    Http2,
    Grpc,
}

/// A service behind a listener.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    #[serde(rename = "Name", alias = "name")]
    pub name: ConsulName,
    #[serde(
        rename = "Hosts",
        alias = "hosts",
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "is_default"
    )]
    pub hosts: Vec<String>,
    #[serde(flatten)]
    pub rest: Rest,
}

impl Entry {
    fn check(&self) -> Result<(), Invalid> {
        check_spelling(&self.rest, &["Kind", "Name", "Meta", "Listeners"])?;
        check_meta(self.meta.keys())?;
        Invalid::unless(self.kind.as_deref().is_none_or(|kind| kind == ENTRY_KIND), || {
            format!("the entry's kind can only be `{ENTRY_KIND}`")
        })?;
        let mut ports = BTreeSet::new();
        for (index, listener) in self.listeners.iter().enumerate() {
            let unique =
                Invalid::unless(ports.insert(listener.port), || format!("port {} has two listeners", listener.port));
            unique.and_then(|()| listener.check()).map_err(|e| e.within(format_args!("Listeners[{index}]")))?;
        }
        Ok(())
    }
}

impl Listener {
    fn check(&self) -> Result<(), Invalid> {
        check_spelling(&self.rest, &["Port", "Protocol", "Services"])?;
        Invalid::unless(self.port != 0, || "the port must be from 1 to 65535".into())?;
        Invalid::unless(!self.services.is_empty(), || "a listener needs at least one of `services`".into())?;
        self.services.iter().try_for_each(|route| check_spelling(&route.rest, &["Name", "Hosts"]))
    }
}

//! `ingress`: one of Consul's ingress-gateway configuration entries.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::consul_shape::{
    Rest, check_entry_meta, check_spelling, check_visible, field, fold_name, or_default, parse_bool,
};
use super::entry::EntryKind;
use super::{ConsulName, Kind, Tenancy, is_default};
use crate::text::quote;
use crate::{Invalid, Key};

pub struct Ingress;

/// Consul calls this kind of entry by this name.
pub const ENTRY_KIND: &str = EntryKind::IngressGateway.name();

impl Kind for Ingress {
    const NAME: &'static str = "ingress";
    const SUMMARY: &'static str = "An ingress-gateway entry in Consul, kept as declared.";
    const SCOPE: &'static str = "primary datacenter";
    const SERVED_BY: &'static str = "pillion serve ingress --datacenter {scope}";

    type Spec = IngressSpec;
    type Result = IngressResult;

    fn check(_: &Key, spec: &IngressSpec) -> Result<(), Invalid> {
        spec.entry.check().and_then(|()| spec.check_managed_names()).map_err(|e| e.within("entry"))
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

    /// On record, a managed service's name follows `//`, as a namespace or a partition does.
    fn check_managed_names(&self) -> Result<(), Invalid> {
        self.entry.routes().filter(|_| self.manage_protocols).try_for_each(|(_, route)| {
            Invalid::unless(Tenancy::split(&format!("//{}", fold_name(route.name.as_str()))).0.is_unset(), || {
                format!("`manage_protocols` cannot take a service called {}; rename it", quote(route.name.as_str()))
            })
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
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
    /// Lists each service that is named, with its listener. `*` names none.
    pub fn routes(&self) -> impl Iterator<Item = (&Listener, &Route)> {
        let all =
            self.listeners.iter().flat_map(|listener| listener.services.iter().map(move |route| (listener, route)));
        all.filter(|(_, route)| !route.is_wildcard())
    }

    fn check(&self) -> Result<(), Invalid> {
        check_spelling(&self.rest, &["Kind", "Name", "Meta", "Listeners"])?;
        self.name.iter().try_for_each(check_visible)?;
        Tenancy::check(&self.rest)?;
        check_entry_meta(&self.meta)?;
        Invalid::unless(self.kind.as_deref().is_none_or(|kind| kind == ENTRY_KIND), || {
            format!("the entry's kind can only be `{ENTRY_KIND}`")
        })?;
        let (mut ports, tls) = (BTreeSet::new(), enables_tls(&self.rest));
        for (index, listener) in self.listeners.iter().enumerate() {
            let unique =
                Invalid::unless(ports.insert(listener.port), || format!("port {} has two listeners", listener.port));
            unique.and_then(|()| listener.check(tls)).map_err(|e| e.within(format_args!("Listeners[{index}]")))?;
        }
        let (mut protocols, tenancy) = (BTreeMap::new(), Tenancy::of(&self.rest));
        for (listener, route) in self.routes() {
            let service = Tenancy::of(&route.rest).or(&tenancy).qualify(route.name.as_str());
            let first = *protocols.entry(fold_name(&service)).or_insert(listener.protocol);
            let problem = || {
                format!(
                    "{} is behind both {first} and {}, and a service has one protocol",
                    quote(route.name.as_str()),
                    listener.protocol
                )
            };
            Invalid::unless(first == listener.protocol, problem).map_err(|e| e.within("Listeners"))?;
        }
        Ok(())
    }
}

/// Reads the TLS switch as loosely as Consul does.
fn enables_tls(fields: &Rest) -> bool {
    let tls = field(fields, "tls").map(|tls| tls.get(0).unwrap_or(tls));
    let enabled = tls.and_then(|tls| field(tls.as_object()?, "enabled"));
    enabled.is_some_and(|value| parse_bool(value.to_string().trim_matches('"')) == Some(true))
}

impl Listener {
    /// Checks only rules that every Consul has. Whether http2 and grpc take several services depends on its version.
    fn check(&self, tls: bool) -> Result<(), Invalid> {
        check_spelling(&self.rest, &["Port", "Protocol", "Services"])?;
        Invalid::unless(self.port != 0, || "the port must be from 1 to 65535".into())?;
        Invalid::unless(!self.services.is_empty(), || "a listener needs at least one of `services`".into())?;
        let is_tcp = self.protocol == Protocol::Tcp;
        Invalid::unless(!is_tcp || self.services.len() == 1, || {
            "a tcp listener takes one service; is `protocol` missing?".into()
        })?;
        let mut hosts = BTreeSet::new();
        for (index, route) in self.services.iter().enumerate() {
            let checked = check_spelling(&route.rest, &["Name", "Hosts"]).and_then(|()| {
                check_visible(&route.name)?;
                Tenancy::check(&route.rest)?;
                super::envoy_rules::check(&route.rest)?;
                Invalid::unless(!is_tcp || !route.is_wildcard(), || {
                    "a tcp listener cannot take the service `*`".into()
                })?;
                Invalid::unless(!is_tcp || route.hosts.is_empty(), || {
                    "a tcp listener has no `hosts`; is `protocol` missing?".into()
                })?;
                Invalid::unless(!route.is_wildcard() || route.hosts.is_empty(), || {
                    "the service `*` cannot have `hosts`".into()
                })?;
                route.hosts.iter().try_for_each(|host| {
                    Invalid::unless(hosts.insert(host), || format!("the listener has the host {} twice", quote(host)))?;
                    check_host(host, tls)
                })
            });
            checked.map_err(|e| e.within(format_args!("Services[{index}]")))?;
        }
        Ok(())
    }
}

impl Route {
    fn is_wildcard(&self) -> bool {
        self.name.as_str() == "*"
    }
}

/// Consul asks only that it fit into a DNS packet.
fn check_host(host: &str, tls: bool) -> Result<(), Invalid> {
    if host == "*" {
        return Invalid::unless(!tls, || {
            "the host `*` cannot go with TLS, whose certificate has to name each host".into()
        });
    }
    let name = host.strip_suffix('.').unwrap_or(host);
    let fits =
        !host.is_empty() && name.len() <= 255 && !host.contains("..") && name.split('.').all(|label| label.len() <= 63);
    Invalid::unless(fits, || format!("the host {} is not a DNS name", quote(host)))?;
    Invalid::unless(!host.strip_prefix("*.").unwrap_or(host).contains('*'), || {
        format!("in the host {}, `*` can only be the whole first label", quote(host))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_services_beside_many_fields_are_checked_quickly() {
        let route = Route { name: "a".parse().unwrap(), hosts: Vec::new(), rest: Rest::new() };
        let listener = Listener { port: 1, protocol: Protocol::Http, services: vec![route; 20_000], rest: Rest::new() };
        let rest = (0..20_000).map(|key| (key.to_string(), 1.into())).collect();
        // To search the fields for each service would take minutes.
        assert_eq!(Entry { listeners: vec![listener], rest, ..Entry::default() }.check(), Ok(()));
    }
}

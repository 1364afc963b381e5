//! A service's definition, as a spec or one of Consul's files has it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::kinds::consul_shape::{Rest, field, or_default, with_bare_ports};
use crate::kinds::{ConsulName, Tenancy, is_default};

/// A service definition, as `PUT /v1/agent/service/register` takes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    #[serde(rename = "ID", alias = "id", alias = "Id", default, skip_serializing_if = "is_default")]
    pub id: Option<ConsulName>,
    #[serde(rename = "Name", alias = "name", default, skip_serializing_if = "is_default")]
    pub name: Option<ConsulName>,
    #[serde(rename = "Kind", alias = "kind", default, skip_serializing_if = "is_default")]
    pub kind: Option<String>,
    #[serde(rename = "Address", alias = "address", default, skip_serializing_if = "is_default")]
    pub address: Option<String>,
    #[serde(rename = "Port", alias = "port", default, skip_serializing_if = "is_default")]
    pub port: Option<u16>,
    #[serde(
        rename = "Meta",
        alias = "meta",
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "is_default"
    )]
    pub meta: BTreeMap<String, String>,
    #[serde(rename = "Connect", alias = "connect", default, skip_serializing_if = "is_default")]
    pub connect: Option<Connect>,
    #[serde(flatten, deserialize_with = "with_bare_ports")]
    pub rest: Rest,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Connect {
    #[serde(rename = "SidecarService", alias = "sidecar_service", default, skip_serializing_if = "is_default")]
    pub sidecar_service: Option<Box<Service>>,
    #[serde(flatten)]
    pub rest: Rest,
}

impl Service {
    pub fn id(&self) -> &str {
        self.id.as_ref().or(self.name.as_ref()).map_or("", ConsulName::as_str)
    }

    pub fn name(&self) -> &str {
        self.name.as_ref().map_or("", ConsulName::as_str)
    }

    pub fn sidecar(&self) -> Option<&Self> {
        self.connect.as_ref()?.sidecar_service.as_deref()
    }

    pub fn sidecar_mut(&mut self) -> Option<&mut Self> {
        self.connect.as_mut()?.sidecar_service.as_deref_mut()
    }

    /// Consul derives this id, whatever the sidecar's own definition says.
    pub fn sidecar_id(&self) -> Option<String> {
        self.sidecar().map(|_| format!("{}-sidecar-proxy", self.id()))
    }

    /// Lists every id that registering this definition creates.
    pub fn ids(&self) -> impl Iterator<Item = String> + use<> {
        std::iter::once(self.id().to_owned()).chain(self.sidecar_id())
    }

    /// Lists each id that this definition creates, with its service's name.
    pub fn names(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let name = self.name();
        let of_sidecar = self.sidecar().and_then(|sidecar| sidecar.name.as_ref());
        let of_sidecar = of_sidecar.map_or_else(|| format!("{name}-sidecar-proxy"), ToString::to_string);
        self.ids().zip([name.to_owned(), of_sidecar])
    }

    /// Names the service behind a proxy that is defined on its own.
    pub fn destination(&self) -> Option<&str> {
        field(field(&self.rest, "proxy")?.as_object()?, "destinationservicename")?.as_str()
    }

    /// Returns the namespace and partition that the definition itself names.
    pub fn tenancy(&self) -> Tenancy {
        Tenancy::of(&self.rest)
    }

    pub(super) fn is_proxy(&self) -> bool {
        self.kind.as_deref().is_some_and(|kind| kind == "connect-proxy" || kind.ends_with("-gateway"))
    }

    /// Returns the id of the proxy or gateway that this definition creates, if it creates one.
    pub fn proxy_id(&self) -> Option<String> {
        if self.is_proxy() { Some(self.id().to_owned()) } else { self.sidecar_id() }
    }
}

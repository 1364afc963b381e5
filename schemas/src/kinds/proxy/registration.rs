//! A service as a Consul agent holds it, and what the agent should hold for a definition.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Service;
use crate::kinds::Tenancy;
use crate::kinds::consul_shape::{Rest, is_zero, or_default};
use crate::{Invalid, decode};

/// Each pair is the field that decides a check's type, and Consul's name for that type.
pub(super) const PROBES: [(&str, &str); 9] = [
    ("HTTP", "http"),
    ("TCP", "tcp"),
    ("UDP", "udp"),
    ("GRPC", "grpc"),
    ("H2PING", "h2ping"),
    ("TTL", "ttl"),
    ("ScriptArgs", "script"),
    ("AliasService", "alias"),
    ("OSService", "os_service"),
];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Registration {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty for an ordinary service.
    pub kind: String,
    #[serde(rename = "Service")]
    pub name: String,
    /// Empty for the node's own address.
    pub address: String,
    /// 0 for none, or for a sidecar whose port Consul is to choose.
    pub port: i64,
    #[serde(deserialize_with = "or_default")]
    pub meta: BTreeMap<String, String>,
    pub datacenter: Option<String>,
    pub proxy: Option<ProxyDetails>,
    /// Only Consul Enterprise says.
    #[serde(skip)]
    pub tenancy: Tenancy,
    /// Empty unless they were read too.
    #[serde(skip)]
    pub checks: Vec<Check>,
    /// These are the ids of the checks that are critical.
    #[serde(skip)]
    pub critical: Vec<String>,
    /// All of it but the checks, in Consul's spelling.
    #[serde(skip)]
    pub fields: Rest,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ProxyDetails {
    pub destination_service_name: String,
    #[serde(rename = "DestinationServiceID")]
    pub destination_service_id: String,
    pub local_service_address: String,
    pub local_service_port: i64,
    pub mode: String,
    #[serde(deserialize_with = "or_default")]
    pub config: Rest,
    #[serde(deserialize_with = "or_default")]
    pub upstreams: Vec<Upstream>,
    pub mesh_gateway: MeshGateway,
    pub expose: Expose,
    pub access_logs: AccessLogs,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Upstream {
    pub destination_type: String,
    pub destination_name: String,
    pub destination_namespace: String,
    pub destination_partition: String,
    pub destination_peer: String,
    pub datacenter: String,
    pub local_bind_address: String,
    pub local_bind_port: i64,
    pub mesh_gateway: MeshGateway,
    #[serde(deserialize_with = "or_default")]
    pub config: Rest,
    /// It only carries settings from service-defaults, for a transparent proxy.
    pub centrally_configured: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct MeshGateway {
    /// `none`, `local` or `remote`. Empty leaves it to a wider setting.
    pub mode: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Expose {
    #[serde(deserialize_with = "or_default")]
    pub paths: Vec<ExposedPath>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExposedPath {
    pub path: String,
    pub listener_port: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct AccessLogs {
    pub enabled: bool,
    #[serde(rename = "Type")]
    pub sink: String,
    pub path: String,
    #[serde(rename = "JSONFormat")]
    pub json_format: String,
    pub text_format: String,
}

/// What an agent shows of a check's definition. Which of these it shows depends on the call and on its version.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Check {
    #[serde(rename = "CheckID")]
    pub id: String,
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    pub name: String,
    pub notes: String,
    #[serde(rename = "Type")]
    pub kind: String,
    pub interval: String,
    pub timeout: String,
}

impl Registration {
    pub fn from_fields(fields: Rest) -> Result<Self, Invalid> {
        let tenancy = Tenancy::of(&fields);
        let whole = Value::Object(fields);
        let typed: Self = decode::typed(&whole)?;
        let Value::Object(fields) = whole else { return Ok(typed) };
        Ok(Self { tenancy, fields, ..typed })
    }

    pub fn meta(&self, key: &str) -> Option<&str> {
        self.meta.get(key).map(String::as_str)
    }

    pub fn is_gateway(&self) -> bool {
        self.kind.ends_with("-gateway")
    }

    /// Names the service that a proxy stands for: the one behind a sidecar, or a gateway itself.
    pub fn service(&self) -> &str {
        let behind = self.proxy.as_ref().map(|details| details.destination_service_name.as_str());
        behind.filter(|name| !name.is_empty()).unwrap_or(&self.name)
    }

    /// Says whether two answers of Consul's are about one registration, however each was asked for.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.id, &self.tenancy) == (&other.id, &other.tenancy)
    }
}

impl Service {
    /// Lists what the agent should hold once this is registered: the service, and then any sidecar.
    pub fn registrations(&self) -> Result<Vec<Registration>, Invalid> {
        let mut service = self.body();
        let sidecar = service.get_mut("Connect").and_then(|connect| connect.as_object_mut()?.remove("SidecarService"));
        service.insert("ID".into(), self.id().into());
        if self.is_proxy() {
            service.entry("Proxy").or_insert(json!({}));
        }
        let sidecar = match sidecar {
            Some(Value::Object(sidecar)) => {
                Some(registration(completed(sidecar, &service)).map_err(|e| e.within("Connect.SidecarService"))?)
            }
            _ => None,
        };
        Ok([registration(service)?].into_iter().chain(sidecar).collect())
    }
}

fn set_unless_set(fields: &mut Rest, key: &str, value: Option<&Value>) {
    if let Some(value) = value.filter(|_| fields.get(key).is_none_or(is_zero)) {
        fields.insert(key.into(), value.clone());
    }
}

/// Fills into a sidecar what Consul takes for it from its service.
fn completed(mut sidecar: Rest, service: &Rest) -> Rest {
    let text = |key: &str| service.get(key).and_then(Value::as_str).unwrap_or_default();
    sidecar.insert("ID".into(), format!("{}-sidecar-proxy", text("ID")).into());
    set_unless_set(&mut sidecar, "Name", Some(&format!("{}-sidecar-proxy", text("Name")).into()));
    set_unless_set(&mut sidecar, "Kind", Some(&"connect-proxy".into()));
    for key in ["Address", "Tags", "Meta", "Locality"] {
        set_unless_set(&mut sidecar, key, service.get(key));
    }
    if let Value::Object(proxy) = sidecar.entry("Proxy").or_insert(json!({})) {
        set_unless_set(proxy, "DestinationServiceName", service.get("Name"));
        set_unless_set(proxy, "DestinationServiceID", service.get("ID"));
        let has_own_port = ["LocalServiceAddress", "LocalServicePort"].iter().all(|key| proxy.contains_key(*key));
        if !has_own_port {
            set_unless_set(proxy, "LocalServiceSocketPath", service.get("SocketPath"));
        }
        if proxy.get("LocalServiceSocketPath").is_none_or(is_zero) {
            set_unless_set(proxy, "LocalServiceAddress", Some(&"127.0.0.1".into()));
            set_unless_set(proxy, "LocalServicePort", service.get("Port"));
        }
    }
    sidecar.entry("Checks").or_insert(json!([{"TCP": "the sidecar"}, {"AliasService": text("ID")}]));
    sidecar
}

fn registration(mut fields: Rest) -> Result<Registration, Invalid> {
    let definitions = fields.remove("Checks").unwrap_or_default();
    let definitions = definitions.as_array().map_or(&[][..], Vec::as_slice);
    let name = fields.remove("Name").unwrap_or_default();
    fields.insert("Service".into(), name);
    let mut registration = Registration::from_fields(fields)?;
    for (number, definition) in (1..).zip(definitions) {
        let text = |key: &str| definition[key].as_str().unwrap_or_default().to_owned();
        let numbered = match definitions.len() {
            1 => format!("service:{}", registration.id),
            _ => format!("service:{}:{number}", registration.id),
        };
        let kind = match PROBES.iter().find(|(key, _)| !is_zero(&definition[*key])) {
            Some((_, "script")) if !is_zero(&definition["DockerContainerID"]) => "docker",
            probe => probe.map_or("", |(_, kind)| kind),
        };
        registration.checks.push(Check {
            id: Some(text("CheckID")).filter(|id| !id.is_empty()).unwrap_or(numbered),
            service_id: registration.id.clone(),
            name: text("Name"),
            notes: text("Notes"),
            kind: kind.into(),
            interval: text("Interval"),
            timeout: text("Timeout"),
        });
    }
    Ok(registration)
}

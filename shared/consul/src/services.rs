//! The services that are registered with the local agent.

use std::collections::BTreeMap;

use pillion_schemas::Fault;
use pillion_schemas::kinds::proxy::Service;
use pillion_schemas::text::quote;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Consul;
use crate::client::Call;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Registration {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty for an ordinary service.
    pub kind: String,
    #[serde(rename = "Service")]
    pub name: String,
    pub address: String,
    pub port: i64,
    pub meta: Option<BTreeMap<String, String>>,
    pub namespace: Option<String>,
    pub partition: Option<String>,
    pub datacenter: Option<String>,
    pub proxy: Option<ProxyDetails>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ProxyDetails {
    pub destination_service_name: String,
    pub config: Option<Map<String, Value>>,
}

impl Registration {
    pub fn meta(&self, key: &str) -> Option<&str> {
        self.meta.as_ref()?.get(key).map(String::as_str)
    }
}

impl Consul {
    pub async fn service(&self, id: &str) -> Result<Option<Registration>, Fault> {
        let needs = format!("service:read on the service with the id {}", quote(id));
        self.json_or_absent(Call::new(Method::GET, &["agent", "service", id], needs), "unknown service ID").await
    }

    /// Only those that the token may read: what is missing from this list may still exist.
    pub async fn visible_services(&self) -> Result<BTreeMap<String, Registration>, Fault> {
        self.json(Call::new(Method::GET, &["agent", "services"], "service:read")).await
    }

    pub async fn register(&self, service: &Service) -> Result<(), Fault> {
        let name = service.name.as_ref().map_or("", |name| name.as_str());
        let mut needs = format!("service:write on {}", quote(name));
        if let Some(sidecar) = service.sidecar() {
            let name = sidecar.name.as_ref().map_or_else(|| format!("{name}-sidecar-proxy"), ToString::to_string);
            needs = format!("{needs} or on {}", quote(&name));
        }
        // Without the option, a check that has left the definition would stay.
        let call =
            Call::new(Method::PUT, &["agent", "service", "register"], needs).query("replace-existing-checks", true);
        self.send(call.json(service)?, |_| false).await.map(drop)
    }

    /// Removes the service and its sidecar. One that is already gone is no error.
    pub async fn deregister(&self, id: &str) -> Result<(), Fault> {
        let needs = format!("service:write on the service with the id {}", quote(id));
        let path = ["agent", "service", "deregister", id];
        self.send(Call::new(Method::PUT, &path, needs), |answer| answer.body.contains("Unknown service"))
            .await
            .map(drop)
    }
}

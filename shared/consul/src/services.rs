//! The services that are registered with the local agent.

use std::collections::BTreeMap;

use pillion_schemas::Fault;
use pillion_schemas::kinds::fold_key;
use pillion_schemas::kinds::proxy::Service;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Consul;
use crate::client::Call;
use crate::permission::Permission;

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
    pub tags: Option<Vec<String>>,
    /// It changes with the registration, and with the central configuration that is merged into it.
    pub content_hash: String,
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
    #[serde(rename = "DestinationServiceID")]
    pub destination_service_id: String,
    pub config: Option<Map<String, Value>>,
}

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Passing,
    Warning,
    Critical,
}

impl Registration {
    pub fn meta(&self, key: &str) -> Option<&str> {
        self.meta.as_ref()?.get(key).map(String::as_str)
    }
}

/// The API takes only some of a definition file's snake_case keys, but any key in any case.
fn as_the_api_takes_it(value: &Value, parent: &str) -> Value {
    /// The keys inside these are the user's own words.
    const FREE: [&str; 5] = ["meta", "config", "header", "taggedaddresses", "arguments"];
    match value {
        Value::Array(items) => items.iter().map(|item| as_the_api_takes_it(item, parent)).collect(),
        Value::Object(fields) if !FREE.contains(&parent) => {
            let mut taken = Map::new();
            for (key, value) in fields {
                let folded = fold_key(key);
                match (folded.as_str(), as_the_api_takes_it(value, &folded)) {
                    // Several `check` blocks are a list, which the API takes only under the plural.
                    ("check" | "checks", Value::Array(more)) => {
                        if let Value::Array(all) = taken.entry("Checks").or_insert(Value::Array(Vec::new())) {
                            all.extend(more);
                        }
                    }
                    ("id", id) if matches!(parent, "check" | "checks") => drop(taken.insert("CheckID".into(), id)),
                    (_, value) => drop(taken.insert(key.replace('_', ""), value)),
                }
            }
            taken.into()
        }
        other => other.clone(),
    }
}

impl Consul {
    /// `name` is what the service is thought to be called, for naming a missing permission.
    pub async fn service(&self, id: &str, name: &str) -> Result<Option<Registration>, Fault> {
        let path = ["agent", "service", id];
        let call = Call::new(Method::GET, &path).needs(Permission::ReadService(name.into()));
        Ok(self.json_or_absent(call, "unknown service ID").await?.0)
    }

    /// Only those that the token may read: what is missing from this list may still exist.
    pub async fn visible_services(&self) -> Result<BTreeMap<String, Registration>, Fault> {
        self.json(Call::new(Method::GET, &["agent", "services"]).needs(Permission::ReadServices)).await
    }

    /// Of the [visible](Self::visible_services) ones, those with this pair in their `Meta`.
    pub async fn services_marked(&self, key: &str, value: &str) -> Result<BTreeMap<String, Registration>, Fault> {
        let filter = format!("Meta[{}] == {}", Value::from(key), Value::from(value));
        let call = Call::new(Method::GET, &["agent", "services"]).needs(Permission::ReadServices);
        self.json(call.query("filter", filter)).await
    }

    pub async fn register(&self, service: &Service) -> Result<(), Fault> {
        // Without the option, a check that has left the definition would stay.
        let call = Call::new(Method::PUT, &["agent", "service", "register"]).query("replace-existing-checks", true);
        let names = service.names().map(|(_, name)| name).chain(service.destination().map(Into::into));
        let call = names.fold(call, |call, name| call.needs(Permission::WriteService(name)));
        self.send(call.json(&as_the_api_takes_it(&serde_json::json!(service), ""))?, |_| false).await.map(drop)
    }

    /// Of a TTL check on the service called `name`.
    pub async fn update_check(&self, id: &str, name: &str, health: Health, output: &str) -> Result<(), Fault> {
        let path = ["agent", "check", "update", id];
        let call = Call::new(Method::PUT, &path).needs(Permission::WriteService(name.into()));
        self.send(call.json(&serde_json::json!({"Status": health, "Output": output}))?, |_| false).await.map(drop)
    }

    /// Removes the service and its sidecar. One that is already gone is no error.
    pub async fn deregister(&self, id: &str, name: &str) -> Result<(), Fault> {
        let path = ["agent", "service", "deregister", id];
        let call = Call::new(Method::PUT, &path).needs(Permission::WriteService(name.into()));
        self.send(call, |answer| answer.body.contains("Unknown service")).await.map(drop)
    }
}

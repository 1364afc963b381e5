//! The services that are registered with the local agent.

use std::collections::BTreeMap;

use pillion_schemas::kinds::proxy::{Check, Registration, Service};
use pillion_schemas::{Fault, Invalid, Reason};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::client::{Answer, Call};
use crate::permission::Permission;
use crate::{Consul, diagnosis};

type Fields = Map<String, Value>;

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Passing,
    Warning,
    Critical,
}

pub enum RegisterError {
    /// Consul will never take this definition.
    Invalid(Invalid),
    Other(Fault),
}

impl From<Fault> for RegisterError {
    fn from(fault: Fault) -> Self {
        Self::Other(fault)
    }
}

impl From<RegisterError> for Fault {
    fn from(error: RegisterError) -> Self {
        match error {
            RegisterError::Invalid(invalid) => Self::stalled(Reason::ConsulRefused, invalid.to_string()),
            RegisterError::Other(fault) => fault,
        }
    }
}

/// A filter expression for the items whose `selector` has one of `values`.
pub(crate) fn any_of(selector: &str, values: impl IntoIterator<Item = impl ToString>) -> String {
    // A filter's text ends at the first quote, even after a backslash.
    let literal = |text: String| format!("\"{}\"", text.replace('\\', r"\\").replace('"', r"\x22"));
    Vec::from_iter(values.into_iter().map(|value| format!("{selector} == {}", literal(value.to_string())))).join(" or ")
}

impl Consul {
    pub(crate) fn registration(&self, fields: Fields) -> Result<Registration, Fault> {
        Registration::from_fields(fields).map_err(|_| diagnosis::not_consul(self.address()))
    }

    /// `name` is what the service is thought to be called, for naming a missing permission.
    pub async fn service(&self, id: &str, name: &str) -> Result<Option<Registration>, Fault> {
        let path = ["agent", "service", id];
        let call = Call::new(Method::GET, &path).scoped().needs(Permission::ReadService(name.into()));
        self.json_or_absent(call, "unknown service ID").await?.0.map(|fields| self.registration(fields)).transpose()
    }

    /// Like [`Self::service`], with the ids, names and notes of its checks.
    pub async fn service_and_checks(&self, id: &str, name: &str) -> Result<Option<Registration>, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Report {
            service: Option<Fields>,
            checks: Option<Vec<Check>>,
        }
        let path = ["agent", "health", "service", "id", id];
        let call = Call::new(Method::GET, &path).scoped().needs(Permission::ReadService(name.into()));
        // The status tells the service's health, so only the body tells a report from a refusal.
        let answer = self.send(call, |answer| answer.body.contains("\"AggregatedStatus\"")).await?;
        let Report { service: Some(fields), checks } = self.parse(&answer)? else { return Ok(None) };
        let mut checks = checks.unwrap_or_default();
        checks.retain(|check| check.service_id == id);
        checks.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(Some(Registration { checks, ..self.registration(fields)? }))
    }

    /// The checks of these services, with their kinds and times. The agent goes through all its checks for them.
    pub async fn checks_of(&self, ids: impl IntoIterator<Item = &str>) -> Result<Vec<Check>, Fault> {
        let call = Call::new(Method::GET, &["agent", "checks"]).scoped().needs(Permission::ReadServices);
        let all: BTreeMap<String, Check> = self.json(call.query("filter", any_of("ServiceID", ids))).await?;
        Ok(all.into_values().collect())
    }

    /// Only those that the token may read: what is missing from this list may still exist.
    pub async fn visible_services(&self) -> Result<Vec<Registration>, Fault> {
        self.list_services(None).await
    }

    /// Of the [visible](Self::visible_services) ones, those with this pair in their `Meta`.
    pub async fn services_marked(&self, key: &str, value: &str) -> Result<Vec<Registration>, Fault> {
        self.list_services(Some(any_of(&format!("Meta[{}]", Value::from(key)), [value]))).await
    }

    /// Of the [visible](Self::visible_services) ones, those with one of these ports.
    pub async fn services_on(&self, ports: impl IntoIterator<Item = i64>) -> Result<Vec<Registration>, Fault> {
        self.list_services(Some(any_of("Port", ports))).await
    }

    /// Of the [visible](Self::visible_services) ones, those that have the id or the port of one of these.
    pub async fn services_like(&self, all: &[&Registration]) -> Result<Vec<Registration>, Fault> {
        let ids = any_of("ID", all.iter().map(|one| &one.id));
        let ports = any_of("Port", all.iter().map(|one| one.port).filter(|port| *port != 0));
        self.list_services(Some(if ports.is_empty() { ids } else { format!("{ids} or {ports}") })).await
    }

    async fn list_services(&self, filter: Option<String>) -> Result<Vec<Registration>, Fault> {
        let call = Call::new(Method::GET, &["agent", "services"]).scoped().needs(Permission::ReadServices);
        let all: BTreeMap<String, Fields> =
            self.json(filter.into_iter().fold(call, |call, filter| call.query("filter", filter))).await?;
        all.into_values().map(|fields| self.registration(fields)).collect()
    }

    pub async fn register(&self, service: &Service) -> Result<(), RegisterError> {
        // Without the option, a check that has left the definition would stay.
        let call = Call::new(Method::PUT, &["agent", "service", "register"]).query("replace-existing-checks", true);
        let names = service.names().map(|(_, name)| name).chain(service.destination().map(Into::into));
        let call = names.fold(call.scoped(), |call, name| call.needs(Permission::WriteService(name)));
        let is_invalid = |answer: &Answer| {
            answer.status == StatusCode::BAD_REQUEST
                && diagnosis::refusal(self.address(), answer.status, &answer.body).reason == Reason::ConsulRefused
        };
        let answer = self.send(call.json(&service.body())?, is_invalid).await?;
        if answer.status.is_success() {
            return Ok(());
        }
        let key = answer.body.split_once("unknown field \"").and_then(|(_, rest)| rest.rsplit_once('"'));
        let in_consuls_words =
            || Invalid::new(diagnosis::refusal(self.address(), answer.status, &answer.body).message());
        Err(RegisterError::Invalid(key.and_then(|(key, _)| service.refused_key(key)).unwrap_or_else(in_consuls_words)))
    }

    /// Replaces the fields of the service called `name`, and leaves its checks as they are.
    pub async fn amend(&self, name: &str, definition: &Value) -> Result<(), Fault> {
        let call = Call::new(Method::PUT, &["agent", "service", "register"]).scoped();
        self.send(call.needs(Permission::WriteService(name.into())).json(definition)?, |_| false).await.map(drop)
    }

    /// Of a TTL check on the service called `name`.
    pub async fn update_check(&self, id: &str, name: &str, health: Health, output: &str) -> Result<(), Fault> {
        let path = ["agent", "check", "update", id];
        let call = Call::new(Method::PUT, &path).scoped().needs(Permission::WriteService(name.into()));
        self.send(call.json(&serde_json::json!({"Status": health, "Output": output}))?, |_| false).await.map(drop)
    }

    /// Takes the service out of rotation, as `consul maint` does.
    pub async fn start_maintenance(&self, id: &str, name: &str, reason: &str) -> Result<(), Fault> {
        let path = ["agent", "service", "maintenance", id];
        let call = Call::new(Method::PUT, &path).scoped().needs(Permission::WriteService(name.into()));
        self.send(call.query("enable", true).query("reason", reason), |_| false).await.map(drop)
    }

    /// Removes the service and its sidecar. One that is already gone is no error.
    pub async fn deregister(&self, id: &str, name: &str) -> Result<(), Fault> {
        let path = ["agent", "service", "deregister", id];
        let call = Call::new(Method::PUT, &path).scoped().needs(Permission::WriteService(name.into()));
        self.send(call, |answer| answer.body.contains("Unknown service")).await.map(drop)
    }
}

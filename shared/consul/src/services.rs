//! Reads and changes the services that are registered with the local agent.

use std::collections::BTreeMap;

use pillion_http::Response;
use pillion_schemas::kinds::proxy::{Check, Registration, Service};
use pillion_schemas::{Fault, Invalid, Reason};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::client::Request;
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

/// Builds a filter expression for the items whose `selector` has one of `values`.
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
        let request = Request::get(&path).scoped().needs(Permission::ReadService(name.into()));
        self.json_or_absent(request, "unknown service ID").await?.map(|fields| self.registration(fields)).transpose()
    }

    /// Reads a service as [`Self::service`] does, and also the ids, names, notes and health of its checks.
    pub async fn service_and_checks(&self, id: &str, name: &str) -> Result<Option<Registration>, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct ServiceHealth {
            service: Option<Fields>,
            checks: Option<Vec<CheckHealth>>,
        }
        #[derive(Deserialize)]
        struct CheckHealth {
            #[serde(flatten)]
            check: Check,
            #[serde(default, rename = "Status")]
            status: String,
        }
        let path = ["agent", "health", "service", "id", id];
        let request = Request::get(&path).scoped().needs(Permission::ReadService(name.into()));
        // The status tells the service's health, so only the body tells a report from a refusal.
        let response = self.send_allowing(request, |response| response.text().contains("\"AggregatedStatus\"")).await?;
        let ServiceHealth { service: Some(fields), checks } = self.parse(&response)? else { return Ok(None) };
        let mut checks = checks.unwrap_or_default();
        checks.retain(|one| one.check.service_id == id);
        checks.sort_by(|a, b| a.check.id.cmp(&b.check.id));
        let critical = checks.iter().filter(|one| one.status == "critical").map(|one| one.check.id.clone()).collect();
        let checks = checks.into_iter().map(|one| one.check).collect();
        Ok(Some(Registration { checks, critical, ..self.registration(fields)? }))
    }

    /// Lists the checks of these services, with their kinds and times. The agent goes through all its checks for them.
    pub async fn checks_of(&self, ids: impl IntoIterator<Item = &str>) -> Result<Vec<Check>, Fault> {
        self.list_checks(Some(any_of("ServiceID", ids))).await
    }

    /// Lists the checks that the token may read, as [`Self::checks_of`] does.
    pub async fn visible_checks(&self) -> Result<Vec<Check>, Fault> {
        self.list_checks(None).await
    }

    async fn list_checks(&self, filter: Option<String>) -> Result<Vec<Check>, Fault> {
        let request = Request::get(&["agent", "checks"]).scoped().needs(Permission::ReadServices);
        let all: BTreeMap<String, Check> = self.json(request.optional_query("filter", filter)).await?;
        Ok(all.into_values().collect())
    }

    /// Lists the services that the token may read. What is missing from this list may still exist.
    pub async fn visible_services(&self) -> Result<Vec<Registration>, Fault> {
        self.list_services(None).await
    }

    /// Lists the [visible](Self::visible_services) services with this pair in their `Meta`.
    pub async fn services_marked(&self, key: &str, value: &str) -> Result<Vec<Registration>, Fault> {
        self.list_services(Some(any_of(&format!("Meta[{}]", Value::from(key)), [value]))).await
    }

    /// Lists the [visible](Self::visible_services) services with one of these ports.
    pub async fn services_on(&self, ports: impl IntoIterator<Item = i64>) -> Result<Vec<Registration>, Fault> {
        self.list_services(Some(any_of("Port", ports))).await
    }

    /// Lists the [visible](Self::visible_services) services that have the id or the port of one of these.
    pub async fn services_like(&self, all: &[&Registration]) -> Result<Vec<Registration>, Fault> {
        let ids = any_of("ID", all.iter().map(|one| &one.id));
        let ports = any_of("Port", all.iter().map(|one| one.port).filter(|port| *port != 0));
        self.list_services(Some(if ports.is_empty() { ids } else { format!("{ids} or {ports}") })).await
    }

    async fn list_services(&self, filter: Option<String>) -> Result<Vec<Registration>, Fault> {
        let request = Request::get(&["agent", "services"]).scoped().needs(Permission::ReadServices);
        let all: BTreeMap<String, Fields> = self.json(request.optional_query("filter", filter)).await?;
        all.into_values().map(|fields| self.registration(fields)).collect()
    }

    pub async fn register(&self, service: &Service) -> Result<(), RegisterError> {
        // Without the option, a check that has left the definition would stay.
        let request =
            Request::new(Method::PUT, &["agent", "service", "register"]).query("replace-existing-checks", true);
        let mut request = request.scoped().json(&service.body())?;
        let names = service.names().map(|(_, name)| name).chain(service.destination().map(Into::into));
        request.permissions.extend(names.map(Permission::WriteService));
        let refusal = |response: &Response| diagnosis::refusal(self.address(), response.status, &response.text());
        let is_invalid = |response: &Response| {
            response.status == StatusCode::BAD_REQUEST && refusal(response).reason == Reason::ConsulRefused
        };
        let response = self.send_allowing(request, is_invalid).await?;
        if response.status.is_success() {
            return Ok(());
        }
        if let Some((_, rest)) = response.text().split_once("unknown field \"")
            && let Some((key, _)) = rest.rsplit_once('"')
            && let Some(invalid) = service.refused_key(key)
        {
            return Err(RegisterError::Invalid(invalid));
        }
        Err(RegisterError::Invalid(Invalid::new(refusal(&response).message())))
    }

    /// Replaces the fields of the service called `name`, and leaves its checks as they are.
    pub async fn amend(&self, name: &str, definition: &Value) -> Result<(), Fault> {
        let request = Request::new(Method::PUT, &["agent", "service", "register"]).scoped();
        self.send(request.needs(Permission::WriteService(name.into())).json(definition)?).await.map(drop)
    }

    /// Sets the state of a TTL check on the service called `name`.
    pub async fn update_check(&self, id: &str, name: &str, health: Health, output: &str) -> Result<(), Fault> {
        let path = ["agent", "check", "update", id];
        let request = Request::new(Method::PUT, &path).scoped().needs(Permission::WriteService(name.into()));
        self.send(request.json(&serde_json::json!({"Status": health, "Output": output}))?).await.map(drop)
    }

    /// Takes the service out of rotation, as `consul maint` does.
    pub async fn start_maintenance(&self, id: &str, name: &str, reason: &str) -> Result<(), Fault> {
        let path = ["agent", "service", "maintenance", id];
        let request = Request::new(Method::PUT, &path).scoped().needs(Permission::WriteService(name.into()));
        self.send(request.query("enable", true).query("reason", reason)).await.map(drop)
    }

    /// Removes the service and its sidecar. One that is already gone is no error.
    pub async fn deregister(&self, id: &str, name: &str) -> Result<(), Fault> {
        let path = ["agent", "service", "deregister", id];
        let request = Request::new(Method::PUT, &path).scoped().needs(Permission::WriteService(name.into()));
        self.send_allowing(request, |response| response.text().contains("Unknown service")).await.map(drop)
    }
}

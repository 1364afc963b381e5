//! The call by which `pillion diff` asks what the writer would do with a spec.

use std::time::Duration;

use pillion_bus::Bus;
use pillion_consul_config::Difference;
use pillion_schemas::{Fault, Key};
use serde::{Deserialize, Serialize};

/// This is longer than the writer's own deadline for a call to Consul.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub(crate) struct PreviewRequest {
    pub(crate) key: String,
    /// The message, as it would be sent.
    pub(crate) body: String,
    /// The names of other resources that change at the same time, and so are not held to what they want now.
    #[serde(default)]
    pub(crate) beside: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Preview {
    /// The writes are in the order in which they would be made.
    pub writes: Vec<Write>,
    /// The fault with which the resource would stall, after those writes.
    pub obstacle: Option<Fault>,
}

#[derive(Serialize, Deserialize)]
pub struct Write {
    pub action: Action,
    pub kind: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    pub fields: Vec<Difference>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Delete,
}

pub fn address(datacenter: &str) -> String {
    format!("ingress.{datacenter}.preview")
}

/// Asks the writer that serves the resource's scope.
pub async fn ask(bus: &Bus, key: &Key, body: &str, beside: Vec<String>) -> Result<Preview, pillion_bus::Error> {
    let request = PreviewRequest { key: key.to_string(), body: body.into(), beside };
    bus.call(&address(key.scope.as_str()), &request, TIMEOUT).await
}

//! A fake Consul agent in memory, with ACLs off. It has config entries, plain services and blocking queries.
//!
//! `tests/e2e/fake_consul.rs` holds it to what a real agent answers.

mod entries;
mod rules;
mod services;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use pillion_http::in_memory::{Answer, Call};
use pillion_sys::Watched;
use serde_json::{Value, json};

use entries::Entries;
use services::Services;

pub const ENVOY_VERSION: &str = "1.26.8";
const LONGEST_BLOCK: Duration = Duration::from_secs(60);

/// A body, or a status with its words.
type Outcome = Result<Value, (StatusCode, String)>;

#[derive(Clone, Default)]
pub struct FakeConsul {
    /// A change wakes the blocking queries.
    entries: Arc<Watched<Entries>>,
    services: Arc<Mutex<Services>>,
}

impl FakeConsul {
    pub fn entries(&self) -> Vec<Value> {
        self.entries.get().all().cloned().collect()
    }

    pub fn services(&self) -> Vec<Value> {
        self.services.lock().all().cloned().collect()
    }

    /// Holds a blocking query until it is due. Any other call is due at once.
    pub async fn until_due(&self, call: &Call) {
        let Some(after) = call.query.get("index").and_then(|index| index.parse::<u64>().ok()) else { return };
        let has_changed = self.entries.until(|entries| (entries.index() > after).then_some(()));
        let _ = tokio::time::timeout(LONGEST_BLOCK, has_changed).await;
    }

    pub fn answer(&self, call: &Call) -> Answer {
        let (status, body) = match self.route(call) {
            Ok(body) => (StatusCode::OK, body.to_string()),
            Err(refusal) => refusal,
        };
        Answer { status, index: self.entries.get().index(), body: body.into() }
    }

    fn route(&self, call: &Call) -> Outcome {
        let path = Vec::from_iter(call.path.iter().map(String::as_str));
        let body = serde_json::from_slice(&call.body).unwrap_or_default();
        let cas = call.query.get("cas").and_then(|index| index.parse().ok());
        let filter = call.query.get("filter").map(String::as_str);
        match (call.method.as_str(), &path[..]) {
            ("GET", ["config", kind]) => Ok(self.entries.get().list(kind)),
            ("GET", ["config", kind, name]) => self.entries.get().get(kind, name),
            ("PUT", ["config"]) => self.change_entries(|entries| entries.put(body, cas)),
            ("DELETE", ["config", kind, name]) => self.change_entries(|entries| entries.delete(kind, name, cas)),
            ("GET", ["agent", "self"]) => Ok(description()),
            ("GET", ["agent", "checks"]) => Ok(json!({})),
            ("GET", ["agent", "services"]) => Ok(self.services.lock().list(filter)),
            ("GET", ["agent", "service", id]) => self.services.lock().get(id),
            ("GET", ["agent", "health", "service", "id", id]) => self.services.lock().health(id),
            ("PUT", ["agent", "service", "register"]) => self.services.lock().register(&body),
            ("PUT", ["agent", "service", "deregister", id]) => self.services.lock().deregister(id),
            (_, ["acl", ..] | ["internal", "acl", ..]) => {
                Err((StatusCode::UNAUTHORIZED, "ACL support disabled".into()))
            }
            (method, _) => panic!("the fake Consul has no {method} {}", path.join("/")),
        }
    }

    fn change_entries(&self, change: impl FnOnce(&mut Entries) -> Outcome) -> Outcome {
        let mut entries = self.entries.get().clone();
        let answer = change(&mut entries)?;
        if entries.index() != self.entries.get().index() {
            self.entries.set(entries);
        }
        Ok(answer)
    }
}

fn description() -> Value {
    json!({
        "Config": {"Version": "1.16.4", "Datacenter": "dc1"},
        "xDS": {"SupportedProxies": {"envoy": [ENVOY_VERSION]}, "Ports": {"Plaintext": 8502}},
    })
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

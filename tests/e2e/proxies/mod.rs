//! What `ready` promises of a proxy, and what `once` promises with its exit code.

mod definitions;
mod newer;
mod ports;
mod reach;
mod repairs;
mod secrets;
mod traffic;

use pillion_tests::{Service, World};
use serde_json::{Value, json};

const KEY: &str = "proxy.n1.web";

async fn runner(world: &World) -> Service {
    world.service("bootstrap", &["bootstrap"]).up().await
}

/// A spec for the service `name`, with this sidecar.
fn with_sidecar(name: &str, sidecar: Value) -> Value {
    json!({"services": [{"name": name, "port": 8080, "connect": {"sidecar_service": sidecar}}]})
}

/// The first status of this generation that is past `reconciling`.
async fn verdict(world: &World, key: &str, spec: &Value) -> Value {
    let generation = world.bus.apply(key, spec).await;
    world.bus.status_where(key, |status| status["generation"] == generation && status["state"] != "reconciling").await
}

fn token_in(bootstrap: &Value) -> &str {
    bootstrap["dynamic_resources"]["ads_config"]["grpc_services"]["initial_metadata"][0]["value"].as_str().unwrap()
}

//! Real Envoys behind the relay, under `pillion-bootstrap run` and under the bootstrap runner. Consul denies by
//! default, and each proxy has only its own service identity.

mod arguments;
mod credentials;
mod process;
mod readiness;
mod service;

use pillion_local::Port;
use pillion_tests::{Application, Mesh, Sidecar, World, setting, until_answered, until_refused};
use serde_json::Value;

/// `client` reaches `api` at `upstream`, once their Envoys run.
struct Pair {
    mesh: Mesh,
    api: Sidecar,
    client: Sidecar,
    upstream: Port,
    /// The tokens of `api` and of `client`.
    tokens: [Value; 2],
    _application: Application,
}

impl Pair {
    async fn on(world: &World) -> Self {
        let (application, upstream) = (Application::start("hello").await, Port::reserve().unwrap());
        world.consul.allow("client", "api").await;
        Self {
            mesh: Mesh::on(world).await,
            api: Sidecar::before("api", application.port),
            client: Sidecar::calling("client", "api", upstream.number),
            tokens: [world.service_identity("api").await, world.service_identity("client").await],
            upstream,
            _application: application,
        }
    }

    /// The request crosses again at the end, which shows that nothing but the intention stopped it.
    async fn assert_intentions_decide(&self, world: &World) {
        assert_eq!(until_answered(self.upstream.number, None).await, "hello");
        world.consul.deny("client", "api").await;
        until_refused(self.upstream.number, None).await;
        world.consul.allow("client", "api").await;
        assert_eq!(until_answered(self.upstream.number, None).await, "hello");
    }
}

fn secret(token: &Value) -> &str {
    token["SecretID"].as_str().unwrap()
}

fn rotations() -> u64 {
    setting("PILLION_ROTATIONS", 5)
}

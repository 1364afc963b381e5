//! The rollout service, with a proxy on one real node.

use serde_json::{Value, json};

use super::{Bootstrap, Form, Subject};
use crate::{Service, World};

pub struct Rollout {
    service: [Service; 1],
    /// The node's services have suites of their own, so they are neither killed nor damaged here.
    bootstrap: Bootstrap,
    _agent: Service,
}

impl Subject for Rollout {
    const KEY: &'static str = "rollout.shop.app";
    const MISSPELT: (&'static str, &'static str) = ("batch", "bacth");
    const CHANGES: usize = Bootstrap::CHANGES;

    async fn start(world: &mut World) -> Self {
        world.agent.start().await.unwrap();
        let on_node = |name| world.service(name, &[name]).with("PILLION_STATE_DIR", world.path("node/state").display());
        let (agent, bootstrap) = (on_node("node").up().await, Bootstrap([on_node("bootstrap").up().await]));
        Self { service: [world.service("rollout", &["rollout"]).up().await], bootstrap, _agent: agent }
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.service
    }

    fn spec(form: Form) -> Value {
        json!({"nodes": {}, "template": {"kind": "proxy", "name": "app", "spec": Bootstrap::spec(form)}})
    }

    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        self.bootstrap.check(world, form).await
    }

    fn changes(&self, world: &World) -> usize {
        self.bootstrap.changes(world)
    }

    async fn drift(&self, world: &World) {
        let tombstone = world.bus.delete(Bootstrap::KEY).await;
        world.bus.status_where(Bootstrap::KEY, |status| status["generation"].as_u64() > Some(tombstone)).await;
    }
}

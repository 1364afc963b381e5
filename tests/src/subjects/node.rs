//! The node agent.

use serde_json::{Value, json};

use super::{Form, Subject, expect};
use crate::{Service, World};

pub struct Node([Service; 1]);

impl Subject for Node {
    const KEY: &'static str = "node.n1.agent";
    const MISSPELT: (&'static str, &'static str) = ("eligible", "eligable");
    const CHANGES: usize = 0;
    const AFTER_DELETION: &'static str = "ready";

    async fn start(world: &mut World) -> Self {
        world.agent.start().await.unwrap();
        Self([world.service("node", &["node"]).up().await])
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.0
    }

    fn spec(form: Form) -> Value {
        json!({"meta": {"form": format!("{form:?}")}, "eligible": form == Form::First})
    }

    /// The agent's only effect is its report.
    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        let facts = world.bus.status(Self::KEY).await?["result"].take();
        let wanted = json!([form.map(|form| format!("{form:?}")), form != Some(Form::Second), "dc1"]);
        expect("the facts", json!([facts["meta"]["form"], facts["eligible"], facts["consul"]["datacenter"]]), wanted)
    }

    fn changes(&self, world: &World) -> usize {
        super::consul::consul_writes(world)
    }
}

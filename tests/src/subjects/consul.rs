//! The services that talk to Consul.

use serde_json::{Value, json};

use super::{Form, Subject, expect};
use crate::{Service, World};

async fn start(world: &mut World, name: &str) -> [Service; 1] {
    world.agent.start().await.unwrap();
    [world.service(name, &[name]).up().await]
}

pub(super) fn consul_writes(world: &World) -> usize {
    world.to_consul.count("PUT /v1/") + world.to_consul.count("DELETE /v1/")
}

fn name(form: Form) -> &'static str {
    if form == Form::First { "web" } else { "shop" }
}

pub struct Resolver([Service; 1]);

impl Subject for Resolver {
    const KEY: &'static str = "image.n1.envoy";
    const MISSPELT: (&'static str, &'static str) = ("platform", "platfrom");
    const CHANGES: usize = 0;

    async fn start(world: &mut World) -> Self {
        Self(start(world, "resolver").await)
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.0
    }

    fn spec(form: Form) -> Value {
        json!({"platform": "linux/arm64", "verify": "off", "image": format!("hub.test/{}:v${{NOMAD_envoy_version}}", name(form))})
    }

    /// The resolver's only effect is its answer.
    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        let Some(form) = form else { return Ok(()) };
        let newest = world.consul.get("agent/self").await["xDS"]["SupportedProxies"]["envoy"][0].take();
        let wanted = format!("hub.test/{}:v{}", name(form), newest.as_str().unwrap());
        expect("the image", world.bus.status(Self::KEY).await?["result"]["image"].take(), wanted.into())
    }

    fn changes(&self, world: &World) -> usize {
        consul_writes(world)
    }
}

pub struct Bootstrap(pub(super) [Service; 1]);

impl Subject for Bootstrap {
    const KEY: &'static str = "proxy.n1.app";
    const MISSPELT: (&'static str, &'static str) = ("services", "service");
    /// The registration and the file.
    const CHANGES: usize = 2;
    const CONSUL_WRITE: Option<&'static str> = Some("PUT /v1/");

    async fn start(world: &mut World) -> Self {
        Self(start(world, "bootstrap").await)
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.0
    }

    fn spec(form: Form) -> Value {
        json!({"services": [{"name": name(form), "port": 8080, "connect": {"sidecar_service": {}}}]})
    }

    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        let ids: Vec<_> =
            form.iter().flat_map(|form| [name(*form).to_owned(), format!("{}-sidecar-proxy", name(*form))]).collect();
        expect("the services", &world.consul.service_ids().await, &ids)?;
        let files = std::fs::read_dir(world.path("proxies/app")).ok().map(Iterator::count);
        expect("the files", files, form.map(|_| 1))?;
        let file = std::fs::read(world.path("proxies/app/envoy-bootstrap.json")).unwrap_or_default();
        expect(
            "the proxy in the file",
            serde_json::from_slice::<Value>(&file).unwrap_or_default()["node"]["id"].as_str(),
            ids.last().map(String::as_str),
        )
    }

    fn changes(&self, world: &World) -> usize {
        consul_writes(world) + self.0[0].log().matches(" the bootstrap").count()
    }

    async fn drift(&self, world: &World) {
        world.consul.put("agent/service/deregister/web", &json!({})).await;
        std::fs::remove_file(world.path("proxies/app/envoy-bootstrap.json")).unwrap();
    }
}

pub struct Ingress([Service; 1]);

impl Subject for Ingress {
    const KEY: &'static str = "ingress.dc1.edge";
    const MISSPELT: (&'static str, &'static str) = ("adopt", "adpot");
    const CHANGES: usize = 1;
    const CONSUL_WRITE: Option<&'static str> = Some(" /v1/config?");

    async fn start(world: &mut World) -> Self {
        Self(start(world, "ingress").await)
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.0
    }

    fn spec(form: Form) -> Value {
        json!({"entry": {"name": name(form), "listeners": [{"port": 8443, "services": [{"name": name(form)}]}]}})
    }

    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        let entries = world.consul.get("config/ingress-gateway").await;
        let routes = entries
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| json!([entry["Name"], entry["Listeners"][0]["Services"][0]["Name"]]));
        expect(
            "the entries",
            routes.collect::<Vec<_>>(),
            form.iter().map(|form| json!([name(*form), name(*form)])).collect(),
        )
    }

    fn changes(&self, world: &World) -> usize {
        consul_writes(world)
    }

    async fn drift(&self, world: &World) {
        world.consul.delete("config/ingress-gateway/web").await;
    }
}

pub struct Entry([Service; 1]);

impl Subject for Entry {
    const KEY: &'static str = "entry.dc1.edge";
    const MISSPELT: (&'static str, &'static str) = ("secrets", "secret");
    const CHANGES: usize = 1;
    const CONSUL_WRITE: Option<&'static str> = Some(" /v1/config?");

    async fn start(world: &mut World) -> Self {
        Self(start(world, "ingress").await)
    }

    fn services(&mut self) -> &mut [Service] {
        &mut self.0
    }

    fn spec(form: Form) -> Value {
        json!({"entry": {"kind": "service-resolver", "name": name(form), "connect_timeout": "90s"}})
    }

    async fn check(&self, world: &World, form: Option<Form>) -> Result<(), String> {
        let entries = world.consul.get("config/service-resolver").await;
        let found = entries.as_array().unwrap().iter().map(|entry| json!([entry["Name"], entry["ConnectTimeout"]]));
        expect("the entries", Vec::from_iter(found), form.iter().map(|form| json!([name(*form), "1m30s"])).collect())
    }

    fn changes(&self, world: &World) -> usize {
        consul_writes(world)
    }

    async fn drift(&self, world: &World) {
        world.consul.put("config", &json!({"Kind": "service-resolver", "Name": "web"})).await;
    }
}

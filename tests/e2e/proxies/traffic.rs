//! A proxy is `ready` exactly when a request through it passes, with real Envoys as the judges.

use futures::future::join_all;
use pillion_local::{Port, Process};
use pillion_tests::{
    Application, ConsulApi, Mesh, Run, Service, World, assert_has, eventually, http, path_in, request, run,
    until_answered,
};
use reqwest::Method;
use serde_json::{Value, json};

use super::verdict;
use crate::bootstrap::file;

const ALL_NODES: &str = r#"node_prefix "" { policy = "read" }"#;

/// Rules for reading the services and nodes in `names`. A node's name starts with `@`, and `*` is all of a kind.
fn reading(names: &str) -> String {
    let rule = |name: &str| match name {
        "*" => r#"service_prefix "" { policy = "read" }"#.into(),
        "@*" => ALL_NODES.into(),
        "!api" => r#"service "api" { policy = "deny" }"#.into(),
        _ => match name.strip_prefix('@') {
            Some(node) => format!(r#"node "{node}" {{ policy = "read" }}"#),
            None => format!(r#"service "{name}" {{ policy = "read" }}"#),
        },
    };
    Vec::from_iter(names.split_whitespace().map(rule)).join("\n")
}

/// A mesh where `api` and `odd` answer, `odd` through a sidecar with an unusual name, and `alias` redirects to `api`.
struct Site {
    world: World,
    mesh: Mesh,
    /// A good bootstrap, to make others from with none of pillion's checks.
    template: Value,
    _kept: (Service, Application, Vec<(Process, [Port; 2])>),
}

/// A sidecar with one upstream.
struct Caller {
    name: String,
    /// Its own port, its admin interface's, and one for the upstream.
    ports: [Port; 3],
    upstream_port: u16,
    upstream: &'static str,
    rules: String,
}

impl Caller {
    fn new(name: String, reads: &str, upstream: &'static str, bound_to: usize) -> Self {
        let ports = [(); 3].map(|()| Port::reserve().unwrap());
        let write = |name: &str| format!(r#"service "{name}" {{ policy = "write" }}"#);
        let rules = [write(&name), write(&format!("{name}-sidecar-proxy")), reading(reads)].join("\n");
        Self { name, upstream_port: ports[bound_to].number, ports, upstream, rules }
    }

    fn key(&self) -> String {
        format!("proxy.n1.{}", self.name)
    }

    fn service(&self) -> Value {
        let upstream = json!({"DestinationName": self.upstream, "LocalBindPort": self.upstream_port});
        let sidecar = json!({"Port": self.ports[0].number, "Proxy": {"Upstreams": [upstream]}, "Check": {"TTL": "1h"}});
        json!({"Name": self.name, "Address": "127.0.0.1", "Port": 1, "Connect": {"SidecarService": sidecar}})
    }

    fn spec(&self) -> Value {
        json!({"token": self.name, "admin_bind": self.ports[1].address(), "services": [self.service()]})
    }

    async fn admin(&self, path: &str) -> Option<String> {
        let url = format!("http://{}/{path}", self.ports[1].address());
        http(Method::GET, &url, "", String::new()).await.ok().map(|(_, body)| body)
    }

    /// Whether a request gets out, and the sidecar listens for those that come in.
    async fn works(&self) -> bool {
        request(self.upstream_port, None).await.is_ok_and(|answer| answer == "hello")
            && self.admin("listeners").await.is_some_and(|listeners| listeners.contains("public_listener"))
    }
}

impl Site {
    async fn new() -> Self {
        let world = World::with_acls().await;
        let mesh = Mesh::on(&world).await;
        let runner = world.service("bootstrap", &["bootstrap"]).with("CONSUL_GRPC_ADDR", mesh.grpc_address());
        let (runner, application) = (runner.with("PILLION_RESYNC", "2s").up().await, Application::start("hello").await);
        let (mut envoys, mut template) = (Vec::new(), Value::Null);
        world.write("secrets/boss", &world.consul.token);
        for (name, sidecar_name) in [("api", "api-sidecar-proxy"), ("odd", "front-of-odd")] {
            let ports = [(); 2].map(|()| Port::reserve().unwrap());
            let sidecar =
                json!({"name": sidecar_name, "port": ports[0].number, "check": {"ttl": "1h", "status": "passing"}});
            let service = json!({"name": name, "port": application.port, "connect": {"sidecar_service": sidecar}});
            let spec = json!({"token": "boss", "admin_bind": ports[1].address(), "services": [service]});
            let status = world.bus.apply_until(&format!("proxy.n1.{name}"), &spec, "ready").await;
            world.consul.allow("*", name).await;
            template = file(&status);
            envoys.push((mesh.envoy(name, path_in(&status)), ports));
        }
        world
            .consul
            .put("config", &json!({"Kind": "service-resolver", "Name": "alias", "Redirect": {"Service": "api"}}))
            .await;
        Self { world, mesh, template, _kept: (runner, application, envoys) }
    }

    /// Gives the caller a new token with these rules, and returns a client that has it.
    async fn equip(&self, caller: &Caller, rules: &str) -> ConsulApi {
        let token = self.world.token(&caller.name, rules).await["SecretID"].take();
        ConsulApi { address: self.world.consul.address, token: token.as_str().unwrap().into() }
    }

    async fn once(&self, caller: &Caller, arguments: &str, input: &Value) -> Run {
        let mut once =
            self.world.hook(&format!("once {arguments} -timeout 0s -admin-bind {}", caller.ports[1].address()));
        once.env("CONSUL_GRPC_ADDR", self.mesh.grpc_address().to_string());
        once.env("CONSUL_HTTP_TOKEN_FILE", format!("secrets/{}", caller.name));
        run(once, input.to_string().as_bytes()).await
    }

    /// Registers the caller and runs its Envoy, whatever pillion thinks of it.
    async fn by_hand(&self, caller: &Caller, registrar: &ConsulApi) -> Process {
        registrar.put("agent/service/register", &caller.service()).await;
        let mut bootstrap = self.template.clone();
        bootstrap["node"]["id"] = format!("{}-sidecar-proxy", caller.name).into();
        bootstrap["admin"]["address"]["socket_address"]["port_value"] = caller.ports[1].number.into();
        bootstrap["dynamic_resources"]["ads_config"]["grpc_services"]["initial_metadata"][0]["value"] =
            registrar.token.as_str().into();
        self.world.write(&format!("{}.json", caller.name), bootstrap.to_string());
        let envoy = self.mesh.envoy(&caller.name, self.world.path(&format!("{}.json", caller.name)));
        eventually("its admin interface", async || caller.admin("ready").await.ok_or("none")).await;
        envoy
    }

    async fn deregister(&self, caller: &Caller) {
        self.world.consul.put(&format!("agent/service/deregister/{}", caller.name), &json!({})).await;
    }

    /// Runs the Envoy of a proxy that is `ready`, until it has carried a request.
    async fn prove(&self, caller: &Caller, status: &Value) {
        assert_eq!(status["state"], "ready", "{}: {status:#}", caller.rules);
        let _envoy = self.mesh.envoy(&caller.name, path_in(status));
        eventually(&caller.rules, async || caller.works().await.then_some(()).ok_or("no request passes")).await;
    }
}

/// What the token reads, the upstream, and which of the caller's ports that is bound to.
type Row = (&'static str, &'static str, usize);

fn callers(rows: &[Row]) -> Vec<Caller> {
    let caller =
        |(index, (reads, upstream, port)): (usize, &Row)| Caller::new(format!("c{index}"), reads, upstream, *port);
    rows.iter().enumerate().map(caller).collect()
}

#[tokio::test]
async fn every_proxy_that_can_carry_a_request_is_ready_and_does() {
    let site = Site::new().await;
    let rows = [
        ("* @*", "api", 2),
        ("api api-sidecar-proxy @*", "api", 2),
        ("api api-sidecar-proxy @dev", "api", 2),
        ("alias api api-sidecar-proxy @dev", "alias", 2),
        ("odd front-of-odd @*", "odd", 2),
    ];
    for caller in callers(&rows) {
        site.equip(&caller, &caller.rules).await;
        site.once(&caller, "-", &caller.service()).await.exits(0);
        site.deregister(&caller).await;
        let status = verdict(&site.world, &caller.key(), &caller.spec()).await;
        assert_eq!(status["warnings"], json!([]), "{}", caller.rules);
        site.prove(&caller, &status).await;
    }
}

#[tokio::test]
async fn no_proxy_that_cannot_carry_a_request_is_ready_and_each_policy_that_it_offers_mends_it() {
    let site = Site::new().await;
    let callers = callers(&[
        ("", "api", 2),
        ("api", "api", 2),
        ("api api-sidecar-proxy", "api", 2),
        ("api @*", "api", 2),
        ("api api-sidecar-proxy @elsewhere", "api", 2),
        ("alias alias-sidecar-proxy @*", "alias", 2),
        ("odd odd-sidecar-proxy @*", "odd", 2),
        ("* @* !api", "api", 2),
        ("* @*", "api", 0),
        ("* @*", "api", 1),
    ]);
    let mut envoys = Vec::new();
    for caller in &callers {
        envoys.push(site.by_hand(caller, &site.equip(caller, &caller.rules).await).await);
    }
    // It starts last, so once it works, the others have had their chance.
    let control = Caller::new("control".into(), "* @*", "api", 2);
    envoys.push(site.by_hand(&control, &site.equip(&control, &control.rules).await).await);
    until_answered(control.upstream_port, None).await;
    assert_eq!(join_all(callers.iter().map(Caller::works)).await, vec![false; callers.len()]);
    drop(envoys);

    for caller in &callers {
        site.deregister(caller).await;
        let (once, status) = (
            site.once(caller, "-", &caller.service()).await,
            verdict(&site.world, &caller.key(), &caller.spec()).await,
        );
        assert!(!site.world.consul.service_ids().await.contains(&caller.name), "{} is registered", caller.rules);
        if caller.upstream_port != caller.ports[2].number {
            let port = format!("port {}", caller.upstream_port);
            assert_eq!(status["state"], "rejected");
            assert_has(&status["message"], &port);
            assert_has(once.exits(2).err, &port);
            continue;
        }
        assert_eq!([&status["state"], &status["reason"]], ["stalled", "TokenDenied"], "{}", caller.rules);
        let policy = status["policy"].as_str().unwrap();
        assert_has(status["hint"].as_str().unwrap(), &format!("`{}`", policy.replace('\n', " ")));
        assert_has(once.exits(1).err, &policy.replace('\n', " "));
        // In Consul a denial outweighs any grant, so there it has to be taken out.
        site.equip(caller, &format!("{}\n{policy}", caller.rules.replace(&reading("!api"), ""))).await;
        site.prove(
            caller,
            &site.world.bus.reaches(&caller.key(), status["generation"].as_u64().unwrap(), "ready").await,
        )
        .await;
    }
}

#[tokio::test]
async fn an_upstream_that_is_absent_unhealthy_or_denied_is_not_the_proxys_fault() {
    let site = Site::new().await;
    let sick = json!({"Name": "sick", "Port": 1, "Connect": {"SidecarService": {"Check": {"TTL": "1h"}}}});
    site.world.consul.put("agent/service/register", &sick).await;
    site.world.consul.deny("c4", "api").await;
    for caller in callers(&[
        ("* @*", "absent", 2),
        ("absent absent-sidecar-proxy @dev", "absent", 2),
        ("* @*", "sick", 2),
        ("sick sick-sidecar-proxy @dev", "sick", 2),
        ("* @*", "api", 2),
    ]) {
        site.equip(&caller, &caller.rules).await;
        let status = verdict(&site.world, &caller.key(), &caller.spec()).await;
        assert_eq!(status["state"], "ready", "{}: {status:#}", caller.rules);
    }
}

/// Consul reads upstreams with the token that registered the proxy, whatever Envoy's is.
#[tokio::test]
async fn a_proxy_that_another_program_registered_is_judged_by_what_consul_serves_it() {
    let site = Site::new().await;
    for (index, (registrar_reads, reads, outcome)) in [
        ("* @*", "", "ready"),
        ("* @*", "api", "ready"),
        ("", "", "TokenDenied"),
        ("api", "api", "TokenDenied"),
        ("api", "* @*", "UpstreamNotServed"),
    ]
    .into_iter()
    .enumerate()
    {
        let registrar = Caller::new(format!("c{index}"), registrar_reads, "api", 2);
        let caller = Caller { rules: Caller::new(registrar.name.clone(), reads, "api", 2).rules + " ", ..registrar };
        let rules = Caller::new(caller.name.clone(), registrar_reads, "api", 2).rules;
        site.equip(&caller, &rules).await.put("agent/service/register", &caller.service()).await;
        site.equip(&caller, &caller.rules).await;

        let once = site.once(&caller, &format!("-sidecar-for {}", caller.name), &Value::Null).await;
        let id = format!("{}-sidecar-proxy", caller.name);
        let spec = json!({"token": caller.name, "admin_bind": caller.ports[1].address(), "proxy_id": id});
        let status = site.world.bus.apply_until(&caller.key(), &spec, outcome).await;
        if outcome == "ready" {
            once.exits(0);
            site.prove(&caller, &status).await;
        } else {
            assert_has(once.exits(1).err, outcome);
            assert_has(&status["policy"], "node_prefix");
        }
    }
}

#[tokio::test]
async fn a_gateway_is_ready_once_its_token_reaches_its_services_and_its_ports_are_free() {
    let site = Site::new().await;
    let (world, edge) = (&site.world, Caller::new("edge".into(), "", "api", 2));
    let listeners = json!([{"Port": edge.upstream_port, "Protocol": "tcp", "Services": [{"Name": "api"}]}]);
    world.consul.put("config", &json!({"Kind": "ingress-gateway", "Name": "edge", "Listeners": listeners})).await;
    site.equip(&edge, &edge.rules).await;
    let gateway =
        json!({"kind": "ingress-gateway", "name": "edge", "address": "127.0.0.1", "port": edge.ports[0].number});
    let spec = |ready: &Port| json!({"token": "edge", "admin_bind": edge.ports[1].address(), "ready_bind": ready.address(), "services": [gateway]});

    let denied = verdict(world, &edge.key(), &spec(&edge.ports[0])).await;
    assert_eq!(denied["policy"], reading("api api-sidecar-proxy @*"), "{denied:#}");
    site.equip(&edge, &format!("{}\n{}", edge.rules, denied["policy"].as_str().unwrap())).await;
    let shared = world.bus.apply_until(&edge.key(), &spec(&edge.ports[2]), "PortConflict").await;
    assert_has(&shared["message"], &format!("port {}", edge.upstream_port));

    let ready = world.bus.apply_until(&edge.key(), &spec(&edge.ports[0]), "ready").await;
    let _envoy = site.mesh.envoy("edge", path_in(&ready));
    assert_eq!(until_answered(edge.upstream_port, None).await, "hello");
}

#[tokio::test]
async fn one_fault_lists_every_missing_right_however_many_there_are() {
    let world = World::with_acls().await;
    let _runner = super::runner(&world).await;
    world.token("web", r#"key "unrelated" { policy = "read" }"#).await;
    let upstreams =
        (0..40).map(|index| json!({"destination_name": format!("u{index}"), "local_bind_port": 9000 + index}));
    let mut spec = super::with_sidecar("web", json!({"proxy": {"upstreams": Value::from_iter(upstreams)}}));
    spec["token"] = "web".into();
    let denied = verdict(&world, super::KEY, &spec).await;
    let policy = denied["policy"].as_str().unwrap();
    // Two to register, two for each upstream, the nodes, and the agent.
    assert_eq!(policy.lines().count(), 2 + 80 + 1 + 1, "{policy}");
    assert_has(world.cli(&["get"], "").await.err, "policy: service \"u39\"");
    world.token("web", policy).await;
    world.bus.reaches(super::KEY, denied["generation"].as_u64().unwrap(), "ready").await;
}

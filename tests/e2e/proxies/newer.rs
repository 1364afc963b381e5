//! What only a newer Consul, or Consul Enterprise, does. Each has a test on a fake, and where it can, one on the real
//! agent too, which is skipped unless `PILLION_CONSUL` names a newer one.

use pillion_local::Port;
use pillion_local::provision::ENVOY;
use pillion_tests::{FakeAds, FakeAgent, Run, Service, World, assert_has, pillion, program, run, skipped, until};
use serde_json::{Value, json};

use super::{KEY, runner, verdict, with_sidecar};
use crate::bootstrap::{address_of_cluster, file};

struct Fakes {
    world: World,
    agent: FakeAgent,
    ads: FakeAds,
    _tls_port: Port,
}

impl Fakes {
    /// Like a server with the default ports, the agent has a TLS port that nobody has set up.
    async fn new() -> Self {
        let (world, tls_port) = (World::new().await, Port::reserve().unwrap());
        let ads = FakeAds::start(&world.path("ads.sock"), None).await;
        let agent = FakeAgent::start(ads.address.port().into(), tls_port.number.into()).await;
        world.write("proxy.json", proxy().to_string());
        Self { world, agent, ads, _tls_port: tls_port }
    }

    async fn enterprise(usual_namespace: &str) -> Self {
        let fakes = Self::new().await;
        Self { agent: fakes.agent.as_enterprise(usual_namespace), ..fakes }
    }

    fn runner(&self) -> Service {
        self.world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", &self.agent.http.address)
    }

    async fn hook(&self, arguments: &str) -> Run {
        run(self.world.hook(&format!("{arguments} -timeout 0s -http-addr {}", self.agent.http.address)), b"").await
    }

    fn requests(&self, words: &str) -> usize {
        self.agent.http.requests().iter().filter(|request| request.contains(words)).count()
    }
}

fn proxy() -> Value {
    json!({"kind": "connect-proxy", "name": "p", "port": 21000, "proxy": {"destination_service_name": "web"}})
}

/// A running Consul from 1.15 on, or `None` if the test is skipped.
async fn newer_consul() -> Option<World> {
    let mut world = World::new().await;
    if world.consul_is_older([1, 15, 0]) {
        skipped("PILLION_CONSUL to name Consul 1.15 or newer");
        return None;
    }
    world.agent.start().await.unwrap();
    Some(world)
}

async fn assert_the_plaintext_port_is_used(world: &World, http: &str, plaintext: u16) {
    let port = |mut bootstrap: Value| address_of_cluster(&mut bootstrap, 0)["socket_address"]["port_value"].take();
    let mut doctor = pillion();
    doctor.args(["doctor", "--http-addr", http]);
    assert_has(run(doctor, b"").await.exits(0).out, &format!("127.0.0.1:{plaintext} speaks xDS v3"));
    world.write("proxy.json", proxy().to_string());
    assert_eq!(port(world.once(&format!("proxy.json -timeout 9s -http-addr {http}")).await.exits(0).json()), plaintext);
    run(world.hook(&format!("deregister proxy.json -http-addr {http}")), b"").await.exits(0);
    let _runner = world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", http).up().await;
    assert_eq!(port(file(&world.bus.apply_until(KEY, &json!({"services": [proxy()]}), "ready").await)), plaintext);
}

#[tokio::test]
async fn with_no_ca_the_plaintext_port_is_used_beside_a_tls_port_that_nobody_set_up_on_a_fake() {
    let fakes = Fakes::new().await;
    assert_the_plaintext_port_is_used(&fakes.world, &fakes.agent.http.address, fakes.ads.address.port()).await;
}

#[tokio::test]
async fn with_no_ca_the_plaintext_port_is_used_beside_a_tls_port_that_nobody_set_up() {
    let Some(mut world) = newer_consul().await else { return };
    let tls_port = Port::reserve().unwrap();
    world.agent.config["ports"]["grpc_tls"] = tls_port.number.into();
    world.agent.start().await.unwrap();
    assert_the_plaintext_port_is_used(&world, &world.consul.address.to_string(), world.agent.grpc_address().port())
        .await;
}

#[tokio::test]
async fn a_resync_opens_no_stream_while_nothing_changes_and_still_notices_a_dead_port_on_a_fake() {
    let fakes = Fakes::new().await;
    let runner = fakes.runner().up().await;
    let generation =
        fakes.world.bus.apply_until(KEY, &json!({"services": [proxy()]}), "ready").await["generation"].take();
    let gateway = json!({"kind": "ingress-gateway", "name": "edge"});
    fakes.world.bus.apply_until("proxy.n1.edge", &json!({"services": [gateway]}), "ready").await;
    // Consul logs each of these as an error: a stream that ends, a question about ACLs that are off, and a 404.
    let errors = || [fakes.ads.openings().len(), fakes.requests("/acl/"), fakes.requests("/config/ingress-gateway/")];
    let before = errors();
    runner.more_passes().await;
    assert_eq!(errors(), before);
    drop(fakes.ads);
    fakes.world.bus.reaches(KEY, generation.as_u64().unwrap(), "GrpcUnreachable").await;
}

#[tokio::test]
async fn a_resync_puts_no_error_into_consuls_log() {
    let Some(world) = newer_consul().await else { return };
    let runner = runner(&world).await;
    let upstreams = json!([{"destination_name": "api", "local_bind_port": 9191}]);
    world.bus.apply_until(KEY, &with_sidecar("web", json!({"proxy": {"upstreams": upstreams}})), "ready").await;
    let gateway = json!({"kind": "terminating-gateway", "name": "out", "port": 1});
    world.bus.apply_until("proxy.n1.out", &json!({"services": [gateway]}), "ready").await;
    let errors = || world.agent.process.as_ref().unwrap().log().matches("[ERROR]").count();
    // At a time of its own choosing, Consul gives the sidecar a virtual address, and that change is worth a stream.
    until("resyncs that leave no error", async || {
        let before = errors();
        runner.more_passes().await;
        errors() == before
    })
    .await;
}

#[tokio::test]
async fn with_a_node_name_the_catalog_is_read_and_the_probe_names_the_node_on_a_fake() {
    let fakes = Fakes::new().await;
    fakes.hook("once proxy.json").await.exits(0);
    fakes.agent.answers("catalog/node-services/", 200, json!({"Node": null, "Services": null}));
    assert_has(fakes.hook("once -proxy-id p -node-name typo").await.exits(1).err, "ProxyNotRegistered");

    let listed = json!({"ID": "far", "Service": "far", "Kind": "connect-proxy", "Port": 1, "Proxy": {"DestinationServiceName": "db"}});
    fakes.agent.answers(
        "catalog/node-services/elsewhere",
        200,
        json!({"Node": {"Datacenter": "dc1"}, "Services": [listed]}),
    );
    let node = fakes.hook("once -proxy-id far -node-name elsewhere").await.exits(0).json()["node"].take();
    assert_eq!([&node["cluster"], &node["metadata"]["node_name"]], ["db", "elsewhere"]);
    assert_has(fakes.ads.openings().last().unwrap(), "elsewhere");
}

#[tokio::test]
async fn a_proxy_that_is_only_in_the_catalog_is_served_and_a_misspelt_node_is_not() {
    let Some(world) = newer_consul().await else { return };
    let service = json!({"ID": "far", "Service": "far", "Kind": "connect-proxy", "Port": 1, "Proxy": {"DestinationServiceName": "db"}});
    world
        .consul
        .put("catalog/register", &json!({"Node": "elsewhere", "Address": "127.0.0.2", "Service": service}))
        .await;
    let flags =
        format!("-proxy-id far -node-name elsewhere -omit-deprecated-tags -grpc-addr {}", world.agent.grpc_address());
    let theirs = run(world.consul_command(&format!("connect envoy -bootstrap {flags}")), b"").await.exits(0).json();
    assert_eq!(world.once(&flags).await.exits(0).json(), theirs);

    world.write("proxy.json", proxy().to_string());
    assert_has(world.once("proxy.json -node-name typo -timeout 0s").await.exits(1).err, "ProxyNotRegistered");
    world.once("proxy.json -node-name dev").await.exits(0);
}

fn access_logs() -> [Value; 4] {
    [
        json!({"Enabled": true}),
        json!({"Enabled": true, "Type": "stderr", "TextFormat": "%START_TIME%"}),
        json!({"Enabled": true, "Type": "file", "Path": "/dev/null", "JSONFormat": r#"{"at": "%START_TIME%"}"#}),
        json!({"Type": "stderr"}),
    ]
}

#[tokio::test]
async fn access_logs_reach_the_admin_interface_in_a_form_that_envoy_takes_on_a_fake() {
    let fakes = Fakes::new().await;
    fakes.hook("once proxy.json").await.exits(0);
    for (logs, sink) in
        access_logs().into_iter().zip(["StdoutAccessLog", "StderrAccessLog", "FileAccessLog", "access_log_path"])
    {
        fakes.agent.merge("p", "AccessLogs", logs);
        let once = fakes.hook("once -proxy-id p").await.exits(0);
        assert_has(&once.json()["admin"], sink);
        fakes.world.write("envoy.json", once.out);
        let mut envoy = pillion_local::command(program(&ENVOY));
        envoy.args(["--disable-hot-restart", "--mode", "validate", "-c"]).arg(fakes.world.path("envoy.json"));
        run(envoy, b"").await.exits(0);
    }
}

#[tokio::test]
async fn access_logs_are_what_consuls_own_command_makes_of_them() {
    let Some(world) = newer_consul().await else { return };
    world.write("proxy.json", proxy().to_string());
    for logs in access_logs() {
        world.consul.put("config", &json!({"Kind": "proxy-defaults", "Name": "global", "AccessLogs": logs})).await;
        let theirs = world.consul_command("connect envoy -bootstrap -proxy-id p");
        world.once("proxy.json").await.exits(0);
        let theirs = run(theirs, b"").await.exits(0).json()["admin"].take();
        // The agent merges new defaults a moment after they are written.
        pillion_tests::eventually("the same log", async || {
            let ours = world.once("-proxy-id p").await.exits(0).json()["admin"].take();
            if ours == theirs { Ok(()) } else { Err((ours, theirs.clone())) }
        })
        .await;
    }
}

#[tokio::test]
async fn an_api_gateway_has_no_check_and_its_token_must_reach_its_routes_services_on_a_fake() {
    let fakes = Fakes::new().await;
    let flags = "once -gateway api -register -service front -enable-config-gen-logging";
    let once = fakes.hook(flags).await.exits(0);
    assert_has(&once.err, "debug: the proxy is `front`, of the kind api-gateway");
    assert_eq!((once.json()["static_resources"].get("listeners"), fakes.requests("\"Checks\"")), (None, 0));

    let routes = json!([{"Kind": "http-route", "Name": "shop"}]);
    fakes.agent.answers(
        "config/bound-api-gateway/front",
        200,
        json!({"Listeners": [{"Name": "web", "Routes": routes}], "Services": {"cart": routes}}),
    );
    fakes.agent.answers("config/http-route/shop", 200, json!({"Rules": [{"Services": [{"Name": "cart"}]}]}));
    fakes.agent.answers("discovery-chain/cart", 403, "Permission denied");
    fakes.agent.denies(&["mesh:read:", "service:read:cart"]);
    assert_has(fakes.hook(flags).await.exits(1).err, r#"`mesh = "read" service "cart" { policy = "read" }`"#);
}

#[tokio::test]
async fn an_api_gateway_with_a_route_gets_its_bootstrap() {
    let Some(world) = newer_consul().await else { return };
    let listeners = json!([{"Name": "in", "Port": 8081, "Protocol": "tcp"}]);
    world.consul.put("config", &json!({"Kind": "api-gateway", "Name": "front", "Listeners": listeners})).await;
    let parents = json!([{"Kind": "api-gateway", "Name": "front"}]);
    let route = json!({"Kind": "tcp-route", "Name": "shop", "Parents": parents, "Services": [{"Name": "cart"}]});
    world.consul.put("config", &route).await;
    let is_bound = async || world.consul.get("config/bound-api-gateway").await[0]["Services"]["cart"].is_array();
    until("the route to be bound", is_bound).await;
    let flags = "-gateway api -register -service front -timeout 0s";
    assert_eq!(world.once(flags).await.exits(0).json()["node"]["id"], "front");
    assert_has(world.once(&format!("{flags} -admin-bind 127.0.0.1:8081")).await.exits(1).err, "port 8081");
}

#[tokio::test]
async fn a_setting_that_consul_cannot_use_is_named() {
    let Some(world) = newer_consul().await else { return };
    let _runner = runner(&world).await;
    let upstream = json!({"destination_name": "api", "local_bind_port": 9191, "config": {"connect_timeout_ms": "5s"}});
    let status = verdict(&world, KEY, &with_sidecar("web", json!({"proxy": {"upstreams": [upstream]}}))).await;
    assert_eq!(status["reason"], "InvalidProxyConfig");
    assert_has(&status["message"], "ConnectTimeoutMs");
}

#[tokio::test]
async fn instances_that_consul_says_are_hidden_are_a_warning_or_a_fault_on_a_fake() {
    let fakes = Fakes::new().await;
    let mut proxy = proxy();
    proxy["proxy"]["upstreams"] = json!([{"destination_name": "api", "local_bind_port": 9191}]);
    fakes.world.write("proxy.json", proxy.to_string());
    fakes.agent.denies(&["node:read:", "service:read:"]);
    fakes.agent.answers("discovery-chain/api", 200, json!({"Chain": {"Targets": {"api": {"Service": "api"}}}}));
    for (health, code, words) in [("passing", 0, "warning: TokenDenied"), ("critical", 1, "error: Token")] {
        let instances = json!([{"Checks": [{"Status": health}]}]);
        fakes.agent.answers_with("health/connect/api", 200, "X-Consul-Results-Filtered-By-ACLs: true", instances);
        let said = fakes.hook("once proxy.json").await.exits(code).err;
        assert_has(&said, words);
        assert_has(&said, r#"`node_prefix "" { policy = "read" }`"#);
    }
}

#[tokio::test]
async fn a_denial_gives_the_permission_that_consul_named_and_a_rate_limit_is_waited_out_on_a_fake() {
    let fakes = Fakes::new().await;
    let _runner = fakes.runner().up().await;
    fakes.world.write("secrets/web", "token");
    let denial = "Permission denied: token with AccessorID 'a' lacks permission 'mesh:write'";
    fakes.agent.answers("agent/service/register", 403, denial);
    let denied = verdict(&fakes.world, KEY, &json!({"token": "web", "services": [proxy()]})).await;
    assert_eq!([&denied["message"], &denied["policy"]], ["the token lacks mesh:write", r#"mesh = "write""#]);

    for (status, words) in [(503, "rate limit exceeded for operation"), (429, "rate limit exceeded, try again later")] {
        fakes.agent.answers("agent/service/register", status, words);
        let is_it = |status: &Value| status["message"].as_str().is_some_and(|message| message.ends_with(words));
        let limited = fakes.world.bus.status_where(KEY, is_it).await;
        assert_eq!([&limited["state"], &limited["reason"]], ["reconciling", "ConsulOverloaded"]);
    }
    fakes.agent.answers_as_usual("agent/service/register");
    fakes.world.bus.reaches(KEY, denied["generation"].as_u64().unwrap(), "ready").await;
}

#[tokio::test]
async fn an_agent_that_blocks_the_question_about_rights_gives_a_warning() {
    let mut world = World::new().await;
    world.agent.config["http_config"] = json!({"block_endpoints": ["/v1/internal/"]});
    world.start_with_acls().await;
    world.write("token", &world.consul.token);
    world.write("proxy.json", proxy().to_string());
    assert_has(world.once("proxy.json -token-file token").await.exits(0).err, "the token's rights are not checked");
}

#[tokio::test]
async fn a_namespace_and_a_partition_go_with_every_call_into_the_bootstrap_and_into_the_probe_on_a_fake() {
    let fakes = Fakes::enterprise("default").await;
    fakes.agent.denies(&[]);
    let mut once = fakes.world.hook(&format!("once proxy.json -partition eu -http-addr {}", fakes.agent.http.address));
    once.env("CONSUL_NAMESPACE", "shop");
    let metadata = run(once, b"").await.exits(0).json()["node"]["metadata"].take();
    assert_eq!(
        (metadata, fakes.agent.services()),
        (json!({"namespace": "shop", "partition": "eu"}), vec!["eu/shop/p".into()])
    );
    assert!(["shop", "eu"].iter().all(|name| fakes.ads.openings()[0].contains(name)));
    assert_eq!(fakes.requests("/v1/agent/service"), fakes.requests("ns=shop&partition=eu"));
    assert_eq!(fakes.requests("/authorize"), fakes.requests(r#""Namespace":"shop","Partition":"eu""#));

    fakes.agent.denies(&["service:write:web"]);
    let denied = fakes.hook("once proxy.json -namespace shop").await.exits(1).err;
    assert_has(denied, r#"`namespace "shop" { service "web" { policy = "write" } }`"#);
    fakes.hook("deregister proxy.json -namespace shop -partition eu").await.exits(0);
    assert_eq!(fakes.agent.services(), [""; 0]);
}

#[tokio::test]
async fn one_id_in_two_namespaces_is_two_services_and_a_move_leaves_nothing_behind_on_a_fake() {
    let fakes = Fakes::enterprise("default").await;
    let (bus, _runner) = (&fakes.world.bus, fakes.runner().with("CONSUL_NAMESPACE", "usual").up().await);
    bus.apply_until(KEY, &json!({"services": [proxy()]}), "ready").await;
    let mut other = proxy();
    other["port"] = 21001.into();
    bus.apply_until("proxy.n1.other", &json!({"namespace": "shop", "services": [other]}), "ready").await;
    assert_eq!(fakes.agent.services(), ["default/shop/p", "default/usual/p"]);

    other["namespace"] = "own".into();
    bus.apply_until("proxy.n1.other", &json!({"namespace": "shop", "partition": "eu", "services": [other]}), "ready")
        .await;
    assert_eq!(fakes.agent.services(), ["default/usual/p", "eu/own/p"]);
    bus.delete_and_wait("proxy.n1.other").await;
    bus.delete_and_wait(KEY).await;
    assert_eq!(fakes.agent.services(), [""; 0]);
}

#[tokio::test]
async fn a_token_in_a_namespace_is_followed_there_and_naming_that_namespace_removes_nothing_on_a_fake() {
    let fakes = Fakes::enterprise("shop").await;
    let _runner = fakes.runner().up().await;
    for namespace in [None, Some("shop"), None] {
        let status =
            fakes.world.bus.apply_until(KEY, &json!({"namespace": namespace, "services": [proxy()]}), "ready").await;
        assert_eq!(file(&status)["node"]["metadata"]["namespace"], "shop");
        assert_has(fakes.ads.openings().last().unwrap(), "shop");
    }
    assert_eq!((fakes.agent.services(), fakes.requests("PUT /v1/")), (vec!["default/shop/p".into()], 1));
}

#[tokio::test]
async fn the_open_source_builds_refusal_of_a_namespace_is_reported_and_can_be_undone() {
    let world = World::with_consul().await;
    let _runner = runner(&world).await;
    let mut spec = with_sidecar("web", json!({}));
    world.write("web.json", spec["services"][0].to_string());
    assert_has(world.once("web.json -namespace shop -timeout 0s").await.exits(1).err, "Enterprise feature");

    for last in ["corrected", "deleted"] {
        spec["namespace"] = "shop".into();
        assert_has(&world.bus.apply_until(KEY, &spec, "Unsupported").await["message"], "Enterprise feature");
        if last == "corrected" {
            spec["namespace"] = Value::Null;
            world.bus.apply_until(KEY, &spec, "ready").await;
        }
    }
    assert_eq!(world.consul.service_ids().await.len(), 2);
    world.bus.delete_and_wait(KEY).await;
    assert_eq!(world.consul.service_ids().await, [""; 0]);
}

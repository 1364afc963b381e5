//! Each way in which Consul fails a proxy, made on real agents, named, and then healed.
//!
//! The tests run these for the words. The benchmark runs them for the time until the reason shows.

use std::time::{Duration, Instant};

use pillion_local::Port;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{Authority, ConsulApi, Service, World, assert_has};

const KEY: &str = "proxy.n1.app";

/// Each failure, and the time from the publish to its reason.
#[derive(Default)]
pub struct Trial {
    pub timings: Vec<(&'static str, Duration)>,
    generation: u64,
}

fn web() -> Value {
    json!({"services": [{"name": "web", "port": 80, "connect": {"sidecar_service": {}}}]})
}

fn with(mut spec: Value, field: &str, value: impl Into<Value>) -> Value {
    spec[field] = value.into();
    spec
}

fn runner(world: &World, address: impl ToString) -> Service {
    world.service("bootstrap", &["bootstrap"]).with("CONSUL_HTTP_ADDR", address)
}

/// The rules that a hint offers.
fn rules_in(status: &Value) -> String {
    status["hint"].as_str().unwrap().split('`').find(|part| part.contains("policy = ")).unwrap().into()
}

impl Trial {
    async fn fails(&mut self, world: &World, what: &'static str, spec: &Value, reason: &str, words: &str) -> Value {
        let began = Instant::now();
        self.generation = world.bus.apply(KEY, spec).await;
        let says = |status: &Value| format!("{} {}", status["message"], status["hint"]);
        let is_it = |status: &Value| status["generation"] == self.generation && status["reason"] == reason;
        let status = world.bus.status_where(KEY, is_it).await;
        self.timings.push((what, began.elapsed()));
        assert_has(says(&status), words);
        status
    }

    /// With no new message, and no restart of the service.
    async fn heals(&self, world: &World) -> Value {
        world.bus.reaches(KEY, self.generation, "ready").await
    }

    pub async fn tokens(&mut self) {
        let world = World::with_acls().await;
        world.write("secrets/own", "");
        let token_file = world.path("secrets/own");
        let runner = runner(&world, world.consul.address).with("CONSUL_HTTP_TOKEN_FILE", token_file.display());
        let _runner = runner.with("PILLION_SHARE_TOKEN", true).up().await;

        // Each hint is pasted into a policy, as a user would.
        let rules = rules_in(&self.fails(&world, "no token", &web(), "TokenMissing", "service:write on `web`").await);
        world.token("own", r#"service "web" { policy = "write" }"#).await;
        self.fails(&world, "no service:write on the sidecar", &web(), "TokenDenied", "on `web-sidecar-proxy`").await;
        world.token("own", r#"service_prefix "web" { policy = "write" }"#).await;
        self.fails(&world, "no agent:read", &web(), "TokenDenied", "CONSUL_GRPC_ADDR").await;
        let token = world.token("own", &rules).await;
        self.heals(&world).await;

        world.consul.delete(&format!("acl/token/{}", token["AccessorID"].as_str().unwrap())).await;
        self.fails(&world, "a deleted token", &web(), "TokenNotFound", "deleted or expired").await;
        world.token("own", &(rules + " ")).await;
        self.heals(&world).await;
        world.bus.delete_and_wait(KEY).await;

        world.consul.put("agent/service/register", &web()["services"][0]).await;
        world
            .consul
            .put("agent/service/register", &json!({"Kind": "ingress-gateway", "Name": "edge", "Port": 1}))
            .await;
        let mut rules = r#"agent_prefix "" { policy = "read" }"#.to_owned();
        world.token("own", &rules).await;
        let spec = json!({"proxy_id": "web-sidecar-proxy"});
        self.fails(&world, "a proxy that ACLs hide", &spec, "TokenDenied", "service:read on `web-sidecar-proxy`").await;
        rules += r#" service_prefix "" { policy = "read" }"#;
        for (what, spec, lack) in [
            ("a read-only token", spec, "service:write on `web`"),
            (
                "a read-only token, on a stream that stays silent",
                json!({"proxy_id": "edge"}),
                "service:write on `edge`",
            ),
        ] {
            world.token("own", &rules).await;
            let denied = self.fails(&world, what, &spec, "TokenDenied", lack).await;
            assert!(!world.path("proxies/app").exists(), "Envoy would loop on this file");
            rules += &rules_in(&denied);
            world.token("own", &(rules.clone() + " ")).await;
            self.heals(&world).await;
            world.bus.delete_and_wait(KEY).await;
        }
    }

    pub async fn agent(&mut self) {
        let mut world = World::new().await;
        // With ACLs off a token is ignored.
        let _runner = runner(&world, world.consul.address).with("CONSUL_HTTP_TOKEN", "unknown").up().await;
        self.fails(&world, "no agent", &web(), "ConsulUnreachable", "connection refused").await;
        let good = world.agent.config.clone();
        world.agent.start().await.unwrap();
        self.heals(&world).await;

        let mut no_grpc = good.clone();
        no_grpc["ports"]["grpc"] = (-1).into();
        let given = with(web(), "xds_address", world.agent.grpc_address().to_string());
        let no_connect = with(good.clone(), "connect", json!({"enabled": false}));
        for (what, config, spec, reason, words) in [
            ("Connect off", no_connect, web(), "ConnectDisabled", "enabled = true"),
            ("gRPC off", no_grpc.clone(), web(), "GrpcDisabled", "grpc = 8502"),
            ("gRPC off, at a given address", no_grpc, given, "GrpcUnreachable", "connection refused"),
        ] {
            world.agent.config = config;
            world.agent.start().await.unwrap();
            self.fails(&world, what, &spec, reason, words).await;
            world.agent.config = good.clone();
            world.agent.start().await.unwrap();
            self.heals(&world).await;
        }

        let register = async |service: Value| world.consul.put("agent/service/register", &service).await;
        let spec = json!({"proxy_id": "late"});
        self.fails(&world, "not yet registered", &spec, "ProxyNotRegistered", "`late`").await;
        register(json!({"Name": "late"})).await;
        self.fails(&world, "not a proxy", &spec, "NotAProxy", "neither a proxy nor a gateway").await;
        let proxy = |config: Value| json!({"Name": "late", "Kind": "connect-proxy", "Port": 1, "Proxy": {"DestinationServiceName": "a", "Config": config}});
        register(proxy(json!({"envoy_bootstrap_json_tpl": "{{ .ProxyID }}"}))).await;
        self.fails(&world, "a Go template", &spec, "Unsupported", "envoy_bootstrap_json_tpl").await;
        register(proxy(json!({"envoy_statsd_url": "tcp://127.0.0.1:1"}))).await;
        self.fails(&world, "a bad setting", &spec, "InvalidProxyConfig", "envoy_statsd_url").await;
        register(proxy(json!({}))).await;
        self.heals(&world).await;

        let other = if world.xds() == "v2" { "v3" } else { "v2" };
        let lacked = with(web(), "xds", other);
        self.fails(&world, "an xDS version that the agent lacks", &lacked, "Unsupported", &format!("xDS {other}"))
            .await;
        let http_port = with(web(), "xds_address", world.consul.address.to_string());
        self.fails(&world, "gRPC to the HTTP port", &http_port, "SchemeMismatch", "not Consul's gRPC port").await;
        // The proxy's id is unknown too, but only because of this.
        let refused = json!({"services": [{"name": "bad", "address": "0.0.0.0", "connect": {"sidecar_service": {}}}]});
        self.fails(&world, "a refused registration", &refused, "ConsulRefused", "Invalid service address").await;
    }

    pub async fn no_leader(&mut self) {
        let mut world = World::new().await;
        world.agent.config["data_dir"] = world.path("raft").to_str().into();
        world.agent.config["server"] = true.into();
        world.agent.config["connect"] = json!({"enabled": true});
        world.agent.config["performance"] = json!({"raft_multiplier": 1});
        world.agent.start_alone().await.unwrap();
        let _runner = runner(&world, world.consul.address).up().await;
        self.fails(&world, "no leader", &web(), "ConsulNoLeader", "no leader").await;
        world.agent.config["bootstrap"] = true.into();
        world.agent.start().await.unwrap();
        self.heals(&world).await;
    }

    pub async fn client_agents(&mut self) {
        let mut world = World::new().await;
        let mut agent = world.client_agent();
        agent.start_alone().await.unwrap();
        let _runner = runner(&world, agent.address()).up().await;
        self.fails(&world, "no servers", &web(), "ConsulNoLeader", "no servers").await;
        world.agent.start().await.unwrap();
        self.heals(&world).await;

        agent.config["limits"] = json!({"rpc_rate": 0.001, "rpc_max_burst": 1});
        agent.start_alone().await.unwrap();
        self.fails(&world, "over the rate limit", &web(), "ConsulOverloaded", "rpc_rate").await;
        agent.config["limits"] = json!({});
        agent.start().await.unwrap();
        self.heals(&world).await;
    }

    pub async fn client_agents_with_acls(&mut self) {
        let mut world = World::with_acls().await;
        let mut agent = world.client_agent();
        let join = agent.config["retry_join"].take();
        agent.config["primary_datacenter"] = "dc1".into();
        let tokens = json!({"agent": world.consul.token, "agent_master": "recovery"});
        agent.config["acl"] = json!({"enabled": true, "default_policy": "deny", "tokens": tokens});
        agent.start_alone().await.unwrap();
        world.token("web", r#"service_prefix "web" { policy = "write" } agent_prefix "" { policy = "read" }"#).await;
        let _runner = runner(&world, agent.address()).up().await;
        let spec = with(web(), "token", "web");
        self.fails(&world, "no servers, with ACLs", &spec, "ConsulNoLeader", "no servers").await;
        let api = ConsulApi { address: agent.address(), token: "recovery".into() };
        api.put(&format!("agent/join/{}", join[0].as_str().unwrap()), &Value::Null).await;
        self.heals(&world).await;

        // The agent calls a good token unknown once it cannot ask.
        world.token("fresh", r#"service_prefix "" { policy = "write" }"#).await;
        world.agent.process = None;
        self.fails(&world, "a dead server, with ACLs", &with(web(), "token", "fresh"), "ConsulNoLeader", "server")
            .await;
    }

    pub async fn connections(&mut self) {
        let world = World::with_consul().await;
        let mut held = Vec::new();
        for _ in 0..220 {
            held.push(TcpStream::connect(world.consul.address).await.unwrap());
        }
        let _runner = runner(&world, world.consul.address).up().await;
        self.fails(&world, "over 200 connections", &web(), "ConsulUnreachable", "http_max_conns_per_client").await;
        drop(held);
        self.heals(&world).await;
    }

    pub async fn certificates(&mut self) {
        let mut world = World::new().await;
        let ((ca, https), other) = (world.serve_https(), Authority::new(&world.path("other.pem")));
        world.agent.config["verify_incoming_https"] = true.into();
        let trusting = || {
            runner(&world, format!("https://{}", https.address())).with("CONSUL_CACERT", world.path("ca.pem").display())
        };
        let (anonymous, known) = (trusting(), trusting());
        let known = known.with("CONSUL_CLIENT_CERT", world.path("client.pem").display());
        let known = known.with("CONSUL_CLIENT_KEY", world.path("client.key").display()).up().await;
        let (agent, client) = (("agent", "127.0.0.1"), ("client", "client.test"));
        for (what, (file, usual_name), (issuer, name, year), reason, words) in [
            (
                "an expired certificate",
                agent,
                (&ca, agent.1, 2020),
                "CertificateExpired",
                "(`CN=127.0.0.1`) expired on 2020-01-01",
            ),
            ("an unknown CA", agent, (&other, agent.1, 2100), "CertificateUntrusted", "signed by `CN=CA of other`"),
            ("a wrong name", agent, (&ca, "agent.test", 2100), "CertificateNameMismatch", "it names agent.test"),
            (
                "a foreign client certificate",
                client,
                (&other, client.1, 2100),
                "ClientCertificateRequired",
                "`CN=CA of other`",
            ),
            (
                "an expired client certificate",
                client,
                (&ca, client.1, 2020),
                "CertificateExpired",
                "(`CN=client.test`) expired on",
            ),
        ] {
            issuer.issue(&world.path(file), name, year);
            world.agent.start().await.unwrap();
            self.fails(&world, what, &web(), reason, words).await;
            ca.issue(&world.path(file), usual_name, 2100);
            world.agent.start().await.unwrap();
            self.heals(&world).await;
        }
        world.agent.config["tls_min_version"] = "tls13".into();
        world.agent.start().await.unwrap();
        self.fails(&world, "a TLS version that Envoy does not offer", &web(), "Unsupported", "tls_min_version").await;
        world.agent.config["tls_min_version"] = "tls12".into();
        drop(known);
        world.agent.start().await.unwrap();
        let _anonymous = anonymous.up().await;
        self.fails(&world, "no client certificate", &web(), "ClientCertificateRequired", "none was given").await;
        world.agent.config["verify_incoming_https"] = false.into();
        world.agent.start().await.unwrap();
        self.heals(&world).await;
    }

    pub async fn ports(&mut self) {
        let mut world = World::new().await;
        let ((_ca, https), ca) = (world.serve_https(), world.path("ca.pem"));
        let ([http, grpc], good) = ([world.agent.address(), world.agent.grpc_address()], world.agent.config.clone());
        let swapped = |a: &str, b: &str| {
            let mut config = good.clone();
            (config["ports"][a], config["ports"][b]) = (good["ports"][b].clone(), good["ports"][a].clone());
            config
        };
        let mut plain = good.clone();
        plain.as_object_mut().unwrap().retain(|setting, _| !setting.ends_with("_file") && setting != "tls");
        if plain["ports"].get("grpc_tls").is_some() {
            (plain["ports"]["grpc"], plain["ports"]["grpc_tls"]) = (grpc.port().into(), (-1).into());
        }
        plain["ports"]["https"] = (-1).into();
        let mut moved = plain.clone();
        let spare = Port::reserve().unwrap();
        (moved["ports"]["http"], moved["ports"]["grpc"]) = (grpc.port().into(), spare.number.into());
        let at = |address: String| with(web(), "xds_address", address);
        for (what, address, spec, [broken, mended], words) in [
            (
                "HTTP to the HTTPS port",
                https.address().to_string(),
                web(),
                [&good, &swapped("http", "https")],
                "speaks HTTPS",
            ),
            (
                "HTTPS to the HTTP port",
                format!("https://{http}"),
                web(),
                [&good, &swapped("http", "https")],
                "not speak TLS",
            ),
            ("HTTP to the gRPC port", grpc.to_string(), web(), [&plain, &moved], "not Consul's HTTP API"),
            ("HTTP to a gRPC port with TLS", grpc.to_string(), web(), [&good, &moved], "not Consul's HTTP API"),
            ("plain gRPC to a TLS port", http.to_string(), at(grpc.to_string()), [&good, &plain], "speaks TLS"),
            (
                "TLS to a plain gRPC port",
                http.to_string(),
                at(format!("https://{grpc}")),
                [&plain, &good],
                "not speak TLS",
            ),
        ] {
            world.agent.config = broken.clone();
            world.agent.start().await.unwrap();
            let _runner = runner(&world, address).with("CONSUL_CACERT", ca.display()).up().await;
            self.fails(&world, what, &spec, "SchemeMismatch", words).await;
            world.agent.config = mended.clone();
            world.agent.launch().unwrap();
            self.heals(&world).await;
        }
    }
}

//! One test's servers, in one scratch directory.

use std::path::{Path, PathBuf};

use pillion_local::provision::{self, Part};
use pillion_local::{ConsulAgent, NatsServer, Scratch};
use serde_json::{Value, json};

use crate::{Client, ConsulApi, FaultProxy, Run, Service, pillion, run, until};

pub fn program(part: &Part) -> PathBuf {
    part.find().unwrap_or_else(|error| panic!("{error:#}"))
}

/// The server for tests that name no version.
pub fn usual_nats() -> Part {
    if std::env::var_os("PILLION_TEST_NEWEST_NATS").is_some() { provision::NATS_NEWEST } else { provision::NATS }
}

/// Whether to skip a test for what it lacks. With `CI` set, the lack fails the test.
pub fn skip_unless(present: bool, what: &str) -> bool {
    if !present {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}, and CI is set");
        // Straight to the descriptor: the harness hides what a passing test prints.
        let line = format!("SKIPPED {}: it needs {what}\n", std::thread::current().name().unwrap_or_default());
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }
    !present
}

/// Services reach both servers through fault proxies. The test's own clients go straight to them.
pub struct World {
    pub bus: Client,
    pub consul: ConsulApi,
    pub to_nats: FaultProxy,
    pub to_consul: FaultProxy,
    pub nats: NatsServer,
    pub agent: ConsulAgent,
    scratch: Scratch,
}

impl World {
    /// With NATS running, and Consul ready to be started.
    pub async fn new() -> Self {
        Self::on(&usual_nats()).await
    }

    pub async fn on(nats: &Part) -> Self {
        let scratch = Scratch::new("pillion-test-").unwrap();
        let mut nats = NatsServer::new(&program(nats), scratch.path()).unwrap();
        let agent = ConsulAgent::new(&program(&provision::CONSUL), scratch.path()).unwrap();
        std::fs::create_dir(scratch.path().join("secrets")).unwrap();
        nats.start().await.unwrap();
        Self {
            bus: Client::connect(&nats.url()).await,
            consul: ConsulApi { address: agent.address(), token: String::new() },
            to_nats: FaultProxy::tcp(nats.address()).await,
            to_consul: FaultProxy::tcp(agent.address()).await,
            nats,
            agent,
            scratch,
        }
    }

    pub async fn with_consul() -> Self {
        let mut world = Self::new().await;
        world.agent.start().await.unwrap();
        world
    }

    /// With a Consul that denies by default. The test's own client has the management token.
    pub async fn with_acls() -> Self {
        let mut world = Self::new().await;
        world.consul.token = "0f0e0d0c-0b0a-4908-8706-050403020100".into();
        world.agent.config["primary_datacenter"] = "dc1".into();
        let tokens = json!({"master": world.consul.token, "agent": world.consul.token});
        world.agent.config["acl"] = json!({"enabled": true, "default_policy": "deny", "tokens": tokens});
        world.agent.start().await.unwrap();
        let url = format!("http://{}/v1/acl/token/self", world.consul.address);
        let usable = async || {
            matches!(crate::http(reqwest::Method::GET, &url, &world.consul.token, String::new()).await, Ok((200, _)))
        };
        until("Consul's ACLs", usable).await;
        world
    }

    /// Makes a Consul token with these rules, and writes it to the secret `name`.
    pub async fn token(&self, name: &str, rules: &str) -> Value {
        let policy = json!({"Name": pillion_runtime::sha256(format!("{name}{rules}").as_bytes()), "Rules": rules});
        let policy = self.consul.put("acl/policy", &policy).await;
        let token = self.consul.put("acl/token", &json!({"Policies": [{"ID": policy["ID"]}]})).await;
        let secret = format!("{}\n", token["SecretID"].as_str().unwrap());
        pillion_runtime::files::replace(&self.path("secrets").join(name), secret.as_bytes()).unwrap();
        token
    }

    pub fn directory(&self) -> &Path {
        self.scratch.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    /// A service for the node `n1`, not yet started. `name` names its log.
    pub fn service(&self, name: &str, arguments: &[&str]) -> Service {
        Service::new(name, arguments, self.directory())
            .with("NATS_URL", &self.to_nats.address)
            .with("CONSUL_HTTP_ADDR", &self.to_consul.address)
            .with("PILLION_NODE", "n1")
            .with("PILLION_STATE_DIR", self.path("state").display())
            .with("PILLION_OUTPUT_DIR", self.path("proxies").display())
            .with("PILLION_SECRETS_DIR", self.path("secrets").display())
            .with("PILLION_RESYNC", "200ms")
    }

    pub async fn cli(&self, arguments: &[&str], input: &str) -> Run {
        let mut command = pillion();
        command.args(arguments).env("NATS_URL", self.nats.url()).current_dir(self.directory());
        run(command, input.as_bytes()).await
    }

    /// SIGKILLs NATS, and starts it again without its data.
    pub async fn empty_nats(&mut self) {
        self.nats.process = None;
        std::fs::remove_dir_all(self.nats.store()).unwrap();
        self.restart_nats().await;
    }

    pub async fn restart_nats(&mut self) {
        self.nats.start().await.unwrap();
        // A request that the old connection had queued would otherwise wait out its timeout.
        self.bus = Client::connect(&self.nats.url()).await;
    }

    pub fn logs(&self) -> Vec<(PathBuf, String)> {
        let files = std::fs::read_dir(self.directory()).into_iter().flatten().flatten().map(|entry| entry.path());
        let logs = files.filter(|path| path.extension().is_some_and(|extension| extension == "log"));
        logs.filter_map(|path| Some((path.clone(), std::fs::read_to_string(path).ok()?))).collect()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for (path, log) in self.logs() {
                let lines: Vec<_> = log.lines().collect();
                let most = if path.ends_with("consul.log") || path.ends_with("nats.log") { 5 } else { 30 };
                eprintln!("---- {}\n{}", path.display(), lines[lines.len().saturating_sub(most)..].join("\n"));
            }
        }
    }
}

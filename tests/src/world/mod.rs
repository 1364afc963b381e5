//! One test's servers, in one scratch directory.

mod users;

use std::path::{Path, PathBuf};
use std::process::Command;

use pillion_local::provision::{self, Dependency};
use pillion_local::{ConsulAgent, NatsServer, Port, Scratch, Signal};
use serde_json::{Value, json};

use crate::{Authority, Client, ConsulApi, FaultProxy, Run, Service, pillion, run, until};

pub fn program(part: &Dependency) -> PathBuf {
    part.find().unwrap_or_else(|error| panic!("{error:#}"))
}

/// The server for tests that name no version.
pub fn usual_nats() -> Dependency {
    if std::env::var_os("PILLION_TEST_NEWEST_NATS").is_some() { provision::NATS_NEWEST } else { provision::NATS }
}

/// Whether to skip a test for what it lacks. With `CI` set, the lack fails the test.
pub fn skip_unless(present: bool, what: &str) -> bool {
    if !present {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}, and CI is set");
        skipped(what);
    }
    !present
}

/// Says that this test is skipped for want of `what`.
pub fn skipped(what: &str) {
    // Straight to the descriptor: the harness hides what a passing test prints.
    let line = format!("SKIPPED {}: it needs {what}\n", std::thread::current().name().unwrap_or_default());
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

fn copy_tree(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success(), "cannot copy {from:?}");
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

    pub async fn on(nats: &Dependency) -> Self {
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
        world.start_consul().await;
        world
    }

    pub async fn start_consul(&mut self) {
        self.agent.start().await.unwrap();
        self.until_consul_answers("agent/connect/ca/leaf/warm-up").await;
    }

    /// Has the agent, from its next start, take any number of connections. The blocking queries of a service that was
    /// killed count until they time out, and some tests kill it a hundred times in that time.
    pub fn allow_many_kills(&mut self) {
        self.agent.config["limits"]["http_max_conns_per_client"] = 0.into();
    }

    /// A leader is elected a moment before its CA and its ACLs are set up.
    async fn until_consul_answers(&self, path: &str) {
        let url = format!("http://{}/v1/{path}", self.consul.address);
        let get = async || crate::http(reqwest::Method::GET, &url, &self.consul.token, String::new()).await;
        until(path, async || matches!(get().await, Ok((200, _)))).await;
    }

    /// With a Consul that denies by default. The test's own client has the management token.
    pub async fn with_acls() -> Self {
        let mut world = Self::new().await;
        world.start_with_acls().await;
        world
    }

    pub async fn start_with_acls(&mut self) {
        self.consul.token = "0f0e0d0c-0b0a-4908-8706-050403020100".into();
        self.agent.config["primary_datacenter"] = "dc1".into();
        let management = if self.consul_is_older([1, 11, 0]) { "master" } else { "initial_management" };
        let tokens = json!({management: self.consul.token, "agent": self.consul.token});
        self.agent.config["acl"] = json!({"enabled": true, "default_policy": "deny", "tokens": tokens});
        self.agent.start().await.unwrap();
        self.until_consul_answers("acl/policies").await;
        self.until_consul_answers("agent/connect/ca/leaf/warm-up").await;
    }

    /// Whether the agent's program, which `PILLION_CONSUL` can name, is older than `version`.
    pub fn consul_is_older(&self, version: [u64; 3]) -> bool {
        self.agent.version().unwrap() < version
    }

    /// Another agent, not yet started, that is a client of the first.
    pub fn client_agent(&self) -> ConsulAgent {
        let mut agent = ConsulAgent::new(&self.agent.program, self.directory()).unwrap();
        let name = format!("client-{}", agent.address().port());
        agent.config["data_dir"] = self.path(&name).to_str().into();
        agent.config["node_name"] = name.into();
        agent.config["retry_join"] = json!([self.agent.gossip_address()]);
        agent.config["retry_interval"] = "100ms".into();
        agent
    }

    /// Has the agent, from its next start, also serve HTTPS, and gRPC over TLS, with `agent.pem` from `ca.pem`.
    pub fn serve_https(&mut self) -> (Authority, Port) {
        let (ca, port) = (Authority::new(&self.path("ca.pem")), Port::reserve().unwrap());
        ca.issue(&self.path("agent"), "127.0.0.1", 2100);
        ca.issue(&self.path("client"), "client.test", 2100);
        self.agent.config["ports"]["https"] = port.number.into();
        if !self.consul_is_older([1, 14, 0]) {
            // From this version `ports.grpc` is always plain text, so its number moves to the port for TLS.
            self.agent.config["ports"]["grpc_tls"] = self.agent.grpc_address().port().into();
            self.agent.config["ports"]["grpc"] = json!(-1);
        }
        let has_tls_block = !self.consul_is_older([1, 12, 0]);
        for (setting, file) in [("ca_file", "ca.pem"), ("cert_file", "agent.pem"), ("key_file", "agent.key")] {
            let path = self.path(file);
            let block = if has_tls_block { &mut self.agent.config["tls"]["defaults"] } else { &mut self.agent.config };
            block[setting] = path.to_str().into();
        }
        (ca, port)
    }

    /// `pillion serve bootstrap ARGUMENTS`, as an init container would run it. White space separates the arguments.
    pub fn hook(&self, arguments: &str) -> Command {
        let mut command = pillion();
        command.args(["serve", "bootstrap"]).args(arguments.split_whitespace());
        command.env("CONSUL_HTTP_ADDR", self.consul.address.to_string()).current_dir(self.directory());
        command
    }

    pub async fn once(&self, arguments: &str) -> Run {
        run(self.hook(&format!("once {arguments}")), b"").await
    }

    /// Consul's own command.
    pub fn consul_command(&self, arguments: &str) -> Command {
        let mut command = pillion_local::command(&self.agent.program);
        command.args(arguments.split_whitespace()).current_dir(self.directory());
        command.env("CONSUL_HTTP_ADDR", self.consul.address.to_string()).env("CHECKPOINT_DISABLE", "1");
        command
    }

    /// `consul connect envoy -bootstrap`, without the deprecated tags that pillion never writes for xDS v3.
    pub fn consul_bootstrap(&self, flags: &str) -> Command {
        let omit = if self.xds() == "v3" { "-omit-deprecated-tags" } else { "" };
        self.consul_command(&format!("connect envoy -bootstrap {omit} {flags}"))
    }

    /// The version of xDS that the agent speaks.
    pub fn xds(&self) -> &'static str {
        if self.consul_is_older([1, 10, 0]) { "v2" } else { "v3" }
    }

    /// The Envoy versions that the running agent supports, newest first.
    pub async fn envoy_versions(&self) -> Vec<String> {
        serde_json::from_value(self.consul.get("agent/self").await["xDS"]["SupportedProxies"]["envoy"].take()).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        pillion_sys::files::replace(&self.path(name), contents.as_ref()).unwrap();
    }

    /// Makes a Consul token with these rules, and writes it to the secret `name`.
    pub async fn token(&self, name: &str, rules: &str) -> Value {
        let policy = json!({"Name": pillion_sys::sha256(format!("{name}{rules}").as_bytes()), "Rules": rules});
        let policy = self.consul.put("acl/policy", &policy).await;
        let token = self.consul.put("acl/token", &json!({"Policies": [{"ID": policy["ID"]}]})).await;
        self.write(&format!("secrets/{name}"), format!("{}\n", token["SecretID"].as_str().unwrap()));
        token
    }

    /// Makes a Consul token with only the identity of the service `name`, and writes it to the secret `name`.
    pub async fn service_identity(&self, name: &str) -> Value {
        let token = self.consul.put("acl/token", &json!({"ServiceIdentities": [{"ServiceName": name}]})).await;
        self.write(&format!("secrets/{name}"), token["SecretID"].as_str().unwrap());
        token
    }

    /// Gives the service `name` a new token in its secret, and revokes the `old` one at once.
    pub async fn rotate(&self, name: &str, old: &Value) -> Value {
        let new = self.service_identity(name).await;
        self.revoke(old).await;
        new
    }

    pub async fn revoke(&self, token: &Value) {
        self.consul.delete(&format!("acl/token/{}", token["AccessorID"].as_str().unwrap())).await;
    }

    /// Has the agent, from its next start, be a server that remembers its state.
    pub fn keep_consuls_data(&mut self) {
        let data = self.path("consul-data");
        let more = json!({"data_dir": data, "server": true, "bootstrap_expect": 1, "connect": {"enabled": true}, "performance": {"raft_multiplier": 1}});
        self.agent.config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }

    pub fn directory(&self) -> &Path {
        self.scratch.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    /// A service for the node `n1`, not yet started. `name` names its log.
    pub fn service(&self, name: &str, arguments: &[&str]) -> Service {
        let (service, login) =
            (Service::new(name, arguments, self.directory()), users::login(self.directory(), arguments));
        login
            .into_iter()
            .fold(service, |service, (variable, value)| service.with(variable, value))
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

    /// A copy of NATS's store, as a snapshot of its disk would take it.
    pub async fn copy_nats(&mut self) -> PathBuf {
        let (copy, store) = (self.path(&format!("copy-{:016x}", fastrand::u64(..))), self.nats.store());
        let server = self.nats.process.as_mut().unwrap();
        server.signal(Signal::STOP);
        let threads = std::fs::read_dir(format!("/proc/{}/task", server.id())).unwrap();
        for stat in threads.flatten().map(|thread| thread.path().join("stat")) {
            until("NATS to freeze", async || std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") T ")))
                .await;
        }
        copy_tree(&store, &copy);
        server.signal(Signal::CONT);
        copy
    }

    /// SIGKILLs NATS, and starts it again on a copy of its store.
    pub async fn rewind_nats(&mut self, copy: &Path) {
        self.nats.process = None;
        std::fs::remove_dir_all(self.nats.store()).unwrap();
        copy_tree(copy, &self.nats.store());
        self.restart_nats().await;
    }

    /// Like [`Self::rewind_nats`] for some streams only, as a power cut takes more of one than of another.
    pub async fn rewind_streams(&mut self, copy: &Path, streams: &[&str]) {
        self.stop_nats().await;
        for stream in streams.iter().map(|name| Path::new("jetstream/$G/streams").join(name)) {
            std::fs::remove_dir_all(self.nats.store().join(&stream)).unwrap();
            copy_tree(&copy.join(&stream), &self.nats.store().join(&stream));
        }
        self.restart_nats().await;
    }

    async fn stop_nats(&mut self) {
        if let Some(mut server) = self.nats.process.take() {
            server.stop().await;
        }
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

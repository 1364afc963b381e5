//! Runs nats-server and a Consul dev agent, on loopback only.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Port, Process, command, provision};

async fn response_contains(address: SocketAddr, path: &str, words: &str) -> bool {
    let exchange = async {
        let mut socket = TcpStream::connect(address).await?;
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut response = String::new();
        socket.read_to_string(&mut response).await.map(|_| response)
    };
    exchange.await.is_ok_and(|response| response.contains(words))
}

pub struct NatsServer {
    pub process: Option<Process>,
    /// The next start adds these arguments and this configuration.
    pub arguments: Vec<String>,
    pub config: String,
    /// Its JetStream has this domain, unless that is empty.
    pub domain: String,
    /// Its URL has this before the address, as in `USER:PASSWORD@`.
    pub login: String,
    program: PathBuf,
    directory: PathBuf,
    client: Port,
    monitor: Port,
}

impl NatsServer {
    /// Reserves its ports. It is not started yet.
    pub fn new(program: &Path, directory: &Path) -> anyhow::Result<Self> {
        let (client, monitor) = (Port::reserve()?, Port::reserve()?);
        Ok(Self {
            process: None,
            arguments: Vec::new(),
            config: String::new(),
            domain: String::new(),
            login: String::new(),
            program: program.into(),
            directory: directory.into(),
            client,
            monitor,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.client.address()
    }

    pub fn url(&self) -> String {
        format!("nats://{}{}", self.login, self.address())
    }

    pub fn monitor_address(&self) -> SocketAddr {
        self.monitor.address()
    }

    pub fn store(&self) -> PathBuf {
        self.directory.join(format!("nats-{}", self.client.number))
    }

    /// Writes the file that a start or a SIGHUP reads. The store is named in it, since a reload forgets the flags.
    pub fn write_config(&self) -> std::io::Result<PathBuf> {
        let file = self.store().with_extension("conf");
        let store = json!(self.store().to_string_lossy());
        let domain = json!(self.domain);
        std::fs::write(&file, format!("jetstream {{ store_dir: {store}, domain: {domain} }}\n{}\n", self.config))?;
        Ok(file)
    }

    /// Starts it, after killing it if it runs. It is not waited for.
    pub fn launch(&mut self) -> anyhow::Result<&mut Process> {
        self.process = None;
        let mut server = command(&self.program);
        server.args(["--addr", "127.0.0.1", "--config"]).arg(self.write_config()?);
        server
            .args(["--port", &self.client.number.to_string(), "--http_port", &self.monitor.number.to_string()])
            .args(&self.arguments);
        Ok(self.process.insert(Process::start("nats", server, &self.directory)?))
    }

    pub async fn start(&mut self) -> anyhow::Result<()> {
        let monitor = self.monitor.address();
        self.launch()?.wait_until(async || response_contains(monitor, "/healthz", "200 OK").await).await
    }
}

pub struct ConsulAgent {
    pub process: Option<Process>,
    /// The next start uses this configuration and this program.
    pub config: Value,
    pub program: PathBuf,
    directory: PathBuf,
    /// The ports are for HTTP, gRPC, gossip and RPC between servers.
    ports: [Port; 4],
}

impl ConsulAgent {
    /// Reserves its ports. It is not started yet.
    pub fn new(program: &Path, directory: &Path) -> anyhow::Result<Self> {
        let ports = [Port::reserve()?, Port::reserve()?, Port::reserve()?, Port::reserve()?];
        let [http, grpc, serf_lan, server] = ports.each_ref().map(|port| port.number);
        let config = json!({
            "node_name": "dev",
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "ports": {"http": http, "grpc": grpc, "serf_lan": serf_lan, "server": server, "serf_wan": -1, "dns": -1},
            "disable_update_check": true,
            "log_level": "info",
        });
        Ok(Self { process: None, config, program: program.into(), directory: directory.into(), ports })
    }

    pub fn address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    pub fn grpc_address(&self) -> SocketAddr {
        self.ports[1].address()
    }

    pub fn gossip_address(&self) -> SocketAddr {
        self.ports[2].address()
    }

    /// Asks the program for its version.
    pub fn version(&self) -> anyhow::Result<[u64; 3]> {
        provision::version_of(&self.program)
            .with_context(|| format!("`{} --version` does not run, or gives no version", self.program.display()))
    }

    /// Starts it, after killing it if it runs. It is not waited for. With no `data_dir` it is a dev
    /// agent, which remembers nothing.
    pub fn launch(&mut self) -> anyhow::Result<&mut Process> {
        self.process = None;
        let file = self.directory.join(format!("consul-{}.json", self.ports[0].number));
        let mut config = self.config.clone();
        // From 1.14 a server opens port 8503 unless it is told not to. Older versions refuse the key.
        if self.version()? >= [1, 14, 0] && config["ports"]["grpc_tls"].is_null() {
            config["ports"]["grpc_tls"] = json!(-1);
        }
        std::fs::write(&file, config.to_string())?;
        let mut agent = command(&self.program);
        agent.arg("agent").args(self.config["data_dir"].is_null().then_some("-dev"));
        agent.arg("-config-file").arg(file).env("CHECKPOINT_DISABLE", "1");
        Ok(self.process.insert(Process::start("consul", agent, &self.directory)?))
    }

    /// Starts it, and waits for its cluster to have a leader.
    pub async fn start(&mut self) -> anyhow::Result<()> {
        self.start_until("\"127.0.0.1:").await
    }

    /// Starts it, and waits only for its HTTP API.
    pub async fn start_alone(&mut self) -> anyhow::Result<()> {
        self.start_until("HTTP/1.").await
    }

    async fn start_until(&mut self, words: &str) -> anyhow::Result<()> {
        let address = self.address();
        self.launch()?.wait_until(async || response_contains(address, "/v1/status/leader", words).await).await
    }
}

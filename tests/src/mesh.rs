//! A real mesh: Envoys that the world's Consul drives, an application to put behind them, and requests to send.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_local::provision::ENVOY;
use pillion_local::{Process, XdsTranslator};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::{PATIENCE, World, eventually, program, until};

/// A listener that is still warming takes a connection and does not answer it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Mesh {
    agent: SocketAddr,
    /// Consul serves delta xDS v3, which is all that the Envoy in use speaks, only from 1.10.
    translator: Option<XdsTranslator>,
    envoy: PathBuf,
    directory: PathBuf,
}

impl Mesh {
    /// The agent need not run yet. If it is older than 1.10, its gRPC port must not use TLS.
    pub async fn on(world: &World) -> Self {
        let agent = world.agent.grpc_address();
        let translator =
            if world.consul_is_older([1, 10, 0]) { Some(XdsTranslator::start(agent).await.unwrap()) } else { None };
        Self { agent, translator, envoy: program(&ENVOY), directory: world.directory().into() }
    }

    /// Where Envoy gets its configuration. Give it to pillion as `CONSUL_GRPC_ADDR`.
    pub fn grpc_address(&self) -> SocketAddr {
        self.translator.as_ref().map_or(self.agent, XdsTranslator::address)
    }

    /// Starts a real Envoy, which logs to `envoy-<name>.log`. It does not wait for Envoy's listeners.
    pub fn envoy(&self, name: &str, bootstrap: impl AsRef<Path>) -> Process {
        let mut envoy = pillion_local::command(&self.envoy);
        envoy.args(["--disable-hot-restart", "--concurrency", "1", "--config-path"]).arg(bootstrap.as_ref());
        Process::start(&format!("envoy-{name}"), envoy, &self.directory).unwrap()
    }
}

/// Answers every HTTP request with one text, on a loopback port.
pub struct Application {
    pub port: u16,
    _server: AbortOnDropHandle<()>,
}

impl Application {
    pub async fn start(text: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let response = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len());
        let server = tokio::spawn(async move {
            // Envoy may leave a connection idle, which must not hold up the others.
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(answer(socket, response.clone()));
            }
        });
        Self { port, _server: AbortOnDropHandle::new(server) }
    }
}

async fn answer(socket: TcpStream, response: String) -> std::io::Result<()> {
    let (mut socket, mut head) = (BufReader::new(socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        if socket.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    socket.write_all(response.as_bytes()).await
}

#[derive(Debug, PartialEq)]
pub enum RequestError {
    /// The connection was refused, or was closed without an answer.
    Connection(String),
    /// The status was not 200. The text is the body.
    Status(u16, String),
    TimedOut,
}

/// Sends one GET to a loopback port, and gives the body. Its connection is new, so the intentions are checked anew.
pub async fn request(port: u16, host: Option<&str>) -> Result<String, RequestError> {
    request_within(REQUEST_TIMEOUT, port, host).await
}

async fn request_within(limit: Duration, port: u16, host: Option<&str>) -> Result<String, RequestError> {
    pillion_tls::install_provider();
    let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(limit).build().unwrap();
    let mut get = client.get(format!("http://127.0.0.1:{port}/"));
    if let Some(host) = host {
        get = get.header("Host", host);
    }
    let exchange = async {
        let response = get.send().await?;
        Ok::<_, reqwest::Error>((response.status().as_u16(), response.text().await?))
    };
    match exchange.await {
        Ok((200, body)) => Ok(body),
        Ok((status, body)) => Err(RequestError::Status(status, body)),
        Err(error) if error.is_timeout() => Err(RequestError::TimedOut),
        Err(error) => Err(RequestError::Connection(format!("{error:?}"))),
    }
}

/// Waits until a request is answered, and gives the body.
pub async fn until_answered(port: u16, host: Option<&str>) -> String {
    eventually("an answer through the mesh", async || request(port, host).await).await
}

/// Waits until a request is turned away. A timeout does not count, since a busy machine can cause one.
pub async fn until_refused(port: u16, host: Option<&str>) {
    eventually("the mesh to refuse a request", async || match request(port, host).await {
        Err(RequestError::Connection(_) | RequestError::Status(..)) => Ok(()),
        other => Err(other),
    })
    .await;
}

/// Steady requests to one port, each on a new connection.
pub struct Traffic {
    outcomes: Arc<Mutex<Vec<Option<RequestError>>>>,
    _sender: AbortOnDropHandle<()>,
}

impl Traffic {
    /// Starts once a first request has been answered.
    pub async fn to(port: u16) -> Self {
        until_answered(port, None).await;
        let outcomes = Arc::<Mutex<Vec<_>>>::default();
        let noted = outcomes.clone();
        let sender = tokio::spawn(async move {
            loop {
                let failure = request_within(PATIENCE, port, None).await.err();
                noted.lock().push(failure);
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        });
        Self { outcomes, _sender: AbortOnDropHandle::new(sender) }
    }

    pub async fn let_some_go_by(&self) {
        let so_far = self.outcomes.lock().len();
        until("more requests", async || self.outcomes.lock().len() >= so_far + 20).await;
    }

    /// Lets some more go by, and gives how many were sent and those that failed.
    pub async fn stop(self) -> (usize, Vec<RequestError>) {
        self.let_some_go_by().await;
        let all = std::mem::take(&mut *self.outcomes.lock());
        (all.len(), all.into_iter().flatten().collect())
    }

    pub async fn assert_none_failed(self) {
        let (sent, failed) = self.stop().await;
        assert!(failed.is_empty(), "{} of {sent} requests failed, the first with {:?}", failed.len(), failed[0]);
    }
}

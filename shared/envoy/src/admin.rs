//! A client for the admin interface of an Envoy on this machine.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::{Client, Method};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Admin {
    address_file: PathBuf,
}

impl Admin {
    /// `address_file` is Envoy's `--admin-address-path`. It holds `IP:PORT` or a socket's path, once Envoy listens.
    pub fn new(address_file: PathBuf) -> Self {
        Self { address_file }
    }

    /// Returns Envoy's own word for its state, which is `LIVE` once its listeners take connections.
    pub async fn state(&self) -> io::Result<String> {
        Ok(self.call(Method::GET, "/ready").await?.trim().into())
    }

    /// Has Envoy close each HTTP connection after its next response. It still takes new connections, since callers
    /// take a moment to learn that it has left.
    pub async fn start_draining(&self) -> io::Result<()> {
        self.call(Method::POST, "/healthcheck/fail").await.map(drop)
    }

    pub async fn has_open_connections(&self) -> io::Result<bool> {
        let stats = self.call(Method::GET, "/stats?filter=downstream_cx_active").await?;
        let is_of_a_listener = |line: &&str| line.starts_with("listener.") && !line.starts_with("listener.admin.");
        Ok(stats.lines().filter(is_of_a_listener).any(|line| !line.ends_with(": 0")))
    }

    async fn call(&self, method: Method, path: &str) -> io::Result<String> {
        let address = pillion_sys::text::read(&self.address_file)?;
        pillion_tls::install_provider();
        let builder = Client::builder().tls_certs_only([]).no_proxy().timeout(TIMEOUT);
        let (builder, host) = match address.parse::<SocketAddr>() {
            Ok(_) => (builder, address.as_str()),
            Err(_) => (builder.unix_socket(address.as_str()), "envoy"),
        };
        let exchange =
            async { builder.build()?.request(method, format!("http://{host}{path}")).send().await?.text().await };
        exchange.await.map_err(io::Error::other)
    }
}

//! The flags that say where the agent is and how to talk to it. They use the `consul` command's own variables.

use std::path::PathBuf;

use pillion_schemas::Invalid;
use pillion_schemas::kinds::{Tenancy, TenancyName};
use pillion_sys::{boolean, optional_path};
use pillion_tls::{Product, TlsSettings};

/// The token itself (`CONSUL_HTTP_TOKEN`) and `CONSUL_HTTP_AUTH` have no flag, since other users can see arguments.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Consul")]
pub struct ConsulArgs {
    /// The agent's HTTP API: HOST:PORT, https://HOST:PORT or unix:///PATH
    #[arg(
        long,
        env = "CONSUL_HTTP_ADDR",
        value_name = "ADDR",
        default_value = "127.0.0.1:8500",
        hide_env_values = true
    )]
    pub(crate) http_addr: String,
    /// File that holds the ACL token; it wins over CONSUL_HTTP_TOKEN, and is read at each use
    #[arg(long, env = "CONSUL_HTTP_TOKEN_FILE", value_name = "FILE", hide_env_values = true, value_parser = optional_path)]
    pub token_file: Option<PathBuf>,
    /// Use HTTPS for an address that has no scheme
    #[arg(long, env = "CONSUL_HTTP_SSL", value_name = "BOOL", value_parser = boolean)]
    pub(crate) http_ssl: Option<bool>,
    /// Check the agent's certificate [default: true]
    #[arg(long, env = "CONSUL_HTTP_SSL_VERIFY", value_name = "BOOL", value_parser = boolean_or_true)]
    pub(crate) http_ssl_verify: Option<bool>,
    /// CA that signed the agent's certificate [default: the system's]
    #[arg(long, env = "CONSUL_CACERT", value_name = "FILE", value_parser = optional_path)]
    pub ca_file: Option<PathBuf>,
    /// Directory of such CAs
    #[arg(long, env = "CONSUL_CAPATH", value_name = "DIR", value_parser = optional_path)]
    pub ca_path: Option<PathBuf>,
    /// Client certificate
    #[arg(long, env = "CONSUL_CLIENT_CERT", value_name = "FILE", value_parser = optional_path)]
    pub client_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, env = "CONSUL_CLIENT_KEY", value_name = "FILE", hide_env_values = true, value_parser = optional_path)]
    pub client_key: Option<PathBuf>,
    /// The name to expect in the agent's certificate
    #[arg(long, env = "CONSUL_TLS_SERVER_NAME", value_name = "NAME")]
    pub(crate) tls_server_name: Option<String>,
}

/// These flags are apart from the rest, since only programs that read or write services and entries take them.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Consul")]
pub struct TenancyArgs {
    /// The Consul Enterprise namespace of whatever names none [default: the token's]
    #[arg(long, env = "CONSUL_NAMESPACE", value_name = "NAME", value_parser = tenancy_name)]
    namespace: Option<String>,
    /// The Consul Enterprise admin partition of whatever names none [default: the token's]
    #[arg(long, env = "CONSUL_PARTITION", value_name = "NAME", value_parser = tenancy_name)]
    partition: Option<String>,
}

impl TenancyArgs {
    pub fn tenancy(&self) -> Tenancy {
        Tenancy::new(self.partition.as_deref(), self.namespace.as_deref())
    }
}

/// Unlike a name in a spec, a variable may be empty.
pub fn tenancy_name(text: &str) -> Result<String, Invalid> {
    if !text.is_empty() {
        text.parse::<TenancyName>()?;
    }
    Ok(text.into())
}

fn boolean_or_true(text: &str) -> Result<bool, &'static str> {
    if text.is_empty() { Ok(true) } else { boolean(text) }
}

/// An endpoint describes the agent's HTTP API, for handing on to another program.
#[derive(Clone, Default)]
pub struct Endpoint {
    /// If there is a unix socket, the host and the port mean nothing.
    pub socket: Option<PathBuf>,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    /// These settings are present if the agent speaks HTTPS.
    pub tls: Option<TlsSettings>,
    pub tenancy: Tenancy,
}

impl Endpoint {
    /// Returns `HOST:PORT`.
    pub fn authority(&self) -> String {
        if self.host.contains(':') {
            format!("[{}]:{}", self.host, self.port)
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

impl ConsulArgs {
    pub(crate) fn without_empty_values(mut self) -> Self {
        for path in
            [&mut self.token_file, &mut self.ca_file, &mut self.ca_path, &mut self.client_cert, &mut self.client_key]
        {
            path.take_if(|path| path.as_os_str().is_empty());
        }
        self.tls_server_name.take_if(|name| name.is_empty());
        self
    }

    pub(crate) fn tls(&self) -> TlsSettings {
        let Self { ca_file, ca_path, client_cert, client_key, tls_server_name: server_name, .. } = self.clone();
        let verify = self.http_ssl_verify.unwrap_or(true);
        TlsSettings { product: Product::Consul, verify, ca_file, ca_path, client_cert, client_key, server_name }
    }
}

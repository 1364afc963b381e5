//! The flags that services share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, FromArgMatches};
use pillion_bus::NatsArgs;
use pillion_schemas::Segment;
use pillion_sys::{LogArgs, UsageError, listen_address, period};

/// Reads the command line of a service's own program, which has the service's flags and those for NATS.
pub fn parse_program<A: clap::Args>(name: &'static str, about: &'static str) -> (NatsArgs, A) {
    let command = NatsArgs::augment_args(A::augment_args(clap::Command::new(name).version(env!("CARGO_PKG_VERSION"))));
    let matches = command.about(about).get_matches();
    let parsed = NatsArgs::from_arg_matches(&matches).and_then(|nats| Ok((nats, A::from_arg_matches(&matches)?)));
    parsed.unwrap_or_else(|error| error.exit())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Service")]
pub struct ServiceArgs {
    /// Directory of the secrets that specs may name, one to a file
    #[arg(long, env = "PILLION_SECRETS_DIR", value_name = "DIR")]
    pub(crate) secrets_dir: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:9100
    #[arg(long, env = "PILLION_HTTP", value_name = "ADDR", value_parser = listen_address)]
    pub(crate) http: Option<SocketAddr>,
    /// How often each resource is compared with the world when nothing has changed
    #[arg(long, env = "PILLION_RESYNC", value_name = "DURATION", default_value = "1m", value_parser = period)]
    pub(crate) resync: Duration,
    #[command(flatten)]
    pub(crate) log: LogArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Node")]
pub struct NodeArgs {
    /// This node's name [default: the host name's first label, in lower case]
    #[arg(long, env = "PILLION_NODE", value_name = "NAME")]
    node: Option<Segment>,
    /// Where accepted specs are kept [default: /var/lib/pillion as root, else ~/.local/state/pillion]
    #[arg(long, env = "PILLION_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl NodeArgs {
    pub fn name(&self) -> anyhow::Result<Segment> {
        if let Some(node) = &self.node {
            return Ok(node.clone());
        }
        let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let label = host.split('.').next().unwrap_or_default();
        label
            .parse()
            .map_err(|e| UsageError(format!("the host name will not do as a node's name: {e}; set --node")).into())
    }

    /// Names the directory of one service. Each has its own, so a node's services can share one setting.
    pub fn directory_of(&self, service: &str) -> anyhow::Result<PathBuf> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let root = self.state_dir.clone().or_else(|| {
            if rustix::process::geteuid().is_root() {
                return Some("/var/lib/pillion".into());
            }
            Some(variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))?.join("pillion"))
        });
        let root = root.ok_or_else(|| UsageError("there is no home directory; set --state-dir".into()))?;
        Ok(std::path::absolute(root)?.join(service))
    }
}

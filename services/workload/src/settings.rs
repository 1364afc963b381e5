//! The runner's own flags.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use ipnet::Ipv4Net;
use pillion_consul::GrpcArgs;
use pillion_runtime::NodeArgs;
use pillion_schemas::kinds::workload::Driver;

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// A driver that workloads may use: docker or exec. Whoever may publish a workload can then run code on this node
    #[arg(long, env = "PILLION_DRIVER", value_name = "NAME", value_delimiter = ',', required = true, value_parser = driver)]
    pub(crate) driver: Vec<Driver>,
    /// The ports to choose from
    #[arg(long, env = "PILLION_DYNAMIC_PORTS", value_name = "FIRST-LAST", default_value = "20000-32000", value_parser = range)]
    pub(crate) dynamic_ports: RangeInclusive<u16>,
    /// The --root of this node's CSI service. Nothing outside it is given to a task as a volume [default: as there]
    #[arg(long, env = "PILLION_VOLUME_ROOT", value_name = "DIR")]
    volume_root: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) grpc: GrpcArgs,
    #[command(flatten)]
    pub(crate) docker: DockerArgs,
    #[command(flatten)]
    pub(crate) exec: ExecArgs,
    #[command(flatten)]
    pub(crate) network: NetworkArgs,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The docker driver")]
pub(crate) struct DockerArgs {
    /// The engine's socket
    #[arg(long, env = "DOCKER_HOST", value_name = "unix:///PATH", default_value = "unix:///var/run/docker.sock", value_parser = socket)]
    pub(crate) docker_host: String,
    /// The directory of Docker's config.json, for credentials [default: ~/.docker]
    #[arg(long, env = "DOCKER_CONFIG", value_name = "DIR")]
    pub(crate) docker_config: Option<PathBuf>,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The exec driver")]
pub(crate) struct ExecArgs {
    /// runc 1.0 or newer
    #[arg(long, env = "PILLION_RUNC", value_name = "PROGRAM", default_value = "runc")]
    pub(crate) runc: PathBuf,
    /// More of the host's files for tasks to read, beside /usr, /bin, /sbin and /lib. It can be repeated
    #[arg(long, env = "PILLION_EXEC_PATH", value_name = "PATH", value_delimiter = ',', value_parser = absolute)]
    pub(crate) exec_path: Vec<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Networks")]
pub(crate) struct NetworkArgs {
    /// The directories of the CNI plugins
    #[arg(
        long,
        env = "CNI_PATH",
        value_name = "DIR:DIR",
        value_delimiter = ':',
        default_value = "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni"
    )]
    pub(crate) cni_path: Vec<PathBuf>,
    /// The directory of the configurations that `cni/NAME` names
    #[arg(long, env = "PILLION_CNI_CONFIG_DIR", value_name = "DIR", default_value = "/opt/cni/config")]
    pub(crate) cni_config_dir: PathBuf,
    /// The interface of `bridge` networks
    #[arg(long, env = "PILLION_BRIDGE", value_name = "NAME", default_value = "pillion", value_parser = interface)]
    pub(crate) bridge: String,
    /// Their addresses
    #[arg(long, env = "PILLION_BRIDGE_SUBNET", value_name = "CIDR", default_value = "172.26.80.0/20")]
    pub(crate) bridge_subnet: Ipv4Net,
    /// The host's resolver
    #[arg(long, env = "PILLION_RESOLV_CONF", value_name = "FILE", default_value = "/etc/resolv.conf")]
    pub(crate) resolv_conf: PathBuf,
    /// The servers behind it, if it is a stub on loopback
    #[arg(
        long,
        env = "PILLION_UPSTREAM_RESOLV_CONF",
        value_name = "FILE",
        default_value = "/run/systemd/resolve/resolv.conf"
    )]
    pub(crate) upstream_resolv_conf: PathBuf,
}

impl Settings {
    pub(crate) fn volume_root(&self, node: &NodeArgs) -> anyhow::Result<PathBuf> {
        let Some(given) = &self.volume_root else { return Ok(node.directory_of("csi-node")?.join("volumes")) };
        Ok(std::path::absolute(given)?)
    }
}

fn driver(text: &str) -> Result<Driver, &'static str> {
    let all = [Driver::Docker, Driver::Exec];
    all.into_iter().find(|driver| driver.to_string() == text).ok_or("expected docker or exec")
}

fn range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range = text.split_once('-').and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
    range.filter(|range| *range.start() > 0 && !range.is_empty()).ok_or("expected FIRST-LAST, as in 20000-32000")
}

fn socket(text: &str) -> Result<String, &'static str> {
    let problem = "expected unix:///PATH: tasks share files with the runner, so the engine must be local";
    text.strip_prefix("unix://").map(Into::into).ok_or(problem)
}

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    if path.is_absolute() && path.parent().is_some() { Ok(path) } else { Err("expected an absolute path other than /") }
}

fn interface(text: &str) -> Result<String, &'static str> {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
    (is_plain && text.len() <= 15).then(|| text.into()).ok_or("expected up to 15 letters, digits, `_` and `-`")
}

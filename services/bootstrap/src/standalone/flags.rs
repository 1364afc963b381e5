//! The flags that `once` and `run` share. Those of `consul connect envoy` keep their names and meanings.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgAction::Set;
use pillion_consul::{ConsulArgs, GrpcArgs, TenancyArgs};
use pillion_envoy::bootstrap::Options;
use pillion_schemas::decode;
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::{Bind, ProxySpec, Xds, XdsAddress};

use super::gateway::GatewayArgs;
use super::login::LoginArgs;
use crate::output::OutputArgs;

#[derive(clap::Args)]
pub(super) struct JobFlags {
    /// What to register: Consul's service definitions, in HCL or JSON, a directory of them, or a proxy resource; - is standard input
    #[arg(value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// What a FILE would hold, for a container with no shell to write one
    #[arg(long, env = "PILLION_DEFINITION", value_name = "TEXT", hide_env_values = true)]
    pub(super) definition: Option<String>,
    /// Write the bootstrap here [default: `once` prints it, and `run` keeps it in TMPDIR]
    #[arg(long, env = "PILLION_OUTPUT_FILE", value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
    #[command(flatten)]
    pub(super) owner: OutputArgs,
    /// Also copy this program into DIR, for a stop hook
    #[arg(long, env = "PILLION_INSTALL", value_name = "DIR")]
    pub(super) install: Option<PathBuf>,
    /// How long to go on trying; 0 tries once
    #[arg(long, env = "PILLION_TIMEOUT", value_name = "DURATION", default_value = "1m", value_parser = pillion_sys::span)]
    pub(super) timeout: Duration,
    /// The proxy to write a bootstrap for [default: the one in the files]
    #[arg(long, env = "CONNECT_PROXY_ID", value_name = "ID", value_parser = name)]
    pub(super) proxy_id: Option<OptionalName>,
    /// Or the id of the service whose one sidecar it is
    #[arg(long, env = "CONNECT_SIDECAR_FOR", value_name = "ID", value_parser = name)]
    pub(super) sidecar_for: Option<OptionalName>,
    /// Say on standard error what each step has found
    #[arg(long, env = "PILLION_ENABLE_CONFIG_GEN_LOGGING", value_parser = pillion_sys::boolean, action = Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL")]
    pub(super) enable_config_gen_logging: bool,
    #[command(flatten)]
    pub(super) gateway: GatewayArgs,
    #[command(flatten)]
    pub(super) envoy: EnvoyArgs,
    #[command(flatten)]
    pub(super) login: LoginArgs,
    #[command(flatten)]
    pub(super) consul: ConsulArgs,
    #[command(flatten)]
    pub(super) tenancy: TenancyArgs,
    #[command(flatten)]
    pub(super) grpc: GrpcArgs,
}

/// A name whose empty value counts as none, as it does for Consul.
#[derive(Clone)]
pub(super) struct OptionalName(pub(super) Option<ConsulName>);

fn name(text: &str) -> Result<OptionalName, pillion_schemas::Invalid> {
    Ok(OptionalName(if text.is_empty() { None } else { Some(text.parse()?) }))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Envoy")]
pub(super) struct EnvoyArgs {
    /// Where its admin interface listens [default: 127.0.0.1:19000]
    #[arg(long, env = "PILLION_ADMIN_BIND", value_name = "IP:PORT")]
    admin_bind: Option<Bind>,
    /// Where it logs requests to that interface [default: /dev/null]
    #[arg(long, env = "PILLION_ADMIN_ACCESS_LOG_PATH", value_name = "FILE")]
    admin_access_log_path: Option<String>,
    /// Serve /ready on this port
    #[arg(long, env = "PILLION_ENVOY_READY_BIND_PORT", value_name = "PORT")]
    envoy_ready_bind_port: Option<u16>,
    /// And on this address
    #[arg(long, env = "PILLION_ENVOY_READY_BIND_ADDRESS", value_name = "IP", default_value = "127.0.0.1")]
    envoy_ready_bind_address: IpAddr,
    /// The path that envoy_prometheus_bind_addr serves [default: /metrics]
    #[arg(long, env = "PILLION_PROMETHEUS_SCRAPE_PATH", value_name = "PATH")]
    prometheus_scrape_path: Option<String>,
    /// Pass scrapes to a program on this port, which merges metrics
    #[arg(long, env = "PILLION_PROMETHEUS_BACKEND_PORT", value_name = "PORT")]
    prometheus_backend_port: Option<u16>,
    /// The Consul node that the proxy is on; it is then read from the catalog
    #[arg(long, env = "PILLION_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// Its version, for xDS v2 [default: the newest that the agent supports]
    #[arg(long, env = "PILLION_ENVOY_VERSION", value_name = "VERSION")]
    envoy_version: Option<String>,
    /// v2 or v3 [default: what the agent speaks]
    #[arg(long, env = "PILLION_XDS", value_name = "VERSION", value_parser = |text: &str| decode::typed::<Xds>(&text.into()))]
    xds: Option<Xds>,
    /// Where this program reaches the gRPC port, if Envoy sees it elsewhere [default: --grpc-addr]
    #[arg(long, env = "PILLION_PROBE_ADDR", value_name = "ADDR")]
    probe_addr: Option<XdsAddress>,
    /// Ignore the envoy_* keys in the proxy's Config and in proxy-defaults
    #[arg(long, env = "PILLION_NO_CENTRAL_CONFIG", value_parser = pillion_sys::boolean, action = Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", hide_possible_values = true, hide_default_value = true, value_name = "BOOL")]
    no_central_config: bool,
    /// What is always done, taken so that a command line can stay as it is.
    #[arg(long, hide = true, alias = "ignore-envoy-compatibility", num_args = 0..=1, require_equals = true, value_parser = ["true"])]
    omit_deprecated_tags: Option<String>,
}

impl EnvoyArgs {
    /// Flags win over a resource file.
    pub(super) fn override_spec(&self, spec: &mut ProxySpec) {
        let ready = self.envoy_ready_bind_port.map(|port| Bind(SocketAddr::new(self.envoy_ready_bind_address, port)));
        spec.admin_bind = self.admin_bind.or(spec.admin_bind);
        spec.ready_bind = ready.or(spec.ready_bind);
        spec.xds = self.xds.or(spec.xds);
        spec.probe_address = self.probe_addr.clone().or(spec.probe_address.take());
    }

    pub(super) fn node_name(&self) -> Option<&str> {
        self.node_name.as_deref().filter(|name| !name.is_empty())
    }

    pub(super) fn options(&self, spec: &ProxySpec, gateway: Option<SocketAddr>) -> Options {
        Options {
            gateway,
            access_log: self.admin_access_log_path.clone(),
            node_name: self.node_name().map(Into::into),
            envoy_version: self.envoy_version.clone(),
            scrape_path: self.prometheus_scrape_path.clone(),
            prometheus_backend: self.prometheus_backend_port,
            ignore_proxy_config: self.no_central_config,
            ..spec.into()
        }
    }
}

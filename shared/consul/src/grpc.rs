//! Finds the agent's gRPC port, and the CA that Envoy needs for it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use pillion_schemas::kinds::proxy::XdsAddress;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::optional_path;

use crate::agent::GrpcPort;
use crate::{Agent, Consul, is_older};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Consul's gRPC port")]
pub struct GrpcArgs {
    /// Where Envoy reaches it: HOST:PORT, https://HOST:PORT or unix:///PATH [default: ask the agent]
    #[arg(long, env = "CONSUL_GRPC_ADDR", value_name = "ADDR", value_parser = GrpcAddr::parse)]
    grpc_addr: Option<GrpcAddr>,
    /// Its CA, if it speaks TLS [default: --ca-file or --ca-path]
    #[arg(long, env = "CONSUL_GRPC_CACERT", value_name = "FILE", value_parser = optional_path)]
    grpc_ca_file: Option<PathBuf>,
    /// Directory of such CAs
    #[arg(long, env = "CONSUL_GRPC_CAPATH", value_name = "DIR", value_parser = optional_path)]
    grpc_ca_path: Option<PathBuf>,
}

#[derive(Clone)]
enum GrpcAddr {
    /// The variable is set, but empty.
    Unset,
    Fixed(XdsAddress),
    /// Envoy's static cluster takes no names, so the name is looked up for each bootstrap.
    Named {
        host: String,
        port: u16,
        tls: bool,
    },
}

impl GrpcAddr {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let named = || {
            let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
            let (host, port) = rest.split_once(':').filter(|_| matches!(scheme, "http" | "https"))?;
            let plain = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            plain.then_some(Self::Named { host: host.into(), port: port.parse().ok()?, tls: scheme == "https" })
        };
        if text.is_empty() {
            return Ok(Self::Unset);
        }
        text.parse().ok().map(Self::Fixed).or_else(named).ok_or("expected HOST:PORT, https://HOST:PORT or unix:///PATH")
    }

    async fn resolve(&self) -> Result<Option<XdsAddress>, Fault> {
        let (host, port, tls) = match self {
            Self::Unset => return Ok(None),
            Self::Fixed(address) => return Ok(Some(address.clone())),
            Self::Named { host, port, tls } => (host, *port, *tls),
        };
        let found = tokio::time::timeout(Duration::from_secs(5), tokio::net::lookup_host((host.as_str(), port))).await;
        // The lowest address is taken, so that a name with several gives the same file each time.
        let address = found.ok().and_then(|found| found.ok()?.min());
        let unknown = || Fault::awaited(Reason::GrpcUnreachable, format!("the name {} does not resolve", quote(host)));
        Ok(Some(XdsAddress::Tcp { address: address.ok_or_else(unknown)?, tls }))
    }
}

#[derive(Clone)]
pub struct GrpcEndpoint {
    pub address: XdsAddress,
    /// The agent's description of itself is here only if the address had to be taken from it.
    pub agent: Option<Agent>,
}

impl GrpcEndpoint {
    /// Returns the port that Consul's own command gives a gateway that names none.
    pub fn gateway_port(&self) -> u16 {
        if self.agent.as_ref().is_some_and(|agent| is_older(&agent.version, [1, 9, 0])) { 443 } else { 8443 }
    }
}

impl GrpcArgs {
    /// Resolves the address that the flags give, if they give one.
    pub async fn given_address(&self) -> Result<Option<XdsAddress>, Fault> {
        self.grpc_addr.as_ref().unwrap_or(&GrpcAddr::Unset).resolve().await
    }

    /// Chooses which of the agent's ports Envoy is to use.
    pub fn address_of(&self, consul: &Consul, agent: &Agent) -> Result<XdsAddress, Fault> {
        let tcp = choose(&agent.grpc, self.ca(consul).is_some(), consul.endpoint().tls.is_some());
        let tcp = tcp.map(|port| XdsAddress::Tcp { address: port.address, tls: port.tls });
        let address = agent.grpc_socket.clone().map(XdsAddress::Unix).or(tcp);
        address.ok_or_else(|| Fault::stalled(Reason::GrpcDisabled, "the agent's gRPC port is off"))
    }

    /// Finds the port. An address that is `given` wins over the flags, and those over what the agent says.
    pub async fn endpoint(&self, consul: &Consul, given: Option<&XdsAddress>) -> Result<GrpcEndpoint, Fault> {
        let given = if given.is_some() { given.cloned() } else { self.given_address().await? };
        if let Some(address) = given {
            return Ok(GrpcEndpoint { address, agent: None });
        }
        let agent = consul.agent().await.map_err(|fault| {
            let hint = format!("{}. Or set `CONSUL_GRPC_ADDR`, so that the agent need not be asked", fault.hint());
            if fault.reason == Reason::TokenDenied { fault.with_hint(hint) } else { fault }
        })?;
        Ok(GrpcEndpoint { address: self.address_of(consul, &agent)?, agent: Some(agent) })
    }

    /// Returns the file or directory of the gRPC port's CA.
    pub fn ca<'a>(&'a self, consul: &'a Consul) -> Option<&'a Path> {
        let http = consul.settings();
        let set = [&self.grpc_ca_file, &self.grpc_ca_path, &http.ca_file, &http.ca_path].into_iter().flatten();
        set.map(PathBuf::as_path).find(|path| !path.as_os_str().is_empty())
    }
}

/// From 1.14 a server opens a TLS port even if nobody has set TLS up, so that port alone says little. With no CA,
/// a plaintext port is taken, unless the token would then cross a network in the clear for the first time.
fn choose(ports: &[GrpcPort], has_ca: bool, http_has_tls: bool) -> Option<&GrpcPort> {
    let is_harmless = |port: &&GrpcPort| !port.tls && (port.address.ip().is_loopback() || !http_has_tls);
    ports.iter().find(is_harmless).filter(|_| !has_ca).or(ports.first())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plaintext_is_chosen_only_with_no_ca_and_where_it_exposes_nothing_new() {
        let has_tls = |ip: &str, has_ca, http_has_tls| {
            let port = |number, tls| GrpcPort { address: format!("{ip}:{number}").parse().unwrap(), tls };
            choose(&[port(8503, true), port(8502, false)], has_ca, http_has_tls).unwrap().tls
        };
        assert!(!has_tls("127.0.0.1", false, true) && !has_tls("192.0.2.1", false, false));
        assert!(has_tls("127.0.0.1", true, false) && has_tls("192.0.2.1", false, true));
    }
}

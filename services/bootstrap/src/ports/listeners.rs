//! Compares all of an Envoy's listeners with what else is known to listen in the agent's network.
//!
//! An Envoy that reaches the agent over loopback is in that network. Of others, only the registered port is compared.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use pillion_envoy::{XdsConnector, bootstrap};
use pillion_schemas::kinds::proxy::{Listener, Registration, XdsAddress, overlap};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

use super::ServiceAddress;

/// The listeners of an Envoy that is in the agent's network. An Envoy elsewhere has none here.
#[derive(Default)]
pub(crate) struct HostListeners {
    all: Vec<Listener>,
    /// These take requests from outside on ports that the catalog does not show.
    pub(super) unregistered: Vec<Listener>,
    agent_addresses: Vec<SocketAddr>,
}

pub(super) fn conflict(Listener { purpose, address }: &Listener, holder: &str) -> Fault {
    Fault::awaited(Reason::PortConflict, format!("{purpose} would listen on port {}, as {holder} does", address.port()))
        .with_hint("Give one of them another port")
}

impl HostListeners {
    pub(crate) fn new(connector: &XdsConnector<'_>, proxy: &Registration, options: &bootstrap::Options) -> Self {
        let XdsAddress::Tcp { address: grpc, .. } = connector.endpoint.address else { return Self::default() };
        if !grpc.ip().is_loopback() || connector.spec.probe_address.is_some() {
            return Self::default();
        }
        // What cannot be parsed is left out here, and is a fault when the bootstrap is rendered.
        let mut inbound = proxy.inbound_listeners(&options.entry_ports).unwrap_or_default();
        let upstreams = proxy.upstream_listeners().unwrap_or_default();
        let all =
            [inbound.clone(), upstreams, bootstrap::static_listeners(proxy, &connector.endpoint, options)].concat();
        let registered = ServiceAddress::of_proxy(proxy, proxy.port).map(|address| address.port);
        inbound.retain(|listener| Some(listener.address.port().into()) != registered);

        let http = connector.consul.endpoint();
        let http_ip = http.host.parse().ok().filter(|ip: &IpAddr| ip.is_loopback() && http.socket.is_none());
        let agent_addresses = [grpc].into_iter().chain(http_ip.map(|ip| (ip, http.port).into())).collect();
        Self { all, unregistered: inbound, agent_addresses }
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = i64> {
        self.all.iter().map(|listener| listener.address.port().into())
    }

    /// Checks the listeners against the agent, and against the services that it has `listed` on their ports.
    pub(crate) fn check(&self, proxy: &Registration, listed: &[Registration]) -> Result<Vec<Warning>, Fault> {
        let mut warnings = Vec::new();
        for listener @ Listener { purpose, address } in &self.all {
            if self.agent_addresses.iter().any(|agent| overlap(*agent, *address)) {
                return Err(conflict(listener, "the Consul agent"));
            }
            let port = i64::from(address.port());
            let host = if address.ip().is_unspecified() { String::new() } else { address.ip().to_string() };
            let bound = ServiceAddress { host, ..ServiceAddress::of(proxy, port) };
            for other in listed.iter().filter(|other| port != proxy.port && bound.is_shared_with(proxy, other)) {
                if ServiceAddress::of_proxy(other, port).is_some() {
                    return Err(conflict(listener, &quote(&other.id)));
                }
                // A service on a public listener's port most likely advertises that very listener. One on a
                // private listener's port may or may not bind loopback.
                if address.ip() == Ipv4Addr::LOCALHOST && other.proxy.is_none() {
                    let message = format!("{purpose} is on {address}, and {} has that port too", quote(&other.id));
                    warnings.push(Warning::new(Reason::PortConflict, message));
                }
            }
        }
        Ok(warnings)
    }
}

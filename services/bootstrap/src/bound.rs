//! All of an Envoy's listeners, beside what else is known to listen in its network.
//!
//! An Envoy that reaches the agent over loopback is in the agent's network. Of any other, only the registered port can be
//! [compared](crate::ports).

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use pillion_envoy::{XdsConnector, bootstrap as envoy};
use pillion_schemas::kinds::proxy::{Listener, Registration, XdsAddress, overlap};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

use crate::ports::Place;

/// Empty unless the Envoy is in the agent's network.
#[derive(Default)]
pub(crate) struct Bound {
    listeners: Vec<Listener>,
    /// Those that take requests from outside, and that are not on the registered port.
    pub(crate) unregistered: Vec<Listener>,
    of_agent: Vec<SocketAddr>,
}

pub(crate) fn conflict(Listener { purpose, address }: &Listener, holder: &str) -> Fault {
    Fault::awaited(Reason::PortConflict, format!("{purpose} would listen on port {}, as {holder} does", address.port()))
        .with_hint("Give one of them another port")
}

impl Bound {
    pub(crate) fn new(approach: &XdsConnector<'_>, proxy: &Registration, options: &envoy::Options) -> Self {
        let XdsAddress::Tcp { address: grpc, .. } = approach.route.address else { return Self::default() };
        if !grpc.ip().is_loopback() || approach.spec.probe_address.is_some() {
            return Self::default();
        }
        // What cannot be read is left out here, and is a fault when the bootstrap is made.
        let mut unregistered = proxy.inbound_listeners(&options.entry_ports).unwrap_or_default();
        let upstreams = proxy.upstream_listeners().unwrap_or_default();
        let listeners = [unregistered.clone(), upstreams, envoy::static_listeners(proxy, &approach.route, options)];
        let registered = Place::of_proxy(proxy, proxy.port).map(|place| place.port);
        unregistered.retain(|listener| Some(listener.address.port().into()) != registered);
        let http = approach.consul.endpoint();
        let http_ip = http.host.parse().ok().filter(|ip: &IpAddr| ip.is_loopback() && http.socket.is_none());
        let of_agent = [grpc].into_iter().chain(http_ip.map(|ip| (ip, http.port).into())).collect();
        Self { listeners: listeners.concat(), unregistered, of_agent }
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = i64> {
        self.listeners.iter().map(|listener| listener.address.port().into())
    }

    /// `listed` has the agent's services on [these ports](Self::ports). No I/O.
    pub(crate) fn check(&self, proxy: &Registration, listed: &[Registration]) -> Result<Vec<Warning>, Fault> {
        let mut warnings = Vec::new();
        for listener in &self.listeners {
            if self.of_agent.iter().any(|address| overlap(*address, listener.address)) {
                return Err(conflict(listener, "the Consul agent"));
            }
            let port = i64::from(listener.address.port());
            let place = Place::of_listener(proxy, listener.address);
            for other in listed.iter().filter(|other| port != proxy.port && place.is_shared_with(proxy, other)) {
                if Place::of_proxy(other, port).is_some() {
                    return Err(conflict(listener, &quote(&other.id)));
                }
                // A service on a public listener's port most likely advertises that very listener. One on a
                // private listener's port may or may not bind loopback.
                if listener.address.ip() == Ipv4Addr::LOCALHOST && other.proxy.is_none() {
                    let Listener { purpose, address } = listener;
                    let message = format!("{purpose} is on {address}, and {} has that port too", quote(&other.id));
                    warnings.push(Warning::new(Reason::PortConflict, message));
                }
            }
        }
        Ok(warnings)
    }
}

//! Finds port conflicts: other services on a proxy's address and port, and other sockets where its Envoy listens.

mod listeners;
mod reservations;

use std::collections::BTreeSet;
use std::net::{IpAddr, UdpSocket};

use pillion_consul::{Consul, Permission};
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

pub(crate) use listeners::HostListeners;
pub(crate) use reservations::PortReservations;

use crate::registration::desired::RESOURCE_MARK;

/// A service, and the address and port to which the catalog sends its requests.
#[derive(Clone, PartialEq)]
pub(crate) struct ServiceAddress {
    id: String,
    name: String,
    /// A service with an empty host has the node's, and its Envoy binds every address of the machine.
    host: String,
    pub(crate) port: i64,
}

impl ServiceAddress {
    fn of(service: &Registration, port: i64) -> Self {
        Self { id: service.id.clone(), name: service.name.clone(), host: service.address.clone(), port }
    }

    /// Returns `None` unless other proxies dial this one's own port, as they never do an ingress gateway's.
    pub(crate) fn of_proxy(proxy: &Registration, port: i64) -> Option<Self> {
        let is_dialled = matches!(proxy.kind.as_str(), "connect-proxy" | "mesh-gateway" | "terminating-gateway");
        (is_dialled && port != 0).then(|| Self::of(proxy, port))
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.port == other.port
            && match (self.host.as_str(), other.host.as_str()) {
                (one, other) if one == other => true,
                ("", host) | (host, "") => is_on_this_machine(host),
                _ => false,
            }
    }

    /// Tells whether `other` is another service on this address, which belongs to `proxy`.
    fn is_shared_with(&self, proxy: &Registration, other: &Registration) -> bool {
        // A service may well advertise its own sidecar's port.
        let behind = proxy.proxy.as_ref().map_or("", |details| &details.destination_service_id);
        other.id != self.id && other.id != behind && self.overlaps(&Self::of(other, other.port))
    }
}

fn is_on_this_machine(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| UdpSocket::bind((ip, 0)).is_ok())
}

/// Another service on a proxy's address and port.
pub(crate) struct Occupant {
    address: ServiceAddress,
    /// Names the `proxy` resource that owns the service, if any does.
    owner: Option<String>,
    /// The owner is about to move the service or remove it.
    is_leaving: bool,
}

/// The address that a proxy has or wants, and the other services that are on it.
pub(crate) struct PortUsage {
    pub(crate) address: ServiceAddress,
    pub(crate) occupants: Vec<Occupant>,
}

impl PortUsage {
    /// Finds which of the agent's `listed` services are where `proxy` would be with this `port`.
    pub(crate) fn among(listed: &[Registration], proxy: &Registration, port: i64) -> Option<Self> {
        let address = ServiceAddress::of_proxy(proxy, port)?;
        let occupants = listed.iter().filter(|other| address.is_shared_with(proxy, other)).map(|other| Occupant {
            address: ServiceAddress::of(other, other.port),
            owner: other.meta(RESOURCE_MARK).map(Into::into),
            is_leaving: false,
        });
        Some(Self { occupants: occupants.collect(), address })
    }

    /// Fails if the proxy shares its port, since requests may then go astray. A leftover instance only gives a warning.
    pub(crate) fn check(&self) -> Result<Vec<Warning>, Fault> {
        if let Some(other) = self.occupants.iter().find(|other| !self.is_leftover(other)) {
            return Err(self.conflict(other));
        }
        let advice = |other| format!("{}; deregister it if it is left over", self.describe(other));
        Ok(self.occupants.iter().map(|other| Warning::new(Reason::PortConflict, advice(other))).collect())
    }

    /// Returns the fault that keeps the proxy from moving here. A service that is on its way out does not.
    pub(crate) fn obstacle(&self) -> Option<Fault> {
        let staying = self.occupants.iter().find(|other| !other.is_leaving && !self.is_leftover(other))?;
        Some(self.conflict(staying))
    }

    /// An unowned instance of the same service is most likely what a dead task or pod has left behind.
    fn is_leftover(&self, other: &Occupant) -> bool {
        other.owner.is_none() && other.address.name == self.address.name
    }

    fn describe(&self, other: &Occupant) -> String {
        let owner = other.owner.as_ref().map_or(String::new(), |name| format!(", of the proxy {},", quote(name)));
        let ServiceAddress { id, port, .. } = &self.address;
        format!("{}{owner} has port {port}, on the same address as {}", quote(&other.address.id), quote(id))
    }

    fn conflict(&self, other: &Occupant) -> Fault {
        Fault::awaited(Reason::PortConflict, self.describe(other))
            .with_hint("Give one of them another `port`, or leave a sidecar's `port` out for Consul to choose one")
    }
}

/// [Checks](PortUsage::check) the port that `proxy` has or asks for against the agent's `listed` services.
pub(crate) fn check_port(proxy: &Registration, listed: &[Registration]) -> Result<Vec<Warning>, Fault> {
    PortUsage::among(listed, proxy, proxy.port).map_or(Ok(Vec::new()), |usage| usage.check())
}

pub(crate) async fn services_on_ports_of(
    consul: &Consul,
    proxy: &Registration,
    listeners: &HostListeners,
) -> Result<Vec<Registration>, Fault> {
    let own = ServiceAddress::of_proxy(proxy, proxy.port).map(|address| address.port);
    let ports = BTreeSet::from_iter(listeners.ports().chain(own));
    if ports.is_empty() { Ok(Vec::new()) } else { consul.services_on(ports).await }
}

/// The agent's lists leave out what a token may not read, so only such a token can show that a port is free.
pub(crate) async fn sees_every_service(consul: &Consul) -> bool {
    let lacking = consul.lacking(&[Permission::ReadServices.within(consul.tenancy())]).await;
    lacking.is_ok_and(|lacking| lacking.unwrap_or_default().is_empty())
}

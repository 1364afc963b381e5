//! Remembers the ports of this node's `proxy` resources, so that two of them never take the same one.
//!
//! The agent lists only what a token may read, and only what is registered already. This index fills those gaps. It is
//! held in memory only: each pass enters what it sees, and the first resource to ask for a port gets it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;
use pillion_runtime::Waker;
use pillion_schemas::kinds::proxy::{Listener, overlap};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Warning};

use super::listeners::conflict;
use super::{HostListeners, Occupant, PortUsage, ServiceAddress};

struct Reservation {
    waker: Waker,
    /// The resource wants these addresses, and either has them or may take them.
    staying: Vec<ServiceAddress>,
    /// The resource is registered at these addresses, and no longer wants to be.
    leaving: Vec<ServiceAddress>,
    /// Its Envoy binds these for its own application and operator.
    private: Vec<SocketAddr>,
    /// Its Envoy takes requests for the named service on these ports, which the catalog does not show.
    unregistered: Vec<(SocketAddr, String)>,
}

type ByResource = BTreeMap<String, Reservation>;

#[derive(Default)]
pub(crate) struct PortReservations(Mutex<ByResource>);

impl PortReservations {
    /// Enters where a resource is registered and where it wants to be, and adds other resources to each `wanted` port.
    pub(crate) fn reserve<'a>(
        &self,
        resource: &str,
        waker: &Waker,
        wanted: impl Iterator<Item = &'a mut PortUsage>,
        mut held: Vec<ServiceAddress>,
    ) {
        let mut all = self.0.lock();
        let before = all.remove(resource);
        let mut staying = Vec::new();
        for PortUsage { address, occupants } in wanted {
            let reserved = occupants_of(&all, address);
            if held.contains(address) || reserved.iter().all(|other| other.is_leaving) {
                staying.push(address.clone());
            }
            // A reservation says more about a resource's services than the agent's list does.
            occupants
                .retain(|other| other.owner.as_ref().is_none_or(|name| name != resource && !all.contains_key(name)));
            occupants.splice(..0, reserved);
        }
        held.retain(|address| !staying.contains(address));
        // A resource that was there first believes that it is alone, so it has to look again.
        for new in staying.iter().filter(|new| before.as_ref().is_none_or(|before| !before.staying.contains(new))) {
            let is_there = |other: &&Reservation| other.staying.iter().any(|address| address.overlaps(new));
            all.values().filter(is_there).for_each(|other| other.waker.wake());
        }
        let (private, unregistered) = before.map(|before| (before.private, before.unregistered)).unwrap_or_default();
        all.insert(
            resource.into(),
            Reservation { waker: waker.clone(), staying, leaving: held, private, unregistered },
        );
    }

    /// Reserves the unregistered listeners that no other service's proxy has, and fails if that is not all of them.
    pub(crate) fn reserve_listeners(&self, resource: &str, service: &str, of: &HostListeners) -> Result<(), Fault> {
        let mut all = self.0.lock();
        let (mut reserved, mut outcome) = (Vec::new(), Ok(()));
        for listener in &of.unregistered {
            let clashes = |(address, other): &(_, String)| overlap(*address, listener.address) && other != service;
            match all.iter().find(|(name, other)| *name != resource && other.unregistered.iter().any(clashes)) {
                Some((name, _)) => outcome = Err(conflict(listener, &format!("the proxy {}", quote(name)))),
                None => reserved.push((listener.address, service.into())),
            }
        }
        if let Some(own) = all.get_mut(resource) {
            own.unregistered = reserved;
        }
        outcome
    }

    /// Enters the listeners that only a proxy's own network sees, and warns of those that another proxy has too.
    pub(crate) fn note_private(&self, resource: &str, listeners: &[Listener]) -> Vec<Warning> {
        let mut all = self.0.lock();
        let Some(own) = all.get_mut(resource) else { return Vec::new() };
        let now = Vec::from_iter(listeners.iter().map(|listener| listener.address));
        let before = std::mem::replace(&mut own.private, now.clone());
        if before != now {
            wake_sole_sharers(&all, resource, &[before, now].concat());
        }
        let shared = listeners.iter().filter(|listener| sharers(&all, resource, listener.address).next().is_some());
        let warning = |Listener { purpose, address }: &Listener| {
            let message =
                format!("{purpose} is on {address}, as another proxy's listener is; they need a network each");
            Warning::new(Reason::PortConflict, message)
        };
        shared.map(warning).collect()
    }

    pub(crate) fn forget(&self, resource: &str) {
        let mut all = self.0.lock();
        if let Some(own) = all.remove(resource) {
            wake_sole_sharers(&all, resource, &own.private);
        }
    }
}

fn occupants_of(all: &ByResource, wanted: &ServiceAddress) -> Vec<Occupant> {
    let mut occupants = Vec::new();
    for (resource, reservation) in all {
        for (addresses, is_leaving) in [(&reservation.staying, false), (&reservation.leaving, true)] {
            for address in addresses.iter().filter(|address| address.overlaps(wanted)) {
                occupants.push(Occupant { address: address.clone(), owner: Some(resource.clone()), is_leaving });
            }
        }
    }
    occupants
}

fn sharers<'a>(all: &'a ByResource, resource: &str, address: SocketAddr) -> impl Iterator<Item = &'a Reservation> {
    let others = all.iter().filter(move |(name, _)| *name != resource).map(|(_, other)| other);
    others.filter(move |other| other.private.iter().any(|private| overlap(*private, address)))
}

/// Wakes each resource whose warning depends on this one. Where two others share an address, their warnings stay.
fn wake_sole_sharers(all: &ByResource, resource: &str, addresses: &[SocketAddr]) {
    for address in addresses {
        if let [only] = Vec::from_iter(sharers(all, resource, *address).take(2))[..] {
            only.waker.wake();
        }
    }
}

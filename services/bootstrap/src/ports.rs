//! Which services are on a proxy's address and port.
//!
//! The agent is asked, but it lists only what a token may read, and only what is registered already. So the service
//! also keeps the claims of its own proxies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use parking_lot::Mutex;
use pillion_consul::{Consul, Permission};
use pillion_runtime::Waker;
use pillion_schemas::kinds::proxy::{Listener, Registration, overlap};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, Warning};

use crate::bound::{Bound, conflict};
use crate::wanted::RESOURCE;

/// Where the catalog sends a service's requests.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Place {
    pub(crate) id: String,
    name: String,
    address: String,
    pub(crate) port: i64,
}

/// Another service in the same place.
#[derive(Clone, Debug)]
pub(crate) struct Neighbour {
    pub(crate) place: Place,
    /// The `proxy` resource that it belongs to, if any.
    owner: Option<String>,
    /// Its own resource is about to move it or remove it.
    pub(crate) is_leaving: bool,
}

/// A service with no address has the node's, and its Envoy binds every address of the machine.
fn is_on_this_machine(address: &str) -> bool {
    address == "localhost" || address.parse::<IpAddr>().is_ok_and(|ip| UdpSocket::bind((ip, 0)).is_ok())
}

impl Place {
    fn of(service: &Registration, port: i64) -> Self {
        Self { id: service.id.clone(), name: service.name.clone(), address: service.address.clone(), port }
    }

    /// `None` unless other proxies send requests to this one's own port, as they never do to an ingress gateway's.
    pub(crate) fn of_proxy(proxy: &Registration, port: i64) -> Option<Self> {
        let is_dialled = matches!(proxy.kind.as_str(), "connect-proxy" | "mesh-gateway" | "terminating-gateway");
        (is_dialled && port != 0).then(|| Self::of(proxy, port))
    }

    pub(crate) fn of_listener(proxy: &Registration, bound: SocketAddr) -> Self {
        let address = if bound.ip().is_unspecified() { String::new() } else { bound.ip().to_string() };
        Self { address, ..Self::of(proxy, bound.port().into()) }
    }

    fn meets(&self, other: &Self) -> bool {
        self.port == other.port
            && match (self.address.as_str(), other.address.as_str()) {
                (one, other) if one == other => true,
                ("", address) | (address, "") => is_on_this_machine(address),
                _ => false,
            }
    }

    /// Whether `other` is another service that is here too. `proxy` is the one whose place this is.
    pub(crate) fn is_shared_with(&self, proxy: &Registration, other: &Registration) -> bool {
        // A service may well advertise its own sidecar's port.
        let behind = proxy.proxy.as_ref().map_or("", |details| &details.destination_service_id);
        other.id != self.id && other.id != behind && self.meets(&Self::of(other, other.port))
    }

    /// Those of the agent's `listed` services that [share](Self::is_shared_with) this place.
    pub(crate) fn neighbours(&self, proxy: &Registration, listed: &[Registration]) -> Vec<Neighbour> {
        let neighbour = |other: &Registration| Neighbour {
            place: Self::of(other, other.port),
            owner: other.meta(RESOURCE).map(Into::into),
            is_leaving: false,
        };
        listed.iter().filter(|other| self.is_shared_with(proxy, other)).map(neighbour).collect()
    }
}

impl Neighbour {
    /// An unowned instance of the same service is most likely what a dead task or pod has left behind.
    pub(crate) fn is_twin_of(&self, place: &Place) -> bool {
        self.owner.is_none() && self.place.name == place.name
    }

    pub(crate) fn belongs_to(&self, key: &Key) -> bool {
        self.owner.as_deref() == Some(key.name.as_str())
    }

    fn words(&self, place: &Place) -> String {
        let owner = self.owner.as_ref().map_or(String::new(), |name| format!(", of the proxy {},", quote(name)));
        format!("{}{owner} has port {}, on the same address as {}", quote(&self.place.id), place.port, quote(&place.id))
    }

    pub(crate) fn fault(&self, place: &Place) -> Fault {
        Fault::awaited(Reason::PortConflict, self.words(place))
            .with_hint("Give one of them another `port`, or leave a sidecar's `port` out for Consul to choose one")
    }

    fn warning(&self, place: &Place) -> Warning {
        Warning::new(Reason::PortConflict, format!("{}; deregister it if it is left over", self.words(place)))
    }
}

/// Asks the agent which services have one of the ports of `proxy`.
pub(crate) async fn on_ports_of(
    consul: &Consul,
    proxy: &Registration,
    bound: &Bound,
) -> Result<Vec<Registration>, Fault> {
    let own = Place::of_proxy(proxy, proxy.port).map(|place| place.port);
    let ports = BTreeSet::from_iter(bound.ports().chain(own));
    if ports.is_empty() { Ok(Vec::new()) } else { consul.services_on(ports).await }
}

/// Whether the agent's lists leave out no service for this token.
pub(crate) async fn sees_every_service(viewer: &Consul) -> bool {
    let lacking = viewer.lacking(&[Permission::ReadServices.within(viewer.tenancy())]).await;
    lacking.is_ok_and(|lacking| lacking.is_none_or(|lacking| lacking.is_empty()))
}

/// [Judges](check_alone) those of the `listed` services that are in the place that `proxy` has or asks for.
pub(crate) fn check_among(proxy: &Registration, listed: &[Registration]) -> Result<Vec<Warning>, Fault> {
    let Some(place) = Place::of_proxy(proxy, proxy.port) else { return Ok(Vec::new()) };
    check_alone(place.neighbours(proxy, listed).iter().map(|other| (&place, other)))
}

/// Requests to a port that is shared do not reliably get through. A twin is only warned of.
pub(crate) fn check_alone<'a>(shared: impl Iterator<Item = (&'a Place, &'a Neighbour)>) -> Result<Vec<Warning>, Fault> {
    shared
        .map(|(place, other)| if other.is_twin_of(place) { Ok(other.warning(place)) } else { Err(other.fault(place)) })
        .collect()
}

struct Claim {
    waker: Waker,
    /// Where the resource is registered and wants to be, or may go.
    staying: Vec<Place>,
    /// Where it is registered and no longer wants to be.
    leaving: Vec<Place>,
    /// What its Envoy binds for its own application and operator.
    private: Vec<SocketAddr>,
    /// Where its Envoy takes requests on ports that are not registered, with the service that it stands for.
    unregistered: Vec<(SocketAddr, String)>,
}

#[derive(Default)]
pub(crate) struct Claims(Mutex<BTreeMap<Key, Claim>>);

impl Claims {
    /// Notes where a resource is and wants to be, and gives the others in each wanted place. The first to ask gets it.
    pub(crate) fn claim(&self, key: &Key, waker: &Waker, wanted: &[Place], held: Vec<Place>) -> Vec<Vec<Neighbour>> {
        let mut claims = self.0.lock();
        let before = claims.remove(key);
        let neighbours = Vec::from_iter(wanted.iter().map(|place| neighbours_in(&claims, place)));
        let is_free = |others: &[Neighbour]| others.iter().all(|other| other.is_leaving);
        let granted = wanted.iter().zip(&neighbours).filter(|(place, others)| held.contains(place) || is_free(others));
        let staying = Vec::from_iter(granted.map(|(place, _)| place.clone()));
        let leaving = Vec::from_iter(held.into_iter().filter(|place| !wanted.contains(place)));
        // One that was there first believes that it is alone.
        for new in staying.iter().filter(|place| before.as_ref().is_none_or(|before| !before.staying.contains(place))) {
            let shares = |other: &&Claim| other.staying.iter().any(|place| place.meets(new));
            claims.values().filter(shares).for_each(|other| other.waker.wake());
        }
        let (private, unregistered) = before.map(|before| (before.private, before.unregistered)).unwrap_or_default();
        claims.insert(key.clone(), Claim { waker: waker.clone(), staying, leaving, private, unregistered });
        neighbours
    }

    /// Whether this is a resource's that has made its claim, and so is better known from that than from a list.
    pub(crate) fn knows(&self, neighbour: &Neighbour) -> bool {
        self.0.lock().keys().any(|key| neighbour.belongs_to(key))
    }

    /// Takes those of the listeners that no other service's proxy has, and fails if that is not all of them.
    pub(crate) fn occupy(&self, key: &Key, service: &str, listeners: &[Listener]) -> Result<(), Fault> {
        let (mut claims, mut taken, mut verdict) = (self.0.lock(), Vec::new(), Ok(()));
        for listener in listeners {
            let is_rival = |(address, other): &(_, String)| overlap(*address, listener.address) && other != service;
            match claims.iter().find(|(other, claim)| *other != key && claim.unregistered.iter().any(is_rival)) {
                Some((other, _)) => {
                    verdict = Err(conflict(listener, &format!("the proxy {}", quote(other.name.as_str()))))
                }
                None => taken.push((listener.address, service.into())),
            }
        }
        if let Some(own) = claims.get_mut(key) {
            own.unregistered = taken;
        }
        verdict
    }

    /// Notes the listeners that only a proxy's own network sees, and warns of those that another proxy has too.
    pub(crate) fn share(&self, key: &Key, listeners: &[Listener]) -> Vec<Warning> {
        let mut claims = self.0.lock();
        let Some(own) = claims.get_mut(key) else { return Vec::new() };
        let now = Vec::from_iter(listeners.iter().map(|listener| listener.address));
        let before = std::mem::replace(&mut own.private, now.clone());
        if before != now {
            wake_lone_sharers(&claims, key, before.iter().chain(&now));
        }
        let shared = listeners.iter().filter(|listener| sharers(&claims, key, listener.address).next().is_some());
        let warning = |Listener { purpose, address }: &Listener| {
            let message =
                format!("{purpose} is on {address}, as another proxy's listener is; they need a network each");
            Warning::new(Reason::PortConflict, message)
        };
        shared.map(warning).collect()
    }

    pub(crate) fn forget(&self, key: &Key) {
        let mut claims = self.0.lock();
        if let Some(claim) = claims.remove(key) {
            wake_lone_sharers(&claims, key, &claim.private);
        }
    }
}

fn neighbours_in(claims: &BTreeMap<Key, Claim>, place: &Place) -> Vec<Neighbour> {
    let mut all = Vec::new();
    for (key, claim) in claims {
        for (places, is_leaving) in [(&claim.staying, false), (&claim.leaving, true)] {
            let here = places.iter().filter(|other| other.meets(place));
            all.extend(here.map(|other| Neighbour {
                place: other.clone(),
                owner: Some(key.name.to_string()),
                is_leaving,
            }));
        }
    }
    all
}

fn sharers<'a>(claims: &'a BTreeMap<Key, Claim>, key: &'a Key, address: SocketAddr) -> impl Iterator<Item = &'a Claim> {
    let shares = move |claim: &Claim| claim.private.iter().any(|other| overlap(*other, address));
    claims.iter().filter(move |(other, claim)| *other != key && shares(claim)).map(|(_, claim)| claim)
}

/// Where two or more others share an address, their warnings stay whatever this proxy does.
fn wake_lone_sharers<'a>(
    claims: &BTreeMap<Key, Claim>,
    key: &Key,
    addresses: impl IntoIterator<Item = &'a SocketAddr>,
) {
    for address in addresses {
        if let [only] = Vec::from_iter(sharers(claims, key, *address).take(2))[..] {
            only.waker.wake();
        }
    }
}

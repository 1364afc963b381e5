//! Chooses a group's ports.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;

use pillion_schemas::kinds::workload::{Mapping, Port, Service, WorkloadSpec};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::faults::network_error;
use crate::record::NodeFacts;

pub(crate) type Ports = BTreeMap<String, Mapping>;

/// A request pairs a port with the addresses that its host network has.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    port: Port,
    addresses: Vec<IpAddr>,
}

pub(crate) type Requests = BTreeMap<String, Request>;

/// Lists a host network's addresses, with IPv4 first, since that is all that a bridge maps.
pub(crate) fn addresses(node: &NodeFacts, network: &str) -> Result<Vec<IpAddr>, Fault> {
    let mut all = node.networks.get(network).cloned().unwrap_or_default();
    all.sort_by_key(IpAddr::is_ipv6);
    if !all.is_empty() {
        return Ok(all);
    }
    let known = Vec::from_iter(node.networks.iter().filter(|(_, all)| !all.is_empty()).map(|(name, _)| name.as_str()));
    let message =
        format!("the node has no address on the host network {}; it has: {}", quote(network), known.join(", "));
    Err(network_error(message)
        .with_hint("Correct the port's `host_network`, or give the node agent `--host-network NAME=CIDR`"))
}

/// A group asks for its spec's ports, one for each sidecar, and one for each exposed check that names none.
pub(crate) fn requests(spec: &WorkloadSpec, node: &NodeFacts) -> Result<Requests, Fault> {
    let declared = spec.network.ports.iter().map(|(label, port)| (label.to_string(), port.clone()));
    let all = declared.chain(spec.services.iter().flat_map(Service::own_ports).map(|label| (label, Port::default())));
    all.map(|(label, port)| Ok((label, Request { addresses: addresses(node, port.network())?, port }))).collect()
}

impl Request {
    fn at(&self, ip: IpAddr, port: u16) -> Mapping {
        Mapping { ip, port, to: self.port.inner().unwrap_or(port) }
    }

    /// Returns the mapping that the group has already, if its address and its port still do.
    fn kept(&self, held: Option<&Mapping>) -> Option<Mapping> {
        let Mapping { ip, port, .. } = *held?;
        let still_does = self.addresses.contains(&ip) && self.port.r#static.is_none_or(|wanted| wanted == port);
        still_does.then(|| self.at(ip, port))
    }
}

pub(crate) fn are_met(requests: &Requests, held: &Ports) -> bool {
    let is_met =
        |(label, request): (_, &Request)| held.get(label).is_some_and(|one| request.kept(Some(one)) == Some(*one));
    requests.len() == held.len() && requests.iter().all(is_met)
}

/// `taken` names the other groups' ports. The search for a free one begins `offset` ports into `range`.
pub(crate) fn allot(
    requests: &Requests,
    held: &Ports,
    taken: &BTreeMap<SocketAddr, String>,
    (range, offset): (RangeInclusive<u16>, usize),
    is_free: impl Fn(SocketAddr) -> bool,
) -> Result<Ports, Fault> {
    let (mut ports, mut in_order) = (Ports::new(), Vec::from_iter(requests));
    // Static ports go first, then those that can stay, so that a new choice takes neither.
    in_order
        .sort_by_key(|(label, request)| (request.port.r#static.is_none(), request.kept(held.get(*label)).is_none()));
    for (label, request) in in_order {
        let is_among = |all: &Ports, at: SocketAddr| all.values().any(|one| SocketAddr::new(one.ip, one.port) == at);
        let kept = request.kept(held.get(label)).filter(|kept| !is_among(&ports, (kept.ip, kept.port).into()));
        let ip = request.addresses[0];
        let is_usable =
            |at: SocketAddr| !taken.contains_key(&at) && !is_among(&ports, at) && (is_among(held, at) || is_free(at));
        let mapping = match (kept, request.port.r#static) {
            (Some(kept), _) => kept,
            (None, Some(port)) if is_usable((ip, port).into()) => request.at(ip, port),
            (None, Some(port)) => {
                let at = SocketAddr::new(ip, port);
                let user =
                    taken.get(&at).map_or("another program".into(), |group| format!("the workload {}", quote(group)));
                let message = format!("the port {at}, for {}, is in use by {user}", quote(label));
                let hint = "Free it, or choose another `static`, or leave that out";
                return Err(Fault::stalled(Reason::Conflict, message).with_hint(hint));
            }
            (None, None) => {
                let mut all = range.clone().cycle().skip(offset % range.len()).take(range.len());
                let Some(port) = all.find(|port| is_usable((ip, *port).into())) else {
                    let exhausted = network_error(format!("no port is free on {ip}"));
                    return Err(exhausted.with_hint("Widen the runner's `--dynamic-ports`"));
                };
                request.at(ip, port)
            }
        };
        ports.insert(label.clone(), mapping);
    }
    Ok(ports)
}

/// Only "address in use" counts, since a runner in a container does not have the host's addresses.
pub(crate) fn is_free(address: SocketAddr) -> bool {
    let errors = [TcpListener::bind(address).err(), UdpSocket::bind(address).err()];
    !errors.iter().flatten().any(|error| error.kind() == ErrorKind::AddrInUse)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn allotted(ports: Value, held: &Ports) -> Result<Ports, Fault> {
        let node =
            from_value(json!({"networks": {"default": ["192.0.2.1"], "lan": ["2001:db8::1", "10.0.0.5"]}})).unwrap();
        let requests = requests(&from_value(json!({"network": {"ports": ports}})).unwrap(), &node)?;
        let taken = [("192.0.2.1:100".parse().unwrap(), "other".into())].into();
        let ports = allot(&requests, held, &taken, (100..=103, 4), |at| at.port() != 101)?;
        assert!(are_met(&requests, &ports));
        Ok(ports)
    }

    #[test]
    fn ports_avoid_others_and_stay_put_until_a_static_one_needs_their_place() {
        let shown = |ports: &Ports| {
            Vec::from_iter(ports.values().map(|one| format!("{}:{}>{}", one.ip, one.port, one.to))).join(" ")
        };
        let first = allotted(json!({"web": {"to": 80}, "lan": {"host_network": "lan"}}), &Ports::new()).unwrap();
        assert_eq!(shown(&first), "10.0.0.5:100>100 192.0.2.1:102>80");
        assert_eq!(
            shown(&allotted(json!({"a": {}, "web": {"to": -1}}), &first).unwrap()),
            "192.0.2.1:103>103 192.0.2.1:102>102"
        );
        assert_eq!(
            shown(&allotted(json!({"web": {}, "z": {"static": 102}}), &first).unwrap()),
            "192.0.2.1:103>103 192.0.2.1:102>102"
        );
        for (ports, words) in [
            (json!({"a": {"static": 100}}), "in use by the workload `other`"),
            (json!({"a": {"static": 101}}), "in use by another program"),
            (json!({"a": {}, "b": {}, "c": {}}), "no port is free"),
            (json!({"a": {"host_network": "wan"}}), "`wan`; it has: default, lan"),
        ] {
            assert!(allotted(ports, &Ports::new()).unwrap_err().message().contains(words), "{words}");
        }
    }
}

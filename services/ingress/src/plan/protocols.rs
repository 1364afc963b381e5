//! Changing services' protocols in an order that Consul accepts.
//!
//! Consul refuses a listener that differs from its service's protocol, and a protocol that differs from a listener,
//! except when a plain service leaves tcp. So the service comes off every gateway, its defaults are written, and it goes
//! back on. Each state on the way tells what comes next, so only the way back has to be stored.

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{self, OWNER};
use pillion_consul_config::{Address, entry_id, is_same};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{IngressSpec, Route};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use super::rollback::{self, put_back_or};
use super::{Operation, Seen, dependents};
use crate::gateway::{self, Service, protocols_for, routes_to};
use crate::peers::Peer;

/// A service whose protocol is not yet the wanted one.
pub(crate) struct PendingChange<'a> {
    pub(crate) id: &'a String,
    pub(crate) service: &'a Service,
}

impl PendingChange<'_> {
    /// Finds the protocol of a listener by which `gateway` stands in the way.
    fn blocking_protocol<'a>(&self, gateway: &'a ConfigEntry) -> Option<&'a str> {
        protocols_for(gateway, self.id).find(|protocol| *protocol != self.service.protocol.to_string())
    }

    fn defaults(&self, seen: &Seen) -> ConfigEntry {
        gateway::service_defaults(self.service, &seen.marks.owner, seen.defaults.get(self.id))
    }
}

pub(crate) fn pending<'a>(spec: &IngressSpec, seen: &'a Seen) -> Vec<PendingChange<'a>> {
    let managed = seen.services.iter().filter(|_| spec.manage_protocols);
    let differing = managed.filter(|(id, service)| seen.protocol(id) != service.protocol.to_string());
    differing.map(|(id, service)| PendingChange { id, service }).collect()
}

pub(crate) fn blocks(gateway: &ConfigEntry, pending: &[PendingChange]) -> bool {
    pending.iter().any(|change| change.blocking_protocol(gateway).is_some())
}

pub(super) fn check_peers_agree(spec: &IngressSpec, seen: &Seen) -> Result<(), Fault> {
    for (id, Service { address: Address { name, tenancy }, protocol: ours }) in &seen.services {
        let disagrees = |peer: &&Peer| peer.protocol != *ours && (peer.manages_protocols || spec.manage_protocols);
        if let Some(Peer { resource, protocol, .. }) = seen.peers_on(id).iter().find(disagrees) {
            let (name, other) = (quote(name), &resource.name);
            let problem = format!("this wants {ours} for {name}{tenancy}, and the ingress `{other}` wants {protocol}");
            return Err(Fault::awaited(Reason::ProtocolMismatch, problem)
                .with_hint("A service has one protocol: give it the same one in both"));
        }
    }
    Ok(())
}

/// Finds the peers that have to take a pending service off too, and will. Anything else in the way is the error.
fn participants<'a>(spec: &IngressSpec, seen: &'a Seen, pending: &[PendingChange]) -> Result<Vec<&'a Peer>, Fault> {
    check_peers_agree(spec, seen)?;
    let own_id = seen.implied.id(&gateway::address(&seen.key, spec, &seen.implied));
    let is_foreign = |entry: &&ConfigEntry| entry.meta(OWNER).is_some_and(|owner| owner != seen.marks.owner.as_str());
    let mut participants = Vec::new();
    for change @ PendingChange { id, service } in pending {
        if let Some(foreign) = seen.defaults.get(*id).filter(is_foreign).filter(|_| !spec.adopt) {
            return Err(seen.not_ours(foreign));
        }
        for entry in seen.nearby.dependents.iter().filter(|entry| dependents::uses(entry, id)) {
            dependents::check_change(entry, service, &seen.protocol(id))?;
        }
        for gateway in seen.nearby.gateways.iter().filter(|other| entry_id(other) != own_id && !seen.is_ours(other)) {
            let Some(protocol) = change.blocking_protocol(gateway) else { continue };
            let resource = marks::resource_of(gateway, &seen.marks.owner);
            let peer = seen.peers_on(id).iter().find(|peer| Some(peer.resource.name.as_str()) == resource);
            if let Some(peer) = peer.filter(|peer| peer.manages_protocols) {
                participants.push(peer);
                continue;
            }
            let (name, wanted) = (quote(&service.address.name), service.protocol);
            let theirs = format!("{}{}", quote(&gateway.name), gateway.tenancy);
            let problem = format!("{name} cannot become {wanted} while the gateway {theirs} has it behind {protocol}");
            let fault = if resource.is_some() { Fault::awaited } else { Fault::stalled };
            return Err(fault(Reason::ProtocolMismatch, problem).with_hint(format!(
                "Take {name} off {theirs}, or declare that gateway with the same protocol and `manage_protocols: true`"
            )));
        }
    }
    Ok(participants)
}

/// Tells whether the resource has done all that it can without taking a service off.
pub(crate) fn is_prepared(spec: &IngressSpec, seen: &Seen, pending: &[PendingChange]) -> bool {
    !pending.is_empty()
        && seen.refusals.protocol_fault.is_none()
        && seen.refusals.deferred_fault.is_none()
        && pending.iter().all(|change| seen.refusals.blocked_services.contains(change.id))
        && participants(spec, seen, pending).is_ok()
}

/// Gives the next operations for the `pending` changes, of which there is at least one.
pub(super) fn change(spec: &IngressSpec, seen: &Seen, pending: &[PendingChange]) -> Result<Vec<Operation>, Fault> {
    let current = seen.current.iter().filter(|entry| blocks(entry, pending));
    let old_names: Vec<_> = seen.left_behind().filter(|entry| blocks(entry, pending)).collect();
    let blocking: Vec<_> = current.chain(old_names.iter().copied()).collect();
    let is_off = blocking.is_empty();
    let roll_back = |fault| {
        let put_back = put_back_or(fault, seen)?;
        // Some of the services that are off may have their new protocols by now. Those go on first, as the spec says.
        let partial = gateway_without(pending, spec, seen);
        let lacks_some = is_off && !seen.current.iter().any(|current| is_same(current, &partial));
        Ok(if lacks_some { vec![Operation::PutBack(partial)] } else { put_back })
    };
    if let Some(fault) = &seen.refusals.protocol_fault {
        let reverts = rollback::revert_protocols(seen);
        return if reverts.is_empty() { roll_back(fault.clone()) } else { Ok(reverts) };
    }
    let participants = match participants(spec, seen, pending) {
        Ok(participants) => participants,
        Err(fault) => return put_back_or(fault, seen),
    };

    let mut untried =
        Vec::from_iter(pending.iter().filter(|change| !seen.refusals.blocked_services.contains(change.id)));
    if !untried.is_empty() {
        // An offer to leave tcp is taken at once, so it comes after those that can only show an obstacle.
        untried.sort_by_key(|change| seen.protocol(change.id) == "tcp");
        let mut operations = vec![Operation::Check(seen.gateway(spec, spec.entry.clone()))];
        operations.extend(untried.into_iter().map(|change| Operation::OfferProtocol(change.defaults(seen))));
        return Ok(operations);
    }
    // Nobody takes a service off until all can, and it stays off only while the others are about to follow.
    if let Some(unprepared) = participants.iter().find(|peer| !peer.is_prepared) {
        return roll_back(waiting_for(unprepared));
    }
    if !is_off {
        let mut operations = vec![
            Operation::SaveRollback(rollback::state_with(&blocking, seen)),
            Operation::TakeOff(gateway_without(pending, spec, seen)),
        ];
        operations.extend(old_names.into_iter().cloned().map(Operation::Delete));
        return Ok(operations);
    }
    // Nobody writes the defaults until all have taken the service off.
    match participants.first() {
        Some(late) => Err(waiting_for(late)),
        None => Ok(pending.iter().map(|change| Operation::SetProtocol(change.defaults(seen))).collect()),
    }
}

fn waiting_for(peer: &Peer) -> Fault {
    let name = &peer.resource.name;
    let problem = format!("the protocol changes together with the ingress `{name}`, which has yet to let go");
    Fault::awaited(Reason::ProtocolMismatch, problem).with_hint("See that resource's status")
}

fn gateway_without(pending: &[PendingChange], spec: &IngressSpec, seen: &Seen) -> ConfigEntry {
    let is_pending = |route: &Route| {
        let id = seen.implied.id(&gateway::service_address(spec, route, &seen.implied));
        pending.iter().any(|change| *change.id == id)
    };
    let mut entry = spec.entry.clone();
    entry.listeners.iter_mut().for_each(|listener| listener.services.retain(|route| !is_pending(route)));
    entry.listeners.retain(|listener| !listener.services.is_empty());
    seen.gateway(spec, entry)
}

/// Lists the defaults that pillion created, and that no spec and no entry has a use for, as far as can be known.
pub(crate) fn unneeded_defaults(seen: &Seen) -> impl Iterator<Item = &ConfigEntry> {
    let is_needed = |service: &String| {
        let wildcard = Tenancy::split(service).0.qualify("*");
        seen.nearby.is_partial
            || seen.services.contains_key(service)
            || seen.nearby.dependents.iter().any(|entry| dependents::uses(entry, service))
            || !seen.peers_on(service).is_empty()
            || seen.refusals.needed_defaults.contains(service)
            || seen.nearby.gateways.iter().any(|gateway| {
                routes_to(gateway, service)
                    || protocols_for(gateway, &wildcard).any(|protocol| protocol == seen.protocol(service))
            })
    };
    let ours = seen.defaults.iter().filter(|(_, entry)| gateway::is_only_our_protocol(entry, &seen.marks.owner));
    ours.filter(move |(service, _)| !is_needed(service)).map(|(_, entry)| entry)
}

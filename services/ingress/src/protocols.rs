//! Changing services' protocols in an order that Consul accepts. No I/O.
//!
//! Consul refuses a listener that differs from its service's protocol, and a protocol that differs
//! from a listener, but for a plain service leaving tcp. So the service comes off every gateway,
//! its defaults are written, and it goes back on. Each state on the way tells what comes next, so
//! only the way back has to be stored.

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{Entry, IngressSpec, Listener, Protocol, Route};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, decode};

use crate::address::{Address, id};
use crate::compare::same;
use crate::dependents;
use crate::entries::{self, protocols_for};
use crate::marks::{self, OWNER};
use crate::plan::{Seen, Step};
use crate::undo::{self, put_back_or};
use crate::wants::{self, Want};

/// A service whose protocol is not yet the wanted one.
struct Pending {
    service: String,
    address: Address,
    wanted: Protocol,
}

impl Seen {
    pub(crate) fn protocol(&self, service: &str) -> String {
        let partition = Tenancy::split(service).0.partition;
        let is_its = |entry: &&ConfigEntry| Tenancy::split(&id(entry)).0.partition == partition;
        entries::protocol(self.defaults.get(service), self.proxy_defaults.iter().find(is_its))
    }

    pub(crate) fn siblings_on(&self, service: &str) -> &[Want] {
        self.siblings.get(service).map_or(&[], Vec::as_slice)
    }
}

impl Pending {
    /// The protocol of the listener by which `gateway` stands in the way, if it does.
    fn is_blocked_by<'a>(&'a self, gateway: &'a ConfigEntry) -> Option<&'a str> {
        protocols_for(gateway, &self.service).find(|protocol| *protocol != self.wanted.to_string())
    }
}

fn pending(spec: &IngressSpec, seen: &Seen) -> Vec<Pending> {
    let managed = wants::protocols(spec, &seen.fallback).into_iter().filter(|_| spec.manage_protocols);
    let differs = managed.filter(|(service, (_, wanted))| seen.protocol(service) != wanted.to_string());
    differs.map(|(service, (address, wanted))| Pending { service, address, wanted }).collect()
}

pub(crate) fn pending_services(spec: &IngressSpec, seen: &Seen) -> Vec<String> {
    pending(spec, seen).into_iter().map(|change| change.service).collect()
}

pub(crate) fn check_rivals(spec: &IngressSpec, seen: &Seen) -> Result<(), Fault> {
    for (service, (Address { name, tenancy }, ours)) in wants::protocols(spec, &seen.fallback) {
        let is_rival = |other: &&Want| other.protocol != ours && (other.manages || spec.manage_protocols);
        if let Some(Want { resource, protocol, .. }) = seen.siblings_on(&service).iter().find(is_rival) {
            let problem = format!(
                "this wants {ours} for {}{tenancy}, and the ingress `{}` wants {protocol}",
                quote(&name),
                resource.name
            );
            return Err(Fault::awaited(Reason::ProtocolMismatch, problem)
                .with_hint("A service has one protocol: give it the same one in both"));
        }
    }
    Ok(())
}

/// The resources whose gateways have to let go of a pending service too, and will. Anything else in the way is the error.
fn companions<'a>(key: &Key, spec: &IngressSpec, seen: &'a Seen, pending: &[Pending]) -> Result<Vec<&'a Want>, Fault> {
    check_rivals(spec, seen)?;
    let mut companions = Vec::new();
    for change in pending {
        let is_anothers = |entry: &&ConfigEntry| entry.meta(OWNER).is_some_and(|owner| owner != seen.owner.as_str());
        if let Some(foreign) = seen.defaults.get(&change.service).filter(is_anothers).filter(|_| !spec.adopt) {
            return Err(seen.not_ours(key, foreign));
        }
        for entry in seen.dependents.iter().filter(|entry| dependents::uses(entry, &change.service)) {
            dependents::check_change(entry, &change.address, &seen.protocol(&change.service), change.wanted)?;
        }
        let is_this = |gateway: &ConfigEntry| {
            id(gateway) == seen.fallback.id(&seen.fallback.gateway(key, spec)) || seen.is_ours(key, gateway)
        };
        for gateway in seen.gateways.iter().filter(|gateway| !is_this(gateway)) {
            let Some(protocol) = change.is_blocked_by(gateway) else { continue };
            let resource = marks::resource(gateway, &seen.owner);
            match seen.siblings_on(&change.service).iter().find(|other| Some(other.resource.name.as_str()) == resource)
            {
                Some(sibling) if sibling.manages => companions.push(sibling),
                _ => {
                    let (name, theirs) =
                        (quote(&change.address.name), format!("{}{}", quote(&gateway.name), gateway.tenancy));
                    let problem = format!(
                        "{name} cannot become {} while the gateway {theirs} has it behind {protocol}",
                        change.wanted
                    );
                    let fault = if resource.is_some() { Fault::awaited } else { Fault::stalled };
                    return Err(fault(Reason::ProtocolMismatch, problem).with_hint(format!(
                        "Take {name} off {theirs}, or declare that gateway with the same protocol and `manage_protocols: true`"
                    )));
                }
            }
        }
    }
    Ok(companions)
}

/// Whether the resource has done all that it can without taking a service off.
pub(crate) fn is_poised(key: &Key, spec: &IngressSpec, seen: &Seen) -> bool {
    let pending = pending(spec, seen);
    !pending.is_empty()
        && seen.lessons.refusal.is_none()
        && seen.lessons.setback.is_none()
        && pending.iter().all(|change| seen.lessons.blocked.contains(&change.service))
        && companions(key, spec, seen, &pending).is_ok()
}

/// `None` if every protocol is as it should be.
pub(crate) fn change(key: &Key, spec: &IngressSpec, seen: &Seen) -> Result<Option<Vec<Step>>, Fault> {
    let pending = pending(spec, seen);
    if pending.is_empty() {
        return Ok(None);
    }
    let gateway = |entry| seen.gateway(key, spec, entry);
    let defaults = |change: &Pending| {
        entries::defaults(&change.address, change.wanted, &seen.owner, seen.defaults.get(&change.service))
    };
    let blocks = |entry: &&ConfigEntry| pending.iter().any(|change| change.is_blocked_by(entry).is_some());
    let old_names: Vec<_> = seen.left_behind(key).filter(blocks).collect();
    let is_on = seen.current.iter().any(|entry| blocks(&entry)) || !old_names.is_empty();
    // Some of the services that are off may have their new protocols by now. Those go on as the spec says.
    let turn_back = |fault| -> Result<_, Fault> {
        let (steps, ahead) = (put_back_or(fault, key, seen)?, gateway(without(spec, &pending, seen)));
        let is_ahead = is_on || seen.current.iter().any(|current| same(current, &ahead));
        Ok(Some(if is_ahead { steps } else { vec![Step::PutBack(ahead)] }))
    };
    if let Some(fault) = seen.lessons.refusal.clone() {
        let reverts = undo::old_protocols(seen);
        return if reverts.is_empty() { turn_back(fault) } else { Ok(Some(reverts)) };
    }
    let companions = match companions(key, spec, seen, &pending) {
        Ok(companions) => companions,
        Err(fault) => return put_back_or(fault, key, seen).map(Some),
    };

    let mut untried: Vec<_> = pending.iter().filter(|change| !seen.lessons.blocked.contains(&change.service)).collect();
    // An offer to leave tcp is taken at once, so it comes after those that can only show an obstacle.
    untried.sort_by_key(|change| seen.protocol(&change.service) == "tcp");
    if !untried.is_empty() {
        let offers = untried.into_iter().map(|change| Step::Offer(defaults(change)));
        return Ok(Some([Step::Check(gateway(spec.entry.clone()))].into_iter().chain(offers).collect()));
    }
    // Nobody lets go until all can, and nobody writes the defaults until all have.
    let unready = companions.iter().find(|sibling| !sibling.is_poised);
    if let Some(late) = unready.or(companions.first().filter(|_| !is_on)) {
        let problem =
            format!("the protocol changes together with the ingress `{}`, which has yet to let go", late.resource.name);
        let fault = Fault::awaited(Reason::ProtocolMismatch, problem).with_hint("See that resource's status");
        // A service stays off only while the others are about to follow.
        return if unready.is_some() { turn_back(fault) } else { Err(fault) };
    }
    Ok(Some(if is_on {
        let touched = seen.current.iter().filter(blocks).chain(old_names.iter().copied());
        let undo = seen.undo.clone().with(touched, wants::protocols(spec, &seen.fallback).into_keys());
        let deletions = old_names.into_iter().cloned().map(Step::Delete);
        [Step::Store(undo), Step::TakeOff(gateway(without(spec, &pending, seen)))]
            .into_iter()
            .chain(deletions)
            .collect()
    } else {
        pending.iter().map(|change| Step::SetProtocol(defaults(change))).collect()
    }))
}

fn without(spec: &IngressSpec, pending: &[Pending], seen: &Seen) -> Entry {
    let is_pending = |route: &Route| {
        let service = seen.fallback.id(&seen.fallback.service(spec, route));
        pending.iter().any(|change| change.service == service)
    };
    let mut entry = spec.entry.clone();
    entry.listeners.iter_mut().for_each(|listener| listener.services.retain(|route| !is_pending(route)));
    entry.listeners.retain(|listener| !listener.services.is_empty());
    entry
}

/// Defaults that we made, and that neither this spec, nor another, nor any entry has a use for, as far as can be known.
pub(crate) fn unneeded<'a>(spec: Option<&IngressSpec>, seen: &'a Seen) -> impl Iterator<Item = &'a ConfigEntry> {
    let wanted = spec.map(|spec| wants::protocols(spec, &seen.fallback)).unwrap_or_default();
    let is_needed = move |service: &String| {
        let wildcard = Tenancy::split(service).0.qualify("*");
        seen.is_partial
            || wanted.contains_key(service)
            || seen.dependents.iter().any(|entry| dependents::uses(entry, service))
            || !seen.siblings_on(service).is_empty()
            || seen.lessons.needed.contains(service)
            || seen.gateways.iter().any(|gateway| {
                protocols_for(gateway, service).next().is_some()
                    || protocols_for(gateway, &wildcard).any(|protocol| protocol == seen.protocol(service))
            })
    };
    let ours = seen.defaults.iter().filter(|(_, entry)| entries::is_only_our_protocol(entry, &seen.owner));
    ours.filter(move |(service, _)| !is_needed(service)).map(|(_, entry)| entry)
}

/// Whether `gateway` has one of the spec's services.
pub(crate) fn concerns(spec: Option<&IngressSpec>, seen: &Seen, gateway: &ConfigEntry) -> bool {
    let wanted = spec.map(|spec| wants::protocols(spec, &seen.fallback)).unwrap_or_default();
    entries::routes(gateway).any(|(service, _)| wanted.contains_key(&service))
}

/// For defaults that Consul has refused although the service is off every gateway that was seen.
pub(crate) fn explain_refusal(fault: &Fault) -> Fault {
    // Only this reason stands for words about a listener.
    let (cause, hint) = if fault.reason == Reason::ProtocolMismatch {
        (
            "a gateway that the token cannot read, or that was just written, keeps the protocol from changing",
            "Give the token service:read on every gateway to see which, remove that obstacle, and run `pillion apply --force`",
        )
    } else {
        ("the protocol cannot change", "Remove what Consul's answer names, and run `pillion apply --force`")
    };
    Fault::stalled(fault.reason, format!("{cause}: {}", fault.message())).with_hint(hint)
}

/// Consul names the service and both protocols. This adds the listener.
pub(crate) fn place_mismatch(fault: Fault, gateway: &ConfigEntry) -> Fault {
    let listeners =
        gateway.fields.get("Listeners").and_then(|all| decode::typed::<Vec<Listener>>(all).ok()).unwrap_or_default();
    let is_named = |listener: &&Listener| {
        listener
            .services
            .iter()
            .any(|route| fault.message().contains(&format!("service {:?} has", route.name.as_str())))
    };
    match listeners.iter().find(is_named) {
        Some(listener) => {
            Fault::stalled(fault.reason, format!("on the listener on port {}, {}", listener.port, fault.message()))
        }
        None => fault,
    }
}

//! The entries of other kinds that rest on a service's protocol.

use pillion_consul::ConfigEntry;
use pillion_consul_config::fields::items;
use pillion_consul_config::{entry_id, service_id};
use pillion_schemas::kinds::ingress::Protocol;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::gateway::Service;

pub(crate) const INTENTIONS: &str = "service-intentions";
/// These kinds are named after their service. Consul itself guards those that only lead to it.
pub(crate) const PER_SERVICE: [&str; 3] = [INTENTIONS, "service-router", "service-splitter"];
/// These are an API gateway's routes. Consul lets their services' protocols change, and then closes their ports.
pub(crate) const ROUTES: [&str; 2] = ["http-route", "tcp-route"];
pub(crate) const TERMINATING_GATEWAY: &str = "terminating-gateway";

/// Finds the source of the first intention that has HTTP rules.
fn http_source(intentions: &ConfigEntry) -> Option<&str> {
    items(intentions.fields.get("Sources")).find(|source| items(source.get("Permissions")).next().is_some())?["Name"]
        .as_str()
}

/// Tells whether `entry` rests on the protocol of the service with this id.
pub(super) fn uses(entry: &ConfigEntry, service: &str) -> bool {
    if PER_SERVICE.contains(&entry.kind.as_str()) {
        return entry_id(entry) == service && (entry.kind != INTENTIONS || http_source(entry).is_some());
    }
    let in_rules = items(entry.fields.get("Rules")).flat_map(|rule| items(rule.get("Services")));
    let mut named = items(entry.fields.get("Services")).chain(in_rules);
    named.any(|named| service_id(entry, named).as_deref() == Some(service))
}

/// Fails if `entry`, which [`uses`] the service, works with its `current` protocol and would not with the wanted one.
pub(super) fn check_change(entry: &ConfigEntry, service: &Service, current: &str) -> Result<(), Fault> {
    let (wanted, service) = (service.protocol, &service.address);
    let obstacle = match entry.kind.as_str() {
        INTENTIONS if wanted == Protocol::Tcp => {
            format!("the intention from {} to it has HTTP permissions", quote(http_source(entry).unwrap_or_default()))
        }
        "http-route" if current != "tcp" && wanted != Protocol::Http => {
            format!("the http-route {}{} leads to it", quote(&entry.name), entry.tenancy)
        }
        "tcp-route" if current == "tcp" => format!("the tcp-route {}{} leads to it", quote(&entry.name), entry.tenancy),
        _ => return Ok(()),
    };
    let problem = format!("{}{} cannot become {wanted} while {obstacle}", quote(&service.name), service.tenancy);
    let hint = format!("Change or delete the {} entry {}, or keep {current}", entry.kind, quote(&entry.name));
    Err(Fault::stalled(Reason::ProtocolMismatch, problem).with_hint(hint))
}

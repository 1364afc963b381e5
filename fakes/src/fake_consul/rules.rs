//! What Consul requires of entries together, in its words. The rules share no code with the writer's own.
//!
//! They know service-defaults, ingress gateways, and routers, splitters and resolvers that stay within one service.

use serde_json::Value;

use super::entries::Entries;
use super::text;

const GATEWAY: &str = "ingress-gateway";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Judges the entries after this one was written or deleted. Consul looks only at those that it may concern.
pub(super) fn check(entries: &Entries, kind: &str, name: &str) -> Result<(), String> {
    if kind == GATEWAY {
        return entries.find(kind, name).map_or(Ok(()), |gateway| check_gateway(entries, gateway, true));
    }
    check_chain(entries, name)?;
    let gateways = entries.all().filter(|entry| entry["Kind"] == GATEWAY);
    let mut concerned = gateways.filter(|gateway| routes(gateway).any(|(service, _)| service == name));
    concerned.try_for_each(|gateway| check_gateway(entries, gateway, false))
}

fn protocol<'a>(entries: &'a Entries, service: &str) -> &'a str {
    entries.find("service-defaults", service).and_then(|defaults| defaults["Protocol"].as_str()).unwrap_or("tcp")
}

/// Lists each service of a gateway, with its listener's protocol.
fn routes(gateway: &Value) -> impl Iterator<Item = (&str, &str)> {
    items(&gateway["Listeners"]).flat_map(|listener| {
        let protocol = listener["Protocol"].as_str().unwrap_or("tcp");
        items(&listener["Services"]).map(move |service| (text(service, "Name"), protocol))
    })
}

fn is_routed(entries: &Entries, service: &str) -> bool {
    ["service-router", "service-splitter"].iter().any(|kind| entries.find(kind, service).is_some())
}

/// A tcp listener that is already stored may stay when its service leaves tcp, unless that is routed or split.
fn check_gateway(entries: &Entries, gateway: &Value, is_being_written: bool) -> Result<(), String> {
    for (service, listener) in routes(gateway) {
        let own = protocol(entries, service);
        let may_differ = !is_being_written && listener == "tcp" && !is_routed(entries, service);
        if own != listener && !may_differ {
            return Err(format!(
                "service {service:?} has protocol {own:?}, which does not match defined listener protocol {listener:?}"
            ));
        }
    }
    Ok(())
}

fn check_chain(entries: &Entries, service: &str) -> Result<(), String> {
    let [splitter, resolver] = ["service-splitter", "service-resolver"].map(|kind| entries.find(kind, service));
    for split in splitter.iter().flat_map(|splitter| items(&splitter["Splits"])) {
        let subset = text(split, "ServiceSubset");
        if !subset.is_empty() && resolver.is_none_or(|resolver| resolver["Subsets"].get(subset).is_none()) {
            return Err(format!("service {service:?} does not have a subset named {subset:?}"));
        }
    }
    if is_routed(entries, service) && protocol(entries, service) == "tcp" {
        return Err(format!(
            "discovery chain {service:?} uses a protocol \"tcp\" that does not permit advanced routing or splitting behavior"
        ));
    }
    Ok(())
}

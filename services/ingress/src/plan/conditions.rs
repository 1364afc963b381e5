//! Whether Consul has put an API gateway or a route to work.
//!
//! Consul says so in conditions, which it writes some time after the entry, and only if they change. They do not say
//! which version of the entry they are about. So good ones count only if the entries as they are now bear them out.

use pillion_consul::ConfigEntry;
use pillion_consul_config::EntryId;
use pillion_consul_config::fields::{items, text};
use pillion_schemas::kinds::entry::{Condition, EntryKind};
use pillion_schemas::text::quote;
use serde_json::Value;

use crate::order::facts::{Listener, Route, TCP};
use crate::order::{Cause, Facts, Graph, Problem, View, rules};

#[derive(Debug, Default, PartialEq)]
pub(crate) enum Judgement {
    #[default]
    Working,
    Broken(String),
    /// Consul has not put it to work, though nothing can be seen to be wrong. It may only be behind.
    Doubtful(String),
}

pub(crate) fn of(entry: &ConfigEntry) -> Vec<Condition> {
    let condition = |one: &Value| Condition {
        r#type: text(one, "Type").into(),
        status: text(one, "Status").into(),
        reason: text(one, "Reason").into(),
        message: text(one, "Message").into(),
        gateway: text(&one["Resource"], "Name").into(),
        listener: text(&one["Resource"], "SectionName").into(),
    };
    items(entry.fields.get("Status").and_then(|status| status.get("Conditions"))).map(condition).collect()
}

/// With a graph that `is_partial`, only the conditions are gone by.
pub(super) fn judge(graph: &Graph, id: &EntryId, entry: &ConfigEntry, is_partial: bool) -> Judgement {
    let conditions = of(entry);
    let is_bad = |one: &&Condition| one.status != if one.r#type == "Conflicted" { "False" } else { "True" };
    // A gateway's `Accepted` only sums up its listeners, and a route is unbound whenever it is not accepted.
    let says_less = |one: &&Condition| (one.r#type == "Accepted") != id.kind.is_route();
    let theirs = conditions
        .iter()
        .filter(is_bad)
        .min_by_key(says_less)
        .map(|one| format!("Consul says that {} is {}: {}: {}", one.r#type, one.status, one.reason, one.message));
    let facts = graph.current(id);
    let (flaw, lag) = match facts.as_deref() {
        Some(Facts::ApiGateway(listeners)) => (gateway_flaw(graph, id, listeners), gateway_lag(listeners, &conditions)),
        Some(Facts::Route(route)) => {
            (route_flaw(graph, id, route), route_lag(graph, id, route, &conditions, is_partial))
        }
        _ => (None, None),
    };
    match (flaw.filter(|_| !is_partial), theirs) {
        (Some(flaw), Some(theirs)) => Judgement::Broken(format!("{flaw}. {theirs}")),
        (Some(flaw), None) => Judgement::Broken(flaw),
        (None, theirs) => theirs.or(lag).map_or(Judgement::Working, Judgement::Doubtful),
    }
}

/// Lists the entries that a judgement rests on.
pub(super) fn grounds(graph: &Graph, id: &EntryId) -> Vec<EntryId> {
    let facts = graph.current(id);
    let named = facts.iter().flat_map(|facts| facts.links()).chain([id]);
    let bound = named.clone().filter(|one| one.kind == EntryKind::ApiGateway).map(bound_of);
    let splitters =
        named.clone().filter(|one| one.kind == EntryKind::ServiceDefaults).map(|one| one.of_kind(EntryKind::Splitter));
    named.cloned().chain(bound).chain(splitters).chain([id.global(EntryKind::ProxyDefaults)]).collect()
}

fn bound_of(gateway: &EntryId) -> EntryId {
    gateway.of_kind(EntryKind::BoundApiGateway)
}

fn broken_rule(graph: &Graph, id: &EntryId) -> Option<String> {
    // Versions of Consul differ in whether defaults that name no protocol inherit one.
    let is_uncertain =
        |service: &EntryId| Facts::defaults(graph.current(service)).is_some_and(|own| own.protocol.is_none());
    let problems = rules::problems(View::current(graph), id, false);
    let is_certain = |problem: &&Problem| {
        matches!(problem.cause, Cause::SplitTwice(_)) || !problem.service().is_some_and(is_uncertain)
    };
    let problem = problems.iter().find(is_certain)?;
    Some(problem.describe("is"))
}

fn gateway_flaw(graph: &Graph, id: &EntryId, listeners: &[Listener]) -> Option<String> {
    broken_rule(graph, id).or_else(|| listeners.iter().find_map(|listener| conflict(graph, id, listener)))
}

fn route_flaw(graph: &Graph, id: &EntryId, route: &Route) -> Option<String> {
    let with_parent = |(gateway, section): &(EntryId, String)| {
        let facts = graph.current(gateway)?;
        let Facts::ApiGateway(listeners) = &*facts else { return None };
        let mut fitting = listeners.iter().filter(|listener| fits(id, route, section, listener)).peekable();
        if fitting.peek().is_none() {
            let called = if section.is_empty() { String::new() } else { format!(" called {}", quote(section)) };
            return Some(format!("{gateway} has no listener{called} that fits its protocol and hostnames"));
        }
        broken_rule(graph, gateway).or_else(|| fitting.find_map(|listener| conflict(graph, gateway, listener)))
    };
    match (route.services.is_empty(), route.parents.is_empty()) {
        (true, _) => Some("the route names no service".into()),
        (_, true) => Some("the route has no `Parents`, so no gateway serves it".into()),
        _ => broken_rule(graph, id).or_else(|| route.parents.iter().find_map(with_parent)),
    }
}

fn fits(id: &EntryId, route: &Route, section: &str, listener: &Listener) -> bool {
    let is_served = |host: &String| match listener.hostname.strip_prefix('*') {
        Some(suffix) => host.ends_with(suffix.trim_start_matches('.')),
        None => listener.hostname.is_empty() || listener.hostname == *host,
    };
    (section.is_empty() || section == listener.name)
        && (listener.protocol == TCP) == (id.kind == EntryKind::TcpRoute)
        && (route.hostnames.is_empty() || route.hostnames.iter().any(is_served))
}

/// Consul binds a second route to a tcp listener, and calls both bound, but only one gets the connections.
fn conflict(graph: &Graph, gateway: &EntryId, listener: &Listener) -> Option<String> {
    let is_on_it = |id: &&EntryId| match graph.current(id).as_deref() {
        Some(Facts::Route(route)) => {
            route.parents.iter().any(|(parent, section)| parent == gateway && fits(id, route, section, listener))
        }
        _ => false,
    };
    let mut routes = (listener.protocol == TCP).then(|| graph.users(gateway))?.filter(is_on_it);
    let (first, second) = (routes.next()?, routes.next()?);
    Some(format!("{first} and {second} are both on the listener {}, which takes one", quote(&listener.name)))
}

const UNJUDGED: &str = "Consul has yet to judge this version of the entry";

fn gateway_lag(listeners: &[Listener], conditions: &[Condition]) -> Option<String> {
    let is_judged = |listener: &Listener| conditions.iter().any(|one| one.listener == listener.name);
    (!listeners.iter().all(is_judged)).then(|| UNJUDGED.into())
}

/// Envoy is configured from the bound-api-gateway entry, which Consul writes after the conditions.
fn route_lag(graph: &Graph, id: &EntryId, route: &Route, conditions: &[Condition], is_partial: bool) -> Option<String> {
    route.parents.iter().find_map(|(gateway, section)| {
        let is_about_it =
            |one: &Condition| gateway.beside(gateway.kind, &one.gateway) == *gateway && one.listener == *section;
        if !conditions.iter().any(|one| one.r#type == "Bound" && is_about_it(one)) {
            return Some(UNJUDGED.into());
        }
        let is_bound = match graph.current(&bound_of(gateway)).as_deref() {
            Some(Facts::Bound(routes)) => {
                routes.iter().any(|(one, on)| one == id && (section.is_empty() || on == section))
            }
            _ => is_partial,
        };
        (!is_bound).then(|| format!("Consul has yet to add the route to {gateway}"))
    })
}

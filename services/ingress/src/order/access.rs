//! Who may reach a service, and whether a change lets someone in whom both the present and the declared state keep out.
//!
//! If no change does that, then by induction no state on the way allows what the first and the last both deny.

use std::collections::BTreeSet;

use pillion_consul_config::EntryId;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::EntryKind::*;
use pillion_schemas::kinds::entry::is_http_like;

use super::facts::{Facts, Rule, Source};
use super::problem::{Cause, Problem};
use super::view::{Reader, View};

/// No service can have this name, so it stands for all that no entry names.
const ANY_OTHER: &str = "\0";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Client {
    Service(Source),
    /// Someone outside the mesh comes through `gateway`, as the ingress gateway or the route `front` says.
    Outside {
        front: EntryId,
        gateway: EntryId,
    },
    /// Someone connects with no certificate.
    Plaintext,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Denied,
    /// No intention matches, so the ACLs' default policy decides.
    ByDefault,
    /// Some requests get through. The digests are of the HTTP permissions and of the JWT requirement.
    Partial(Option<u64>, Option<u64>),
    Allowed,
}

impl Access {
    fn is_within(self, other: Self) -> bool {
        self == Self::Denied || other == Self::Allowed || self == other
    }
}

#[derive(Default)]
pub(super) struct Effects {
    pub(super) leaks: Vec<Problem>,
    /// Whether the change lets anyone in who is kept out now.
    pub(super) opens: bool,
    /// This entry is being written, and the two changes together might leak where neither does alone.
    pub(super) races_with: Option<EntryId>,
}

pub(super) fn effects(before: View, after: View, id: &EntryId) -> Effects {
    let (graph, mut effects) = (before.graph, Effects::default());
    for (client, service) in concerned(before, after, id) {
        let mut readers = [before, after, View::target(graph)].map(View::reader);
        let [old, new, last] = readers.each_mut().map(|reader| access(reader, &client, &service));
        let involved = BTreeSet::from_iter(readers.into_iter().flat_map(|reader| reader.read));
        let others = Vec::from_iter(involved.iter().filter(|other| *other != id && before.is_pending(other)));
        if let Some(busy) = others.iter().find(|other| others.len() > 1 && graph.is_busy(other)) {
            effects.races_with = Some((*busy).clone());
        }
        effects.opens |= !new.is_within(old);
        if !new.is_within(old) && !new.is_within(last) {
            let subject = match client {
                Client::Outside { front, .. } => front,
                Client::Service(_) => service.of_kind(Intentions),
                Client::Plaintext => service.clone(),
            };
            effects.leaks.push(Problem { subject, cause: Cause::Opens(service), involved: Vec::from_iter(involved) });
        }
    }
    effects
}

/// Lists each client and service between which a change to this entry can make a difference.
fn concerned(before: View, after: View, id: &EntryId) -> Vec<(Client, EntryId)> {
    let graph = before.graph;
    let every_service = || graph.services().into_iter().chain([id.beside(ServiceDefaults, ANY_OTHER)]);
    let with_clients = |service: EntryId| {
        let clients = clients(&[before, after, View::target(graph)], after, &service);
        clients.into_iter().map(move |client| (client, service.clone()))
    };
    let through = |front: &EntryId| {
        let facts = after.get(front);
        let named = facts.iter().flat_map(|facts| facts.links()).filter(|named| named.kind == ServiceDefaults);
        let mut services = BTreeSet::from_iter(named.cloned());
        if services.iter().any(EntryId::is_wildcard) {
            services.extend(every_service());
        }
        let clients = outside_clients(after, front);
        Vec::from_iter(services.iter().flat_map(|service| clients.iter().map(|one| (one.clone(), service.clone()))))
    };
    match id.kind {
        ProxyDefaults => every_service().flat_map(with_clients).collect(),
        Intentions if id.is_wildcard() => every_service().flat_map(with_clients).collect(),
        Intentions | ServiceDefaults => with_clients(id.service()).collect(),
        IngressGateway | HttpRoute | TcpRoute => through(id),
        ApiGateway => graph.users(id).flat_map(through).collect(),
        _ => Vec::new(),
    }
}

fn clients(views: &[View], after: View, service: &EntryId) -> BTreeSet<Client> {
    let other = Source { service: service.beside(ServiceDefaults, ANY_OTHER), origin: String::new() };
    let mut clients = BTreeSet::from([Client::Plaintext, Client::Service(other)]);
    for id in [service.of_kind(Intentions), service.beside(Intentions, "*")] {
        for facts in views.iter().filter_map(|view| view.get(&id)) {
            if let Facts::Intentions(intentions) = &*facts {
                clients.extend(intentions.sources.iter().map(|(source, _)| Client::Service(source.clone())));
            }
        }
    }
    let fronts = after.graph.users(service).chain(after.graph.users(&service.beside(ServiceDefaults, "*")));
    clients.extend(fronts.flat_map(|front| outside_clients(after, front)));
    clients
}

fn outside_clients(view: View, front: &EntryId) -> Vec<Client> {
    let through = |gateway: &EntryId| Client::Outside { front: front.clone(), gateway: gateway.clone() };
    match view.get(front).as_deref() {
        Some(Facts::Ingress(_)) => vec![through(front)],
        Some(Facts::Route(route)) => route.parents.iter().map(|(gateway, _)| through(gateway)).collect(),
        _ => Vec::new(),
    }
}

fn access(reader: &mut Reader, client: &Client, service: &EntryId) -> Access {
    match client {
        Client::Service(source) => by_intentions(reader, source, service),
        Client::Outside { front, gateway } => {
            // The intentions are read either way, so that they count as involved.
            let inside = by_intentions(reader, &Source { service: gateway.service(), origin: String::new() }, service);
            if is_exposed(reader, front, gateway, service) { inside } else { Access::Denied }
        }
        Client::Plaintext => {
            let mut mode = |id: &EntryId| reader.defaults(id).and_then(|defaults| defaults.is_permissive);
            let is_permissive = mode(service).or_else(|| mode(&service.global(ProxyDefaults)));
            if is_permissive == Some(true) { Access::Allowed } else { Access::Denied }
        }
    }
}

fn is_exposed(reader: &mut Reader, front: &EntryId, gateway: &EntryId, service: &EntryId) -> bool {
    match reader.get(front).as_deref() {
        Some(Facts::Ingress(routes)) => routes.iter().any(|(named, protocol)| {
            named == service || (named.is_wildcard() && *protocol == reader.protocol(service))
        }),
        Some(Facts::Route(route)) => {
            let is_parent = route.parents.iter().any(|(parent, _)| parent == gateway);
            route.services.contains(service) && is_parent && reader.get(gateway).is_some()
        }
        _ => false,
    }
}

/// The intentions of the service itself outrank those of `*`, and in each an exact source outranks a wildcard.
fn by_intentions(reader: &mut Reader, source: &Source, service: &EntryId) -> Access {
    let partition = source.service.address().tenancy.partition;
    let anywhere = EntryId::new(SERVICE_DEFAULTS, &Tenancy::new(partition.as_deref(), Some("*")), "*");
    let names = [source.service.clone(), source.service.beside(ServiceDefaults, "*"), anywhere];
    for id in [service.of_kind(Intentions), service.beside(Intentions, "*")] {
        let facts = reader.get(&id);
        let Some(Facts::Intentions(intentions)) = facts.as_deref() else { continue };
        let find = |name: &EntryId| {
            intentions.sources.iter().find(|(one, _)| one.service == *name && one.origin == source.origin)
        };
        let Some((_, rule)) = names.iter().find_map(find) else { continue };
        // Only an HTTP listener looks at a JWT.
        let jwt = intentions.jwt.filter(|_| is_http_like(&reader.protocol(service)));
        return match (*rule, jwt) {
            (Rule::Deny, _) => Access::Denied,
            (Rule::Allow, None) => Access::Allowed,
            (Rule::Allow, jwt) => Access::Partial(None, jwt),
            (Rule::Http(permissions), jwt) => Access::Partial(Some(permissions), jwt),
        };
    }
    Access::ByDefault
}

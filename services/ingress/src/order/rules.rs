//! The rules between entries: those that Consul checks on every write, and those of API gateways, which it checks
//! only afterwards.

use std::collections::BTreeSet;
use std::sync::Arc;

use pillion_consul_config::EntryId;
use pillion_schemas::kinds::entry::EntryKind::{self, *};
use pillion_schemas::kinds::entry::is_http_like;

use super::access;
use super::chain::{Chain, compile};
use super::facts::{Facts, Route, TCP};
use super::problem::{Cause, Force, Problem};
use super::view::{Changes, Reader, View};

/// What one change would do.
#[derive(Default)]
pub(super) struct Effects {
    /// The change cannot be made now while there is any of these.
    pub(super) obstacles: Vec<Problem>,
    pub(super) access: access::Effects,
}

pub(super) fn effects(before: View, id: &EntryId, facts: Option<Arc<Facts>>) -> Effects {
    if before.get(id) == facts {
        return Effects::default();
    }
    let changes = Changes::from([(id.clone(), facts)]);
    let after = before.with(&changes);
    let subjects = affected(before, id);
    let mut obstacles = obstacles(before, after, id, &subjects);
    obstacles.extend(subjects.iter().flat_map(|subject| new_ends_of_exports(before, after, subject, &subjects)));
    let mut access = access::effects(before, after, id);
    obstacles.append(&mut access.leaks);
    Effects { obstacles, access }
}

/// Lists what would still be wrong around the entry once everything is as declared.
pub(super) fn lasting_problems(before: View, id: &EntryId) -> Vec<Problem> {
    obstacles(before, View::target(before.graph), id, &affected(before, id))
}

fn obstacles(before: View, after: View, id: &EntryId, subjects: &BTreeSet<EntryId>) -> Vec<Problem> {
    let mut all = Vec::from_iter(permissive_mode(before, after, id));
    for subject in subjects {
        let has = |view, problem: &Problem| problems(view, subject, false).iter().any(|other| other.is_same(problem));
        let counts = |problem: &Problem| match problem.force() {
            Force::Refused => true,
            _ if has(before, problem) => false,
            Force::BreaksOthers => true,
            Force::Breaks if is_sound(before, subject) => true,
            Force::Breaks | Force::Premature => !has(View::target(before.graph), problem),
        };
        all.extend(problems(after, subject, subject == id).into_iter().filter(counts));
    }
    // A chain's own problem says more than those of the gateways in front of it.
    all.sort_by_key(|problem| matches!(problem.cause, Cause::BrokenChain(_)));
    all
}

fn is_sound(view: View, id: &EntryId) -> bool {
    view.get(id).is_some() && problems(view, id, false).iter().all(|problem| problem.force() != Force::Breaks)
}

/// Lists the entries that a change to this one can break, itself included.
fn affected(view: View, id: &EntryId) -> BTreeSet<EntryId> {
    let graph = view.graph;
    let mut subjects = BTreeSet::from([id.clone()]);
    match id.kind {
        ProxyDefaults => {
            let kinds = [Resolver, Splitter, Router, Intentions, HttpRoute, TcpRoute, IngressGateway];
            subjects.extend(kinds.into_iter().flat_map(|kind| graph.of_kind(kind)).cloned());
        }
        ServiceDefaults | Resolver | Splitter | Router => {
            let (mut reached, mut open) = (BTreeSet::from([id.service()]), vec![id.service()]);
            while let Some(service) = open.pop() {
                subjects.extend([Resolver, Splitter, Router, Intentions].map(|kind| service.of_kind(kind)));
                for user in graph.users(&service) {
                    subjects.insert(user.clone());
                    if user.kind.is_in_chain() && reached.insert(user.service()) {
                        open.push(user.service());
                    }
                }
            }
        }
        _ => subjects.extend(graph.users(id).cloned()),
    }
    subjects
}

/// Lists what is wrong with one entry. Consul is stricter with a gateway that `is_written` than with one that stays.
pub(crate) fn problems(view: View, subject: &EntryId, is_written: bool) -> Vec<Problem> {
    let Some(facts) = view.get(subject) else { return Vec::new() };
    let mut checker = Checker { view, subject, found: Vec::new() };
    match &*facts {
        Facts::Routing(_) => checker.own_chain(),
        Facts::Resolver(resolver) => {
            checker.own_chain();
            checker.exist(&resolver.sameness_groups);
        }
        Facts::Intentions(intentions) => {
            checker.exist(intentions.providers.iter().chain(&intentions.sameness_groups));
            if let Some(source) = intentions.first_http_source().filter(|_| !subject.is_wildcard()) {
                checker.check(|reader| {
                    let has = compile(reader, &subject.service()).ok()?.protocol;
                    let (service, source) = (subject.service(), source.service.clone());
                    (!is_http_like(&has)).then_some(Cause::HttpPermissions { service, has, source })
                });
            }
        }
        Facts::Ingress(routes) => {
            checker.has_no_namesake(TerminatingGateway);
            for (service, needs) in routes.iter().filter(|(service, _)| !service.is_wildcard()) {
                let is_tolerated = |chain: &Chain| !is_written && needs == TCP && chain.routed_by.is_none();
                checker.leads_to(service, needs, |chain| chain.protocol == *needs || is_tolerated(chain));
            }
        }
        Facts::Services(_) if subject.kind == TerminatingGateway => checker.has_no_namesake(IngressGateway),
        Facts::Services(exported) => exported.iter().for_each(|service| {
            checker.check(|reader| compile(reader, service).ok()?.goes_abroad.then(|| Cause::Exported(service.clone())))
        }),
        Facts::ApiGateway(listeners) => checker.exist(listeners.iter().flat_map(|listener| &listener.certificates)),
        Facts::Route(route) => checker.route(route),
        Facts::Defaults(_) | Facts::Mesh { .. } | Facts::Bound(_) | Facts::Other => {}
    }
    checker.found
}

struct Checker<'a> {
    view: View<'a>,
    subject: &'a EntryId,
    found: Vec<Problem>,
}

impl Checker<'_> {
    fn check(&mut self, look: impl FnOnce(&mut Reader) -> Option<Cause>) {
        let mut reader = self.view.reader();
        reader.read.push(self.subject.clone());
        if let Some(cause) = look(&mut reader) {
            self.found.push(Problem { subject: self.subject.clone(), cause, involved: reader.read });
        }
    }

    fn own_chain(&mut self) {
        let mut reader = self.view.reader();
        if let Err((subject, cause)) = compile(&mut reader, &self.subject.service()) {
            self.found.push(Problem { subject, cause, involved: reader.read });
        }
    }

    fn exist<'a>(&mut self, needed: impl IntoIterator<Item = &'a EntryId>) {
        for id in needed {
            self.check(|reader| reader.get(id).is_none().then(|| Cause::Missing(id.clone())));
        }
    }

    fn has_no_namesake(&mut self, kind: EntryKind) {
        let other = self.subject.of_kind(kind);
        self.check(|reader| reader.get(&other).map(|_| Cause::Clash(other)));
    }

    fn leads_to(&mut self, service: &EntryId, needs: &str, fits: impl FnOnce(&Chain) -> bool) {
        self.check(|reader| match compile(reader, service) {
            Ok(chain) if fits(&chain) => None,
            Ok(chain) => Some(Cause::Protocol { service: service.clone(), has: chain.protocol, needs: needs.into() }),
            Err(_) => Some(Cause::BrokenChain(service.clone())),
        });
    }

    fn route(&mut self, route: &Route) {
        self.exist(route.parents.iter().map(|(gateway, _)| gateway));
        let (view, needs) = (self.view, if self.subject.kind == HttpRoute { "http" } else { TCP });
        // The newest versions have listeners for http2 and grpc.
        let has_listener = |protocol: &str| {
            route.parents.iter().any(|(gateway, _)| match view.get(gateway).as_deref() {
                Some(Facts::ApiGateway(listeners)) => listeners.iter().any(|listener| listener.protocol == protocol),
                _ => false,
            })
        };
        let fits = |protocol: &str| protocol == needs || (needs != TCP && protocol != TCP && has_listener(protocol));
        route.services.iter().for_each(|service| self.leads_to(service, needs, |chain| fits(&chain.protocol)));
        for service in &route.weighted {
            self.check(|reader| reader.get(&service.of_kind(Splitter)).map(|_| Cause::SplitTwice(service.clone())));
        }
    }
}

/// Consul checks the mesh entry only at the moment when defaults become permissive.
fn permissive_mode(before: View, after: View, id: &EntryId) -> Option<Problem> {
    let is_permissive = |view: View| view.reader().defaults(id).is_some_and(|own| own.is_permissive == Some(true));
    if is_permissive(before) || !is_permissive(after) {
        return None;
    }
    let mesh = id.global(Mesh);
    let is_allowed = after.get(&mesh).as_deref() == Some(&Facts::Mesh { allows_permissive: true });
    (!is_allowed).then(|| Problem { subject: id.clone(), cause: Cause::PermissiveForbidden, involved: vec![mesh] })
}

/// While a tcp service is exported to a peer, Consul lets no change add to where its requests end.
fn new_ends_of_exports(before: View, after: View, subject: &EntryId, affected: &BTreeSet<EntryId>) -> Vec<Problem> {
    let facts = after.get(subject).filter(|_| subject.kind == ExportedServices);
    let Some(Facts::Services(exported)) = facts.as_deref() else { return Vec::new() };
    let mut checker = Checker { view: after, subject, found: Vec::new() };
    for service in exported.iter().filter(|service| affected.contains(&service.of_kind(Resolver))) {
        checker.check(|reader| {
            let (old, new) = (compile(&mut before.reader(), service).ok()?, compile(reader, service).ok()?);
            (!is_http_like(&new.protocol) && !new.ends.is_subset(&old.ends)).then(|| Cause::Exported(service.clone()))
        });
    }
    checker.found
}

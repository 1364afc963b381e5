//! Following a service's router, splitters and resolvers, as Consul does when it compiles a discovery chain.

use std::collections::BTreeSet;

use pillion_consul_config::EntryId;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::entry::is_http_like;

use super::facts::{Facts, Resolver, Target};
use super::problem::Cause;
use super::view::Reader;

#[derive(Default)]
pub(super) struct Chain {
    pub(super) protocol: String,
    /// This is the first router or splitter in the chain, if it has any.
    pub(super) routed_by: Option<EntryId>,
    /// Requests end at these services, each in a datacenter.
    pub(super) ends: BTreeSet<(EntryId, String)>,
    /// Whether a resolver leads to another datacenter, or redirects to a peer.
    pub(super) goes_abroad: bool,
}

/// The entry is the one whose link was being followed.
pub(super) type ChainError = (EntryId, Cause);

pub(super) fn compile(reader: &mut Reader, service: &EntryId) -> Result<Chain, ChainError> {
    let mut compiler = Compiler { reader, chain: Chain::default(), splitters: Vec::new(), finished: BTreeSet::new() };
    compiler.start(service)?;
    let chain = compiler.chain;
    match chain.routed_by {
        Some(entry) if !is_http_like(&chain.protocol) => {
            let service =
                chain.ends.first().filter(|_| entry.kind == EntryKind::Splitter).map_or(service, |end| &end.0);
            let needs = "http, http2 or grpc".into();
            Err((entry, Cause::Protocol { service: service.clone(), has: chain.protocol, needs }))
        }
        _ => Ok(chain),
    }
}

struct Compiler<'a, 'b> {
    reader: &'a mut Reader<'b>,
    chain: Chain,
    /// These splitters are being followed, the outermost first.
    splitters: Vec<EntryId>,
    finished: BTreeSet<EntryId>,
}

impl Compiler<'_, '_> {
    fn start(&mut self, service: &EntryId) -> Result<(), ChainError> {
        let whole =
            Target { service: service.clone(), subset: String::new(), datacenter: String::new(), is_in_peer: false };
        let router = service.of_kind(EntryKind::Router);
        let facts = self.reader.get(&router);
        let Some(Facts::Routing(targets)) = facts.as_deref() else {
            return self.split_or_resolve(&whole, &service.of_kind(EntryKind::Resolver));
        };
        self.chain.routed_by = Some(router.clone());
        self.record_protocol(service, &router)?;
        targets.iter().chain([&whole]).try_for_each(|target| self.split_or_resolve(target, &router))
    }

    fn split_or_resolve(&mut self, target: &Target, via: &EntryId) -> Result<(), ChainError> {
        let splitter = target.service.of_kind(EntryKind::Splitter);
        let facts = if target.subset.is_empty() && splitter != *via { self.reader.get(&splitter) } else { None };
        let Some(Facts::Routing(splits)) = facts.as_deref() else { return self.resolve(target.clone(), via, true) };
        if self.splitters.contains(&splitter) {
            return Err((via.clone(), Cause::Loop));
        }
        if self.finished.insert(splitter.clone()) {
            self.chain.routed_by.get_or_insert(splitter.clone());
            self.splitters.push(splitter.clone());
            splits.iter().try_for_each(|split| self.split_or_resolve(split, &splitter))?;
            self.splitters.pop();
        }
        Ok(())
    }

    fn resolve(&mut self, mut target: Target, via: &EntryId, may_fail_over: bool) -> Result<(), ChainError> {
        let (mut via, mut passed) = (via.clone(), BTreeSet::new());
        while !target.is_in_peer {
            self.record_protocol(&target.service, &via)?;
            if !passed.insert(target.clone()) {
                return Err((via, Cause::Loop));
            }
            let id = target.service.of_kind(EntryKind::Resolver);
            let facts = self.reader.get(&id);
            let resolver = match facts.as_deref() {
                Some(Facts::Resolver(resolver)) => Some(&**resolver),
                _ => None,
            };
            if let Some(next) = resolver.and_then(|resolver| self.redirect(&target, resolver)) {
                (target, via) = (next, id);
                continue;
            }
            if !target.subset.is_empty() && !resolver.is_some_and(|resolver| resolver.subsets.contains(&target.subset))
            {
                return Err((via, Cause::Subset { service: target.service, subset: target.subset }));
            }
            self.chain.ends.insert((target.service.clone(), target.datacenter.clone()));
            return resolver.map_or(Ok(()), |resolver| self.finish(&target, &id, resolver, may_fail_over));
        }
        Ok(())
    }

    /// Gives the next target, if the resolver sends this one on or picks a subset for it.
    fn redirect(&mut self, target: &Target, resolver: &Resolver) -> Option<Target> {
        let is_redirected_to_peer = resolver.redirect.as_ref().is_some_and(|to| to.is_in_peer);
        self.chain.goes_abroad |= is_redirected_to_peer || resolver.targets().any(|to| !to.datacenter.is_empty());
        let redirected = resolver.redirect.as_ref().map(|to| rewritten(target, to)).filter(|next| next != target);
        let picks_subset = target.subset.is_empty() && !resolver.default_subset.is_empty();
        redirected
            .or_else(|| picks_subset.then(|| Target { subset: resolver.default_subset.clone(), ..target.clone() }))
    }

    fn finish(
        &mut self,
        target: &Target,
        id: &EntryId,
        resolver: &Resolver,
        may_fail_over: bool,
    ) -> Result<(), ChainError> {
        let is_plain = resolver.subsets.is_empty() && resolver.targets().next().is_none();
        if !is_plain && self.reader.defaults(&target.service).is_some_and(|defaults| defaults.has_external_sni) {
            return Err((id.clone(), Cause::ExternalSni(target.service.clone())));
        }
        let has_own = resolver.failover.iter().any(|(subset, _)| *subset == target.subset);
        let chosen = if has_own { target.subset.as_str() } else { "*" };
        let failover = resolver.failover.iter().filter(|(subset, _)| may_fail_over && subset == chosen);
        failover.map(|(_, to)| rewritten(target, to)).try_for_each(|next| self.resolve(next, id, false))
    }

    /// All services in a chain must have one protocol.
    fn record_protocol(&mut self, service: &EntryId, via: &EntryId) -> Result<(), ChainError> {
        let has = self.reader.protocol(service);
        if self.chain.protocol.is_empty() {
            self.chain.protocol = has;
        } else if self.chain.protocol != has {
            let needs = self.chain.protocol.clone();
            return Err((via.clone(), Cause::Protocol { service: service.clone(), has, needs }));
        }
        Ok(())
    }
}

fn rewritten(target: &Target, to: &Target) -> Target {
    let kept_subset = if to.service == target.service { target.subset.as_str() } else { "" };
    let or = |given: &str, otherwise: &str| if given.is_empty() { otherwise.into() } else { given.into() };
    Target { subset: or(&to.subset, kept_subset), datacenter: or(&to.datacenter, &target.datacenter), ..to.clone() }
}

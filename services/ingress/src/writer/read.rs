//! Reading all that the planner needs for one resource.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use pillion_consul::{
    ConfigEntry, Listing, empty_if_enterprise_only, is_enterprise_only, is_unaddressable, is_unknown_kind,
};
use pillion_consul_config::defaults::{PROXY_DEFAULTS, SERVICE_DEFAULTS, proxy_defaults_address};
use pillion_consul_config::marks::{self, Marks, MessageMark};
use pillion_consul_config::{Address, entry_id, list_scope};
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, IngressSpec, Protocol};
use pillion_schemas::kinds::{Tenancy, fold_name};
use pillion_schemas::{Fault, Key, Severity};

use super::Writer;
use crate::gateway;
use crate::history::Refusals;
use crate::identity::Identity;
use crate::peers::Peer;
use crate::plan::dependents::{INTENTIONS, PER_SERVICE, ROUTES, TERMINATING_GATEWAY};
use crate::plan::{Nearby, Pacing, Seen, protocols};

/// Where answers may come from. Consul is asked for whatever the cache does not know.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Cache,
    Consul,
}

/// The first release put some services on record in a lower case that is not Consul's.
fn as_spelt_in(spec: Option<&IngressSpec>, service: Address) -> Address {
    let mut names = spec.into_iter().flat_map(|spec| spec.entry.routes()).map(|(_, route)| route.name.as_str());
    let name = names.find(|name| name.to_lowercase() == service.name).map_or(service.name, fold_name);
    Address { name, tenancy: service.tenancy }
}

/// One entry may have been read under two addresses.
fn by_id(entries: Vec<ConfigEntry>) -> BTreeMap<String, ConfigEntry> {
    entries.into_iter().map(|entry| (entry_id(&entry), entry)).collect()
}

/// A Consul that has no such kind, namespace or partition has no such entry.
fn empty_if_unsupported<T: Default>(read: Result<T, Fault>) -> Result<T, Fault> {
    empty_if_enterprise_only(read).or_else(|fault| if is_unknown_kind(&fault) { Ok(T::default()) } else { Err(fault) })
}

/// Makes the reads all at once, and keeps the entries that exist.
async fn existing(
    reads: impl Iterator<Item = impl Future<Output = Result<Option<ConfigEntry>, Fault>>>,
) -> Result<Vec<ConfigEntry>, Fault> {
    Ok(try_join_all(reads).await?.into_iter().flatten().collect())
}

impl Writer {
    pub(super) async fn read(
        &self,
        goal: &Goal<IngressSpec>,
        source: Source,
        refusals: &Refusals,
    ) -> Result<Seen, Fault> {
        let scan = self.scan.get().await?;
        let (key, spec, implied) = (&goal.key, goal.wanted(), self.cache.implied_tenancy());
        let stored = self.store.get(&key.name)?;
        let address = spec.map(|spec| gateway::address(key, spec, &implied));
        let managed = gateway::services(spec.filter(|spec| spec.manage_protocols), &implied);
        let services = Vec::from_iter(managed.into_values().map(|service| service.address));
        let unrecorded = scan.unrecorded.lock().get(&key.name).cloned().unwrap_or_default();
        let (mut old_gateways, mut old_services) = (Vec::new(), Vec::new());
        for identity in unrecorded.into_iter().chain(goal.stale.iter().map(|stale| Identity::parse(stale))) {
            match identity {
                Identity::Gateway(address) => old_gateways.push(address),
                Identity::Defaults(address) => old_services.push(as_spelt_in(goal.last_spec(), address)),
            }
        }
        let may_go_back = old_services.iter().filter(|_| !stored.rollback.entries.is_empty());
        let globals = services.iter().chain(may_go_back).map(|service| proxy_defaults_address(service, &implied));
        let globals = BTreeSet::from_iter(globals);
        let (mut current, proxy_defaults, new_defaults, mut others, mut defaults) = futures::try_join!(
            existing(address.iter().map(|address| self.get(source, ENTRY_KIND, address))),
            existing(globals.iter().map(|address| self.get(source, PROXY_DEFAULTS, address))),
            existing(services.iter().map(|address| self.get(source, SERVICE_DEFAULTS, address))),
            existing(old_gateways.iter().map(|address| self.get_old(Source::Consul, ENTRY_KIND, address))),
            existing(old_services.iter().map(|address| self.get_old(source, SERVICE_DEFAULTS, address))),
        )?;
        let current = current.pop();
        defaults.extend(new_defaults);
        // With a token of another namespace, the same address no longer leads to the entry that is on record.
        for owned in stored.owned.iter().filter(|_| spec.is_some()) {
            let was_found = current.iter().chain(&others).any(|entry| owned.is(entry));
            if let Some(id) = owned.id.as_deref().filter(|_| !was_found) {
                others.extend(self.get_old(Source::Consul, ENTRY_KIND, &Address::parse(id)).await?);
            }
        }
        // The record may have been lost with the bus. The marks in Consul were not.
        if matches!(goal.want, Want::Gone(None)) {
            let gateways;
            (gateways, defaults) = self.list_everything().await?;
            others.extend(gateways);
            old_services.extend(defaults.iter().map(Address::of));
        }

        // The answers may have shown what Consul chooses.
        let implied = self.cache.implied_tenancy();
        let message = MessageMark { stream: scan.stream, stamp: self.resources.stamp(key).unwrap_or_default() };
        let mut seen = Seen {
            key: key.clone(),
            marks: Marks { owner: self.owner.clone(), resource: key.name.clone(), message },
            services: gateway::services(spec, &implied),
            implied,
            stored,
            reclaimed: Vec::new(),
            is_declared_twice: current.as_ref().map_or(Ok(false), |entry| self.is_held_by_another(key, entry))?,
            current,
            others: by_id(others).into_values().collect(),
            defaults: by_id(defaults),
            proxy_defaults,
            nearby: Nearby::default(),
            peers: BTreeMap::new(),
            refusals: refusals.clone(),
            possible_deletion: scan.lost.filter(|_| !scan.marked.contains(&key.name)),
            pacing: Pacing::default(),
        };
        seen.reclaimed = seen.reclaim(goal, || self.resources.last_result(key).map(|result| result.modify_index));
        let pending = spec.map(|spec| protocols::pending(spec, &seen)).unwrap_or_default();
        let changing = Vec::from_iter(pending.iter().map(|change| change.id.clone()));
        seen.peers = self.find_peers(spec, &changing, &seen);
        if !changing.is_empty() || protocols::unneeded_defaults(&seen).next().is_some() {
            let near = Vec::from_iter(address.into_iter().chain(services).chain(old_services));
            self.read_nearby(&near, &changing, &mut seen).await?;
        }
        Ok(seen)
    }

    fn find_peers(&self, spec: Option<&IngressSpec>, changing: &[String], seen: &Seen) -> BTreeMap<String, Vec<Peer>> {
        let manages = spec.is_some_and(|spec| spec.manage_protocols);
        let mut peers = BTreeMap::new();
        for id in seen.services.keys().chain(seen.defaults.keys()) {
            // A thousand gateways may share a service, and at rest those that agree are of no interest.
            let matters = |peer: &Peer| match seen.services.get(id) {
                Some(own) if changing.is_empty() => {
                    peer.protocol != own.protocol && (manages || peer.manages_protocols)
                }
                _ => true,
            };
            peers.insert(id.clone(), self.peers.others(&seen.key, id, matters));
        }
        if self.peers.waits_indirectly(changing) {
            peers.values_mut().flatten().for_each(|peer| peer.is_prepared = false);
        }
        peers
    }

    /// The runtime keeps two resources from holding one address, but it cannot know that two addresses are one entry.
    fn is_held_by_another(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let other = marks::resource_of(entry, &self.owner).filter(|name| *name != key.name.as_str());
        other.and_then(|name| self.key_of(name)).map_or(Ok(false), |other| self.holds(&other, entry))
    }

    pub(super) async fn get(
        &self,
        source: Source,
        kind: &str,
        address: &Address,
    ) -> Result<Option<ConfigEntry>, Fault> {
        match self.cache.get(kind, address).filter(|_| source == Source::Cache) {
            Some(known) => Ok(known),
            None => self.cache.read(kind, address).await,
        }
    }

    /// Reads an address that is no longer wanted. Consul may have refused it all along, which must not block the way out.
    async fn get_old(&self, source: Source, kind: &str, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        match self.get(source, kind, address).await {
            Err(fault) if is_unaddressable(&fault) => {
                let listed = self.cache.scan(kind, &address.tenancy).await;
                let is_it = |entry: &ConfigEntry| fold_name(&entry.name) == fold_name(&address.name);
                empty_if_enterprise_only(listed.map(|mut entries| entries.find(is_it)))
            }
            read => empty_if_enterprise_only(read),
        }
    }

    /// Lists every gateway and all defaults in the writer's partition, in whatever namespace.
    pub(super) async fn list_everything(&self) -> Result<(Vec<ConfigEntry>, Vec<ConfigEntry>), Fault> {
        let list = async |scope: Tenancy| {
            let both =
                futures::try_join!(self.cache.list(ENTRY_KIND, &scope), self.cache.list(SERVICE_DEFAULTS, &scope));
            both.map(|(gateways, defaults)| (gateways.entries, defaults.entries))
        };
        // The token may not be allowed to ask the agent, and then the first list tells.
        let consul = &self.cache.consul;
        let is_open_source = consul.agent().await.is_ok_and(|agent| !agent.version.contains("+ent"));
        if !is_open_source {
            match list(Tenancy::new(consul.tenancy().partition.as_deref(), Some(Listing::ALL_NAMESPACES))).await {
                Err(fault) if is_enterprise_only(&fault) => {}
                listed => return listed,
            }
        }
        list(Tenancy::default()).await
    }

    /// Reads what may stand in the way of the `changing` services, or else what may need the defaults that are to go.
    async fn read_nearby(&self, near: &[Address], changing: &[String], seen: &mut Seen) -> Result<(), Fault> {
        // An entry in any namespace may name a service in any other, so whole partitions are listed.
        let chosen = Tenancy { partition: None, ..seen.implied.chosen.clone() };
        let scopes = BTreeSet::from_iter(near.iter().map(|address| list_scope(&address.tenancy.clone().or(&chosen))));
        (seen.nearby.gateways, seen.nearby.is_partial) = self.read_kinds(&[ENTRY_KIND], &scopes, &[], &[]).await?;
        let unneeded = Vec::from_iter(protocols::unneeded_defaults(seen).map(Address::of));
        if !changing.is_empty() {
            let to_tcp =
                changing.iter().map(|id| &seen.services[id]).filter(|service| service.protocol == Protocol::Tcp);
            let to_tcp = Vec::from_iter(to_tcp.map(|service| service.address.clone()));
            (seen.nearby.dependents, _) = self.read_kinds(&ROUTES, &scopes, &[INTENTIONS], &to_tcp).await?;
        } else if !unneeded.is_empty() {
            let listed = [&ROUTES[..], &[TERMINATING_GATEWAY]].concat();
            match self.read_kinds(&listed, &scopes, &PER_SERVICE, &unneeded).await {
                Err(fault) if fault.severity != Severity::Passing => {
                    tracing::warn!(%fault, "leaving the defaults, since what needs them cannot be read");
                    seen.nearby.is_partial = true;
                }
                read => (seen.nearby.dependents, seen.nearby.is_partial) = read?,
            }
        }
        Ok(())
    }

    /// Reads the `listed` kinds in `scopes` and the `named` kinds for `services`, and says whether a list was filtered.
    async fn read_kinds(
        &self,
        listed: &[&str],
        scopes: &BTreeSet<Tenancy>,
        named: &[&str],
        services: &[Address],
    ) -> Result<(Vec<ConfigEntry>, bool), Fault> {
        let (mut entries, mut is_partial) = (Vec::new(), false);
        for kind in listed {
            for scope in scopes {
                if let Some(listing) = empty_if_unsupported(self.cache.list(kind, scope).await.map(Some))? {
                    entries.extend(listing.entries);
                    is_partial |= listing.is_filtered;
                }
            }
        }
        for kind in named {
            for service in services {
                entries.extend(empty_if_unsupported(self.cache.read_uncached(kind, service).await)?);
            }
        }
        Ok((entries, is_partial))
    }
}

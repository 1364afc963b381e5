//! Reading a resource's own entries, and seeing to it that the graph has the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use futures::future::try_join_all;
use pillion_consul::{ConfigEntry, Listing, empty_if_enterprise_only, is_unaddressable, is_unknown_kind};
use pillion_consul_config::defaults::{SERVICE_DEFAULTS, proxy_defaults_address};
use pillion_consul_config::marks::{OWNER, resource_mark, secret_fields};
use pillion_consul_config::secrets;
use pillion_consul_config::{Address, EntryId, Freshness, list_scope};
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::entry::{Entry, EntryKind};
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::kinds::{Tenancy, fold_name};
use pillion_schemas::{Fault, Key, Kind};
use secrecy::ExposeSecret;

use super::{BASIC_KINDS, Writer};
use crate::declaration::{Declaration, writable_kinds};
use crate::identity::Identity;
use crate::plan::Seen;

/// Where answers may come from. Consul is asked for whatever the cache does not know.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Cache,
    Consul,
}

/// The first release put some services on record in a lower case that is not Consul's.
fn as_spelt_in(last: Option<&Declaration>, service: Address) -> Address {
    let mut names = last.into_iter().flat_map(|last| &last.managed).map(|managed| managed.address.name.as_str());
    let name = names.find(|name| name.to_lowercase() == service.name).map_or(service.name, fold_name);
    Address { name, ..service }
}

/// One entry may have been read under two addresses.
fn by_id(entries: Vec<ConfigEntry>) -> BTreeMap<EntryId, ConfigEntry> {
    entries.into_iter().map(|entry| (EntryId::of(&entry), entry)).collect()
}

/// A Consul that has no such kind, namespace or partition has no such entry.
pub(super) fn empty_if_unsupported<T: Default>(read: Result<T, Fault>) -> Result<T, Fault> {
    empty_if_enterprise_only(read).or_else(|fault| if is_unknown_kind(&fault) { Ok(T::default()) } else { Err(fault) })
}

/// Makes the reads all at once, and keeps the entries that exist.
async fn existing(
    reads: impl Iterator<Item = impl Future<Output = Result<Option<ConfigEntry>, Fault>>>,
) -> Result<Vec<ConfigEntry>, Fault> {
    Ok(try_join_all(reads).await?.into_iter().flatten().collect())
}

impl Writer {
    pub(super) async fn read(&self, mut goal: Goal<Declaration>, source: Source) -> Result<Box<Seen>, Fault> {
        let scan = self.scan.get().await?;
        // The scan may have found the goal to be outdated since the pass began.
        self.records.of(&goal.key).check_current(&goal.key)?;
        if let Want::Present(wanted) = &mut goal.want {
            self.fill_in_secrets(&mut wanted.entry).await?;
        }
        let (key, wanted, implied) = (&goal.key, goal.wanted(), self.cache.implied_tenancy());
        let stored = self.store.get(key)?;
        let address = wanted.map(Declaration::address);
        let services = Vec::from_iter(wanted.iter().flat_map(|wanted| &wanted.managed).map(|service| &service.address));
        let unrecorded = scan.unrecorded.lock().get(key).cloned().unwrap_or_default();
        let (mut old_entries, mut old_services) = (Vec::new(), Vec::new());
        for identity in unrecorded.into_iter().chain(goal.stale.iter().map(|stale| Identity::parse(key, stale))) {
            match identity {
                Identity::Entry(address) => old_entries.push(address),
                Identity::Defaults(address) => old_services.push(as_spelt_in(goal.last_spec(), address)),
            }
        }
        let globals = BTreeSet::from_iter(services.iter().map(|service| proxy_defaults_address(service, &implied)));
        let (mut current, _, new_defaults, mut others, mut defaults) = futures::try_join!(
            existing(address.iter().map(|address| self.get(source, address))),
            existing(globals.iter().map(|address| self.get(source, address))),
            existing(services.iter().map(|address| self.get(source, address))),
            existing(old_entries.iter().map(|address| self.get_old(source, address))),
            existing(old_services.iter().map(|address| self.get_old(source, address))),
        )?;
        let current = current.pop();
        defaults.extend(new_defaults);
        // With a token of another namespace, the same address no longer leads to the entry that is on record.
        for owned in stored.owned.iter().filter(|_| wanted.is_some()) {
            let was_found = current.iter().chain(&others).any(|entry| owned.is(entry));
            if let Some(address) = owned.address().filter(|_| !was_found) {
                others.extend(self.get_old(Source::Consul, &address).await?);
            }
        }
        // The record may have been lost with the bus. The marks in Consul were not.
        if matches!(goal.want, Want::Gone(None)) {
            let is_entry = key.kind.as_str() == Entry::NAME;
            let kinds = if is_entry { Vec::from_iter(writable_kinds()) } else { vec![ENTRY_KIND] };
            others.extend(self.search(&kinds, &format!("\"{}", resource_mark(key))).await?);
            if !is_entry {
                defaults = self.search(&[SERVICE_DEFAULTS], OWNER).await?;
            }
        }

        let mut seen = Box::new(Seen {
            marks: self.marks(key, scan.stream),
            // The answers may have shown what Consul chooses.
            implied: self.cache.implied_tenancy(),
            stored,
            reclaimed: Vec::new(),
            is_declared_twice: current.as_ref().map_or(Ok(false), |entry| self.is_held_by_another(key, entry))?,
            current,
            others: by_id(others).into_values().collect(),
            defaults: by_id(defaults),
            is_partial: false,
            surroundings: Default::default(),
            turn: Default::default(),
            history: Default::default(),
            possible_deletion: scan.lost.filter(|_| !scan.marked.contains(key)),
            pacing: Default::default(),
            goal,
        });
        seen.reclaimed = seen.reclaim(|| self.records.of(&seen.goal.key).reported_index(&seen.goal.key));
        Ok(seen)
    }

    pub(super) async fn fill_in_secrets(&self, entry: &mut ConfigEntry) -> Result<(), Fault> {
        for (path, name) in &secret_fields(entry) {
            secrets::insert(entry, path, self.secrets.read(name).await?.expose_secret());
        }
        Ok(())
    }

    /// Waits until the graph has the entries that this resource's may rest on, or that may rest on them.
    pub(super) async fn read_surroundings(&self, seen: &mut Seen, freshness: Freshness) -> Result<(), Fault> {
        use EntryKind::*;
        let is_entry = seen.goal.key.kind.as_str() == Entry::NAME;
        let manages = !seen.defaults.is_empty() || seen.goal.wanted().is_some_and(|wanted| !wanted.managed.is_empty());
        let wanted = seen.goal.wanted().map(|wanted| &wanted.entry);
        let own = Vec::from_iter(wanted.into_iter().chain(&seen.others).chain(seen.defaults.values()));
        let mut kinds = Vec::from(BASIC_KINDS);
        let looks_far = manages || self.has_entry_resources.load(Ordering::Relaxed) || is_entry;
        if looks_far {
            let chain = [Mesh, JwtProvider, Resolver, Splitter, Router, Intentions, ExportedServices];
            kinds.extend(
                chain.into_iter().chain([TerminatingGateway, ApiGateway, HttpRoute, TcpRoute]).map(EntryKind::name),
            );
        }
        if own.iter().map(|entry| EntryKind::of(&entry.kind)).any(|kind| kind.is_route() || kind == ApiGateway) {
            kinds.extend([BoundApiGateway, InlineCertificate, FileSystemCertificate].map(EntryKind::name));
        }
        // An entry in any namespace may name a service in any other, so whole partitions are listed.
        let chosen = Tenancy::new(None, seen.implied.chosen.namespace.as_deref().filter(|_| looks_far));
        let scopes = BTreeSet::from_iter(own.iter().map(|entry| list_scope(&entry.tenancy.clone().or(&chosen))));
        seen.is_partial = false;
        for scope in scopes {
            let coverage = self.cache.until_listed(&kinds, &scope, freshness).await?;
            // With intentions or gateways unknown, no order can be called safe. An `ingress` opens only what it names.
            coverage.refusal.filter(|_| is_entry).map_or(Ok(()), Err)?;
            seen.is_partial |= coverage.is_partial;
        }
        Ok(())
    }

    /// The runtime keeps two resources of one kind from holding one address. It cannot know of other kinds, or that two
    /// addresses are one entry.
    fn is_held_by_another(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        self.marked_key(entry).filter(|other| other != key).map_or(Ok(false), |other| self.holds(&other, entry))
    }

    pub(super) async fn get(&self, source: Source, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        if let Some(known) = (source == Source::Cache).then(|| self.cache.get(address)).flatten() {
            return Ok(known);
        }
        let entry = self.cache.read(address).await?;
        self.update_graph(address);
        Ok(entry)
    }

    /// Reads an address that is no longer wanted. Consul may have refused it all along, which must not block the way out.
    pub(super) async fn get_old(&self, source: Source, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        match self.get(source, address).await {
            Err(fault) if is_unaddressable(&fault) => {
                let listed = self.cache.scan(&address.kind, &address.tenancy).await;
                let is_it = |entry: &ConfigEntry| fold_name(&entry.name) == fold_name(&address.name);
                empty_if_unsupported(listed.map(|mut entries| entries.find(is_it)))
            }
            read => empty_if_unsupported(read),
        }
    }

    /// Finds the entries that have `text` in their JSON, in any namespace of the writer's partition.
    pub(super) async fn search(&self, kinds: &[&str], text: &str) -> Result<Vec<ConfigEntry>, Fault> {
        // The token may not be allowed to ask the agent. The open-source build has nothing in the wider scope.
        let consul = &self.cache.consul;
        let is_open_source = consul.agent().await.is_ok_and(|agent| !agent.version.contains("+ent"));
        let partition = consul.tenancy().partition.as_deref().filter(|_| !is_open_source);
        let everywhere = (!is_open_source).then(|| Tenancy::new(partition, Some(Listing::ALL_NAMESPACES)));
        let mut found = Vec::new();
        for scope in [Tenancy::new(partition, None)].into_iter().chain(everywhere) {
            self.cache.until_listed(kinds, &scope, Freshness::Current).await?.refusal.map_or(Ok(()), Err)?;
            found.extend(kinds.iter().flat_map(|kind| self.cache.search(kind, &scope, text)));
        }
        Ok(found)
    }
}

//! Reading all that the planner needs for one resource.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use pillion_consul::{
    ConfigEntry, Listing, empty_if_enterprise_only, is_enterprise_only, is_unaddressable, is_unknown_kind,
};
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressSpec, Protocol};
use pillion_schemas::{Fault, Key, Kind, Severity};

use crate::address::{Address, Fallback, id};
use crate::dependents::{INTENTIONS, OF_A_SERVICE, ROUTES, TERMINATING_GATEWAY};
use crate::entries::{DEFAULTS, PROXY_DEFAULTS};
use crate::marks::{self, Message};
use crate::memo::Lessons;
use crate::mirror::scope;
use crate::ownership::Owned;
use crate::plan::Seen;
use crate::writer::Writer;
use crate::{protocols, wants};

/// What the runtime keeps on record for a resource, so that it is cleaned up whatever happens.
#[derive(Clone)]
pub(crate) enum Duty {
    Entry(Address),
    Defaults(Address),
}

impl Duty {
    /// No entry's name holds this.
    const SEPARATOR: &'static str = "//";

    /// An entry is one resource's alone, whatever its name's case. Defaults are shared, so each resource's duty has its own name.
    pub(crate) fn all(key: &Key, spec: &IngressSpec, fallback: &Fallback) -> BTreeSet<String> {
        let managed = spec.entry.routes().filter(|_| spec.manage_protocols);
        let services = managed.map(|(_, route)| fallback.service(spec, route).identity());
        let defaults = services.map(|service| format!("{}{}{service}", key.name, Self::SEPARATOR));
        defaults.chain([fallback.gateway(key, spec).identity()]).collect()
    }

    pub(crate) fn of(identity: &str) -> Self {
        let address = Address::parse(identity);
        match address.name.split_once(Self::SEPARATOR) {
            Some((_, service)) => Self::Defaults(Address { name: service.into(), ..address }),
            None => Self::Entry(address),
        }
    }
}

/// The first release put some services on record in a lower case that is not Consul's.
fn as_spelt_in(spec: Option<&IngressSpec>, service: Address) -> Address {
    let mut names = spec.into_iter().flat_map(|spec| spec.entry.routes()).map(|(_, route)| route.name.as_str());
    let name = names.find(|name| name.to_lowercase() == service.name).map_or(service.name, fold_name);
    Address { name, tenancy: service.tenancy }
}

/// One entry may have been read under two addresses.
fn by_id(entries: impl IntoIterator<Item = ConfigEntry>) -> BTreeMap<String, ConfigEntry> {
    entries.into_iter().map(|entry| (id(&entry), entry)).collect()
}

/// A Consul that has no such kind, namespace or partition has no such entry.
fn empty_if_unsupported<T: Default>(read: Result<T, Fault>) -> Result<T, Fault> {
    empty_if_enterprise_only(read).or_else(|fault| if is_unknown_kind(&fault) { Ok(T::default()) } else { Err(fault) })
}

/// Where answers may come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// It will do to see that nothing is to be done.
    Mirror,
    Consul,
}

impl Writer {
    pub(crate) async fn get(
        &self,
        source: Source,
        kind: &str,
        address: &Address,
    ) -> Result<Option<ConfigEntry>, Fault> {
        match self.mirror.known(kind, address).filter(|_| source == Source::Mirror) {
            Some(known) => Ok(known),
            None => self.mirror.read(kind, address).await,
        }
    }

    /// For an address that is no longer wanted. Consul may have refused it all along, which must not block the way out.
    async fn get_old(&self, source: Source, kind: &str, address: &Address) -> Result<Option<ConfigEntry>, Fault> {
        match self.get(source, kind, address).await {
            Err(fault) if is_unaddressable(&fault) => {
                let listed = self.mirror.scan(kind, &address.tenancy).await;
                let is_it = |entry: &ConfigEntry| fold_name(&entry.name) == fold_name(&address.name);
                empty_if_enterprise_only(listed.map(|mut entries| entries.find(is_it)))
            }
            read => empty_if_enterprise_only(read),
        }
    }

    /// Every gateway and all defaults in the writer's partition, in whatever namespace.
    pub(crate) async fn list_everything(&self, flags: &Tenancy) -> Result<(Vec<ConfigEntry>, Vec<ConfigEntry>), Fault> {
        let list = async |scope: Tenancy| {
            let listed = futures::try_join!(self.mirror.list(ENTRY_KIND, &scope), self.mirror.list(DEFAULTS, &scope));
            listed.map(|(gateways, defaults)| (gateways.entries, defaults.entries))
        };
        if !self.mirror.is_open_source().await {
            match list(Tenancy::new(flags.partition.as_deref(), Some(Listing::ALL_NAMESPACES))).await {
                Err(fault) if is_enterprise_only(&fault) => {}
                listed => return listed,
            }
        }
        list(Tenancy::default()).await
    }

    /// The entries of these kinds in the partitions of `addresses`, and whether some were hidden. One in any namespace may
    /// name a service in any other.
    async fn list_near(&self, kinds: &[&str], addresses: &[Address]) -> Result<(Vec<ConfigEntry>, bool), Fault> {
        let chosen = Tenancy { partition: None, ..self.mirror.fallback().chosen };
        let scopes = BTreeSet::from_iter(addresses.iter().map(|address| scope(&address.tenancy.clone().or(&chosen))));
        let (mut entries, mut is_partial) = (Vec::new(), false);
        for kind in kinds {
            for scope in &scopes {
                if let Some(listing) = empty_if_unsupported(self.mirror.list(kind, scope).await.map(Some))? {
                    entries.extend(listing.entries);
                    is_partial |= listing.is_filtered;
                }
            }
        }
        Ok((entries, is_partial))
    }

    /// The entries of the `listed` kinds near `addresses`, those of the `named` kinds for `services`, and whether some
    /// were hidden.
    async fn dependents(
        &self,
        (listed, addresses): (&[&str], &[Address]),
        (named, services): (&[&str], &[Address]),
    ) -> Result<(Vec<ConfigEntry>, bool), Fault> {
        let (mut entries, is_partial) = self.list_near(listed, addresses).await?;
        for kind in named {
            for service in services {
                entries.extend(empty_if_unsupported(self.mirror.read_once(kind, service).await)?);
            }
        }
        Ok((entries, is_partial))
    }

    /// Reads what may stand in the way of the `changing` services, or else what may need the defaults that are to go.
    async fn look_around(
        &self,
        spec: Option<&IngressSpec>,
        changing: &[String],
        near: &[Address],
        seen: &mut Seen,
    ) -> Result<(), Fault> {
        (seen.gateways, seen.is_partial) = self.list_near(&[ENTRY_KIND], near).await?;
        let unneeded = Vec::from_iter(protocols::unneeded(spec, seen).map(Address::of));
        if let Some(spec) = spec.filter(|_| !changing.is_empty()) {
            let wanted = wants::protocols(spec, &seen.fallback).into_iter();
            let to_tcp =
                wanted.filter(|(service, (_, protocol))| *protocol == Protocol::Tcp && changing.contains(service));
            let to_tcp = Vec::from_iter(to_tcp.map(|(_, (address, _))| address));
            seen.dependents = self.dependents((&ROUTES, near), (&[INTENTIONS], &to_tcp)).await?.0;
        } else if !unneeded.is_empty() {
            let listed = [&ROUTES[..], &[TERMINATING_GATEWAY]].concat();
            (seen.dependents, seen.is_partial) =
                match self.dependents((&listed, near), (&OF_A_SERVICE, &unneeded)).await {
                    Err(fault) if fault.severity != Severity::Passing => {
                        tracing::warn!(%fault, "leaving the defaults, since what needs them cannot be read");
                        (Vec::new(), true)
                    }
                    read => read?,
                };
        }
        Ok(())
    }

    pub(crate) fn key_of(&self, name: &str) -> Option<Key> {
        format!("{}.{}.{name}", Ingress::NAME, self.mirror.primary).parse().ok()
    }

    /// Whether the resource is live, and has this entry on record.
    pub(crate) fn holds(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let (held, fallback) =
            (self.resources.live(key)?.map(|live| live.held).unwrap_or_default(), self.mirror.fallback());
        Ok(held
            .iter()
            .any(|identity| matches!(Duty::of(identity), Duty::Entry(address) if fallback.id(&address) == id(entry))))
    }

    /// The runtime keeps two resources from holding one address, but it cannot know that two addresses are one entry.
    fn is_held_by_another(&self, key: &Key, entry: &ConfigEntry) -> Result<bool, Fault> {
        let other = marks::resource(entry, &self.owner).filter(|name| *name != key.name.as_str());
        other.and_then(|name| self.key_of(name)).map_or(Ok(false), |other| self.holds(&other, entry))
    }

    pub(crate) async fn look(&self, goal: &Goal<IngressSpec>, source: Source, lessons: Lessons) -> Result<Seen, Fault> {
        let survey = self.surveys.get().await?;
        let (key, spec, fallback) = (&goal.key, goal.wanted(), self.mirror.fallback());
        let (owned, undo) = (self.checkpoints.owned(&key.name)?, self.checkpoints.undo(&key.name)?);
        let manages = spec.is_some_and(|spec| spec.manage_protocols);
        let gateway = spec.map(|spec| fallback.gateway(key, spec));
        let managed = spec.filter(|_| manages).map(|spec| wants::protocols(spec, &fallback)).unwrap_or_default();
        let services = Vec::from_iter(managed.into_values().map(|(address, _)| address));
        let mut duties = survey.strays.lock().get(&key.name).cloned().unwrap_or_default();
        duties.extend(goal.stale.iter().map(String::as_str).map(Duty::of));
        let (mut old_gateways, mut old_services) = (Vec::new(), Vec::new());
        for duty in duties {
            match duty {
                Duty::Entry(address) => old_gateways.push(address),
                Duty::Defaults(address) => old_services.push(as_spelt_in(goal.last_spec(), address)),
            }
        }
        let with_protocols = services.iter().chain(old_services.iter().filter(|_| !undo.entries.is_empty()));
        let globals = BTreeSet::from_iter(with_protocols.map(|service| fallback.proxy_defaults(service)));
        let (current, proxy_defaults, defaults, others, old_defaults) = futures::try_join!(
            try_join_all(gateway.iter().map(|address| self.get(source, ENTRY_KIND, address))),
            try_join_all(globals.iter().map(|address| self.get(source, PROXY_DEFAULTS, address))),
            try_join_all(services.iter().map(|address| self.get(source, DEFAULTS, address))),
            try_join_all(old_gateways.iter().map(|address| self.get_old(Source::Consul, ENTRY_KIND, address))),
            try_join_all(old_services.iter().map(|address| self.get_old(source, DEFAULTS, address))),
        )?;
        let current = current.into_iter().flatten().next();
        let mut others = Vec::from_iter(others.into_iter().flatten());
        let mut defaults = Vec::from_iter(old_defaults.into_iter().chain(defaults).flatten());
        // With a token of another namespace, the same address no longer leads to the entry that is on record.
        let is_missed =
            |owned: &&Owned| spec.is_some() && !current.iter().chain(&others).any(|entry| owned.is_of(entry));
        let missed =
            Vec::from_iter(owned.iter().filter(is_missed).filter_map(|owned| owned.id.as_deref()).map(Address::parse));
        for address in missed {
            others.extend(self.get_old(Source::Consul, ENTRY_KIND, &address).await?);
        }
        // The record may have been lost with the bus. The marks in Consul were not.
        if matches!(goal.want, Want::Gone(None)) {
            let gateways;
            (gateways, defaults) = self.list_everything(&fallback.flags).await?;
            others.extend(gateways);
            old_services.extend(defaults.iter().map(Address::of));
        }

        // The answers may have shown what Consul chooses.
        let fallback = self.mirror.fallback();
        let wanted = spec.map(|spec| wants::protocols(spec, &fallback)).unwrap_or_default();
        let mut seen = Seen {
            owner: self.owner.clone(),
            message: Message { stream: survey.stream, stamp: self.resources.stamp(key).unwrap_or_default() },
            owned,
            undo,
            is_declared_twice: current.as_ref().map_or(Ok(false), |entry| self.is_held_by_another(key, entry))?,
            fallback,
            current,
            others: by_id(others).into_values().collect(),
            defaults: by_id(defaults),
            proxy_defaults: proxy_defaults.into_iter().flatten().collect(),
            gateways: Vec::new(),
            dependents: Vec::new(),
            is_partial: false,
            siblings: Default::default(),
            lessons,
            is_contested: false,
        };
        let reclaimed = seen.reclaimed(goal, || self.resources.last_result(key).map(|result| result.modify_index));
        seen.owned.extend(reclaimed);
        let changing = spec.map_or(Vec::new(), |spec| protocols::pending_services(spec, &seen));
        let is_changing = !changing.is_empty();
        for service in wanted.keys().chain(seen.defaults.keys()) {
            // A thousand gateways may share a service, and at rest those that agree are of no interest.
            let agreed = wanted.get(service).map(|(_, protocol)| *protocol).filter(|_| !is_changing);
            let matters =
                |other: &wants::Want| agreed.is_none_or(|ours| other.protocol != ours && (manages || other.manages));
            seen.siblings.insert(service.clone(), self.wants.of_others(key, service, matters));
        }
        if self.wants.is_held_up(&changing) {
            seen.siblings.values_mut().flatten().for_each(|sibling| sibling.is_poised = false);
        }
        if is_changing || protocols::unneeded(spec, &seen).next().is_some() {
            let near = Vec::from_iter(gateway.iter().chain(&services).chain(&old_services).cloned());
            self.look_around(spec, &changing, &near, &mut seen).await?;
        }
        Ok(seen)
    }
}

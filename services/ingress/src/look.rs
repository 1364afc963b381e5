//! Reading all that the planner needs for one resource.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use pillion_consul::{ConfigEntry, Listing, empty_if_enterprise_only, is_enterprise_only};
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, IngressSpec};
use pillion_schemas::{Fault, Key};

use crate::address::{Address, Fallback, id};
use crate::entries::{DEFAULTS, OWNER, PROXY_DEFAULTS, RESOURCE};
use crate::memo::Lessons;
use crate::mirror::scope;
use crate::plan::Seen;
use crate::writer::Writer;
use crate::{protocols, wants};

/// What the runtime keeps on record for a resource, so that it is cleaned up whatever happens.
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

/// One entry may have been read under two addresses.
fn by_id(entries: impl IntoIterator<Item = ConfigEntry>) -> BTreeMap<String, ConfigEntry> {
    entries.into_iter().map(|entry| (id(&entry), entry)).collect()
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

    /// Every gateway and all defaults in the writer's partition, in whatever namespace.
    async fn list_everything(&self, flags: &Tenancy) -> Result<(Vec<ConfigEntry>, Vec<ConfigEntry>), Fault> {
        let list = async |scope: Tenancy| {
            futures::try_join!(self.mirror.list(ENTRY_KIND, &scope), self.mirror.list(DEFAULTS, &scope))
        };
        if !self.mirror.is_open_source().await {
            match list(Tenancy::new(flags.partition.as_deref(), Some(Listing::ALL_NAMESPACES))).await {
                Err(fault) if is_enterprise_only(&fault) => {}
                listed => return listed,
            }
        }
        list(Tenancy::default()).await
    }

    /// The gateways in the partitions of `addresses`. One in any namespace may name a service in any other.
    async fn gateways_near(&self, addresses: impl Iterator<Item = &Address>) -> Result<Vec<ConfigEntry>, Fault> {
        let chosen = Tenancy { partition: None, ..self.mirror.fallback().chosen };
        let scopes = BTreeSet::from_iter(addresses.map(|address| scope(&address.tenancy.clone().or(&chosen))));
        let list = async |scope| empty_if_enterprise_only(self.mirror.list(ENTRY_KIND, scope).await);
        Ok(try_join_all(scopes.iter().map(list)).await?.into_iter().flatten().collect())
    }

    /// The runtime keeps two resources from holding one address, but it cannot know that two addresses are one entry.
    fn is_held_by_another(&self, key: &Key, entry: &ConfigEntry, fallback: &Fallback) -> Result<bool, Fault> {
        let marked = entry.meta(RESOURCE).filter(|_| entry.meta(OWNER) == Some(self.owner.as_str()));
        let Some(name) = marked.filter(|name| *name != key.name.as_str()).and_then(|name| name.parse().ok()) else {
            return Ok(false);
        };
        let held = self.resources.live(&Key { name, ..key.clone() })?.map(|live| live.held).unwrap_or_default();
        Ok(held
            .iter()
            .any(|identity| matches!(Duty::of(identity), Duty::Entry(address) if fallback.id(&address) == id(entry))))
    }

    pub(crate) async fn look(&self, goal: &Goal<IngressSpec>, source: Source, lessons: Lessons) -> Result<Seen, Fault> {
        let (key, spec, fallback) = (&goal.key, goal.wanted(), self.mirror.fallback());
        let manages = spec.is_some_and(|spec| spec.manage_protocols);
        let gateway = spec.map(|spec| fallback.gateway(key, spec));
        let managed = spec.filter(|_| manages).map(|spec| wants::protocols(spec, &fallback)).unwrap_or_default();
        let services = Vec::from_iter(managed.into_values().map(|(address, _)| address));
        let globals = BTreeSet::from_iter(services.iter().map(|service| fallback.proxy_defaults(service)));
        let (mut old_gateways, mut old_services) = (Vec::new(), Vec::new());
        for identity in &goal.stale {
            match Duty::of(identity) {
                Duty::Entry(address) => old_gateways.push(address),
                Duty::Defaults(address) => old_services.push(address),
            }
        }
        let get_old = async |source, kind, address| empty_if_enterprise_only(self.get(source, kind, address).await);
        let (current, proxy_defaults, defaults, others, old_defaults) = futures::try_join!(
            try_join_all(gateway.iter().map(|address| self.get(source, ENTRY_KIND, address))),
            try_join_all(globals.iter().map(|address| self.get(source, PROXY_DEFAULTS, address))),
            try_join_all(services.iter().map(|address| self.get(source, DEFAULTS, address))),
            try_join_all(old_gateways.iter().map(|address| get_old(Source::Consul, ENTRY_KIND, address))),
            try_join_all(old_services.iter().map(|address| get_old(source, DEFAULTS, address))),
        )?;
        let current = current.into_iter().flatten().next();
        let mut others = Vec::from_iter(others.into_iter().flatten());
        let mut defaults = Vec::from_iter(old_defaults.into_iter().chain(defaults).flatten());
        // The record may have been lost with the bus. The marks in Consul were not.
        if matches!(goal.want, Want::Gone(None)) {
            (others, defaults) = self.list_everything(&fallback.flags).await?;
            old_services.extend(defaults.iter().map(Address::of));
        }

        // The answers may have shown what Consul chooses.
        let fallback = self.mirror.fallback();
        let wanted = spec.map(|spec| wants::protocols(spec, &fallback)).unwrap_or_default();
        let mut seen = Seen {
            owner: self.owner.clone(),
            owned: self.owned.get(key.name.as_str())?.unwrap_or_default(),
            is_declared_twice: current
                .as_ref()
                .map_or(Ok(false), |entry| self.is_held_by_another(key, entry, &fallback))?,
            fallback,
            current,
            others: by_id(others).into_values().collect(),
            defaults: by_id(defaults),
            proxy_defaults: proxy_defaults.into_iter().flatten().collect(),
            gateways: Vec::new(),
            siblings: Default::default(),
            lessons,
            is_contested: false,
        };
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
            seen.gateways = self.gateways_near(gateway.iter().chain(&services).chain(&old_services)).await?;
        }
        Ok(seen)
    }
}

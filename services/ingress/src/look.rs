//! Reading all that the planner needs for one resource.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Want};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, IngressSpec};
use pillion_schemas::{Fault, Key};

use crate::entries::{DEFAULTS, PROXY_DEFAULTS};
use crate::memo::Lessons;
use crate::plan::Seen;
use crate::writer::Writer;
use crate::{protocols, wants};

/// What the runtime keeps on record for a resource, so that it is cleaned up whatever happens.
pub(crate) enum Duty<'a> {
    Entry(&'a str),
    Defaults(&'a str),
}

impl<'a> Duty<'a> {
    /// No entry's name holds this.
    const SEPARATOR: &'static str = "//";

    /// An entry is one resource's alone, whatever its name's case. Defaults are shared, so each resource's duty has its own name.
    pub(crate) fn all(key: &Key, spec: &IngressSpec) -> BTreeSet<String> {
        let managed = wants::protocols(spec).into_keys().filter(|_| spec.manage_protocols);
        let defaults = managed.map(|service| format!("{}{}{service}", key.name, Self::SEPARATOR));
        defaults.chain([spec.entry_name(key).to_lowercase()]).collect()
    }

    pub(crate) fn of(identity: &'a str) -> Self {
        identity.split_once(Self::SEPARATOR).map_or(Self::Entry(identity), |(_, service)| Self::Defaults(service))
    }
}

/// Where answers may come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// It will do to see that nothing is to be done.
    Mirror,
    Consul,
}

impl Writer {
    async fn get(&self, source: Source, kind: &str, name: &str) -> Result<Option<ConfigEntry>, Fault> {
        match self.mirror.known(kind, name).filter(|_| source == Source::Mirror) {
            Some(known) => Ok(known),
            None => self.mirror.read(kind, name).await,
        }
    }

    pub(crate) async fn look(&self, goal: &Goal<IngressSpec>, source: Source, lessons: Lessons) -> Result<Seen, Fault> {
        let (key, spec) = (&goal.key, goal.wanted());
        let wanted = spec.map(wants::protocols).unwrap_or_default();
        let manages = spec.is_some_and(|spec| spec.manage_protocols);
        let (mut old_names, mut services) =
            (Vec::new(), wanted.keys().filter(|_| manages).map(String::as_str).collect::<Vec<_>>());
        for identity in &goal.stale {
            match Duty::of(identity) {
                Duty::Entry(name) => old_names.push(name),
                Duty::Defaults(service) => services.push(service),
            }
        }
        let current = async {
            if let Some(spec) = spec { self.get(source, ENTRY_KIND, spec.entry_name(key)).await } else { Ok(None) }
        };
        let proxy_defaults =
            async { if manages { self.get(source, PROXY_DEFAULTS, "global").await } else { Ok(None) } };
        let (current, proxy_defaults, others, defaults) = futures::try_join!(
            current,
            proxy_defaults,
            try_join_all(old_names.iter().map(|name| self.mirror.read(ENTRY_KIND, name))),
            try_join_all(services.iter().map(|service| self.get(source, DEFAULTS, service))),
        )?;
        let (mut others, mut defaults): (Vec<_>, Vec<_>) =
            (others.into_iter().flatten().collect(), defaults.into_iter().flatten().collect());
        // The record may have been lost with the bus. The marks in Consul were not.
        if matches!(goal.want, Want::Gone(None)) {
            (others, defaults) = futures::try_join!(self.mirror.list(ENTRY_KIND), self.mirror.list(DEFAULTS))?;
        }

        let mut seen = Seen {
            owner: self.owner.clone(),
            owned: self.owned.get(key.name.as_str())?.unwrap_or_default(),
            current,
            others,
            defaults: defaults.into_iter().map(|entry| (entry.name.to_lowercase(), entry)).collect(),
            proxy_defaults,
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
            seen.gateways = self.mirror.list(ENTRY_KIND).await?;
        }
        Ok(seen)
    }
}

//! What to write and delete. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressResult, IngressSpec};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Kind, Reason, Token, Warning};
use serde::{Deserialize, Serialize};

use crate::address::{Address, Fallback, id};
use crate::compare::same;
use crate::entries::{self, OWNER, RESOURCE};
use crate::memo::Lessons;
use crate::protocols;
use crate::wants::Want;

/// An entry that was seen with our marks. `consul config write` and Nomad drop them, and that is drift, not a takeover.
///
/// No two entries are made at one index, so this tells entries in different namespaces apart too.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owned {
    /// In lower case.
    pub(crate) name: String,
    pub(crate) create_index: u64,
}

/// Services go by their ids.
#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) owner: Token,
    pub(crate) fallback: Fallback,
    pub(crate) owned: Vec<Owned>,
    /// The entry under the spec's name.
    pub(crate) current: Option<ConfigEntry>,
    /// Whether another resource declares that entry too, under another address.
    pub(crate) is_declared_twice: bool,
    /// Entries that this resource may have left behind. They may include the current one, under an old address.
    pub(crate) others: Vec<ConfigEntry>,
    /// Of the services whose protocols it manages, or did.
    pub(crate) defaults: BTreeMap<String, ConfigEntry>,
    /// One at most for each partition of those services.
    pub(crate) proxy_defaults: Vec<ConfigEntry>,
    /// Every visible gateway. Read only if a protocol is to change, or defaults are to go.
    pub(crate) gateways: Vec<ConfigEntry>,
    /// What other resources want of those services, and of the spec's.
    pub(crate) siblings: BTreeMap<String, Vec<Want>>,
    pub(crate) lessons: Lessons,
    pub(crate) is_contested: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Write(ConfigEntry),
    Delete(ConfigEntry),
    /// Have Consul judge the entry before any protocol is changed for it.
    Check(ConfigEntry),
    /// Write defaults, unless a listener stands in the way. Any other obstacle shows before a service is taken off.
    Offer(ConfigEntry),
    /// Write the entry without the services whose protocols are about to change.
    TakeOff(ConfigEntry),
    SetProtocol(ConfigEntry),
    PutBack(ConfigEntry),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (words, entry) = match self {
            Self::Write(entry) => ("write the entry", entry),
            Self::Delete(entry) if entry.kind == ENTRY_KIND => ("delete the entry", entry),
            Self::Delete(entry) => ("delete the defaults of", entry),
            Self::Check(entry) => ("have Consul check the entry", entry),
            Self::Offer(entry) => ("offer a new protocol for", entry),
            Self::TakeOff(entry) => ("take services off", entry),
            Self::SetProtocol(entry) => ("set the protocol of", entry),
            Self::PutBack(entry) => ("put services back on", entry),
        };
        write!(f, "{words} {}{}", quote(&entry.name), entry.tenancy)
    }
}

impl Seen {
    pub(crate) fn is_ours(&self, key: &Key, entry: &ConfigEntry) -> bool {
        match entry.meta(OWNER) {
            Some(owner) => owner == self.owner.as_str() && entry.meta(RESOURCE) == Some(key.name.as_str()),
            None => self.owned.contains(&Owned::of(entry)),
        }
    }

    /// The resource's entries that it no longer wants. Only Consul's answers tell whether an old address is another entry's.
    pub(crate) fn left_behind<'a>(&'a self, key: &Key) -> impl Iterator<Item = &'a ConfigEntry> {
        let is_current = |entry: &ConfigEntry| {
            self.current.iter().any(|current| id(current) == id(entry) || Owned::of(current) == Owned::of(entry))
        };
        self.others.iter().filter(move |entry| self.is_ours(key, entry) && !is_current(entry))
    }

    /// The id of an entry that a step writes.
    pub(crate) fn id_of(&self, entry: &ConfigEntry) -> String {
        self.fallback.id(&Address::of(entry))
    }
}

impl Owned {
    pub(crate) fn of(entry: &ConfigEntry) -> Self {
        Self { name: entry.name.to_lowercase(), create_index: entry.create_index }
    }
}

pub(crate) fn plan(goal: &Goal<IngressSpec>, seen: &Seen) -> Result<Plan<Step, IngressResult>, Fault> {
    let key = &goal.key;
    let reached = match goal.wanted() {
        Some(spec) => match entry(key, spec, seen)? {
            Plan::Do(steps) => return Ok(Plan::Do(steps)),
            ready => ready,
        },
        None => Plan::Gone,
    };
    // A renamed gateway's old entry goes only once the new one has been seen, and defaults only after gateways.
    let mut left_over: Vec<_> = seen.left_behind(key).collect();
    if left_over.is_empty() {
        left_over = protocols::unneeded(goal.wanted(), seen).collect();
    }
    if !left_over.is_empty() {
        return Ok(Plan::Do(left_over.into_iter().cloned().map(Step::Delete).collect()));
    }
    goal.wanted().map_or(Ok(()), |spec| protocols::check_rivals(spec, seen)).map(|()| reached)
}

fn entry(key: &Key, spec: &IngressSpec, seen: &Seen) -> Result<Plan<Step, IngressResult>, Fault> {
    let adopts = spec.adopt && !seen.is_declared_twice;
    if let Some(foreign) = seen.current.as_ref().filter(|entry| !seen.is_ours(key, entry) && !adopts) {
        let fault = not_ours(foreign, &seen.owner);
        return Err(if seen.is_declared_twice { fault.with_hint(Reason::Conflict.fix()) } else { fault });
    }
    if let Some(steps) = protocols::change(key, spec, seen)? {
        return Ok(Plan::Do(steps));
    }
    let wanted = entries::gateway(key, spec, spec.entry.clone(), &seen.owner, &seen.fallback, seen.current.as_ref());
    if !seen.current.as_ref().is_some_and(|current| same(current, &wanted)) {
        return Ok(Plan::Do(vec![Step::Write(wanted)]));
    }
    let mut warnings = Ingress::warnings(spec);
    warnings.extend(seen.is_contested.then(|| Warning::new(Reason::Contested, contested(&wanted))));
    Ok(Plan::Ready(IngressResult { modify_index: wanted.modify_index }, warnings))
}

/// An orphan's entries without our marks. Defaults that another resource manages stay ours.
pub(crate) fn handed_back(key: &Key, seen: &Seen) -> Vec<ConfigEntry> {
    let is_marked = |entry: &&ConfigEntry| entry.meta(OWNER) == Some(seen.owner.as_str());
    let gateways: Vec<_> = seen.others.iter().filter(|entry| seen.is_ours(key, entry)).filter(is_marked).collect();
    let is_its_alone = |service: &str| {
        gateways.iter().any(|gateway| entries::protocols_for(gateway, service).next().is_some())
            && !seen.siblings.get(service).is_some_and(|others| others.iter().any(|other| other.manages))
    };
    let defaults = seen.defaults.iter().filter(|(service, _)| is_its_alone(service)).map(|(_, entry)| entry);
    // The gateways go last, since they tell which defaults are meant.
    defaults.filter(is_marked).chain(gateways.iter().copied()).map(entries::unmarked).collect()
}

pub(crate) fn contested(entry: &ConfigEntry) -> String {
    format!("{}{} keeps being changed after it is written", quote(&entry.name), entry.tenancy)
}

pub(crate) fn not_ours(entry: &ConfigEntry, us: &Token) -> Fault {
    let (reason, whose) = match (entry.meta(OWNER), entry.meta(RESOURCE)) {
        (Some(owner), Some(resource)) if owner == us.as_str() => {
            (Reason::Conflict, format!("belongs to the ingress {}", quote(resource)))
        }
        (Some(owner), _) => (Reason::NotOwned, format!("belongs to the installation {}", quote(owner))),
        (None, _) => (Reason::NotOwned, "was not written by pillion".into()),
    };
    Fault::stalled(reason, format!("the {} entry {}{} {whose}", entry.kind, quote(&entry.name), entry.tenancy))
        .with_hint(Reason::NotOwned.fix())
}

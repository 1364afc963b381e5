//! What to write and delete. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Entry, Ingress, IngressResult, IngressSpec};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Kind, Reason, Segment, Warning};

use crate::address::{Address, Fallback};
use crate::compare::same;
use crate::marks::{self, Message, OWNER};
use crate::memo::Lessons;
use crate::ownership::Owned;
use crate::undo::{Undo, put_back_or};
use crate::wants::Want;
use crate::{entries, protocols};

/// Services go by their ids.
#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) owner: Segment,
    /// The one that is being acted on.
    pub(crate) message: Message,
    pub(crate) fallback: Fallback,
    pub(crate) owned: Vec<Owned>,
    pub(crate) undo: Undo,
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
    /// Entries of other kinds that may rest on those protocols. Read with the gateways.
    pub(crate) dependents: Vec<ConfigEntry>,
    /// Whether Consul has kept some gateways or dependents from the token.
    pub(crate) is_partial: bool,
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
    /// It comes before a service is taken off.
    Store(Undo),
    /// Write the entry without the services whose protocols are about to change.
    TakeOff(ConfigEntry),
    SetProtocol(ConfigEntry),
    PutBack(ConfigEntry),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (words, entry) = match self {
            Self::Store(_) => return f.write_str("store what it takes to put the services back"),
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
    /// The gateways that were read for this resource.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.current.iter().chain(&self.others)
    }

    pub(crate) fn marked(&self, key: &Key, entry: &ConfigEntry) -> ConfigEntry {
        marks::marked(entry, &self.owner, key.name.as_str(), self.message)
    }

    /// The gateway's entry as it is to be written.
    pub(crate) fn gateway(&self, key: &Key, spec: &IngressSpec, entry: Entry) -> ConfigEntry {
        self.marked(key, &entries::gateway(key, spec, entry, &self.fallback, self.current.as_ref()))
    }

    /// The id of an entry that a step writes.
    pub(crate) fn id_of(&self, entry: &ConfigEntry) -> String {
        self.fallback.id(&Address::of(entry))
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
    let foreign = seen.current.as_ref().filter(|entry| !seen.is_ours(key, entry) && !adopts);
    if let Some(fault) = foreign.map(|entry| seen.not_ours(key, entry)).or_else(|| seen.lessons.setback.clone()) {
        return put_back_or(fault, key, seen).map(Plan::Do);
    }
    if let Some(steps) = protocols::change(key, spec, seen)? {
        return Ok(Plan::Do(steps));
    }
    let wanted = seen.gateway(key, spec, spec.entry.clone());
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
    defaults.filter(is_marked).chain(gateways.iter().copied()).map(marks::unmarked).collect()
}

pub(crate) fn contested(entry: &ConfigEntry) -> String {
    format!("{}{} keeps being changed after it is written", quote(&entry.name), entry.tenancy)
}

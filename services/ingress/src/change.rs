//! A staged change: steps across several resources that are stored before the first is taken, and undone if one is refused.

use std::collections::BTreeMap;
use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{self, MessageMark, resource_mark};
use pillion_consul_config::secrets;
use pillion_consul_config::{Address, EntryId, is_same};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, Segment};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::order::{Move, Texts};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Change {
    pub(crate) steps: Vec<ChangeStep>,
    pub(crate) position: Position,
}

/// How far a change has come. Storing this is what starts it, and removing it is what ends it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) steps: usize,
    /// This many steps are in effect. The next may be too, if the writer was killed before it could say so.
    pub(crate) done: usize,
    /// This is a digest of the messages that the change is for.
    pub(crate) messages: u64,
    /// Once this is set, the steps are being undone.
    pub(crate) refusal: Option<Fault>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChangeStep {
    /// The entry's resource, as its marks name it.
    pub(crate) resource: String,
    kind: String,
    /// This is the name as it is spelt, with the namespace and partition that are sent.
    name: String,
    /// The entry is as declared after this step, and not just set aside.
    pub(crate) is_final: bool,
    /// These two are the entry's JSON, with no secrets. With `None`, it does not exist.
    before: Option<String>,
    after: Option<String>,
}

impl ChangeStep {
    pub(crate) fn address(&self) -> Address {
        let (tenancy, name) = Tenancy::split(&self.name);
        Address { kind: self.kind.clone(), tenancy, name: name.into() }
    }

    pub(crate) fn before(&self) -> Option<ConfigEntry> {
        self.parse(self.before.as_ref()?)
    }

    pub(crate) fn after(&self) -> Option<ConfigEntry> {
        self.parse(self.after.as_ref()?)
    }

    fn parse(&self, json: &str) -> Option<ConfigEntry> {
        Some(ConfigEntry { tenancy: self.address().tenancy, ..serde_json::from_str(json).ok()? })
    }

    /// Tells whether the step may replace what Consul has, which someone else may have written since it was planned.
    pub(crate) fn may_replace(&self, stored: &ConfigEntry, owner: &Segment) -> bool {
        let mut stored = stored.clone();
        secrets::remove(&mut stored);
        marks::resource_of(&stored, owner) == Some(&self.resource)
            || [self.before(), self.after()].iter().flatten().any(|known| is_same(&stored, known))
    }

    /// Tells whether Consul's entry is from a later message than any of this step's. The stored position is then behind,
    /// as when a former leader went on for a moment, and the step would put an older entry back.
    pub(crate) fn is_overtaken_by(&self, stored: &ConfigEntry) -> bool {
        let generation = |entry: &ConfigEntry| MessageMark::of(entry).map(|mark| mark.stamp.generation);
        generation(stored) > [self.before(), self.after()].iter().flatten().filter_map(generation).max()
    }

    /// Explains a step that Consul has refused although nothing that can be read stands in its way.
    pub(crate) fn refusal(&self, fault: &Fault) -> Fault {
        // Only this reason stands for words about a listener.
        let (cause, hint) = if fault.reason == Reason::ProtocolMismatch {
            (
                "a gateway that the token cannot read, or that was just written, keeps the protocol from changing"
                    .into(),
                "Give the token service:read on every gateway to see which, remove that obstacle, and run `pillion apply --force`",
            )
        } else {
            let cause = format!("the change was undone at the {} {}", self.kind, quote(&self.address().name));
            (cause, "Remove what Consul's answer names, and run `pillion apply --force`")
        };
        Fault::stalled(fault.reason, format!("{cause}: {}", fault.message())).with_hint(hint)
    }
}

impl fmt::Display for ChangeStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Address { kind, tenancy, name } = self.address();
        let name = format!("{}{tenancy}", quote(&name));
        match (self.is_final, &self.after) {
            (true, Some(_)) => write!(f, "write the {kind} {name}"),
            (true, None) => write!(f, "delete the {kind} {name}"),
            (false, _) if EntryKind::of(&kind) == EntryKind::IngressGateway => write!(f, "take services off {name}"),
            (false, _) => write!(f, "set the {kind} {name} aside"),
        }
    }
}

/// Spells the moves out. `resource` gives the resource that an entry belongs to.
pub(crate) fn steps(
    moves: Vec<Move>,
    texts: &dyn Texts,
    resource: impl Fn(&EntryId) -> Option<Key>,
) -> Vec<ChangeStep> {
    let mut latest = BTreeMap::new();
    let step = |step: Move| {
        let (id, is_final) = (step.id().clone(), matches!(step, Move::Finish(_)));
        let after = match step {
            Move::Finish(_) => texts.wanted(&id),
            Move::SetAside(_, entry) => entry,
        };
        let before = latest.insert(id.clone(), after.clone()).unwrap_or_else(|| texts.current(&id));
        let key = resource(&id)?;
        let Address { kind, tenancy, name } = Address::of(after.as_ref().or(before.as_ref())?);
        let [before, after] = [before, after].map(|entry| {
            let mut entry = entry?;
            secrets::remove(&mut entry);
            Some(json!(entry).to_string())
        });
        let resource = resource_mark(&key);
        Some(ChangeStep { resource, kind, name: tenancy.qualify(&name), is_final, before, after })
    };
    moves.into_iter().filter_map(step).collect()
}

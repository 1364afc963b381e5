//! Ownership marks: what pillion puts into an entry's `Meta`, so that ownership outlives a loss of the bus.
//!
//! Two installations may have one `--owner`, so the names in the marks do not settle whose an entry is. It is a
//! resource's own if a message of this installation's stream wrote it, or if it is on record as an [`OwnedEntry`].

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::kinds::{Tenancy, is_reserved_meta_key};
use pillion_schemas::{Key, Kind, Segment, Stamp};
use serde::{Deserialize, Serialize};

use crate::address::{Address, EntryId};
use crate::secrets::SecretFields;
use crate::shape::{respell, respell_path};

pub const OWNER: &str = "pillion-owner";
pub const RESOURCE: &str = "pillion-resource";
/// This names the fields that came from secrets, and their files, so that `diff` and `export` leave them out.
const SECRETS: &str = "pillion-secrets";
const MESSAGE: &str = "pillion-message";
/// Consul allows no more keys in `Meta`. Where that leaves no room for [`MESSAGE`], its value follows the resource's name.
const MOST_KEYS: usize = 64;

/// The message that an entry was last written for. A newer one is never a reason to write the entry.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MessageMark {
    /// The id of the stream that carried the message, which tells installations of one name apart.
    pub stream: u64,
    pub stamp: Stamp,
}

impl MessageMark {
    pub fn of(entry: &ConfigEntry) -> Option<Self> {
        let text = entry.meta(MESSAGE).or_else(|| Some(entry.meta(RESOURCE)?.split_once(' ')?.1))?;
        let mut numbers = text.split('/').map(|number| number.parse::<u64>().ok());
        let (stream, generation, stored_at) = (numbers.next()??, numbers.next()??, numbers.next()??);
        Some(Self { stream, stamp: Stamp { generation, stored_at } })
    }

    /// A stamp that each earlier message precedes. This one does not, even if its record has lost a raised generation.
    pub fn boundary(self) -> Stamp {
        Stamp { stored_at: self.stamp.stored_at.saturating_sub(1), ..self.stamp }
    }
}

/// An entry that was seen to be a resource's own. `consul config write` and Nomad drop the marks, and this record shows
/// that to be drift and not a takeover.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnedEntry {
    /// The name is in lower case.
    name: String,
    /// No two entries are made at one index, so this tells entries in different namespaces apart too.
    create_index: u64,
    /// The stream that the entry's marks named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stream: Option<u64>,
    /// The kind and the qualified name are kept only on Consul Enterprise, where another token can change what an
    /// address means.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    place: Option<(String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub echo: Option<Echo>,
}

/// What Consul makes of a write, where that is not what pillion expects. Both numbers are fingerprints.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Echo {
    pub sent: u64,
    pub stored: u64,
}

impl OwnedEntry {
    pub fn of(entry: &ConfigEntry) -> Self {
        let place = || (entry.kind.clone(), EntryId::of(entry).address().qualified_name());
        Self {
            name: entry.name.to_lowercase(),
            create_index: entry.create_index,
            stream: MessageMark::of(entry).map(|message| message.stream),
            place: (!Tenancy::of(&entry.fields).is_unset()).then(place),
            echo: None,
        }
    }

    pub fn with_echo(self, echo: Option<Echo>) -> Self {
        Self { echo, ..self }
    }

    pub fn address(&self) -> Option<Address> {
        self.place.as_ref().map(|(kind, name)| Address::parse(kind, name))
    }

    pub fn is(&self, entry: &ConfigEntry) -> bool {
        self.create_index == entry.create_index && self.has_name_of(entry)
    }

    pub fn has_name_of(&self, entry: &ConfigEntry) -> bool {
        self.name == entry.name.to_lowercase()
    }
}

/// The marks of one resource, for the message that is being acted on.
#[derive(Clone)]
pub struct Marks {
    pub owner: Segment,
    /// This is what [`resource_mark`] gives.
    pub resource: String,
    pub message: MessageMark,
}

impl Marks {
    pub fn put_on(&self, entry: &ConfigEntry) -> ConfigEntry {
        let Self { owner, resource, message: MessageMark { stream, stamp } } = self;
        let message = format!("{stream}/{}/{}", stamp.generation, stamp.stored_at);
        let (secrets, mut entry) = (secret_fields(entry), unmarked(entry));
        mark_secrets(&mut entry, &secrets);
        let meta = entry.meta.get_or_insert_default();
        meta.extend([(OWNER.into(), owner.to_string()), (RESOURCE.into(), resource.clone())]);
        if meta.len() < MOST_KEYS {
            meta.insert(MESSAGE.into(), message);
        } else {
            meta.insert(RESOURCE.into(), format!("{resource} {message}"));
        }
        entry
    }

    /// Tells whether the entry's marks name this owner and resource.
    pub fn are_on(&self, entry: &ConfigEntry) -> bool {
        resource_of(entry, &self.owner) == Some(self.resource.as_str())
    }

    /// Tells whether the entry is this resource's own.
    pub fn owns(&self, entry: &ConfigEntry, on_record: &[OwnedEntry]) -> bool {
        let mut on_record = on_record.iter();
        match (entry.meta(OWNER), MessageMark::of(entry)) {
            (None, _) => on_record.any(|owned| owned.is(entry)),
            _ if !self.are_on(entry) => false,
            // The first release left no mark of the message.
            (_, None) => on_record.any(|owned| owned.has_name_of(entry)),
            (_, Some(MessageMark { stream, .. })) => {
                stream == self.message.stream || on_record.any(|owned| owned.is(entry) && owned.stream == Some(stream))
            }
        }
    }
}

/// Marks name an `ingress` by its name alone, and a resource of another kind as `KIND/NAME`.
pub fn resource_mark(key: &Key) -> String {
    if key.kind.as_str() == Ingress::NAME { key.name.to_string() } else { format!("{}/{}", key.kind, key.name) }
}

/// Undoes [`resource_mark`].
pub fn marked_key(mark: &str, scope: &Segment) -> Option<Key> {
    let (kind, name) = mark.split_once('/').unwrap_or((Ingress::NAME, mark));
    Key::new(kind, scope.as_str(), name).ok()
}

/// Returns the resource that the marks name, whichever installation wrote them.
pub fn resource(entry: &ConfigEntry) -> Option<&str> {
    entry.meta(RESOURCE)?.split(' ').next()
}

/// Returns the resource that the marks name, if they are `owner`'s.
pub fn resource_of<'a>(entry: &'a ConfigEntry, owner: &Segment) -> Option<&'a str> {
    resource(entry).filter(|_| entry.meta(OWNER) == Some(owner.as_str()))
}

pub fn mark_secrets(entry: &mut ConfigEntry, secrets: &SecretFields) {
    if !secrets.is_empty() {
        let pairs = Vec::from_iter(
            secrets.iter().map(|(path, name)| format!("{}={name}", respell_path(&entry.kind, path).join("."))),
        );
        entry.meta.get_or_insert_default().insert(SECRETS.into(), pairs.join(" "));
    }
}

/// Undoes [`mark_secrets`].
pub fn secret_fields(entry: &ConfigEntry) -> SecretFields {
    let pairs = entry.meta(SECRETS).unwrap_or_default().split(' ').filter_map(|pair| pair.split_once('='));
    pairs.filter_map(|(path, name)| Some((path.into(), name.parse().ok()?))).collect()
}

/// Gives the entry as it is to be written with no marks.
pub fn unmarked(entry: &ConfigEntry) -> ConfigEntry {
    let mut entry = entry.clone();
    entry.fields = respell(&entry.kind, entry.fields);
    entry.meta.iter_mut().for_each(|meta| meta.retain(|key, _| !is_reserved_meta_key(key)));
    entry
}

/// Returns the part of `Meta` that is compared, which is all but the mark of the message.
pub(crate) fn compared_meta(entry: &ConfigEntry) -> BTreeMap<&str, &str> {
    let all = entry.meta.iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()));
    all.filter(|(key, _)| *key != MESSAGE).chain(resource(entry).map(|name| (RESOURCE, name))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marks(stream: u64) -> Marks {
        let message = MessageMark { stream, stamp: Stamp { generation: 7, stored_at: 9 } };
        Marks { owner: "pillion".parse().unwrap(), resource: "edge".into(), message }
    }

    #[test]
    fn the_marks_are_read_back_even_from_a_full_meta() {
        for keys in [0, 62] {
            let meta = (0..keys).map(|key| (key.to_string(), String::new())).collect();
            let entry = ConfigEntry { meta: Some(meta), ..ConfigEntry::default() };
            let marked = marks(1).put_on(&entry);
            assert!(marked.meta.as_ref().unwrap().len() <= MOST_KEYS && marks(1).are_on(&marked));
            assert_eq!(MessageMark::of(&marked), Some(marks(1).message));
            assert_eq!(unmarked(&marked), entry);
        }
    }

    #[test]
    fn an_entry_of_another_stream_or_with_no_marks_is_owned_only_if_it_is_on_record() {
        let written = marks(1).put_on(&ConfigEntry { create_index: 5, ..ConfigEntry::default() });
        let on_record = [OwnedEntry::of(&written)];
        assert!(marks(1).owns(&written, &[]));
        for entry in [written.clone(), unmarked(&written)] {
            assert!(!marks(2).owns(&entry, &[]) && marks(2).owns(&entry, &on_record));
            assert!(!marks(2).owns(&ConfigEntry { create_index: 6, ..entry }, &on_record));
        }
    }
}

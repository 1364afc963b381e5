//! What the writer puts into an entry's `Meta`, so that it outlives the bus. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_schemas::{Segment, Stamp};

pub(crate) const OWNER: &str = "pillion-owner";
pub(crate) const RESOURCE: &str = "pillion-resource";
const MESSAGE: &str = "pillion-message";
/// Consul allows no more in `Meta`.
const MOST_KEYS: usize = 64;

/// The message that an entry was last written for. It is never a reason to write the entry.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Message {
    /// The id of the stream that carried it, which tells installations of one name apart.
    pub(crate) stream: u64,
    pub(crate) stamp: Stamp,
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.stream, self.stamp.generation, self.stamp.stored_at)
    }
}

impl Message {
    pub(crate) fn of(entry: &ConfigEntry) -> Option<Self> {
        let text = entry.meta(MESSAGE).or_else(|| Some(entry.meta(RESOURCE)?.split_once(' ')?.1))?;
        let mut numbers = text.split('/').map(|number| number.parse::<u64>().ok());
        let (stream, generation, stored_at) = (numbers.next()??, numbers.next()??, numbers.next()??);
        Some(Self { stream, stamp: Stamp { generation, stored_at } })
    }

    /// A stamp that each earlier message precedes. This one does not, even if its record has lost a raised generation.
    pub(crate) fn boundary(self) -> Stamp {
        Stamp { stored_at: self.stamp.stored_at.saturating_sub(1), ..self.stamp }
    }
}

/// The resource that the marks name, if they are `owner`'s.
pub(crate) fn resource<'a>(entry: &'a ConfigEntry, owner: &Segment) -> Option<&'a str> {
    any_resource(entry).filter(|_| entry.meta(OWNER) == Some(owner.as_str()))
}

pub(crate) fn any_resource(entry: &ConfigEntry) -> Option<&str> {
    entry.meta(RESOURCE)?.split(' ').next()
}

pub(crate) fn marked(entry: &ConfigEntry, owner: &Segment, resource: &str, message: Message) -> ConfigEntry {
    let mut entry = unmarked(entry);
    let meta = entry.meta.get_or_insert_default();
    meta.extend([(OWNER.into(), owner.to_string()), (RESOURCE.into(), resource.into())]);
    if meta.len() < MOST_KEYS {
        meta.insert(MESSAGE.into(), message.to_string());
    } else {
        meta.insert(RESOURCE.into(), format!("{resource} {message}"));
    }
    entry
}

pub(crate) fn unmarked(entry: &ConfigEntry) -> ConfigEntry {
    let mut entry = entry.clone();
    entry.fields.retain(|name, _| !crate::compare::is_bookkeeping(name));
    entry.meta.iter_mut().for_each(|meta| meta.retain(|key, _| ![OWNER, RESOURCE, MESSAGE].contains(&key.as_str())));
    entry
}

/// The part of `Meta` that is compared.
pub(crate) fn meta_without_message(entry: &ConfigEntry) -> BTreeMap<&str, &str> {
    let all = entry.meta.iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()));
    all.filter(|(key, _)| *key != MESSAGE).chain(any_resource(entry).map(|name| (RESOURCE, name))).collect()
}

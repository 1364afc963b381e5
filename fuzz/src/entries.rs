//! Fuzzes Consul's config entries, as people keep them and as Consul sends them.

use std::collections::BTreeMap;

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::{self, Marks, MessageMark, OwnedEntry};
use pillion_consul_config::{EntryId, differences, essentials, fingerprint, is_same, respell, secrets};
use pillion_ingress::import::EntryArgs;
use pillion_ingress::{export, migrate};
use pillion_schemas::decode::Tree;
use pillion_schemas::kinds::Tenancy;
use serde::Deserialize;
use serde_json::Value;

use crate::assertions::assert_one_line;
use crate::documents::validate;

/// The input is JSON: an entry, an agent's configuration, or a Kubernetes object.
pub(crate) fn import(bytes: &[u8]) {
    let Ok(Tree(item)) = serde_json::from_slice(bytes) else { return };
    for (_, resource) in EntryArgs::default().wrap(&item, &[]).into_iter().flatten() {
        resource.and_then(|resource| validate(&resource)).err().into_iter().for_each(assert_one_line);
    }
}

/// The input is an entry in JSON, and then any other to compare it with.
pub(crate) fn entry(bytes: &[u8]) {
    let documents = serde_json::Deserializer::from_slice(bytes).into_iter().map_while(Result::ok);
    let mut entries =
        documents.map_while(|Tree(document)| ConfigEntry::deserialize(document).ok().filter(could_be_stored));
    let Some(entry) = entries.next() else { return };
    let other = entries.next();

    compare(&entry, other.as_ref());
    mark(&entry);
    EntryId::of(&entry).address().qualified_name();
    migrate::links(&entry);
    let datacenter = "dc1".parse().unwrap();
    migrate::translate(&datacenter, &entry, Vec::from_iter(other));
    export::resources(&datacenter, vec![entry]);
}

/// Neither Consul nor the check of a spec lets a longer name or value through.
fn could_be_stored(entry: &ConfigEntry) -> bool {
    let mut texts = entry.meta.iter().flat_map(BTreeMap::values).chain([&entry.kind, &entry.name]);
    texts.all(|text| text.len() <= 512) && Tenancy::check(&entry.fields).is_ok()
}

fn compare(entry: &ConfigEntry, other: Option<&ConfigEntry>) {
    // An entry that differs from what it was written as would be written again for ever.
    let sent = ConfigEntry { fields: respell(&entry.kind, entry.fields.clone()), ..entry.clone() };
    assert!(is_same(entry, entry));
    assert_eq!(differences(Some(&sent), entry), []);
    assert_eq!(fingerprint(&sent), fingerprint(entry));
    essentials(entry);

    let mut found = differences(other, entry);
    assert_eq!(other.is_some_and(|other| is_same(other, entry)), found.is_empty());
    secrets::hide([entry].into_iter().chain(other), &mut found);
    let mut shown = found.iter().flat_map(|difference| [&difference.before, &difference.after]);
    assert!(!shown.any(has_a_key));
}

fn has_a_key(value: &Value) -> bool {
    value.to_string().contains("PRIVATE KEY-----")
}

/// Marks are read back, whatever marks the entry had before.
fn mark(entry: &ConfigEntry) {
    OwnedEntry::of(entry).address();
    let marks = Marks { owner: "o".parse().unwrap(), resource: "entry/e".into(), message: MessageMark::default() };
    let marked = marks.put_on(entry);
    assert!(marks.owns(&marked, &[]));
    assert_eq!(MessageMark::of(&marked), Some(marks.message));
    for path in marks::secret_fields(&marked).keys().take(2) {
        secrets::insert(&mut marked.clone(), path, "s");
    }
}

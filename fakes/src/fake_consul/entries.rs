//! The fake's config entries. Names are taken as they are spelt, and no defaults are filled in.

use std::collections::BTreeMap;

use http::StatusCode;
use serde_json::Value;

use super::{Outcome, rules, text};

#[derive(Clone, Default)]
pub(super) struct Entries {
    by_kind_and_name: BTreeMap<(String, String), Value>,
    writes: u64,
}

impl Entries {
    /// A real agent has used the first indexes for itself, and a check of an entry relies on that.
    pub(super) fn index(&self) -> u64 {
        10 + self.writes
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Value> {
        self.by_kind_and_name.values()
    }

    pub(super) fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.by_kind_and_name.get(&(kind.into(), name.into()))
    }

    pub(super) fn list(&self, kind: &str) -> Value {
        self.all().filter(|entry| entry["Kind"] == kind).cloned().collect()
    }

    pub(super) fn get(&self, kind: &str, name: &str) -> Outcome {
        let absent = || (StatusCode::NOT_FOUND, format!("Config entry not found for {kind:?} / {name:?}"));
        self.find(kind, name).cloned().ok_or_else(absent)
    }

    /// After an error the entries are invalid, and the caller drops them.
    pub(super) fn put(&mut self, mut entry: Value, cas: Option<u64>) -> Outcome {
        let (kind, name) = (text(&entry, "Kind").to_owned(), text(&entry, "Name").to_owned());
        if self.is_conflict(&kind, &name, cas) {
            return Ok(false.into());
        }
        self.writes += 1;
        entry["CreateIndex"] = self.find(&kind, &name).map_or(self.index().into(), |old| old["CreateIndex"].clone());
        entry["ModifyIndex"] = self.index().into();
        self.by_kind_and_name.insert((kind.clone(), name.clone()), entry);
        self.validate(&kind, &name)
    }

    /// The deletion is conditional, as it is from Consul 1.11.
    pub(super) fn delete(&mut self, kind: &str, name: &str, cas: Option<u64>) -> Outcome {
        if self.is_conflict(kind, name, cas) || self.by_kind_and_name.remove(&(kind.into(), name.into())).is_none() {
            return Ok(false.into());
        }
        self.writes += 1;
        self.validate(kind, name)
    }

    fn is_conflict(&self, kind: &str, name: &str, cas: Option<u64>) -> bool {
        let current = self.find(kind, name).and_then(|entry| entry["ModifyIndex"].as_u64());
        cas.is_some_and(|expected| expected != current.unwrap_or(0))
    }

    fn validate(&self, kind: &str, name: &str) -> Outcome {
        rules::check(self, kind, name).map(|()| true.into()).map_err(|words| (StatusCode::INTERNAL_SERVER_ERROR, words))
    }
}

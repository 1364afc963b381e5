//! What the writer stores for each resource beside its record. A damaged row reads as empty.

use std::collections::BTreeSet;

use pillion_consul::ConfigEntry;
use pillion_runtime::Store;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Name};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::ownership::Owned;
use crate::undo::Undo;

/// Both sorts of row share one ledger, since NATS's permissions name it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Row {
    Owned(Vec<Owned>),
    Undo {
        /// Each entry's namespace and partition as they are sent, and its JSON.
        entries: Vec<(String, String)>,
        services: BTreeSet<String>,
    },
}

pub(crate) struct Checkpoints(pub(crate) Store<Row>);

/// No resource's name has a `=`.
fn undo_row(name: &Name) -> String {
    format!("=undo.{name}")
}

impl Checkpoints {
    /// The resources that are known to have entries.
    pub(crate) fn owners(&self) -> Vec<Name> {
        self.0.names().iter().filter_map(|name| name.parse().ok()).collect()
    }

    pub(crate) fn owned(&self, name: &Name) -> Result<Vec<Owned>, Fault> {
        Ok(if let Some(Row::Owned(owned)) = self.0.get(name.as_str())? { owned } else { Vec::new() })
    }

    pub(crate) async fn set_owned(&self, name: &Name, owned: Vec<Owned>) -> Result<(), Fault> {
        self.0.put(name.as_str(), (!owned.is_empty()).then_some(Row::Owned(owned)).as_ref()).await
    }

    pub(crate) fn undo(&self, name: &Name) -> Result<Undo, Fault> {
        let Some(Row::Undo { entries, services }) = self.0.get(&undo_row(name))? else { return Ok(Undo::default()) };
        let open = |(place, json): &(String, String)| {
            Some(ConfigEntry { tenancy: Tenancy::split(place).0, ..serde_json::from_str(json).ok()? })
        };
        Ok(Undo { entries: entries.iter().filter_map(open).collect(), services })
    }

    pub(crate) async fn set_undo(&self, name: &Name, Undo { entries, services }: Undo) -> Result<(), Fault> {
        let entries = Vec::from_iter(entries.iter().map(|entry| (entry.tenancy.qualify(""), json!(entry).to_string())));
        self.0.put(&undo_row(name), (!entries.is_empty()).then_some(Row::Undo { entries, services }).as_ref()).await
    }
}

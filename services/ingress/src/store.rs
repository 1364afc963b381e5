//! What the writer stores for each resource beside the runtime's record. A damaged row reads as empty.

use std::collections::BTreeSet;

use pillion_consul::ConfigEntry;
use pillion_consul_config::marks::OwnedEntry;
use pillion_runtime::Store;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Name};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// What it takes to put services back on their gateway. It is stored before any is taken off.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RollbackState {
    /// The resource's gateways as they were.
    pub(crate) entries: Vec<ConfigEntry>,
    /// The ids of the services whose protocols the resource manages. Others are not put back.
    pub(crate) services: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct StoredState {
    pub(crate) owned: Vec<OwnedEntry>,
    /// Whether the row of `owned` is damaged, or its last write got no answer.
    pub(crate) is_owned_in_doubt: bool,
    pub(crate) rollback: RollbackState,
    /// Whether there may be a row of rollback state to remove, even one that cannot be read.
    pub(crate) has_rollback_row: bool,
}

/// Both sorts of row share one store, since NATS's permissions name it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Row {
    Owned(Vec<OwnedEntry>),
    Rollback {
        /// Each pair is an entry's namespace and partition as they are sent, and its JSON.
        entries: Vec<(String, String)>,
        services: BTreeSet<String>,
    },
}

pub(crate) struct EntryStore(pub(crate) Store<Row>);

/// This cannot be a row of owned entries, since no resource's name has a `=`.
fn rollback_row(name: &Name) -> String {
    format!("=undo.{name}")
}

impl EntryStore {
    /// Lists the resources that are known to have entries.
    pub(crate) fn owners(&self) -> Vec<Name> {
        self.0.names().iter().filter_map(|name| name.parse().ok()).collect()
    }

    pub(crate) fn get(&self, name: &Name) -> Result<StoredState, Fault> {
        let is_in_doubt = |row: &str| self.0.in_doubt(row) || self.0.is_damaged(row);
        let (mut state, rollback_row) = (StoredState::default(), rollback_row(name));
        (state.is_owned_in_doubt, state.has_rollback_row) = (is_in_doubt(name.as_str()), is_in_doubt(&rollback_row));
        if let Some(Row::Owned(owned)) = self.0.get(name.as_str())? {
            state.owned = owned;
        }
        if let Some(Row::Rollback { entries, services }) = self.0.get(&rollback_row)? {
            let parse = |(place, json): &(String, String)| {
                Some(ConfigEntry { tenancy: Tenancy::split(place).0, ..serde_json::from_str(json).ok()? })
            };
            state.rollback = RollbackState { entries: entries.iter().filter_map(parse).collect(), services };
            state.has_rollback_row = true;
        }
        Ok(state)
    }

    pub(crate) async fn set_owned(&self, name: &Name, owned: Vec<OwnedEntry>) -> Result<(), Fault> {
        self.0.put(name.as_str(), (!owned.is_empty()).then_some(Row::Owned(owned)).as_ref()).await
    }

    pub(crate) async fn set_rollback(&self, name: &Name, state: RollbackState) -> Result<(), Fault> {
        let entries = state.entries.iter().map(|entry| (entry.tenancy.qualify(""), json!(entry).to_string())).collect();
        self.0.put(&rollback_row(name), Some(&Row::Rollback { entries, services: state.services })).await
    }

    pub(crate) async fn clear_rollback(&self, name: &Name) -> Result<(), Fault> {
        self.0.put(&rollback_row(name), None).await
    }
}

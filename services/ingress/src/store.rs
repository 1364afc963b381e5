//! What the writer stores beside the runtime's records: whose entries are whose, and a staged change. A damaged row
//! reads as empty.

use pillion_consul_config::marks::{OwnedEntry, marked_key};
use pillion_runtime::Store;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Fault, Key, Kind, Segment};
use serde::{Deserialize, Serialize};

use crate::change::{Change, ChangeStep, Position};

/// No resource's name has a `=`, so these cannot be the row of an `ingress`.
const ENTRY_ROWS: &str = "=entry.";
const POSITION_ROW: &str = "=change";
const STEP_ROWS: &str = "=step.";

#[derive(Default)]
pub(crate) struct StoredState {
    pub(crate) owned: Vec<OwnedEntry>,
    /// Whether the row is damaged, or its last write got no answer.
    pub(crate) is_in_doubt: bool,
}

/// All sorts of row share one store, since NATS's permissions name it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Row {
    Owned(Vec<OwnedEntry>),
    Position(Position),
    Step(ChangeStep),
}

pub(crate) struct EntryStore(pub(crate) Store<Row>);

fn owned_row(key: &Key) -> String {
    if key.kind.as_str() == Ingress::NAME { key.name.to_string() } else { format!("{ENTRY_ROWS}{}", key.name) }
}

impl EntryStore {
    /// Lists the resources that are known to have entries.
    pub(crate) fn owners(&self, scope: &Segment) -> Vec<Key> {
        self.0.names().iter().filter_map(|row| marked_key(&row.replacen(ENTRY_ROWS, "entry/", 1), scope)).collect()
    }

    pub(crate) fn get(&self, key: &Key) -> Result<StoredState, Fault> {
        let row = owned_row(key);
        let owned = match self.0.get(&row)? {
            Some(Row::Owned(owned)) => owned,
            _ => Vec::new(),
        };
        Ok(StoredState { owned, is_in_doubt: self.0.in_doubt(&row) || self.0.is_damaged(&row) })
    }

    pub(crate) async fn set_owned(&self, key: &Key, owned: Vec<OwnedEntry>) -> Result<(), Fault> {
        self.0.put(&owned_row(key), (!owned.is_empty()).then_some(Row::Owned(owned)).as_ref()).await
    }

    pub(crate) fn may_have_change(&self) -> bool {
        self.0.in_doubt(POSITION_ROW) || !matches!(self.0.get(POSITION_ROW), Ok(None))
    }

    /// A change that has lost a step is none. The entries are then planned afresh from how they stand.
    pub(crate) async fn change(&self) -> Result<Option<Change>, Fault> {
        let Some(Row::Position(position)) = self.0.settled(POSITION_ROW).await? else { return Ok(None) };
        let step = |at| match self.0.get(&format!("{STEP_ROWS}{at}")) {
            Ok(Some(Row::Step(step))) => Some(step),
            _ => None,
        };
        Ok((0..position.steps).map(step).collect::<Option<_>>().map(|steps| Change { steps, position }))
    }

    /// Each step has a row of its own, since all together could be too large for one message.
    pub(crate) async fn set_change(&self, change: &Change) -> Result<(), Fault> {
        for (at, step) in change.steps.iter().enumerate() {
            self.0.put(&format!("{STEP_ROWS}{at}"), Some(&Row::Step(step.clone()))).await?;
        }
        self.set_position(&change.position).await
    }

    pub(crate) async fn set_position(&self, position: &Position) -> Result<(), Fault> {
        self.0.put(POSITION_ROW, Some(&Row::Position(position.clone()))).await
    }

    pub(crate) async fn clear_change(&self) -> Result<(), Fault> {
        self.0.put(POSITION_ROW, None).await?;
        for row in self.0.names().iter().filter(|row| row.starts_with(STEP_ROWS)) {
            self.0.put(row, None).await?;
        }
        Ok(())
    }
}

//! Reads CSI volumes. The API shows which allocations hold one, but not how far a release has come.

use std::collections::BTreeMap;

use pillion_schemas::Fault;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::client::{get_in, or_default};
use crate::{Allocation, Nomad};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Volume {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    #[serde(rename = "PluginID")]
    pub plugin_id: String,
    pub schedulable: bool,
    #[serde(deserialize_with = "or_default")]
    read_allocs: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    write_allocs: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    allocations: Vec<Allocation>,
}

impl Volume {
    /// Lists each holder's id, and the allocation unless Nomad has forgotten it.
    pub fn holders(&self) -> impl Iterator<Item = (&str, Option<&Allocation>)> {
        let ids = self.write_allocs.keys().chain(self.read_allocs.keys());
        ids.map(|id| (id.as_str(), self.allocations.iter().find(|allocation| allocation.id == *id)))
    }
}

impl Nomad {
    pub async fn volume_ids(&self, namespace: &str) -> Result<Vec<String>, Fault> {
        let request = get_in(&["volumes"], "csi-list-volume", namespace).query("type", "csi");
        Ok(self.json::<Vec<Volume>>(request).await?.into_iter().map(|stub| stub.id).collect())
    }

    pub async fn volume(&self, namespace: &str, id: &str) -> Result<Option<Volume>, Fault> {
        self.json_or_absent(get_in(&["volume", "csi", id], "csi-read-volume", namespace), "volume not found").await
    }
}

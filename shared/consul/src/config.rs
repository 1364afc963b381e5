//! Configuration entries.

use std::collections::BTreeMap;

use pillion_schemas::Fault;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Consul;
use crate::client::Call;
use crate::permission::Permission;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ConfigEntry {
    pub kind: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub meta: Option<BTreeMap<String, String>>,
    /// 0 for an entry that does not exist yet.
    #[serde(default, skip_serializing)]
    pub modify_index: u64,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl ConfigEntry {
    pub fn meta(&self, key: &str) -> Option<&str> {
        self.meta.as_ref()?.get(key).map(String::as_str)
    }
}

/// Each call names the primary datacenter, since that is where writes go and a secondary's copy lags.
impl Consul {
    /// Names are compared without regard to case.
    pub async fn config_entry(&self, primary: &str, kind: &str, name: &str) -> Result<Option<ConfigEntry>, Fault> {
        let path = ["config", kind, name];
        let call = Call::new(Method::GET, &path).needs(Permission::ReadService(name.into())).query("dc", primary);
        self.json_or_absent(call, "Config entry not found").await
    }

    /// Only those that the token may read: what is missing from this list may still exist.
    pub async fn visible_config_entries(&self, primary: &str, kind: &str) -> Result<Vec<ConfigEntry>, Fault> {
        self.json(Call::new(Method::GET, &["config", kind]).needs(Permission::ReadServices).query("dc", primary)).await
    }

    /// Writes the entry if the stored one is still at its `modify_index`. Returns whether it was.
    pub async fn write_config_entry(&self, primary: &str, entry: &ConfigEntry) -> Result<bool, Fault> {
        let call = Call::new(Method::PUT, &["config"])
            .needs(Permission::WriteMesh)
            .query("dc", primary)
            .query("cas", entry.modify_index);
        self.json(call.json(entry)?).await
    }

    /// Deletes the entry if it is still at its `modify_index`. Before 1.11, Consul deletes it regardless.
    pub async fn delete_config_entry(&self, primary: &str, entry: &ConfigEntry) -> Result<(), Fault> {
        let path = ["config", &entry.kind, &entry.name];
        let call = Call::new(Method::DELETE, &path)
            .needs(Permission::WriteMesh)
            .query("dc", primary)
            .query("cas", entry.modify_index);
        self.send(call, |_| false).await.map(drop)
    }
}

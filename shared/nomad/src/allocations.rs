//! Reads allocations, and the files in their directories.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pillion_schemas::Fault;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Nomad;
use crate::client::{get_in, or_default};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    /// The name is `<job>.<group>[<index>]`, and the allocation's replacement has it too.
    pub name: String,
    pub namespace: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub node_name: String,
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub job_type: String,
    pub task_group: String,
    pub desired_status: String,
    pub next_allocation: String,
    pub client_status: String,
    pub create_index: u64,
    modify_time: u64,
    #[serde(deserialize_with = "or_default")]
    pub task_states: BTreeMap<String, TaskState>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskState {
    #[serde(deserialize_with = "or_default")]
    events: Vec<Event>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Event {
    r#type: String,
    display_message: String,
}

impl Allocation {
    pub fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }

    pub fn changed_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.modify_time)
    }
}

impl TaskState {
    /// Lists what each event since the task last started says, newest first.
    pub fn since_last_start(&self) -> impl Iterator<Item = &str> {
        let newest_first = self.events.iter().rev();
        newest_first.take_while(|event| event.r#type != "Started").map(|event| event.display_message.as_str())
    }

    pub fn has_started(&self) -> bool {
        self.events.iter().any(|event| event.r#type == "Started")
    }
}

impl Nomad {
    pub async fn allocations(&self, namespace: &str) -> Result<Vec<Allocation>, Fault> {
        self.json(get_in(&["allocations"], "read-job", namespace)).await
    }

    /// Reads the first 4 KiB of a file in the allocation's directory, if it is there.
    pub async fn start_of_file(&self, allocation: &Allocation, path: &str) -> Result<Option<String>, Fault> {
        let [stat, read] = ["stat", "readat"].map(|verb| ["client", "fs", verb, allocation.id.as_str()]);
        let request = |segments| get_in(segments, "read-fs", &allocation.namespace).query("path", path);
        // A read answers 200 even when it fails, with the error as the file's text.
        if self.json_or_absent::<IgnoredAny>(request(&stat), "no such file").await?.is_none() {
            return Ok(None);
        }
        Ok(Some(self.send(request(&read).query("offset", 0).query("limit", 4096)).await?.text().into()))
    }
}

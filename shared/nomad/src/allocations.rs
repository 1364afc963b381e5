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
    pub client_description: String,
    pub job_version: u64,
    pub create_index: u64,
    create_time: u64,
    modify_time: u64,
    #[serde(deserialize_with = "or_default")]
    pub task_states: BTreeMap<String, TaskState>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskState {
    pub state: String,
    pub failed: bool,
    #[serde(deserialize_with = "or_default")]
    pub events: Vec<Event>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Event {
    #[serde(rename = "Type")]
    pub kind: String,
    pub display_message: String,
    pub fails_task: bool,
    time: u64,
}

fn at(nanoseconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds)
}

impl Event {
    pub fn time(&self) -> SystemTime {
        at(self.time)
    }
}

impl Allocation {
    pub fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }

    /// Nomad wants it to run, and its node has not said otherwise.
    pub fn is_live(&self) -> bool {
        self.desired_status == "run" && matches!(self.client_status.as_str(), "pending" | "running")
    }

    pub fn is_running(&self) -> bool {
        self.desired_status == "run" && self.client_status == "running"
    }

    pub fn runs_task(&self, name: &str) -> bool {
        self.task_states.get(name).is_some_and(|task| task.state == "running")
    }

    /// Returns when one of its tasks was last started, or else when it was made.
    pub fn started_at(&self) -> SystemTime {
        let events = self.task_states.values().flat_map(|task| &task.events);
        events.filter(|event| event.kind == "Started").map(Event::time).max().unwrap_or(self.created_at())
    }

    /// Returns the number at the end of its name.
    pub fn index(&self) -> u64 {
        self.name.rsplit('[').next().and_then(|end| end.trim_end_matches(']').parse().ok()).unwrap_or(0)
    }

    pub fn created_at(&self) -> SystemTime {
        at(self.create_time)
    }

    pub fn changed_at(&self) -> SystemTime {
        at(self.modify_time)
    }
}

impl TaskState {
    /// Lists what each event since the task last started says, newest first.
    pub fn since_last_start(&self) -> impl Iterator<Item = &str> {
        let newest_first = self.events.iter().rev();
        newest_first.take_while(|event| event.kind != "Started").map(|event| event.display_message.as_str())
    }

    pub fn has_started(&self) -> bool {
        self.events.iter().any(|event| event.kind == "Started")
    }
}

impl Nomad {
    pub async fn allocations(&self, namespace: &str) -> Result<Vec<Allocation>, Fault> {
        self.json(get_in(&["allocations"], "read-job", namespace)).await
    }

    /// An allocation in a namespace that the token may not read is absent too.
    pub async fn allocation(&self, id: &str) -> Result<Option<Allocation>, Fault> {
        self.json_or_absent(get_in(&["allocation", id], "read-job", "*"), "alloc").await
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

//! Reads why the scheduler could not place a job.

use std::collections::BTreeMap;

use pillion_schemas::Fault;
use serde::Deserialize;

use crate::client::{get_in, or_default};
use crate::{Job, Nomad};

/// Each map counts the nodes that were left out for each cause.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct PlacementFailure {
    pub nodes_evaluated: u64,
    /// This counts the eligible nodes of the job's pool in each of its datacenters.
    #[serde(deserialize_with = "or_default")]
    pub nodes_available: BTreeMap<String, u64>,
    #[serde(deserialize_with = "or_default")]
    pub constraint_filtered: BTreeMap<String, u64>,
    #[serde(deserialize_with = "or_default")]
    pub dimension_exhausted: BTreeMap<String, u64>,
    #[serde(deserialize_with = "or_default")]
    pub quota_exhausted: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Evaluation {
    #[serde(rename = "FailedTGAllocs", deserialize_with = "or_default")]
    failures: BTreeMap<String, PlacementFailure>,
    create_index: u64,
}

impl Nomad {
    /// Returns the newest failure of each group since the job was last changed.
    pub async fn placement_failures(&self, job: &Job) -> Result<BTreeMap<String, PlacementFailure>, Fault> {
        let path = ["job", &job.id, "evaluations"];
        let mut all: Vec<Evaluation> = self.json(get_in(&path, "read-job", &job.namespace)).await?;
        all.retain(|evaluation| evaluation.create_index >= job.job_modify_index);
        all.sort_by_key(|evaluation| evaluation.create_index);
        Ok(all.into_iter().flat_map(|evaluation| evaluation.failures).collect())
    }
}

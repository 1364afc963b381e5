//! Puts into words why the scheduler could not place a group. It does no I/O.

use pillion_nomad_api::{Group, Job, PlacementFailure};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::words::shell_word;

/// Each row has words of the scheduler's, and their fix. The first that fits counts.
const HINTS: &[(&str, &str)] = &[
    (
        "consul-cni",
        "A transparent proxy needs the `consul-cni` plugin. Put it in a client's `cni_path`, and restart that client",
    ),
    ("plugins.cni.", "Put the CNI reference plugins in a client's `cni_path`, and restart that client"),
    (
        "attr.consul.",
        "Nomad sees no Consul that fits. Start the node's agent with `ports.grpc`; `nomad node status -verbose NODE` shows what Nomad sees",
    ),
    ("missing drivers", "Start or allow the task's driver on a client. Nomad's sidecars need Docker or podman"),
    ("CSI", "Mend the volume or its plugin; `nomad volume status` and `nomad plugin status` show them"),
    ("exhausted", "Ask for less, or add a node that has room"),
];

pub(super) fn explain(job: &Job, group: &Group, failure: &PlacementFailure) -> Fault {
    let filtered = failure.constraint_filtered.keys().filter(|cause| *cause != "computed class ineligible").cloned();
    let exhausted = failure.dimension_exhausted.keys().chain(&failure.quota_exhausted);
    let mut causes = Vec::from_iter(filtered.chain(exhausted.map(|what| format!("{what} exhausted"))));
    let mut hint = HINTS.iter().find(|(sign, _)| causes.iter().any(|cause| cause.contains(sign))).map(|row| row.1);
    if failure.nodes_evaluated == 0 {
        let pool =
            if job.node_pool.is_empty() { String::new() } else { format!("the pool {} and ", quote(&job.node_pool)) };
        causes.push(format!("no node is ready and eligible in {pool}the datacenters {}", job.datacenters.join(", ")));
        hint = Some(
            "Correct the job's `node_pool` or `datacenters`, or bring such a node up; `nomad node status` lists them",
        );
    }
    let general = format!(
        "See `nomad job status -namespace {} {}`, and correct the job or give it a node that fits",
        shell_word(&job.namespace),
        shell_word(&job.id)
    );
    Fault::stalled(
        Reason::JobNotPlaced,
        format!("its group {} cannot be placed: {}", quote(&group.name), causes.join("; ")),
    )
    .with_hint(hint.unwrap_or(&general))
}

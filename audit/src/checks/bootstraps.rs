//! Allocations that failed with "envoy_bootstrap: exit status 1", and the real cause, from their log.

use std::collections::BTreeMap;

use pillion_consul::is_older;
use pillion_nomad_api::{Allocation, Job};
use pillion_schemas::{Fault, Reason};

use crate::inventory::{Inventory, Region, read_each};
use crate::report::AuditReport;
use crate::report::Check::Bootstraps;
use crate::words::{shell_word, short_id, without_secrets};

const LOG: &str = "alloc/logs/envoy_bootstrap.stderr.0";

pub(crate) async fn check(inventory: &Inventory, report: &mut AuditReport) {
    for region in &inventory.regions {
        let failures = wanted_failures(region);
        let logs = read_each(&failures, |(failed, _)| region.nomad.start_of_file(failed, LOG)).await;
        for ((failed, event), log) in failures.iter().zip(logs) {
            let (namespace, id, subject) = (&failed.namespace, short_id(&failed.id), region.allocation_subject(failed));
            let version = region.nodes.get(&failed.node_id).map_or("", |node| node.nomad_version());
            let fault = match report.or_unchecked(&[Bootstraps], &subject, log) {
                Some(log) => diagnose(event, log.as_deref().unwrap_or_default(), version),
                None => {
                    let hint =
                        format!("Run `nomad alloc fs -namespace {} {} {LOG}`", shell_word(namespace), shell_word(&id));
                    let message = "the proxy's bootstrap failed, and its log could not be read";
                    Fault::stalled(Reason::BootstrapFailed, message).with_hint(hint)
                }
            };
            report.found(Bootstraps, &subject, &fault);
        }
    }
}

pub(super) fn wanted_failures(region: &Region) -> Vec<(&Allocation, &str)> {
    let jobs = BTreeMap::from_iter(region.jobs.iter().map(|job| ((&job.namespace, &job.id), job)));
    let mut failures = failures(region.allocations());
    failures
        .retain(|(failed, _)| jobs.get(&(&failed.namespace, &failed.job_id)).is_none_or(|job| is_wanted(failed, job)));
    failures
}

/// Tells whether the job still has a place for the allocation. Nomad wants a failed one to run even after that has gone.
fn is_wanted(failed: &Allocation, job: &Job) -> bool {
    !job.stop && job.task_groups.iter().any(|group| group.name == failed.task_group && failed.index() < group.count)
}

/// Returns each proxy's last allocation whose bootstrap failed, with that event, unless the proxy has started since.
fn failures<'a>(allocations: impl IntoIterator<Item = &'a Allocation>) -> Vec<(&'a Allocation, &'a str)> {
    let (mut oldest_first, mut places) = (Vec::from_iter(allocations), BTreeMap::new());
    oldest_first.sort_by_key(|allocation| allocation.create_index);
    for allocation in oldest_first {
        // A system job has the same name on every node.
        let node = allocation.job_type.starts_with("sys").then_some(&allocation.node_id);
        let was_given_up = allocation.desired_status != "run" && allocation.next_allocation.is_empty();
        for (name, task) in &allocation.task_states {
            let place = (&allocation.namespace, &allocation.name, node, name);
            match task.since_last_start().find(|event| event.contains("envoy_bootstrap")) {
                Some(event) if !was_given_up => drop(places.insert(place, (allocation, event))),
                // The task may be in the minute for which Nomad retries in silence.
                None if !task.has_started() => {}
                _ => drop(places.remove(&place)),
            }
        }
    }
    places.into_values().collect()
}

/// Each row has words that `consul` prints, their reason, and the fix on a Nomad client. The first that fits counts.
const CAUSES: &[(&[&str], Reason, &str)] = &[
    (
        &["No cluster leader", "No known Consul servers"],
        Reason::ConsulNoLeader,
        "Check Consul's servers with `consul operator raft list-peers`",
    ),
    (
        &["ACL not found"],
        Reason::TokenNotFound,
        "Consul does not know the token. Check `consul.token` on Nomad's servers and this client, and that the agent reaches its servers",
    ),
    (
        &["Permission denied", "lacks permission"],
        Reason::TokenDenied,
        "Give Nomad's servers a `consul.token` with `acl = \"write\"`, and the client one with `agent:read` and `service:write`",
    ),
    (
        &["certificate has expired", "expired certificate"],
        Reason::CertificateExpired,
        "Renew Consul's certificate and run `consul reload`, or the one in the Nomad client's `consul.cert_file`",
    ),
    (
        &["unknown authority"],
        Reason::CertificateUntrusted,
        "Set the Nomad client's `consul.ca_file` to the CA that signed Consul's certificate",
    ),
    (
        &["certificate is valid for", "cannot validate certificate for", "not valid for any names"],
        Reason::CertificateNameMismatch,
        "Set the Nomad client's `consul.address` to a name that Consul's certificate holds",
    ),
    (
        &["bad certificate", "certificate required"],
        Reason::ClientCertificateRequired,
        "Set the Nomad client's `consul.cert_file` and `consul.key_file`",
    ),
    (
        &["HTTP request to an HTTPS server", "HTTP response to HTTPS client", "malformed HTTP response"],
        Reason::SchemeMismatch,
        "Correct the Nomad client's `consul.ssl`, and the port in `consul.address`",
    ),
    (
        &["connection refused", "no such host", "i/o timeout", "no route to host"],
        Reason::ConsulUnreachable,
        "Start the node's Consul agent, or correct the Nomad client's `consul.address`",
    ),
    (
        &["code: 429", "connection reset"],
        Reason::ConsulOverloaded,
        "Raise `limits.http_max_conns_per_client` on the node's Consul agent",
    ),
    (
        &["unknown service ID", "unknown proxy service ID"],
        Reason::ProxyNotRegistered,
        "Consul did not take the proxy's registration. The Nomad client's log says why, under `consul.sync`",
    ),
    (
        &["Connect must be enabled"],
        Reason::ConnectDisabled,
        "Set `connect { enabled = true }` on Consul's servers and restart them",
    ),
    (&["flag provided but not defined"], Reason::Unsupported, "Put a newer `consul` on the Nomad client's PATH"),
    (&["executable file not found"], Reason::BootstrapFailed, "Put `consul` on the Nomad client's PATH"),
    (
        &["signal: killed"],
        Reason::BootstrapFailed,
        "The `consul` command was killed, most likely for want of memory: see the node's kernel log",
    ),
];

/// From 1.10, Nomad's servers make no Consul token. A proxy has only the one that its service logs in for.
const LOGIN_HINTS: [(Reason, &str); 2] = [
    (
        Reason::TokenNotFound,
        "Consul does not know the token that the service logged in for. Check the auth method's `MaxTokenTTL`, and that the node's Consul agent reaches its servers",
    ),
    (
        Reason::TokenDenied,
        "Set `consul.service_identity` on Nomad's servers and submit the job again. Consul's binding rule must then give the service its own name; `nomad setup consul` makes one",
    ),
];

fn diagnose(event: &str, log: &str, nomad_version: &str) -> Fault {
    // Each try writes over the last from the start, so only the first error is surely the last try's.
    let lines = || log.lines().map(str::trim).filter(|line| !line.is_empty());
    let line = lines().find(|line| line.starts_with("==>")).or_else(|| lines().next());
    let said = without_secrets(
        line.map_or(event.split("; see:").next().unwrap_or(event), |line| line.trim_start_matches("==>")),
    );
    match CAUSES.iter().find(|(signs, ..)| signs.iter().any(|sign| said.contains(sign))) {
        Some((_, reason, hint)) => {
            let newer = LOGIN_HINTS.iter().find(|(of, _)| of == reason && !is_older(nomad_version, [1, 10, 0]));
            Fault::stalled(*reason, &said).with_hint(newer.map_or(hint, |(_, hint)| hint))
        }
        None => Fault::stalled(Reason::BootstrapFailed, &said),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const EVENT: &str =
        "envoy_bootstrap: error creating bootstrap configuration: exit status 1; see: <https://nomad.test>";

    #[test]
    fn the_first_error_names_the_cause_without_a_token_or_a_usage_text() {
        let log =
            "==> failed: 403 (ACL not found) é 0f0e0d0c-0b0a-4908-8706-050403020100\nrefused\n==> connection refused\n";
        let fault = diagnose(EVENT, log, "1.6.3");
        assert_eq!((fault.reason, fault.message()), (Reason::TokenNotFound, "failed: 403 (ACL not found) é <id>"));
        let fault = diagnose(EVENT, "flag provided but not defined: -address\nUsage:\n  -token value\n", "1.6.3");
        assert_eq!((fault.reason, fault.message()), (Reason::Unsupported, "flag provided but not defined: -address"));
        assert!(diagnose(EVENT, "", "1.6.3").message().ends_with("exit status 1"));
        assert!(diagnose("envoy_bootstrap: signal: killed", "", "1.6.3").hint().contains("memory"));
    }

    #[test]
    fn a_hint_names_the_token_flow_that_the_node_has() {
        for log in ["==> 403 (ACL not found)", "==> 403 (Permission denied)"] {
            let names_the_old_flow = |version| diagnose(EVENT, log, version).hint().contains("`consul.token`");
            assert_eq!(["1.6.3", "1.11.3"].map(names_the_old_flow), [true, false]);
        }
    }

    #[test]
    fn a_failure_counts_until_a_proxy_has_started_in_its_place() {
        let (failed, started) = (json!({"DisplayMessage": EVENT}), json!({"Type": "Started"}));
        let reported = |lives: &[&[&serde_json::Value]]| {
            let allocation = |(events, index)| json!({"ID": format!("{index}"), "CreateIndex": index, "DesiredStatus": "run", "TaskStates": {"proxy": {"Events": events}, "poststop": {}}});
            let all: Vec<Allocation> = serde_json::from_value(lives.iter().zip(0..).map(allocation).collect()).unwrap();
            String::from_iter(failures(&all).iter().map(|(failed, _)| failed.id.as_str()))
        };
        assert_eq!(reported(&[&[&failed], &[&failed], &[]]), "1");
        assert_eq!(reported(&[&[&started, &failed]]), "0");
        assert_eq!(reported(&[&[&failed, &started]]) + &reported(&[&[&failed], &[&started]]), "");
    }

    #[test]
    fn a_place_that_the_job_has_given_up_does_not_count() {
        let failed = serde_json::from_value(json!({"Name": "web.main[1]", "TaskGroup": "main"})).unwrap();
        let wanted = |name: &str, count: u8| {
            is_wanted(
                &failed,
                &serde_json::from_value(json!({"TaskGroups": [{"Name": name, "Count": count}]})).unwrap(),
            )
        };
        assert_eq!([wanted("main", 2), wanted("main", 1), wanted("renamed", 2)], [true, false, false]);
    }
}

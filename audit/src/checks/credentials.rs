//! Sidecars whose Consul token is gone, and tokens and certificates near their end.
//!
//! An Envoy with no token goes on with the configuration that it has, so nothing looks wrong until that is out of date.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use pillion_consul::{TokenInfo, is_older};
use pillion_nomad_api::Allocation;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Timestamp};
use pillion_tls::expiry;

use crate::Audit;
use crate::inventory::{Inventory, Region};
use crate::report::AuditReport;
use crate::report::Check::Credentials;
use crate::words::{leading_id, shell_word};

/// A token that lasts less is from a person's or a job's login, and is meant to run out.
const LONG_LIVED: Duration = Duration::from_secs(10 * 3600);
/// Nomad's and Consul's clocks may differ by this much.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// Nomad gets a token only when an allocation starts. It does not replace one of a system job by itself.
fn how_to_replace(Allocation { namespace, job_id, job_type, .. }: &Allocation) -> String {
    let flag = format!("-namespace {}", shell_word(namespace));
    let then = if job_type.starts_with("sys") {
        format!(", then `nomad job eval {flag} {}`", shell_word(job_id))
    } else {
        String::new()
    };
    format!("Replace the allocation: `nomad alloc stop {flag} ID`{then}")
}

pub(crate) async fn check(audit: &Audit, inventory: &Inventory, report: &mut AuditReport) {
    let now = Timestamp::from(SystemTime::now());
    let root = report.or_unchecked(&[Credentials], "the mesh's CA", audit.consul.root_certificate().await).flatten();
    let certificates = [
        ("Consul", audit.consul.certificates()),
        ("Nomad", audit.nomad.certificates()),
        ("the mesh's CA", Vec::from_iter(root)),
    ];
    for (subject, certificates) in certificates {
        for warning in certificates.iter().filter_map(|certificate| certificate.warning(now)) {
            report.found(Credentials, subject, &Fault::stalled(Reason::CertificateExpiring, warning.message));
        }
    }
    let life = report.or_unchecked(&[Credentials], "Nomad", audit.nomad.token_life().await).flatten();
    if let Some((_, end)) =
        life.filter(|(start, end)| end.after(*start) > LONG_LIVED && expiry::is_near(*start, *end, now))
    {
        let fault = Fault::stalled(Reason::TokenExpiring, format!("the audit's own token expires on {end}"));
        report.found(Credentials, "Nomad", &fault.with_hint("Put a new one in `NOMAD_TOKEN`"));
    }
    for datacenter in inventory.consul_datacenters() {
        let read = audit.consul.tokens(datacenter).await;
        let Some(Some(tokens)) = report.or_unchecked(&[Credentials], &format!("datacenter {datacenter}"), read) else {
            continue;
        };
        let lasting = tokens.iter().filter(|token| token.auth_method.is_empty() && token.lifetime() > Some(LONG_LIVED));
        for warning in lasting.filter_map(|token| token.warning(now)) {
            let fault = Fault::stalled(Reason::TokenExpiring, warning.message);
            report.found(
                Credentials,
                "Consul",
                &fault.with_hint("Give whatever uses it a new one; `consul acl token list` shows its description"),
            );
        }
        let tokens = SidecarTokens::among(&tokens);
        // Nomad makes no token for a sidecar unless it has one itself.
        let makes_tokens =
            inventory.near.as_ref().is_some_and(|agent| agent.has_consul_token) || !tokens.made.is_empty();
        tokens.check(inventory, datacenter, makes_tokens, report);
    }
}

/// Only its description says whose a token is.
#[derive(Default)]
struct SidecarTokens<'a> {
    /// Nomad's servers made these, before 1.10. The key is the allocation's id and the task.
    made: HashMap<(&'a str, &'a str), &'a TokenInfo>,
    /// Services logged in for these, which do not name their allocation. The key is the service.
    logins: HashMap<&'a str, Vec<&'a TokenInfo>>,
}

impl<'a> SidecarTokens<'a> {
    fn among(tokens: &'a [TokenInfo]) -> Self {
        let mut found = Self::default();
        for token in tokens {
            // It reads `_nomad_si [cluster] [allocation] [task]`.
            let made = token.description.strip_prefix("_nomad_si [").and_then(|rest| rest.split_once("] ["));
            if let Some((id, task)) = made.and_then(|(_, rest)| leading_id(rest).zip(rest.split_once("] ["))) {
                found.made.insert((id, task.1.trim_end_matches(']')), token);
            }
            let login = token.description.split_once(r#""requested_by":"nomad_service_"#);
            if let Some((service, _)) = login.and_then(|(_, rest)| rest.split_once('"')) {
                found.logins.entry(service).or_default().push(token);
            }
        }
        found
    }

    fn check(&self, inventory: &Inventory, datacenter: &str, makes_tokens: bool, report: &mut AuditReport) {
        let mut logged_in = BTreeMap::<_, Vec<_>>::new();
        for region in &inventory.regions {
            for (job, group) in region.mesh_groups() {
                let mut allocations = region.allocations_of(job, group);
                allocations.retain(|allocation| allocation.is_running() && allocation.job_version == job.version);
                for (allocation, task) in
                    allocations.iter().flat_map(|one| group.tasks.iter().map(move |task| (*one, task)))
                {
                    let node = region.nodes.get(&allocation.node_id);
                    let Some(node) = node.filter(|node| node.consul_node().is_some_and(|(home, _)| home == datacenter))
                    else {
                        continue;
                    };
                    let service = group.services.iter().find(|service| Some(service.name.as_str()) == task.envoy_of());
                    let is_visible = group.consul_namespace().is_none() && allocation.runs_task(&task.name);
                    let Some(service) = service.filter(|service| is_visible && service.is_in_default_cluster()) else {
                        continue;
                    };
                    if service.logs_in() && !service.name.contains("${") {
                        logged_in.entry(service.name.as_str()).or_default().push((region, allocation));
                    } else if !service.logs_in()
                        && makes_tokens
                        && is_older(node.nomad_version(), [1, 10, 0])
                        && !self.made.contains_key(&(allocation.id.as_str(), task.name.as_str()))
                    {
                        let message = format!("the Consul token of its task {} is gone", quote(&task.name));
                        let fault =
                            Fault::stalled(Reason::TokenNotFound, message).with_hint(how_to_replace(allocation));
                        report.found(Credentials, &region.allocation_subject(allocation), &fault);
                    }
                }
            }
        }
        for (service, users) in logged_in {
            check_logins(service, &users, self.logins.get(service).map_or(&[], Vec::as_slice), report);
        }
    }
}

fn check_logins(service: &str, users: &[(&Region, &Allocation)], tokens: &[&TokenInfo], report: &mut AuditReport) {
    let starts =
        Vec::from_iter(users.iter().map(|(_, allocation)| Timestamp::from(allocation.created_at() - CLOCK_SKEW)));
    let held = assign(starts, tokens);
    let (reason, message, advice) = if held.len() < users.len() {
        let (lacking, all) = (users.len() - held.len(), users.len());
        let message =
            format!("the Consul token of {lacking} of the {all} proxies of {} is gone or has expired", quote(service));
        (Reason::TokenNotFound, message, "Envoy's log shows which: it has `ACL not found`".into())
    } else {
        let ending = held.iter().filter(|token| token.warning(SystemTime::now().into()).is_some());
        let Some((end, method)) = ending.filter_map(|token| Some((token.expires?, &token.auth_method))).min() else {
            return;
        };
        let message = format!("a proxy of {} has a Consul token that expires on {end}", quote(service));
        (Reason::TokenExpiring, message, format!("Remove `MaxTokenTTL` from the auth method {}", quote(method)))
    };
    for (region, allocation) in users {
        let fault = Fault::stalled(reason, &message).with_hint(format!("{advice}. {}", how_to_replace(allocation)));
        report.found(Credentials, &region.allocation_subject(allocation), &fault);
    }
}

/// Gives as many allocations as it can a token that was made after their start, and returns those tokens.
fn assign<'a>(mut starts: Vec<Timestamp>, tokens: &[&'a TokenInfo]) -> Vec<&'a TokenInfo> {
    let mut newest_last = tokens.to_vec();
    newest_last.sort_by_key(|token| token.created);
    starts.sort();
    starts.into_iter().rev().filter_map(|start| newest_last.pop_if(|token| token.created >= Some(start))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_token_from_before_an_allocation_cannot_be_its_own() {
        let at = |hour: u8| json!(format!("2026-01-01T0{hour}:00:00Z"));
        let served = |starts: &[u8], made: &[u8]| {
            let tokens: Vec<TokenInfo> =
                from_value(made.iter().map(|hour| json!({"AccessorID": "", "CreateTime": at(*hour)})).collect())
                    .unwrap();
            assign(starts.iter().map(|hour| from_value(at(*hour)).unwrap()).collect(), &Vec::from_iter(&tokens)).len()
        };
        assert_eq!(
            [served(&[1, 5], &[2, 6]), served(&[1, 5], &[2, 3]), served(&[4, 5], &[2, 6]), served(&[1], &[])],
            [2, 1, 1, 0]
        );
    }
}

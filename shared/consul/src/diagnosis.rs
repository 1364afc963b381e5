//! Turns what went wrong into a reason, a message and a hint. It does no I/O.
//!
//! Consul's errors are plain text with a status that says little: a bad entry and a lost leader
//! are both 500. So this, unlike the rest of pillion, has to match on words.

use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::ConnectionError;
use reqwest::StatusCode;

use crate::permission::{Permission, denied};

const ENTERPRISE_ONLY: &str = "Consul Enterprise feature";

pub(crate) fn unreachable(at: &str, cause: impl std::fmt::Display) -> Fault {
    Fault::passing(Reason::ConsulUnreachable, format!("no answer from Consul at {at}: {cause}"))
}

pub(crate) fn not_consul(at: &str) -> Fault {
    Fault::stalled(Reason::SchemeMismatch, format!("what answers at {at} is not Consul's HTTP API")).with_hint(
        "Correct the port in `CONSUL_HTTP_ADDR`: usually 8500, or 8501 for HTTPS. 8502 and 8503 are for gRPC",
    )
}

pub fn rate_limited(at: &str, words: &str) -> Fault {
    let colon = if words.trim().is_empty() { "" } else { ": " };
    let fault =
        Fault::passing(Reason::ConsulOverloaded, format!("Consul at {at} is limiting requests{colon}{}", words.trim()));
    // An agent's own limit is an `RPC rate limit`. These words are the servers'.
    if words.starts_with("rate limit exceeded") {
        return fault.with_hint("It is tried again. If it lasts, raise `limits.request_limits` on the servers");
    }
    fault
}

pub(crate) fn lacks(at: &str, lack: &str) -> Fault {
    Fault::passing(Reason::ConsulNoLeader, format!("the cluster of Consul at {at} has {lack}"))
}

/// Removes the prefix that each hop between agents adds.
pub(crate) fn without_rpc_prefix(body: &str) -> String {
    body.replace("rpc error making call: ", "")
}

pub fn no_leader(at: &str, body: &str) -> Option<Fault> {
    let signs = [
        ("No cluster leader", "no leader"),
        ("leadership lost", "no leader"),
        ("Not ready to serve consistent reads", "a leader that is still starting"),
        ("No known Consul servers", "no servers"),
        ("rpc error getting client", "no server that answers"),
    ];
    signs.into_iter().find(|(words, _)| body.contains(words)).map(|(_, lack)| lacks(at, lack))
}

/// `needs` is all that the call is known to take. Consul names the first permission that is lacking, or none.
pub fn denial(words: &str, has_token: bool, needs: &[Permission], tenancy: &Tenancy) -> Fault {
    if has_token && words.contains("ACL not found") {
        return Fault::stalled(
            Reason::TokenNotFound,
            "Consul does not know the token: it is mistyped, deleted or expired",
        );
    }
    let suspects = match Permission::named_in(words) {
        // Those before it were granted, and those after it were not looked at.
        Some(named) => needs.iter().position(|need| *need == named).map_or(vec![named], |at| needs[at..].to_vec()),
        None => needs.to_vec(),
    };
    let suspects = Vec::from_iter(suspects.into_iter().map(|permission| permission.within(tenancy)));
    match (suspects.is_empty(), has_token) {
        (false, _) => denied(&suspects[..1], &suspects, has_token),
        (true, true) => Fault::stalled(Reason::TokenDenied, "Consul denies the token this request"),
        (true, false) => Fault::stalled(Reason::TokenMissing, "Consul wants a token, and none was given"),
    }
}

/// Explains any status but 403, which is a [`denial`].
pub fn refusal(at: &str, status: StatusCode, body: &str) -> Fault {
    let words = without_rpc_prefix(body);
    let says = |text| words.contains(text);
    if let Some(fault) = no_leader(at, body) {
        return fault;
    }
    match status.as_u16() {
        400 if says("HTTP request to an HTTPS server") => {
            Fault::stalled(Reason::SchemeMismatch, format!("Consul at {at} speaks HTTPS, and was sent HTTP"))
                .with_hint(format!("Set `CONSUL_HTTP_ADDR=https://{at}`"))
        }
        429 => rate_limited(at, &words),
        500 | 503 if says("rate limit exceeded") => rate_limited(at, &words),
        400 if says(ENTERPRISE_ONLY) => {
            Fault::stalled(Reason::Unsupported, format!("Consul answered 400: {words}")).with_hint(
                "Set no `namespace` or `partition`, nor `CONSUL_NAMESPACE` or `CONSUL_PARTITION`; even `default` is refused",
            )
        }
        502..=504 => unreachable(at, status),
        500 if says("rpc error")
            || says("i/o timeout")
            || says("connection refused")
            || says("No path to datacenter")
            || words.trim() == "EOF" =>
        {
            Fault::passing(Reason::ConsulNoLeader, format!("Consul at {at} cannot reach its servers"))
        }
        _ if says("Connect must be enabled") => {
            Fault::stalled(Reason::ConnectDisabled, "Connect is switched off in Consul")
        }
        _ if says("does not match defined listener protocol") => Fault::stalled(Reason::ProtocolMismatch, words),
        _ if says("invalid config entry kind") || says("invalid config key \"Meta\"") => {
            Fault::stalled(Reason::Unsupported, format!("Consul at {at} does not know this: {words}")).with_hint(
                "Check the entry's `Kind`, or upgrade Consul. Every entry needs 1.8.4 or newer, intentions 1.9, and API gateways 1.15",
            )
        }
        300..=399 | 404 | 405 => not_consul(at),
        _ => Fault::stalled(Reason::ConsulRefused, format!("Consul answered {}: {words}", status.as_u16())),
    }
}

/// Tells whether the open-source build refused a call for its namespace or partition.
pub fn is_enterprise_only(fault: &Fault) -> bool {
    fault.reason == Reason::Unsupported && fault.message().contains(ENTERPRISE_ONLY)
}

/// The open-source build has no namespaces or partitions, so its refusal of one proves that nothing is there.
pub fn empty_if_enterprise_only<T: Default>(read: Result<T, Fault>) -> Result<T, Fault> {
    read.or_else(|fault| if is_enterprise_only(&fault) { Ok(T::default()) } else { Err(fault) })
}

pub(crate) fn connection_failure(at: &str, cause: ConnectionError) -> Fault {
    match cause {
        ConnectionError::Tls(fault) => fault,
        ConnectionError::NotTls => Fault::stalled(Reason::SchemeMismatch, format!("Consul at {at} does not speak TLS"))
            .with_hint(format!("Set `CONSUL_HTTP_ADDR=http://{at}`, or use the agent's HTTPS port")),
        // An agent that is going down does the same, so this cannot be called an overload.
        ConnectionError::HungUp => unreachable(at, "it closed the connection").with_hint(
            "If the agent is up, this address has too many connections to it: close some, or raise `limits.http_max_conns_per_client` (200)",
        ),
        ConnectionError::Other(cause) => unreachable(at, cause),
    }
}

#[cfg(test)]
mod tests {
    use pillion_schemas::Severity::{Passing, Stalled};

    use super::*;

    #[test]
    fn the_words_decide_and_not_the_status() {
        let cases = [
            (500, "rpc error making call: No cluster leader", Reason::ConsulNoLeader, Passing),
            (500, "Not ready to serve consistent reads", Reason::ConsulNoLeader, Passing),
            (500, "rpc error getting client: failed to get conn", Reason::ConsulNoLeader, Passing),
            (500, "rpc error making call: port 80 declared on two listeners", Reason::ConsulRefused, Stalled),
            (429, "Your IP is issuing too many concurrent connections", Reason::ConsulOverloaded, Passing),
            (404, "<html>", Reason::SchemeMismatch, Stalled),
        ];
        for (status, body, reason, severity) in cases {
            let fault = refusal("a:1", StatusCode::from_u16(status).unwrap(), body);
            assert_eq!((fault.reason, fault.severity), (reason, severity), "{body}");
        }
    }

    #[test]
    fn a_denial_names_what_is_still_lacking_in_old_and_new_words() {
        let needs = ["web", "web-proxy"].map(|name| Permission::WriteService(name.into()));
        for words in ["Missing service:write on web-proxy", "token lacks permission 'service:write' on \"web-proxy\""] {
            let hint = r#"Add to the token's policy: `service "web-proxy" { policy = "write" }`"#;
            assert_eq!(denial(words, true, &needs, &Tenancy::default()).hint(), hint);
        }
        assert_eq!(
            denial("Permission denied", true, &needs, &Tenancy::default()).hint().matches("policy =").count(),
            2
        );
    }
}

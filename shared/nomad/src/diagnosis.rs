//! Turns what went wrong into a reason, a message and a hint. It does no I/O.
//!
//! Nomad's errors are plain text, and most are a 500, so this has to match on words.

use pillion_schemas::{Fault, Reason};
use pillion_tls::transport::ConnectionError;
use reqwest::StatusCode;

use crate::Permission;

pub(crate) fn unreachable(at: &str, cause: impl std::fmt::Display) -> Fault {
    Fault::passing(Reason::NomadUnreachable, format!("no answer from Nomad at {at}: {cause}"))
}

pub(crate) fn not_nomad(at: &str) -> Fault {
    Fault::stalled(Reason::SchemeMismatch, format!("what answers at {at} is not Nomad's HTTP API"))
        .with_hint("Correct `NOMAD_ADDR`; the port is usually 4646")
}

pub(crate) fn is_denial(status: StatusCode, words: &str) -> bool {
    let bad_token = [
        "acl token lookup failed",
        "failed to verify token",
        "failed to parse signed token",
        "ACL token not found",
        "ACL token expired",
    ];
    matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        || bad_token.iter().any(|sign| words.contains(sign))
}

pub(crate) fn unknown_token() -> Fault {
    Fault::stalled(Reason::NomadDenied, "Nomad does not know the token: it is mistyped, deleted or expired")
        .with_hint("Put a valid token's Secret ID in `NOMAD_TOKEN`, or alone in the file that `NOMAD_TOKEN_FILE` names")
}

pub(crate) fn denial(has_token: bool, permission: Option<&Permission>) -> Fault {
    let denied = |message: String| Fault::stalled(Reason::NomadDenied, message);
    match (has_token, permission) {
        (_, None) => denied("Nomad denies the request".into()),
        (true, Some(need)) => denied(format!("Nomad's token lacks {need}"))
            .with_hint(format!("Add to the token's policy: `{}`", need.rule())),
        (false, Some(need)) => denied(format!("Nomad wants a token with {need}, and none was given"))
            .with_hint(format!("Set `NOMAD_TOKEN` to one whose policy has: `{}`", need.rule())),
    }
}

pub(crate) fn refusal(at: &str, status: StatusCode, words: &str) -> Fault {
    let says = |text| words.contains(text);
    let passing = |problem: &str, hint| {
        Fault::passing(Reason::NomadUnreachable, format!("Nomad at {at} {problem}")).with_hint(hint)
    };
    match status.as_u16() {
        400 if says("HTTP request to an HTTPS server") => {
            Fault::stalled(Reason::SchemeMismatch, format!("Nomad at {at} speaks HTTPS, and was sent HTTP"))
                .with_hint(format!("Set `NOMAD_ADDR=https://{at}`"))
        }
        429 => passing(
            "has too many connections from this address",
            "Close some, or raise the agent's `limits.http_max_conns_per_client` (100)",
        ),
        502..=504 => unreachable(at, status),
        _ if says("No cluster leader") || says("no servers") => passing(
            "has no leader, or no server that answers",
            "Check the servers with `nomad operator raft list-peers`",
        ),
        _ if says("No path to region") => {
            passing("has no path to the region", "Check `NOMAD_REGION`, and `nomad server members`")
        }
        _ if says("No path to node") || says("Unknown node") => {
            passing("has no connection to the node", "Check the node's agent; `nomad node status` shows its state")
        }
        _ if says("can't find service NodeMeta") => {
            Fault::stalled(Reason::Unsupported, "the node's Nomad has no dynamic meta")
                .with_hint("Upgrade it to 1.5 or newer")
        }
        300..=399 | 404 | 405 if !says("Unknown allocation") => not_nomad(at),
        code => Fault::stalled(Reason::NomadRefused, format!("Nomad answered {code}: {words}")),
    }
}

pub(crate) fn connection_failure(at: &str, cause: ConnectionError) -> Fault {
    match cause {
        ConnectionError::Tls(fault) => fault,
        ConnectionError::NotTls => Fault::stalled(Reason::SchemeMismatch, format!("Nomad at {at} does not speak TLS"))
            .with_hint(format!("Set `NOMAD_ADDR=http://{at}`")),
        ConnectionError::HungUp => unreachable(at, "it closed the connection"),
        ConnectionError::Other(cause) => unreachable(at, cause),
    }
}

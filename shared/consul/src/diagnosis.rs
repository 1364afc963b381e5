//! From what went wrong to a reason, a message and a hint. No I/O.
//!
//! Consul's errors are plain text with a status that says little: a bad entry and a lost leader
//! are both 500. So this, unlike the rest of pillion, has to match on words.

use std::error::Error;
use std::io;
use std::time::{Duration, UNIX_EPOCH};

use pillion_schemas::{Fault, Reason, Timestamp};
use reqwest::StatusCode;
use rustls::{AlertDescription, CertificateError};

pub(crate) fn unreachable(at: &str, cause: impl std::fmt::Display) -> Fault {
    Fault::passing(Reason::ConsulUnreachable, format!("no answer from Consul at {at}: {cause}"))
}

pub(crate) fn not_consul(at: &str) -> Fault {
    Fault::stalled(Reason::SchemeMismatch, format!("what answers at {at} is not Consul's HTTP API"))
}

pub(crate) fn no_leader(at: &str, body: &str) -> Option<Fault> {
    let signs = [
        ("No cluster leader", "no leader"),
        ("leadership lost", "no leader"),
        ("No known Consul servers", "no servers"),
    ];
    let (_, lack) = signs.into_iter().find(|(words, _)| body.contains(words))?;
    Some(Fault::passing(Reason::ConsulNoLeader, format!("the cluster of Consul at {at} has {lack}")))
}

pub(crate) fn refusal(at: &str, status: StatusCode, body: &str, has_token: bool, needs: &str) -> Fault {
    let words = body.replace("rpc error making call: ", "");
    let says = |text| words.contains(text);
    if let Some(fault) = no_leader(at, body) {
        return fault;
    }
    match status.as_u16() {
        403 if !has_token => {
            Fault::stalled(Reason::TokenMissing, format!("Consul wants a token with {needs}, and none was given"))
        }
        403 if says("ACL not found") => Fault::stalled(Reason::TokenNotFound, "Consul does not know the token"),
        403 => Fault::stalled(Reason::TokenDenied, format!("the token lacks {needs}")),
        400 if says("HTTP request to an HTTPS server") => {
            Fault::stalled(Reason::SchemeMismatch, format!("Consul at {at} speaks HTTPS, and was sent HTTP"))
                .with_hint(format!("Set `CONSUL_HTTP_ADDR=https://{at}`"))
        }
        429 => unreachable(at, "it is limiting requests"),
        502..=504 => unreachable(at, status),
        500 if says("rpc error")
            || says("i/o timeout")
            || says("connection refused")
            || says("No path to datacenter") =>
        {
            Fault::passing(Reason::ConsulNoLeader, format!("Consul at {at} cannot reach its servers"))
        }
        _ if says("Connect must be enabled") => {
            Fault::stalled(Reason::ConnectDisabled, "Connect is switched off in Consul")
        }
        _ if says("does not match defined listener protocol") => Fault::stalled(Reason::ProtocolMismatch, words),
        _ if says("invalid config entry kind") => {
            Fault::stalled(Reason::Unsupported, format!("Consul at {at} is too old: {words}"))
                .with_hint("Ingress gateways need Consul 1.8.4 or newer")
        }
        300..=399 | 404 | 405 => not_consul(at),
        _ => Fault::stalled(Reason::ConsulRefused, format!("Consul answered {}: {words}", status.as_u16())),
    }
}

/// The causes of `error`. An `io::Error` hides what it wraps from `source`.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

pub(crate) fn transport(at: &str, error: &reqwest::Error) -> Fault {
    if let Some(tls) = causes(error).find_map(|cause| cause.downcast_ref()) {
        return handshake(at, tls);
    }
    match causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>()).last() {
        Some(error) if error.raw_os_error().is_some() => unreachable(at, error.kind()),
        Some(error) => unreachable(at, error),
        None if error.is_timeout() => unreachable(at, "timed out"),
        None if causes(error).any(|cause| cause.to_string().contains("invalid HTTP")) => not_consul(at),
        None => unreachable(at, "the connection was closed"),
    }
}

fn handshake(at: &str, error: &rustls::Error) -> Fault {
    let date = |time: &rustls::pki_types::UnixTime| Timestamp::from(UNIX_EPOCH + Duration::from_secs(time.as_secs()));
    let certificate =
        |reason, problem: String| Fault::stalled(reason, format!("Consul's certificate at {at} {problem}"));
    match error {
        rustls::Error::InvalidCertificate(problem) => match problem {
            CertificateError::ExpiredContext { not_after, .. } => {
                certificate(Reason::CertificateExpired, format!("expired on {}", date(not_after)))
            }
            CertificateError::NotValidYetContext { not_before, .. } => {
                certificate(Reason::CertificateExpired, format!("is not valid before {}", date(not_before)))
                    .with_hint("Check this machine's clock")
            }
            CertificateError::NotValidForNameContext { expected, .. } => {
                certificate(Reason::CertificateNameMismatch, format!("does not name {}", expected.to_str()))
            }
            _ => certificate(Reason::CertificateUntrusted, "is not signed by a trusted CA".into()),
        },
        rustls::Error::AlertReceived(
            AlertDescription::BadCertificate
            | AlertDescription::CertificateRequired
            | AlertDescription::UnknownCA
            | AlertDescription::CertificateExpired,
        ) => Fault::stalled(
            Reason::ClientCertificateRequired,
            format!("Consul at {at} wants a client certificate that its CA has signed"),
        ),
        rustls::Error::InvalidMessage(_) => {
            Fault::stalled(Reason::SchemeMismatch, format!("Consul at {at} does not speak TLS"))
                .with_hint(format!("Set `CONSUL_HTTP_ADDR=http://{at}`, or use the agent's HTTPS port"))
        }
        rustls::Error::Other(other) => {
            other.0.downcast_ref::<Fault>().cloned().unwrap_or_else(|| unreachable(at, error))
        }
        _ => unreachable(at, error),
    }
}

#[cfg(test)]
mod tests {
    use pillion_schemas::Severity::{Passing, Stalled};

    use super::*;

    #[test]
    fn the_words_decide_and_not_the_status() {
        let cases = [
            (500, "rpc error making call: No cluster leader", true, Reason::ConsulNoLeader, Passing),
            (500, "rpc error getting client: failed to get conn", true, Reason::ConsulNoLeader, Passing),
            (500, "rpc error making call: port 80 declared on two listeners", true, Reason::ConsulRefused, Stalled),
            (403, "Permission denied", false, Reason::TokenMissing, Stalled),
            (403, "Permission denied", true, Reason::TokenDenied, Stalled),
            (403, "rpc error making call: ACL not found", true, Reason::TokenNotFound, Stalled),
            (429, "", true, Reason::ConsulUnreachable, Passing),
            (404, "<html>", true, Reason::SchemeMismatch, Stalled),
        ];
        for (status, body, has_token, reason, severity) in cases {
            let fault = refusal("a:1", StatusCode::from_u16(status).unwrap(), body, has_token, "x");
            assert_eq!((fault.reason, fault.severity), (reason, severity), "{body}");
        }
    }
}

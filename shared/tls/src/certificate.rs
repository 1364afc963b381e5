//! Reads from a certificate what a person needs to find it and renew it.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Timestamp, Warning};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::extensions::GeneralName;
use x509_parser::time::ASN1Time;

use crate::expiry;

#[derive(Clone, Debug)]
pub struct Certificate {
    /// Messages call the certificate by its role, such as `the client certificate`.
    pub role: String,
    pub subject: String,
    pub not_after: Timestamp,
    pub(crate) issuer: String,
    /// The certificate is valid for these host names and addresses.
    pub(crate) names: Vec<String>,
    not_before: Timestamp,
}

impl Certificate {
    pub fn read(role: &str, der: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        let time = |time: ASN1Time| UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0));
        let alternatives = parsed.subject_alternative_name().ok().flatten();
        let names = alternatives.iter().flat_map(|found| &found.value.general_names).filter_map(|name| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|ip| ip.to_string())
            }
            _ => None,
        });
        let names: Vec<_> = names.collect();
        let mut subject = parsed.subject().to_string();
        if subject.is_empty() {
            subject = names.first().cloned().unwrap_or_default();
        }
        Some(Self {
            role: role.into(),
            subject,
            issuer: parsed.issuer().to_string(),
            names,
            not_before: time(parsed.validity().not_before).into(),
            not_after: time(parsed.validity().not_after).into(),
        })
    }

    /// Finds the certificate in a bundle that lasts longest, because during a rotation the old CA stands beside the new.
    pub fn last_to_expire(role: &str, pem: &str) -> Option<Self> {
        let pem = crate::pem::certificates(pem);
        let all = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().filter_map(|der| Self::read(role, &der));
        all.max_by_key(|certificate| certificate.not_after)
    }

    pub fn named(&self) -> String {
        format!("{} ({})", self.role, quote(&self.subject))
    }

    pub fn check_dates(&self, now: Timestamp) -> Result<(), Fault> {
        let invalid = |problem| Fault::stalled(Reason::CertificateExpired, format!("{} {problem}", self.named()));
        if now > self.not_after {
            Err(invalid(format!("expired on {}", self.not_after)))
        } else if now < self.not_before {
            Err(invalid(format!("is not valid before {}", self.not_before)).with_hint("Check this machine's clock"))
        } else {
            Ok(())
        }
    }

    pub fn warning(&self, now: Timestamp) -> Option<Warning> {
        let verb = if now > self.not_after { "expired" } else { "expires" };
        expiry::is_near(self.not_before, self.not_after, now).then(|| {
            Warning::new(Reason::CertificateExpiring, format!("{} {verb} on {}", self.named(), self.not_after))
        })
    }
}

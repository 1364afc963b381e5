//! Tokens: what one says about itself, what it may do, and getting one through an auth method.

use std::collections::BTreeMap;
use std::time::SystemTime;

use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Timestamp, Warning};
use pillion_tls::expiry;
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};

use crate::client::{Answer, Call, redacted};
use crate::permission::{Need, Segment};
use crate::{Consul, diagnosis};

#[derive(Clone, Debug, Deserialize)]
pub struct TokenFacts {
    /// The token's public name.
    #[serde(rename = "AccessorID")]
    pub accessor: String,
    #[serde(rename = "ExpirationTime", default, deserialize_with = "time")]
    pub expires: Option<Timestamp>,
    #[serde(rename = "CreateTime", default, deserialize_with = "time")]
    created: Option<Timestamp>,
}

/// Consul writes times in the server's own zone.
fn time<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<Timestamp>, D::Error> {
    use time::OffsetDateTime;
    let parse = |text: String| OffsetDateTime::parse(&text, &time::format_description::well_known::Rfc3339).ok();
    let time = Option::deserialize(reader)?.and_then(parse).filter(|time| *time > OffsetDateTime::UNIX_EPOCH);
    Ok(time.map(|time| SystemTime::from(time).into()))
}

impl TokenFacts {
    pub fn warning(&self, now: Timestamp) -> Option<Warning> {
        let end = self.expires.filter(|end| expiry::is_near(self.created.unwrap_or(now), *end, now))?;
        let message = format!("the token with the accessor {} expires on {end}", self.accessor);
        Some(Warning::new(Reason::TokenExpiring, message))
    }
}

fn acls_are_off(answer: &Answer) -> bool {
    answer.status == StatusCode::UNAUTHORIZED && answer.body.contains("ACL support disabled")
}

/// Only a rule for the prefix `""` matches an empty name, so that asks about all names.
fn question(need: &Need) -> serde_json::Value {
    let (resource, segment, access) = need.permission.parts();
    let segment = if let Segment::Named(name) = segment { name } else { "" };
    let scope = [("Namespace", &need.tenancy.namespace), ("Partition", &need.tenancy.partition)];
    let scope = scope.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?)));
    [("Resource", resource), ("Segment", segment), ("Access", access)].into_iter().chain(scope).collect()
}

impl Consul {
    /// `None` if ACLs are off, and so any token is ignored.
    pub async fn token_facts(&self) -> Result<Option<TokenFacts>, Fault> {
        if self.known().acls_are_off() {
            return Ok(None);
        }
        // From 1.15 an unknown token is a 404 here.
        let unknown = |answer: &Answer| answer.status == StatusCode::NOT_FOUND && answer.body.contains("not");
        let call = Call::new(Method::GET, &["acl", "token", "self"]);
        match self.send(call, |answer| acls_are_off(answer) || unknown(answer)).await? {
            answer if acls_are_off(&answer) => {
                self.known().note_acls_are_off();
                Ok(None)
            }
            answer if unknown(&answer) => Err(diagnosis::denial("ACL not found", true, &[], self.tenancy())),
            answer => self.parse(&answer).map(Some),
        }
    }

    /// Those of `needs` that the token lacks. `None` if ACLs are off.
    pub async fn lacking(&self, needs: &[Need]) -> Result<Option<Vec<Need>>, Fault> {
        /// Consul refuses more in one call.
        const MOST: usize = 64;
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Verdict {
            allow: bool,
        }
        if self.known().acls_are_off() {
            return Ok(None);
        }
        let mut lacking = Vec::new();
        for needs in needs.chunks(MOST) {
            let questions = Vec::from_iter(needs.iter().map(question));
            let call = Call::new(Method::POST, &["internal", "acl", "authorize"]).json(&questions)?;
            let answer = self.send(call, acls_are_off).await?;
            if acls_are_off(&answer) {
                self.known().note_acls_are_off();
                return Ok(None);
            }
            let verdicts: Vec<Verdict> = self.parse(&answer)?;
            lacking
                .extend(needs.iter().zip(verdicts).filter(|(_, verdict)| !verdict.allow).map(|(need, _)| need.clone()));
        }
        Ok(Some(lacking))
    }

    pub async fn login(
        &self,
        method: &str,
        bearer: &SecretString,
        meta: &BTreeMap<String, String>,
    ) -> Result<SecretString, Fault> {
        #[derive(Deserialize)]
        struct Token {
            #[serde(rename = "SecretID")]
            secret: String,
        }
        let body = serde_json::json!({"AuthMethod": method, "BearerToken": bearer.expose_secret(), "Meta": meta});
        let call = Call::new(Method::POST, &["acl", "login"]).scoped().json(&body)?;
        let answer =
            self.with_token(None).send(call, |answer| matches!(answer.status.as_u16(), 401 | 403 | 500)).await?;
        if answer.status.is_success() {
            return Ok(self.parse::<Token>(&answer)?.secret.into());
        }
        let words = redacted(diagnosis::plain(&answer.body), Some(bearer));
        let (cause, hint) = match answer.status.as_u16() {
            401 => ("ACLs are off", "Leave out `--auth-method`, or switch ACLs on"),
            _ if words.contains("not found") => {
                ("there is no such method", "`consul acl auth-method list` has the names")
            }
            403 => ("no binding rule gives the bearer anything", "Add a rule with `consul acl binding-rule create`"),
            _ => (words.as_str(), Reason::LoginRefused.fix()),
        };
        let refused = format!("Consul refused the login through {}: {cause}", quote(method));
        let refused = Fault::stalled(Reason::LoginRefused, refused).with_hint(hint);
        Err(diagnosis::no_leader(self.address(), &words).unwrap_or(refused))
    }

    /// Destroys the token, which must come from a login. One that is already gone is no error.
    pub async fn logout(&self) -> Result<(), Fault> {
        match self.send(Call::new(Method::POST, &["acl", "logout"]), |_| false).await {
            Err(fault) if fault.reason != Reason::TokenNotFound => Err(fault),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_the_servers_zone_and_gos_zero_time_is_never() {
        let expires = |text| {
            let facts = serde_json::json!({"AccessorID": "a", "ExpirationTime": text});
            serde_json::from_value::<TokenFacts>(facts).unwrap().expires.map(String::from)
        };
        assert_eq!(expires("2027-01-01T01:30:00.123+02:00").unwrap(), "2026-12-31T23:30:00Z");
        assert_eq!(expires("0001-01-01T00:00:00Z"), None);
    }
}

//! Reads a token, asks what it may do, and gets one through an auth method.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use pillion_http::{Response, redacted};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason, Timestamp, Warning};
use pillion_tls::expiry;
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};

use crate::client::Request;
use crate::permission::{Coverage, Permission, ScopedPermission};
use crate::{Consul, diagnosis};

#[derive(Clone, Debug, Deserialize)]
pub struct TokenInfo {
    /// The accessor is the token's public name.
    #[serde(rename = "AccessorID")]
    pub accessor: String,
    #[serde(rename = "ExpirationTime", default, deserialize_with = "time")]
    pub expires: Option<Timestamp>,
    #[serde(rename = "CreateTime", default, deserialize_with = "time")]
    pub created: Option<Timestamp>,
    /// That of a login's token ends in the login's meta, as JSON.
    #[serde(rename = "Description", default)]
    pub description: String,
    /// This is empty unless the token came from a login.
    #[serde(rename = "AuthMethod", default)]
    pub auth_method: String,
}

/// Consul writes times in the server's own zone.
fn time<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<Timestamp>, D::Error> {
    use time::OffsetDateTime;
    let parse = |text: String| OffsetDateTime::parse(&text, &time::format_description::well_known::Rfc3339).ok();
    let time = Option::deserialize(reader)?.and_then(parse).filter(|time| *time > OffsetDateTime::UNIX_EPOCH);
    Ok(time.map(|time| SystemTime::from(time).into()))
}

impl TokenInfo {
    /// Both ends are by the server's clock, so a wrong clock here does not matter.
    pub fn lifetime(&self) -> Option<Duration> {
        Some(self.expires?.after(self.created?))
    }

    pub fn warning(&self, now: Timestamp) -> Option<Warning> {
        let end = self.expires.filter(|end| expiry::is_near(self.created.unwrap_or(now), *end, now))?;
        let message = format!("the token with the accessor {} expires on {end}", self.accessor);
        Some(Warning::new(Reason::TokenExpiring, message))
    }
}

fn acls_are_off(response: &Response) -> bool {
    response.status == StatusCode::UNAUTHORIZED && response.text().contains("ACL support disabled")
}

/// Only a rule for the prefix `""` matches an empty name, so that asks about all names.
fn authorization_check(need: &ScopedPermission) -> serde_json::Value {
    let (resource, segment, access) = need.permission.parts();
    let segment = if let Coverage::Named(name) = segment { name } else { "" };
    let scope = [("Namespace", &need.tenancy.namespace), ("Partition", &need.tenancy.partition)];
    let scope = scope.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?)));
    [("Resource", resource), ("Segment", segment), ("Access", access)].into_iter().chain(scope).collect()
}

impl Consul {
    /// Returns `None` if ACLs are off, and so any token is ignored.
    pub async fn token_info(&self) -> Result<Option<TokenInfo>, Fault> {
        if self.negative_cache().acls_are_off() {
            return Ok(None);
        }
        // From 1.15 an unknown token is a 404 here.
        let unknown = |response: &Response| response.is_not_found("not");
        let request = Request::get(&["acl", "token", "self"]);
        match self.send_allowing(request, |response| acls_are_off(response) || unknown(response)).await? {
            response if acls_are_off(&response) => {
                self.negative_cache().note_acls_are_off();
                Ok(None)
            }
            response if unknown(&response) => Err(diagnosis::denial("ACL not found", true, &[], self.tenancy())),
            response => self.parse(&response).map(Some),
        }
    }

    /// Lists the tokens that are valid in a datacenter, without their secrets. Returns `None` if ACLs are off.
    pub async fn tokens(&self, datacenter: &str) -> Result<Option<Vec<TokenInfo>>, Fault> {
        let request = Request::get(&["acl", "tokens"]).scoped().query("dc", datacenter).needs(Permission::read_acls());
        self.parse_if_success(&self.send_allowing(request, acls_are_off).await?)
    }

    /// Returns those of `needs` that the token lacks, or `None` if ACLs are off.
    pub async fn lacking(&self, needs: &[ScopedPermission]) -> Result<Option<Vec<ScopedPermission>>, Fault> {
        /// Consul refuses more in one call.
        const MAX_CHECKS: usize = 64;
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Decision {
            allow: bool,
        }
        if self.negative_cache().acls_are_off() {
            return Ok(None);
        }
        let mut lacking = Vec::new();
        for needs in needs.chunks(MAX_CHECKS) {
            let checks = Vec::from_iter(needs.iter().map(authorization_check));
            let request = Request::new(Method::POST, &["internal", "acl", "authorize"]).json(&checks)?;
            let response = self.send_allowing(request, acls_are_off).await?;
            if acls_are_off(&response) {
                self.negative_cache().note_acls_are_off();
                return Ok(None);
            }
            let decisions: Vec<Decision> = self.parse(&response)?;
            let denied = needs.iter().zip(decisions).filter(|(_, decision)| !decision.allow);
            lacking.extend(denied.map(|(need, _)| need.clone()));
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
        let request = Request::new(Method::POST, &["acl", "login"]).scoped().json(&body)?;
        let response = self
            .with_token(None)
            .send_allowing(request, |response| matches!(response.status.as_u16(), 401 | 403 | 500))
            .await?;
        if response.status.is_success() {
            return Ok(self.parse::<Token>(&response)?.secret.into());
        }
        let words = redacted(diagnosis::without_rpc_prefix(&response.text()), Some(bearer));
        let (cause, hint) = match response.status.as_u16() {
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
        match self.send(Request::new(Method::POST, &["acl", "logout"])).await {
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
            serde_json::from_value::<TokenInfo>(facts).unwrap().expires.map(String::from)
        };
        assert_eq!(expires("2027-01-01T01:30:00.123+02:00").unwrap(), "2026-12-31T23:30:00Z");
        assert_eq!(expires("0001-01-01T00:00:00Z"), None);
    }
}

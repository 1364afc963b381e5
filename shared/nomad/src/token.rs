//! Reads what the client's own credentials deny, and when they end.

use std::time::SystemTime;

use pillion_schemas::{Fault, Timestamp};
use pillion_tls::Certificate;
use secrecy::ExposeSecret;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::Nomad;
use crate::client::Request;

impl Nomad {
    /// Returns the certificates that the last handshake rested on.
    pub fn certificates(&self) -> Vec<Certificate> {
        self.http.tls.certificates()
    }

    /// Tells whether one of the token's policies denies a namespace, which Nomad then leaves out of every list.
    pub async fn denies_a_namespace(&self) -> Result<bool, Fault> {
        // Any other token is shown only its own policies. A workload identity cannot look itself up.
        let token = self.json::<Value>(Request::get(&["acl", "token", "self"])).await;
        if token.is_ok_and(|token| token["Type"] == "management") {
            return Ok(false);
        }
        let policies: Option<Vec<Value>> = self.json(Request::get(&["acl", "policies"])).await?;
        for name in policies.iter().flatten().filter_map(|policy| policy["Name"].as_str()) {
            let policy: Value = self.json(Request::get(&["acl", "policy", name])).await?;
            let rules = policy["RulesJSON"]["Namespaces"].as_array().into_iter().flatten();
            if rules.flat_map(|rule| rule["Capabilities"].as_array()).flatten().any(|capability| capability == "deny") {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns when the token was made and when it ends, if it does. A workload identity, which has dots, is renewed by Nomad.
    pub async fn token_life(&self) -> Result<Option<(Timestamp, Timestamp)>, Fault> {
        let token = self.http.token(self.args.nomad_token_file.as_deref()).await?;
        if token.is_none_or(|token| token.expose_secret().contains('.')) {
            return Ok(None);
        }
        let token: Value = match self.json(Request::get(&["acl", "token", "self"])).await {
            Err(fault) if fault.message().contains("ACL support disabled") => return Ok(None),
            token => token?,
        };
        let time = |field: &str| {
            let time = OffsetDateTime::parse(token[field].as_str()?, &Rfc3339).ok()?;
            Some(Timestamp::from(SystemTime::from(time)))
        };
        Ok(time("CreateTime").zip(time("ExpirationTime")))
    }
}

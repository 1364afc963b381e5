//! Reads when the client's own credentials end.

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

//! Checks whether the cluster can serve a proxy at all, and whom it lets that reach.

use pillion_schemas::{Fault, Reason};
use pillion_tls::Certificate;
use serde_json::Value;

use crate::branches::matches_every_request;
use crate::client::Request;
use crate::permission::Permission;
use crate::{Consul, diagnosis};

impl Consul {
    /// Returns the leader's address. Unlike other calls, this one is not held while there is none.
    pub async fn leader(&self) -> Result<String, Fault> {
        let leader: String = self.json(Request::get(&["status", "leader"])).await?;
        if leader.is_empty() { Err(diagnosis::lacks(self.address(), "no leader")) } else { Ok(leader) }
    }

    /// With Connect off, registering and reading a proxy still succeed. This does not.
    pub async fn check_connect(&self) -> Result<(), Fault> {
        self.send(Request::get(&["agent", "connect", "ca", "roots"])).await.map(drop)
    }

    /// Returns the mesh's active root certificate, if Connect is on.
    pub async fn root_certificate(&self) -> Result<Option<Certificate>, Fault> {
        let roots: Value = match self.json(Request::get(&["connect", "ca", "roots"])).await {
            Err(fault) if fault.reason == Reason::ConnectDisabled => return Ok(None),
            roots => roots?,
        };
        let active = roots["Roots"].as_array().into_iter().flatten().find(|root| root["Active"] == true);
        Ok(active.and_then(|root| Certificate::last_to_expire("the mesh's root CA", root["RootCert"].as_str()?)))
    }

    /// Checks whether the intentions let `source` make any request to `destination`.
    pub async fn may_connect(&self, source: &str, destination: &str) -> Result<bool, Fault> {
        let read = |path| Request::get(path).scoped().needs(Permission::ReadService(destination.into()));
        let allows = async |source: &str, destination: &str| {
            let check =
                read(&["connect", "intentions", "check"]).query("source", source).query("destination", destination);
            Ok::<_, Fault>(self.json::<Value>(check).await?["Allowed"] == true)
        };
        if allows(source, destination).await? {
            return Ok(true);
        }
        // The check says no to any intention that has rules for requests.
        let matches = read(&["connect", "intentions", "match"]).query("by", "destination").query("name", destination);
        let matches: Value = self.json(matches).await?;
        let is_for_source = |intention: &&Value| intention["SourceName"] == source || intention["SourceName"] == "*";
        let first = matches[destination].as_array().into_iter().flatten().find(is_for_source);
        let Some(rules) = first.and_then(|intention| intention["Permissions"].as_array()) else { return Ok(false) };
        match rules.iter().find(|rule| rule["Action"] == "allow" || matches_every_request(&rule["HTTP"])) {
            Some(rule) => Ok(rule["Action"] == "allow"),
            // A request that no rule fits gets the default.
            None => allows("any-service-at-all", "any-service-at-all").await,
        }
    }

    /// Has a certificate issued for `service`, or takes it from the agent's cache, and drops it.
    pub async fn check_leaf(&self, service: &str) -> Result<(), Fault> {
        let path = ["agent", "connect", "ca", "leaf", service];
        let request = Request::get(&path).scoped().needs(Permission::WriteService(service.into()));
        self.send(request).await.map(drop)
    }
}

//! Checks whether the cluster can serve a proxy at all.

use pillion_schemas::Fault;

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

    /// Has a certificate issued for `service`, or takes it from the agent's cache, and drops it.
    pub async fn check_leaf(&self, service: &str) -> Result<(), Fault> {
        let path = ["agent", "connect", "ca", "leaf", service];
        let request = Request::get(&path).scoped().needs(Permission::WriteService(service.into()));
        self.send(request).await.map(drop)
    }
}

//! Runs a script check. Consul never runs the script: it holds a TTL check, which is told each result.

use std::sync::Arc;
use std::time::Duration;

use pillion_consul::Health;
use pillion_schemas::SecretName;
use tokio::time::MissedTickBehavior;

use super::{Clients, FaultSlot};
use crate::drivers::{Drivers, Script, ScriptOutput};
use crate::group::Group;
use crate::record::Time;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ScriptCheck {
    pub(crate) check_id: String,
    pub(crate) service: String,
    pub(crate) token: Option<SecretName>,
    pub(crate) script: Script,
    pub(crate) interval: Duration,
    /// A restart of the task changes this, so the worker is replaced and the script runs at once.
    pub(crate) running_since: Option<Time>,
}

impl ScriptCheck {
    /// The interval counts from start to start, and two runs never overlap. `slot` says whether each result reached Consul.
    pub(super) async fn repeat(self, group: Group, Clients { drivers, consul, secrets }: Clients, slot: FaultSlot) {
        let mut ticks = tokio::time::interval(self.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let (health, output) = match self.running_since {
                Some(_) => self.run(group.clone(), drivers.clone()).await,
                None => (Health::Critical, format!("the task `{}` is not running", self.script.task)),
            };
            let report = async || {
                let consul = match &self.token {
                    Some(name) => consul.with_token(Some(secrets.read(name).await?)),
                    None => consul.clone(),
                };
                consul.update_check(&self.check_id, &self.service, health, &output).await
            };
            let mut fault = report().await.err();
            if fault.is_some() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                fault = report().await.err();
            }
            slot.set(fault);
        }
    }

    /// The run is spawned, so that a script is still killed at its timeout when this worker has been replaced.
    async fn run(&self, group: Group, drivers: Arc<Drivers>) -> (Health, String) {
        let (script, timeout) = (self.script.clone(), self.script.timeout);
        match tokio::spawn(async move { drivers.run_script(&group, &script).await }).await {
            Ok(Ok(ScriptOutput { code: Some(code), tail })) => {
                let health = [Health::Passing, Health::Warning].get(code as usize).copied();
                (health.unwrap_or(Health::Critical), String::from_utf8_lossy(&tail).into())
            }
            Ok(Ok(ScriptOutput { code: None, .. })) => (Health::Critical, format!("timed out after {timeout:?}")),
            Ok(Err(fault)) => (Health::Critical, fault.message().into()),
            Err(error) => (Health::Critical, error.to_string()),
        }
    }
}

//! A script check. Consul never runs it: it holds a TTL check, which is told each result.

use std::sync::Arc;
use std::time::Duration;

use pillion_consul::{Consul, Health};
use pillion_runtime::Secrets;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, SecretName};
use tokio::time::MissedTickBehavior;

use crate::drivers::{Drivers, Ran};
use crate::group::Group;
use crate::memory::Time;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Script {
    /// Its id in Consul.
    pub(crate) check: String,
    pub(crate) service: String,
    pub(crate) token: Option<SecretName>,
    pub(crate) task: String,
    pub(crate) driver: Driver,
    pub(crate) command: Vec<String>,
    pub(crate) interval: Duration,
    pub(crate) timeout: Duration,
    /// A change makes it a new duty, which runs at once.
    pub(crate) running_since: Option<Time>,
}

impl Script {
    /// From start to start, and never two at once.
    pub(super) async fn repeat(self, group: Group, drivers: Arc<Drivers>, consul: Consul, secrets: Secrets) {
        let (mut turns, mut last_trouble) = (tokio::time::interval(self.interval), None);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            turns.tick().await;
            let (health, output) = match self.running_since {
                Some(_) => {
                    self.judge(drivers.run_inside(&group, &self.task, self.driver, &self.command, self.timeout).await)
                }
                None => (Health::Critical, format!("the task `{}` is not running", self.task)),
            };
            let report = async || {
                let consul = match &self.token {
                    Some(name) => consul.with_token(Some(secrets.read(name).await?)),
                    None => consul.clone(),
                };
                consul.update_check(&self.check, &self.service, health, &output).await
            };
            let mut trouble = report().await.err();
            if trouble.is_some() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                trouble = report().await.err();
            }
            if let Some(fault) = trouble.as_ref().filter(|_| trouble != last_trouble) {
                tracing::warn!(check = self.check, hint = fault.hint(), "cannot report a check: {fault}");
            }
            last_trouble = trouble;
        }
    }

    fn judge(&self, ran: Result<Ran, Fault>) -> (Health, String) {
        match ran {
            Ok(Ran { code: Some(code), output }) => {
                let health = [Health::Passing, Health::Warning].get(code as usize).copied();
                (health.unwrap_or(Health::Critical), String::from_utf8_lossy(&output.0).into())
            }
            Ok(Ran { code: None, .. }) => (Health::Critical, format!("timed out after {:?}", self.timeout)),
            Err(fault) => (Health::Critical, fault.message().into()),
        }
    }
}

//! A script check. Consul never runs it: it holds a TTL check, which is told each result.

use std::sync::Arc;
use std::time::Duration;

use pillion_consul::{Consul, Health};
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, SecretName};
use pillion_sys::Secrets;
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
    /// From start to start, and never two at once. `tell` hears whether each result reached Consul.
    pub(super) async fn repeat(
        self,
        group: Group,
        drivers: Arc<Drivers>,
        consul: Consul,
        secrets: Secrets,
        tell: impl Fn(Option<Fault>),
    ) {
        let mut turns = tokio::time::interval(self.interval);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            turns.tick().await;
            let (health, output) = match self.running_since {
                Some(_) => self.run(group.clone(), drivers.clone()).await,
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
            tell(trouble);
        }
    }

    /// In a task of its own, so that a script is still killed at its timeout when this duty has been replaced.
    async fn run(&self, group: Group, drivers: Arc<Drivers>) -> (Health, String) {
        let Self { task, driver, command, timeout, .. } = self.clone();
        let ran = tokio::spawn(async move { drivers.run_inside(&group, &task, driver, &command, timeout).await }).await;
        ran.map_or_else(|error| (Health::Critical, error.to_string()), |ran| self.judge(ran))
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

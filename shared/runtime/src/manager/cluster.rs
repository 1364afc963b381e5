//! Running as one of several replicas: passes go on only under the lease, and on a whole view.

use std::convert::Infallible;
use std::time::Duration;

use pillion_bus::{Calls, Error};

use super::Manager;
use crate::lease::{Acquisition, Lease};
use crate::names;

/// A standby looks at the lease this often. A handover also nudges it.
const STANDBY_POLL: Duration = Duration::from_secs(1);

impl Manager {
    pub(super) async fn run_in_cluster(&self) -> anyhow::Result<()> {
        let key = names::lease(self.runtime.name, &self.scope);
        let lease = Lease::new(self.runtime.bus.clone(), key, self.runtime.instance.clone(), self.leadership.clone());
        self.runtime.leases.lock().push(lease.clone());
        let mut handovers = lease.handovers().await?;
        let listening = lease.listen_for_probes().await?;
        let announcing = self.announce().await?;
        tokio::select! {
            biased;
            never = self.retry_per_connection(async || self.lead(&lease, &mut handovers).await) => match never {},
            never = listening => match never {},
            Err(error) = announcing => Err(error.into()),
        }
    }

    /// Stands by until the lease is won, and then serves until it is lost.
    async fn lead(&self, lease: &Lease, handovers: &mut Calls) -> Result<Infallible, Error> {
        lease.note_new_connection();
        let held = loop {
            match lease.acquire().await? {
                Acquisition::Won(held) => break held,
                Acquisition::Wait => {}
                Acquisition::Taken { knows_better } => self.yield_to_holder(lease, knows_better).await?,
            }
            if self.runtime.health.set(&self.scope, None) {
                tracing::info!(scope = self.scope, "standing by");
            }
            let _ = tokio::time::timeout(STANDBY_POLL, handovers.next()).await;
        };
        let serve = async {
            let watches = self.catch_up().await?;
            tokio::select! {
                biased;
                broken = self.follow(watches) => broken,
                never = self.drive() => match never {},
            }
        };
        tokio::select! {
            biased;
            lost = lease.renew(held) => lost,
            broken = serve => broken,
        }
    }

    /// What this replica remembers is about to go stale. But if NATS came back empty or older, and a
    /// replica that knows no better won the lease, it is also the only copy.
    async fn yield_to_holder(&self, lease: &Lease, holder_knows_better: bool) -> Result<(), Error> {
        if !holder_knows_better && self.outlived_a_bucket().await? {
            self.load_tables().await?;
            lease.make_holder_reload().await?;
        }
        for table in &self.tables {
            table.forget().await;
        }
        self.engines.iter().for_each(|engine| engine.forget());
        lease.forget_records();
        Ok(())
    }
}

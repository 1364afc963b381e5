//! The reads and writes behind an `ingress`.

use std::collections::BTreeSet;

use pillion_consul::Consul;
use pillion_runtime::{Goal, Plan, Reconciler, Waker, Want};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressResult, IngressSpec};
use pillion_schemas::{Fault, Key, Token};

use crate::plan::{Seen, Step, plan};

pub(crate) struct Writer {
    pub(crate) consul: Consul,
    pub(crate) datacenter: Token,
    pub(crate) owner: Token,
}

impl Reconciler for Writer {
    type Kind = Ingress;
    type Seen = Seen;
    type Step = Step;

    /// Consul takes names that differ only in case as the same entry.
    fn identities(key: &Key, spec: &IngressSpec) -> BTreeSet<String> {
        [spec.entry_name(key).to_lowercase()].into()
    }

    async fn observe(&self, goal: &Goal<IngressSpec>, _: &Waker) -> Result<Seen, Fault> {
        let (consul, primary) = (&self.consul, self.datacenter.as_str());
        let mut seen = Seen { owner: self.owner.clone(), current: None, others: Vec::new() };
        match &goal.want {
            Want::Present(spec) => {
                seen.current = consul.config_entry(primary, ENTRY_KIND, spec.entry_name(&goal.key)).await?
            }
            // The record may have been lost with the bus. The marks in Consul were not.
            Want::Gone(None) => seen.others = consul.visible_config_entries(primary, ENTRY_KIND).await?,
            Want::Gone(Some(_)) => {}
        }
        for name in &goal.stale {
            seen.others.extend(consul.config_entry(primary, ENTRY_KIND, name).await?);
        }
        Ok(seen)
    }

    fn plan(goal: &Goal<IngressSpec>, seen: &Seen) -> Result<Plan<Step, IngressResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, _: &mut Seen, step: Step) -> Result<(), Fault> {
        match step {
            // A lost race needs no report: the next round reads what won.
            Step::Write(entry) => self.consul.write_config_entry(self.datacenter.as_str(), &entry).await.map(drop),
            Step::Delete(entry) => self.consul.delete_config_entry(self.datacenter.as_str(), &entry).await,
        }
    }
}

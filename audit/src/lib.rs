//! Finds what is broken in a Nomad and Consul cluster, and repairs some of it. It needs no NATS.
//!
//! Start at [`Audit::run`], which only reads. `inventory` reads Nomad once and `catalog` Consul, each module in `checks`
//! looks for one sort of fault, and `report` collects what they found and what they could not check. `repairs` plans
//! and makes the changes of `--fix`.
#![doc(hidden)]

mod catalog;
mod checks;
mod inventory;
mod metrics;
mod placement;
mod repairs;
mod report;
mod words;

use std::time::Duration;

use pillion_consul::Consul;
use pillion_nomad::versions::Versions;
use pillion_nomad_api::Nomad;
use pillion_oci::RegistryArgs;

use catalog::Catalog;
use inventory::Inventory;
pub use repairs::{Outcome, Plan, Repair};
pub use report::{AuditReport, Check, Finding};

pub struct Audit {
    pub nomad: Nomad,
    pub consul: Consul,
    pub versions: Versions,
    pub registries: RegistryArgs,
    /// With none, every namespace is audited.
    pub namespace: Option<String>,
    pub skip: Vec<Check>,
    pub grace: Duration,
    pub pause_image: Option<String>,
}

impl Audit {
    pub async fn run(&self) -> AuditReport {
        self.survey().await.0
    }

    async fn survey(&self) -> (AuditReport, Inventory) {
        let mut report = AuditReport { skipped: self.skip.clone(), ..AuditReport::default() };
        let inventory = Inventory::read(&self.nomad, self.namespace.as_ref(), &mut report).await;
        let needs_catalog =
            [Check::Jobs, Check::Upstreams, Check::Ingress, Check::Registrations].iter().any(|one| report.covers(*one));
        let catalog = if needs_catalog { Catalog::read(&self.consul, &inventory).await } else { Catalog::default() };
        if report.covers(Check::Jobs) {
            checks::jobs::check(self, &inventory, &catalog, &mut report).await;
        }
        if report.covers(Check::Upstreams) {
            checks::upstreams::check(&inventory, &catalog, &self.consul, &mut report).await;
        }
        if report.covers(Check::EnvoyImages) {
            checks::envoy::check(&inventory, &self.versions, self.registries.clone(), &mut report).await;
        }
        if report.covers(Check::PauseImages) {
            let given = self.pause_image.as_deref().filter(|image| !image.is_empty());
            checks::pause::check(&inventory, given, self.registries.clone(), &mut report).await;
        }
        if report.covers(Check::Bootstraps) {
            checks::bootstraps::check(&inventory, &mut report).await;
        }
        if report.covers(Check::Ingress) {
            checks::entries::check(&inventory, &catalog, &self.consul, &mut report).await;
        }
        if report.covers(Check::Registrations) {
            checks::registrations::check(&inventory, &catalog, self.grace, &mut report).await;
        }
        if report.covers(Check::Volumes) {
            checks::volumes::check(&inventory, self.grace, &mut report).await;
        }
        if report.covers(Check::Credentials) && report.regions > 0 {
            checks::credentials::check(self, &inventory, &mut report).await;
        }
        (report, inventory)
    }
}

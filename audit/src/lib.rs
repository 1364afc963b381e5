//! Finds what is broken in a Nomad and Consul cluster. The audit only reads, and needs no NATS.
//!
//! Start at [`Audit::run`]. `inventory` reads Nomad once, each module in `checks` looks for one sort of fault, and
//! `report` collects what they found and what they could not check.
#![doc(hidden)]

mod checks;
mod inventory;
mod placement;
mod report;

use std::time::Duration;

use pillion_consul::Consul;
use pillion_nomad::versions::Versions;
use pillion_nomad_api::Nomad;
use pillion_oci::RegistryArgs;

use inventory::Inventory;
pub use report::{AuditReport, Check, Finding};

pub struct Audit {
    pub nomad: Nomad,
    pub consul: Consul,
    pub versions: Versions,
    pub registries: RegistryArgs,
    pub namespace: Option<String>,
    pub skip: Vec<Check>,
    pub grace: Duration,
    pub pause_image: Option<String>,
}

impl Audit {
    pub async fn run(self) -> AuditReport {
        let mut report = AuditReport { skipped: self.skip, ..AuditReport::default() };
        let namespace = self.namespace.filter(|name| !matches!(name.as_str(), "" | "*"));
        let inventory = Inventory::read(&self.nomad, namespace, &mut report).await;
        if report.covers(Check::EnvoyImages) {
            checks::envoy::check(&inventory, &self.versions, self.registries.clone(), &mut report).await;
        }
        if report.covers(Check::PauseImages) {
            let given = self.pause_image.as_deref().filter(|image| !image.is_empty());
            checks::pause::check(&inventory, &self.nomad, given, self.registries, &mut report).await;
        }
        if report.covers(Check::Bootstraps) {
            checks::bootstraps::check(&inventory, &mut report).await;
        }
        if report.covers(Check::Ingress) {
            checks::entries::check(&inventory, &self.consul, &mut report).await;
        }
        if report.covers(Check::Volumes) {
            checks::volumes::check(&inventory, self.grace, &mut report).await;
        }
        report
    }
}

//! `audit`: what is broken in a Nomad and Consul cluster. It only reads.

mod bootstraps;
mod entries;
mod envoy;
mod pause;
mod placement;
mod report;
mod survey;
mod volumes;

use std::time::Duration;

use pillion_consul::{Consul, ConsulArgs};
use pillion_nomad::versions::{VersionArgs, Versions};
use pillion_nomad_api::{Nomad, NomadArgs};
use pillion_oci::RegistryArgs;
use pillion_sys::UsageError;

use crate::output::{Findings, Output};
use report::{Check, Report};
use survey::Survey;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pillion audit\n  pillion audit --skip pause-images,volumes -o json\n\n\
    It exits with 1 if it finds something, or could not check something. `pillion permissions audit` prints what its tokens need.")]
pub(crate) struct Audit {
    /// Audit only this namespace's jobs, allocations and volumes [default: all]
    #[arg(long, env = "NOMAD_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,
    /// Leave out these checks
    #[arg(long, env = "PILLION_SKIP", value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<Check>,
    /// Exit with 0 if there is no finding, even when something could not be checked; Nomad must answer
    #[arg(long, env = "PILLION_ALLOW_UNCHECKED", value_parser = pillion_consul::boolean)]
    allow_unchecked: bool,
    /// How long a volume may stay with an allocation that has ended
    #[arg(long, env = "PILLION_GRACE", value_name = "DURATION", default_value = "2m", value_parser = pillion_sys::span)]
    grace: Duration,
    /// The nodes' `infra_image`, so that their agents need not be asked. It takes a job's variables; `default` is Nomad's own
    #[arg(long, env = "PILLION_PAUSE_IMAGE", value_name = "IMAGE")]
    pause_image: Option<String>,
    #[command(flatten)]
    versions: VersionArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    nomad: NomadArgs,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    registries: RegistryArgs,
}

impl Audit {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (nomad, consul) =
            (Nomad::new(&self.nomad).map_err(UsageError)?, Consul::new(&self.consul).map_err(UsageError)?);
        let versions = Versions::new(&self.consul, self.versions).map_err(UsageError)?;
        let mut report = Report::without(self.skip);
        let namespace = self.namespace.filter(|name| !matches!(name.as_str(), "" | "*"));
        let survey = Survey::take(&nomad, namespace, &mut report).await;

        if report.covers(Check::EnvoyImages) {
            envoy::check(&survey, &versions, self.registries.clone(), &mut report).await;
        }
        if report.covers(Check::PauseImages) {
            pause::check(
                &survey,
                &nomad,
                self.pause_image.as_deref().filter(|image| !image.is_empty()),
                self.registries,
                &mut report,
            )
            .await;
        }
        if report.covers(Check::Bootstraps) {
            bootstraps::check(&survey, &mut report).await;
        }
        if report.covers(Check::Ingress) {
            entries::check(&survey, &consul, &mut report).await;
        }
        if report.covers(Check::Volumes) {
            volumes::check(&survey, self.grace, &mut report).await;
        }
        let printed = report.print(self.output.format, &survey);
        if report.passes(self.allow_unchecked && !survey.regions.is_empty()) { printed } else { Err(Findings.into()) }
    }
}

/// In the order given, a few at a time.
async fn each<T, F: Future>(items: impl IntoIterator<Item = T>, read: impl FnMut(T) -> F) -> Vec<F::Output> {
    use futures::StreamExt;
    futures::stream::iter(items.into_iter().map(read)).buffered(16).collect().await
}

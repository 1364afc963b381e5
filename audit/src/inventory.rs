//! Reading Nomad's nodes, jobs and allocations once, for all the checks.

use clap::ValueEnum;
use futures::StreamExt;
use pillion_nomad_api::{Allocation, Job, Node, Nomad};
use pillion_schemas::{Fault, Reason};

use crate::report::Check::{Bootstraps, EnvoyImages, Ingress, PauseImages, Volumes};
use crate::report::{AuditReport, Check};

pub(crate) struct Inventory {
    pub(crate) regions: Vec<Region>,
    /// If this is set, there may be jobs that were not read, and it says why.
    pub(crate) unseen_jobs: Option<Fault>,
}

pub(crate) struct Region {
    pub(crate) nomad: Nomad,
    /// This follows each subject's name, and names the region if there are several.
    suffix: String,
    pub(crate) namespaces: Vec<String>,
    /// Nodes that are down are left out.
    pub(crate) nodes: Vec<Node>,
    /// The runs of periodic and parameterized jobs are left out.
    pub(crate) jobs: Vec<Job>,
    pub(crate) allocations: Vec<Allocation>,
}

/// Reads a few items at a time, and returns the results in the order given.
pub(crate) async fn read_each<T, F: Future>(
    items: impl IntoIterator<Item = T>,
    read: impl FnMut(T) -> F,
) -> Vec<F::Output> {
    futures::stream::iter(items.into_iter().map(read)).buffered(16).collect().await
}

impl Inventory {
    pub(crate) async fn read(nomad: &Nomad, namespace: Option<String>, report: &mut AuditReport) -> Self {
        let (regions, has_others) = match nomad.regions().await {
            Ok(regions) => regions,
            Err(fault) => {
                report.unchecked(Check::value_variants(), "Nomad", &fault);
                return Self { regions: Vec::new(), unseen_jobs: Some(fault) };
            }
        };
        let unseen_jobs = has_others.then(|| only_one("region", "NOMAD_REGION"));
        let mut inventory = Self { regions: Vec::new(), unseen_jobs };
        report.regions = regions.len();
        for nomad in regions {
            let suffix = if report.regions > 1 { format!(" in {}", nomad.region()) } else { String::new() };
            let (namespaces, nodes, jobs, allocations) = Default::default();
            let mut region = Region { nomad, suffix, namespaces, nodes, jobs, allocations };
            let unseen = region.read_namespaces(namespace.as_ref(), report).await;
            region.read_nodes(report).await;
            let unread = region.read_jobs(report).await;
            report.nodes += region.nodes.len();
            report.jobs += region.jobs.len();
            report.allocations += region.allocations.len();
            inventory.unseen_jobs = inventory.unseen_jobs.or(unread).or(unseen);
            inventory.regions.push(region);
        }
        inventory
    }
}

fn only_one(what: &str, variable: &str) -> Fault {
    Fault::stalled(Reason::Unsupported, format!("only one {what} is audited, and a job in another may declare it"))
        .with_hint(format!("Unset `{variable}`, or add `--skip ingress`"))
}

const BY_NAMESPACE: [Check; 4] = [EnvoyImages, Bootstraps, Ingress, Volumes];

impl Region {
    pub(crate) fn subject(&self, what: &str, name: impl std::fmt::Display) -> String {
        format!("{what} {name}{}", self.suffix)
    }

    pub(crate) fn job_subject(&self, job: &Job) -> String {
        self.subject("job", format_args!("{}/{}", job.namespace, job.id))
    }

    /// Chooses the namespaces to audit, and returns why there may be jobs in others.
    async fn read_namespaces(&mut self, only: Option<&String>, report: &mut AuditReport) -> Option<Fault> {
        let (visible, hidden) = self.visible_namespaces().await;
        let Some(only) = only else {
            self.namespaces = visible;
            return hidden
                .inspect(|fault| report.unchecked(&BY_NAMESPACE, &self.subject("other", "namespaces"), fault));
        };
        if hidden.is_none() && !visible.contains(only) {
            let hint = "Correct `NOMAD_NAMESPACE`";
            let fault = Fault::stalled(Reason::NomadRefused, "there is no such namespace").with_hint(hint);
            report.unchecked(&BY_NAMESPACE, &self.subject("namespace", only), &fault);
        }
        self.namespaces = vec![only.clone()];
        let has_others = visible.iter().any(|name| name != only);
        hidden.or(has_others.then(|| only_one("namespace", "NOMAD_NAMESPACE")))
    }

    /// Also returns why there may be more. Nomad leaves out the namespaces that the token may not see, and does not say so.
    async fn visible_namespaces(&self) -> (Vec<String>, Option<Fault>) {
        let visible = match self.nomad.namespaces().await {
            Ok(visible) => visible,
            Err(fault) => return (Vec::new(), Some(fault)),
        };
        // Only a rule for every namespace allows one that does not exist.
        let doubt = self.nomad.jobs("any-namespace-at-all").await.err().map(|fault| match fault.reason {
            Reason::NomadDenied => Fault::stalled(Reason::NomadDenied, r#"Nomad's token lacks list-jobs in the namespace "*", so some may be hidden from it"#)
                .with_hint("Use the policy that `pillion permissions audit -o nomad` prints, or name one namespace with `--namespace`"),
            _ => fault,
        });
        (visible, doubt)
    }

    async fn read_nodes(&mut self, report: &mut AuditReport) {
        const CHECKS: [Check; 2] = [EnvoyImages, PauseImages];
        let (stubs, _) =
            report.or_unchecked(&CHECKS, &self.subject("all", "nodes"), self.nomad.nodes(0).await).unwrap_or_default();
        let stubs = Vec::from_iter(stubs.iter().filter(|stub| stub.status != "down"));
        for (stub, read) in stubs.iter().zip(read_each(&stubs, |stub| self.nomad.node(&stub.id)).await) {
            self.nodes.extend(report.or_unchecked(&CHECKS, &self.subject("node", &stub.name), read).flatten());
        }
    }

    /// Returns why some jobs could not be read.
    async fn read_jobs(&mut self, report: &mut AuditReport) -> Option<Fault> {
        let mut unread = None;
        for namespace in &self.namespaces {
            let subject = self.subject("namespace", namespace);
            let allocations = self.nomad.allocations(namespace).await;
            self.allocations.extend(report.or_unchecked(&[Bootstraps], &subject, allocations).unwrap_or_default());
            let reads = match self.nomad.jobs(namespace).await {
                Ok(stubs) => {
                    let parents = stubs.iter().filter(|stub| stub.parent.is_empty());
                    read_each(parents, |stub| self.nomad.job(namespace, &stub.id)).await
                }
                Err(fault) => vec![Err(fault)],
            };
            for read in reads {
                unread = unread.or_else(|| read.as_ref().err().cloned());
                self.jobs.extend(report.or_unchecked(&[EnvoyImages, Ingress], &subject, read).flatten());
            }
        }
        unread
    }
}

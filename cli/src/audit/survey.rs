//! Reading Nomad's nodes, jobs and allocations once, for all the checks.

use clap::ValueEnum;
use pillion_nomad_api::{Allocation, Job, Node, Nomad};
use pillion_schemas::{Fault, Reason};

use super::each;
use super::report::Check::{Bootstraps, EnvoyImages, Ingress, PauseImages, Volumes};
use super::report::{Check, Report};

#[derive(Default)]
pub(super) struct Survey {
    pub(super) regions: Vec<Region>,
    /// Why there may be jobs that were not read.
    pub(super) unseen_jobs: Option<Fault>,
}

pub(super) struct Region {
    pub(super) nomad: Nomad,
    /// What follows a subject's name: the region's, if there are several.
    suffix: String,
    pub(super) namespaces: Vec<String>,
    /// Those that are up.
    pub(super) nodes: Vec<Node>,
    /// Without the runs of periodic and parameterized jobs.
    pub(super) jobs: Vec<Job>,
    pub(super) allocations: Vec<Allocation>,
}

pub(super) struct Sizes {
    pub(super) nodes: usize,
    pub(super) jobs: usize,
    pub(super) allocations: usize,
}

impl Survey {
    pub(super) async fn take(nomad: &Nomad, namespace: Option<String>, report: &mut Report) -> Self {
        let regions = match nomad.regions().await {
            Ok(regions) => regions,
            Err(fault) => {
                Check::value_variants().iter().for_each(|check| report.could_not(*check, "Nomad", &fault));
                return Self { regions: Vec::new(), unseen_jobs: Some(fault) };
            }
        };
        let narrowed = |what: &str, variable: &str| {
            Fault::stalled(
                Reason::Unsupported,
                format!("only one {what} is audited, and a job in another may declare it"),
            )
            .with_hint(format!("Unset `{variable}`, or add `--skip ingress`"))
        };
        let mut survey = Self {
            unseen_jobs: (!regions.others.is_empty()).then(|| narrowed("region", "NOMAD_REGION")),
            ..Self::default()
        };
        let are_several = regions.chosen.len() > 1;
        for nomad in regions.chosen {
            let suffix = if are_several { format!(" in {}", nomad.region()) } else { String::new() };
            let (namespaces, nodes, jobs, allocations) = Default::default();
            let mut region = Region { nomad, suffix, namespaces, nodes, jobs, allocations };
            let (visible, mut unseen) = region.visible_namespaces().await;
            match &namespace {
                Some(only) => {
                    if unseen.is_none() && !visible.contains(only) {
                        let fault = Fault::stalled(Reason::NomadRefused, "there is no such namespace")
                            .with_hint("Correct `NOMAD_NAMESPACE`");
                        report.unless_failed::<()>(&BY_NAMESPACE, &region.subject("namespace", only), Err(fault));
                    }
                    unseen = unseen.or_else(|| {
                        visible.iter().any(|name| name != only).then(|| narrowed("namespace", "NOMAD_NAMESPACE"))
                    });
                    region.namespaces.push(only.clone());
                }
                None => {
                    report.unless_failed(
                        &BY_NAMESPACE,
                        &region.subject("other", "namespaces"),
                        unseen.clone().map_or(Ok(()), Err),
                    );
                    region.namespaces = visible;
                }
            }
            region.read_nodes(report).await;
            let unread = region.read_jobs(report).await;
            survey.unseen_jobs = survey.unseen_jobs.or(unread).or(unseen);
            survey.regions.push(region);
        }
        survey
    }

    pub(super) fn sizes(&self) -> Sizes {
        let sum = |size: fn(&Region) -> usize| self.regions.iter().map(size).sum();
        Sizes {
            nodes: sum(|region| region.nodes.len()),
            jobs: sum(|region| region.jobs.len()),
            allocations: sum(|region| region.allocations.len()),
        }
    }
}

const BY_NAMESPACE: [Check; 4] = [EnvoyImages, Bootstraps, Ingress, Volumes];

impl Region {
    pub(super) fn subject(&self, what: &str, name: impl std::fmt::Display) -> String {
        format!("{what} {name}{}", self.suffix)
    }

    pub(super) fn job_subject(&self, job: &Job) -> String {
        self.subject("job", format_args!("{}/{}", job.namespace, job.id))
    }

    /// With why there may be more. Nomad leaves out the ones that the token may not see, and does not say so.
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

    async fn read_nodes(&mut self, report: &mut Report) {
        const CHECKS: [Check; 2] = [EnvoyImages, PauseImages];
        let (stubs, _) =
            report.unless_failed(&CHECKS, &self.subject("all", "nodes"), self.nomad.nodes(0).await).unwrap_or_default();
        let stubs = Vec::from_iter(stubs.iter().filter(|stub| stub.status != "down"));
        for (stub, read) in stubs.iter().zip(each(&stubs, |stub| self.nomad.node(&stub.id)).await) {
            self.nodes.extend(report.unless_failed(&CHECKS, &self.subject("node", &stub.name), read).flatten());
        }
    }

    /// Returns why some could not be read.
    async fn read_jobs(&mut self, report: &mut Report) -> Option<Fault> {
        let mut unread = None;
        for namespace in &self.namespaces {
            let subject = self.subject("namespace", namespace);
            let allocations = self.nomad.allocations(namespace).await;
            self.allocations.extend(report.unless_failed(&[Bootstraps], &subject, allocations).unwrap_or_default());
            let reads = match self.nomad.jobs(namespace).await {
                Ok(stubs) => {
                    each(stubs.iter().filter(|stub| stub.parent.is_empty()), |stub| self.nomad.job(namespace, &stub.id))
                        .await
                }
                Err(fault) => vec![Err(fault)],
            };
            for read in reads {
                unread = unread.or_else(|| read.as_ref().err().cloned());
                self.jobs.extend(report.unless_failed(&[EnvoyImages, Ingress], &subject, read).flatten());
            }
        }
        unread
    }
}

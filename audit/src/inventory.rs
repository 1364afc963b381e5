//! Reading Nomad's nodes, jobs and allocations once, for all the checks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use clap::ValueEnum;
use futures::StreamExt;
use pillion_nomad_api::{AgentSettings, Allocation, Group, Job, Node, Nomad, Volume};
use pillion_schemas::{Fault, Reason};

use crate::report::Check::*;
use crate::report::{AuditReport, Check};
use crate::words::short_id;

#[derive(Default)]
pub(crate) struct Inventory {
    pub(crate) regions: Vec<Region>,
    /// If this is set, there may be jobs that were not read, and it says why.
    pub(crate) unseen_jobs: Option<Fault>,
    /// These are the settings of the agent that the audit talks to, if they can be read.
    pub(crate) near: Option<AgentSettings>,
}

pub(crate) struct Region {
    pub(crate) nomad: Nomad,
    /// This follows each subject's name, and names the region if there are several.
    suffix: String,
    pub(crate) namespaces: Vec<String>,
    /// The key is the node's id.
    pub(crate) nodes: BTreeMap<String, Node>,
    /// The runs of periodic and parameterized jobs are left out.
    pub(crate) jobs: Vec<Job>,
    /// The key is the job's namespace and id. Each list has the oldest first.
    allocations: HashMap<(String, String), Vec<Allocation>>,
    /// These are the namespace, job and name of each group that waits for the scheduler.
    queued: BTreeSet<[String; 3]>,
    /// The allocations of these namespaces could not be read.
    unread: BTreeSet<String>,
}

/// Reads a few items at a time, and returns the results in the order given.
pub(crate) async fn read_each<T, F: Future>(
    items: impl IntoIterator<Item = T>,
    read: impl FnMut(T) -> F,
) -> Vec<F::Output> {
    futures::stream::iter(items.into_iter().map(read)).buffered(16).collect().await
}

impl Inventory {
    pub(crate) async fn read(nomad: &Nomad, namespace: Option<&String>, report: &mut AuditReport) -> Self {
        let (regions, has_others) = match nomad.regions().await {
            Ok(regions) => regions,
            Err(fault) => {
                report.unchecked(Check::value_variants(), "Nomad", &fault);
                return Self { unseen_jobs: Some(fault), ..Self::default() };
            }
        };
        let unseen_jobs = has_others.then(|| only_one("region", "NOMAD_REGION"));
        let mut inventory = Self { regions: Vec::new(), unseen_jobs, near: nomad.agent_settings().await.ok() };
        report.regions = regions.len();
        for nomad in regions {
            let suffix = if report.regions > 1 { format!(" in {}", nomad.region()) } else { String::new() };
            let (namespaces, nodes, jobs, allocations, queued, unread) = Default::default();
            let mut region = Region { nomad, suffix, namespaces, nodes, jobs, allocations, queued, unread };
            let unseen = region.read_namespaces(namespace, report).await;
            region.read_nodes(report).await;
            let unread = region.read_jobs(report).await;
            region.read_allocations(report).await;
            report.nodes += region.live_nodes().count();
            report.jobs += region.jobs.len();
            report.allocations += region.allocations().count();
            inventory.unseen_jobs = inventory.unseen_jobs.or(unread).or(unseen);
            inventory.regions.push(region);
        }
        inventory
    }

    /// Asks each region afresh. It fails if Nomad does not show the allocation, but may hide it.
    pub(crate) async fn find_allocation(&self, id: &str) -> Result<Option<Allocation>, Fault> {
        for region in &self.regions {
            if let Some(allocation) = region.nomad.allocation(id).await? {
                return Ok(Some(allocation));
            }
        }
        self.unseen_jobs.clone().map_or(Ok(None), Err)
    }

    pub(crate) fn consul_datacenters(&self) -> BTreeSet<&str> {
        let nodes = self.regions.iter().flat_map(|region| region.nodes.values());
        nodes.filter_map(|node| Some(node.consul_node()?.0)).collect()
    }
}

fn only_one(what: &str, variable: &str) -> Fault {
    Fault::stalled(Reason::Unsupported, format!("only one {what} is audited, and it may belong to a job in another"))
        .with_hint(format!("Unset `{variable}`, or add `--skip ingress,registrations`"))
}

const BY_NAMESPACE: [Check; 7] = [Jobs, Upstreams, EnvoyImages, Bootstraps, Ingress, Volumes, Credentials];

impl Region {
    pub(crate) fn subject(&self, what: &str, name: impl std::fmt::Display) -> String {
        format!("{what} {name}{}", self.suffix)
    }

    pub(crate) fn job_subject(&self, job: &Job) -> String {
        self.subject("job", format_args!("{}/{}", job.namespace, job.id))
    }

    pub(crate) fn allocation_subject(&self, Allocation { id, namespace, name, node_name, .. }: &Allocation) -> String {
        self.subject("allocation", format_args!("{} of {namespace}/{name} on {node_name}", short_id(id)))
    }

    pub(crate) fn live_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(|node| !node.is_down())
    }

    pub(crate) fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.values().flatten()
    }

    /// Lists the oldest first.
    pub(crate) fn allocations_of(&self, job: &Job, group: &Group) -> Vec<&Allocation> {
        let of_job = self.allocations.get(&(job.namespace.clone(), job.id.clone())).into_iter().flatten();
        of_job.filter(|allocation| allocation.task_group == group.name).collect()
    }

    pub(crate) fn is_queued(&self, job: &Job, group: &Group) -> bool {
        self.queued.contains(&[&job.namespace, &job.id, &group.name].map(String::clone))
    }

    /// Lists the groups of the jobs that are in the mesh and are meant to run.
    pub(crate) fn mesh_groups(&self) -> impl Iterator<Item = (&Job, &Group)> {
        let jobs = self.jobs.iter().filter(|job| job.is_in_mesh() && !job.stop && !job.is_template());
        let jobs = jobs.filter(|job| !self.unread.contains(&job.namespace));
        jobs.flat_map(|job| job.task_groups.iter().map(move |group| (job, group)))
    }

    pub(crate) async fn volumes(&self, namespace: &str) -> Result<Vec<Volume>, Fault> {
        let ids = self.nomad.volume_ids(namespace).await?;
        read_each(&ids, |id| self.nomad.volume(namespace, id)).await.into_iter().filter_map(Result::transpose).collect()
    }

    /// Reads the jobs that have been submitted or changed since the inventory was read. It fails if some may be hidden.
    pub(crate) async fn changed_jobs(&self) -> Result<Vec<Job>, Fault> {
        let (namespaces, hidden) = self.visible_namespaces().await;
        hidden.map_or(Ok(()), Err)?;
        let known = BTreeSet::from_iter(self.jobs.iter().map(|job| (&job.namespace, &job.id, job.job_modify_index)));
        let mut changed = Vec::new();
        for namespace in &namespaces {
            let mut stubs = self.nomad.jobs(namespace).await?;
            stubs.retain(|stub| {
                stub.parent.is_empty() && !known.contains(&(namespace, &stub.id, stub.job_modify_index))
            });
            for read in read_each(&stubs, |stub| self.nomad.job(namespace, &stub.id)).await {
                changed.extend(read?);
            }
        }
        Ok(changed)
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
        let denial = self.nomad.denies_a_namespace().await.unwrap_or(false).then(|| {
            Fault::stalled(Reason::NomadDenied, "a policy of Nomad's token denies a namespace, so its jobs are hidden")
                .with_hint("Use a token without that rule, or name one namespace with `--namespace`")
        });
        (visible, doubt.or(denial))
    }

    async fn read_nodes(&mut self, report: &mut AuditReport) {
        const CHECKS: [Check; 7] = [Jobs, Upstreams, EnvoyImages, PauseImages, Registrations, Volumes, Credentials];
        let (stubs, _) =
            report.or_unchecked(&CHECKS, &self.subject("all", "nodes"), self.nomad.nodes(0).await).unwrap_or_default();
        for (stub, read) in stubs.iter().zip(read_each(&stubs, |stub| self.nomad.node(&stub.id)).await) {
            let node = report.or_unchecked(&CHECKS, &self.subject("node", &stub.name), read).flatten();
            self.nodes.extend(node.map(|node| (node.id.clone(), node)));
        }
    }

    /// Returns why some jobs could not be read.
    async fn read_jobs(&mut self, report: &mut AuditReport) -> Option<Fault> {
        let mut unread = None;
        for namespace in &self.namespaces {
            let reads = match self.nomad.jobs(namespace).await {
                Ok(stubs) => {
                    for stub in &stubs {
                        self.queued
                            .extend(stub.queued_groups().map(|group| [namespace, &stub.id, group].map(String::clone)));
                    }
                    let parents = stubs.iter().filter(|stub| stub.parent.is_empty());
                    read_each(parents, |stub| self.nomad.job(namespace, &stub.id)).await
                }
                Err(fault) => vec![Err(fault)],
            };
            let subject = self.subject("namespace", namespace);
            for read in reads {
                unread = unread.or_else(|| read.as_ref().err().cloned());
                let job = report.or_unchecked(&[Jobs, Upstreams, EnvoyImages, Ingress, Credentials], &subject, read);
                self.jobs.extend(job.flatten());
            }
        }
        unread
    }

    async fn read_allocations(&mut self, report: &mut AuditReport) {
        for namespace in self.namespaces.clone() {
            let (subject, read) = (self.subject("namespace", &namespace), self.nomad.allocations(&namespace).await);
            let Some(mut all) = report.or_unchecked(&[Jobs, Upstreams, Bootstraps, Credentials], &subject, read) else {
                self.unread.insert(namespace);
                continue;
            };
            all.sort_by_key(|allocation| allocation.create_index);
            for allocation in all {
                self.allocations.entry((namespace.clone(), allocation.job_id.clone())).or_default().push(allocation);
            }
        }
    }
}

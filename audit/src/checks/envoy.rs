//! The Envoy that each node, and each job that names its own, would get from Nomad.

use std::collections::{BTreeMap, BTreeSet};

use pillion_nomad::ROLES;
use pillion_nomad::versions::Versions;
use pillion_nomad_api::{Group, Job, Node, image_key, image_unset};
use pillion_oci::RegistryArgs;
use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::image::{ImageResult, ImageSpec, Template, Verify, Version};
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Fault, Invalid, Reason};

use crate::inventory::{Inventory, Region, read_each};
use crate::placement;
use crate::repairs::Candidate;
use crate::report::AuditReport;
use crate::report::Check::EnvoyImages;

const CHECK_IT: &str = "Check the image with `pillion image check`";

/// An image is named either by a node's meta or by a job.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Node,
    Job,
}

/// A case holds all that decides which image starts, and whether it works.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Case {
    template: Template,
    platform: Platform,
    support: Support,
    origin: Origin,
}

/// This is a version of Consul, and the Envoys that it lists. Both are empty if they are not known, and then only a
/// template without the variable can be judged.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Support {
    consul: Option<Version>,
    envoys: Vec<Version>,
}

/// Each case has its subjects, and for a node what `--fix` could do there.
type Cases = BTreeMap<Case, Vec<(String, Option<Candidate>)>>;

/// A node, and what is known of its Consul.
struct Host<'a> {
    node: &'a Node,
    support: Support,
}

pub(crate) async fn check(
    inventory: &Inventory,
    versions: &Versions,
    registries: RegistryArgs,
    report: &mut AuditReport,
) {
    let mut cases = Cases::new();
    for (index, region) in inventory.regions.iter().enumerate() {
        let hosts = hosts(region, versions, report).await;
        for host in &hosts {
            let subject = region.subject("node", &host.node.name);
            for role in ROLES {
                let pin = Candidate::Pin { region: index, node_id: host.node.id.clone(), role };
                match host.node.meta.get(image_key(role)) {
                    Some(image) => add(&mut cases, Case::new(host, image, Origin::Node), &subject, Some(pin), report),
                    None => {
                        report.found(EnvoyImages, &subject, &image_unset(role));
                        report.propose(EnvoyImages, &subject, pin);
                    }
                }
            }
        }
        add_own_images(&mut cases, region, &hosts, report);
    }
    // The resolver gets one call, so that cases which share an image share its download.
    let specs = Vec::from_iter(cases.keys().flat_map(Case::specs));
    let answers = pillion_resolver::check(registries, &specs).await;
    for ((case, subjects), [given, best]) in cases.into_iter().zip(answers.as_chunks().0) {
        let (outage, broken) = match given {
            Err(fault) if fault.reason == Reason::RegistryUnreachable => (Some(fault), None),
            given => (None, given.as_ref().err().map(|fault| case.broken(fault, best.as_ref().ok()))),
        };
        let faults = Vec::from_iter(case.unsupported().or_else(|| case.outdated(versions)).into_iter().chain(broken));
        for (subject, candidate) in subjects {
            outage.iter().for_each(|fault| report.unchecked(&[EnvoyImages], &subject, fault));
            faults.iter().for_each(|fault| report.found(EnvoyImages, &subject, fault));
            if let Some(candidate) = candidate.filter(|_| !faults.is_empty()) {
                report.propose(EnvoyImages, &subject, candidate);
            }
        }
    }
}

/// Returns the nodes that run proxies, and notes the others.
async fn hosts<'a>(region: &'a Region, versions: &Versions, report: &mut AuditReport) -> Vec<Host<'a>> {
    let (nodes, others): (Vec<_>, Vec<_>) = region.live_nodes().partition(|node| node.runs_proxies());
    report.without_proxies.extend(others.iter().map(|node| one_line(&region.subject("node", &node.name), LINE_LIMIT)));
    if nodes.is_empty() && !others.is_empty() {
        let message = "Nomad sees no node that has Linux, Docker or podman, and a Consul with gRPC";
        let hint = "Check `consul.grpc` in `nomad node status -verbose NODE`";
        let fault = Fault::stalled(Reason::GrpcDisabled, message).with_hint(hint);
        report.unchecked(&[EnvoyImages], &region.subject("all", "nodes"), &fault);
    }
    let read = async |node: &Node| {
        let version = versions.consul_version(node).await?;
        Ok(Support { envoys: versions.list_for(node, &version).await?, consul: Some(version) })
    };
    let reads = read_each(nodes.iter().copied(), &read).await;
    let host = |(node, read): (&'a Node, _)| Host {
        node,
        support: report.or_unchecked(&[EnvoyImages], &region.subject("node", &node.name), read).unwrap_or_default(),
    };
    nodes.into_iter().zip(reads).map(host).collect()
}

fn add(cases: &mut Cases, case: Result<Case, Fault>, subject: &str, pin: Option<Candidate>, report: &mut AuditReport) {
    match case {
        Ok(case) if case.template.has_variable() && case.support.envoys.is_empty() => {}
        Ok(case) => cases.entry(case).or_default().push((subject.into(), pin)),
        Err(fault) if fault.reason == Reason::Unsupported => report.unchecked(&[EnvoyImages], subject, &fault),
        Err(fault) => report.found(EnvoyImages, subject, &fault),
    }
}

/// Adds the images that jobs name in place of the node's, for the nodes where each job could run.
fn add_own_images(cases: &mut Cases, region: &Region, hosts: &[Host<'_>], report: &mut AuditReport) {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    hosts.iter().for_each(|host| alike.entry((host.node.platform().ok(), &host.support)).or_default().push(host));
    for (job, group, image) in own_images(region) {
        let placed = BTreeSet::from_iter(region.allocations_of(job, group).into_iter().map(|one| &one.node_id));
        let verdict = |node: &Node| placement::may_run(job, group, node).or(placed.contains(&node.id).then_some(true));
        // One node stands for those like it, unless the image's name depends on the node.
        let enough = if has_other_variables(image) { usize::MAX } else { 1 };
        let fitting = alike.values().map(|hosts| hosts.iter().filter(|host| verdict(host.node) == Some(true)));
        let (fitting, subject) =
            (Vec::from_iter(fitting.flat_map(|hosts| hosts.take(enough))), region.job_subject(job));
        for host in &fitting {
            add(cases, Case::new(host, image, Origin::Job), &subject, None, report);
        }
        if fitting.is_empty() && hosts.iter().any(|host| verdict(host.node).is_none()) {
            let message = format!("it has no allocation, and its constraints do not show where {image} would run");
            report.unchecked(
                &[EnvoyImages],
                &subject,
                &Fault::stalled(Reason::Unsupported, message).with_hint(CHECK_IT),
            );
        }
    }
}

fn own_images(region: &Region) -> impl Iterator<Item = (&Job, &Group, &str)> {
    let of_nodes = ROLES.map(|role| format!("${{meta.{}}}", image_key(role)));
    let jobs = region.jobs.iter().filter(|job| !job.stop);
    let groups = jobs.flat_map(|job| job.task_groups.iter().map(move |group| (job, group)));
    let tasks = groups.flat_map(|(job, group)| group.tasks.iter().map(move |task| (job, group, task)));
    let images = tasks.filter_map(|(job, group, task)| Some((job, group, task.envoy_image()?)));
    images.filter(move |(.., image)| of_nodes.iter().all(|of_node| of_node != image))
}

fn has_other_variables(image: &str) -> bool {
    image.replace("${NOMAD_envoy_version}", "").contains('$')
}

impl Case {
    fn new(Host { node, support }: &Host<'_>, image: &str, origin: Origin) -> Result<Self, Fault> {
        // Nomad fills in the task's image, and then the result once more.
        let image = node.interpolate(&node.interpolate(image));
        let fault = |invalid: Invalid| {
            let message = format!("the image's name: {invalid}");
            match has_other_variables(&image) {
                true => Fault::stalled(Reason::Unsupported, message).with_hint(CHECK_IT),
                false => Fault::stalled(Reason::ImageNotFound, message),
            }
        };
        let template = image.trim().parse().map_err(fault)?;
        Ok(Self { template, platform: node.platform().map_err(fault)?, support: support.clone(), origin })
    }

    /// Nomad takes the first version, and looks no further.
    fn given(&self) -> Template {
        let filled = self.support.envoys.first().and_then(|version| self.template.fill(version).parse().ok());
        filled.unwrap_or_else(|| self.template.clone())
    }

    /// The two specs ask whether the given image runs, and which one would.
    fn specs(&self) -> [ImageSpec; 2] {
        let versions = Some(self.support.envoys.clone()).filter(|list| !list.is_empty());
        [self.given(), self.template.clone()].map(|image| ImageSpec {
            image: Some(image),
            platform: Some(self.platform.clone()),
            versions: versions.clone(),
            verify: Verify::Require,
            ..ImageSpec::default()
        })
    }

    fn place(&self) -> &'static str {
        match self.origin {
            Origin::Node => "the node's meta `connect.sidecar_image` or `connect.gateway_image`",
            Origin::Job => "the job's `sidecar_task`",
        }
    }

    /// Returns the Envoy that the image names outright.
    fn version(&self) -> Option<Version> {
        Version::in_tag(&self.template.as_str().parse().ok()?)
    }

    /// Each release line of Consul drops the oldest Envoy of the one before.
    fn outdated(&self, versions: &Versions) -> Option<Fault> {
        let (version, Support { consul, envoys }) = (self.version()?, &self.support);
        let newer = versions.newer_than(consul.as_ref()?);
        let dropping = newer.iter().find(|(_, list)| !list.iter().any(|listed| listed.same_minor(&version)));
        let threat = match dropping {
            Some((next, _)) => format!("which Consul {next} does not support"),
            None if newer.is_empty() && envoys.len() > 1 && envoys.iter().min()?.same_minor(&version) => {
                format!("the oldest that Consul {} supports, so its next release line will drop it", consul.as_ref()?)
            }
            None => return None,
        };
        let hint = format!(
            "Before you upgrade Consul, put `${{NOMAD_envoy_version}}` in place of the version in {}, or let `pillion-nomad --pin` follow the upgrade",
            self.place()
        );
        Some(
            Fault::stalled(Reason::EnvoyOutdated, format!("{} is Envoy {version}, {threat}", self.template))
                .with_hint(hint),
        )
    }

    fn unsupported(&self) -> Option<Fault> {
        let version = self.version()?;
        if self.support.envoys.is_empty() || self.support.envoys.iter().any(|other| other.same_minor(&version)) {
            return None;
        }
        let listed = Vec::from_iter(self.support.envoys.iter().map(ToString::to_string)).join(", ");
        let message = format!("{} is Envoy {version}, and Consul supports {listed}", self.template);
        let hint =
            format!("In {}, put `${{NOMAD_envoy_version}}` or one of those in place of the version", self.place());
        Some(Fault::stalled(Reason::EnvoyUnsupported, message).with_hint(hint))
    }

    fn broken(&self, fault: &Fault, best: Option<&ImageResult>) -> Fault {
        let hint = match (best.map(|best| best.image.split('@').next().unwrap_or_default()), self.origin) {
            (Some(good), Origin::Node) => {
                format!("{good} runs there: let `pillion-nomad --pin` pin it, or put it in {}", self.place())
            }
            (Some(good), Origin::Job) => format!("{good} runs there: put it in {}", self.place()),
            (None, _) => format!("{}. It is named in {}", fault.hint(), self.place()),
        };
        Fault::stalled(fault.reason, format!("on {}, {}", self.platform, fault.message())).with_hint(hint)
    }
}

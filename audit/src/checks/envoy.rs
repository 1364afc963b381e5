//! The Envoy that each node, and each job that names its own, would get from Nomad.

use std::collections::BTreeMap;

use pillion_nomad::versions::Versions;
use pillion_nomad_api::{Group, Job, Node, image_key, image_unset};
use pillion_oci::RegistryArgs;
use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::image::{ImageResult, ImageSpec, Role, Template, Verify, Version};
use pillion_schemas::text::one_line;
use pillion_schemas::{Fault, Invalid, Reason};

use crate::inventory::{Inventory, Region, read_each};
use crate::placement;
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
    /// The list is empty if the versions are not known, which only a template without the variable allows.
    supported: Vec<Version>,
    origin: Origin,
}

pub(crate) async fn check(
    inventory: &Inventory,
    versions: &Versions,
    registries: RegistryArgs,
    report: &mut AuditReport,
) {
    let mut cases = BTreeMap::<Case, Vec<String>>::new();
    for region in &inventory.regions {
        let nodes = Vec::from_iter(region.nodes.iter().filter(|node| node.runs_proxies()));
        note_what_is_left_out(region, &nodes, report);
        for (node, supported) in nodes.iter().zip(read_each(&nodes, |node| versions.of(node)).await) {
            let subject = region.subject("node", &node.name);
            let supported = report.or_unchecked(&[EnvoyImages], &subject, supported).unwrap_or_default();
            for (origin, subject, image) in images_on(region, node, report) {
                match Case::new(node, &image, &supported, origin) {
                    Ok(case) if case.template.has_variable() && supported.is_empty() => {}
                    Ok(case) => cases.entry(case).or_default().push(subject),
                    Err(fault) if fault.reason == Reason::Unsupported => {
                        report.unchecked(&[EnvoyImages], &subject, &fault)
                    }
                    Err(fault) => report.found(EnvoyImages, &subject, &fault),
                }
            }
        }
    }
    // The resolver gets one call, so that cases which share an image share its download.
    let specs = Vec::from_iter(cases.keys().flat_map(Case::specs));
    let answers = pillion_resolver::check(registries, &specs).await;
    for ((case, subjects), [given, best]) in cases.iter().zip(answers.as_chunks().0) {
        for subject in subjects {
            case.unsupported().iter().for_each(|fault| report.found(EnvoyImages, subject, fault));
            match given {
                Ok(_) => {}
                Err(fault) if fault.reason == Reason::RegistryUnreachable => {
                    report.unchecked(&[EnvoyImages], subject, fault)
                }
                Err(fault) => report.found(EnvoyImages, subject, &case.broken(fault, best.as_ref().ok())),
            }
        }
    }
}

/// A job's own image wins over the node's meta, which wins over Nomad's default.
fn images_on(region: &Region, node: &Node, report: &mut AuditReport) -> Vec<(Origin, String, String)> {
    let (subject, mut all) = (region.subject("node", &node.name), Vec::new());
    for role in [Role::Sidecar, Role::Gateway] {
        match node.meta.get(image_key(role)) {
            Some(image) => all.push((Origin::Node, subject.clone(), image.clone())),
            None => report.found(EnvoyImages, &subject, &image_unset(role)),
        }
    }
    for (job, group, image) in own_images(region) {
        if runs_on(region, job, group, node) == Some(true) {
            all.push((Origin::Job, region.job_subject(job), image.into()));
        }
    }
    all
}

/// Returns the images that jobs name in place of the node's.
fn own_images(region: &Region) -> impl Iterator<Item = (&Job, &Group, &str)> {
    let of_nodes = [Role::Sidecar, Role::Gateway].map(|role| format!("${{meta.{}}}", image_key(role)));
    let jobs = region.jobs.iter().filter(|job| !job.stop);
    let groups = jobs.flat_map(|job| job.task_groups.iter().map(move |group| (job, group)));
    let tasks = groups.flat_map(|(job, group)| group.tasks.iter().map(move |task| (job, group, task)));
    let images = tasks.filter_map(|(job, group, task)| Some((job, group, task.envoy_image()?)));
    images.filter(move |(.., image)| of_nodes.iter().all(|of_node| of_node != image))
}

/// Returns `None` if neither the group's constraints nor its allocations tell.
fn runs_on(region: &Region, job: &Job, group: &Group, node: &Node) -> Option<bool> {
    let place = (&node.id, &job.namespace, &job.id, &group.name);
    let was_placed =
        || region.allocations.iter().any(|one| (&one.node_id, &one.namespace, &one.job_id, &one.task_group) == place);
    placement::may_run(job, group, node).or_else(|| was_placed().then_some(true))
}

/// Notes the nodes that run no proxies, and the jobs whose image is judged on no node.
fn note_what_is_left_out(region: &Region, nodes: &[&Node], report: &mut AuditReport) {
    for node in region.nodes.iter().filter(|node| !node.runs_proxies()) {
        report.without_proxies.insert(one_line(&region.subject("node", &node.name), 300));
    }
    if nodes.is_empty() && !region.nodes.is_empty() {
        let message = "Nomad sees no node that has Linux, Docker or podman, and a Consul with gRPC";
        let hint = "Check `consul.grpc` in `nomad node status -verbose NODE`";
        let fault = Fault::stalled(Reason::GrpcDisabled, message).with_hint(hint);
        report.unchecked(&[EnvoyImages], &region.subject("all", "nodes"), &fault);
    }
    for (job, group, image) in own_images(region) {
        let verdicts = Vec::from_iter(nodes.iter().map(|node| runs_on(region, job, group, node)));
        if verdicts.contains(&None) && !verdicts.contains(&Some(true)) {
            let message = format!("it has no allocation, and its constraints do not show where {image} would run");
            let fault = Fault::stalled(Reason::Unsupported, message).with_hint(CHECK_IT);
            report.unchecked(&[EnvoyImages], &region.job_subject(job), &fault);
        }
    }
}

impl Case {
    fn new(node: &Node, image: &str, supported: &[Version], origin: Origin) -> Result<Self, Fault> {
        // Nomad fills in the task's image, and then the result once more.
        let image = node.interpolate(&node.interpolate(image));
        let has_other_variables = image.replace("${NOMAD_envoy_version}", "").contains('$');
        let fault = |invalid: Invalid| {
            let message = format!("the image's name: {invalid}");
            match has_other_variables {
                true => Fault::stalled(Reason::Unsupported, message).with_hint(CHECK_IT),
                false => Fault::stalled(Reason::ImageNotFound, message),
            }
        };
        let template = image.trim().parse().map_err(fault)?;
        Ok(Self { template, platform: node.platform().map_err(fault)?, supported: supported.into(), origin })
    }

    /// Nomad takes the first version, and looks no further.
    fn given(&self) -> Template {
        let filled = self.supported.first().and_then(|version| self.template.fill(version).parse().ok());
        filled.unwrap_or_else(|| self.template.clone())
    }

    /// The two specs ask whether the given image runs, and which one would.
    fn specs(&self) -> [ImageSpec; 2] {
        let versions = Some(self.supported.clone()).filter(|list| !list.is_empty());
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

    fn unsupported(&self) -> Option<Fault> {
        let version = Version::in_tag(&self.template.as_str().parse().ok()?)?;
        if self.supported.is_empty() || self.supported.iter().any(|other| other.same_minor(&version)) {
            return None;
        }
        let listed = Vec::from_iter(self.supported.iter().map(ToString::to_string)).join(", ");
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

//! The Envoy that each node, and each job that names its own, would get from Nomad.

use std::collections::BTreeMap;

use pillion_nomad::versions::Versions;
use pillion_nomad_api::{Group, Job, Node, image_key, image_unset};
use pillion_oci::RegistryArgs;
use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::image::{ImageResult, ImageSpec, Role, Template, Verify, Version};
use pillion_schemas::{Fault, Invalid, Reason};

use super::report::Check::EnvoyImages;
use super::report::Report;
use super::survey::{Region, Survey};
use super::{each, placement};

/// Who names an image.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Node,
    Job,
}

/// All that decides which image starts, and whether it works.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Case {
    template: Template,
    platform: Platform,
    /// Empty if they are not known, which only a template without the variable allows.
    supported: Vec<Version>,
    origin: Origin,
}

pub(super) async fn check(survey: &Survey, versions: &Versions, registries: RegistryArgs, report: &mut Report) {
    let mut cases = BTreeMap::<Case, Vec<String>>::new();
    for region in &survey.regions {
        let nodes = Vec::from_iter(region.nodes.iter().filter(|node| node.runs_proxies()));
        note_what_is_left_out(region, &nodes, report);
        for (node, supported) in nodes.iter().zip(each(&nodes, |node| versions.of(node)).await) {
            let supported = report
                .unless_failed(&[EnvoyImages], &region.subject("node", &node.name), supported)
                .unwrap_or_default();
            for (origin, subject, image) in images_on(region, node, report) {
                let read = |text: String| Ok::<_, Invalid>((text.trim().parse::<Template>()?, node.platform()?));
                // Nomad fills in the task's image, and then the result once more.
                let image = node.interpolate(&node.interpolate(&image));
                let has_other_variables = image.replace("${NOMAD_envoy_version}", "").contains('$');
                match read(image) {
                    Ok((template, _)) if template.has_variable() && supported.is_empty() => {}
                    Ok((template, platform)) => {
                        cases
                            .entry(Case { template, platform, supported: supported.clone(), origin })
                            .or_default()
                            .push(subject);
                    }
                    Err(invalid) => {
                        let fault = |reason| Fault::stalled(reason, format!("the image's name: {invalid}"));
                        match has_other_variables {
                            true => report.could_not(
                                EnvoyImages,
                                &subject,
                                &fault(Reason::Unsupported).with_hint("Check the image with `pillion image check`"),
                            ),
                            false => report.found(EnvoyImages, &subject, &fault(Reason::ImageNotFound)),
                        }
                    }
                }
            }
        }
    }
    // One call, so that cases which share an image share its download.
    let specs = Vec::from_iter(cases.keys().flat_map(Case::questions));
    let answers = pillion_resolver::check(registries, &specs).await;
    for ((case, subjects), [given, best]) in cases.iter().zip(answers.as_chunks().0) {
        for subject in subjects {
            case.unsupported().iter().for_each(|fault| report.found(EnvoyImages, subject, fault));
            match given {
                Ok(_) => {}
                Err(fault) if fault.reason == Reason::RegistryUnreachable => {
                    report.could_not(EnvoyImages, subject, fault)
                }
                Err(fault) => report.found(EnvoyImages, subject, &case.broken(fault, best.as_ref().ok())),
            }
        }
    }
}

/// A job's own image wins over the node's meta, which wins over Nomad's default.
fn images_on(region: &Region, node: &Node, report: &mut Report) -> Vec<(Origin, String, String)> {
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

/// Those that jobs name in place of the node's.
fn own_images(region: &Region) -> impl Iterator<Item = (&Job, &Group, &str)> {
    let groups = region
        .jobs
        .iter()
        .filter(|job| !job.stop)
        .flat_map(|job| job.task_groups.iter().map(move |group| (job, group)));
    let images = groups
        .flat_map(|(job, group)| group.tasks.iter().filter_map(move |task| Some((job, group, task.envoy_image()?))));
    images.filter(|(.., image)| {
        [Role::Sidecar, Role::Gateway].iter().all(|role| *image != format!("${{meta.{}}}", image_key(*role)))
    })
}

/// `None` if neither its constraints nor its allocations tell.
fn runs_on(region: &Region, job: &Job, group: &Group, node: &Node) -> Option<bool> {
    let place = (&node.id, &job.namespace, &job.id, &group.name);
    let was_placed =
        || region.allocations.iter().any(|one| (&one.node_id, &one.namespace, &one.job_id, &one.task_group) == place);
    placement::may_run(job, group, node).or_else(|| was_placed().then_some(true))
}

/// Nodes that run no proxies, and jobs whose image is judged on no node.
fn note_what_is_left_out(region: &Region, nodes: &[&Node], report: &mut Report) {
    for node in region.nodes.iter().filter(|node| !node.runs_proxies()) {
        report.leave_out(region.subject("node", &node.name));
    }
    if nodes.is_empty() && !region.nodes.is_empty() {
        let fault = Fault::stalled(
            Reason::GrpcDisabled,
            "Nomad sees no node that has Linux, Docker or podman, and a Consul with gRPC",
        );
        report.could_not(
            EnvoyImages,
            &region.subject("all", "nodes"),
            &fault.with_hint("Check `consul.grpc` in `nomad node status -verbose NODE`"),
        );
    }
    for (job, group, image) in own_images(region) {
        let verdicts = Vec::from_iter(nodes.iter().map(|node| runs_on(region, job, group, node)));
        if verdicts.contains(&None) && !verdicts.contains(&Some(true)) {
            let fault = Fault::stalled(
                Reason::Unsupported,
                format!("it has no allocation, and its constraints do not show where {image} would run"),
            );
            report.could_not(
                EnvoyImages,
                &region.job_subject(job),
                &fault.with_hint("Check the image with `pillion image check`"),
            );
        }
    }
}

impl Case {
    /// Nomad takes the first version, and looks no further.
    fn given(&self) -> Template {
        let filled = self.supported.first().and_then(|version| self.template.fill(version).parse().ok());
        filled.unwrap_or_else(|| self.template.clone())
    }

    /// Whether that image runs, and which one would.
    fn questions(&self) -> [ImageSpec; 2] {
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
        let listed = Vec::from_iter(self.supported.iter().map(ToString::to_string)).join(", ");
        (!self.supported.is_empty() && !self.supported.iter().any(|other| other.same_minor(&version))).then(|| {
            Fault::stalled(
                Reason::EnvoyUnsupported,
                format!("{} is Envoy {version}, and Consul supports {listed}", self.template),
            )
            .with_hint(format!(
                "In {}, put `${{NOMAD_envoy_version}}` or one of those in place of the version",
                self.place()
            ))
        })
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

//! The image that holds a group's network namespace, on each node with Docker.

use std::collections::BTreeMap;

use pillion_consul::is_older;
use pillion_nomad_api::{AgentSettings, Node};
use pillion_oci::{Error, Inspector, RegistryArgs, Verdict};
use pillion_schemas::kinds::{Platform, Reference};
use pillion_schemas::{Fault, Invalid, Reason};

use crate::inventory::{Inventory, Region, read_each};
use crate::report::AuditReport;
use crate::report::Check::PauseImages;

const SETTING: &str = "`infra_image` in the client's `plugin \"docker\"` block";

pub(crate) async fn check(
    inventory: &Inventory,
    given: Option<&str>,
    registries: RegistryArgs,
    report: &mut AuditReport,
) {
    // The agent that the audit talks to may be reached through a tunnel, and so at no address that it advertises.
    let near = &inventory.near;
    let mut cases = BTreeMap::<_, Vec<_>>::new();
    for region in &inventory.regions {
        let has_one =
            |node: &&Node| node.attribute("driver.docker").is_some() && node.attribute("kernel.name") == Some("linux");
        let nodes = Vec::from_iter(region.live_nodes().filter(has_one));
        let images = read_each(&nodes, |node| image_of(region, node, given, near.as_ref())).await;
        for (node, case) in nodes.iter().zip(images) {
            let subject = region.subject("node", &node.name);
            if let Some((image, platform)) = report.or_unchecked(&[PauseImages], &subject, case) {
                cases.entry((registries.mirrored(image), platform)).or_default().push(subject);
            }
        }
    }
    let inspector = Inspector::of_entry_points(registries);
    let results = read_each(cases.keys(), |(image, platform)| inspector.check(image, platform)).await;
    for (((image, platform), subjects), checked) in cases.iter().zip(results) {
        let fault = match checked.map(|finding| finding.verdict) {
            Ok(Verdict::Good) => continue,
            Ok(Verdict::Bad(why)) => {
                Fault::stalled(Reason::WrongArchitecture, format!("on {platform}, {image}: {why}"))
                    .with_hint(format!("Set {SETTING} to an image that is built for {platform}"))
            }
            Err(Error::Missing) => {
                let hint = format!(
                    "Push it, or correct {SETTING}. If it is loaded onto every node instead, add `--skip pause-images`"
                );
                Fault::stalled(Reason::ImageNotFound, format!("{image}: the registry does not have it")).with_hint(hint)
            }
            Err(Error::Unknown(unknown)) => {
                Fault::passing(Reason::RegistryUnreachable, format!("cannot verify {image}: {}", unknown.cause))
            }
        };
        for subject in subjects {
            match fault.reason {
                Reason::RegistryUnreachable => report.unchecked(&[PauseImages], subject, &fault),
                _ => report.found(PauseImages, subject, &fault),
            }
        }
    }
}

async fn image_of(
    region: &Region,
    node: &Node,
    given: Option<&str>,
    near: Option<&AgentSettings>,
) -> Result<(Reference, Platform), Fault> {
    let configured = match (given, near.filter(|agent| agent.node_id.as_ref() == Some(&node.id))) {
        (Some("default"), _) => None,
        (Some(given), _) => Some(node.interpolate(given)),
        (None, Some(agent)) => agent.infra_image.clone(),
        (None, None) => ask(region, node).await.map_err(|fault| match fault.reason {
            Reason::NomadDenied => fault.clone().with_hint(format!("{}. Or give `--pause-image`", fault.hint())),
            _ => fault.with_hint(
                "Only the node's own agent knows its pause image: run this where that answers, or give `--pause-image`",
            ),
        })?,
    };
    let unusable = |invalid: Invalid| {
        Fault::stalled(Reason::Unsupported, format!("the pause image: {invalid}"))
            .with_hint(format!("Correct {SETTING}, or `--pause-image`"))
    };
    Ok((configured.unwrap_or_else(|| default_of(node)).parse().map_err(unusable)?, node.platform().map_err(unusable)?))
}

async fn ask(region: &Region, node: &Node) -> Result<Option<String>, Fault> {
    let agent = region.nomad.on_node(node)?.agent_settings().await?;
    if agent.node_id.as_ref() != Some(&node.id) {
        let message = "another agent answers at the address that the node advertises";
        return Err(Fault::stalled(Reason::NomadUnreachable, message));
    }
    Ok(agent.infra_image)
}

/// These defaults are from Nomad's change log. The last change was also made in two older release lines.
fn default_of(node: &Node) -> String {
    let [version, processor] = ["nomad.version", "cpu.arch"].map(|name| node.attribute(name).unwrap_or_default());
    let has_moved = [([1, 6, 15], [1, 7, 0]), ([1, 7, 12], [1, 8, 0]), ([1, 8, 4], [u64::MAX; 3])];
    if is_older(version, [1, 0, 0]) {
        "gcr.io/google_containers/pause-amd64:3.0".into()
    } else if has_moved.into_iter().any(|(from, to)| !is_older(version, from) && is_older(version, to)) {
        format!("registry.k8s.io/pause-{processor}:3.3")
    } else {
        format!("gcr.io/google_containers/pause-{processor}:3.1")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_follows_the_nodes_nomad() {
        for (version, end) in [
            ("0.12.9", "amd64:3.0"),
            ("1.6.3", "arm64:3.1"),
            ("1.6.15+ent", "arm64:3.3"),
            ("1.8.3", "arm64:3.1"),
            ("2.0.1", "arm64:3.3"),
        ] {
            let node = serde_json::json!({"Attributes": {"nomad.version": version, "cpu.arch": "arm64"}});
            assert!(default_of(&serde_json::from_value(node).unwrap()).ends_with(end), "{version}");
        }
    }
}

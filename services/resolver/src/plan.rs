//! Choosing the image. No I/O.

use std::sync::Arc;

use pillion_consul::is_older;
use pillion_schemas::kinds::image::{ImageResult, ImageSpec, Source, Verify, Version};
use pillion_schemas::kinds::node::{ConsulFacts, NodeResult};
use pillion_schemas::{Fault, Reason, Token, Warning};

const DEFAULT_REPOSITORY: &str = "docker.io/envoyproxy/envoy";
/// What every Consul that is too old to list versions can drive.
const LEGACY_VERSION: &str = "1.11.2";
const LEGACY_DIGEST: &str = "sha256:a7769160c9c1a55bb8d07a3b71ce5d64f72b1f665f10d81aa1581bc3cf850d09";

enum Supported {
    Listed(Vec<Version>),
    Legacy(Version),
}

pub(crate) struct Seen {
    pub(crate) node: Option<Arc<NodeResult>>,
    /// The resolver's own agent, if neither the spec nor a node's status can give the versions.
    pub(crate) own_agent: Option<Result<ConsulFacts, Fault>>,
}

pub(crate) fn resolve(name: &Token, spec: &ImageSpec, seen: &Seen) -> Result<(ImageResult, Vec<Warning>), Fault> {
    if spec.verify == Verify::Require {
        return Err(Fault::stalled(
            Reason::Unsupported,
            "`verify: require` cannot be met: this version does not read registries",
        ));
    }
    if spec.platform.is_none() && seen.node.is_none() && spec.verify != Verify::Off {
        return Err(Fault::awaited(Reason::NodeUnknown, format!("the platform of the node `{name}` is not known")));
    }
    // Another agent's list would be a guess: the point of a node's status is that agents differ.
    let unheard =
        || Fault::passing(Reason::ConsulUnreachable, format!("the node `{name}` has not reached its Consul agent yet"));
    let agent = match (&spec.versions, &seen.node) {
        (Some(_), _) => None,
        (None, Some(node)) => Some(node.consul.clone().ok_or_else(unheard)),
        (None, None) => seen.own_agent.clone(),
    };
    let supported = match &agent {
        Some(agent) => agent.as_ref().map_err(Fault::clone).and_then(supported_by),
        None => Ok(Supported::Listed(spec.versions.clone().unwrap_or_default())),
    };

    let mut warnings = Vec::new();
    let (image, version, source) = match (&spec.image, supported) {
        // An image that names its version needs no list, so Consul's absence does not hold it up.
        (Some(pinned), supported) if !pinned.has_variable() => {
            let version = version_in(pinned.as_str());
            if let (Some(version), Ok(Supported::Listed(list))) = (&version, supported) {
                warnings.extend(unsupported(version, &list));
            }
            (pinned.to_string(), version, Source::Spec)
        }
        (_, Err(fault)) => return Err(fault),
        (None, Ok(Supported::Legacy(version))) => {
            (format!("{DEFAULT_REPOSITORY}:v{version}@{LEGACY_DIGEST}"), Some(version), Source::LegacyFallback)
        }
        (Some(template), Ok(Supported::Legacy(version))) => (template.fill(&version), Some(version), Source::Spec),
        (template, Ok(Supported::Listed(list))) => {
            let newest = list.into_iter().max().ok_or_else(no_versions)?;
            match template {
                Some(template) => (template.fill(&newest), Some(newest), Source::Spec),
                None => (format!("{DEFAULT_REPOSITORY}:v{newest}"), Some(newest), Source::Default),
            }
        }
    };
    let consul_version = agent.and_then(Result::ok).map(|agent| agent.version);
    Ok((
        ImageResult { image: with_host(&image), version, consul_version, source, verified: false, skipped: Vec::new() },
        warnings,
    ))
}

fn no_versions() -> Fault {
    Fault::stalled(Reason::Unsupported, "Consul lists no Envoy version that can be read")
        .with_hint("Set `versions` or `image` in the spec")
}

fn supported_by(agent: &ConsulFacts) -> Result<Supported, Fault> {
    if !agent.envoy_versions.is_empty() {
        return Ok(Supported::Listed(agent.envoy_versions.iter().filter_map(|text| text.parse().ok()).collect()));
    }
    if agent.grpc_port.or(agent.grpc_tls_port).is_none() {
        let message = format!("Consul {} lists no Envoy versions, because its gRPC port is off", agent.version);
        return Err(Fault::stalled(Reason::GrpcDisabled, message));
    }
    let legacy = LEGACY_VERSION.parse().ok().filter(|_| is_older(&agent.version, [1, 8, 4]));
    legacy.map(Supported::Legacy).ok_or_else(no_versions)
}

/// Consul supports an Envoy by its minor version.
fn unsupported(version: &Version, list: &[Version]) -> Option<Warning> {
    let listed = list.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let known = list.iter().any(|other| other.same_minor(version));
    (!known).then(|| {
        Warning::new(Reason::Unsupported, format!("the image is Envoy {version}, and Consul supports {listed}"))
    })
}

fn version_in(image: &str) -> Option<Version> {
    let name = image.split('@').next()?.rsplit('/').next()?;
    name.split_once(':')?.1.parse().ok()
}

/// Podman will not pull a short name.
fn with_host(image: &str) -> String {
    match image.split_once('/') {
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => image.into(),
        Some(_) => format!("docker.io/{image}"),
        None => format!("docker.io/library/{image}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent(version: &str, grpc: bool, envoy: &[&str]) -> ConsulFacts {
        ConsulFacts {
            version: version.into(),
            datacenter: "dc1".into(),
            grpc_port: grpc.then_some(8502),
            grpc_tls_port: None,
            envoy_versions: envoy.iter().map(ToString::to_string).collect(),
        }
    }

    fn answer(image: Option<&str>, agent: Result<&ConsulFacts, &Fault>) -> Result<(ImageResult, Vec<Warning>), Fault> {
        let spec = ImageSpec {
            image: image.map(|text| text.parse().unwrap()),
            platform: "linux/arm64".parse().ok(),
            ..ImageSpec::default()
        };
        resolve(
            &"pi4".parse().unwrap(),
            &spec,
            &Seen { node: None, own_agent: Some(agent.cloned().map_err(Fault::clone)) },
        )
    }

    #[test]
    fn the_newest_version_wins_whatever_the_order() {
        let agent = agent("1.9.0", true, &["1.9.1", "foobar", "v1.16", "1.14.4"]);
        assert_eq!(answer(None, Ok(&agent)).unwrap().0.image, "docker.io/envoyproxy/envoy:v1.16.0");
        let (own, _) = answer(Some("hub.test:5000/e:${NOMAD_envoy_version}-x"), Ok(&agent)).unwrap();
        assert_eq!((own.image.as_str(), own.source), ("hub.test:5000/e:1.16.0-x", Source::Spec));
    }

    #[test]
    fn only_an_old_consul_gets_the_legacy_image() {
        assert_eq!(answer(None, Ok(&agent("1.7.3", true, &[]))).unwrap().0.source, Source::LegacyFallback);
        assert_eq!(answer(None, Ok(&agent("1.8.7", false, &[]))).unwrap_err().reason, Reason::GrpcDisabled);
        assert_eq!(answer(None, Ok(&agent("1.21.4", true, &[]))).unwrap_err().reason, Reason::Unsupported);
    }

    #[test]
    fn a_pinned_image_is_honoured_with_a_warning_and_without_consul() {
        let (result, warnings) =
            answer(Some("envoyproxy/envoy:v1.11.2"), Ok(&agent("1.9.3", true, &["1.16.2", "1.15.3"]))).unwrap();
        assert_eq!(result.image, "docker.io/envoyproxy/envoy:v1.11.2");
        assert_eq!(warnings[0].message, "the image is Envoy 1.11.2, and Consul supports 1.16.2, 1.15.3");

        let away = Fault::passing(Reason::ConsulUnreachable, "away");
        assert_eq!(answer(Some("envoy:edge"), Err(&away)).unwrap().0.image, "docker.io/library/envoy:edge");
        assert_eq!(answer(None, Err(&away)).unwrap_err(), away);
    }
}

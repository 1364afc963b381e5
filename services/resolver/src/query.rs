//! Works out which images are worth trying, from a spec and a node's facts. It does no I/O.

use pillion_consul::is_older;
use pillion_oci::RegistryArgs;
use pillion_schemas::kinds::image::{ImageSpec, Role, Source, Template, Verify, Version};
use pillion_schemas::kinds::node::{ConsulFacts, NodeResult};
use pillion_schemas::kinds::{Platform, Reference};
use pillion_schemas::{Fault, Invalid, Reason, Warning};

const DEFAULT: &str = "docker.io/envoyproxy/envoy:v${NOMAD_envoy_version}";
/// Every Consul that is too old to list versions can drive this Envoy.
const LEGACY_VERSION: &str = "1.11.2";
const LEGACY: &str =
    "docker.io/envoyproxy/envoy:v1.11.2@sha256:a7769160c9c1a55bb8d07a3b71ce5d64f72b1f665f10d81aa1581bc3cf850d09";

#[derive(Debug)]
pub(crate) struct Query {
    pub(crate) template: Template,
    pub(crate) source: Source,
    /// The newest version comes first. There are none if the template names its version outright.
    pub(crate) versions: Vec<Version>,
    /// With `verify: off` there is no platform.
    pub(crate) platform: Option<Platform>,
    pub(crate) must_verify: bool,
    pub(crate) consul_version: Option<String>,
    pub(crate) warnings: Vec<Warning>,
}

enum Supported {
    Listed(Vec<Version>),
    Legacy,
}

fn unusable(invalid: Invalid) -> Fault {
    Fault::stalled(Reason::InvalidMessage, invalid.to_string())
}

impl Query {
    /// `own_agent` is the resolver's own Consul agent, which is asked if neither the spec nor a node gives the versions.
    pub(crate) fn new(
        name: &str,
        spec: &ImageSpec,
        node: Option<&NodeResult>,
        own_agent: Option<Result<ConsulFacts, Fault>>,
    ) -> Result<Query, Fault> {
        let platform = match (spec.verify, spec.platform.as_ref().or(node.map(|node| &node.platform))) {
            (Verify::Off, _) => None,
            (_, None) => {
                let message = format!("the platform of the node `{name}` is not known");
                return Err(Fault::awaited(Reason::NodeUnknown, message));
            }
            (_, known) => known.cloned(),
        };
        // Another agent's list would be a guess: the point of a node's status is that agents differ.
        let unknown_versions = || {
            let message = format!("the node `{name}` has not been able to read its Consul agent's Envoy versions");
            let hint = format!("See the warning in `pillion get node {name}`, or set `versions` in the spec");
            Fault::awaited(Reason::NodeUnknown, message).with_hint(hint)
        };
        let agent = match (&spec.versions, node) {
            (Some(_), _) => None,
            (None, Some(node)) => Some(node.consul.clone().ok_or_else(unknown_versions)),
            (None, None) => own_agent,
        };
        let supported = match &agent {
            Some(agent) => agent.as_ref().map_err(Fault::clone).and_then(supported_by),
            None => Ok(Supported::Listed(spec.versions.clone().unwrap_or_default())),
        };

        let (mut template, mut source) = template(name, spec, node)?;
        let (mut versions, mut warnings) = (Vec::new(), Vec::new());
        match supported {
            // An image that names its version needs no list, so Consul's absence does not hold it up.
            Ok(Supported::Listed(list)) if !template.has_variable() => warnings.extend(unsupported(&template, &list)),
            _ if !template.has_variable() => {}
            Err(fault) => return Err(fault),
            Ok(Supported::Legacy) if source == Source::Default => {
                (template, source) = (LEGACY.parse().map_err(unusable)?, Source::LegacyFallback)
            }
            // Whoever names a registry may be unable to reach any other.
            Ok(Supported::Legacy) => versions.push(LEGACY_VERSION.parse().map_err(unusable)?),
            Ok(Supported::Listed(list)) if list.is_empty() => return Err(no_versions()),
            Ok(Supported::Listed(list)) => versions = list,
        }
        versions.sort_by(|a, b| b.cmp(a));
        versions.dedup();
        let consul_version = agent.and_then(Result::ok).map(|agent| agent.version);
        let must_verify = spec.verify == Verify::Require;
        Ok(Self { template, source, versions, platform, must_verify, consul_version, warnings })
    }

    /// Returns the name under which nodes would pull this version.
    pub(crate) fn image(&self, version: Option<&Version>, registries: &RegistryArgs) -> Result<Reference, Fault> {
        let name = version.map_or_else(|| self.template.to_string(), |version| self.template.fill(version));
        Ok(registries.mirrored(name.parse().map_err(unusable)?))
    }
}

fn template(name: &str, spec: &ImageSpec, node: Option<&NodeResult>) -> Result<(Template, Source), Fault> {
    let key = if spec.role == Role::Sidecar { "connect.sidecar_image" } else { "connect.gateway_image" };
    match (&spec.image, node.and_then(|node| node.meta.get(key))) {
        (Some(own), _) => Ok((own.clone(), Source::Spec)),
        (None, None) => Ok((DEFAULT.parse().map_err(unusable)?, Source::Default)),
        (None, Some(text)) => text.trim().parse().map(|template| (template, Source::NodeMeta)).map_err(|invalid| {
            Fault::stalled(Reason::InvalidMessage, format!("the meta `{key}` of the node `{name}`: {invalid}"))
                .with_hint("Correct it in the node's spec, or in its agent's `--meta`")
        }),
    }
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
    if is_older(&agent.version, [1, 8, 4]) { Ok(Supported::Legacy) } else { Err(no_versions()) }
}

/// Consul supports an Envoy by its minor version.
fn unsupported(pinned: &Template, list: &[Version]) -> Option<Warning> {
    let version = Version::in_tag(&pinned.as_str().parse().ok()?)?;
    let listed = list.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let is_supported = list.is_empty() || list.iter().any(|other| other.same_minor(&version));
    let message = || format!("the image is Envoy {version}, and Consul supports {listed}");
    if is_supported { None } else { Some(Warning::new(Reason::Unsupported, message())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent(version: &str, grpc: bool, envoy: &[&str]) -> Result<ConsulFacts, Fault> {
        let envoy_versions = envoy.iter().map(ToString::to_string).collect();
        Ok(ConsulFacts {
            version: version.into(),
            datacenter: "dc1".into(),
            grpc_port: grpc.then_some(8502),
            grpc_tls_port: None,
            envoy_versions,
        })
    }

    fn ask(image: Option<&str>, agent: Result<ConsulFacts, Fault>) -> Result<Query, Fault> {
        let spec =
            ImageSpec { image: image.map(|text| text.parse().unwrap()), verify: Verify::Off, ..ImageSpec::default() };
        Query::new("pi4", &spec, None, Some(agent))
    }

    fn versions(query: &Query) -> Vec<String> {
        query.versions.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn versions_are_tried_newest_first_whatever_their_order() {
        assert_eq!(
            versions(&ask(None, agent("1.9.0", true, &["1.9.1", "foobar", "v1.16", "1.14.4"])).unwrap()),
            ["1.16.0", "1.14.4", "1.9.1"]
        );
    }

    #[test]
    fn only_an_old_consul_gets_the_legacy_image_and_never_in_place_of_a_named_registry() {
        assert_eq!(ask(None, agent("1.7.3", true, &[])).unwrap().template.as_str(), LEGACY);
        assert_eq!(
            versions(&ask(Some("h.test/e:${NOMAD_envoy_version}"), agent("1.7.3", true, &[])).unwrap()),
            ["1.11.2"]
        );
        assert_eq!(ask(None, agent("1.8.7", false, &[])).unwrap_err().reason, Reason::GrpcDisabled);
        assert_eq!(ask(None, agent("1.21.4", true, &[])).unwrap_err().reason, Reason::Unsupported);
    }

    #[test]
    fn a_pinned_image_is_honoured_with_a_warning_and_without_consul() {
        let pinned = ask(Some("envoyproxy/envoy:v1.11.2"), agent("1.9.3", true, &["1.16.2", "1.15.3"])).unwrap();
        assert_eq!(pinned.warnings[0].message, "the image is Envoy 1.11.2, and Consul supports 1.16.2, 1.15.3");

        let away = Fault::passing(Reason::ConsulUnreachable, "away");
        assert_eq!(ask(Some("envoy:edge"), Err(away.clone())).unwrap().source, Source::Spec);
        assert_eq!(ask(None, Err(away.clone())).unwrap_err(), away);
    }
}

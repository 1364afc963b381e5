//! What to ask the resolver about a node, and what to do with its answer. No I/O.

use pillion_nomad_api::{Node, image_key};
use pillion_schemas::kinds::image::{ImageResult, ImageSpec, Role, Template, Verify, Version};
use pillion_schemas::{Fault, Reason};

use crate::setting::{Pin, Setting, Write};

pub(crate) type Supported = Result<Vec<Version>, Fault>;

pub(crate) fn question(node: &Node, role: Role, setting: &Setting, supported: &Supported) -> Result<ImageSpec, Fault> {
    let image: Template = node.interpolate(setting.own.trim()).parse().map_err(|invalid| {
        Fault::stalled(Reason::Unsupported, format!("the meta `{}`: {invalid}", image_key(role)))
            .with_hint("Use only the node's own variables and `${NOMAD_envoy_version}` in it")
    })?;
    let platform = node.platform().map_err(|invalid| Fault::stalled(Reason::Unsupported, invalid.to_string()))?;
    Ok(ImageSpec {
        role,
        image: Some(image),
        platform: Some(platform),
        versions: Some(supported.clone()?),
        verify: Verify::Require,
    })
}

pub(crate) enum Answer {
    /// The resolver has not yet answered this very question.
    Awaited,
    /// With [its time](Pin::answered_at).
    Given(ImageResult, u64),
    Failed(Fault),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Standing {
    Pinned(String),
    /// This image would be pinned, if that were allowed.
    Unpinned(String),
    /// The operator names a version outright, and it runs. There is nothing to choose.
    Fixed(String),
    Waiting,
    Failed(Fault),
}

/// The write that is called for, and how the node stands without it.
pub(crate) fn plan(setting: &Setting, supported: &Supported, answer: Answer) -> (Option<Write>, Standing) {
    let is_fixed = !setting.own.contains("${NOMAD_envoy_version}");
    let fault = match answer {
        Answer::Awaited => return (setting.restoring().filter(|_| is_fixed), Standing::Waiting),
        Answer::Failed(fault) => fault,
        Answer::Given(result, _) if !result.verified => {
            Fault::passing(Reason::RegistryUnreachable, format!("{} is not verified", result.image))
        }
        Answer::Given(..) if is_fixed => return (setting.restoring(), Standing::Fixed(setting.own.clone())),
        Answer::Given(ImageResult { image, version, .. }, answered_at) => {
            return match setting.pinning(&image, Pin { template: setting.own.clone(), version, answered_at }) {
                None => (None, Standing::Pinned(image)),
                write => (write, Standing::Unpinned(image)),
            };
        }
    };
    // An outage must not bring the broken image back. But a pin must not hide the operator's new
    // template, nor keep an Envoy that Consul can no longer drive.
    let still_serves = setting.pin.as_ref().is_some_and(|Pin { template, version, .. }| {
        let is_dropped = version
            .as_ref()
            .zip(supported.as_ref().ok())
            .is_some_and(|(pinned, list)| !list.iter().any(|listed| listed.same_minor(pinned)));
        *template == setting.own && !is_dropped
    });
    (setting.restoring().filter(|_| !still_serves), Standing::Failed(fault))
}

#[cfg(test)]
mod tests {
    use pillion_schemas::kinds::image::Source;

    use super::*;
    use crate::setting::tests::Meta;

    const TEMPLATE: &str = "e:v${NOMAD_envoy_version}";

    fn given(verified: bool) -> Answer {
        let (image, version) = ("e:v1.14.5@sha".into(), "1.14.5".parse().ok());
        Answer::Given(
            ImageResult { image, version, consul_version: None, source: Source::Spec, verified, skipped: Vec::new() },
            0,
        )
    }

    fn outage() -> Fault {
        Fault::passing(Reason::RegistryUnreachable, "away")
    }

    /// What new proxies get after the plan's write. A second plan must write nothing.
    fn after(meta: &mut Meta, listed: Option<&str>, answer: impl Fn() -> Answer) -> String {
        let supported = listed.map(|version| vec![version.parse().unwrap()]).ok_or_else(outage);
        meta.apply(plan(&meta.setting(), &supported, answer()).0);
        assert_eq!(plan(&meta.setting(), &supported, answer()).0, None);
        meta.setting().effective
    }

    fn pinned() -> Meta {
        let mut meta = Meta::configured(TEMPLATE);
        assert_eq!(after(&mut meta, Some("1.14.5"), || given(true)), "e:v1.14.5@sha");
        meta
    }

    #[test]
    fn only_a_verified_choice_is_pinned() {
        let mut meta = Meta::configured(TEMPLATE);
        for answer in [|| given(false), || Answer::Awaited, || Answer::Failed(outage())] {
            assert_eq!(after(&mut meta, Some("1.14.5"), answer), TEMPLATE);
        }
        assert!(meta.0.dynamic.is_empty());
        assert_eq!(after(&mut Meta::configured("e:v1.14.5"), Some("1.14.5"), || given(true)), "e:v1.14.5");
    }

    #[test]
    fn a_pin_outlasts_an_outage_unless_it_is_outdated() {
        let failed = || Answer::Failed(outage());
        assert_eq!(after(&mut pinned(), Some("1.14.7"), failed), "e:v1.14.5@sha");
        assert_eq!(after(&mut pinned(), None, failed), "e:v1.14.5@sha");
        assert_eq!(after(&mut pinned(), Some("1.18.0"), || Answer::Awaited), "e:v1.14.5@sha");
        assert_eq!(after(&mut pinned(), Some("1.18.0"), failed), TEMPLATE);

        let mut meta = pinned();
        meta.configure("other:v${NOMAD_envoy_version}");
        assert_eq!(after(&mut meta, Some("1.14.5"), failed), "other:v${NOMAD_envoy_version}");
        let mut meta = pinned();
        meta.configure("e:fixed");
        assert_eq!(after(&mut meta, Some("1.14.5"), || Answer::Awaited), "e:fixed");
    }
}

//! What to ask the resolver about a node, and what to do with its answer. It does no I/O.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pillion_client::{Outcome, StoredResource, StoredStatus};
use pillion_nomad_api::{Node, image_key};
use pillion_schemas::kinds::image::{Image, ImageResult, ImageSpec, Role, Template, Verify, Version};
use pillion_schemas::{Fault, Reason};

use crate::meta::{ImageMeta, MetaWrite, Pin};

/// This is longer than a standby resolver takes to get the lease.
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(30);

pub type Supported = Result<Vec<Version>, Fault>;

pub fn image_spec(node: &Node, role: Role, meta: &ImageMeta, supported: &Supported) -> Result<ImageSpec, Fault> {
    let image: Template = node.interpolate(meta.own.trim()).parse().map_err(|invalid| {
        Fault::stalled(Reason::Unsupported, format!("the meta `{}`: {invalid}", image_key(role)))
            .with_hint("Use only the node's own variables and `${NOMAD_envoy_version}` in it")
    })?;
    let platform = node.platform().map_err(|invalid| Fault::stalled(Reason::Unsupported, invalid.to_string()))?;
    let versions = Some(supported.clone()?);
    Ok(ImageSpec { role, image: Some(image), platform: Some(platform), versions, verify: Verify::Require })
}

pub enum Resolution {
    /// The resolver has not yet answered this very spec.
    Pending,
    /// The number is when NATS stored the result, or 0.
    Resolved(ImageResult, u64),
    Failed(Fault),
}

/// Returns what the resolver has made of `spec`, or `None` if that has to be published. It is published again if NATS
/// has gone back in time, which the resolver may say, or a status that is older than the node's `pin` may show.
pub(crate) fn resolution(
    stored: &StoredResource,
    spec: &ImageSpec,
    pin: Option<&Pin>,
    now: SystemTime,
) -> Option<Resolution> {
    if stored.spec::<Image>().as_ref() != Some(spec) {
        return None;
    }
    let Some(StoredStatus { status, at, .. }) = stored.current() else {
        let is_overdue = stored.published_at.is_some_and(|at| at + RESOLVER_TIMEOUT < now);
        let silence = Fault::stalled(Reason::NotServed, "the resolver does not answer");
        let silence = silence.with_hint("Run `pillion serve resolver`");
        return Some(if is_overdue { Resolution::Failed(silence) } else { Resolution::Pending });
    };
    let [answered_at, now] =
        [*at, now].map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64);
    // A pin's time that is still to come is from a clock that has been set back since.
    let is_older_than_pin = pin.is_some_and(|pin| answered_at < pin.answered_at && pin.answered_at <= now);
    Some(match Outcome::of(status, Reason::Unsupported) {
        _ if status.is_rewound() || is_older_than_pin => return None,
        Outcome::Ready => serde_json::from_value(status.result.clone().into())
            .map_or(Resolution::Pending, |result| Resolution::Resolved(result, answered_at)),
        Outcome::Failed(fault) => Resolution::Failed(fault),
        Outcome::Pending | Outcome::Deleted => Resolution::Pending,
    })
}

#[derive(Clone, Debug, PartialEq)]
pub enum PinState {
    Pinned(String),
    /// This image would be pinned, if that were allowed.
    Unpinned(String),
    /// The operator names a version outright, and it runs. There is nothing to choose.
    Fixed(String),
    Waiting,
    Failed(Fault),
}

/// Returns the write that is called for, and the node's state without it.
pub fn plan(meta: &ImageMeta, supported: &Supported, resolution: Resolution) -> (Option<MetaWrite>, PinState) {
    let is_fixed = !meta.own.contains("${NOMAD_envoy_version}");
    let fault = match resolution {
        Resolution::Pending => return (meta.restoring().filter(|_| is_fixed), PinState::Waiting),
        Resolution::Failed(fault) => fault,
        Resolution::Resolved(result, _) if !result.verified => {
            Fault::passing(Reason::RegistryUnreachable, format!("{} is not verified", result.image))
        }
        Resolution::Resolved(..) if is_fixed => return (meta.restoring(), PinState::Fixed(meta.own.clone())),
        Resolution::Resolved(ImageResult { image, version, .. }, answered_at) => {
            return match meta.pinning(&image, Pin { template: meta.own.clone(), version, answered_at }) {
                None => (None, PinState::Pinned(image)),
                write => (write, PinState::Unpinned(image)),
            };
        }
    };
    // An outage must not bring the broken image back. But a pin must not hide the operator's new
    // template, nor keep an Envoy that Consul can no longer drive.
    let is_dropped = |pin: &Pin| match (&pin.version, supported) {
        (Some(pinned), Ok(list)) => !list.iter().any(|listed| listed.same_minor(pinned)),
        _ => false,
    };
    let still_serves = meta.pin.as_ref().is_some_and(|pin| pin.template == meta.own && !is_dropped(pin));
    (meta.restoring().filter(|_| !still_serves), PinState::Failed(fault))
}

#[cfg(test)]
mod tests {
    use pillion_schemas::kinds::image::Source;

    use super::*;
    use crate::meta::tests::Meta;

    const TEMPLATE: &str = "e:v${NOMAD_envoy_version}";

    fn given(verified: bool) -> Resolution {
        let (image, version) = ("e:v1.14.5@sha".into(), "1.14.5".parse().ok());
        Resolution::Resolved(
            ImageResult { image, version, consul_version: None, source: Source::Spec, verified, skipped: Vec::new() },
            0,
        )
    }

    fn outage() -> Fault {
        Fault::passing(Reason::RegistryUnreachable, "away")
    }

    /// Returns what new proxies get after the plan's write. A second plan must write nothing.
    fn after(meta: &mut Meta, listed: Option<&str>, answer: impl Fn() -> Resolution) -> String {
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
    fn a_spec_is_published_unless_nats_has_it_with_a_status_that_is_not_older_than_the_pin() {
        let (spec, at) = (ImageSpec::default(), |seconds| UNIX_EPOCH + Duration::from_secs(seconds));
        let mut stored = StoredResource { key: "image.n1.web".into(), ..StoredResource::default() };
        assert!(resolution(&stored, &spec, None, at(10)).is_none());

        stored.message = Some(pillion_client::StoredMessage { generation: 5, body: br#"{"spec":{}}"#[..].into() });
        stored.published_at = Some(at(10));
        assert!(matches!(resolution(&stored, &spec, None, at(20)), Some(Resolution::Pending)));
        assert!(matches!(resolution(&stored, &spec, None, at(50)), Some(Resolution::Failed(_))));

        let status = r#"{"format": 1, "kind": "image", "scope": "n1", "name": "web", "generation": 5,
            "state": "stalled", "reason": "ImageNotFound", "since": "1970-01-01T00:00:00Z"}"#;
        let status = serde_json::from_str(status).unwrap();
        stored.stored_status = Some(Box::new(StoredStatus { revision: 1, at: at(11), status }));
        let is_published = |answered_at| {
            resolution(&stored, &spec, Some(&Pin { template: String::new(), version: None, answered_at }), at(20))
                .is_none()
        };
        assert_eq!([11_000, 12_000, 21_000].map(is_published), [false, true, false]);
    }

    #[test]
    fn only_a_verified_choice_is_pinned() {
        let mut meta = Meta::configured(TEMPLATE);
        for answer in [|| given(false), || Resolution::Pending, || Resolution::Failed(outage())] {
            assert_eq!(after(&mut meta, Some("1.14.5"), answer), TEMPLATE);
        }
        assert!(meta.0.dynamic.is_empty());
        assert_eq!(after(&mut Meta::configured("e:v1.14.5"), Some("1.14.5"), || given(true)), "e:v1.14.5");
    }

    #[test]
    fn a_pin_outlasts_an_outage_unless_it_is_outdated() {
        let failed = || Resolution::Failed(outage());
        assert_eq!(after(&mut pinned(), Some("1.14.7"), failed), "e:v1.14.5@sha");
        assert_eq!(after(&mut pinned(), None, failed), "e:v1.14.5@sha");
        assert_eq!(after(&mut pinned(), Some("1.18.0"), || Resolution::Pending), "e:v1.14.5@sha");
        assert_eq!(after(&mut pinned(), Some("1.18.0"), failed), TEMPLATE);

        let mut meta = pinned();
        meta.configure("other:v${NOMAD_envoy_version}");
        assert_eq!(after(&mut meta, Some("1.14.5"), failed), "other:v${NOMAD_envoy_version}");
        let mut meta = pinned();
        meta.configure("e:fixed");
        assert_eq!(after(&mut meta, Some("1.14.5"), || Resolution::Pending), "e:fixed");
    }
}

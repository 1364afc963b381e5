//! Turns a search into an `image`'s result. This is the one place that decides what is answered during an outage.

use pillion_schemas::kinds::Reference;
use pillion_schemas::kinds::image::{ImageResult, Skipped, Version};
use pillion_schemas::{Fault, Reason, Warning};

use crate::query::Query;
use crate::search::{Candidate, Search};

pub(crate) struct Seen {
    pub(crate) query: Query,
    pub(crate) search: Search,
    /// The resource's last result is here if something could not be read, and it is verified and still fits the query.
    pub(crate) previous: Option<ImageResult>,
}

impl Seen {
    pub(crate) fn resolve(&self) -> Result<(ImageResult, Vec<Warning>), Fault> {
        let Some(cause) = self.outage() else {
            let best = self.search.best.as_ref().ok_or_else(|| nothing_runs(&self.search))?;
            return Ok((self.result(best), self.query.warnings.clone()));
        };
        let unreachable = |message| Err(Fault::passing(Reason::RegistryUnreachable, message));
        let (result, message) = match (&self.previous, &self.search.best) {
            (Some(previous), _) => {
                let result = self.result_of(previous.image.clone(), previous.version.clone(), true, &previous.skipped);
                (result, format!("keeping the verified image: {cause}"))
            }
            (None, Some(best)) if best.is_verified => (self.result(best), format!("the choice may change: {cause}")),
            (None, Some(best)) => {
                let message = format!("cannot verify {}: {cause}", best.image.tag.as_deref().unwrap_or("the image"));
                if self.query.must_verify {
                    return unreachable(message);
                }
                (self.result(best), message)
            }
            (None, None) => return unreachable(format!("cannot look for a newer patch: {cause}")),
        };
        let mut warnings = self.query.warnings.clone();
        warnings.push(Warning::new(Reason::RegistryUnreachable, message));
        Ok((result, warnings))
    }

    /// Returns why the search cannot be trusted to have found the best image.
    pub(crate) fn outage(&self) -> Option<&String> {
        if self.search.outage.is_some() {
            return self.search.outage.as_ref();
        }
        // A missing list of tags matters only if the previous result may be a patch that nothing but the list shows.
        let previous = self.previous.as_ref()?;
        let is_better = self.search.best.as_ref().is_none_or(|best| previous.version > self.result(best).version);
        if is_better { self.search.unlisted.as_ref() } else { None }
    }

    fn result(&self, Candidate { image, version, is_verified }: &Candidate) -> ImageResult {
        let version = version.clone().or_else(|| Version::in_tag(image));
        self.result_of(image.to_string(), version, *is_verified, &self.search.skipped)
    }

    fn result_of(&self, image: String, version: Option<Version>, verified: bool, skipped: &[Skipped]) -> ImageResult {
        let (source, consul_version) = (self.query.source, self.query.consul_version.clone());
        ImageResult { image, version, consul_version, source, verified, skipped: skipped.to_vec() }
    }
}

fn nothing_runs(search: &Search) -> Fault {
    let (reason, cause) = match (search.first_broken(), search.skipped.first()) {
        (Some(broken), _) => (Reason::WrongArchitecture, broken),
        (None, Some(missing)) => (Reason::ImageNotFound, missing),
        (None, None) => return Fault::stalled(Reason::ImageNotFound, "there is no image to try"),
    };
    let images = search.skipped_images();
    let mut message = format!("{}: {}", cause.image, cause.message);
    if images.len() > 1 {
        let tags = Vec::from_iter(images.iter().map(Reference::version));
        message = format!("none of {} will do; {message}", tags.join(", "));
    }
    let fault = Fault::stalled(reason, message);
    match &search.similar_tag {
        Some(tag) => fault.with_hint(format!("The registry has the tag `{tag}`; put a `v` before the version")),
        None => fault,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pillion_oci::{Error, Finding, RegistryArgs, Unknown, Verdict};
    use pillion_schemas::kinds::image::{ImageSpec, Verify};

    use super::*;
    use crate::search::{Responses, Stop, search};

    /// Each tag is `good`, `bad` or `down`, or `was-good` or `was-bad` before the registry went down. Others are missing,
    /// unless `*` is `bad`.
    #[derive(Default)]
    struct Case {
        tags: &'static [(&'static str, &'static str)],
        is_unlisted: bool,
        /// The registry serves these tags, but leaves them out of its list.
        uncached: &'static [&'static str],
        verify: Verify,
        previous: Option<ImageResult>,
    }

    impl Case {
        fn resolve(self) -> Result<(ImageResult, Vec<Warning>), Fault> {
            let spec = ImageSpec {
                platform: "linux/arm64".parse().ok(),
                versions: Some(vec!["1.23.0".parse().unwrap(), "1.22.2".parse().unwrap()]),
                verify: self.verify,
                ..ImageSpec::default()
            };
            let (query, registries) = (Query::new("pi4", &spec, None, None)?, RegistryArgs::default());
            let down = || Error::Unknown(Unknown { cause: "down".into(), retry_after: None, costly: false });
            let finding = |state: &str| Finding {
                digest: format!("sha256:{}", "0".repeat(64)).parse().unwrap(),
                verdict: if state.ends_with("good") { Verdict::Good } else { Verdict::Bad("broken".into()) },
            };
            let mut responses = Responses::default();
            let search = loop {
                match search(&query, &registries, &responses) {
                    Ok(search) => break search,
                    Err(Stop::Fault(fault)) => return Err(fault),
                    Err(Stop::NeedsTags(_)) if self.is_unlisted => responses.tags = Some(Err(down())),
                    Err(Stop::NeedsTags(_)) => {
                        let listed = self.tags.iter().filter(|(tag, _)| !self.uncached.contains(tag));
                        responses.tags = Some(Ok(Arc::new(listed.map(|(tag, _)| tag.to_string()).collect())))
                    }
                    Err(Stop::NeedsImage(image, _)) => {
                        let response = match self.tags.iter().find(|(tag, _)| *tag == image.version()) {
                            None if self.tags.contains(&("*", "bad")) => (Ok(finding("bad")), None),
                            None => (Err(Error::Missing), None),
                            Some((_, "down")) => (Err(down()), None),
                            Some((_, state)) if state.starts_with("was-") => (Err(down()), Some(finding(state))),
                            Some((_, state)) => (Ok(finding(state)), None),
                        };
                        responses.images.insert(image, response);
                    }
                }
            };
            Seen { query, search, previous: self.previous }.resolve()
        }

        fn summary(self) -> String {
            match self.resolve() {
                Ok((result, warnings)) => {
                    let warnings = String::from_iter(warnings.iter().map(|warning| format!("; {}", warning.message)));
                    format!("{}{}{warnings}", result.version.unwrap(), if result.verified { "" } else { "?" })
                }
                Err(fault) => format!("{:?}", fault.reason),
            }
        }
    }

    fn with(tags: &'static [(&'static str, &'static str)]) -> Case {
        Case { tags, ..Case::default() }
    }

    fn result_for(tags: &'static [(&'static str, &'static str)]) -> Option<ImageResult> {
        Some(with(tags).resolve().unwrap().0)
    }

    #[test]
    fn a_broken_image_gives_way_to_the_nearest_patch_and_then_to_the_next_version() {
        let tags = &[("v1.23.0", "bad"), ("v1.23.12", "good"), ("v1.23.2", "good"), ("v1.22.2", "good")];
        assert_eq!(with(tags).summary(), "1.23.2");
        assert_eq!(Case { is_unlisted: true, ..with(tags) }.summary(), "1.23.2");
        assert_eq!(with(&[("v1.23.0", "bad"), ("v1.22.2", "good")]).summary(), "1.22.2");
    }

    #[test]
    fn a_patch_that_the_list_leaves_out_is_found() {
        let summary = |tags, uncached| Case { uncached, ..with(tags) }.summary();
        assert_eq!(summary(&[("v1.23.0", "bad"), ("v1.23.1", "good"), ("v1.22.2", "good")], &["v1.23.1"]), "1.23.1");
        assert_eq!(summary(&[("v1.23.1", "good"), ("v1.23.9", "good")], &["v1.23.1"]), "1.23.1");
        assert_eq!(summary(&[("v1.23.9", "bad"), ("v1.23.10", "good")], &["v1.23.10"]), "1.23.10");
        assert_eq!(summary(&[("v1.23.3", "bad"), ("v1.23.5", "good")], &["v1.23.3", "v1.23.5"]), "1.23.5");
        let unreadable = &[("v1.23.0", "bad"), ("v1.23.1", "down"), ("v1.22.2", "good")];
        assert_eq!(summary(unreadable, &["v1.23.1"]), "1.22.2; the choice may change: down");
    }

    #[test]
    fn guessing_ends_even_if_every_name_is_a_broken_image() {
        assert_eq!(with(&[("*", "bad"), ("v1.22.2", "good")]).summary(), "1.22.2");
    }

    #[test]
    fn with_nothing_that_runs_a_broken_image_is_the_cause() {
        assert_eq!(with(&[("v1.22.2", "bad")]).summary(), "WrongArchitecture");
        assert_eq!(with(&[]).summary(), "ImageNotFound");
    }

    #[test]
    fn an_image_that_cannot_be_read_keeps_its_place() {
        let tags = &[("v1.23.0", "down"), ("v1.22.2", "good")];
        assert_eq!(with(tags).summary(), "1.23.0?; cannot verify v1.23.0: down");
        assert_eq!(Case { verify: Verify::Require, ..with(tags) }.summary(), "RegistryUnreachable");
        assert_eq!(Case { verify: Verify::Off, ..with(tags) }.summary(), "1.23.0?");
    }

    #[test]
    fn what_was_last_known_of_a_tag_stands_in_an_outage() {
        let tags = &[("v1.23.0", "was-bad"), ("v1.22.2", "was-good")];
        assert_eq!(with(tags).summary(), "1.22.2; the choice may change: down");
        assert_eq!(with(&[("v1.23.0", "was-bad")]).summary(), "WrongArchitecture");
    }

    #[test]
    fn a_verified_result_is_kept_in_an_outage_and_only_then() {
        let previous = || result_for(&[("v1.22.2", "good")]);
        let summary = |tags| Case { previous: previous(), verify: Verify::Require, ..with(tags) }.summary();
        assert_eq!(summary(&[("v1.23.0", "down")]), "1.22.2; keeping the verified image: down");
        assert_eq!(summary(&[("v1.23.0", "was-good")]), "1.22.2; keeping the verified image: down");
        assert_eq!(summary(&[("v1.23.0", "good")]), "1.23.0");
    }

    #[test]
    fn a_missing_list_keeps_only_a_patch_that_guessing_would_not_find() {
        let unlisted = |tags, previous| Case { is_unlisted: true, previous, ..with(tags) }.summary();
        let (late, older) = (&[("v1.23.12", "good"), ("v1.22.2", "good")], &[("v1.22.2", "good")]);
        assert_eq!(unlisted(late, result_for(late)), "1.23.12; keeping the verified image: down");
        assert_eq!(unlisted(older, result_for(older)), "1.22.2");
        assert_eq!(unlisted(late, None), "1.22.2");
        assert_eq!(unlisted(&[("v1.23.1", "down")], None), "RegistryUnreachable");
    }
}

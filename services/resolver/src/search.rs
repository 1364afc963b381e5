//! Tries a query's candidate images in order, against what the registries have said so far. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pillion_oci::{Error, Finding, RegistryArgs, Verdict};
use pillion_schemas::kinds::image::{Skipped, Version};
use pillion_schemas::kinds::{Platform, Reference};
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Fault, Reason};

use crate::query::Query;

/// This many newer patches of one version are tried from the registry's list of tags.
const MAX_LISTED_PATCHES: usize = 8;
/// This many patches are guessed after the supported version, and after each broken patch. A list of tags does not
/// replace guessing, since a pull-through cache may list only the tags that it holds.
const GUESSED_PATCHES: u64 = 3;
/// Guessing ends after this many broken patches, since a registry may answer every name with the same image.
const MAX_BROKEN_PATCHES: usize = 8;

pub(crate) type Tags = Result<Arc<BTreeSet<String>>, Error>;

#[derive(Default)]
pub(crate) struct Responses {
    /// Beside the registry's response about an image is the finding from when it could last be read.
    pub(crate) images: BTreeMap<Reference, (Result<Finding, Error>, Option<Finding>)>,
    pub(crate) tags: Option<Tags>,
}

/// A search stops when it lacks a response, and is run again once that has been fetched.
pub(crate) enum Stop {
    NeedsImage(Reference, Platform),
    NeedsTags(Reference),
    Fault(Fault),
}

pub(crate) struct Candidate {
    pub(crate) image: Reference,
    pub(crate) version: Option<Version>,
    pub(crate) is_verified: bool,
}

#[derive(Default)]
pub(crate) struct Search {
    /// The best candidate is the first that is not known to be broken or missing.
    pub(crate) best: Option<Candidate>,
    pub(crate) skipped: Vec<Skipped>,
    /// The cause says why a candidate that could change the choice was not read.
    pub(crate) outage: Option<String>,
    /// The cause says why the tags were not listed. Some registries never allow it, so it need not be an outage.
    pub(crate) unlisted: Option<String>,
    /// The registry has this tag, which is a missing one with a `v` before it.
    pub(crate) similar_tag: Option<String>,
}

pub(crate) fn search(query: &Query, registries: &RegistryArgs, responses: &Responses) -> Result<Search, Stop> {
    let image_of = |version: Option<&Version>| query.image(version, registries).map_err(Stop::Fault);
    let Some(platform) = &query.platform else {
        let version = query.versions.first().cloned();
        let best = Candidate { image: image_of(version.as_ref())?, version, is_verified: false };
        return Ok(Search { best: Some(best), ..Search::default() });
    };
    let mut search = Search::default();
    if let Some(Err(Error::Unknown(unknown))) = &responses.tags {
        search.unlisted = Some(unknown.cause.clone());
    }
    let (mut tried, mut stale) = (BTreeSet::new(), None);
    // An image that names its own version is the only candidate.
    let supported = if query.versions.is_empty() { vec![None] } else { query.versions.iter().map(Some).collect() };
    for supported in supported {
        // The nearest patch comes first, since it is closest to what Consul was tested with, and a later release then
        // does not change the answer.
        let mut candidates = BTreeSet::from([supported.cloned()]);
        let (mut listed, mut broken_patches) = (Vec::new(), 0);
        while let Some(version) = candidates.pop_first() {
            let is_supported = version.as_ref() == supported;
            let is_guess = !is_supported && version.as_ref().is_some_and(|version| !listed.contains(version));
            let image = image_of(version.as_ref())?;
            if !tried.insert(image.clone()) {
                continue;
            }
            let finding = match responses.images.get(&image) {
                None => return Err(Stop::NeedsImage(image, platform.clone())),
                // An outage does not mend a broken image, nor break a good one.
                Some((Err(Error::Unknown(unknown)), Some(last_known))) => {
                    stale = Some(unknown.cause.clone());
                    Ok(last_known)
                }
                Some((response, _)) => response.as_ref(),
            };
            match finding {
                Ok(Finding { digest, verdict: Verdict::Good }) => {
                    let image = Reference { digest: Some(digest.clone()), ..image };
                    let best = Some(Candidate { image, version, is_verified: true });
                    return Ok(Search { best, outage: search.outage.or(stale), ..search });
                }
                Ok(Finding { verdict: Verdict::Bad(why), .. }) => search.skip(&image, Reason::WrongArchitecture, why),
                Err(Error::Missing) if is_guess => {}
                Err(Error::Missing) => search.skip(&image, Reason::ImageNotFound, "the registry does not have it"),
                Err(Error::Unknown(unknown)) if is_guess => search.outage = Some(unknown.cause.clone()),
                // Unknown is not bad, so the candidate keeps its place and no older version takes it.
                Err(Error::Unknown(unknown)) => {
                    let best = Some(Candidate { image, version, is_verified: false });
                    return Ok(Search { best, outage: Some(unknown.cause.clone()), ..search });
                }
            }
            let Some(version) = version else { continue };
            if is_supported {
                listed = listed_patches(&version, &image, responses)?;
                candidates.extend(listed.iter().cloned().map(Some));
            } else if finding.is_ok() && broken_patches < MAX_BROKEN_PATCHES {
                broken_patches += 1;
            } else {
                continue;
            }
            candidates.extend((1..=GUESSED_PATCHES).map(|step| Some(version.patches_later(step))));
        }
    }
    let missing = search.skipped_images();
    if search.outage.is_none()
        && search.first_broken().is_none()
        && let Some(first) = missing.first()
        && let Ok(tags) = tags(first, responses)?
    {
        search.similar_tag = missing.iter().map(|image| format!("v{}", image.version())).find(|tag| tags.contains(tag));
    }
    Ok(search)
}

impl Search {
    fn skip(&mut self, image: &Reference, reason: Reason, message: &str) {
        let message = one_line(message, LINE_LIMIT);
        self.skipped.push(Skipped { image: image.to_string(), reason: reason.into(), message });
    }

    pub(crate) fn skipped_images(&self) -> Vec<Reference> {
        self.skipped.iter().filter_map(|skipped| skipped.image.parse().ok()).collect()
    }

    pub(crate) fn first_broken(&self) -> Option<&Skipped> {
        self.skipped.iter().find(|skipped| skipped.reason == Reason::WrongArchitecture.into())
    }
}

fn tags<'a>(image: &Reference, responses: &'a Responses) -> Result<&'a Tags, Stop> {
    responses.tags.as_ref().ok_or_else(|| Stop::NeedsTags(Reference { tag: None, digest: None, ..image.clone() }))
}

/// Returns the nearest of the newer patches that the registry lists, or none if it cannot list them.
fn listed_patches(version: &Version, image: &Reference, responses: &Responses) -> Result<Vec<Version>, Stop> {
    let text = version.to_string();
    // With the version in the path, each patch is a repository of its own.
    let tag = image.tag.as_ref().filter(|_| !image.path.contains(&text));
    let Some((prefix, suffix)) = tag.and_then(|tag| tag.split_once(&text)) else { return Ok(Vec::new()) };
    let Ok(tags) = tags(image, responses)? else { return Ok(Vec::new()) };
    let patches = tags.iter().filter_map(|tag| {
        let text = tag.strip_prefix(prefix)?.strip_suffix(suffix)?;
        text.parse().ok().filter(|other: &Version| other.is_later_patch_of(version) && other.to_string() == text)
    });
    Ok(BTreeSet::from_iter(patches).into_iter().take(MAX_LISTED_PATCHES).collect())
}

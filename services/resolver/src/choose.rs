//! Choosing among the images, from what is known of them so far. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pillion_oci::{Error, Finding, RegistryArgs, Verdict};
use pillion_schemas::kinds::Reference;
use pillion_schemas::kinds::image::{ImageResult, Skipped, Version};
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Code, Fault, Reason, Warning};

use crate::question::{Question, unusable};

/// Newer patches to try for one version, from the registry's list.
const MOST_PATCHES: usize = 8;
/// And where the registry gives no list.
const GUESSED_PATCHES: u64 = 3;

pub(crate) type Tags = Result<Arc<BTreeSet<String>>, Error>;

#[derive(Default)]
pub(crate) struct Knowledge {
    pub(crate) findings: BTreeMap<Reference, Result<Finding, Error>>,
    /// Why some of those are only the last known.
    pub(crate) stale: Option<String>,
    /// Of the template's repository.
    pub(crate) tags: Option<Tags>,
    /// The resource's last answer, if its digest is known to be good on this platform.
    pub(crate) verified_before: Option<ImageResult>,
}

/// Why there is no answer.
pub(crate) enum Stop {
    Check(Reference),
    ListTags(Reference),
    Fault(Fault),
}

pub(crate) struct Answer {
    pub(crate) result: ImageResult,
    pub(crate) warnings: Vec<Warning>,
}

pub(crate) struct Chooser<'a> {
    pub(crate) question: &'a Question,
    pub(crate) knowledge: &'a Knowledge,
    pub(crate) registries: &'a RegistryArgs,
}

/// How a candidate came up.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Listed,
    /// Nothing says that it exists.
    Guessed,
}

impl Chooser<'_> {
    pub(crate) fn choose(&self) -> Result<Answer, Stop> {
        let question = self.question;
        let wanted: Vec<_> =
            if question.versions.is_empty() { vec![None] } else { question.versions.iter().map(Some).collect() };
        if question.platform.is_none() {
            return Ok(self.answer(self.image(wanted[0])?, wanted[0], false, Vec::new()));
        }
        let (mut skipped, mut doubt, mut tried) = (Vec::new(), None, BTreeSet::new());
        for version in wanted {
            let mut candidates = vec![(version.cloned(), Origin::Listed)];
            let mut next = 0;
            while let Some((candidate, origin)) = candidates.get(next).cloned() {
                next += 1;
                let image = self.image(candidate.as_ref())?;
                if !tried.insert(image.clone()) {
                    continue;
                }
                let mut skip = |reason: Reason, message: &str| {
                    skipped.push(Skipped {
                        image: image.to_string(),
                        reason: reason.into(),
                        message: one_line(message, LINE_LIMIT),
                    });
                };
                match (self.knowledge.findings.get(&image).ok_or_else(|| Stop::Check(image.clone()))?, origin) {
                    (Ok(Finding { digest, verdict: Verdict::Good }), _) => {
                        let pinned = Reference { digest: Some(digest.clone()), ..image };
                        return Ok(self.weigh(self.answer(pinned, candidate.as_ref(), true, skipped), doubt));
                    }
                    (Ok(Finding { verdict: Verdict::Bad(why), .. }), _) => skip(Reason::WrongArchitecture, why),
                    (Err(Error::Missing), Origin::Listed) => {
                        skip(Reason::ImageNotFound, "the registry does not have it")
                    }
                    (Err(Error::Missing), Origin::Guessed) => {}
                    (Err(Error::Unknown(unknown)), Origin::Guessed) => doubt = Some(unknown.cause.clone()),
                    (Err(Error::Unknown(unknown)), Origin::Listed) => {
                        return self.in_doubt(image, candidate.as_ref(), skipped, &unknown.cause);
                    }
                }
                if let (1, Some(version)) = (next, version) {
                    candidates.extend(self.patches(version, &image)?);
                }
            }
        }
        match (doubt.as_deref().or(self.unlisted()).and_then(|cause| self.as_before(cause)), doubt) {
            (Some(kept), _) => Ok(kept),
            (None, Some(cause)) => Err(Stop::Fault(Fault::passing(
                Reason::RegistryUnreachable,
                format!("cannot look for a newer patch: {cause}"),
            ))),
            (None, None) => Err(Stop::Fault(self.nothing_runs(&skipped)?)),
        }
    }

    /// Why the repository's tags could not be listed. Some registries never allow it.
    fn unlisted(&self) -> Option<&str> {
        match &self.knowledge.tags {
            Some(Err(Error::Unknown(unknown))) => Some(&unknown.cause),
            _ => None,
        }
    }

    /// A good image that was found while something could not be read may not be the best one.
    fn weigh(&self, mut found: Answer, doubt: Option<String>) -> Answer {
        match doubt.as_ref().or(self.knowledge.stale.as_ref()) {
            Some(cause) => self.as_before(cause).unwrap_or_else(|| {
                found
                    .warnings
                    .push(Warning::new(Reason::RegistryUnreachable, format!("the choice may change: {cause}")));
                found
            }),
            None => {
                let before = self.unlisted().and_then(|cause| self.as_before(cause));
                // A patch that only the list shows.
                before.filter(|before| before.result.version > found.result.version).unwrap_or(found)
            }
        }
    }

    fn image(&self, version: Option<&Version>) -> Result<Reference, Stop> {
        let template = &self.question.template;
        let name = version.map_or_else(|| template.to_string(), |version| template.fill(version));
        name.parse().map(|image| self.registries.mirrored(image)).map_err(|invalid| Stop::Fault(unusable(invalid)))
    }

    fn tags(&self, image: &Reference) -> Result<&Tags, Stop> {
        self.knowledge
            .tags
            .as_ref()
            .ok_or_else(|| Stop::ListTags(Reference { tag: None, digest: None, ..image.clone() }))
    }

    /// Nearest first: that is closest to what Consul was tested with, and a later release does not change the answer.
    fn patches(&self, version: &Version, image: &Reference) -> Result<Vec<(Option<Version>, Origin)>, Stop> {
        let guesses = (1..=GUESSED_PATCHES).map(|step| (Some(version.patches_later(step)), Origin::Guessed)).collect();
        // With the version in the path, each patch is a repository of its own.
        let in_tag = image.tag.as_ref().and_then(|tag| tag.split_once(&version.to_string()));
        let Some((before, after)) = in_tag.filter(|_| !image.path.contains(&version.to_string())) else {
            return Ok(guesses);
        };
        let Ok(tags) = self.tags(image)? else { return Ok(guesses) };
        let listed = tags.iter().filter_map(|tag| {
            let text = tag.strip_prefix(before)?.strip_suffix(after)?;
            text.parse().ok().filter(|other: &Version| other.is_later_patch_of(version) && other.to_string() == text)
        });
        Ok(listed
            .collect::<BTreeSet<_>>()
            .into_iter()
            .take(MOST_PATCHES)
            .map(|patch| (Some(patch), Origin::Listed))
            .collect())
    }

    fn answer(&self, image: Reference, version: Option<&Version>, verified: bool, skipped: Vec<Skipped>) -> Answer {
        let Question { source, consul_version, warnings, .. } = self.question;
        let version = version.cloned().or_else(|| Version::in_tag(&image));
        let result = ImageResult {
            image: image.to_string(),
            version,
            consul_version: consul_version.clone(),
            source: *source,
            verified,
            skipped,
        };
        Answer { result, warnings: warnings.clone() }
    }

    /// The last verified answer, if it would still do.
    fn as_before(&self, cause: &str) -> Option<Answer> {
        let (before, versions) = (self.knowledge.verified_before.as_ref()?, &self.question.versions);
        let version = before.version.as_ref().filter(|_| !versions.is_empty());
        let supported = versions.is_empty()
            || version.is_some_and(|version| versions.iter().any(|listed| listed.same_minor(version)));
        let (image, wanted) = (before.image.parse::<Reference>().ok()?, self.image(version).ok()?);
        let same_name = image == Reference { digest: wanted.digest.clone().or(image.digest.clone()), ..wanted };
        let mut answer = self.answer(image, before.version.as_ref(), true, before.skipped.clone());
        answer.warnings.push(Warning::new(Reason::RegistryUnreachable, format!("keeping the verified image: {cause}")));
        (supported && same_name).then_some(answer)
    }

    /// Unknown is not bad: the candidate keeps its place, and no older version takes it.
    fn in_doubt(
        &self,
        image: Reference,
        version: Option<&Version>,
        skipped: Vec<Skipped>,
        cause: &str,
    ) -> Result<Answer, Stop> {
        if let Some(kept) = self.as_before(cause) {
            return Ok(kept);
        }
        let message = format!("cannot verify {}: {cause}", image.tag.as_deref().unwrap_or("the image"));
        if self.question.required {
            return Err(Stop::Fault(Fault::passing(Reason::RegistryUnreachable, message)));
        }
        let mut answer = self.answer(image, version, false, skipped);
        answer.warnings.push(Warning::new(Reason::RegistryUnreachable, message));
        Ok(answer)
    }

    fn nothing_runs(&self, skipped: &[Skipped]) -> Result<Fault, Stop> {
        let is_wrong = |skip: &Skipped| skip.reason == Code::Known(Reason::WrongArchitecture);
        let reason = if skipped.iter().any(is_wrong) { Reason::WrongArchitecture } else { Reason::ImageNotFound };
        let images: Vec<Reference> = skipped.iter().filter_map(|skip| skip.image.parse().ok()).collect();
        let (Some(first), Some(cause)) =
            (images.first(), skipped.iter().find(|skip| is_wrong(skip)).or(skipped.first()))
        else {
            return Ok(Fault::stalled(reason, "there is no image to try"));
        };
        let tags: Vec<_> = images.iter().map(Reference::version).collect();
        let fault = match tags.len() {
            1 => Fault::stalled(reason, format!("{}: {}", cause.image, cause.message)),
            _ => Fault::stalled(
                reason,
                format!("none of {} will do; {}: {}", tags.join(", "), cause.image, cause.message),
            ),
        };
        if reason == Reason::ImageNotFound
            && let Ok(known) = self.tags(first)?
            && let Some(with_v) = tags.iter().map(|tag| format!("v{tag}")).find(|tag| known.contains(tag))
        {
            return Ok(fault.with_hint(format!("The registry has the tag `{with_v}`; put a `v` before the version")));
        }
        Ok(fault)
    }
}

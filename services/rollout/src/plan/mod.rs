//! Deciding what a rollout sends next. No I/O.
//!
//! A new version is on `trial` until it is ready on every node that can take it. It then becomes the good version,
//! which `upkeep` keeps on the nodes as they come, change and go. If it fails first, `upkeep` puts the old one back.

mod report;
#[cfg(test)]
mod tests;
mod trial;
mod upkeep;

use std::fmt;

use pillion_runtime::Plan;
use pillion_schemas::kinds::rollout::{RolloutResult, RolloutSpec, Template};
use pillion_schemas::{Fault, Key, Segment, Stamp};

use crate::child::{Content, Health};
use crate::progress::{Progress, Version};
use crate::survey::{Member, Placement};

pub(crate) type Decision = Result<Plan<Step, RolloutResult>, Fault>;

pub(crate) struct Seen {
    pub(crate) key: Key,
    /// This names the rollout's last accepted message.
    pub(crate) stamp: Stamp,
    /// This is `None` only for a deleted rollout of which nothing is known.
    pub(crate) template: Option<Template>,
    pub(crate) progress: Option<Progress>,
    pub(crate) members: Vec<Member>,
    /// The pass has lasted long enough, so it reports its progress before it starts another batch.
    pub(crate) must_report: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// The text says what the progress records.
    Save(&'static str, Option<Box<Progress>>),
    Send(Vec<Outgoing>),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Outgoing {
    pub(crate) node: Segment,
    pub(crate) content: Content,
    /// The message replaces the one with this generation, and no other.
    pub(crate) replaces: u64,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Save(what, _) => f.write_str(what),
            Self::Send(all) => {
                let is_spec = all.iter().all(|one| matches!(one.content, Content::Spec(_)));
                let nodes = report::names(all.iter().map(|one| &one.node));
                write!(f, "{} {nodes}", if is_spec { "update" } else { "clean up" })
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Trial,
    Proven,
    Reverting,
    Deleting,
}

impl Member {
    fn target(&self, phase: Phase) -> &Placement {
        if phase == Phase::Reverting { &self.good } else { &self.new }
    }

    fn holds_target(&self, phase: Phase) -> bool {
        if phase == Phase::Reverting { self.holds_good } else { self.holds_new }
    }

    fn is_selected(&self) -> bool {
        matches!(self.new, Placement::Spec(_) | Placement::Unfit(_))
    }

    fn has_child(&self) -> bool {
        !matches!(self.health, Health::Absent | Health::Taken)
    }

    /// A node that is not available holds up no other, and never counts as a success.
    fn is_available(&self) -> bool {
        !self.is_draining && !self.is_silent
    }

    fn is_ready(&self) -> bool {
        self.holds_new && self.health == Health::Ready && self.is_available()
    }

    /// Only a node that the new version changes can show whether that version works.
    fn is_changed(&self) -> bool {
        matches!(self.new, Placement::Spec(_)) && self.new != self.good
    }

    fn fault(&self) -> Option<&Fault> {
        match &self.health {
            Health::Failed(fault) => Some(fault),
            _ => None,
        }
    }

    fn is_in_flight(&self, phase: Phase) -> bool {
        let is_awaited = match phase {
            Phase::Trial => self.holds_new && self.is_changed() && !self.is_draining,
            _ if self.is_leaving => *self.target(phase) == Placement::Unselected,
            _ => self.holds_target(phase) && !self.is_draining,
        };
        is_awaited && self.health == Health::Pending && !self.is_silent
    }

    /// Makes the message that gives the node what `placement` wants, if it wants something and that is known.
    fn message_for(&self, placement: &Placement) -> Option<Outgoing> {
        let content = match placement {
            Placement::Spec(spec) if self.health != Health::Taken => Content::Spec(spec.clone()),
            Placement::Unselected if self.has_child() && self.is_silent && !self.was_served => Content::Withdrawal,
            Placement::Unselected if self.has_child() && !self.is_leaving => Content::Tombstone,
            _ => return None,
        };
        Some(Outgoing { node: self.node.clone(), content, replaces: self.generation })
    }
}

impl Seen {
    pub(crate) fn phase(&self, spec: Option<&RolloutSpec>) -> Phase {
        let Some(spec) = spec else { return Phase::Deleting };
        match &self.progress {
            Some(progress) if progress.good == Some(Version::from(spec)) => Phase::Proven,
            Some(Progress { stamp, failure: Some(_), .. }) if *stamp == self.stamp => Phase::Reverting,
            _ => Phase::Trial,
        }
    }

    pub(crate) fn in_flight(&self, phase: Phase) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(move |member| member.is_in_flight(phase))
    }

    fn batch(&self, spec: &RolloutSpec) -> usize {
        let phase = self.phase(Some(spec));
        spec.batch.of(self.members.iter().filter(|member| matches!(member.target(phase), Placement::Spec(_))).count())
    }

    /// Gives the progress with which a new message starts.
    fn start(&self, spec: &RolloutSpec) -> Progress {
        let before = self.progress.clone().unwrap_or_default();
        // If NATS has lost a later record, what this one calls good may have been replaced long ago.
        let is_between = |stamp: Stamp| before.stamp.precedes(stamp) && stamp != self.stamp;
        let is_outdated = self.members.iter().filter_map(|member| member.stamp).any(is_between);
        let names_the_same = |Version { template, .. }: &Version| {
            (&template.kind, &template.name) == (&spec.template.kind, &spec.template.name)
        };
        let good = before.good.clone().filter(|good| !is_outdated && names_the_same(good));
        Progress { stamp: self.stamp, good, ..Progress::default() }
    }
}

fn save(what: &'static str, progress: Progress) -> Decision {
    Ok(Plan::Do(vec![Step::Save(what, Some(progress.into()))]))
}

fn send(messages: Vec<Outgoing>) -> Decision {
    Ok(Plan::Do(vec![Step::Send(messages)]))
}

/// With no spec, the rollout is being deleted.
pub(crate) fn plan(spec: Option<&RolloutSpec>, seen: &Seen) -> Decision {
    let Some(spec) = spec else { return delete(seen) };
    let Some(progress) = seen.progress.as_ref().filter(|progress| progress.stamp == seen.stamp) else {
        return save("begin", seen.start(spec));
    };
    match seen.phase(Some(spec)) {
        Phase::Trial => trial::plan(spec, seen, progress),
        phase => upkeep::plan(spec, seen, progress, phase),
    }
}

fn delete(seen: &Seen) -> Decision {
    let tombstones =
        Vec::from_iter(seen.members.iter().filter_map(|member| member.message_for(&Placement::Unselected)));
    if !tombstones.is_empty() {
        return send(tombstones);
    }
    if seen.in_flight(Phase::Deleting).next().is_some() {
        return Err(seen.under_way(Phase::Deleting));
    }
    match (seen.trouble(Phase::Deleting), &seen.progress) {
        (Some(fault), _) => Err(fault),
        (None, Some(_)) => Ok(Plan::Do(vec![Step::Save("forget the way back", None)])),
        (None, None) => Ok(Plan::Gone),
    }
}

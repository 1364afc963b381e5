//! The fleet in a few lines: counts by kind, and what is wrong by cause. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::rollout::{MADE_BY, Rollout};
use pillion_schemas::{Code, Kind, Reason, State, Status, Timestamp};
use serde::Serialize;

use crate::text::age;
use crate::{Fleet, Stuck};

/// A fault that should pass needs someone once it has lasted this long.
const PASSING_LIMIT: Duration = Duration::from_secs(300);
/// A running service gets this long to answer a new message.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default, Serialize)]
pub struct Overview {
    pub kinds: BTreeMap<String, Counts>,
    pub draining_nodes: usize,
    /// The gravest come first, and of those the largest.
    pub causes: Vec<Cause>,
    /// These rollouts are not `ready`.
    pub rollouts: Vec<Status>,
}

#[derive(Default, Serialize)]
pub struct Counts {
    pub total: usize,
    pub ready: usize,
    pub under_way: usize,
    pub need_someone: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Urgency {
    NeedsSomeone,
    UnderWay,
    Warning,
}

/// The resources of one kind that have one reason.
#[derive(Serialize)]
pub struct Cause {
    pub urgency: Urgency,
    pub kind: String,
    pub reason: Option<String>,
    /// This is the commonest of their messages, with its hint.
    pub message: Option<String>,
    pub hint: Option<String>,
    /// This many of them have another message.
    pub other_messages: usize,
    /// Nothing records when a service stopped or a warning began, so those have no time.
    pub since: Option<Timestamp>,
    /// Each is `SCOPE NAME`. Those with the commonest message come first.
    pub resources: Vec<String>,
}

impl Cause {
    /// Gives a line such as `200 proxy: TokenNotFound: Consul does not know the token`.
    pub fn summary(&self) -> String {
        let mut line = format!("{} {}", self.resources.len(), self.kind);
        [&self.reason, &self.message].into_iter().flatten().for_each(|part| line += &format!(": {part}"));
        if self.other_messages > 0 {
            line += &format!(" ({} of them with another message)", self.other_messages);
        }
        line
    }

    /// Names the first few resources, counts the rest, and says how long it has been so.
    pub fn extent(&self, now: Timestamp) -> String {
        let (first, rest) = self.resources.split_at(self.resources.len().min(3));
        let mut line = first.join(", ");
        line.extend((!rest.is_empty()).then(|| format!(" and {} more", rest.len())));
        line.extend(self.since.map(|since| format!(", for {}", age(now.after(since)))));
        line
    }
}

/// One resource's share of a cause.
struct Symptom<'a> {
    status: &'a Status,
    message: Option<&'a str>,
    hint: Option<&'a str>,
}

pub fn urgency(status: &Status, now: Timestamp) -> Urgency {
    let (age, has) = (now.after(status.since), |reason: Reason| status.reason == Some(reason.into()));
    let is_under_way = match status.state {
        // A rollout has its own deadline for each node.
        State::Reconciling => age < PASSING_LIMIT || has(Reason::RollingOut),
        // A rollout leaves its child on a draining node, and starts it again when the drain ends.
        _ if has(Reason::NodeDraining) => status.labels.contains_key(MADE_BY),
        _ => age < ANSWER_LIMIT && has(Reason::NotPickedUp),
    };
    if is_under_way { Urgency::UnderWay } else { Urgency::NeedsSomeone }
}

impl Overview {
    /// `stuck` is what [`Fleet::stuck`] says of `fleet`.
    pub fn of(fleet: &Fleet, stuck: &[Stuck], now: Timestamp) -> Self {
        let mut overview = Self::default();
        let mut symptoms = BTreeMap::<_, Vec<_>>::new();
        let stuck = BTreeMap::from_iter(stuck.iter().map(|one| (one.status.key(), &one.status)));
        for status in stuck.values().copied() {
            let urgency = urgency(status, now);
            let counts = overview.count(&status.kind);
            *if urgency == Urgency::UnderWay { &mut counts.under_way } else { &mut counts.need_someone } += 1;
            let symptom = Symptom { status, message: status.message.as_deref(), hint: status.hint.as_deref() };
            let reason = status.reason.as_ref().map(Code::to_string);
            symptoms.entry((urgency, &status.kind, reason)).or_default().push(symptom);
            overview.rollouts.extend((status.kind == Rollout::NAME).then(|| status.clone()));
        }
        let healthy = fleet.resources().filter(|stored| !stuck.contains_key(&stored.key));
        for status in healthy.filter_map(|stored| stored.status()).filter(|status| status.state == State::Ready) {
            overview.count(&status.kind).ready += 1;
            let is_draining = status.result.get("status").is_some_and(|word| word == "draining");
            overview.draining_nodes += usize::from(status.kind == Node::NAME && is_draining);
            for warning in &status.warnings {
                let symptom = Symptom { status, message: Some(&warning.message), hint: None };
                let cause = (Urgency::Warning, &status.kind, Some(warning.reason.to_string()));
                symptoms.entry(cause).or_default().push(symptom);
            }
        }
        overview
            .causes
            .extend(symptoms.into_iter().filter_map(|((urgency, _, reason), all)| cause(urgency, reason, all)));
        overview.causes.sort_by_key(|cause| (cause.urgency, std::cmp::Reverse(cause.resources.len())));
        overview
    }

    fn count(&mut self, kind: &str) -> &mut Counts {
        let counts = self.kinds.entry(kind.into()).or_default();
        counts.total += 1;
        counts
    }

    pub fn needs_someone(&self) -> bool {
        self.causes.iter().any(|cause| cause.urgency == Urgency::NeedsSomeone)
    }
}

fn cause(urgency: Urgency, reason: Option<String>, symptoms: Vec<Symptom<'_>>) -> Option<Cause> {
    let is_dated = urgency != Urgency::Warning && reason.as_deref() != Some(Reason::ServiceStopped.as_str());
    let since = symptoms.iter().map(|symptom| symptom.status.since).min().filter(|_| is_dated);
    let mut by_words = BTreeMap::<_, Vec<_>>::new();
    for symptom in symptoms {
        // Messages that differ only in naming their own node say the same.
        let words = symptom.message.map(|message| message.replace(&format!("`{}`", symptom.status.scope), ""));
        by_words.entry(words).or_default().push(symptom);
    }
    let mut groups = Vec::from_iter(by_words.into_values());
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    let Symptom { status, message, hint } = groups.first()?.first()?;
    let named = |symptom: &Symptom<'_>| format!("{} {}", symptom.status.scope, symptom.status.name);
    let mut resources = Vec::from_iter(groups.iter().flatten().map(named));
    resources.dedup();
    Some(Cause {
        urgency,
        kind: status.kind.clone(),
        reason,
        message: message.map(Into::into),
        hint: hint.map(Into::into),
        other_messages: groups[1..].iter().map(Vec::len).sum(),
        since,
        resources,
    })
}

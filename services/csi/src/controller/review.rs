//! Asking one node what it holds, and putting the records or the node right.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::{Fault, Kind, Reason, Warning};

use super::notices::Notice;
use super::{Controller, key};
use crate::calls::{Survey, is_place_of, short_hash};
use crate::machine::{Findings, FirstWord, Holds, Order, Report, Review, Superseded, Tenancy};

/// How long one volume may hold up a node's sweep, and so its other volumes.
const PATIENCE: Duration = Duration::from_secs(3);

/// One volume on one node.
struct Case<'a> {
    node: &'a str,
    survey: &'a Survey,
    name: String,
    report: Option<&'a Report>,
    /// Of its record, from before the node was asked.
    revision: Option<u64>,
    /// The records hold every order with a fence in this range, unless they have gone back.
    known: std::ops::RangeInclusive<u64>,
}

impl Controller {
    /// Gives the node's session.
    pub(super) async fn review_node(&self, node: &str) -> Result<u64, Fault> {
        // The records come first, so that one which changes while the node answers is seen to have.
        let on_record = self.holds.on_node(node);
        let (since, survey) = (self.memory.since().await?, self.caller.survey(node).await?);
        let known = since..=self.nodes.known_up_to().max(since);
        let case = |name: String, report| {
            let revision = on_record.get(&name).copied();
            Case { node, survey: &survey, name, report, revision, known: known.clone() }
        };
        let mut cases =
            Vec::from_iter(survey.reports.iter().map(|report| case(self.name_for(node, report), Some(report))));
        let reported: BTreeSet<_> = cases.iter().map(|case| case.name.clone()).collect();
        cases.extend(on_record.keys().filter(|name| !reported.contains(*name)).map(|name| case(name.clone(), None)));

        let last_fence = survey.reports.iter().map(|report| report.fence).fold(survey.last_fence, u64::max);
        let is_first = !self.nodes.is_heard(node);
        self.outrank(last_fence.max(since), is_first && last_fence > *known.end()).await?;
        if is_first {
            // However long a volume's lock is held, since no order goes to the node until this is on record.
            try_join_all(cases.iter().map(|case| self.review_volume(case, true))).await?;
        }
        self.nodes.hear(node, &survey);
        if is_first {
            self.on_node.wake(node);
        }

        let reviews = cases.iter().map(|case| tokio::time::timeout(PATIENCE, self.review_volume(case, false)));
        let mut notices = Vec::new();
        for review in join_all(reviews).await.into_iter().flatten() {
            notices.extend(review?);
        }
        notices.extend(survey.strays.iter().map(|path| Notice {
            volume: path.rsplit('/').next().unwrap_or_default().into(),
            warning: Warning::new(
                Reason::UnexplainedMount,
                format!("no claim explains the mount at {path} on `{node}`"),
            ),
        }));
        if self.notices.post(node, notices) {
            self.volumes.wake_all();
        }
        Ok(survey.session)
    }

    /// No order that these records have given has a higher fence, and each later one has.
    pub(super) fn last_fence(&self) -> Result<u64, Fault> {
        Ok(self.holds.last_revision().max(self.memory.revision()) + self.memory.record()?.fence_offset)
    }

    /// The fence of an order that the volume's last checkpoint has announced.
    pub(super) fn fence(&self, name: &str) -> Result<u64, Fault> {
        let fence = self.holds.revision(name) + self.memory.record()?.fence_offset;
        self.last_order.fetch_max(fence, Ordering::Relaxed);
        Ok(fence)
    }

    /// Makes later orders outrank `fence`. If the records have `gone_back`, the nodes that are silent may hold anything.
    async fn outrank(&self, fence: u64, gone_back: bool) -> Result<(), Fault> {
        let lacking = fence.saturating_sub(self.last_fence()?);
        if lacking == 0 && !gone_back {
            return Ok(());
        }
        if gone_back {
            tracing::warn!("a node has had orders that the records lack; NATS has gone back in time");
        }
        let offset = self.memory.record()?.fence_offset + lacking;
        let change = |record: &mut super::memory::Record| {
            record.fence_offset = record.fence_offset.max(offset);
            let silent = record.roster.keys().filter(|node| gone_back && !self.nodes.is_heard(node));
            record.awaited.extend(silent.cloned());
        };
        self.memory.change(change).await
    }

    /// The name that the node knows, unless that has since been given to another volume.
    fn name_for(&self, node: &str, Report { tenancy, .. }: &Report) -> String {
        let (name, id) = (tenancy.name.as_str(), &tenancy.volume.id);
        let spare = format!("lost-{}", short_hash(id));
        let holds = |name| self.holds.get(name).ok().flatten();
        let is_taken = holds(name).is_some_and(|holds| holds.volume.id != *id);
        let is_there = holds(&spare).is_some_and(|holds| holds.nodes.contains_key(node));
        if is_taken || is_there { spare } else { name.into() }
    }

    fn review(&self, case: &Case<'_>, holds: Option<&Holds>, is_first: bool) -> Findings {
        let Case { node, survey, report, .. } = *case;
        let declared_off = |claim: &str| self.declared_off(&key(Claim::NAME, node, claim).ok()?);
        let is_written_off = report.is_some_and(|report| self.is_written_off(&report.tenancy));
        let has_no_stay = holds.is_none_or(|holds| !holds.nodes.contains_key(node));
        // Another machine can come to answer under a name at any time, with what it had before the records began.
        let is_from_before = has_no_stay && report.is_some_and(|report| report.fence < *case.known.start());
        let id = report.map(|report| &report.tenancy.volume.id).or(holds.map(|holds| &holds.volume.id));
        let first = id.filter(|_| is_first || is_from_before).map(|id| FirstWord {
            is_beyond_the_records: report.is_some_and(|report| !case.known.contains(&report.fence)),
            departed: survey.departed.get(&short_hash(id)).copied().filter(|_| report.is_none()),
            has_stray: survey.strays.iter().any(|path| is_place_of(id, path)),
        });
        let is_current = case.revision == Some(self.holds.revision(&case.name));
        let machine = &survey.machine;
        Review { node, machine, report, first, is_written_off, is_current, declared_off: &declared_off }.of(holds)
    }

    fn is_written_off(&self, tenancy: &Tenancy) -> bool {
        // That there is a record says all, even if it is damaged.
        !matches!(self.written_off.get(&tenancy.node.id.to_string()), Ok(None))
    }

    /// Gives a notice if the node cannot clear away what it should. A node's first word only changes the record.
    async fn review_volume(&self, case: &Case<'_>, is_first: bool) -> Result<Option<Notice>, Fault> {
        let (node, name) = (case.node, case.name.as_str());
        // A record that cannot be read holds up its own volume, and no other.
        let Ok(stored) = self.holds.get(name) else { return Ok(None) };
        // Nearly always there is nothing, and then a slow call on this volume is no reason to wait.
        let findings = self.review(case, stored.as_ref(), is_first);
        if let Some(mut holds) = stored.clone().filter(|_| is_first && !findings.adopted) {
            // The record can have outlasted a rewind that the claim's message and status have not.
            self.outdate_what_the_node_has_passed(node, name, &mut holds)?;
        }
        if findings.holds.is_none() && (is_first || findings.tidy.is_none()) {
            return Ok(None);
        }
        let _lock = self.locks.lock(name).await;
        let stored = self.holds.settled(name).await?;
        let Findings { mut holds, adopted, superseded, tidy } = self.review(case, stored.as_ref(), is_first);
        if let Some(holds) = &mut holds {
            if adopted {
                tracing::warn!(volume = name, node, "the node holds a volume that the records had lost");
                self.memory.adopt(&holds.volume.id, name).await?;
                self.outdate_what_the_node_has_passed(node, name, holds)?;
            }
            self.outdate(&superseded)?;
            self.record(name, holds).await?;
            for (at, claim, hold) in holds.all() {
                self.claims.wake(&key(Claim::NAME, at, claim)?);
                if hold.releasing {
                    self.releases_found.notify_one();
                }
            }
        }
        match tidy.filter(|_| !is_first) {
            Some(tenancy) => self.tidy(case, holds.or(stored), tenancy).await,
            None => Ok(None),
        }
    }

    /// Keeps a claim or a volume whose message is older than a node's hold from undoing it.
    fn outdate_what_the_node_has_passed(&self, node: &str, name: &str, holds: &mut Holds) -> Result<(), Fault> {
        let Some(stay) = holds.nodes.get_mut(node) else { return Ok(()) };
        for (claim, hold) in stay.claims.iter_mut().filter(|(_, hold)| !hold.releasing) {
            let claim = key(Claim::NAME, node, claim)?;
            // If it was deleted later, that was on the word that the node was off.
            hold.releasing = self.claims.world_shows(&claim, hold.asked).is_ok() && self.claims.is_deleted(&claim);
        }
        if stay.claims.values().any(|hold| !hold.releasing) {
            let _ = self.volumes.world_shows(&self.volume_key(name)?, stay.declared);
        }
        Ok(())
    }

    /// Keeps a claim from being published again for a message whose hold has been released since.
    fn outdate(&self, superseded: &[Superseded]) -> Result<(), Fault> {
        for Superseded { node, claim, asked } in superseded {
            let claim = key(Claim::NAME, node, claim)?;
            if self.claims.stamp(&claim).is_some() {
                let _ = self.claims.world_shows(&claim, asked.successor());
            }
        }
        Ok(())
    }

    async fn tidy(&self, case: &Case<'_>, holds: Option<Holds>, tenancy: Tenancy) -> Result<Option<Notice>, Fault> {
        let (node, name) = (case.node, case.name.as_str());
        // A write, even of an empty record, proves that this view is the newest, and gives the fence.
        let mut holds = holds.unwrap_or_else(|| Holds::new(tenancy.volume.clone()));
        holds.calls += 1;
        self.holds.put(name, Some(&holds)).await?;
        let (fence, volume, stay) = (self.fence(name)?, short_hash(&tenancy.volume.id), tenancy.node.id.to_string());
        self.record(name, &holds).await?;
        let Err(failure) = self.caller.order(node, Order { fence, tenancy, task: None }).await else {
            return self.written_off.put(&stay, None).await.map(|()| None);
        };
        let message = format!("`{node}` cannot clear away an old mount: {}", failure.fault.message());
        Ok(Some(Notice { volume, warning: Warning::new(Reason::UnexplainedMount, message) }))
    }
}

//! Asks one node what it holds, and corrects the records or the node.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use pillion_schemas::{Fault, Reason, Warning};

use super::metadata::Metadata;
use super::warnings::VolumeWarning;
use super::{Controller, claim_key};
use crate::machine::{
    AttachmentView, Comparison, Corrections, FencedRequest, FirstReport, Superseded, VolumeRecord, VolumeReport,
};
use crate::paths::{belongs_to_volume, short_hash};
use crate::protocol::{Request, Survey};

/// One volume may hold up a node's sweep, and so its other volumes, for this long.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// There is a warning if the node cannot clear away what it should.
type Repaired = Result<Option<VolumeWarning>, Fault>;

struct SurveyedVolume<'a> {
    node: &'a str,
    survey: &'a Survey,
    name: String,
    report: Option<&'a VolumeReport>,
    /// The volume's record had this revision before the node was asked.
    revision: Option<u64>,
    /// The records know of every request with a fence in this range, unless they have been rewound.
    known: std::ops::RangeInclusive<u64>,
}

impl Controller {
    /// Returns the node's session.
    pub(super) async fn repair_node(&self, node: &str) -> Result<u64, Fault> {
        // The records come first, so that one which changes while the node answers is seen to have.
        let on_record = self.store.on_node(node);
        let (since, survey) = (self.metadata.since().await?, self.client.survey(node, self.prefix()?).await?);
        if survey.prefix.is_some() && self.prefix()?.is_none() {
            self.metadata
                .change(|metadata| metadata.volume_prefix = metadata.volume_prefix.take().or(survey.prefix.clone()))
                .await?;
        }
        let known = since..=self.nodes.known_up_to().max(since);
        let surveyed = |name: String, report| {
            let revision = on_record.get(&name).copied();
            SurveyedVolume { node, survey: &survey, name, report, revision, known: known.clone() }
        };
        let reports = survey.reports.iter();
        let mut volumes = Vec::from_iter(reports.map(|report| surveyed(self.name_for(node, report), Some(report))));
        let reported: BTreeSet<_> = volumes.iter().map(|volume| volume.name.clone()).collect();
        let unreported = on_record.keys().filter(|name| !reported.contains(*name));
        volumes.extend(unreported.map(|name| surveyed(name.clone(), None)));

        let last_fence = survey.reports.iter().map(|report| report.fence).fold(survey.last_fence, u64::max);
        let is_first = !self.nodes.has_reported(node);
        self.outrank(last_fence.max(since), is_first && last_fence > *known.end()).await?;
        if is_first {
            // This waits for any volume's lock, since no request goes to the node until its first report is on record.
            try_join_all(volumes.iter().map(|volume| self.repair_volume(volume, true))).await?;
        }
        self.nodes.note_report(node, &survey);
        if is_first {
            self.on_node.wake(node);
        }

        let repairs = volumes.iter().map(|volume| tokio::time::timeout(MAX_WAIT, self.repair_volume(volume, false)));
        let mut warnings = Vec::new();
        for repair in join_all(repairs).await.into_iter().flatten() {
            warnings.extend(repair?);
        }
        for path in &survey.strays {
            let message = format!("no claim explains the mount at {path} on `{node}`");
            let volume = path.clone();
            warnings.push(VolumeWarning { volume, warning: Warning::new(Reason::UnexplainedMount, message) });
        }
        for (volume, words) in &survey.abnormal {
            let warning = Warning::new(Reason::VolumeAbnormal, format!("on `{node}`: {words}"));
            warnings.push(VolumeWarning { volume: volume.clone(), warning });
        }
        self.post_warnings(node, warnings);
        Ok(survey.session)
    }

    /// No request that came from these records has a higher fence than this, and each later one has.
    pub(super) fn last_fence(&self) -> Result<u64, Fault> {
        Ok(self.store.last_revision().max(self.metadata.revision()) + self.metadata.get()?.fence_offset)
    }

    /// Returns the fence for a request that the volume's last checkpoint has announced.
    pub(super) fn fence(&self, name: &str) -> Result<u64, Fault> {
        let fence = self.store.revision(name) + self.metadata.get()?.fence_offset;
        self.last_request.fetch_max(fence, Ordering::Relaxed);
        Ok(fence)
    }

    /// Makes later requests outrank `fence`. After a rewind, the nodes that are silent may hold anything.
    async fn outrank(&self, fence: u64, is_rewound: bool) -> Result<(), Fault> {
        let lacking = fence.saturating_sub(self.last_fence()?);
        if lacking == 0 && !is_rewound {
            return Ok(());
        }
        if is_rewound {
            tracing::warn!("a node has had orders that the records lack; NATS has gone back in time");
        }
        let offset = self.metadata.get()?.fence_offset + lacking;
        let change = |metadata: &mut Metadata| {
            metadata.fence_offset = metadata.fence_offset.max(offset);
            let silent = metadata.roster.keys().filter(|node| is_rewound && !self.nodes.has_reported(node));
            metadata.awaited.extend(silent.cloned());
        };
        self.metadata.change(change).await
    }

    /// A record gets the name that the node knows, unless that has since been given to another volume.
    fn name_for(&self, node: &str, VolumeReport { view, .. }: &VolumeReport) -> String {
        let (name, id) = (view.name.as_str(), &view.volume.id);
        let spare = format!("lost-{}", short_hash(id));
        let record = |name| self.store.get(name).ok().flatten();
        let is_taken = record(name).is_some_and(|record| record.volume.id != *id && !record.nodes.is_empty());
        let is_there = record(&spare).is_some_and(|record| record.nodes.contains_key(node));
        if is_taken || is_there { spare } else { name.into() }
    }

    fn compare(&self, surveyed: &SurveyedVolume<'_>, record: Option<&VolumeRecord>, is_first: bool) -> Corrections {
        let SurveyedVolume { node, survey, report, .. } = *surveyed;
        let declared_off = &|claim: &str| self.declared_off(&claim_key(node, claim).ok()?);
        // That there is a record says all, even if it is damaged.
        let is_written_off = report
            .is_some_and(|report| !matches!(self.written_off.get(&report.view.attachment.id.to_string()), Ok(None)));
        let is_unattached = record.is_none_or(|record| !record.nodes.contains_key(node));
        // Another machine can come to answer under a name at any time, with what it had before the records began.
        let is_from_before = is_unattached && report.is_some_and(|report| report.fence < *surveyed.known.start());
        let id = report.map(|report| &report.view.volume.id).or(record.map(|record| &record.volume.id));
        let first = id.filter(|_| is_first || is_from_before).map(|id| FirstReport {
            is_unknown_to_records: report.is_some_and(|report| !surveyed.known.contains(&report.fence)),
            departed: survey.departed.get(&short_hash(id)).copied().filter(|_| report.is_none()),
            has_stray: survey.strays.iter().any(|path| belongs_to_volume(id, path)),
        });
        let is_current = surveyed.revision == Some(self.store.revision(&surveyed.name));
        let machine = &survey.machine;
        Comparison { node, machine, report, first, is_written_off, is_current, declared_off }.of(record)
    }

    /// A node's first report only changes the record, and is never answered with a request.
    async fn repair_volume(&self, surveyed: &SurveyedVolume<'_>, is_first: bool) -> Repaired {
        let (node, name) = (surveyed.node, surveyed.name.as_str());
        // A record that cannot be read holds up its own volume, and no other.
        let Ok(stored) = self.store.get(name) else { return Ok(None) };
        // There is nearly always nothing to correct, and then a slow call on this volume is no reason to wait.
        let corrections = self.compare(surveyed, stored.as_ref(), is_first);
        if let Some(report) = surveyed.report {
            // Another claim that is left on the node keeps the volume there by itself.
            let has_left = corrections
                .cleanup
                .as_ref()
                .is_some_and(|view| view.attachment.claims.is_empty() || view.attachment.written_off);
            self.nodes.note_leftover(node, &report.view.volume.id, has_left && report.is_mounted);
        }
        if let Some(mut record) = stored.filter(|_| is_first && !corrections.adopted) {
            // The record can have outlasted a rewind that the claim's message and status have not.
            self.mark_older_messages(node, name, &mut record)?;
        }
        if corrections.record.is_none() && (is_first || corrections.cleanup.is_none()) {
            return Ok(None);
        }
        let _lock = self.locks.lock(name).await;
        let stored = self.store.settled(name).await?;
        let Corrections { mut record, adopted, superseded, cleanup } =
            self.compare(surveyed, stored.as_ref(), is_first);
        if let Some(record) = &mut record {
            if adopted {
                tracing::warn!(volume = name, node, "the node holds a volume that the records had lost");
                self.metadata.change(|all| drop(all.adopted.insert(record.volume.id.clone(), name.into()))).await?;
                self.mark_older_messages(node, name, record)?;
            }
            self.mark_superseded(&superseded)?;
            self.save(name, record).await?;
            for (at, claim, hold) in record.all() {
                self.claims.wake(&claim_key(at, claim)?);
                if hold.releasing {
                    self.releases_found.notify_one();
                }
            }
        }
        match cleanup.filter(|_| !is_first) {
            Some(view) => self.clean_up(node, name, record.or(stored), view).await,
            None => Ok(None),
        }
    }

    /// Keeps a claim or a volume whose message is older than a node's hold from undoing it.
    fn mark_older_messages(&self, node: &str, name: &str, record: &mut VolumeRecord) -> Result<(), Fault> {
        let Some(attachment) = record.nodes.get_mut(node) else { return Ok(()) };
        for (claim, hold) in attachment.claims.iter_mut().filter(|(_, hold)| !hold.releasing) {
            let claim = claim_key(node, claim)?;
            // If the claim was deleted later, that was on the word that the node was off.
            hold.releasing =
                self.claims.world_shows(&claim, hold.claim_stamp).is_ok() && self.claims.is_deleted(&claim);
        }
        if attachment.claims.values().any(|hold| !hold.releasing) {
            let _ = self.volumes.world_shows(&self.volume_key(name)?, attachment.volume_stamp);
        }
        Ok(())
    }

    /// Keeps a claim from being published again for a message whose hold has been released since.
    fn mark_superseded(&self, superseded: &[Superseded]) -> Result<(), Fault> {
        for Superseded { node, claim, claim_stamp } in superseded {
            let claim = claim_key(node, claim)?;
            if self.claims.stamp(&claim).is_some() {
                let _ = self.claims.world_shows(&claim, claim_stamp.successor());
            }
        }
        Ok(())
    }

    async fn clean_up(&self, node: &str, name: &str, record: Option<VolumeRecord>, view: AttachmentView) -> Repaired {
        // A write, even of an empty record, proves that this view is the newest, and gives the fence.
        let mut record = record.unwrap_or_else(|| VolumeRecord::new(view.volume.clone()));
        record.calls += 1;
        self.store.put(name, Some(&record)).await?;
        let (volume, attachment) = (short_hash(&view.volume.id), view.attachment.id.to_string());
        let fence = self.fence(name)?;
        self.save(name, &record).await?;
        let volume_id = view.volume.id.clone();
        let request = Request::Act(FencedRequest { fence, view, operation: None }.into());
        let Err(failure) = self.client.execute(node, request).await else {
            self.nodes.note_leftover(node, &volume_id, false);
            return self.written_off.put(&attachment, None).await.map(|()| None);
        };
        let message = format!("`{node}` cannot clear away an old mount: {}", failure.fault.message());
        Ok(Some(VolumeWarning { volume, warning: Warning::new(Reason::UnexplainedMount, message) }))
    }
}

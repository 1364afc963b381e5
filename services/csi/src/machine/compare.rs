//! Compares what a node reports of one volume with the controller's record.

use serde::{Deserialize, Serialize};

use super::{AttachmentView, FirstReport, MachineId, Superseded, VolumeRecord, is_default};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct VolumeReport {
    /// The fence is that of the node's last request.
    pub(crate) fence: u64,
    #[serde(rename = "tenancy")]
    pub(crate) view: AttachmentView,
    /// These paths should be mounted, and are not.
    pub(crate) lost: Vec<String>,
    /// One of the view's paths has a mount, a link or a device.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_mounted: bool,
}

pub(crate) struct Comparison<'a> {
    pub(crate) node: &'a str,
    pub(crate) machine: &'a MachineId,
    pub(crate) report: Option<&'a VolumeReport>,
    /// This is given if the node's report outranks the record.
    pub(crate) first: Option<FirstReport>,
    /// A hold of the reported attachment was ended without the node, and so with no request that it would remember.
    pub(crate) is_written_off: bool,
    /// The record has not changed since before the node was asked.
    pub(crate) is_current: bool,
    /// Returns the generation at which a claim of the node says `node_is_off`, if it does.
    pub(crate) declared_off: &'a (dyn Fn(&str) -> Option<u64> + Sync),
}

#[derive(Default, PartialEq)]
pub(crate) struct Corrections {
    /// The record is here only if it has to change.
    pub(crate) record: Option<VolumeRecord>,
    /// The change brings back holds that the controller had lost.
    pub(crate) adopted: bool,
    pub(crate) superseded: Vec<Superseded>,
    /// The node has more than this view shows, and is to be told so.
    pub(crate) cleanup: Option<AttachmentView>,
}

impl Comparison<'_> {
    pub(crate) fn of(&self, stored: Option<&VolumeRecord>) -> Corrections {
        let (mut record, mut corrections) = (stored.cloned(), Corrections::default());
        if let Some(first) = self.first {
            // A report of what is over says only that the node has nothing of a later attachment.
            let report = if self.reports_what_is_over(stored) { None } else { self.report };
            corrections.adopted = self.merge(&mut record, report, first);
        }
        if let Some(VolumeReport { view, .. }) = self.report {
            corrections.cleanup = match record.as_ref().and_then(|record| record.nodes.get(self.node)) {
                Some(attachment) if attachment.id == view.attachment.id => (!view.leftovers(attachment).is_empty())
                    .then(|| AttachmentView { attachment: attachment.clone(), ..view.clone() }),
                _ => Some(view.clone().emptied()),
            };
        }
        let attachment = record.as_mut().and_then(|record| record.nodes.get_mut(self.node));
        match attachment {
            // The old machine keeps its hold, but a claim is not ready on one that has nothing mounted.
            Some(attachment) if !attachment.machine.is_same(self.machine) => {
                attachment.claims.values_mut().filter(|_| self.is_current).for_each(|hold| hold.publish.doubt_up());
            }
            Some(attachment) if attachment.machine.boot != self.machine.boot => {
                attachment.machine.boot.clone_from(&self.machine.boot);
                attachment.attach.doubt_up();
                attachment.stage.mark_unsure();
                attachment.is_idle = true;
                for (name, hold) in &mut attachment.claims {
                    hold.publish.mark_unsure();
                    hold.lapsed = (self.declared_off)(name).max(hold.lapsed);
                }
            }
            Some(attachment) if self.is_current || corrections.adopted => {
                // A node that has lost its state directory has a new id, by which it has to be known after a reboot. It
                // learns of the attachment again from the calls.
                attachment.machine.state_id = self.machine.state_id;
                let report = self.report.filter(|report| report.view.attachment.id == attachment.id);
                let is_lost = |path: &String| report.is_none_or(|report| report.lost.contains(path));
                if attachment.staging_path.as_ref().is_some_and(is_lost) {
                    attachment.stage.doubt_up();
                }
                for hold in attachment.claims.values_mut().filter(|hold| is_lost(&hold.target_path)) {
                    hold.publish.doubt_up();
                }
            }
            _ => {}
        }
        let mut record = record.filter(|record| Some(record) != stored);
        if let Some(record) = &mut record {
            record.end_idle_rivals();
            corrections.superseded = record.superseded(stored.unwrap_or(&VolumeRecord::new(record.volume.clone())));
        }
        Corrections { record, ..corrections }
    }

    /// An attachment goes on if only some of its holds were written off, and then the node may know more of it.
    fn reports_what_is_over(&self, stored: Option<&VolumeRecord>) -> bool {
        let ours = stored.and_then(|record| record.nodes.get(self.node));
        let goes_on = ours
            .zip(self.report)
            .is_some_and(|(ours, report)| ours.id == report.view.attachment.id && !ours.written_off);
        self.is_written_off && !goes_on
    }

    /// Returns whether the node has told of holds that the record lacked.
    fn merge(&self, record: &mut Option<VolumeRecord>, report: Option<&VolumeReport>, first: FirstReport) -> bool {
        let attachment = record.as_ref().and_then(|record| record.nodes.get(self.node));
        let is_its_own = attachment.is_none_or(|attachment| attachment.machine.is_same(self.machine));
        let Some(VolumeReport { view, .. }) = report else {
            if is_its_own && let Some(record) = record {
                record.merge_silence(self.node, first);
            }
            return false;
        };
        let mut merged = VolumeRecord::for_hold(record.as_ref(), &view.volume);
        let knew_more = merged.merge_report(self.node, &view.attachment, first);
        let unsettled = attachment.map(|attachment| attachment.attach).filter(|attach| attach.is_unsettled());
        if let Some(attachment) = merged.nodes.get_mut(self.node).filter(|_| knew_more) {
            // A node that was declared off may have a detach under way. With its mounts gone, that is safe to repeat.
            attachment.attach =
                unsettled.filter(|_| attachment.machine.boot != self.machine.boot).unwrap_or(attachment.attach);
            attachment.is_idle = false;
            // The node answers, so whatever says that it is off speaks of another time.
            attachment.claims.iter_mut().for_each(|(name, hold)| hold.lapsed = (self.declared_off)(name).or(Some(0)));
        }
        if knew_more || (is_its_own && record.as_ref().is_some_and(|record| !record.nodes.is_empty())) {
            *record = Some(merged);
        }
        knew_more
    }
}

//! A node's own record of one volume, and how the node decides whether to carry out a request.

use std::collections::BTreeSet;

use pillion_schemas::Name;
use serde::{Deserialize, Serialize};

use super::{Attachment, Call, Layer, Progress, VolumeSettings, is_default};

/// A node gets this copy of its attachment, with the volume that it belongs to, in each request.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct AttachmentView {
    /// The name is that of the `volume` resource.
    pub(crate) name: Name,
    pub(crate) volume: VolumeSettings,
    #[serde(rename = "node")]
    pub(crate) attachment: Attachment,
}

/// An operation is one call for one claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Operation {
    pub(crate) claim: String,
    pub(crate) call: Call,
    /// The call's layer stood here before the call.
    pub(crate) before: Progress,
    /// The claim says `assume_detached`, so the node goes on without the plugin's OK if it has to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_forced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FencedRequest {
    /// The fence comes from the revision of the checkpoint that announced the request.
    pub(crate) fence: u64,
    #[serde(rename = "tenancy")]
    pub(crate) view: AttachmentView,
    /// With no operation, the node only clears away what the view no longer has.
    #[serde(rename = "task")]
    pub(crate) operation: Option<Operation>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    /// A stale request may come at any time, so the highest fence is kept for good, or [compacted](Self::compact).
    pub(crate) fence: u64,
    /// The view is the last request's, with its outcome. The node reports it if the controller's record is lost.
    #[serde(rename = "tenancy")]
    pub(crate) view: Option<AttachmentView>,
    /// These paths were seen to have a mount at or below them. Not every plugin mounts.
    pub(crate) mounted: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Admission {
    Accept,
    /// The request is about an attachment that the node no longer has.
    Obsolete,
    /// The node has had a newer request.
    Stale,
    /// The node has had this very request and has been restarted since, or has had another with its fence.
    Repeated,
    /// After a reboot, nothing is mounted until the controller has seen the new boot.
    OtherBoot,
}

/// A leftover is a mount that the controller has given up, on someone's word that the node was off.
#[derive(Debug, PartialEq)]
pub(crate) struct Leftover {
    pub(crate) layer: Layer,
    pub(crate) path: String,
}

impl AttachmentView {
    pub(crate) fn emptied(mut self) -> Self {
        self.attachment.claims.clear();
        (self.attachment.stage, self.attachment.attach) = (Progress::Down, Progress::Down);
        self
    }

    /// Returns the paths that may be mounted, targets first.
    pub(crate) fn paths(&self) -> impl Iterator<Item = (Layer, &str, Progress)> {
        let targets =
            self.attachment.claims.values().map(|hold| (Layer::Publish, hold.target_path.as_str(), hold.publish));
        let staging = self.attachment.staging_path.as_deref().map(|path| (Layer::Stage, path, self.attachment.stage));
        targets.chain(staging).filter(|(_, _, progress)| *progress != Progress::Down)
    }

    /// Returns what this view has and `newer` has not, in the order in which to undo it.
    pub(crate) fn leftovers(&self, newer: &Attachment) -> Vec<Leftover> {
        let id_at = |attachment: &Attachment, path: &str| {
            let mut holds = attachment.claims.values();
            holds.find(|hold| hold.target_path == path && hold.publish != Progress::Down).map(|hold| hold.id)
        };
        let is_kept = |layer, path| match layer {
            _ if newer.id != self.attachment.id => false,
            Layer::Publish => id_at(newer, path) == id_at(&self.attachment, path),
            _ => newer.stage != Progress::Down,
        };
        let left = self.paths().filter(|(layer, path, _)| !is_kept(*layer, path));
        left.map(|(layer, path, _)| Leftover { layer, path: path.into() }).collect()
    }
}

impl NodeRecord {
    /// Picks the records that hold nothing, but for the newest `keep`, and one fence to stand for them all. That fence
    /// also refuses another volume's first request if it is older, and the controller then sends a new one.
    pub(crate) fn compact(records: impl Iterator<Item = (String, Self)>, keep: usize) -> Option<(u64, Vec<String>)> {
        let mut records = Vec::from_iter(records.filter(|(_, record)| record.view.is_none()));
        records.sort_by_key(|(_, record)| record.fence);
        records.truncate(records.len().saturating_sub(keep));
        Some((records.last()?.1.fence, records.into_iter().map(|(name, _)| name).collect()))
    }

    pub(crate) fn admit(&self, request: &FencedRequest, boot: &str) -> Admission {
        let attachment = &request.view.attachment;
        match &request.operation {
            Some(_) if attachment.machine.boot != boot => Admission::OtherBoot,
            _ if request.fence < self.fence => Admission::Stale,
            _ if request.fence == self.fence => Admission::Repeated,
            None if self.view.as_ref().is_none_or(|own| own.attachment.id != attachment.id) => Admission::Obsolete,
            _ => Admission::Accept,
        }
    }

    pub(crate) fn leftovers(&self, request: &FencedRequest) -> Vec<Leftover> {
        self.view.as_ref().map_or(Vec::new(), |own| own.leftovers(&request.view.attachment))
    }

    /// Puts the request on record, once the leftovers are gone and before its call is made.
    pub(crate) fn accept(&mut self, request: &FencedRequest) {
        self.fence = request.fence;
        self.view = Some(request.view.clone()).filter(|view| !view.attachment.claims.is_empty());
        self.mounted.retain(|path| request.view.paths().any(|(_, kept, _)| kept == path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compaction_takes_the_oldest_and_keeps_their_highest_fence() {
        let records = || {
            [7, 3, 9, 5].into_iter().map(|fence| (format!("s{fence}"), NodeRecord { fence, ..NodeRecord::default() }))
        };
        assert_eq!(NodeRecord::compact(records(), 2), Some((5, vec!["s3".into(), "s5".into()])));
        assert_eq!(NodeRecord::compact(records(), 4), None);
    }
}

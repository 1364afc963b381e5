//! The part of a volume's record that says what pillion has had the plugin make, and how far it has grown.

use std::collections::BTreeSet;

use pillion_schemas::kinds::Size;
use pillion_schemas::kinds::volume::{AttachmentMode, Create, Topology, VolumeSpec};
use serde::{Deserialize, Serialize};

use super::{Context, Direction, Effect, Progress, is_default};

/// An order is what a create asks for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) create: Create,
    pub(crate) attachment_mode: AttachmentMode,
}

impl Order {
    pub(crate) fn of(spec: &VolumeSpec) -> Option<Self> {
        Some(Self { create: spec.create.clone()?, attachment_mode: spec.attachment_mode })
    }

    /// Checks that the two differ in nothing but their capacity, which alone can change once a volume is made.
    pub(crate) fn is_alike(&self, other: &Self) -> bool {
        let (one, two) = (&self.create, &other.create);
        (&one.parameters, &one.topology, self.attachment_mode)
            == (&two.parameters, &two.topology, other.attachment_mode)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Provision {
    /// The plugin makes one volume for each name, however often it is asked.
    pub(crate) name: String,
    pub(crate) order: Order,
    /// A create takes this up, and a destroy takes it down.
    pub(crate) progress: Progress,
    pub(crate) made: Option<Made>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Made {
    pub(crate) id: String,
    pub(crate) context: Context,
    pub(crate) topology: Topology,
    /// The last create or expansion that was finished asked for this size.
    pub(crate) asked: Size,
    /// The plugin may have given it more.
    pub(crate) capacity: Size,
    pub(crate) expansion: Option<Expansion>,
    /// The plugin has been asked to grow the storage, and the file system is not known to have followed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_uneven: bool,
}

/// A kept volume's expansion stood here when its resource went. A create that finds the volume again gives the size of
/// the storage, and nothing in CSI tells that the file system is smaller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct UnfinishedGrowth {
    asked: Size,
    capacity: Size,
    on_nodes: Option<NodeExpansion>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Expansion {
    /// The plugin grows volumes only offline, so the call is made when the last claim has gone, and before the next.
    Offline,
    OnNodes(NodeExpansion),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NodeExpansion {
    pub(crate) asked: Size,
    /// The plugin's controller has grown the storage to this size, unless the plugin leaves that to the nodes too.
    pub(crate) storage: Option<Size>,
    pub(crate) done: BTreeSet<String>,
    pub(crate) has_failed: bool,
}

impl Provision {
    /// Returns what is left on record after a create that began at `before`. A refusal leaves nothing.
    pub(crate) fn after_create(self, before: Progress, outcome: Result<Made, Effect>) -> Option<Self> {
        let progress = before.after(Direction::Up, outcome.as_ref().err().copied());
        (progress != Progress::Down).then_some(Self { progress, made: outcome.ok(), ..self })
    }

    pub(crate) fn after_destroy(self, before: Progress, failure: Option<Effect>) -> Option<Self> {
        // A plugin must say OK for a volume that is gone, but some say NOT_FOUND.
        let progress = before.after(Direction::Down, failure.filter(|effect| *effect != Effect::NotFound));
        (progress != Progress::Down).then_some(Self { progress, ..self })
    }

    /// Returns the volume, unless it has yet to be made or a destroy may have touched it.
    pub(crate) fn usable(&self) -> Option<&Made> {
        self.made.as_ref().filter(|_| self.progress == Progress::Up)
    }
}

impl Made {
    pub(crate) fn on_nodes(&self) -> Option<&NodeExpansion> {
        match &self.expansion {
            Some(Expansion::OnNodes(expansion)) => Some(expansion),
            _ => None,
        }
    }

    pub(crate) fn unfinished_growth(&self) -> Option<UnfinishedGrowth> {
        let (asked, capacity) = (self.asked, self.capacity);
        self.is_uneven.then(|| UnfinishedGrowth { asked, capacity, on_nodes: self.on_nodes().cloned() })
    }

    /// Takes up an expansion where it was left, for a volume that a create has just found.
    pub(crate) fn resume(&mut self, UnfinishedGrowth { asked, capacity, on_nodes }: UnfinishedGrowth) {
        // The plugin may have done nothing, or it may be a new volume with the old id.
        if capacity < self.capacity {
            let on_nodes = on_nodes.filter(|it| it.size() <= self.capacity);
            self.expansion = on_nodes.map(|it| Expansion::on_nodes(it.asked, it.storage));
            (self.asked, self.capacity, self.is_uneven) = (asked, capacity, true);
        }
    }

    /// Returns the volume as it is once all of it has grown.
    pub(super) fn grown(&self, asked: Size, capacity: Size) -> Self {
        Self { asked, capacity, expansion: None, is_uneven: false, ..self.clone() }
    }

    pub(crate) fn storage(&self) -> Size {
        self.on_nodes().and_then(|expansion| expansion.storage).unwrap_or(self.capacity)
    }

    /// Returns the least `capacity` that may follow `current`. One that has not been reached can be taken back.
    pub(crate) fn least_after(&self, current: Size) -> Size {
        match self.on_nodes() {
            Some(NodeExpansion { asked, storage: Some(_), has_failed: false, .. }) => *asked,
            _ if current <= self.capacity => current,
            _ => self.asked,
        }
    }

    /// Records how the controller's expansion ended: with a size and whether nodes have a part too, or with a failure.
    pub(crate) fn after_expand(&mut self, asked: Size, outcome: Result<(Size, bool), Effect>) {
        match outcome {
            Ok((capacity, false)) => *self = self.grown(asked, capacity),
            Ok((storage, true)) => self.expansion = Some(Expansion::on_nodes(asked, Some(storage))),
            // The call may be under way, so the volume stays offline.
            Err(Effect::Unknown) => {}
            Err(_) => drop(self.expansion.take_if(|expansion| *expansion == Expansion::Offline)),
        }
    }

    pub(crate) fn after_expand_on(&mut self, node: &str, has_failed: bool) {
        if let Some(Expansion::OnNodes(expansion)) = &mut self.expansion {
            expansion.has_failed = has_failed;
            expansion.done.extend((!has_failed).then(|| node.into()));
        }
    }
}

impl NodeExpansion {
    pub(crate) fn size(&self) -> Size {
        self.storage.unwrap_or(self.asked)
    }
}

impl Expansion {
    pub(super) fn on_nodes(asked: Size, storage: Option<Size>) -> Self {
        Self::OnNodes(NodeExpansion { asked, storage, done: BTreeSet::new(), has_failed: false })
    }
}

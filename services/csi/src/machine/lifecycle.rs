//! Plans a volume's own next step: to make it, grow it or destroy it.

use std::fmt;

use pillion_schemas::kinds::Size;
use pillion_schemas::{Fault, Reason};

use super::provision::{Expansion, NodeExpansion};
use super::{Made, Order, Progress, Provision, VolumeRecord, in_use};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wish {
    /// The spec has `create`.
    Make(Order),
    /// The spec has `external_id`.
    Use,
    /// The resource is being deleted, and its data stays.
    Keep,
    /// The resource is being deleted with `on_delete: destroy`.
    Destroy(Order),
    /// The resource was deleted and has been applied again, which takes back a destroy that has not begun.
    TakeBack,
}

/// The plugin can grow a volume at these times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Growth {
    Never,
    Online,
    Offline,
    /// The plugin's controller has no part in it.
    OnNodes,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum VolumeStep {
    Create(Order),
    /// The plugin's controller grows the storage.
    Expand(Size),
    /// A node grows the file system, at the target of one of its claims.
    ExpandOn {
        node: String,
        claim: String,
    },
    /// The controller only records where an expansion stands.
    Note(Made),
    Destroy,
    /// The controller drops what it knows of the volume, and leaves the data.
    Forget,
}

impl fmt::Display for VolumeStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(order) => write!(f, "make a volume of {}", order.create.capacity),
            Self::Expand(size) => write!(f, "grow the volume to {size}"),
            Self::ExpandOn { node, .. } => write!(f, "grow the volume on `{node}`"),
            Self::Note(_) => f.write_str("note where the expansion stands"),
            Self::Destroy => f.write_str("destroy the volume and its data"),
            Self::Forget => f.write_str("forget the volume, and leave its data"),
        }
    }
}

/// Returns `None` when there is nothing left to do. `growth` matters only if the order is larger than the volume.
pub(crate) fn plan_volume(
    wish: &Wish,
    record: Option<&VolumeRecord>,
    growth: Growth,
) -> Result<Option<VolumeStep>, Fault> {
    let provision = record.and_then(|record| record.provision.as_ref());
    let check_free = || record.and_then(|record| in_use(record.all())).map_or(Ok(()), Err);
    let is_half_destroyed = provision.is_some_and(|it| it.made.is_some() && it.usable().is_none());
    Ok(match (wish, provision) {
        (Wish::Make(_) | Wish::TakeBack, _) if is_half_destroyed => check_free().map(|()| Some(VolumeStep::Destroy))?,
        (Wish::Make(order), _) => match record.zip(provision.and_then(Provision::usable)) {
            Some((record, made)) if provision.is_some_and(|it| it.order.is_alike(order)) => {
                plan_growth(order.create.capacity, made, record, growth)?
            }
            Some(_) => {
                let message = "the volume was made with other `parameters`, `topology` or `attachment_mode`";
                let hint = "Apply it as it was. For a new volume, use another name";
                return Err(Fault::stalled(Reason::Conflict, message).with_hint(hint));
            }
            None => Some(create(order, provision)),
        },
        (Wish::Use, _) => provision.map(|_| VolumeStep::Forget),
        (Wish::TakeBack, Some(_)) => None,
        (Wish::Destroy(order), Some(provision)) => {
            check_free()?;
            // Only the answer to a create gives the id to destroy.
            Some(if provision.made.is_some() { VolumeStep::Destroy } else { create(order, Some(provision)) })
        }
        (Wish::Keep | Wish::TakeBack | Wish::Destroy(_), _) => {
            check_free().map(|()| record.map(|_| VolumeStep::Forget))?
        }
    })
}

/// A create that may be under way is repeated as it was, since the plugin would refuse another size for its name.
fn create(order: &Order, provision: Option<&Provision>) -> VolumeStep {
    let under_way = provision.filter(|provision| provision.progress == Progress::Raising);
    VolumeStep::Create(under_way.map_or(order, |provision| &provision.order).clone())
}

fn plan_growth(wanted: Size, made: &Made, record: &VolumeRecord, growth: Growth) -> Result<Option<VolumeStep>, Fault> {
    let note = |expansion| {
        (made.expansion != expansion).then(|| VolumeStep::Note(Made { expansion: expansion.clone(), ..made.clone() }))
    };
    if wanted <= made.capacity {
        return Ok(note(None));
    }
    if let Some(expansion) = made.on_nodes().filter(|it| wanted <= it.size()) {
        return plan_node_growth(made, expansion, record);
    }
    match growth {
        Growth::Never => {
            let hint = format!("Set `capacity` back to {}", made.asked);
            Err(Fault::stalled(Reason::PluginUnable, "the plugin cannot grow volumes").with_hint(hint))
        }
        Growth::Online => Ok(Some(VolumeStep::Expand(wanted))),
        Growth::OnNodes => Ok(note(Some(Expansion::on_nodes(wanted, None)))),
        Growth::Offline => match (note(Some(Expansion::Offline)), in_use(record.all())) {
            (Some(note), _) => Ok(Some(note)),
            (None, Some(held)) => Err(held.with_prefix("the plugin grows a volume only while no node has it")),
            (None, None) => Ok(Some(VolumeStep::Expand(wanted))),
        },
    }
}

/// Every node that has the volume published grows it. If none has, the next one to publish it does.
fn plan_node_growth(
    made: &Made,
    expansion: &NodeExpansion,
    record: &VolumeRecord,
) -> Result<Option<VolumeStep>, Fault> {
    if let Some(step) = record.nodes.keys().find_map(|node| record.expansion_due_on(node)) {
        return Ok(Some(step));
    }
    if !expansion.done.is_empty() {
        return Ok(Some(VolumeStep::Note(made.grown(expansion.asked, expansion.size()))));
    }
    match expansion.storage {
        Some(_) => Ok(None),
        None => Err(Fault::awaited(Reason::ExpansionPending, "the plugin grows a volume only while it is published")),
    }
}

impl VolumeRecord {
    pub(crate) fn made(&self) -> Option<&Made> {
        self.provision.as_ref()?.made.as_ref()
    }

    pub(crate) fn made_mut(&mut self) -> Option<&mut Made> {
        self.provision.as_mut()?.made.as_mut()
    }

    /// Returns the step, if the node has the volume published and has yet to do its part of an expansion.
    pub(crate) fn expansion_due_on(&self, node: &str) -> Option<VolumeStep> {
        let made = self.made().filter(|made| made.id == self.volume.id)?;
        made.on_nodes().filter(|expansion| !expansion.done.contains(node))?;
        let holds = self.nodes.get(node)?.claims.iter();
        let mut published = holds.filter(|(_, hold)| hold.publish == Progress::Up && !hold.releasing);
        // A file system cannot be grown through a read-only mount.
        let (claim, _) = published.find(|(_, hold)| !hold.read_only)?;
        Some(VolumeStep::ExpandOn { node: node.into(), claim: claim.clone() })
    }

    /// Returns why no claim may take a hold just now, for the sake of the volume's own next step.
    pub(crate) fn busy_with(&self) -> Option<&'static str> {
        match self.provision.as_ref()?.usable() {
            None => self.made().map(|_| "the volume is being destroyed"),
            Some(made) if self.nodes.is_empty() && made.expansion == Some(Expansion::Offline) => {
                Some("the volume is being grown, which the plugin does only while no node has it")
            }
            Some(_) => None,
        }
    }

    /// Records a create before it is made, and returns where it starts from. A volume keeps the name that it was first
    /// asked for under.
    pub(crate) fn begin_create(&mut self, name: String, order: Order) -> Progress {
        let (name, before) = self.provision.take().map_or((name, Progress::Down), |it| (it.name, it.progress));
        self.provision = Some(Provision { name, order, progress: Progress::Raising, made: None });
        self.calls += 1;
        before
    }

    pub(crate) fn begin_destroy(&mut self) -> Option<Progress> {
        self.calls += 1;
        Some(std::mem::replace(&mut self.provision.as_mut()?.progress, Progress::Lowering))
    }

    pub(crate) fn forget(&mut self) {
        (self.provision, self.overrides) = (None, Vec::new());
    }
}

//! The model's plugin. It refuses nothing, and notes what a careful caller would never have asked for.

use std::collections::{BTreeMap, BTreeSet};

use pillion_schemas::kinds::Size;

use super::world::Violation;
use crate::machine::{Call, Direction, Effect, Layer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Method {
    Create,
    Expand,
    NodeExpand,
    Destroy,
    OnNode(Call),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Request {
    pub(super) method: Method,
    /// A volume's id is the name that it was made under.
    pub(super) volume: String,
    pub(super) node: usize,
    pub(super) size: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fate {
    Works,
    /// It does nothing, and fails like this.
    Fails(Effect),
    /// It acts, and answers with an error.
    ActsAndFails,
    /// It gets no answer, and lands at any later time.
    LandsLate,
    /// It does nothing, and says OK. Only an unmount can be caught at that.
    Lies,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Volume {
    pub(super) size: Size,
    /// The file system has been grown to this size.
    pub(super) usable: Size,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Plugin {
    pub(super) volumes: BTreeMap<String, Volume>,
    /// These layers are up, each on its node.
    pub(super) up: BTreeSet<(usize, Layer)>,
    pub(super) pending: BTreeSet<Request>,
    /// Every call of this method, or of any, has this fate.
    pub(super) broken: Option<(Option<Method>, Fate)>,
    pub(super) violation: Option<Violation>,
}

impl Plugin {
    pub(super) fn is_mounted(&self, node: usize) -> bool {
        self.up.iter().any(|(at, layer)| *at == node && *layer != Layer::Attach)
    }

    pub(super) fn note(&mut self, violation: Violation, is_so: bool) {
        self.violation = self.violation.or(is_so.then_some(violation));
    }

    /// Returns how the call fails, if it does.
    pub(super) fn call(&mut self, request: Request, fate: Fate) -> Option<Effect> {
        let fate = self
            .broken
            .filter(|(method, _)| method.is_none_or(|method| method == request.method))
            .map_or(fate, |(_, fate)| fate);
        if self.pending.contains(&request) {
            return Some(Effect::Unknown);
        }
        match fate {
            Fate::Works => self.land(&request),
            Fate::Fails(effect) => Some(effect),
            Fate::ActsAndFails => self.land(&request).or(Some(Effect::Partial)),
            Fate::LandsLate => self.pending.insert(request).then_some(Effect::Unknown),
            Fate::Lies => None,
        }
    }

    pub(super) fn land(&mut self, request: &Request) -> Option<Effect> {
        self.pending.remove(request);
        let Request { method, volume: id, node, size } = request.clone();
        match (method, self.volumes.get_mut(&id)) {
            (Method::Create, None) => drop(self.volumes.insert(id, Volume { size, usable: size })),
            (Method::Create, Some(volume)) => return (volume.size < size).then_some(Effect::Partial),
            (Method::Destroy, _) => drop(self.volumes.remove(&id)),
            (Method::OnNode(Call { layer, direction: Direction::Down }), _) => drop(self.up.remove(&(node, layer))),
            (_, None) => return Some(Effect::NotFound),
            (Method::Expand, Some(volume)) => volume.size = volume.size.max(size),
            (Method::NodeExpand, Some(volume)) => volume.usable = volume.size,
            (Method::OnNode(Call { layer, .. }), Some(_)) => drop(self.up.insert((node, layer))),
        }
        None
    }
}

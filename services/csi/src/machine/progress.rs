//! Tracks how far each of a volume's three layers (attach, stage and publish) has come.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Progress {
    Down,
    /// A call to go up may be under way, or may yet land.
    Raising,
    Up,
    /// A call to go down may be under way, or may yet land.
    Lowering,
    /// No call is under way, and the layer may be up or down.
    Unsure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Layer {
    Attach,
    Stage,
    Publish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Direction {
    Up,
    Down,
}

/// A call is one of the six that change a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) layer: Layer,
    pub(crate) direction: Direction,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [up, down] = match self.layer {
            Layer::Attach => ["attach", "detach"],
            Layer::Stage => ["stage", "unstage"],
            Layer::Publish => ["publish", "unpublish"],
        };
        f.write_str(if self.direction == Direction::Up { up } else { down })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Effect {
    /// The plugin never got the call.
    NotSent,
    /// The plugin turned the call down, and did nothing.
    Refused,
    /// The plugin answered NOT_FOUND. After a detach, that still does not prove the volume free.
    NotFound,
    /// The plugin has answered with an error, and may have done part.
    Partial,
    /// The plugin may have acted, or may yet.
    Unknown,
}

impl Effect {
    pub(crate) fn is_an_answer(self) -> bool {
        !matches!(self, Self::NotSent | Self::Unknown)
    }
}

impl Progress {
    /// Returns the call to make on the way to `goal`. A call that timed out can land after its opposite, so it is sent
    /// again until the plugin itself answers, and only then undone.
    pub(super) fn next_call(self, goal: Direction) -> Option<Direction> {
        match (self, goal) {
            (Self::Raising, _) => Some(Direction::Up),
            (Self::Lowering, _) => Some(Direction::Down),
            (Self::Up, Direction::Up) | (Self::Down, Direction::Down) => None,
            _ => Some(goal),
        }
    }

    pub(super) fn during(call: Direction) -> Self {
        if call == Direction::Up { Self::Raising } else { Self::Lowering }
    }

    /// Returns where a call that started from `self` has led.
    pub(super) fn after(self, call: Direction, failure: Option<Effect>) -> Self {
        match failure {
            None if call == Direction::Up => Self::Up,
            None => Self::Down,
            Some(Effect::NotSent) => self,
            Some(Effect::Refused | Effect::NotFound) if !self.is_unsettled() => self,
            Some(Effect::Refused | Effect::NotFound | Effect::Partial) if self.is_unsettled() => Self::Unsure,
            // An INTERNAL may stand for a timeout behind the plugin, so only the answer to a repeat settles it.
            Some(_) => Self::during(call),
        }
    }

    pub(crate) fn is_unsettled(self) -> bool {
        matches!(self, Self::Raising | Self::Lowering)
    }

    /// Doubting that a layer is still up is always safe, since it only has a call made again.
    pub(super) fn doubt_up(&mut self) {
        if *self == Self::Up {
            *self = Self::Unsure;
        }
    }

    /// No call is under way any more, and what was up may be down. After a reboot, the plugin may still remember its
    /// mounts.
    pub(super) fn mark_unsure(&mut self) {
        if *self != Self::Down {
            *self = Self::Unsure;
        }
    }
}

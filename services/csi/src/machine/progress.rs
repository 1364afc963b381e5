//! How far one of a volume's three layers has come.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::calls::Effect;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Progress {
    Down,
    /// A call to go up may be under way, or may yet land.
    Raising,
    Up,
    /// A call to go down may be under way, or may yet land.
    Lowering,
    /// No call is under way, and it may be up or down.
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

/// One of the six calls that change a volume.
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

impl Progress {
    /// The call to make on the way to `goal`, if any.
    ///
    /// A call that timed out can land after its opposite. So it is sent again until the plugin
    /// itself answers, and only then undone.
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

    /// Where a call that started from `self` has led.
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

    /// It may no longer be up. Doubting is always safe: it only has a call made again.
    pub(super) fn doubt(&mut self) {
        if *self == Self::Up {
            *self = Self::Unsure;
        }
    }

    /// No call is under way any more, and what was up may be down. A reboot does that, though the plugin may remember its mounts.
    pub(super) fn lose_track(&mut self) {
        if *self != Self::Down {
            *self = Self::Unsure;
        }
    }
}

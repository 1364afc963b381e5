//! The order in which entries are written and deleted, across resources. Nothing here does I/O.
//!
//! The [`Graph`] has the [`Facts`] of each entry as it is and as it is declared. `rules` says what one change would
//! break, and `access` whether it would let traffic through that neither the present nor the declared state allows.
//! [`next`] tells a resource whether to go on or to wait. When all wait for each other, [`stage`] finds steps that set
//! some entries aside for a moment.

mod access;
mod aside;
mod chain;
pub(crate) mod facts;
mod graph;
mod next;
mod problem;
pub(crate) mod rules;
mod stage;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use facts::Facts;
pub(crate) use graph::{Graph, Progress, Wish};
pub(crate) use next::{Decision, Verdict, Wait, next};
pub(crate) use problem::{Cause, Problem};
pub(crate) use stage::{Move, Obstacle, Texts, stage};
pub(crate) use view::View;

//! One volume's state machine, on both sides of the bus. No I/O.

mod holds;
mod merge;
#[cfg(test)]
mod model;
mod plan;
mod progress;
mod review;
mod site;

pub(crate) use holds::{Hold, Holds, Machine, OnNode, Terms};
pub(crate) use merge::{FirstWord, Superseded};
pub(crate) use plan::{Next, Step, Wish, in_use, plan};
pub(crate) use progress::{Call, Direction, Layer, Progress};
pub(crate) use review::{Findings, Report, Review};
pub(crate) use site::{Admission, Leftover, Order, Site, Task, Tenancy};

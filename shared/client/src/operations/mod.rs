//! The rules of the commands that change or export resources: what to publish, and when to refuse.

pub mod apply;
pub mod delete;
pub mod destruction;
pub mod export;
pub mod gc;
pub mod node;
mod prune;
pub mod volume;

//! The rules of the commands that change or export resources: what to publish, and when to refuse.

pub mod apply;
pub mod delete;
pub mod destruction;
pub mod export;
pub mod gc;
pub mod node;
mod owners;
mod prune;
pub mod rollback;
pub mod volume;

//! The groups of flags that several commands share.

mod confirm;
mod files;
mod sending;

pub(crate) use confirm::{Confirm, DryRun};
pub(crate) use files::{FileOptions, Files};
pub(crate) use sending::Sending;

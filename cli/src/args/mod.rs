//! The groups of flags that several commands share.

mod confirm;
mod files;
mod origin;
mod sending;

pub(crate) use confirm::{Confirm, DryRun};
pub(crate) use files::{FileOptions, Files};
pub(crate) use origin::{ConsulSource, Origin, explained};
pub(crate) use sending::Sending;

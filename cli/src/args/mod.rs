//! The groups of flags that several commands share.

mod confirm;
mod entry_files;
mod files;
mod sending;

pub(crate) use confirm::{Confirm, DryRun};
pub(crate) use files::{Declared, FileOptions, Files};
pub(crate) use sending::Sending;

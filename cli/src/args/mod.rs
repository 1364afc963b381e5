//! The groups of flags that several commands share.

mod confirm;
mod files;
mod origin;
mod resource;
mod roles;
mod sending;

pub(crate) use confirm::{Confirm, DryRun};
pub(crate) use files::{FileOptions, Files};
pub(crate) use origin::{ConsulSource, Origin, explained};
pub(crate) use resource::Resource;
pub(crate) use roles::{Role, Roles};
pub(crate) use sending::Sending;

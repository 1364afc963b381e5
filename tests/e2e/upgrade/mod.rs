//! Upgrades from earlier releases: from what they stored, in `tests/fixtures`, and from their running programs.

mod archive;
mod fixtures;
mod installation;
mod live;
mod scene;
mod stores;

use std::path::PathBuf;

/// An earlier release's `pillion` command.
fn old_program() -> PathBuf {
    std::env::var_os("PILLION_OLD_PROGRAM").expect("run this with `just fixtures` or `just upgrade`").into()
}

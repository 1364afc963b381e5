//! Deals with what lies at a target or a staging path that has no mount.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::{fs, io};

use pillion_sys::files;

/// A plugin that publishes without a mount makes a link or a device. What is written to anything else stays on the
/// node's own disk.
pub(super) fn leads_elsewhere(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_symlink() || found.file_type().is_block_device())
}

/// Moves what was written to a bare target into a new directory in `rescued`, since some plugins delete a target with
/// all that is in it. The target itself stays: the plugin may have a mount there that only it sees.
pub(super) fn rescue(target: &Path, rescued: &Path) -> io::Result<()> {
    if !target.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    let name = target.file_name().unwrap_or_default().display();
    let place = rescued.join(format!("{name}-{:08x}", fastrand::u32(..)));
    for entry in fs::read_dir(target)?.collect::<io::Result<Vec<_>>>()? {
        fs::create_dir_all(&place)?;
        fs::rename(entry.path(), place.join(entry.file_name()))?;
    }
    if place.exists() {
        tracing::warn!(from = %target.display(), to = %place.display(), "moved files that were written while nothing was mounted");
    }
    Ok(())
}

/// Files that were written while nothing was mounted are someone's data, and stay.
pub(super) fn remove_if_empty(path: &Path) -> io::Result<()> {
    match fs::remove_dir(path) {
        Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory) => {
            tracing::warn!(path = %path.display(), "leaving what is not an empty directory");
            Ok(())
        }
        removed => files::ignore_missing(removed),
    }
}

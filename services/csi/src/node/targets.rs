//! Looks at what lies at a target or a staging path, and clears it away.

use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use pillion_sys::{files, mounts};
use rustix::fs::{StatVfsMountFlags, major, minor, statvfs};
use rustix::mount::{UnmountFlags, unmount};

/// A plugin that publishes without a mount makes a link or a device. What is written to anything else stays on the
/// node's own disk.
pub(super) fn leads_elsewhere(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_symlink() || found.file_type().is_block_device())
}

/// A read-only mount of a device still lets writes through, so there it is the device that counts.
pub(super) fn is_read_only(target: &Path) -> io::Result<bool> {
    let found = target.metadata()?;
    if found.file_type().is_block_device() {
        let flag = format!("/sys/dev/block/{}:{}/ro", major(found.rdev()), minor(found.rdev()));
        return Ok(fs::read_to_string(flag)?.trim() == "1");
    }
    Ok(statvfs(target)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Does the plugin's work in its place. The unmount is not lazy, so it fails while anything has the volume open.
pub(super) fn withdraw(path: &Path) -> io::Result<()> {
    if mounts::table()?.iter().any(|mount| mount.is_slave && mount.point.starts_with(path)) {
        return Err(io::Error::other("this service has only a copy of the mount, so unmount it on the host"));
    }
    for point in mounts::under(path)?.iter().rev() {
        // Where mounts propagate, one can go along with another.
        if mounts::is_point(point)? {
            unmount(point, UnmountFlags::NOFOLLOW)?;
        }
    }
    if leads_elsewhere(path) { fs::remove_file(path) } else { Ok(()) }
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
    // A device is mounted on an empty file.
    if path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == 0) {
        return fs::remove_file(path);
    }
    match fs::remove_dir(path) {
        Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory) => {
            tracing::warn!(path = %path.display(), "leaving what is not an empty directory");
            Ok(())
        }
        removed => files::ignore_missing(removed),
    }
}

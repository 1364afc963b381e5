//! Does the node's work: stages and publishes volumes, with bind mounts or with links.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use pillion_csi_spec::Mode;
use pillion_sys::files::ignore_missing;
use pillion_sys::mounts;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tonic::Status;

use crate::volumes::{Changed, Volumes, internal};

/// Where links are used, a link with this name in the staging directory stands for the mount.
const STAGED_LINK: &str = "volume";

fn check_path(path: &Path) -> Result<(), Status> {
    if path.is_absolute() { Ok(()) } else { Err(Status::invalid_argument("paths must be absolute")) }
}

impl Volumes {
    pub(crate) fn stage(&self, volume: &str, node: &str, staging: &Path) -> Changed {
        check_path(staging)?;
        if !self.attachment(volume, node)?.exists() {
            return Err(Status::failed_precondition("the volume is not attached to this node"));
        }
        self.expose(&self.existing(volume)?, &self.staged_at(staging))
    }

    pub(crate) fn unstage(&self, staging: &Path) -> Changed {
        self.withdraw(&self.staged_at(staging))
    }

    pub(crate) fn publish(&self, volume: &str, mode: Mode, [staging, target]: [&Path; 2], read_only: bool) -> Changed {
        check_path(target)?;
        let source = self.staged_at(staging);
        if !self.is_exposed(&source)? {
            return Err(Status::failed_precondition("the volume is not staged"));
        }
        if mode == Mode::SingleNodeSingleWriter {
            self.keep_to_one_target(volume, target)?;
        }
        let changed = self.expose(&source, target)?;
        // A mount that was there is made read-only too, since a kill may have come between the two calls.
        if read_only && self.mounts {
            mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "").map_err(internal)?;
        }
        Ok(changed)
    }

    pub(crate) fn unpublish(&self, target: &Path) -> Changed {
        let changed = self.withdraw(target)?;
        ignore_missing(fs::remove_dir(target)).map(|()| changed).map_err(internal)
    }

    /// A note names the volume's last target, which counts for as long as it is there.
    fn keep_to_one_target(&self, volume: &str, target: &Path) -> Result<(), Status> {
        let note = self.place("targets", volume)?;
        if let Ok(other) = note.read_link()
            && other != target
            && self.is_exposed(&other)?
        {
            return Err(Status::failed_precondition(format!("the volume is published at {}", other.display())));
        }
        ignore_missing(fs::remove_file(&note)).and_then(|()| symlink(target, note)).map_err(internal)
    }

    fn staged_at(&self, staging: &Path) -> PathBuf {
        if self.mounts { staging.into() } else { staging.join(STAGED_LINK) }
    }

    fn is_exposed(&self, path: &Path) -> Result<bool, Status> {
        check_path(path)?;
        Ok(path.is_symlink() || mounts::is_point(path).map_err(internal)?)
    }

    fn expose(&self, source: &Path, path: &Path) -> Changed {
        if self.is_exposed(path)? {
            return Ok(false);
        }
        let made = match self.mounts {
            true => fs::create_dir_all(path).and_then(|()| Ok(mount_bind(source, path)?)),
            false => symlink(source, path),
        };
        made.map(|()| true).map_err(internal)
    }

    fn withdraw(&self, path: &Path) -> Changed {
        match self.is_exposed(path)? {
            false => Ok(false),
            true if path.is_symlink() => fs::remove_file(path).map(|()| true).map_err(internal),
            true => unmount(path, UnmountFlags::NOFOLLOW).map(|()| true).map_err(internal),
        }
    }
}

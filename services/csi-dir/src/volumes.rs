//! Does the plugin's work. All its state is on disk or in the mount table, so it can be killed at any time.
//!
//! Each operation says whether it changed anything. Calls out of order are refused, as a strict plugin would refuse
//! them, so that tests notice.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use pillion_csi_spec::Mode;
use pillion_sys::files::ignore_missing;
use pillion_sys::mounts;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tonic::Status;

pub(crate) type Changed = Result<bool, Status>;

/// Where links are used, a link with this name in the staging directory stands for the mount.
const STAGED_LINK: &str = "volume";

pub(crate) struct Volumes {
    root: PathBuf,
    pub(crate) mounts: bool,
}

fn internal(error: impl Into<io::Error>) -> Status {
    Status::internal(error.into().to_string())
}

/// Ids become file names.
fn check_id(id: &str) -> Result<&str, Status> {
    let plain = id.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
    let rule = "an id must be letters, digits, `.`, `_` and `-`, with no leading dot";
    if plain && !id.is_empty() && !id.starts_with('.') { Ok(id) } else { Err(Status::invalid_argument(rule)) }
}

impl Volumes {
    pub(crate) fn open(root: &Path, links: bool) -> io::Result<Self> {
        fs::create_dir_all(root.join("probe"))?;
        let mut volumes = Self { root: root.canonicalize()?, mounts: false };
        // Being root is not enough: a container's root may lack the right.
        let (_lock, probe) = (volumes.lock()?, volumes.root.join("probe"));
        volumes.mounts = !links && mount_bind(&probe, &probe).is_ok();
        mounts::detach_all(&probe)?;
        Ok(volumes)
    }

    /// The lock allows one call at a time, across all processes that share the directory.
    pub(crate) fn lock(&self) -> io::Result<File> {
        let file = File::create(self.root.join("lock"))?;
        file.lock().map(|()| file)
    }

    fn data(&self, volume: &str) -> Result<PathBuf, Status> {
        Ok(self.root.join("volumes").join(check_id(volume)?))
    }

    fn attachment(&self, volume: &str, node: &str) -> Result<PathBuf, Status> {
        Ok(self.root.join("attached").join(check_id(volume)?).join(check_id(node)?))
    }

    pub(crate) fn attach(&self, volume: &str, node: &str, mode: Mode) -> Changed {
        let mark = self.attachment(volume, node)?;
        if mark.exists() {
            return Ok(false);
        }
        let marks = mark.parent().unwrap_or(&self.root);
        fs::create_dir_all(marks).map_err(internal)?;
        fs::create_dir_all(self.data(volume)?).map_err(internal)?;
        let shared = [Mode::MultiNodeReaderOnly, Mode::MultiNodeSingleWriter, Mode::MultiNodeMultiWriter];
        let other = fs::read_dir(marks).map_err(internal)?.flatten().next().map(|entry| entry.file_name());
        if let Some(other) = other
            && !shared.contains(&mode)
        {
            return Err(Status::failed_precondition(format!("the volume is attached to {}", other.display())));
        }
        File::create(mark).map(|_| true).map_err(internal)
    }

    pub(crate) fn detach(&self, volume: &str, node: &str) -> Changed {
        let mark = self.attachment(volume, node)?;
        let attached = mark.exists();
        ignore_missing(fs::remove_file(mark)).map(|()| attached).map_err(internal)
    }

    pub(crate) fn stage(&self, volume: &str, node: &str, staging: &Path) -> Changed {
        if !self.attachment(volume, node)?.exists() {
            return Err(Status::failed_precondition("the volume is not attached to this node"));
        }
        self.expose(&self.data(volume)?, &self.staged_at(staging))
    }

    pub(crate) fn unstage(&self, staging: &Path) -> Changed {
        self.withdraw(&self.staged_at(staging))
    }

    pub(crate) fn publish(&self, staging: &Path, target: &Path, read_only: bool) -> Changed {
        let source = self.staged_at(staging);
        if !self.is_exposed(&source)? {
            return Err(Status::failed_precondition("the volume is not staged"));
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

    fn staged_at(&self, staging: &Path) -> PathBuf {
        if self.mounts { staging.into() } else { staging.join(STAGED_LINK) }
    }

    fn is_exposed(&self, path: &Path) -> Result<bool, Status> {
        if !path.is_absolute() {
            return Err(Status::invalid_argument("paths must be absolute"));
        }
        Ok(path.is_symlink() || mounts::under(path).map_err(internal)?.iter().any(|point| point == path))
    }

    fn expose(&self, source: &Path, path: &Path) -> Changed {
        if self.is_exposed(path)? {
            return Ok(false);
        }
        let made = match self.mounts {
            true => fs::create_dir_all(path).and_then(|()| Ok(mount_bind(source, path)?)),
            false => std::os::unix::fs::symlink(source, path),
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

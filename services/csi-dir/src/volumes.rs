//! Does the controller's work. All the plugin's state is on disk or in the mount table, so it can be killed at any time.
//!
//! Each operation says whether it changed anything. Calls out of order are refused, as a strict plugin would refuse
//! them, so that tests notice.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use pillion_csi_spec::{Capacity, Mode};
use pillion_sys::files::{self, ignore_missing};
use pillion_sys::mounts;
use rustix::mount::mount_bind;
use tonic::Status;

pub(crate) type Changed = Result<bool, Status>;

pub(crate) struct Volumes {
    root: PathBuf,
    pub(crate) mounts: bool,
    is_strict: bool,
}

pub(crate) fn internal(error: impl Into<io::Error>) -> Status {
    Status::internal(error.into().to_string())
}

/// Ids become file names.
pub(crate) fn check_id(id: &str) -> Result<&str, Status> {
    let plain = id.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
    let rule = "an id must be 1 to 255 letters, digits, `.`, `_` and `-`, with no leading dot";
    if plain && (1..=255).contains(&id.len()) && !id.starts_with('.') {
        Ok(id)
    } else {
        Err(Status::invalid_argument(rule))
    }
}

/// A name may be any text, and is the volume's id where it can be.
pub(crate) fn id_for(name: &str) -> String {
    if name.is_empty() || check_id(name).is_ok() { name.into() } else { pillion_sys::sha256(name.as_bytes()) }
}

impl Volumes {
    pub(crate) fn open(root: &Path, links: bool, is_strict: bool) -> io::Result<Self> {
        for area in ["probe", "volumes", "sizes", "targets", "nodes"] {
            fs::create_dir_all(root.join(area))?;
        }
        let mut volumes = Self { root: root.canonicalize()?, mounts: false, is_strict };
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

    /// Makes this node known to the other processes that share the directory.
    pub(crate) fn register(self, node: &str) -> io::Result<Self> {
        let mark =
            self.place("nodes", node).map_err(|status| io::Error::other(format!("--node-id: {}", status.message())))?;
        File::create(mark).map(|_| self)
    }

    pub(crate) fn place(&self, area: &str, id: &str) -> Result<PathBuf, Status> {
        Ok(self.root.join(area).join(check_id(id)?))
    }

    /// Returns the volume's directory. Unless the plugin is strict, a volume that nobody has made counts as there.
    pub(crate) fn existing(&self, volume: &str) -> Result<PathBuf, Status> {
        let data = self.place("volumes", volume)?;
        let is_expected = self.is_strict || self.place("sizes", volume)?.exists();
        if is_expected && !data.exists() { Err(Status::not_found("there is no such volume")) } else { Ok(data) }
    }

    pub(crate) fn attachment(&self, volume: &str, node: &str) -> Result<PathBuf, Status> {
        Ok(self.place("attached", volume)?.join(check_id(node)?))
    }

    fn attached_to(&self, volume: &str) -> Result<Option<String>, Status> {
        let mut marks = fs::read_dir(self.place("attached", volume)?).into_iter().flatten().flatten();
        Ok(marks.next().map(|mark| mark.file_name().display().to_string()))
    }

    /// A size is only noted, since a directory has none. It is 0 if it was never given.
    pub(crate) fn size(&self, volume: &str) -> Result<i64, Status> {
        Ok(fs::read_to_string(self.place("sizes", volume)?).ok().and_then(|text| text.parse().ok()).unwrap_or(0))
    }

    fn set_size(&self, volume: &str, size: i64) -> Changed {
        files::replace(&self.place("sizes", volume)?, size.to_string().as_bytes()).map(|()| true).map_err(internal)
    }

    pub(crate) fn create(&self, volume: &str, Capacity { required_bytes, limit_bytes }: Capacity) -> Changed {
        let (data, size) = (self.place("volumes", volume)?, self.size(volume)?);
        if !data.exists() {
            self.set_size(volume, if required_bytes > 0 { required_bytes } else { limit_bytes })?;
            return fs::create_dir(data).map(|()| true).map_err(internal);
        }
        match size < required_bytes || (limit_bytes > 0 && size > limit_bytes) {
            true => Err(Status::already_exists(format!("the volume exists, with {size} bytes"))),
            false => Ok(false),
        }
    }

    pub(crate) fn expand(&self, volume: &str, size: i64) -> Changed {
        fs::create_dir_all(self.existing(volume)?).map_err(internal)?;
        if size > self.size(volume)? { self.set_size(volume, size) } else { Ok(false) }
    }

    pub(crate) fn delete(&self, volume: &str) -> Changed {
        if let Some(node) = self.attached_to(volume)? {
            return Err(Status::failed_precondition(format!("the volume is attached to {node}")));
        }
        let existed = self.place("volumes", volume)?.exists();
        for area in ["volumes", "attached"] {
            ignore_missing(fs::remove_dir_all(self.place(area, volume)?)).map_err(internal)?;
        }
        for area in ["targets", "sizes"] {
            ignore_missing(fs::remove_file(self.place(area, volume)?)).map_err(internal)?;
        }
        Ok(existed)
    }

    pub(crate) fn attach(&self, volume: &str, node: &str, mode: Mode) -> Changed {
        let (mark, data) = (self.attachment(volume, node)?, self.existing(volume)?);
        if self.is_strict && !self.place("nodes", node)?.exists() {
            return Err(Status::not_found("there is no such node"));
        }
        if mark.exists() {
            return Ok(false);
        }
        let shared = [Mode::MultiNodeReaderOnly, Mode::MultiNodeSingleWriter, Mode::MultiNodeMultiWriter];
        if let Some(other) = self.attached_to(volume)?.filter(|_| !shared.contains(&mode)) {
            return Err(Status::failed_precondition(format!("the volume is attached to {other}")));
        }
        fs::create_dir_all(self.place("attached", volume)?)
            .and_then(|()| fs::create_dir_all(data))
            .map_err(internal)?;
        File::create(mark).map(|_| true).map_err(internal)
    }

    /// With no node, it detaches the volume from all.
    pub(crate) fn detach(&self, volume: &str, node: &str) -> Changed {
        if node.is_empty() {
            let attached = self.attached_to(volume)?.is_some();
            return ignore_missing(fs::remove_dir_all(self.place("attached", volume)?))
                .map(|()| attached)
                .map_err(internal);
        }
        let mark = self.attachment(volume, node)?;
        let attached = mark.exists();
        ignore_missing(fs::remove_file(mark)).map(|()| attached).map_err(internal)
    }
}

//! The private directory that holds the relay's socket and the bootstrap, for as long as `run` does.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use pillion_schemas::kinds::proxy::ProxySpec;
use tempfile::TempDir;
use tokio::net::UnixListener;

use crate::output::{self, Owner};
use crate::standalone::CommandError;

const PREFIX: &str = "pillion-run-";

pub(super) struct PrivateDirectory {
    directory: TempDir,
    /// The lock tells this directory from one that a killed `run` has left.
    _lock: File,
}

impl PrivateDirectory {
    pub(super) fn new() -> Result<Self, CommandError> {
        let base = std::env::temp_dir();
        Self::make(&base).map_err(|error| {
            CommandError::Other(format!("cannot make a directory in {}: {error}; set TMPDIR", base.display()))
        })
    }

    fn make(base: &Path) -> io::Result<Self> {
        remove_abandoned(base);
        let private = Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(base)?;
        let lock = File::open(&directory)?;
        lock.lock()?;
        let made = Self { directory, _lock: lock };
        if made.socket().len() > ProxySpec::MAX_SOCKET_PATH {
            return Err(io::Error::other("a socket's path there would be too long"));
        }
        Ok(made)
    }

    pub(super) fn socket(&self) -> String {
        self.directory.path().join(ProxySpec::RELAY_SOCKET).display().to_string()
    }

    pub(super) fn bootstrap(&self) -> PathBuf {
        self.directory.path().join("envoy-bootstrap.json")
    }

    pub(super) fn admin_address(&self) -> PathBuf {
        self.directory.path().join("admin-address")
    }

    /// The directory is given away only once the socket is made, so that its owner cannot put a link in its place.
    pub(super) fn listen(&self, owner: Option<Owner>) -> Result<UnixListener, CommandError> {
        let listener = output::listen(self.socket().as_ref(), owner)?;
        let given = owner.map_or(Ok(()), |Owner { user, group }| chown(&self.directory, Some(user), group));
        given.map(|()| listener).map_err(|error| CommandError::Other(format!("--output-owner: {error}")))
    }
}

/// A directory gets its socket after it is locked, so one with a socket and no lock is nobody's.
fn remove_abandoned(base: &Path) {
    for entry in fs::read_dir(base).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && path.join(ProxySpec::RELAY_SOCKET).exists()
            && File::open(&path).is_ok_and(|directory| directory.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(path);
        }
    }
}

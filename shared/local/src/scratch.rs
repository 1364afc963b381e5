//! Makes and removes a temporary directory that may have mounts in it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use pillion_sys::mounts;

pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(prefix: &str) -> anyhow::Result<Self> {
        // Sockets go in here, and Linux allows their paths 107 bytes.
        let usual = std::env::temp_dir();
        let base = if usual.as_os_str().len() <= 50 { usual } else { "/tmp".into() };
        let made = base.canonicalize().and_then(|base| tempfile::Builder::new().prefix(prefix).tempdir_in(base));
        Ok(Self(made.with_context(|| format!("cannot make a directory in {} (TMPDIR)", base.display()))?.keep()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Never delete through a mount: what is behind it may not be ours.
        if let Err(error) = mounts::detach_all(&self.0).and_then(|()| std::fs::remove_dir_all(&self.0)) {
            eprintln!("cannot remove {}: {error}", self.0.display());
        }
    }
}

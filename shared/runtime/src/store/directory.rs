//! A node service's state directory: a lock, and one file for each record.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use pillion_sys::files;
use tokio::sync::Semaphore;

/// Each write takes a thread, and more than this only wait for each other at the directory's lock.
const MOST_WRITES: usize = 8;

pub(crate) struct StateDir {
    records: PathBuf,
    writes: Semaphore,
    /// The kernel drops the lock with the process, however that ends.
    _lock: File,
}

impl StateDir {
    pub(crate) fn lock(path: &Path) -> anyhow::Result<Self> {
        let records = path.join("records");
        let opened = fs::create_dir_all(path)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&records))
            .and_then(|()| File::create(path.join("lock")));
        let lock = opened.with_context(|| format!("cannot use {} (--state-dir)", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { records, writes: Semaphore::new(MOST_WRITES), _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("{} is locked by another process; stop that one, or set another --state-dir", path.display())
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Reads the records whose keys start with `prefix`.
    pub(super) fn load(&self, prefix: &str) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
        let unreadable = |path: &Path| format!("cannot read {}", path.display());
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.records).with_context(|| unreadable(&self.records))? {
            let path = entry.with_context(|| unreadable(&self.records))?.path();
            if let Some(key) = path.file_name().and_then(|name| name.to_str()).filter(|key| key.starts_with(prefix)) {
                found.push((key.into(), fs::read(&path).with_context(|| unreadable(&path))?));
            }
        }
        Ok(found)
    }

    pub(super) async fn store(&self, key: &str, value: Option<&[u8]>) -> io::Result<()> {
        let _turn = self.writes.acquire().await;
        let (path, value) = (self.records.join(key), value.map(<[u8]>::to_vec));
        files::blocking(move || match value {
            Some(value) => files::replace(&path, &value),
            None => files::remove(&path),
        })
        .await
    }
}

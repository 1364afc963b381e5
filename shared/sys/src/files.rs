//! Files that are whole after a crash at any point.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use pillion_schemas::{Fault, Reason};

use crate::simulated_disk;

/// Replaces `path` atomically with a file that only its owner can read.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace_with(path, |file| file.write_all(contents))
}

/// Replaces `path` with what `fill` writes. Nobody sees the file before `fill` is done with it.
pub fn replace_with(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    simulated_disk::check_room(path)?;
    let draft = draft_of(path);
    // Made anew, so that a link planted under the draft's name is never followed.
    ignore_missing(fs::remove_file(&draft))?;
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let filled = fill(&mut file).and_then(|()| file.sync_all());
    // It is closed before it has its name, since a program cannot be run while it is open for writing.
    drop(file);
    let replaced = filled.and_then(|()| fs::rename(&draft, path));
    replaced.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    sync_parent(path)
}

/// Removes `path`, and whatever an interrupted [`replace`] left beside it.
pub fn remove(path: &Path) -> io::Result<()> {
    ignore_missing(fs::remove_file(draft_of(path)))?;
    ignore_missing(fs::remove_file(path).and_then(|()| sync_parent(path)))
}

pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Runs file I/O off the executor's thread, where a slow disk would hold up every resource.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    if !simulated_disk::is_on() {
        return tokio::task::spawn_blocking(work).await?;
    }
    tokio::time::sleep(simulated_disk::LATENCY).await;
    let done = work();
    tokio::time::sleep(simulated_disk::LATENCY).await;
    done
}

/// Runs [`blocking`] work on one path, and turns its failure into a fault for a status.
pub async fn attempt<T: Send + 'static>(
    verb: &str,
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T, Fault> {
    let owned = path.to_owned();
    let done = blocking(move || work(&owned)).await;
    done.map_err(|error| Fault::stalled(Reason::FileError, format!("cannot {verb} {}: {error}", path.display())))
}

/// The name is fixed, so that crashes leave one draft at most.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.tmp", path.file_name().unwrap_or_default().display()))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}

/// A file's stamp changes when it is replaced, written, removed, or given another owner or mode.
pub type Stamp = Option<(u64, i64, i64)>;

pub fn stamp(path: &Path) -> Stamp {
    fs::metadata(path).ok().map(|metadata| (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
}

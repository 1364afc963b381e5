//! The mount table. `stat` will not do: it misses bind mounts on one device, and hangs on dead mounts.
//!
//! The table has a line for every mount on the machine, so it is read again only after a change, and a question about
//! one path is answered without it where that is possible.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

#[derive(Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    /// The device, and the directory of it that is shown. Bind mounts of one thing have the same.
    pub source: (String, PathBuf),
    /// It is a copy of another namespace's mount, which an unmount here would leave.
    pub is_slave: bool,
}

struct Reading {
    /// The kernel marks the open file when the table changes.
    file: File,
    began: Instant,
    /// The buffer is used again, or the heap of each thread that has read would keep one.
    text: Vec<u8>,
    table: Arc<[Mount]>,
}

static LAST_READ: Mutex<Option<Reading>> = Mutex::new(None);

/// Lists all mounts, in the order in which they were mounted.
pub fn table() -> io::Result<Arc<[Mount]>> {
    let asked = Instant::now();
    let mut last_read = LAST_READ.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut file, mut text) = match last_read.take() {
        // While many volumes are released the table never rests, so all who have waited for the lock share a reading.
        Some(last) if last.began > asked || !has_changed(&last.file)? => {
            return Ok(last_read.insert(last).table.clone());
        }
        Some(Reading { file, text, .. }) => (file, text),
        None => (File::open("/proc/self/mountinfo")?, Vec::new()),
    };
    let began = Instant::now();
    text.clear();
    file.rewind()?;
    file.read_to_end(&mut text)?;
    let table = parse(&text).collect();
    Ok(last_read.insert(Reading { file, began, text, table }).table.clone())
}

/// Asking clears the mark, so a change during the read that follows is seen the next time.
fn has_changed(file: &File) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(file, PollFlags::PRI)], Some(&Timespec::default()))? > 0)
}

/// Lists the mount points at or below `path`, which must hold no links, in the order in which they were mounted.
pub fn under(path: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(table()?.iter().map(|mount| &mount.point).filter(|point| point.starts_with(path)).cloned().collect())
}

/// Checks whether anything is mounted at or below `path`, which must hold no links.
pub fn any_under(path: &Path) -> io::Result<bool> {
    match step_onto(path) {
        Err(Errno::XDEV) => Ok(true),
        Err(Errno::NOENT) => Ok(false),
        Ok(()) if path.read_dir().is_ok_and(|mut inside| inside.next().is_none()) => Ok(false),
        _ => Ok(!under(path)?.is_empty()),
    }
}

/// Checks whether anything is mounted at `path` itself.
pub fn is_point(path: &Path) -> io::Result<bool> {
    match step_onto(path) {
        Err(Errno::XDEV) => Ok(true),
        Ok(()) | Err(Errno::NOENT) => Ok(false),
        // Linux before 5.6 lacks the call.
        Err(_) => Ok(under(path)?.iter().any(|point| point == path)),
    }
}

/// Fails with `XDEV` at a mount point, before it touches what is mounted there, so a dead mount cannot hang it.
fn step_onto(path: &Path) -> Result<(), Errno> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let parent = open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(parent, name, flags, Mode::empty(), ResolveFlags::NO_XDEV).map(drop)
}

/// Takes every mount at or below `path` out of the tree, busy or not. For scratch directories only.
pub fn detach_all(path: &Path) -> io::Result<()> {
    use rustix::mount::{UnmountFlags, unmount};
    for point in under(path)?.iter().rev() {
        // Where mounts propagate, detaching one can take a later one with it.
        let _ = unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    under(path)?.first().map_or(Ok(()), |point| Err(io::Error::other(format!("cannot unmount {}", point.display()))))
}

fn parse(table: &[u8]) -> impl Iterator<Item = Mount> {
    table.split(|b| *b == b'\n').filter_map(|line| {
        let mut fields = line.split(|b| *b == b' ').skip(2);
        let source = (String::from_utf8_lossy(fields.next()?).into_owned(), unescape(fields.next()?));
        let point = unescape(fields.next()?);
        let is_slave = fields.take_while(|field| *field != b"-").any(|field| field.starts_with(b"master:"));
        Some(Mount { source, point, is_slave })
    })
}

/// The kernel writes a space, tab, newline or backslash as `\ooo`.
pub fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let [first, rest @ ..] = field {
        field = match (first, rest) {
            (b'\\', [a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..]) => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            _ => {
                bytes.push(*first);
                rest
            }
        };
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_decoded() {
        let table =
            b"36 35 98:0 /v /mnt/a\\040b\\134 rw - ext4 /dev/vda rw\n37 35 0:5 / /proc rw master:1 - proc proc rw\n";
        let expected = [("/mnt/a b\\", "98:0", "/v", false), ("/proc", "0:5", "/", true)];
        let expected = expected.map(|(point, device, root, is_slave)| Mount {
            point: point.into(),
            source: (device.into(), root.into()),
            is_slave,
        });
        assert_eq!(parse(table).collect::<Vec<_>>(), expected);
    }
}

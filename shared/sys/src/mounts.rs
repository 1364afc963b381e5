//! The mount table. `stat` will not do: it misses bind mounts on one device, and hangs on dead mounts.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    /// The device, and the directory of it that is shown. Bind mounts of one thing have the same.
    pub source: (String, PathBuf),
}

/// Lists all mounts, in the order in which they were mounted.
pub fn table() -> io::Result<Vec<Mount>> {
    Ok(parse(&std::fs::read("/proc/self/mountinfo")?).collect())
}

/// Lists the mount points at or below `path`, which must hold no links, in the order in which they were mounted.
pub fn under(path: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(table()?.into_iter().map(|mount| mount.point).filter(|point| point.starts_with(path)).collect())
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
        Some(Mount { source, point: unescape(fields.next()?) })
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
        let table = b"36 35 98:0 /v /mnt/a\\040b\\134 rw - ext4 /dev/vda rw\n37 35 0:5 / /proc rw - proc proc rw\n";
        let expected = [("/mnt/a b\\", "98:0", "/v"), ("/proc", "0:5", "/")];
        let expected =
            expected.map(|(point, device, root)| Mount { point: point.into(), source: (device.into(), root.into()) });
        assert_eq!(parse(table).collect::<Vec<_>>(), expected);
    }
}

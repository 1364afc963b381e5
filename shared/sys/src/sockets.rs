//! Unix sockets in the file system.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixSocket, UnixStream};

use crate::files;

/// A socket's path may have only 107 bytes, however deep its directory is. The short one works while the file is open.
fn shorten(path: &Path) -> io::Result<(File, PathBuf)> {
    let directory = File::open(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref()))?;
    let short = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string());
    Ok((directory, short.join(path.file_name().unwrap_or_default())))
}

/// Listens at `path`, in place of any socket that is there. Nobody can connect before it has its mode and its owner.
pub fn listen(path: &Path, mode: u32, user: Option<u32>, group: Option<u32>) -> io::Result<UnixListener> {
    let ((_directory, short), socket) = (shorten(path)?, UnixSocket::new_stream()?);
    files::ignore_missing(fs::remove_file(&short))?;
    socket.bind(&short)?;
    fs::set_permissions(&short, Permissions::from_mode(mode))?;
    lchown(&short, user, group)?;
    socket.listen(128)
}

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_directory, short) = shorten(path)?;
    UnixStream::connect(short).await
}

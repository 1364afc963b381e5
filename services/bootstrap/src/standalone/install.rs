//! Copies this program for another container, within an init container's few MiB.
//!
//! The page cache counts against a container's memory, and dirty pages cannot be dropped to make
//! room. So the copy goes in small pieces, each flushed and then dropped from the cache.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use pillion_sys::files;
use rustix::fs::{Advice, fadvise};

use super::CommandError;

const PIECE: usize = 256 << 10;

pub(super) async fn into(directory: &Path) -> Result<(), CommandError> {
    Ok(files::attempt("copy this program into", directory, copy_self).await?)
}

fn copy_self(directory: &Path) -> io::Result<()> {
    let source = File::open("/proc/self/exe")?;
    let target = directory.join(std::env::current_exe()?.file_name().unwrap_or_default());
    if is_a_copy(&source, &target) {
        return Ok(());
    }
    fs::create_dir_all(directory)?;
    // On a tmpfs, an old copy beside the draft would take twice the memory.
    files::remove(&target)?;
    files::replace_with(&target, |copy| {
        each_piece(&source, |offset, piece| {
            copy.write_all(piece)?;
            copy.sync_data()?;
            uncache(copy, offset);
            Ok(())
        })?;
        copy.set_permissions(Permissions::from_mode(0o755))
    })
}

fn is_a_copy(source: &File, target: &Path) -> bool {
    let compare = || {
        let (copy, mut theirs) = (File::open(target)?, vec![0; PIECE]);
        let same = |holds: bool| if holds { Ok(()) } else { Err(io::Error::from(io::ErrorKind::InvalidData)) };
        let metadata = copy.metadata()?;
        same(metadata.len() == source.metadata()?.len() && metadata.permissions().mode() & 0o111 == 0o111)?;
        each_piece(source, |offset, ours| {
            copy.read_exact_at(&mut theirs[..ours.len()], offset)?;
            uncache(&copy, offset);
            same(ours == &theirs[..ours.len()])
        })
    };
    compare().is_ok()
}

fn each_piece(file: &File, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    // Reading ahead is turned off, since it would fill the cache faster than it is dropped.
    let _ = fadvise(file, 0, None, Advice::Random);
    let (mut buffer, length) = (vec![0; PIECE], file.metadata()?.len());
    for offset in (0..length).step_by(PIECE) {
        let piece = &mut buffer[..PIECE.min((length - offset) as usize)];
        file.read_exact_at(piece, offset)?;
        uncache(file, offset);
        take(offset, piece)?;
    }
    Ok(())
}

/// Drops a piece from the page cache. This is only advice: the kernel keeps what is mapped, and a tmpfs keeps all.
fn uncache(file: &File, offset: u64) {
    let _ = fadvise(file, offset, NonZeroU64::new(PIECE as u64), Advice::DontNeed);
}

//! Makes the files that hold a token, and the sockets that act with one. Each is for one user alone.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::str::FromStr;

use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, sockets};
use tokio::net::UnixListener;

#[derive(clap::Args)]
pub(crate) struct OutputArgs {
    /// Envoy's user, who alone can read the bootstrap: a name or a number, such as 101 or envoy:envoy [default: this one]
    #[arg(long, env = "PILLION_OUTPUT_OWNER", value_name = "USER[:GROUP]")]
    pub(crate) output_owner: Option<Owner>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Owner {
    pub(crate) user: u32,
    pub(crate) group: Option<u32>,
}

impl FromStr for Owner {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A static program cannot load the C library's name services, so it reads the tables itself.
        let number = |name: &str, table: &str| {
            let listed = || {
                let entries = fs::read_to_string(table).ok()?;
                entries
                    .lines()
                    .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok())
            };
            let found = name.parse().ok().or_else(listed).filter(|number| *number != u32::MAX);
            found.ok_or_else(|| format!("{table} has no {}; give a number", quote(name)))
        };
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        Ok(Self {
            user: number(user, "/etc/passwd")?,
            group: group.map(|name| number(name, "/etc/group")).transpose()?,
        })
    }
}

/// Returns `None` if there is no file. One that the wrong users can read counts as empty, so that it is written again.
pub(crate) fn read(path: &Path, owner: Option<Owner>) -> io::Result<Option<Vec<u8>>> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        metadata => metadata?,
    };
    // Renaming over a device, a pipe or a link to one would destroy it.
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let is_theirs =
        |owner: Owner| metadata.uid() == owner.user && owner.group.is_none_or(|group| metadata.gid() == group);
    let mut contents = Vec::new();
    if metadata.mode() & 0o077 == 0 && owner.is_none_or(is_theirs) {
        File::open(path)?.read_to_end(&mut contents)?;
    }
    Ok(Some(contents))
}

pub(crate) fn write(path: &Path, contents: &[u8], owner: Option<Owner>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    files::replace_with(path, |file| {
        if let Some(Owner { user, group }) = owner {
            let given = fchown(&*file, Some(user), group);
            given.map_err(|error| io::Error::other(format!("--output-owner needs root or CAP_CHOWN: {error}")))?;
        }
        file.write_all(contents)
    })
}

/// Writes the file, unless it is already as it should be.
pub(crate) async fn update(path: &Path, text: String, owner: Option<Owner>) -> Result<(), Fault> {
    let work = move |path: &Path| match read(path, owner)? {
        Some(old) if old == text.as_bytes() => Ok(()),
        _ => write(path, text.as_bytes(), owner),
    };
    files::attempt("write", path, work).await
}

/// Listens on a socket that only `owner`, or else this user, can connect to.
pub(crate) fn listen(path: &Path, owner: Option<Owner>) -> Result<UnixListener, Fault> {
    let (user, group) = (owner.map(|owner| owner.user), owner.and_then(|owner| owner.group));
    let made =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| sockets::listen(path, 0o600, user, group));
    made.map_err(|error| {
        let need = if owner.is_some() { "; --output-owner needs root or CAP_CHOWN" } else { "" };
        Fault::stalled(Reason::FileError, format!("cannot listen on {}: {error}{need}", path.display()))
    })
}

/// Does what [`read`] does, for a file in a directory of its own. An empty directory counts as an empty file.
pub(crate) fn read_with_directory(path: &Path, owner: Option<Owner>) -> io::Result<Option<Vec<u8>>> {
    let is_left_over = || {
        let beside = path.parent().and_then(|directory| fs::read_dir(directory).ok());
        beside.is_some_and(|all| all.flatten().all(|entry| entry.path() == files::draft_of(path)))
    };
    Ok(read(path, owner)?.or_else(|| is_left_over().then(Vec::new)))
}

/// Removes the file and its directory. The directory stays if someone else has put files in it.
pub(crate) fn remove_with_directory(path: &Path) -> io::Result<()> {
    files::remove(path)?;
    match path.parent().map_or(Ok(()), fs::remove_dir) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        removed => files::ignore_missing(removed),
    }
}

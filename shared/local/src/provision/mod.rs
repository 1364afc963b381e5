//! Finds the real programs: by a variable, on PATH, or by unpacking them into a cache.
//!
//! Unpacking goes through the system's own package tools, so it uses their mirrors and checks
//! their signatures. It needs no root and installs nothing outside the cache.

mod cache;
mod catalog;
mod sources;

use std::fmt::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};

pub use catalog::*;
use sources::Source;

/// A dependency is a program, or a directory of files, that is not built from this repository.
pub struct Dependency {
    description: &'static str,
    /// This variable names the program to use, whatever its version.
    variable: &'static str,
    /// This gives the name on PATH and the oldest version that will do. It is `None` if one exact version is needed.
    on_path: Option<(&'static str, [u64; 3])>,
    sources: &'static [Source],
}

impl Dependency {
    /// Returns the path. It blocks while it unpacks, with progress on standard error.
    pub fn find(&self) -> anyhow::Result<PathBuf> {
        if let Some(named) = std::env::var_os(self.variable).filter(|value| !value.is_empty()).map(PathBuf::from) {
            let found = if named.components().count() == 1 { which(&named).next() } else { None };
            let found = std::path::absolute(found.unwrap_or(named))?;
            ensure!(found.exists(), "{} names {}, which does not exist", self.variable, found.display());
            return Ok(found);
        }
        let mut tried = String::new();
        if let Some((name, oldest)) = self.on_path {
            for found in which(name.as_ref()) {
                if version_of(&found).is_some_and(|version| version >= oldest) {
                    return Ok(found);
                }
                let _ = write!(tried, "\n- {} is too old, or does not run", found.display());
            }
        }
        // All of the cache comes before any download, so a second run needs no network.
        if let Some(cached) = self.sources.iter().find_map(cache::look_up) {
            return Ok(cached);
        }
        for source in self.sources {
            match cache::fill(source, self.description) {
                Ok(unpacked) => return Ok(unpacked),
                Err(error) => drop(write!(tried, "\n- {source}: {error:#}")),
            }
        }
        let on_path = self.on_path.map_or(String::new(), |(name, _)| format!("put `{name}` on PATH, or "));
        let tried = if tried.is_empty() { tried } else { format!(" Tried:{tried}") };
        bail!("cannot get {}. Install it, then {on_path}set {} to its path.{tried}", self.description, self.variable)
    }
}

fn which(name: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let directories = std::env::var_os("PATH").unwrap_or_default();
    let candidates: Vec<_> =
        std::env::split_paths(&directories).filter(|path| path.is_absolute()).map(|path| path.join(name)).collect();
    candidates
        .into_iter()
        .filter(|path| path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0))
}

pub(crate) fn version_of(program: &Path) -> Option<[u64; 3]> {
    let output = crate::command(program).arg("--version").env("CHECKPOINT_DISABLE", "1").output().ok()?;
    first_version(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()))
}

fn first_version(text: &str) -> Option<[u64; 3]> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let numbers: Result<Vec<u64>, _> = word.split('.').map(str::parse).collect();
        numbers.ok()?.try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_among_other_words() {
        assert_eq!(first_version("nats-server: v2.10.27\n"), Some([2, 10, 27]));
        assert_eq!(first_version("Consul v1.8.7\nProtocol 2 spoken"), Some([1, 8, 7]));
        assert_eq!(first_version("envoy  version: 0e4b9/1.36.4/Clean/RELEASE"), Some([1, 36, 4]));
        assert_eq!(first_version("usage: ..."), None);
    }
}

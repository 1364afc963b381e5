//! Saves what a repair is about to remove, as the body of the request that puts it back.

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use pillion_schemas::{Fault, Reason};
use serde_json::Value;

use crate::words::shell_word;

pub(super) struct Backup {
    pub(super) name: String,
    pub(super) body: Value,
    /// With the file's path after it, this command puts it back.
    pub(super) command: String,
}

impl Backup {
    /// Returns the command that puts it back. The file is named for its content, so that it replaces no other backup.
    pub(super) fn save(&self, directory: &Path) -> Result<String, Fault> {
        let text = format!("{:#}\n", self.body);
        let name =
            String::from_iter(self.name.chars().take(80).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }));
        let path = directory.join(format!("{name}-{}.json", &pillion_sys::sha256(text.as_bytes())[..12]));
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
        made.and_then(|()| pillion_sys::files::replace(&path, text.as_bytes())).map_err(|error| {
            Fault::stalled(
                Reason::FileError,
                format!("cannot save {}, so nothing was changed: {error}", path.display()),
            )
            .with_hint("Give a `--backup-dir` that can be written to")
        })?;
        Ok(format!("{} {}", self.command, shell_word(&path.to_string_lossy())))
    }
}

//! `-f PATH`, and the flags that say how files are found and read.

use std::path::PathBuf;

use pillion_client::files::Loader;
use pillion_client::operations::apply::ApplyOptions;
use pillion_client::{LabelSelector, Message};
use pillion_sys::UsageError;

use super::entry_files::EntryArgs;
use crate::output::note;

#[derive(Default, clap::Args)]
pub(crate) struct FileOptions {
    /// In a directory, pass over this name, or this path below it; * and ? stop at a slash, and ** does not. It can be repeated
    #[arg(long = "exclude", value_name = "GLOB")]
    globs: Vec<String>,
    #[command(flatten)]
    entries: EntryArgs,
}

impl FileOptions {
    pub(crate) fn load(&self, paths: &[PathBuf]) -> Result<Vec<Message>, UsageError> {
        self.load_with(paths, &LabelSelector::default(), false)
    }

    /// Consul's own files have no place for labels, so they get the selector's.
    fn load_with(
        &self,
        paths: &[PathBuf],
        labels: &LabelSelector,
        is_pruning: bool,
    ) -> Result<Vec<Message>, UsageError> {
        let wrap_entry = &|item: &_| self.entries.wrap(item, labels);
        Loader { excludes: &self.globs, is_pruning, wrap_entry, warn: note }.load(paths)
    }
}

#[derive(clap::Args)]
pub(crate) struct Files {
    /// A YAML, JSON or HCL file, a directory of them, or - for standard input. It can be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    pub(crate) paths: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) options: FileOptions,
}

/// `apply` and `diff` share these flags, so that the one shows what the other does.
#[derive(clap::Args)]
pub(crate) struct Declared {
    #[command(flatten)]
    pub(crate) options: ApplyOptions,
    #[command(flatten)]
    files: Files,
}

impl Declared {
    pub(crate) fn load(&self) -> Result<Vec<Message>, UsageError> {
        let messages = self.files.options.load_with(&self.files.paths, &self.options.selector, self.options.prune)?;
        self.options.check_labels(&messages)?;
        Ok(messages)
    }
}

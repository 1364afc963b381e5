//! `-f PATH`, and the flags that say how files are found and read.

use std::path::PathBuf;

use pillion_client::Message;
use pillion_client::files::Loader;
use pillion_client::operations::apply::ApplyOptions;
use pillion_ingress::import::EntryArgs;
use pillion_sys::UsageError;

use crate::output::note;

#[derive(Default, clap::Args)]
pub(crate) struct FileOptions {
    /// In a directory, pass over this name, or this path below it; * and ? stop at a slash, and ** does not. It can be repeated
    #[arg(long = "exclude", value_name = "GLOB")]
    globs: Vec<String>,
    /// Read files that together hold over 64 MiB, or 1.5 million fields and list items. That can take gigabytes of memory
    #[arg(long, env = "PILLION_ALLOW_LARGE", value_parser = pillion_sys::boolean)]
    allow_large: bool,
    #[command(flatten)]
    entries: EntryArgs,
}

impl FileOptions {
    /// Consul's own files have no place for labels, so they get those of the selector in `options`.
    pub(crate) fn load(&self, paths: &[PathBuf], options: &ApplyOptions) -> Result<Vec<Message>, UsageError> {
        let wrap_entries = &|item: &_| self.entries.wrap(item, &options.selector.pairs);
        let (is_pruning, allows_large) = (options.prune, self.allow_large);
        let messages =
            Loader { excludes: &self.globs, is_pruning, allows_large, wrap_entries, warn: note }.load(paths)?;
        options.check_labels(&messages)?;
        Ok(messages)
    }
}

#[derive(clap::Args)]
pub(crate) struct Files {
    /// A YAML, JSON or HCL file, a directory of them, or - for standard input. It can be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    options: FileOptions,
}

impl Files {
    pub(crate) fn load(&self, options: &ApplyOptions) -> Result<Vec<Message>, UsageError> {
        self.options.load(&self.paths, options)
    }
}

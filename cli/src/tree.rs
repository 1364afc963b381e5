//! Finding the resource files in a directory.

use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Exclusions {
    /// In a directory, pass over this name, or this path below it; * and ? stop at a slash, and ** does not. It can be repeated
    #[arg(long = "exclude", value_name = "GLOB")]
    globs: Vec<String>,
}

pub(crate) enum Found {
    File(PathBuf),
    /// It is not followed, as it can loop.
    LinkToDirectory(PathBuf),
    /// What a checkout that went wrong leaves in place of resources, and the words for it.
    Hole(PathBuf, &'static str),
    Unreadable(PathBuf, io::Error),
}

impl Exclusions {
    /// What is in `root`, at any depth, in order.
    pub(crate) fn search(&self, root: &Path) -> Vec<Found> {
        let mut found = Vec::new();
        self.visit(root, root, &mut found);
        found
    }

    fn visit(&self, root: &Path, directory: &Path, found: &mut Vec<Found>) {
        let children = match children(directory) {
            Ok(children) if children.is_empty() => {
                return found.push(Found::Hole(directory.into(), "is an empty directory"));
            }
            Ok(children) => children,
            Err(error) => return found.push(Found::Unreadable(directory.into(), error)),
        };
        for path in children.into_iter().filter(|path| !self.excludes(root, path)) {
            let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            match (path.is_dir(), path.is_symlink()) {
                (true, true) => found.push(Found::LinkToDirectory(path)),
                (true, false) => self.visit(root, &path, found),
                _ if ["yaml", "yml", "json", "hcl"].contains(&extension.as_str()) => found.push(Found::File(path)),
                (false, true) if !path.exists() => found.push(Found::Hole(path, "is a link to nothing")),
                _ => {}
            }
        }
    }

    fn excludes(&self, root: &Path, path: &Path) -> bool {
        let name = path.file_name().map_or(path, Path::new);
        let forms = [name, path.strip_prefix(root).unwrap_or(path), path].map(Path::to_string_lossy);
        self.globs
            .iter()
            .any(|glob| forms.iter().any(|form| matches(glob.trim_end_matches('/').trim_start_matches("./"), form)))
    }
}

/// Those that are not hidden.
fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut all = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
    all.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    all.sort_by_key(fs::DirEntry::file_name);
    Ok(all.iter().map(fs::DirEntry::path).collect())
}

fn matches(glob: &str, text: &str) -> bool {
    let tails = |end: usize| (0..=end).filter_map(|at| text.get(at..));
    if let Some(rest) = glob.strip_prefix("**") {
        return tails(text.len()).any(|tail| matches(rest, tail))
            || rest.strip_prefix('/').is_some_and(|rest| matches(rest, text));
    }
    let (mut glob, mut rest) = (glob.chars(), text.chars());
    match (glob.next(), rest.next()) {
        (Some('*'), _) => tails(text.find('/').unwrap_or(text.len())).any(|tail| matches(glob.as_str(), tail)),
        (Some(wanted), Some(given)) => {
            (wanted == given || (wanted == '?' && given != '/')) && matches(glob.as_str(), rest.as_str())
        }
        (wanted, given) => wanted == given,
    }
}

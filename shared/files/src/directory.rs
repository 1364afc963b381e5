//! Finding the resource files in a directory.

use std::path::{Path, PathBuf};
use std::{fs, io};

pub enum Found {
    File(PathBuf),
    /// A link to a directory is not followed, since it can loop.
    LinkToDirectory(PathBuf),
    /// A checkout that went wrong leaves this in place of resources. The text says what it is.
    Gap(PathBuf, &'static str),
    Unreadable(PathBuf, io::Error),
}

/// Returns what is in the directory `root`, at any depth and in order. Any other path is taken for a file.
pub fn search(root: &Path, excludes: &[String]) -> Vec<Found> {
    if root.is_dir() { visit(root, root, excludes) } else { vec![Found::File(root.into())] }
}

fn visit(root: &Path, directory: &Path, excludes: &[String]) -> Vec<Found> {
    let children = match visible_children(directory) {
        Ok(children) if children.is_empty() => return vec![Found::Gap(directory.into(), "is an empty directory")],
        Ok(children) => children,
        Err(error) => return vec![Found::Unreadable(directory.into(), error)],
    };
    let mut found = Vec::new();
    for path in children.into_iter().filter(|path| !is_excluded(root, path, excludes)) {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match (path.is_dir(), path.is_symlink()) {
            (true, true) => found.push(Found::LinkToDirectory(path)),
            (true, false) => found.extend(visit(root, &path, excludes)),
            _ if ["yaml", "yml", "json", "hcl"].contains(&extension.as_str()) => found.push(Found::File(path)),
            (false, true) if !path.exists() => found.push(Found::Gap(path, "is a link to nothing")),
            _ => {}
        }
    }
    found
}

fn is_excluded(root: &Path, path: &Path, excludes: &[String]) -> bool {
    let name = path.file_name().map_or(path, Path::new);
    let forms = [name, path.strip_prefix(root).unwrap_or(path), path].map(Path::to_string_lossy);
    let mut globs = excludes.iter().map(|glob| glob.trim_end_matches('/').trim_start_matches("./"));
    globs.any(|glob| forms.iter().any(|form| matches(glob, form)))
}

fn visible_children(directory: &Path) -> io::Result<Vec<PathBuf>> {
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

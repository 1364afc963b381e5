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

/// Follows every way of matching at once. To try them in turn takes exponential time in the number of stars.
fn matches(mut glob: &str, text: &str) -> bool {
    let text = Vec::from_iter(text.chars());
    // For each length, this says whether the glob so far matches that much of the text.
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    while let Some(wanted) = glob.chars().next() {
        let part = ["**/", "**"].into_iter().find(|part| glob.starts_with(part)).unwrap_or(&glob[..wanted.len_utf8()]);
        let mut next = if wanted == '*' { reached.clone() } else { vec![false; reached.len()] };
        let mut has_begun = false;
        for (at, given) in text.iter().copied().enumerate() {
            has_begun |= reached[at];
            next[at + 1] |= match part {
                "**/" => has_begun && given == '/',
                "**" => has_begun,
                "*" => next[at] && given != '/',
                "?" => reached[at] && given != '/',
                _ => reached[at] && given == wanted,
            };
        }
        (glob, reached) = (&glob[part.len()..], next);
    }
    reached[text.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_stars_cross_a_slash() {
        for (glob, good, bad) in [
            ("*.y?l", "é.yml", "a/b.yml"),
            ("a?b", "a-b", "a/b"),
            ("jobs/**/*.hcl", "jobs/a.hcl", "jobs.hcl"),
            ("jobs/**/a", "jobs/b/c/a", "jobs/ba"),
            ("a**b", "a/c/b", "a/c/"),
            ("", "", "a"),
        ] {
            assert!(matches(glob, good) && !matches(glob, bad), "{glob}");
        }
    }

    #[test]
    fn many_stars_take_no_longer_than_other_characters() {
        assert!(!matches(&("*a".repeat(40) + "b"), &"a".repeat(200)));
    }
}

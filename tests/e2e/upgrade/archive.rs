//! A directory as one text file, since Git keeps neither modes nor empty directories, and shows nothing of a binary file.
//!
//! Each entry is a line with its mode and its path. A file's contents follow on indented lines, which are joined, with
//! `%XX` for each byte that cannot be printed.

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::FileType;

/// `keep` is asked about each entry, and a directory that it refuses is not entered.
pub(super) fn pack(root: &Path, keep: impl Fn(&Path) -> bool) -> String {
    let children = |directory: &Path| {
        let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        let mut paths = Vec::from_iter(paths.filter(|path| keep(path)));
        paths.sort_by(|one, other| other.cmp(one));
        paths
    };
    let (mut text, mut waiting) = (String::new(), children(root));
    while let Some(path) = waiting.pop() {
        let facts = path.symlink_metadata().unwrap();
        assert!(facts.is_dir() || facts.is_file(), "{path:?} cannot be packed");
        writeln!(text, "{:o} {}", facts.mode(), path.strip_prefix(root).unwrap().display()).unwrap();
        if facts.is_dir() {
            waiting.extend(children(&path));
        } else {
            text.extend(escape(&fs::read(&path).unwrap()).lines().map(|line| format!("\t{line}\n")));
        }
    }
    text
}

pub(super) fn unpack(text: &str, root: &Path) {
    let mut lines = text.lines().peekable();
    while let Some((mode, name)) = lines.next().map(|line| line.split_once(' ').unwrap()) {
        let (mode, path) = (u32::from_str_radix(mode, 8).unwrap(), root.join(name));
        let contents = std::iter::from_fn(|| lines.next_if(|line| line.starts_with('\t')));
        let contents = String::from_iter(contents.map(|line| &line[1..]));
        match FileType::from_raw_mode(mode) {
            FileType::Directory => fs::create_dir_all(&path).unwrap(),
            _ => fs::write(&path, unescape(&contents)).unwrap(),
        }
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    }
}

/// A line ends with the file's own, and before each subject in NATS's store.
fn escape(bytes: &[u8]) -> String {
    let text = String::from_iter(bytes.iter().map(|&byte| match byte {
        b' '..=b'~' if byte != b'%' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    }));
    text.replace("%0A", "%0A\n").replace("$KV.", "\n$KV.").replace("pillion.desired.", "\npillion.desired.")
}

fn unescape(text: &str) -> Vec<u8> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for (hex, rest) in pieces.map(|piece| piece.split_at(2)) {
        bytes.push(u8::from_str_radix(hex, 16).unwrap());
        bytes.extend(rest.bytes());
    }
    bytes
}

#[test]
fn every_byte_comes_back() {
    let bytes = Vec::from_iter((0..=255).chain(*b"%0A$KV.\n\n"));
    assert_eq!(unescape(&escape(&bytes).replace('\n', "")), bytes);
}

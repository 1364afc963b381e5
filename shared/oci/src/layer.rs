//! Lists a layer's tar in one pass, keeping a few bytes for each file and none of its data.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use pillion_schemas::kinds::Platform;
use tar::EntryType;

/// One layer may inflate to this many bytes.
pub(crate) const MAX_INFLATED: u64 = 2 << 30;
/// The listings of one image may have this [`Listing::weight`], which is about 200,000 files.
pub const MAX_WEIGHT: usize = 8 << 20;
/// An entry's headers need a limit, since the tar reader holds a long name in memory, whatever its length.
const MAX_HEADERS: u64 = 1 << 20;
/// The window may be 16 MiB. zstd's levels up to 19 use half of that.
const MAX_ZSTD_WINDOW_LOG: u32 = 24;
const SCRIPT_HEAD: u64 = 16 << 10;

/// An entry script may start Envoy through these programs.
pub(crate) const LAUNCHERS: [&str; 4] = ["su-exec", "gosu", "dumb-init", "tini"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Inode {
    Directory,
    /// A whiteout hides its path in lower layers.
    Whiteout,
    Link(Box<str>),
    File(File),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum File {
    /// The program is built for this architecture.
    Elf(&'static str),
    /// The flags say which of [`LAUNCHERS`] the script mentions.
    Script([bool; LAUNCHERS.len()]),
    /// The file is executable but of no format that Linux runs, or it is a hard link to a lower layer.
    Other,
    NotExecutable,
}

/// Paths are kept as hashes, under a random key so that no image can arrange a collision.
#[derive(Default)]
pub struct Listing {
    nodes: HashMap<u64, Inode>,
    link_bytes: usize,
}

const OPAQUE: &str = ".wh..wh..opq";

fn hash(path: &[&str]) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(path)
}

pub(crate) fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !matches!(*part, "" | ".")).collect()
}

impl Listing {
    pub(crate) fn get(&self, path: &[&str]) -> Option<&Inode> {
        self.nodes.get(&hash(path))
    }

    /// An opaque directory hides all that lower layers have in it.
    pub(crate) fn is_opaque(&self, directory: &[&str]) -> bool {
        self.get(&[directory, &[OPAQUE]].concat()).is_some()
    }

    /// Estimates the listing's bytes in memory.
    pub fn weight(&self) -> usize {
        self.nodes.len() * 40 + self.link_bytes
    }

    fn add(&mut self, path: &[&str], node: Inode) {
        // A tar need not list the directories above a file. Those that are known have theirs known too.
        for depth in (1..path.len()).rev() {
            if self.get(&path[..depth]) == Some(&Inode::Directory) {
                break;
            }
            self.put(&path[..depth], Inode::Directory);
        }
        self.put(path, node);
    }

    fn put(&mut self, path: &[&str], node: Inode) {
        let Some((name, directory)) = path.split_last() else { return };
        let (path, node) = match name.strip_prefix(".wh.").filter(|_| *name != OPAQUE) {
            Some(hidden) => ([directory, &[hidden]].concat(), Inode::Whiteout),
            None => (path.to_vec(), node),
        };
        if let Inode::Link(target) = &node {
            self.link_bytes += target.len() + 16;
        }
        // A whiteout acts on lower layers only, wherever it stands in the tar. Beside a directory, it empties that.
        let kept = match (self.nodes.remove(&hash(&path)), node) {
            (Some(kept), Inode::Whiteout) | (Some(Inode::Whiteout), kept) => {
                self.nodes.insert(hash(&[&path[..], &[OPAQUE]].concat()), Inode::Whiteout);
                kept
            }
            (_, node) => node,
        };
        self.nodes.insert(hash(&path), kept);
    }
}

/// This reader fails once its allowance of bytes is used up.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.set(self.1.get().checked_sub(count as u64).ok_or_else(too_large)?);
        Ok(count)
    }
}

fn too_large() -> io::Error {
    io::Error::other("it inflates past the limit of 2 GiB, or of 1 MiB for one entry's headers")
}

/// Reads a layer, plain or compressed. Like the engines, it goes by the first bytes and not by the media type.
pub fn list(mut layer: impl BufRead) -> io::Result<Listing> {
    let mut magic = [0; 4];
    layer.read_exact(&mut magic)?;
    let layer = magic.chain(layer);
    match magic {
        [0x1f, 0x8b, ..] => list_tar(flate2::bufread::MultiGzDecoder::new(layer)),
        // The layer starts with a zstd frame, or with a skippable one before it.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            let mut decoder = zstd::Decoder::with_buffer(layer)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            list_tar(decoder)
        }
        _ => list_tar(layer),
    }
}

fn list_tar(tar: impl Read) -> io::Result<Listing> {
    let (total, allowance) = (Cell::new(MAX_INFLATED), Cell::new(MAX_HEADERS));
    let mut archive = tar::Archive::new(LimitedReader(LimitedReader(tar, &total), &allowance));
    // Inflating in large pieces is a good deal faster than in those that `io::copy` would ask for.
    let (mut listing, mut buffer) = (Listing::default(), vec![0; 256 << 10]);
    for entry in archive.entries()? {
        let mut entry = entry?;
        // The header gives the size before any of the entry is inflated.
        if entry.size() > total.get() {
            return Err(too_large());
        }
        // A sparse file's holes are not in the tar, so its size would leave the next entry's headers too much.
        let stored = match entry.header().entry_type() {
            // PAX records may override the header's size, and do not belong with this type.
            EntryType::GNUSparse if entry.pax_extensions()?.is_some() => 0,
            EntryType::GNUSparse => entry.header().entry_size()?,
            _ => entry.size(),
        };
        allowance.set(stored + MAX_HEADERS);
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
        let node = match entry.header().entry_type() {
            EntryType::Directory => Inode::Directory,
            EntryType::Symlink if target.len() <= 4096 => Inode::Link(target.into()),
            EntryType::Link => listing.get(&parts(&target)).cloned().unwrap_or(Inode::File(File::Other)),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse
                if entry.header().mode()? & 0o111 != 0 =>
            {
                Inode::File(classify(&mut entry)?)
            }
            _ => Inode::File(File::NotExecutable),
        };
        if entry.header().entry_type() != EntryType::GNUSparse {
            while entry.read(&mut buffer)? > 0 {}
            allowance.set(MAX_HEADERS);
        }
        // Linux cannot open a longer path, so no program is there.
        if path.len() <= 4096 && parts(&path).len() <= 64 {
            listing.add(&parts(&path), node);
        }
        if listing.weight() > MAX_WEIGHT {
            return Err(io::Error::other("it holds too many files"));
        }
    }
    Ok(listing)
}

fn classify(file: &mut impl Read) -> io::Result<File> {
    let mut head = Vec::new();
    file.take(Platform::ELF_HEADER as u64).read_to_end(&mut head)?;
    if !head.starts_with(b"#!") {
        return Ok(Platform::architecture_of_elf(&head).map_or(File::Other, File::Elf));
    }
    file.take(SCRIPT_HEAD).read_to_end(&mut head)?;
    let text = String::from_utf8_lossy(&head);
    let words = || text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    Ok(File::Script(LAUNCHERS.map(|name| words().any(|word| word == name))))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sparse file of 1 GiB, and then a file with a name of `name` bytes. With `pax`, its header overstates its data.
    fn after_a_hole(name: usize, pax: bool) -> io::Result<Listing> {
        let (whole, data) = (1 << 30, if pax { 0 } else { 2 << 20 });
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_pax_extensions(pax.then_some(("size", &b"0"[..])))?;
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::GNUSparse);
        header.set_mode(0o644);
        header.set_size(if pax { whole } else { data });
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(whole);
        gnu.sparse[0].set_offset(whole - data);
        gnu.sparse[0].set_length(data);
        tar.append_data(&mut header, "hole", io::repeat(1).take(data))?;
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(0);
        tar.append_data(&mut header, "a".repeat(name), io::empty())?;
        list(&tar.into_inner()?[..])
    }

    #[test]
    fn a_hole_makes_no_room_for_a_long_name() {
        for pax in [false, true] {
            assert!(after_a_hole(1, pax).unwrap().get(&["a"]).is_some());
            assert_eq!(after_a_hole(2 << 20, pax).err().unwrap().to_string(), too_large().to_string());
        }
    }
}

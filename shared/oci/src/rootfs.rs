//! Finds a path among an image's layers, of which only the top few may have been read.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::layer::{File, Inode, Listing, parts};

/// Linux follows as many links.
const MAX_LINKS: usize = 40;

/// One verdict may take this many lookups. A real image takes a few thousand, and none may hold up the service.
const MAX_STEPS: usize = 200_000;

pub struct Rootfs<'a> {
    /// The top layer comes first.
    layers: &'a [Arc<Listing>],
    has_every_layer: bool,
    steps: Cell<usize>,
}

pub enum Undecided {
    /// The answer lies in a layer that has not been read.
    ReadMore,
    TooManySteps,
    /// No further layer would tell, for this reason.
    Unreadable(String),
}

/// A file is found under the path that it has once links are resolved.
pub(crate) type Found = Result<Option<(String, File)>, Undecided>;

impl<'a> Rootfs<'a> {
    pub fn new(layers: &'a [Arc<Listing>], has_every_layer: bool) -> Self {
        Self { layers, has_every_layer, steps: Cell::new(0) }
    }

    fn spend(&self, steps: usize) -> Result<(), Undecided> {
        self.steps.update(|spent| spent + steps);
        if self.steps.get() > MAX_STEPS { Err(Undecided::TooManySteps) } else { Ok(()) }
    }

    /// Returns what is at `path`, whose parents are known to be directories.
    fn node(&self, path: &[&str]) -> Result<Option<&Inode>, Undecided> {
        for layer in self.layers {
            self.spend(path.len())?;
            if let Some(node) = layer.get(path) {
                return Ok(Some(node).filter(|node| **node != Inode::Whiteout));
            }
            let replaced = |depth| layer.get(&path[..depth]).is_some_and(|parent| *parent != Inode::Directory);
            if (0..path.len()).any(|depth| replaced(depth) || layer.is_opaque(&path[..depth])) {
                return Ok(None);
            }
        }
        if self.has_every_layer { Ok(None) } else { Err(Undecided::ReadMore) }
    }

    /// Follows links, inside the image's root.
    pub(crate) fn file(&self, path: &str) -> Found {
        self.spend(1 + path.len() / 8)?;
        let (mut here, mut ahead, mut links) = (Vec::new(), VecDeque::from(parts(path)), 0);
        while let Some(part) = ahead.pop_front() {
            if part == ".." {
                here.pop();
                continue;
            }
            here.push(part);
            match self.node(&here)? {
                Some(Inode::Directory) => {}
                Some(Inode::File(file)) if ahead.is_empty() => {
                    return Ok(Some((format!("/{}", here.join("/")), *file)));
                }
                Some(Inode::Link(target)) if links < MAX_LINKS => {
                    links += 1;
                    self.spend(target.len() / 8)?;
                    here.truncate(if target.starts_with('/') { 0 } else { here.len() - 1 });
                    parts(target).into_iter().rev().for_each(|part| ahead.push_front(part));
                }
                _ => break,
            }
        }
        Ok(None)
    }
}

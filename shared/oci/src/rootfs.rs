//! Finding a path among an image's layers, of which only the top few may have been read. No I/O.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::layer::{File, Listing, Node, parts};

/// As in Linux.
const MAX_LINKS: usize = 40;

/// Looks into a layer, for one verdict. A real image takes a few thousand, and no image may hold up the service.
const MAX_STEPS: usize = 200_000;

pub(crate) struct Rootfs<'a> {
    /// From the top down.
    layers: &'a [Arc<Listing>],
    /// Whether they are all of the image's.
    whole: bool,
    steps: Cell<usize>,
}

pub(crate) enum Unsettled {
    /// The answer lies in a layer that has not been read.
    ReadMore,
    TooTangled,
}

/// A file, under the path that it really has.
pub(crate) type Found = Result<Option<(String, File)>, Unsettled>;

impl<'a> Rootfs<'a> {
    pub(crate) fn new(layers: &'a [Arc<Listing>], whole: bool) -> Self {
        Self { layers, whole, steps: Cell::new(0) }
    }

    fn spend(&self, steps: usize) -> Result<(), Unsettled> {
        self.steps.update(|spent| spent + steps);
        if self.steps.get() > MAX_STEPS { Err(Unsettled::TooTangled) } else { Ok(()) }
    }

    /// What is at `path`, whose parents are known to be directories.
    fn node(&self, path: &[&str]) -> Result<Option<&Node>, Unsettled> {
        for layer in self.layers {
            self.spend(path.len())?;
            if let Some(node) = layer.get(path) {
                return Ok(Some(node).filter(|node| **node != Node::Whiteout));
            }
            let replaced = |depth| layer.get(&path[..depth]).is_some_and(|parent| *parent != Node::Directory);
            if (0..path.len()).any(|depth| replaced(depth) || layer.is_opaque(&path[..depth])) {
                return Ok(None);
            }
        }
        if self.whole { Ok(None) } else { Err(Unsettled::ReadMore) }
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
                Some(Node::Directory) => {}
                Some(Node::File(file)) if ahead.is_empty() => return Ok(Some((format!("/{}", here.join("/")), *file))),
                Some(Node::Link(target)) if links < MAX_LINKS => {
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

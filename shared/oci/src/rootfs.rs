//! Finding a path among an image's layers, of which only the top few may have been read. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::layer::{File, Listing, Node, parts};

/// As in Linux.
const MAX_LINKS: usize = 40;

pub(crate) struct Rootfs<'a> {
    /// From the top down.
    pub(crate) layers: &'a [Arc<Listing>],
    /// Whether they are all of the image's.
    pub(crate) whole: bool,
}

/// The answer lies in a layer that has not been read.
pub(crate) struct ReadMore;

/// A file, under the path that it really has.
pub(crate) type Found = Result<Option<(String, File)>, ReadMore>;

impl Rootfs<'_> {
    /// What is at `path`, whose parents are known to be directories.
    fn node(&self, path: &[&str]) -> Result<Option<&Node>, ReadMore> {
        for layer in self.layers {
            if let Some(node) = layer.get(path) {
                return Ok(Some(node).filter(|node| **node != Node::Whiteout));
            }
            let replaced = |depth| layer.get(&path[..depth]).is_some_and(|parent| *parent != Node::Directory);
            if (0..path.len()).any(|depth| replaced(depth) || layer.is_opaque(&path[..depth])) {
                return Ok(None);
            }
        }
        if self.whole { Ok(None) } else { Err(ReadMore) }
    }

    /// Follows links, inside the image's root.
    pub(crate) fn file(&self, path: &str) -> Found {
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
                    here.truncate(if target.starts_with('/') { 0 } else { here.len() - 1 });
                    parts(target).into_iter().rev().for_each(|part| ahead.push_front(part));
                }
                _ => break,
            }
        }
        Ok(None)
    }
}

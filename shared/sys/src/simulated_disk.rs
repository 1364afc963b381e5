//! What the simulation changes about files. No released program turns it on.
//!
//! The files are real, but work on them is done on the simulation's own thread, so that it comes in a repeatable order.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Each piece of work takes this long before its effect, and as long after it, so that a kill can come at either point.
pub(crate) const LATENCY: Duration = Duration::from_millis(1);

thread_local! {
    /// This is `None` unless the thread runs a simulation.
    static FULL_DIRECTORIES: RefCell<Option<BTreeSet<PathBuf>>> = const { RefCell::new(None) };
}

/// Turns the simulated disk on for this thread, with room everywhere.
pub fn start() {
    FULL_DIRECTORIES.set(Some(BTreeSet::new()));
}

/// No file can be written below a directory that is full.
pub fn set_full(directory: &Path, is_full: bool) {
    FULL_DIRECTORIES.with_borrow_mut(|full| {
        let full = full.get_or_insert_default();
        if is_full { full.insert(directory.into()) } else { full.remove(directory) }
    });
}

pub(crate) fn is_on() -> bool {
    FULL_DIRECTORIES.with_borrow(Option::is_some)
}

pub(crate) fn check_room(path: &Path) -> io::Result<()> {
    let is_full = FULL_DIRECTORIES.with_borrow(|full| full.iter().flatten().any(|full| path.starts_with(full)));
    if is_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

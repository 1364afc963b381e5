//! Notices at once when a file may have changed.

use std::future::pending;
use std::path::Path;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe::Receiver;

/// A certificate and its key, or a file and its rename, come this close together.
const SETTLE: Duration = Duration::from_millis(10);

/// It is only a hint. The kernel limits watches, and tells of no change that another machine makes, so the files must
/// also be looked at now and then.
pub struct FileWatcher(Option<Receiver>);

impl Default for FileWatcher {
    fn default() -> Self {
        if crate::simulated_disk::is_on() {
            return Self(None);
        }
        let made = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(Into::into)
            .and_then(Receiver::from_owned_fd_unchecked);
        Self(
            made.inspect_err(|error| tracing::warn!("a changed file is noticed only after a moment: inotify: {error}"))
                .ok(),
        )
    }
}

impl FileWatcher {
    /// Watches the directory that holds `path`, since files are replaced by renaming, and all that a link leads to.
    pub fn add(&self, path: &Path) {
        let Some(watcher) = &self.0 else { return };
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::CREATE | WatchFlags::ATTRIB;
        for path in [std::path::absolute(path), path.canonicalize()].into_iter().flatten() {
            for watched in path.ancestors().take(2) {
                let _ = inotify::add_watch(watcher, watched, events);
            }
        }
    }

    /// Returns after something has happened to a watched file, or beside it.
    pub async fn changed(&self) {
        let Some(watcher) = &self.0 else { return pending().await };
        let mut events = [0; 1024];
        // Being readable may only be left over from the last events.
        while watcher.try_read(&mut events).is_err() {
            if watcher.readable().await.is_err() {
                return pending().await;
            }
        }
        tokio::time::sleep(SETTLE).await;
        while watcher.try_read(&mut events).is_ok() {}
    }
}

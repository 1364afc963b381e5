//! A value that many tasks wait on.

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// Waiters are woken in the order in which they came. tokio's `watch` wakes them in a random one, which the simulation
/// could not repeat.
#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    pub fn get(&self) -> MutexGuard<'_, T> {
        self.value.lock()
    }

    pub fn set(&self, value: T) {
        *self.value.lock() = value;
        self.changed.notify_waiters();
    }

    /// Ends at the first change after this call, even one that comes before the result is awaited.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Looks at the value now and after each change, until `look` finds something.
    pub async fn until<R>(&self, look: impl Fn(&T) -> Option<R>) -> R {
        loop {
            let changed = self.changed();
            if let Some(found) = look(&self.get()) {
                return found;
            }
            changed.await;
        }
    }
}

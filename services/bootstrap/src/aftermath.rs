//! Registrations that come back by themselves.
//!
//! An agent with central service configuration registers a proxy again whenever its defaults are read anew, as after
//! an election. If that crosses a deregistration, it can land last. No pass would look for it then.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::Locks;
use pillion_schemas::Key;

use crate::patrol::Patrol;
use crate::wanted::RESOURCE;

const PAUSE: Duration = Duration::from_secs(1);
const LOOKS: u8 = 5;

#[derive(Clone)]
pub(crate) struct Removed {
    pub(crate) key: Key,
    pub(crate) id: String,
    pub(crate) name: String,
    /// With the token that removed it, in its namespace and partition.
    pub(crate) consul: Consul,
}

#[derive(Default)]
pub(crate) struct Aftermath {
    /// Each with the looks that it has left.
    removed: Mutex<Vec<(Removed, u8)>>,
    /// By the proxy's name.
    locks: Locks,
}

impl Aftermath {
    pub(crate) fn follow(&self, removed: Removed) {
        self.removed.lock().push((removed, LOOKS));
    }

    /// For a proxy that the patrol knows, nothing is removed here once this has returned.
    pub(crate) async fn stand_back(&self, key: &Key) {
        drop(self.locks.lock(key.name.as_str()).await);
    }

    /// For a proxy that is handed back, whose services have the mark until that is done.
    pub(crate) async fn forget(&self, key: &Key) {
        let _alone = self.locks.lock(key.name.as_str()).await;
        self.removed.lock().retain(|(removed, _)| removed.key != *key);
    }

    pub(crate) async fn run(&self, patrol: &Patrol) -> Infallible {
        loop {
            tokio::time::sleep(PAUSE).await;
            let due = self.removed.lock().clone();
            for (removed, _) in &due {
                self.look(removed, patrol).await;
            }
            self.removed.lock().retain_mut(|(_, looks)| {
                *looks -= 1;
                *looks > 0
            });
        }
    }

    async fn look(&self, Removed { key, id, name, consul }: &Removed, patrol: &Patrol) {
        let Ok(Some(found)) = consul.service(id, name).await else { return };
        let _alone = self.locks.lock(key.name.as_str()).await;
        let is_followed = self.removed.lock().iter().any(|(removed, _)| removed.key == *key);
        // A proxy that is there again, or still, decides for itself.
        if is_followed && found.meta(RESOURCE) == Some(key.name.as_str()) && !patrol.unsettle(key) {
            tracing::warn!(resource = %key, id, "Consul has brought a registration back; removing it again");
            let _ = consul.deregister(id, name).await;
        }
    }
}

//! Registrations that come back by themselves.
//!
//! An agent with central service configuration registers a proxy again whenever its defaults are read anew, as after
//! an election. If that crosses a deregistration, it waits for the agent's lock and lands last. So a removal is stored
//! before it is made, is outlasted before it is reported, and is watched for a while after that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use pillion_consul::Consul;
use pillion_runtime::Store;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Proxy, Registration};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Kind, Reason, SecretName, Segment};
use pillion_sys::Locks;
use serde::{Deserialize, Serialize};

use crate::patrol::Patrol;
use crate::plan::is_ours;
use crate::tokens::{Tokens, is_refusal};

const PAUSE: Duration = Duration::from_secs(1);
/// Only those that the agent answers count.
const LOOKS: u8 = 5;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Removal {
    pub(crate) name: String,
    /// The one that registered it.
    pub(crate) secret: Option<SecretName>,
    pub(crate) is_proxy: bool,
}

/// By identity.
pub(crate) type Removals = BTreeMap<String, Removal>;

/// Returns once a proxy that was deregistered has stayed away. One that is not `ours` is left alone.
pub(crate) async fn outlast(
    consul: &Consul,
    id: &str,
    name: &str,
    ours: impl Fn(&Registration) -> bool,
) -> Result<(), Fault> {
    let mut quiet = 0;
    for _ in 0..20 {
        match consul.service(id, name).await? {
            Some(found) if !ours(&found) => return Ok(()),
            None if quiet == 3 => return Ok(()),
            None if quiet > 0 => quiet += 1,
            // Even if it is not there: with no ACLs, this call queues behind a registration that waits for the lock.
            found => {
                consul.deregister(id, name).await?;
                quiet = u8::from(found.is_none());
            }
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Err(Fault::awaited(Reason::NotConverging, format!("{} is registered again each time it is removed", quote(id))))
}

/// A restart begins it anew.
#[derive(Default)]
struct Progress {
    is_outlasted: bool,
    looks: u8,
}

pub(crate) struct Aftermath {
    /// These three go by the resource's name.
    stored: Store<Removals>,
    progress: Mutex<HashMap<String, Progress>>,
    locks: Locks,
    tokens: Tokens,
}

impl Aftermath {
    pub(crate) fn new(stored: Store<Removals>, tokens: Tokens) -> Self {
        Self { stored, progress: Mutex::default(), locks: Locks::default(), tokens }
    }

    fn removals(&self, key: &Key) -> Removals {
        self.stored.get(key.name.as_str()).ok().flatten().unwrap_or_default()
    }

    async fn change(&self, key: &Key, change: impl FnOnce(&mut Removals)) -> Result<(), Fault> {
        let _alone = self.locks.lock(key.name.as_str()).await;
        let mut all = self.removals(key);
        change(&mut all);
        if all.is_empty() {
            self.progress.lock().remove(key.name.as_str());
        }
        self.stored.put(key.name.as_str(), Some(&all).filter(|all| !all.is_empty())).await
    }

    /// Call this before they are deregistered.
    pub(crate) async fn follow(&self, key: &Key, removals: Removals) -> Result<(), Fault> {
        self.change(key, |all| {
            all.extend(removals);
            self.progress.lock().remove(key.name.as_str());
        })
        .await
    }

    /// For identities that are wanted again. Nothing is removed here under them once this has returned.
    pub(crate) async fn stand_back(&self, key: &Key, wanted: &BTreeSet<String>) -> Result<(), Fault> {
        self.change(key, |all| all.retain(|identity, _| !wanted.contains(identity))).await
    }

    /// For a proxy that is handed back, whose services have the mark until that is done.
    pub(crate) async fn forget(&self, key: &Key) -> Result<(), Fault> {
        self.change(key, Removals::clear).await
    }

    /// The removed proxies that this process has yet to [outlast].
    pub(crate) fn in_doubt(&self, key: &Key) -> Removals {
        let is_outlasted = self.progress.lock().get(key.name.as_str()).is_some_and(|progress| progress.is_outlasted);
        self.removals(key).into_iter().filter(|(_, removal)| removal.is_proxy && !is_outlasted).collect()
    }

    pub(crate) fn note_outlasted(&self, key: &Key) {
        if !self.removals(key).is_empty() {
            self.progress.lock().entry(key.name.to_string()).or_default().is_outlasted = true;
        }
    }

    pub(crate) async fn run(&self, node: &Segment, patrol: &Patrol) -> Infallible {
        loop {
            tokio::time::sleep(PAUSE).await;
            for key in self.stored.names().iter().filter_map(|name| Key::new(Proxy::NAME, node.as_str(), name).ok()) {
                if let Err(fault) = self.watch(&key, patrol).await {
                    tracing::debug!(resource = %key, %fault, "cannot look for registrations that have come back");
                }
            }
        }
    }

    async fn watch(&self, key: &Key, patrol: &Patrol) -> Result<(), Fault> {
        for (identity, removal) in self.removals(key) {
            match self.look(key, &identity, &removal, patrol).await {
                // No later look would be let in either.
                Err(fault) if is_refusal(&fault) => {}
                looked => looked?,
            }
        }
        self.change(key, |all| {
            let mut progress = self.progress.lock();
            let looks = &mut progress.entry(key.name.to_string()).or_default().looks;
            *looks = looks.saturating_add(1);
            if *looks >= LOOKS {
                all.clear();
            }
        })
        .await
    }

    async fn look(&self, key: &Key, identity: &str, removal: &Removal, patrol: &Patrol) -> Result<(), Fault> {
        let ((tenancy, id), name) = (Tenancy::split(identity), &removal.name);
        let (consul, secret) = (self.tokens.own.within(&tenancy), removal.secret.as_ref());
        let read = |consul: Consul| async move { consul.service(id, name).await };
        let Some(found) = self.tokens.by_any(&consul, secret, read).await? else { return Ok(()) };
        let _alone = self.locks.lock(key.name.as_str()).await;
        // A proxy that is there again, or still, decides for itself.
        if self.removals(key).contains_key(identity) && is_ours(key, &found) && !patrol.unsettle(key) {
            tracing::warn!(resource = %key, id, "Consul has brought a registration back; removing it again");
            let remove = |consul: Consul| async move { consul.deregister(id, name).await };
            self.tokens.by_any(&consul, secret, remove).await?;
            self.progress.lock().remove(key.name.as_str());
        }
        Ok(())
    }
}

//! Whether the services that keep resources true are running.

use std::collections::HashMap;
use std::time::Duration;

use pillion_bus::{Error, Provider};
use pillion_schemas::kinds::claim::{Claim, plugin_of};
use pillion_schemas::{Key, Kind, State, Status, kinds};

use crate::client::Client;
use crate::stored::StoredResource;

/// Services get this long to answer a ping. There is no list of those that should, so silence is all that tells.
pub const PING_TIMEOUT: Duration = Duration::from_secs(1);
/// A service that is being restarted gets this many pings.
pub(crate) const PINGS: usize = 3;
/// The node's half of the CSI service announces itself as this kind.
const CSI_NODE: &str = "csi-node";

/// A resource whose services have to be running.
pub(crate) struct Dependent {
    key: Key,
    /// An old `ready` counts only once a running service has made its first round of passes, or has run for 15 s.
    is_ready: bool,
    is_mounted: bool,
}

impl Dependent {
    pub(crate) fn new(key: &Key, current: Option<&Status>) -> Self {
        let ready = current.filter(|status| status.state == State::Ready);
        let has_path = ready.is_some_and(|status| status.result.contains_key("path"));
        Self { key: key.clone(), is_ready: ready.is_some(), is_mounted: has_path && key.kind.as_str() == Claim::NAME }
    }

    /// Returns `None` for a name that no service would take.
    pub(crate) fn of(stored: &StoredResource) -> Option<Self> {
        Some(Self::new(&stored.key.parse().ok()?, stored.current_status()))
    }
}

pub(crate) struct MissingService {
    pub(crate) cause: String,
    pub(crate) fix: String,
}

/// What the services that answered a ping serve: a kind, a scope or `*`, and the first segment of a name or nothing.
/// The value says whether one of them is more than a standby.
#[derive(Default)]
pub struct Liveness(HashMap<[String; 3], bool>);

impl Liveness {
    pub(crate) fn add(&mut self, provider: &Provider) {
        let served = [provider.kind.clone(), provider.scope.clone(), provider.name_prefix.clone().unwrap_or_default()];
        *self.0.entry(served).or_default() |= !provider.is_standing_by;
    }

    /// Returns `None` if not even a standby serves such a resource.
    fn is_active(&self, kind: &str, scope: &str, name: &str) -> Option<bool> {
        let prefix = name.split('.').next().unwrap_or_default();
        let matching = [[kind, scope, ""], [kind, "*", ""], [kind, "*", prefix]];
        matching.iter().filter_map(|served| self.0.get(&served.map(String::from)).copied()).max()
    }

    fn is_active_for(&self, key: &Key) -> Option<bool> {
        self.is_active(key.kind.as_str(), key.scope.as_str(), key.name.as_str())
    }

    /// A resource is unconfirmed if its service is there, but has yet to say whether it is still `ready`.
    pub(crate) fn is_unconfirmed(&self, dependent: &Dependent) -> bool {
        dependent.is_ready && self.is_active_for(&dependent.key) == Some(false)
    }

    /// A message may be withdrawn only if no service has ever answered it, and none is there to finish its tombstone.
    pub(crate) fn has_never_served(&self, key: &Key, stored: &StoredResource) -> bool {
        stored.status().is_none() && self.is_active_for(key).is_none()
    }

    /// Says whether the service of this resource has answered, even as a standby.
    pub fn has_heard(&self, key: &Key) -> bool {
        self.is_active_for(key).is_some()
    }

    pub(crate) fn missing_for(&self, dependent: &Dependent) -> Option<MissingService> {
        let scope = dependent.key.scope.as_str();
        let (cause, fix) = if self.is_active_for(&dependent.key).is_none() {
            not_served(&dependent.key)
        } else if self.is_unconfirmed(dependent) {
            let cause = "its service is standing by, or has only just started, and has not looked at it";
            (cause.into(), "wait for it to take over, which takes up to 15 s".into())
        } else if dependent.is_mounted && self.is_active(CSI_NODE, scope, "").is_none() {
            let fix = format!(
                "run `pillion serve csi node --node {scope}`, or if the machine is dead, `pillion volume detach`"
            );
            (format!("the CSI service of the node `{scope}` does not answer"), fix)
        } else {
            return None;
        };
        Some(MissingService { cause, fix })
    }
}

/// Returns the cause and the fix for a resource that no service serves.
fn not_served(key: &Key) -> (String, String) {
    let Key { kind, scope, .. } = key;
    let command = kinds::find(kind.as_str()).map_or("", |kind| kind.served_by).replace("{scope}", scope.as_str());
    if let Some(plugin) = plugin_of(key).filter(|_| command.contains("PLUGIN")) {
        let fix = format!("check the name, or run `{}`", command.replace("PLUGIN", plugin.as_str()));
        return (format!("no service serves {kind} for the plugin `{plugin}`"), fix);
    }
    (format!("no service serves {kind} in the scope `{scope}`"), format!("check the scope, or run `{command}`"))
}

impl Client {
    /// Pings once, and takes every answer that comes in time.
    pub async fn liveness(&self) -> Result<Liveness, Error> {
        let mut liveness = Liveness::default();
        self.bus.providers(PING_TIMEOUT, |_| false).await?.iter().for_each(|provider| liveness.add(provider));
        Ok(liveness)
    }

    /// Pings the services, `times` at most, until every one of `dependents` has those that it needs.
    pub(crate) async fn ping(
        &self,
        times: usize,
        dependents: impl Iterator<Item = Dependent>,
    ) -> Result<Liveness, Error> {
        let mut unserved = Vec::from_iter(dependents);
        let mut liveness = Liveness::default();
        for _ in 0..times {
            if unserved.is_empty() {
                break;
            }
            let is_enough = |provider: &Provider| {
                liveness.add(provider);
                while unserved.pop_if(|dependent| liveness.missing_for(dependent).is_none()).is_some() {}
                unserved.is_empty()
            };
            self.bus.providers(PING_TIMEOUT, is_enough).await?;
        }
        Ok(liveness)
    }
}

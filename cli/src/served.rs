//! Whether the services that keep resources true are running.

use std::collections::HashMap;

use pillion_bus::{Bus, Error, Provider};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::{Key, Kind, State, Status};

use crate::fleet::Entry;
use crate::services;

/// A service that is being restarted gets this many questions, a second apart.
const ROUNDS: usize = 3;
/// What the node's half of the CSI service announces.
const CSI_NODE: &str = "csi-node";

/// A resource that needs its services.
pub(crate) struct Need {
    key: Key,
    /// An old `ready` is only as good as the last look that a service has had.
    is_ready: bool,
    is_mounted: bool,
}

impl Need {
    pub(crate) fn new(key: Key, answer: Option<&Status>) -> Self {
        let ready = answer.filter(|status| status.state == State::Ready);
        let is_mounted =
            key.kind.as_str() == Claim::NAME && ready.is_some_and(|status| status.result.contains_key("path"));
        Self { key, is_ready: ready.is_some(), is_mounted }
    }

    /// `None` for a name that no service would take.
    pub(crate) fn of(entry: &Entry) -> Option<Self> {
        Some(Self::new(entry.key.parse().ok()?, entry.answer()))
    }
}

/// A kind, a scope or `*`, and the start of a name or nothing.
type Beat = [String; 3];

/// What the services that answered serve, and whether one of them is more than a standby.
#[derive(Default)]
pub(crate) struct Served(HashMap<Beat, bool>);

impl Served {
    fn add(&mut self, provider: &Provider) {
        let beat = [provider.kind.clone(), provider.scope.clone(), provider.name_prefix.clone().unwrap_or_default()];
        *self.0.entry(beat).or_default() |= !provider.is_standing_by;
    }

    /// `None` if nothing serves it.
    fn is_active(&self, kind: &str, scope: &str, first: &str) -> Option<bool> {
        let beats = [(scope, ""), ("*", ""), ("*", first)].map(|(scope, first)| [kind, scope, first].map(String::from));
        beats.iter().filter_map(|beat| self.0.get(beat).copied()).max()
    }

    fn is_active_for(&self, key: &Key) -> Option<bool> {
        self.is_active(key.kind.as_str(), key.scope.as_str(), key.name.as_str().split('.').next().unwrap_or_default())
    }

    /// Whether a service is there, and has yet to say if the resource is still `ready`.
    pub(crate) fn is_about_to_look(&self, need: &Need) -> bool {
        need.is_ready && self.is_active_for(&need.key) == Some(false)
    }

    /// The cause and the fix, if a service that the resource needs is not there.
    pub(crate) fn lack(&self, need @ Need { key, is_mounted, .. }: &Need) -> Option<(String, String)> {
        let scope = key.scope.as_str();
        if self.is_active_for(key).is_none() {
            return Some(services::nobody_serves(key));
        }
        if self.is_about_to_look(need) {
            let cause = "its service is standing by, or has only just started, and has not looked at it";
            return Some((cause.into(), "wait for it to take over, which takes up to 15 s".into()));
        }
        (*is_mounted && self.is_active(CSI_NODE, scope, "").is_none()).then(|| {
            let fix = format!(
                "run `pillion serve csi node --node {scope}`, or if the machine is dead, `pillion volume detach`"
            );
            (format!("the CSI service of the node `{scope}` does not answer"), fix)
        })
    }

    /// Asks until every need is met, or the rounds are over.
    pub(crate) async fn ask(bus: &Bus, needs: impl IntoIterator<Item = Need>) -> Result<Self, Error> {
        Self::ask_within(ROUNDS, bus, Vec::from_iter(needs)).await
    }

    pub(crate) async fn ask_within(rounds: usize, bus: &Bus, mut open: Vec<Need>) -> Result<Self, Error> {
        let mut served = Self::default();
        for _ in 0..rounds {
            if open.is_empty() {
                break;
            }
            bus.providers(services::PATIENCE, |provider| {
                served.add(provider);
                while open.pop_if(|need| served.lack(need).is_none()).is_some() {}
                open.is_empty()
            })
            .await?;
        }
        Ok(served)
    }
}

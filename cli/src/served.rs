//! Whether the services that keep resources true are running.

use std::collections::HashSet;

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
    is_mounted: bool,
}

impl Need {
    pub(crate) fn new(key: Key, answer: Option<&Status>) -> Self {
        let is_mounted = |status: &Status| status.state == State::Ready && status.result.contains_key("path");
        Self { is_mounted: key.kind.as_str() == Claim::NAME && answer.is_some_and(is_mounted), key }
    }

    /// `None` for a name that no service would take.
    pub(crate) fn of(entry: &Entry) -> Option<Self> {
        Some(Self::new(entry.key.parse().ok()?, entry.answer()))
    }
}

/// A kind, a scope or `*`, and the start of a name or nothing.
type Beat = [String; 3];

/// What the services that answered serve.
#[derive(Default)]
pub(crate) struct Served(HashSet<Beat>);

impl Served {
    fn add(&mut self, provider: &Provider) {
        self.0.insert([
            provider.kind.clone(),
            provider.scope.clone(),
            provider.name_prefix.clone().unwrap_or_default(),
        ]);
    }

    fn has(&self, kind: &str, scope: &str, first: &str) -> bool {
        [(scope, ""), ("*", ""), ("*", first)]
            .iter()
            .any(|(scope, first)| self.0.contains(&[kind, scope, first].map(String::from)))
    }

    /// The cause and the fix, if a service that the resource needs is not there.
    pub(crate) fn lack(&self, Need { key, is_mounted }: &Need) -> Option<(String, String)> {
        let (kind, scope) = (key.kind.as_str(), key.scope.as_str());
        if !self.has(kind, scope, key.name.as_str().split('.').next().unwrap_or_default()) {
            return Some(services::nobody_serves(key));
        }
        (*is_mounted && !self.has(CSI_NODE, scope, "")).then(|| {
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

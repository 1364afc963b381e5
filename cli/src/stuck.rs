//! Which resources need someone, including those that no service can speak for.

use std::collections::HashSet;
use std::time::SystemTime;

use pillion_bus::{Bus, Error, Provider};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::text::{LINE_LIMIT, one_line};
use pillion_schemas::{Key, Kind, Reason, State, Status, Timestamp};

use crate::fleet::{Entry, Fleet};
use crate::services;

/// A service that is being restarted gets this many questions, a second apart.
const ROUNDS: usize = 3;
/// What the node's half of the CSI service announces.
const CSI_NODE: &str = "csi-node";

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
    fn lack(&self, key: &Key, entry: &Entry) -> Option<(String, String)> {
        let (kind, scope) = (key.kind.as_str(), key.scope.as_str());
        if !self.has(kind, scope, key.name.as_str().split('.').next().unwrap_or_default()) {
            return Some(services::nobody_serves(key));
        }
        let is_mounted =
            kind == Claim::NAME && entry.is_in(State::Ready) && entry.status()?.result.contains_key("path");
        (is_mounted && !self.has(CSI_NODE, scope, "")).then(|| {
            let fix = format!(
                "run `pillion serve csi node --node {scope}`, or if the machine is dead, `pillion volume detach`"
            );
            (format!("the CSI service of the node `{scope}` does not answer"), fix)
        })
    }

    /// Asks until every resource is spoken for, or the rounds are over.
    pub(crate) async fn ask(bus: &Bus, fleet: &Fleet) -> Result<Self, Error> {
        let (mut served, mut open) = (Self::default(), fleet.in_order());
        open.retain(|(_, entry)| !entry.is_in(State::Deleted));
        for _ in 0..ROUNDS {
            if open.is_empty() {
                break;
            }
            bus.providers(services::PATIENCE, |provider| {
                served.add(provider);
                while open.pop_if(|(key, entry)| served.lack(key, entry).is_none()).is_some() {}
                open.is_empty()
            })
            .await?;
        }
        Ok(served)
    }
}

/// Why a resource is not as it should be, as a status.
pub(crate) struct Trouble {
    pub(crate) status: Status,
    /// It was ready when its service stopped, and nothing records when that was.
    pub(crate) is_undated: bool,
}

/// `None` if it is ready or deleted, and its service runs. No I/O.
pub(crate) fn trouble(entry: &Entry, served: &Served, now: Timestamp) -> Option<Trouble> {
    let Ok(key) = entry.key.parse::<Key>() else { return None };
    if entry.is_in(State::Deleted) {
        return None;
    }
    let unready = entry.status().filter(|status| !matches!(status.state, State::Ready | State::Deleted));
    let unanswered = entry.message.as_ref().filter(|_| entry.answer().is_none());
    // A status is written back when NATS comes back empty, which dates the loss.
    let lost = entry.report.as_ref().filter(|_| entry.is_lost()).map(|report| report.at);
    let since = unready.map(|status| status.since).or(unanswered.map(|message| message.at)).or(lost);
    let (reason, (cause, fix)) = match (served.lack(&key, entry), entry.status()) {
        (Some((cause, fix)), None) => {
            (Reason::NotServed, (cause, format!("{fix}; `pillion delete --withdraw` takes the message back")))
        }
        (Some(lack), Some(_)) => (Reason::ServiceStopped, lack),
        (None, _) if unanswered.is_some() => (
            Reason::NotPickedUp,
            ("its service runs, but has not answered the last message".into(), Reason::NotPickedUp.fix().into()),
        ),
        (None, _) if unready.is_none() && entry.is_lost() => (
            Reason::SpecLost,
            ("it is kept as it was, but NATS no longer has its spec".into(), Reason::SpecLost.fix().into()),
        ),
        (None, _) => return unready.map(|status| Trouble { status: status.clone(), is_undated: false }),
    };
    let status = Status {
        format: Status::FORMAT,
        kind: key.kind.to_string(),
        scope: key.scope.to_string(),
        name: key.name.to_string(),
        generation: entry.answer().map_or(entry.generation(), |status| status.generation),
        digest: None,
        stored_at: None,
        state: State::Stalled,
        reason: Some(reason.into()),
        since: since.unwrap_or(now),
        message: Some(one_line(&cause, LINE_LIMIT)),
        hint: Some(one_line(&(fix[..1].to_uppercase() + &fix[1..]), LINE_LIMIT)),
        policy: None,
        docs: Some(format!("pillion explain {reason}")),
        enforced: None,
        labels: entry.labels(),
        warnings: Vec::new(),
        result: entry.status().map(|status| status.result.clone()).unwrap_or_default(),
    };
    // A new message must not hide a stopped service for as long again.
    Some(Trouble { status, is_undated: reason == Reason::ServiceStopped })
}

pub(crate) async fn survey(bus: &Bus, filter: &str) -> Result<(Fleet, Vec<Trouble>), Error> {
    let fleet = Fleet::read(bus, filter).await?;
    let (served, now) = (Served::ask(bus, &fleet).await?, SystemTime::now().into());
    let troubles = fleet.entries().filter_map(|entry| trouble(entry, &served, now)).collect();
    Ok((fleet, troubles))
}

//! What to write and delete. No I/O.

use std::fmt;

use pillion_consul::ConfigEntry;
use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Entry, IngressResult, IngressSpec};
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Key, Reason, Token};

use crate::compare::same;

/// Ownership is written into the entry itself, so that it outlives the bus.
const OWNER: &str = "pillion-owner";
const RESOURCE: &str = "pillion-resource";

pub(crate) struct Seen {
    pub(crate) owner: Token,
    /// The entry under the spec's name.
    pub(crate) current: Option<ConfigEntry>,
    /// Entries that this resource may have left behind.
    pub(crate) others: Vec<ConfigEntry>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Write(ConfigEntry),
    Delete(ConfigEntry),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(entry) => write!(f, "write the entry {}", quote(&entry.name)),
            Self::Delete(entry) => write!(f, "delete the entry {}", quote(&entry.name)),
        }
    }
}

pub(crate) fn plan(goal: &Goal<IngressSpec>, seen: &Seen) -> Result<Plan<Step, IngressResult>, Fault> {
    let ours = |entry: &ConfigEntry| {
        entry.meta(OWNER) == Some(seen.owner.as_str()) && entry.meta(RESOURCE) == Some(goal.key.name.as_str())
    };
    let deletions: Vec<_> = seen.others.iter().filter(|entry| ours(entry)).cloned().map(Step::Delete).collect();
    let Some(spec) = goal.wanted() else {
        return Ok(if deletions.is_empty() { Plan::Gone } else { Plan::Do(deletions) });
    };
    if spec.manage_protocols {
        return Err(Fault::stalled(
            Reason::Unsupported,
            "`manage_protocols` cannot be met: this version does not write service-defaults",
        ));
    }
    if let Some(foreign) = seen.current.as_ref().filter(|entry| !ours(entry) && !spec.adopt) {
        return Err(not_ours(foreign, &seen.owner));
    }

    let modify_index = seen.current.as_ref().map_or(0, |entry| entry.modify_index);
    let wanted = wanted(&goal.key, spec, &seen.owner, modify_index);
    // A renamed gateway's old entry goes only once the new one has been seen.
    Ok(match &seen.current {
        Some(current) if same(current, &wanted) && deletions.is_empty() => {
            Plan::Ready(IngressResult { modify_index }, Vec::new())
        }
        Some(current) if same(current, &wanted) => Plan::Do(deletions),
        _ => Plan::Do(vec![Step::Write(wanted)]),
    })
}

fn wanted(key: &Key, spec: &IngressSpec, owner: &Token, modify_index: u64) -> ConfigEntry {
    let Entry { mut meta, listeners, rest: mut fields, .. } = spec.entry.clone();
    meta.extend([(OWNER.into(), owner.to_string()), (RESOURCE.into(), key.name.to_string())]);
    fields.insert("Listeners".into(), serde_json::json!(listeners));
    ConfigEntry { kind: ENTRY_KIND.into(), name: spec.entry_name(key).into(), meta: Some(meta), modify_index, fields }
}

fn not_ours(entry: &ConfigEntry, us: &Token) -> Fault {
    let (reason, whose) = match (entry.meta(OWNER), entry.meta(RESOURCE)) {
        (Some(owner), Some(resource)) if owner == us.as_str() => {
            (Reason::Conflict, format!("belongs to the ingress {}", quote(resource)))
        }
        (Some(owner), _) => (Reason::NotOwned, format!("belongs to the installation {}", quote(owner))),
        (None, _) => (Reason::NotOwned, "was not written by pillion".into()),
    };
    Fault::stalled(reason, format!("the entry {} {whose}", quote(&entry.name))).with_hint(Reason::NotOwned.fix())
}

#[cfg(test)]
mod tests {
    use pillion_runtime::Want;
    use serde_json::{Value, json};

    use super::*;

    fn stored(name: &str, resource: &str, tls: bool) -> ConfigEntry {
        let entry = json!({"Kind": ENTRY_KIND, "Name": name, "TLS": {"Enabled": tls}, "CreateIndex": 3, "ModifyIndex": 7,
            "Namespace": "default", "Defaults": {"MaxConnections": 0}, "Meta": {OWNER: "us", RESOURCE: resource},
            "Listeners": [{"Port": 80, "Protocol": "tcp", "Services": [{"Name": "web", "Hosts": null}]}]});
        serde_json::from_value(entry).unwrap()
    }

    fn spec(tls: bool) -> Value {
        json!({"entry": {"tls": {"enabled": tls}, "listeners": [{"port": 80, "services": [{"name": "web"}]}]}})
    }

    fn steps(
        spec: Option<Value>,
        current: Option<ConfigEntry>,
        others: Vec<ConfigEntry>,
    ) -> Result<Vec<String>, Reason> {
        let want = spec.map_or(Want::Gone(None), |spec| Want::Present(serde_json::from_value(spec).unwrap()));
        let goal = Goal { key: "ingress.dc1.edge".parse().unwrap(), want, stale: Default::default() };
        match plan(&goal, &Seen { owner: "us".parse().unwrap(), current, others }).map_err(|fault| fault.reason)? {
            Plan::Do(steps) => Ok(steps.iter().map(ToString::to_string).collect()),
            _ => Ok(Vec::new()),
        }
    }

    #[test]
    fn what_consul_fills_in_is_no_difference_but_what_it_holds_beyond_the_spec_is() {
        for tls in [false, true] {
            assert_eq!(steps(Some(spec(tls)), Some(stored("edge", "edge", tls)), vec![]), Ok(vec![]));
            assert_eq!(
                steps(Some(spec(tls)), Some(stored("edge", "edge", !tls)), vec![]).unwrap(),
                ["write the entry `edge`"]
            );
        }
    }

    #[test]
    fn what_consul_coerces_is_no_difference() {
        let mut loose = spec(true);
        loose["entry"]["tls"] = json!([{"enabled": "true"}]);
        assert_eq!(steps(Some(loose), Some(stored("edge", "edge", true)), vec![]), Ok(vec![]));
    }

    #[test]
    fn a_rename_writes_before_it_deletes() {
        let old = vec![stored("old", "edge", false)];
        assert_eq!(steps(Some(spec(false)), None, old.clone()).unwrap(), ["write the entry `edge`"]);
        assert_eq!(
            steps(Some(spec(false)), Some(stored("edge", "edge", false)), old).unwrap(),
            ["delete the entry `old`"]
        );
    }

    #[test]
    fn only_our_own_entries_are_touched() {
        let by_hand = ConfigEntry { meta: None, ..stored("edge", "", false) };
        assert_eq!(steps(Some(spec(true)), Some(by_hand.clone()), vec![]), Err(Reason::NotOwned));
        assert_eq!(steps(Some(spec(true)), Some(stored("edge", "other", false)), vec![]), Err(Reason::Conflict));
        assert_eq!(steps(None, None, vec![by_hand, stored("b", "other", false)]), Ok(vec![]));
    }
}

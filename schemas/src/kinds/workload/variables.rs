//! The `${NOMAD_...}` variables in a service's text.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::{Service, WorkloadSpec};
use crate::Invalid;
use crate::text::{LINE_LIMIT, one_line, quote};

const OF_GROUP: [&str; 3] = ["ALLOC_ID", "JOB_NAME", "GROUP_NAME"];
const OF_TASK: [&str; 6] = ["TASK_NAME", "ALLOC_DIR", "TASK_DIR", "SECRETS_DIR", "CPU_LIMIT", "MEMORY_LIMIT"];
const OF_PORT: [&str; 7] = ["PORT", "ALLOC_PORT", "HOST_PORT", "IP", "HOST_IP", "ADDR", "HOST_ADDR"];
const OF_UPSTREAM: [&str; 3] = ["UPSTREAM_ADDR", "UPSTREAM_IP", "UPSTREAM_PORT"];

/// Spells a port's label or a service's name as it is written in a variable's name.
pub fn variable(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

fn fill_config(config: &mut Map<String, Value>, fill: &mut impl FnMut(&str) -> String) {
    fn walk(value: &mut Value, fill: &mut impl FnMut(&str) -> String) {
        match value {
            Value::String(text) => *text = fill(text),
            Value::Array(items) => items.iter_mut().for_each(|item| walk(item, fill)),
            Value::Object(fields) => fill_config(fields, fill),
            _ => {}
        }
    }
    config.values_mut().for_each(|value| walk(value, fill));
}

impl Service {
    /// Makes a copy in which each text that goes to Consul has been through `fill`.
    pub fn filled(&self, mut fill: impl FnMut(&str) -> String) -> Self {
        let mut copy = self.clone();
        copy.meta = self.meta.iter().map(|(key, value)| (fill(key), fill(value))).collect();
        let mut texts = Vec::from_iter(&mut copy.tags);
        for check in &mut copy.checks {
            check.header = std::mem::take(&mut check.header).into_iter().map(|(key, all)| (fill(&key), all)).collect();
            texts.extend([&mut check.name, &mut check.path, &mut check.method].into_iter().flatten());
            texts.extend(check.header.values_mut().flatten());
        }
        if let Some(sidecar) = &mut copy.connect.sidecar_service {
            fill_config(&mut sidecar.proxy.config, &mut fill);
            for upstream in &mut sidecar.proxy.upstreams {
                if let Ok(name) = fill(upstream.destination_name.as_str()).parse() {
                    upstream.destination_name = name;
                }
                texts.extend(&mut upstream.datacenter);
                fill_config(&mut upstream.config, &mut fill);
            }
            texts.extend(sidecar.proxy.expose.paths.iter_mut().map(|exposed| &mut exposed.path));
        }
        if let Some(gateway) = &mut copy.connect.gateway {
            fill_config(&mut gateway.proxy.config, &mut fill);
        }
        for text in texts {
            *text = fill(text);
        }
        copy
    }

    /// No shell comes after Consul, so a variable that is not filled in is a slip.
    pub(super) fn check_variables(&self, group: &WorkloadSpec, is_in_a_task: bool) -> Result<(), Invalid> {
        let mut used = BTreeSet::new();
        self.filled(|text| {
            let names = text.split("${").skip(1).filter_map(|rest| rest.strip_prefix("NOMAD_")?.split_once('}'));
            used.extend(names.map(|(name, _)| name.to_owned()));
            String::new()
        });
        let ports =
            group.network.ports.keys().map(ToString::to_string).chain(group.services.iter().flat_map(Self::own_ports));
        let ports = BTreeSet::from_iter(ports.map(|label| variable(&label)));
        let upstreams = group.services.iter().flat_map(Self::upstreams).map(|one| one.destination_name.as_str());
        let upstreams = BTreeSet::from_iter(upstreams.filter(|name| !name.contains("${")).map(variable));
        let is_known = |name: &str| {
            let is_one_of = |prefixes: &[&str], all: &BTreeSet<String>| {
                let mut rests = prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix)?.strip_prefix('_'));
                rests.any(|rest| all.contains(rest))
            };
            OF_GROUP.contains(&name)
                || (is_in_a_task && OF_TASK.contains(&name))
                || is_one_of(&OF_PORT, &ports)
                || is_one_of(&OF_UPSTREAM, &upstreams)
        };
        let Some(unknown) = used.iter().find(|name| !is_known(&name.replace('-', "_"))) else { return Ok(()) };
        let advice = match one_line(&Vec::from_iter(ports).join(", "), LINE_LIMIT) {
            _ if OF_TASK.contains(&unknown.as_str()) => "only a task's own `services` have it".into(),
            labels if labels.is_empty() => "the group has no ports; the manual lists the other variables".into(),
            labels => format!("the manual lists them, and the group's port labels are {labels}"),
        };
        Err(Invalid::new(format!("unknown variable {}; {advice}", quote(&format!("NOMAD_{unknown}")))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_does_not_list_any_number_of_ports() {
        let check = serde_json::json!({"type": "http", "interval": "1s", "timeout": "1s", "expose": true});
        let service = serde_json::json!({"name": "a", "tags": ["${NOMAD_x}"], "checks": vec![check; 1000]});
        let group = WorkloadSpec { services: vec![crate::decode::typed(&service).unwrap()], ..WorkloadSpec::default() };
        assert!(group.services[0].check_variables(&group, false).unwrap_err().to_string().len() < 400);
    }
}

//! The planner: from what was detected, the flags and the spec, to the node's facts. It does no I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::node::{ConsulFacts, Cpu, CpuSource, Memory, NodeResult, NodeSpec, NodeState};
use pillion_schemas::{Fault, Reason, Warning};

use crate::ec2::Instance;
use crate::host::{Hardware, HostNetwork};
use crate::settings::Settings;

pub(crate) struct Seen {
    pub(crate) settings: Settings,
    pub(crate) hardware: Hardware,
    pub(crate) instance: Instance,
    pub(crate) consul: Result<ConsulFacts, Fault>,
    pub(crate) stored_consul: Option<ConsulFacts>,
    /// The metrics take their labels from these facts.
    pub(crate) facts_in_metrics: Option<NodeResult>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    StoreConsulFacts(ConsulFacts),
    /// Other services take their labels from the node's status. The agent's own must be right with NATS away too.
    LabelMetrics(Box<NodeResult>),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StoreConsulFacts(facts) => write!(f, "note the facts of Consul {}", facts.version),
            Self::LabelMetrics(_) => f.write_str("label the metrics"),
        }
    }
}

pub(crate) fn plan(goal: &Goal<NodeSpec>, seen: &Seen) -> Result<Plan<Step, NodeResult>, Fault> {
    let Some(spec) = goal.wanted() else { return Ok(Plan::Gone) };
    if let Ok(consul) = &seen.consul
        && seen.stored_consul.as_ref() != Some(consul)
    {
        return Ok(Plan::Do(vec![Step::StoreConsulFacts(consul.clone())]));
    }
    let facts = seen.facts(spec)?;
    if seen.facts_in_metrics.as_ref() != Some(&facts) {
        return Ok(Plan::Do(vec![Step::LabelMetrics(facts.into())]));
    }
    Ok(Plan::Ready(facts, seen.warnings()))
}

impl Seen {
    fn facts(&self, spec: &NodeSpec) -> Result<NodeResult, Fault> {
        let Some(platform) = self.settings.platform.as_ref().or(self.hardware.platform.as_ref()) else {
            let message = "this machine's platform is not one that pillion knows";
            return Err(Fault::stalled(Reason::FactUnknown, message).with_hint("Set `--platform`"));
        };
        let mut meta = self.settings.meta();
        meta.extend(spec.meta.clone());
        meta.retain(|_, value| !value.is_empty());
        Ok(NodeResult {
            platform: platform.clone(),
            cpu: self.cpu(),
            memory: Memory { total_bytes: self.hardware.memory_bytes },
            networks: self.networks(),
            consul: self.stored_consul.clone(),
            meta,
            class: self.settings.node_class.clone().filter(|class| !class.is_empty()),
            status: if spec.drain { NodeState::Draining } else { NodeState::Ready },
            eligible: spec.eligible.unwrap_or(true) && !spec.drain,
        })
    }

    /// A fact that cannot be learnt is a warning and not a fault, so that the others, and a drain, still get out.
    pub(crate) fn warnings(&self) -> Vec<Warning> {
        let mut warnings = Vec::new();
        if let Err(fault) = &self.consul {
            let state = if self.stored_consul.is_some() { "is as last seen" } else { "is not known yet" };
            warnings.push(Warning::new(fault.reason, format!("`consul` {state}: {}", fault.message())));
        }
        let mut unknown = |message: String| warnings.push(Warning::new(Reason::FactUnknown, message));
        if let Some(error) = &self.instance.metadata_error {
            unknown(format!("EC2's instance metadata cannot be read: {error}"));
        }
        if self.cpu().total_compute.is_none() {
            unknown("the CPU's clock speed is not known; set --cpu-total-compute".into());
        }
        for (name, _) in self.networks().iter().filter(|(_, addresses)| addresses.is_empty()) {
            unknown(format!("the host network `{name}` has no address; set --host-network {name}=CIDR"));
        }
        warnings
    }

    fn cpu(&self) -> Cpu {
        let (clocks, source) = match self.instance.cpus() {
            Some((cores, mhz)) => (vec![Some(mhz); cores], CpuSource::Ec2Table),
            None => (self.hardware.clocks.clone(), CpuSource::Detected),
        };
        let (total_compute, source) = match self.settings.cpu_total_compute {
            Some(total) => (Some(total), CpuSource::Flag),
            None => (clocks.iter().map(|mhz| mhz.map(u64::from)).sum(), source),
        };
        let mhz = clocks.iter().copied().max().flatten();
        Cpu { cores: clocks.len() as u32, mhz, total_compute, source, instance_type: self.instance.kind.clone() }
    }

    fn networks(&self) -> BTreeMap<String, Vec<IpAddr>> {
        let mut networks = self.settings.host_network.clone();
        if !networks.iter().any(|network| network.name.as_str() == "default") {
            networks.extend(self.hardware.default_interface.as_deref().and_then(HostNetwork::default_on));
        }
        let mut by_name = BTreeMap::from([("default".to_owned(), Vec::new())]);
        for network in networks {
            let inside = self.hardware.addresses.iter().filter(|(interface, ip)| network.contains(interface, *ip));
            let addresses = by_name.entry(network.name.to_string()).or_default();
            addresses.extend(inside.map(|(_, ip)| *ip));
            // IPv4 sorts first. A fixed order also keeps the status from changing for nothing.
            addresses.sort();
            addresses.dedup();
        }
        by_name
    }
}

#[cfg(test)]
mod tests {
    use pillion_runtime::Want;

    use super::*;

    fn seen(instance_type: Option<&str>, clocks: &[Option<u32>]) -> Seen {
        let addresses = [("lo", "127.0.0.1"), ("eth0", "2001:db8::5"), ("eth0", "192.0.2.5"), ("eth1", "198.51.100.7")];
        Seen {
            settings: Settings::default(),
            hardware: Hardware {
                platform: "linux/arm64".parse().ok(),
                clocks: clocks.into(),
                memory_bytes: 1 << 30,
                addresses: addresses.map(|(interface, ip)| (interface.into(), ip.parse().unwrap())).into(),
                default_interface: Some("eth0".into()),
                instance_type: None,
            },
            instance: Instance { kind: instance_type.map(Into::into), ..Instance::default() },
            consul: Err(Fault::passing(Reason::ConsulUnreachable, "away")),
            stored_consul: None,
            facts_in_metrics: None,
        }
    }

    fn goal(spec: NodeSpec) -> Goal<NodeSpec> {
        Goal { key: "node.n.agent".parse().unwrap(), want: Want::Present(spec), stale: Default::default() }
    }

    #[test]
    fn consuls_facts_are_stored_first_and_outlast_an_outage() {
        let json = serde_json::json!({"version": "1.8.7", "datacenter": "dc1", "envoy_versions": []});
        let consul: ConsulFacts = serde_json::from_value(json).unwrap();
        let mut seen = Seen { consul: Ok(consul.clone()), ..seen(None, &[Some(1000)]) };
        let store = Step::StoreConsulFacts(consul.clone());
        assert_eq!(plan(&goal(NodeSpec::default()), &seen), Ok(Plan::Do(vec![store])));

        seen.stored_consul = Some(consul);
        seen.consul = Err(Fault::passing(Reason::ConsulUnreachable, "away"));
        assert_eq!(seen.facts(&NodeSpec::default()).unwrap().consul, seen.stored_consul);
        assert_eq!(seen.warnings()[0].message, "`consul` is as last seen: away");
    }

    #[test]
    fn a_drain_labels_the_metrics_once_and_is_then_reported() {
        let mut seen = seen(None, &[Some(1000)]);
        seen.facts_in_metrics = seen.facts(&NodeSpec::default()).ok();
        let drain = NodeSpec { drain: true, ..NodeSpec::default() };
        let facts = seen.facts(&drain).unwrap();
        assert_eq!((facts.status, facts.eligible), (NodeState::Draining, false));
        assert_eq!(plan(&goal(drain.clone()), &seen), Ok(Plan::Do(vec![Step::LabelMetrics(facts.clone().into())])));

        seen.facts_in_metrics = Some(facts.clone());
        assert_eq!(plan(&goal(drain), &seen), Ok(Plan::Ready(facts, seen.warnings())));
    }

    fn figures(seen: &Seen) -> (u32, Option<u32>, Option<u64>, CpuSource) {
        let Cpu { cores, mhz, total_compute, source, .. } = seen.cpu();
        (cores, mhz, total_compute, source)
    }

    #[test]
    fn the_table_wins_over_detection_and_the_flag_over_both() {
        let mixed = [Some(1800), Some(2400)];
        for known in ["t2.micro", "m6g.medium"] {
            assert_eq!(figures(&seen(Some(known), &mixed)), (1, Some(2500), Some(2500), CpuSource::Ec2Table));
        }
        for unlisted in [None, Some("z99.huge"), Some("c1.medium")] {
            assert_eq!(figures(&seen(unlisted, &mixed)), (2, Some(2400), Some(4200), CpuSource::Detected));
        }
        let mut flagged = seen(Some("m5.large"), &mixed);
        flagged.settings.cpu_total_compute = Some(9);
        assert_eq!(figures(&flagged), (2, Some(3100), Some(9), CpuSource::Flag));
    }

    #[test]
    fn what_is_not_known_is_said_and_not_guessed() {
        let mut seen = seen(None, &[None, None]);
        seen.settings.host_network = ["lan=198.51.100.0/24", "wan=ppp0"].map(|text| text.parse().unwrap()).into();
        let (facts, warnings) = (seen.facts(&NodeSpec::default()).unwrap(), seen.warnings());
        assert_eq!((facts.cpu.cores, facts.cpu.total_compute, facts.consul), (2, None, None));
        assert_eq!(
            format!("{:?}", facts.networks),
            r#"{"default": [192.0.2.5, 2001:db8::5], "lan": [198.51.100.7], "wan": []}"#
        );
        seen.hardware.default_interface = None;
        assert!(seen.networks()["default"].is_empty());
        let said: Vec<_> = warnings.iter().map(|warning| warning.message.split([':', ';']).next().unwrap()).collect();
        assert_eq!(
            said,
            [
                "`consul` is not known yet",
                "the CPU's clock speed is not known",
                "the host network `wan` has no address"
            ]
        );
    }
}

//! From what was detected, what was set and what was asked for, to the node's facts. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use pillion_runtime::{Goal, Plan};
use pillion_schemas::kinds::Platform;
use pillion_schemas::kinds::node::{ConsulFacts, Cpu, CpuSource, Memory, NodeResult, NodeSpec, NodeState};
use pillion_schemas::{Fault, Reason, Warning};

use crate::ec2::{self, Instance};
use crate::host::{Hardware, HostNetwork};

/// The agent's flags.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) meta: BTreeMap<String, String>,
    pub(crate) class: Option<String>,
    pub(crate) platform: Option<Platform>,
    pub(crate) total_compute: Option<u64>,
    pub(crate) networks: Vec<HostNetwork>,
}

pub(crate) struct Seen {
    pub(crate) settings: Settings,
    pub(crate) hardware: Hardware,
    pub(crate) instance: Instance,
    pub(crate) consul: Result<ConsulFacts, Fault>,
    pub(crate) remembered: Option<ConsulFacts>,
}

pub(crate) struct Remember(pub(crate) ConsulFacts);

impl fmt::Display for Remember {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "note the facts of Consul {}", self.0.version)
    }
}

/// What cannot be learnt is a warning and never a fault, so the other facts, and a drain, still get out.
pub(crate) fn plan(goal: &Goal<NodeSpec>, seen: &Seen) -> Result<Plan<Remember, NodeResult>, Fault> {
    let Some(spec) = goal.wanted() else { return Ok(Plan::Gone) };
    let Seen { settings, hardware, instance, .. } = seen;
    let mut warnings = Vec::new();
    match &seen.consul {
        Ok(facts) if seen.remembered.as_ref() != Some(facts) => return Ok(Plan::Do(vec![Remember(facts.clone())])),
        Ok(_) => {}
        Err(fault) => {
            let state =
                if seen.remembered.is_some() { "`consul` is as last seen" } else { "`consul` is not known yet" };
            warnings.push(Warning::new(fault.reason, format!("{state}: {}", fault.message())));
        }
    }
    let platform = settings.platform.clone().or_else(|| hardware.platform.clone()).ok_or_else(|| {
        Fault::stalled(Reason::FactUnknown, "this machine's platform is not one that pillion knows")
            .with_hint("Set `--platform`")
    })?;
    let (cpu, networks) = (cpu(seen), networks(seen));

    let no_clock =
        cpu.total_compute.is_none().then(|| "the CPU's clock speed is not known; set --cpu-total-compute".into());
    let no_address = networks.iter().filter(|(_, addresses)| addresses.is_empty());
    let no_address =
        no_address.map(|(name, _)| format!("the host network `{name}` has no address; set --host-network {name}=CIDR"));
    let gaps = instance.doubt.clone().into_iter().chain(no_clock).chain(no_address);
    warnings.extend(gaps.map(|gap: String| Warning::new(Reason::FactUnknown, gap)));

    let mut meta = settings.meta.clone();
    meta.extend(spec.meta.clone());
    meta.retain(|_, value| !value.is_empty());
    let facts = NodeResult {
        platform,
        cpu,
        memory: Memory { total_bytes: hardware.memory_bytes },
        networks,
        consul: seen.remembered.clone(),
        meta,
        class: settings.class.clone(),
        status: if spec.drain { NodeState::Draining } else { NodeState::Ready },
        eligible: spec.eligible.unwrap_or(true) && !spec.drain,
    };
    Ok(Plan::Ready(facts, warnings))
}

fn cpu(Seen { settings, hardware, instance, .. }: &Seen) -> Cpu {
    let listed = instance.kind.as_deref().and_then(|kind| ec2::look_up(ec2::TABLE, kind, instance.region.as_deref()));
    let (clocks, source) = match listed {
        Some((cores, mhz)) => (vec![Some(mhz); cores], CpuSource::Ec2Table),
        None => (hardware.clocks.clone(), CpuSource::Detected),
    };
    Cpu {
        cores: clocks.len() as u32,
        mhz: clocks.iter().copied().max().flatten(),
        total_compute: settings.total_compute.or_else(|| clocks.iter().map(|mhz| mhz.map(u64::from)).sum()),
        source: if settings.total_compute.is_some() { CpuSource::Flag } else { source },
        instance_type: instance.kind.clone(),
    }
}

fn networks(Seen { settings, hardware, .. }: &Seen) -> BTreeMap<String, Vec<IpAddr>> {
    let unnamed = !settings.networks.iter().any(|network| network.name.as_str() == "default");
    let default = hardware.default_interface.as_deref().and_then(HostNetwork::default_on).filter(|_| unnamed);
    let mut all = BTreeMap::from([("default".to_owned(), Vec::new())]);
    for network in settings.networks.iter().chain(&default) {
        let addresses = all.entry(network.name.to_string()).or_default();
        addresses.extend(
            hardware.addresses.iter().filter(|(interface, ip)| network.holds(interface, *ip)).map(|(_, ip)| *ip),
        );
        // IPv4 sorts first. A fixed order also keeps the status from changing for nothing.
        addresses.sort();
        addresses.dedup();
    }
    all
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
            remembered: None,
        }
    }

    fn figures(seen: &Seen) -> (u32, Option<u32>, Option<u64>, CpuSource) {
        let Cpu { cores, mhz, total_compute, source, .. } = cpu(seen);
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
        flagged.settings.total_compute = Some(9);
        assert_eq!(figures(&flagged), (2, Some(3100), Some(9), CpuSource::Flag));
    }

    #[test]
    fn what_is_not_known_is_said_and_not_guessed() {
        let mut seen = seen(None, &[None, None]);
        seen.settings.networks = ["lan=198.51.100.0/24", "wan=ppp0"].map(|text| text.parse().unwrap()).into();
        let goal = Goal {
            key: "node.n.agent".parse().unwrap(),
            want: Want::Present(NodeSpec::default()),
            stale: Default::default(),
        };
        let Ok(Plan::Ready(facts, warnings)) = plan(&goal, &seen) else { panic!("not ready") };
        assert_eq!((facts.cpu.cores, facts.cpu.total_compute, facts.consul), (2, None, None));
        assert_eq!(
            format!("{:?}", facts.networks),
            r#"{"default": [192.0.2.5, 2001:db8::5], "lan": [198.51.100.7], "wan": []}"#
        );
        seen.hardware.default_interface = None;
        assert!(networks(&seen)["default"].is_empty());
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

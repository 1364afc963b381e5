//! Host networks and their addresses.

use std::io;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use pillion_schemas::Segment;

#[derive(Clone)]
pub struct HostNetwork {
    pub(crate) name: Segment,
    members: Members,
}

#[derive(Clone)]
enum Members {
    Range(IpNet),
    Interface(String),
}

impl FromStr for HostNetwork {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, members) = text.split_once('=').ok_or("expected NAME=CIDR or NAME=INTERFACE")?;
        let could_be_interface = (1..=15).contains(&members.len()) && !members.contains(['/', ' ']);
        let members = match members.parse().or_else(|_| members.parse::<IpAddr>().map(IpNet::from)) {
            Ok(range) => Members::Range(range),
            Err(_) if could_be_interface => Members::Interface(members.into()),
            _ => return Err(format!("`{members}` is neither a range such as 192.0.2.0/24 nor an interface's name")),
        };
        Ok(Self { name: name.trim().parse().map_err(|e| format!("the name {e}"))?, members })
    }
}

impl HostNetwork {
    pub(crate) fn default_on(interface: &str) -> Option<Self> {
        Some(Self { name: "default".parse().ok()?, members: Members::Interface(interface.into()) })
    }

    pub(crate) fn contains(&self, interface: &str, address: IpAddr) -> bool {
        match &self.members {
            Members::Range(range) => range.contains(&address),
            Members::Interface(name) => name == interface,
        }
    }
}

/// Link-local addresses are left out, since no other machine's service could be told one.
pub(super) fn addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs()
        .map_err(|e| io::Error::new(e.kind(), format!("cannot list the network interfaces: {e}")))?;
    Ok(all.into_iter().filter(|found| !found.is_link_local()).map(|found| (found.name.clone(), found.ip())).collect())
}

/// Returns the interface of the preferred default route, from the kernel's two tables. IPv4 comes first.
pub fn default_interface(v4: &str, v6: &str) -> Option<String> {
    let route = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [interface, "00000000", _, _, _, _, metric, "00000000", _, _, _] => {
            Some((4, metric.parse().ok()?, interface.to_owned()))
        }
        [_, "00", _, _, _, metric, _, _, _, interface] => {
            Some((6, u32::from_str_radix(metric, 16).ok()?, interface.to_owned()))
        }
        _ => None,
    };
    let routes = v4.lines().chain(v6.lines()).filter_map(route);
    // The kernel lists its "unreachable" fall-backs as routes on `lo` and `*`.
    let usable = routes.filter(|(.., interface)| !matches!(interface.as_str(), "lo" | "*"));
    usable.min().map(|(.., interface)| interface)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_with_the_lowest_metric_wins() {
        let v4 = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n\
                  wlan0 00000000 010200C0 0003 0 0 600 00000000 0 0 0\n\
                  tun0 00000000 010200C0 0003 0 0 0 00000080 0 0 0\n\
                  eth0 00000000 010200C0 0003 0 0 100 00000000 0 0 0\n";
        let v6 = "0 00 0 00 0 ffffffff 1 0 00200200 lo\n0 00 0 00 fe80 00000400 1 0 00000003 ens5\n";
        assert_eq!(default_interface(v4, v6).as_deref(), Some("eth0"));
        assert_eq!(default_interface("", v6).as_deref(), Some("ens5"));
        assert_eq!(default_interface("", ""), None);
    }
}

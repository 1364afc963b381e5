//! This machine's network interfaces.

use std::io;
use std::net::IpAddr;

/// Link-local addresses are left out, since no other machine's service could be told one.
pub fn addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs()
        .map_err(|e| io::Error::new(e.kind(), format!("cannot list the network interfaces: {e}")))?;
    Ok(all.into_iter().filter(|found| !found.is_link_local()).map(|found| (found.name.clone(), found.ip())).collect())
}

/// Returns the interface of the preferred default route.
pub fn default_interface() -> Option<String> {
    let routes = |table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
    default_interface_in(&routes("route"), &routes("ipv6_route"))
}

/// Reads that from the kernel's two tables. IPv4 comes first. This is public only for `fuzz/`.
pub fn default_interface_in(v4: &str, v6: &str) -> Option<String> {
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
        assert_eq!(default_interface_in(v4, v6).as_deref(), Some("eth0"));
        assert_eq!(default_interface_in("", v6).as_deref(), Some("ens5"));
        assert_eq!(default_interface_in("", ""), None);
    }
}

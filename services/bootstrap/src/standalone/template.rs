//! Fills in the common go-sockaddr templates, which Consul's command takes in a gateway's addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use pillion_schemas::text::quote;
use pillion_sys::network;

/// These are the ranges of RFC 6890 that can be forwarded, which is what go-sockaddr calls private.
const PRIVATE: [&str; 7] =
    ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.0.0.0/29", "192.168.0.0/16", "198.18.0.0/15", "fc00::/7"];

/// Replaces the template in `text` with its address on this machine. An IPv6 address is put in brackets.
pub(super) fn fill(text: &str) -> Result<String, String> {
    let Some((before, rest)) = text.split_once("{{") else { return Ok(text.into()) };
    let (template, after) = rest.split_once("}}").ok_or("the template has no `}}`")?;
    let addresses = network::addresses().map_err(|error| error.to_string())?;
    Ok(match evaluate(template.trim(), addresses, network::default_interface().as_deref())? {
        IpAddr::V4(ip) => format!("{before}{ip}{after}"),
        IpAddr::V6(ip) => format!("{before}[{ip}]{after}"),
    })
}

fn is_private(ip: &IpAddr) -> bool {
    PRIVATE.iter().flat_map(|range| range.parse::<IpNet>()).any(|range| range.contains(ip))
}

/// As in go-sockaddr, the default route's interface comes first, and IPv4 before IPv6.
fn evaluate(template: &str, mut addresses: Vec<(String, IpAddr)>, default: Option<&str>) -> Result<IpAddr, String> {
    addresses.sort_by_key(|(interface, ip)| (Some(interface.as_str()) != default, ip.is_ipv6()));
    let mut all = addresses.into_iter();
    let found = match Vec::from_iter(template.split_whitespace())[..] {
        ["GetPrivateIP"] => all.find(|(_, ip)| is_private(ip)),
        ["GetPublicIP"] => all.find(|(_, ip)| !is_private(ip) && !ip.is_loopback()),
        ["GetInterfaceIP", name] => all.find(|(interface, _)| interface == name.trim_matches(['"', '`'])),
        _ => {
            let known = "`GetInterfaceIP \"NAME\"`, `GetPrivateIP` and `GetPublicIP`";
            return Err(format!("the template {} is not supported; of go-sockaddr, only {known} are", quote(template)));
        }
    };
    found.map(|(_, ip)| ip).ok_or_else(|| format!("this machine has no address for the template {}", quote(template)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_template_prefers_the_default_route_and_ipv4() {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "fd00::5"),
            ("eth0", "10.0.0.5"),
            ("eth1", "203.0.113.9"),
        ];
        let all = all.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        let address = |template| evaluate(template, all.to_vec(), Some("eth0")).map(|ip| ip.to_string());
        assert_eq!(address("GetPrivateIP").unwrap(), "10.0.0.5");
        assert_eq!(address("GetPublicIP").unwrap(), "203.0.113.9");
        assert_eq!(address("GetInterfaceIP \"docker0\"").unwrap(), "172.17.0.1");
        assert!(address("GetInterfaceIP \"eth\"").unwrap_err().contains("no address"));
        assert!(address("GetAllInterfaces | attr \"address\"").unwrap_err().contains("`GetAllInterfaces |"));
    }
}

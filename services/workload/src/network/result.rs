//! Reads the result of a network's last CNI plugin, in any version of the specification.

use std::net::IpAddr;

use ipnet::IpNet;
use pillion_schemas::Fault;
use serde_json::Value;

use crate::dns::{ResolvConf, name_server};
use crate::faults::network_error;

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The group's address is the first of the first interface, by name, that is inside the namespace, or else any.
pub(crate) fn address(result: Option<&Value>) -> Result<IpAddr, Fault> {
    let result = result.unwrap_or(&Value::Null);
    let listed = items(&result["ips"]).iter().map(|ip| {
        let interface = ip["interface"].as_u64().map(|index| &result["interfaces"][index as usize]);
        let inside = interface.filter(|found| found["sandbox"].as_str().is_some_and(|path| !path.is_empty()));
        (inside.and_then(|found| found["name"].as_str()), &ip["address"])
    });
    // Before 0.3.0, a result has one address of each family, and no interfaces.
    let by_family = ["ip4", "ip6"].map(|family| (None, &result[family]["ip"]));
    let ranked = listed.chain(by_family).filter_map(|(name_inside, address)| {
        Some(((name_inside.is_none(), name_inside), address.as_str()?.parse::<IpNet>().ok()?.addr()))
    });
    let best = ranked.filter(|(_, ip)| !ip.is_loopback()).min_by_key(|(rank, _)| *rank);
    best.map(|(_, address)| address).ok_or_else(|| network_error("the CNI plugins gave the group no address"))
}

pub(crate) fn dns(result: Option<&Value>) -> ResolvConf {
    let dns = &result.unwrap_or(&Value::Null)["dns"];
    // A line break in one of them would start a line of its own in resolv.conf.
    let words = |key: &str| items(&dns[key]).iter().filter_map(Value::as_str).flat_map(str::split_whitespace);
    ResolvConf {
        servers: words("nameservers").filter_map(name_server).collect(),
        searches: words("search").map(Into::into).collect(),
        options: words("options").map(Into::into).collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn address_in(result: Value) -> Option<String> {
        address(Some(&result)).map(|address| address.to_string()).ok()
    }

    #[test]
    fn the_address_is_that_of_the_first_interface_inside() {
        let interfaces =
            json!([{"name": "br0"}, {"name": "net1", "sandbox": "/ns"}, {"name": "eth0", "sandbox": "/ns"}]);
        let address = |ips: &[(i64, &str)]| {
            let ips = Value::from_iter(
                ips.iter().map(|(interface, ip)| json!({"interface": interface, "address": format!("{ip}/24")})),
            );
            address_in(json!({"interfaces": interfaces, "ips": ips}))
        };
        assert_eq!(address(&[(0, "10.0.0.1"), (1, "10.8.0.7"), (2, "10.9.0.7"), (2, "10.9.0.2")]).unwrap(), "10.9.0.7");
        assert_eq!((address(&[(0, "10.0.0.1")]), address(&[])), (Some("10.0.0.1".into()), None));
        assert_eq!(address(&[(-1, "10.0.0.1")]).unwrap(), "10.0.0.1");
    }

    #[test]
    fn an_old_result_gives_its_ipv4_address_or_else_its_ipv6_one() {
        let (ip4, ip6) = (json!({"ip": "10.9.0.7/24"}), json!({"ip": "fd00::7/64"}));
        assert_eq!(address_in(json!({"ip4": ip4, "ip6": ip6})).unwrap(), "10.9.0.7");
        assert_eq!(address_in(json!({"ip6": ip6, "ips": null})).unwrap(), "fd00::7");
    }

    #[test]
    fn a_plugins_dns_has_only_words() {
        let found = dns(Some(&json!({"dns": {"search": ["a.test\nb.test", ""], "options": [" rotate\r\n"]}})));
        assert_eq!([found.searches.join(","), found.options.join(",")], ["a.test,b.test", "rotate"]);
    }
}

//! Host networks and their addresses.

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

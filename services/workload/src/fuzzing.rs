//! These ways into the runner's parsers are public only for `fuzz/`.

use std::net::IpAddr;

use pillion_schemas::Fault;
use serde_json::Value;

use crate::dns::HostDns;
use crate::drivers::unix_seconds;
use crate::network::result;

pub fn address(cni_result: &Value) -> Result<IpAddr, Fault> {
    result::address(Some(cni_result))
}

/// Gives the resolv.conf of a group that has a network of its own.
pub fn resolv_conf(of_host: &str, cni_result: &Value) -> String {
    HostDns { own: of_host.into(), upstream: String::new() }.render(&[result::dns(Some(cni_result))], true)
}

/// Reads the time that Docker puts before a line of a task's output.
pub fn output_time(text: &str) -> Option<i32> {
    unix_seconds(text)
}

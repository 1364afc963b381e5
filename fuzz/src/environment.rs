//! Fuzzes what comes from Consul, from the kernel, from CNI plugins and from Docker.

use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, UNIX_EPOCH};

use pillion_envoy::bootstrap::Settings;
use pillion_node::HostNetwork;
use pillion_schemas::kinds::proxy::Xds;
use pillion_sys::mounts;
use pillion_tls::Certificate;
use pillion_workload::fuzzing as runner;
use serde_json::json;

use crate::assertions::assert_one_line;

/// The input is a certificate in DER.
pub(crate) fn certificate(bytes: &[u8]) {
    let Some(certificate) = Certificate::read("it", bytes) else { return };
    assert_one_line(certificate.named());
    for now in [UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(1 << 40)] {
        certificate.check_dates(now.into()).err().into_iter().for_each(assert_one_line);
        certificate.warning(now.into());
    }
}

/// The input is the end of a key in a proxy's `Config`, a space, and its value as JSON or as text.
pub(crate) fn setting(bytes: &[u8]) {
    let Some((key, text)) = str::from_utf8(bytes).ok().and_then(|text| text.split_once(' ')) else { return };
    let config = json!({format!("envoy_{key}"): serde_json::from_str(text).unwrap_or_else(|_| json!(text))});
    let environment = [("HOST_IP", "192.0.2.1"), ("URL", "udp://${HOST_IP}:1")];
    let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
    Settings::read(config.as_object(), Xds::V3, &environment).err().into_iter().for_each(assert_one_line);
}

/// The input is a mount point, a table of routes, or a host network's flag.
pub(crate) fn host(bytes: &[u8]) {
    mounts::unescape(bytes);
    let escape = |byte: &u8| if b" \t\n\\".contains(byte) { format!("\\{byte:03o}").into() } else { vec![*byte] };
    assert_eq!(mounts::unescape(&Vec::from_iter(bytes.iter().flat_map(escape))).as_os_str().as_bytes(), bytes);
    let text = String::from_utf8_lossy(bytes);
    pillion_sys::network::default_interface_in(&text, "");
    let _ = text.parse::<HostNetwork>();
}

/// The input is a CNI plugin's result, the host's resolv.conf, or the time before a line of a task's output.
pub(crate) fn workload(bytes: &[u8]) {
    let (text, result) = (String::from_utf8_lossy(bytes), serde_json::from_slice(bytes).unwrap_or_default());
    assert!(!runner::address(&result).is_ok_and(|address| address.is_loopback()));
    // No word may add a line of its own.
    for line in runner::resolv_conf(&text, &result).lines() {
        assert!(["nameserver ", "search ", "options "].iter().any(|keyword| line.starts_with(keyword)), "{line:?}");
    }
    runner::output_time(&text);
}

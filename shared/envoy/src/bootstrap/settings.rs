//! Parses the keys of `Proxy.Config` that are meant for the bootstrap, rather than for Consul's xDS server.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use pillion_schemas::kinds::proxy::{Bind, Xds};
use pillion_schemas::text::duration;
use pillion_schemas::{Fault, Reason};
use serde_json::{Map, Value};

pub(super) type Environment = BTreeMap<String, String>;

/// Reads this process's variables, which a sink's URL may name.
pub(super) fn environment() -> Environment {
    std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

#[derive(Debug, PartialEq)]
pub(super) enum SinkAddress {
    Udp(SocketAddr),
    Unix(String),
}

#[derive(Debug, Default)]
pub struct Settings {
    pub(super) statsd: Option<SinkAddress>,
    pub(super) dogstatsd: Option<SinkAddress>,
    pub(super) tags: Vec<(String, String)>,
    pub(super) prometheus_bind: Option<SocketAddr>,
    pub(super) stats_bind: Option<SocketAddr>,
    pub(super) clusters: Vec<Value>,
    pub(super) listeners: Vec<Value>,
    pub(super) sinks: Vec<Value>,
    pub(super) stats_config: Option<Value>,
    pub(super) tracing: Option<Value>,
    pub(super) flush_interval: Option<String>,
    pub(super) collector_directory: Option<String>,
}

impl Settings {
    pub fn read(config: Option<&Map<String, Value>>, xds: Xds, environment: &Environment) -> Result<Self, Fault> {
        let mut settings = Self::default();
        for (key, value) in config.into_iter().flatten().filter(|(_, value)| !value.is_null() && *value != "") {
            let key = key.to_lowercase();
            if key == "envoy_bootstrap_json_tpl" {
                return Err(Fault::stalled(Reason::Unsupported, format!("{key} is a Go template, which only Consul's own command can run"))
                    .with_hint("Remove it from the proxy's `Config` and from proxy-defaults; the `envoy_extra_*_json` keys can add to a bootstrap"));
            }
            // No value is quoted: it may hold a tracing service's key, or come from a variable.
            let invalid = |problem| Fault::stalled(Reason::InvalidProxyConfig, format!("{key}: {problem}"));
            settings.set(&key, value, xds, environment).map_err(invalid)?;
        }
        // As in Consul, a collector is flushed less often than Envoy's default of 5 s, unless it shares the timer.
        let has_other_sinks = settings.statsd.is_some() || settings.dogstatsd.is_some() || !settings.sinks.is_empty();
        if settings.collector_directory.is_some() && !has_other_sinks {
            settings.flush_interval.get_or_insert("60s".into());
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &Value, xds: Xds, environment: &Environment) -> Result<(), String> {
        let text = || value.as_str().map(str::trim).ok_or("expected text");
        match key.strip_prefix("envoy_").unwrap_or_default() {
            "statsd_url" => self.statsd = Some(sink(text()?, environment)?),
            "dogstatsd_url" => self.dogstatsd = Some(sink(text()?, environment)?),
            "stats_tags" => self.tags = tags(value)?,
            "prometheus_bind_addr" => self.prometheus_bind = Some(bind(text()?)?),
            "stats_bind_addr" => self.stats_bind = Some(bind(text()?)?),
            "extra_static_clusters_json" => self.clusters = objects(value)?,
            "extra_static_listeners_json" => self.listeners = objects(value)?,
            "extra_stats_sinks_json" => self.sinks = objects(value)?,
            "stats_config_json" => self.stats_config = object(value)?,
            "tracing_json" => self.tracing = object(value)?,
            "stats_flush_interval" => self.flush_interval = Some(interval(text()?)?),
            // A Consul that speaks v2 opens no such socket, and its own command ignores the key too.
            "telemetry_collector_bind_socket_dir" if xds == Xds::V3 => {
                self.collector_directory = Some(socket_path(text()?, "/.sock".len() + 27)?)
            }
            _ => {}
        }
        Ok(())
    }
}

fn sink(url: &str, environment: &Environment) -> Result<SinkAddress, String> {
    let variable = |name: &str| {
        let value = environment.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        value.ok_or_else(|| format!("the variable {} is not set", pillion_schemas::text::quote(name)))
    };
    let url = url.strip_prefix('$').map_or(Ok(url), |name| variable(name.trim_matches(['{', '}'])))?;
    // As in Consul, only HOST_IP expands inside a URL: any other would let a spec copy a secret into the file.
    let url = if url.contains("${HOST_IP}") { url.replace("${HOST_IP}", variable("HOST_IP")?) } else { url.into() };
    let address = match url.split_once("://") {
        Some(("udp", address)) => {
            address.trim_end_matches('/').parse().ok().map(|Bind(address)| SinkAddress::Udp(address))
        }
        Some(("unix", path)) if !path.is_empty() => Some(SinkAddress::Unix(socket_path(path, 0)?)),
        _ => None,
    };
    address.ok_or_else(|| "expected udp://IP:PORT or unix://PATH; Envoy takes no host name here".into())
}

/// Checks that a socket's path still fits once `added` more bytes follow it.
fn socket_path(path: &str, added: usize) -> Result<String, String> {
    let most = 107 - added;
    if path.len() > most {
        return Err(format!("the path is over {most} bytes, too long for a socket"));
    }
    Ok(path.into())
}

fn bind(text: &str) -> Result<SocketAddr, String> {
    let whole = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
    whole.parse().map(|Bind(address)| address).map_err(|_| "expected IP:PORT, as in 0.0.0.0:9102".into())
}

fn tags(value: &Value) -> Result<Vec<(String, String)>, String> {
    let mut all = Vec::<(String, String)>::new();
    for tag in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        let tag = tag
            .as_str()
            .filter(|tag| !tag.is_empty() && !tag.starts_with('='))
            .ok_or("expected a list of NAME=VALUE")?;
        let (name, value) = tag.split_once('=').unwrap_or((tag, "1"));
        all.push((name.to_lowercase(), value.into()));
    }
    // Envoy refuses a name that comes twice, so the last one stands.
    let mut seen = std::collections::HashSet::new();
    all.reverse();
    all.retain(|(name, _)| seen.insert(name.clone()));
    all.reverse();
    Ok(all)
}

/// Parses JSON objects. Consul wants them in text with commas between; a list, in text or not, is taken too.
fn objects(value: &Value) -> Result<Vec<Value>, String> {
    let parsed = match value.as_str().map(str::trim) {
        Some(list) if list.starts_with('[') => serde_json::from_str(list),
        Some(items) => serde_json::from_str(&format!("[{items}]")),
        None => Ok(value.as_array().cloned().unwrap_or_else(|| vec![value.clone()])),
    };
    let all: Vec<Value> = parsed.map_err(|error| format!("bad JSON: {error}"))?;
    if all.iter().all(Value::is_object) { Ok(all) } else { Err("expected JSON objects".into()) }
}

fn object(value: &Value) -> Result<Option<Value>, String> {
    let mut all = objects(value)?;
    if all.len() > 1 { Err("expected one JSON object".into()) } else { Ok(all.pop()) }
}

/// Envoy takes seconds only, from a millisecond to under five minutes.
fn interval(text: &str) -> Result<String, String> {
    let plain = text.strip_suffix('s').filter(|number| number.bytes().all(|b| b.is_ascii_digit() || b == b'.'));
    let seconds = plain.and_then(|number| number.parse().ok());
    let seconds = seconds.or_else(|| Some(duration(text)?.as_secs_f64()));
    let seconds = seconds.filter(|seconds| (0.001..300.0).contains(seconds));
    seconds
        .map(|seconds| format!("{}s", (seconds * 1e6).round() / 1e6))
        .ok_or_else(|| "expected a duration from 1ms to under 5m, such as 10s".into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(key: &str, value: Value) -> Result<Settings, Fault> {
        let environment = [("HOST_IP", "192.0.2.1"), ("URL", "udp://${HOST_IP}:1"), ("SECRET", "hush")];
        let environment = environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Settings::read(json!({key: value}).as_object(), Xds::V3, &environment)
    }

    #[test]
    fn a_url_may_come_from_a_variable_and_hold_the_hosts_address() {
        let address = read("envoy_statsd_url", json!("$URL")).unwrap().statsd;
        assert_eq!(address, Some(SinkAddress::Udp("192.0.2.1:1".parse().unwrap())));
        let path = read("envoy_statsd_url", json!("unix:///${SECRET}")).unwrap().statsd;
        assert_eq!(path, Some(SinkAddress::Unix("/${SECRET}".into())));
    }

    #[test]
    fn what_envoy_would_refuse_is_named_by_its_key_and_never_quoted() {
        for (key, value) in [
            ("envoy_statsd_url", json!("$SECRET")),
            ("envoy_statsd_url", json!("$UNSET")),
            ("envoy_dogstatsd_url", json!("udp://hush.test:8125")),
            ("envoy_stats_tags", json!([{"hush": 1}])),
            ("envoy_prometheus_bind_addr", json!(9102)),
            ("envoy_extra_static_clusters_json", json!("{\"hush\": }")),
            ("envoy_extra_stats_sinks_json", json!("\"hush\"")),
            ("envoy_tracing_json", json!("{}, {}")),
            ("envoy_telemetry_collector_bind_socket_dir", json!("/hush".repeat(15))),
            ("envoy_stats_flush_interval", json!("1h")),
            ("envoy_stats_flush_interval", json!("18446744073709551615s 1000000000ns")),
        ] {
            let fault = read(key, value).unwrap_err();
            assert_eq!(fault.reason, Reason::InvalidProxyConfig);
            assert!(fault.message().starts_with(key) && !fault.message().contains("hush"), "{fault}");
        }
    }

    #[test]
    fn forms_that_consuls_command_passes_on_for_envoy_to_refuse_are_corrected() {
        assert_eq!(read("envoy_stats_flush_interval", json!("1m")).unwrap().flush_interval.unwrap(), "60s");
        assert_eq!(read("envoy_stats_bind_addr", json!(":1")).unwrap().stats_bind.unwrap().to_string(), "0.0.0.0:1");
        assert_eq!(read("envoy_extra_stats_sinks_json", json!("[{}, {}]")).unwrap().sinks.len(), 2);
        assert_eq!(read("envoy_stats_tags", json!(["a=1", "A=2"])).unwrap().tags, [("a".into(), "2".into())]);
    }

    #[test]
    fn the_last_of_a_name_stands_even_among_very_many_tags() {
        let all = tags(&(0..50_000).map(|name| name.to_string()).chain(["0=last".into()]).collect()).unwrap();
        assert_eq!((all.len(), &all[0].0[..], &all[49_999].1[..]), (50_000, "1", "last"));
    }
}

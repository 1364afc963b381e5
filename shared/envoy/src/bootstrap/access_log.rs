//! Builds the admin interface's log, which `AccessLogs` in proxy-defaults sets along with the listeners' logs.

use pillion_schemas::kinds::proxy::Xds;
use pillion_schemas::{Fault, Reason};
use serde_json::{Map, Value, json};

use super::Bootstrap;

/// These fields of Consul's default format are named after their Envoy operators.
const OPERATORS: &str = "start_time route_name protocol response_code response_flags response_code_details \
    connection_termination_details bytes_received bytes_sent duration upstream_host upstream_cluster \
    upstream_local_address downstream_local_address downstream_remote_address requested_server_name \
    upstream_transport_failure_reason";

/// These fields of Consul's default format come from headers.
const HEADERS: [(&str, &str); 7] = [
    ("method", "REQ(:METHOD)"),
    ("path", "REQ(X-ENVOY-ORIGINAL-PATH?:PATH)"),
    ("authority", "REQ(:AUTHORITY)"),
    ("x_forwarded_for", "REQ(X-FORWARDED-FOR)"),
    ("user_agent", "REQ(USER-AGENT)"),
    ("request_id", "REQ(X-REQUEST-ID)"),
    ("upstream_service_time", "RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)"),
];

fn default_format() -> Value {
    let operators = OPERATORS.split(' ').map(|name| (name, name.to_uppercase()));
    let all = operators.chain(HEADERS.map(|(name, operator)| (name, operator.into())));
    all.map(|(name, operator)| (name, format!("%{operator}%"))).collect()
}

impl Bootstrap<'_> {
    pub(super) fn access_log(&self) -> Result<Option<Value>, Fault> {
        let logs = self.proxy.proxy.as_ref().map(|details| &details.access_logs);
        let Some(logs) = logs.filter(|logs| logs.enabled && self.xds == Xds::V3) else { return Ok(None) };
        let format = match (logs.json_format.as_str(), logs.text_format.as_str()) {
            ("", "") => json!({"jsonFormat": default_format()}),
            ("", text) => {
                json!({"textFormatSource": {"inlineString": format!("{}\n", text.strip_suffix('\n').unwrap_or(text))}})
            }
            (fields, _) => {
                let invalid =
                    |_| Fault::stalled(Reason::InvalidProxyConfig, "AccessLogs.JSONFormat: expected a JSON object");
                json!({"jsonFormat": serde_json::from_str::<Map<String, Value>>(fields).map_err(invalid)?})
            }
        };
        let (sink, mut config) = match logs.sink.as_str() {
            "file" => ("file.v3.FileAccessLog", json!({"path": logs.path})),
            "stderr" => ("stream.v3.StderrAccessLog", json!({})),
            _ => ("stream.v3.StdoutAccessLog", json!({})),
        };
        config["@type"] = format!("type.googleapis.com/envoy.extensions.access_loggers.{sink}").into();
        config["logFormat"] = format;
        Ok(Some(json!({"name": "Consul Listener Filter Log", "typedConfig": config})))
    }
}
